//! Drives a core's [`Volumes`]. Each I/O channel has the timer with its volume's id.

use std::borrow::BorrowMut;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rocewell_engine::{Poller, Time, Timer, Timers, Wakeup};

use super::{Volumes, watch};
use crate::VolumeId;

/// Results taken in one pass.
const RESULTS_MAX: usize = 256;
/// How long the core stays awake for a disk. Waking costs a deep queue more than its share, as the disk runs dry meanwhile.
const DISK_POLL: Duration = Duration::from_millis(2);

/// Attach one beside the pollers that submit requests. Taking the completions is their affair.
pub struct VolumePoller {
    doorbell: OwnedFd,
    last_hit: Time,
}

impl VolumePoller {
    pub fn new(volumes: &Volumes) -> io::Result<Self> {
        Ok(Self { doorbell: volumes.submitter.descriptor().try_clone_to_owned()?, last_hit: Time(0) })
    }
}

impl<Shared: BorrowMut<Volumes>> Poller<Shared> for VolumePoller {
    /// Starts the batched calls, takes results, and retries what waits.
    fn progress(&mut self, shared: &mut Shared, timers: &mut Timers<'_>, now: Time) -> usize {
        let Volumes { channels, completions, submitter, file_io, polled, .. } = shared.borrow_mut();
        let mut operations = submitter.submit_batch();
        for _ in 0..RESULTS_MAX {
            let Some((key, result)) = submitter.next_result() else { break };
            operations += 1;
            if !file_io.handle_result(key, result) {
                let channel = channels.held(key.volume);
                channel.handle_result(key.slot, result, submitter, completions);
                watch(polled, key.volume, channel);
            }
        }
        polled.retain(|&id| {
            let channel = channels.held(id);
            operations += channel.poll(now, submitter, completions, timers);
            channel.needs_polling()
        });
        if operations > 0 {
            self.last_hit = now;
        }
        operations
    }

    fn handle_timeout(&mut self, timer: Timer, shared: &mut Shared, _: &mut Timers<'_>, _: Time) {
        if let Some(channel) = shared.borrow_mut().channels.get_mut(VolumeId(timer.0)) {
            channel.is_due = true;
        }
    }

    fn arm(&mut self, shared: &mut Shared, now: Time) -> Wakeup {
        let submitter = &shared.borrow_mut().submitter;
        let awaits_disk = submitter.awaits_disk() && now < self.last_hit + DISK_POLL;
        if !awaits_disk && submitter.arm() { Wakeup::NEVER } else { Wakeup::Now }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbell.as_fd())
    }

    /// Requests that wait for a disk, for another core or at a gate do not count.
    fn has_work(&self, shared: &Shared) -> bool {
        let Volumes { channels, submitter, polled, .. } = shared.borrow();
        submitter.has_work() || polled.iter().any(|&id| channels.get(id).is_some_and(|it| it.is_dirty))
    }
}
