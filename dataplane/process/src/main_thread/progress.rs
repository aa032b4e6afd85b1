//! Shows that every core makes progress. Every heartbeat of the dataplane depends on this.

use rocewell_boundary::{Event, ToSupervisor};

use super::{MainThread, TICK};
use crate::cores::CoreEvent;

impl MainThread {
    /// One probe is out at a time, so a hung core's ring does not fill with them.
    pub(super) fn probe_if_due(&mut self) {
        if self.now < self.next_probe {
            return;
        }
        self.next_probe = self.now + TICK;
        self.volumes.check_health(&self.services.settings.cores, self.now);
        if !std::mem::replace(&mut self.is_probing, true) {
            let cores = &mut self.services.cores;
            cores.send_to_all(|core| core.resources().volumes.check_for_stalls());
            cores.notify_after(0..cores.count(), || CoreEvent::Probed);
        }
    }

    pub(super) fn probed(&mut self) {
        self.is_probing = false;
        self.volumes.report_progress();
        self.tell_control(&Event::Alive);
        // If the supervisor has gone, this process is stopping.
        let _ = self.services.supervisor.channel.send(&ToSupervisor::Alive, Vec::new());
    }
}
