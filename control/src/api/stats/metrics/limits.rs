//! Volumes' rate limits, and the waits for them.

use rocewell_engine::io_stats::Traffic;

use super::{Page, label};
use crate::model::Appliance;

impl Page {
    pub(super) fn limits(&mut self, appliance: &Appliance) {
        let volumes = || appliance.config.volumes.iter().map(|it| (label("volume", it.name.as_str()), it));
        self.gauge("volume_max_iops", "The volume's limit on operations a second, if it has one.");
        volumes().for_each(|(labels, volume)| self.sample_if_known(&labels, volume.max_iops));
        self.gauge("volume_max_bandwidth_bytes", "The volume's limit on bytes a second, if it has one.");
        volumes().for_each(|(labels, it)| self.sample_if_known(&labels, it.max_bandwidth.map(|size| size.0)));
    }

    pub(super) fn limit_waits(&mut self, scope: &str, members: &[(&String, &Traffic)]) {
        self.counter(&format!("{scope}_limit_waits_total"), "Commands that waited for a rate limit.");
        members.iter().for_each(|(labels, it)| self.sample("", &[labels], it.waits.commands));
        self.counter(&format!("{scope}_limit_wait_seconds_total"), "The sum of their waits.");
        members.iter().for_each(|(labels, it)| self.seconds("", &[labels], it.waits.nanoseconds));
        let help = "Commands that exceeded a rate limit, as their host would have timed out.";
        self.counter(&format!("{scope}_limit_overruns_total"), help);
        members.iter().for_each(|(labels, it)| self.sample("", &[labels], it.waits.overruns));
    }
}
