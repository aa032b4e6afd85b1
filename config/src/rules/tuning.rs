//! The rules for a listener's RoCE settings. What only one provider cannot do, that provider refuses.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::Rules;
use crate::{Key, Listener};

const DEFAULT_PARTITION: u32 = 0xffff;

/// A key, its value and its range.
fn numbers(listener: &Listener) -> [(&'static str, Option<u32>, RangeInclusive<u32>); 7] {
    [
        ("service_level", listener.service_level, 0..=7),
        ("hop_limit", listener.hop_limit, 1..=255),
        // Zero would mean that a lost packet is never sent again.
        ("ack_timeout", listener.ack_timeout, 1..=31),
        ("retry_count", listener.retry_count, 0..=7),
        ("rnr_retry_count", listener.rnr_retry_count, 0..=7),
        ("read_depth", listener.read_depth, 1..=128),
        // The least holds a core's shared receives and one host's deepest queues.
        ("completion_queue_depth", listener.completion_queue_depth, 4095..=(1 << 22) - 1),
    ]
}

impl Rules<'_> {
    pub(super) fn tuning(&mut self, key: &Key, listener: &Listener, earlier: &[Listener]) {
        self.in_range(key, "dscp", listener.dscp, 0..=63);
        let mut rdma_only = vec![
            ("partition_key", listener.partition_key.is_some()),
            ("relaxed_ordering", listener.relaxed_ordering.is_some()),
            ("shared_receives", listener.shared_receives.is_some()),
            ("reset_on_failure", listener.reset_on_failure.is_some()),
        ];
        let class = ("traffic_class", listener.traffic_class, 0..=255);
        for (field, value, range) in [class].into_iter().chain(numbers(listener)) {
            rdma_only.push((field, value.is_some()));
            self.in_range(key, field, value, range);
        }
        if listener.rdma_ip().is_none() {
            for (field, is_set) in rdma_only {
                self.require(!is_set, key.field(field), format_args!("{field} is for RDMA listeners only"));
            }
            return;
        }
        let has_both = listener.dscp.is_some() && listener.traffic_class.is_some();
        self.require(!has_both, key.field("traffic_class"), "set dscp or traffic_class, not both");
        if listener.partition_key.is_some_and(|key| key != DEFAULT_PARTITION) {
            let cause = "partition_key must be 0xffff: on RoCE, hosts connect in the default partition only; \
                         use a VLAN to keep traffic apart";
            self.refuse(key.field("partition_key"), cause);
        }
        if listener.reset_on_failure == Some(false) {
            let cause = "reset_on_failure must be true: a host cannot go on over a queue pair that has failed, \
                         so it is always destroyed and the host connects afresh";
            self.refuse(key.field("reset_on_failure"), cause);
        }
        let mut shared = earlier.iter().filter(|other| shares_endpoint(listener, other));
        if let Some((field, name)) = shared.find_map(|it| Some((difference(listener, it)?, it.name()))) {
            let cause = format!(
                "{field} differs from listener \"{name}\"; RDMA listeners on one IP address share it"
            );
            self.refuse(key.field(field), cause);
        }
    }
}

impl Listener {
    /// Whether it takes its RDMA settings from the other listeners on its address, for it has none of its own.
    pub fn follows_others(&self) -> bool {
        !self.protocol.needs_rdma()
            && self.provider.is_none()
            && self.traffic_class().is_none()
            && self.relaxed_ordering.or(self.shared_receives).is_none()
            && numbers(self).iter().all(|(_, value, _)| value.is_none())
    }

    /// The listener whose RDMA settings hold for this one on `address`.
    pub fn leader<'a>(&'a self, listeners: &'a [Self], address: IpAddr) -> &'a Self {
        let leads =
            |other: &&Self| !other.follows_others() && other.rdma_ip().is_some_and(|ip| overlap(ip, address));
        listeners.iter().find(leads).filter(|_| self.follows_others()).unwrap_or(self)
    }
}

fn shares_endpoint(listener: &Listener, other: &Listener) -> bool {
    let own_ip = |each: &Listener| each.rdma_ip().filter(|_| !each.follows_others());
    own_ip(listener).zip(own_ip(other)).is_some_and(|(ours, theirs)| overlap(ours, theirs))
}

fn overlap(ours: IpAddr, theirs: IpAddr) -> bool {
    let is_covered = (ours.is_unspecified() || theirs.is_unspecified()) && ours.is_ipv4() == theirs.is_ipv4();
    ours == theirs || is_covered
}

fn difference(listener: &Listener, other: &Listener) -> Option<&'static str> {
    let class = if listener.traffic_class.is_some() { "traffic_class" } else { "dscp" };
    let numbers = numbers(listener).into_iter().zip(numbers(other));
    [
        ("provider", listener.provider() != other.provider()),
        (class, listener.traffic_class() != other.traffic_class()),
        ("relaxed_ordering", listener.relaxed_ordering() != other.relaxed_ordering()),
        ("shared_receives", listener.shared_receives() != other.shared_receives()),
    ]
    .into_iter()
    .chain(numbers.map(|((field, ours, _), (_, theirs, _))| (field, ours != theirs)))
    .find_map(|(field, differs)| differs.then_some(field))
}
