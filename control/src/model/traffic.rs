//! What connections have done, and the sums for each host of those that have closed.

use std::collections::HashMap;
use std::net::IpAddr;

use rocewell_boundary::{ConnectionCounter, ConnectionView, Protocol};
use rocewell_engine::StatsRegion;
use rocewell_engine::io_stats::Traffic;

/// Hosts choose their names, so beyond this the one that has been gone longest is forgotten.
const DEPARTED_MAX: usize = 1024;

/// `None` if it is not on a core yet, or has closed and another has its counters.
pub fn of_connection(region: &StatsRegion, view: &ConnectionView) -> Option<Traffic> {
    let (slot, mut traffic) = (view.counters?, Traffic::default());
    traffic.add_stats(region.io_stats(slot)?);
    (region.get(slot, ConnectionCounter::Id) == Some(view.id.0)).then_some(traffic)
}

/// The host's NQN, if it is a queue that does I/O on volumes.
pub fn block_host(view: &ConnectionView) -> Option<&str> {
    let is_block = matches!(view.protocol, Protocol::NvmeRdma | Protocol::NvmeTcp | Protocol::Direct);
    view.host.as_deref().filter(|_| is_block && view.queue.is_some_and(|queue| queue > 0))
}

/// By NQN and address. It keeps a host's sums from falling when its connections end.
#[derive(Default)]
pub struct Departed {
    /// Each with the count of departures at its last.
    hosts: HashMap<(String, IpAddr), (u64, Traffic)>,
    departures: u64,
}

impl Departed {
    /// For a connection that has just closed.
    pub fn add(&mut self, region: &StatsRegion, view: &ConnectionView) {
        let Some((host, traffic)) = block_host(view).zip(of_connection(region, view)) else { return };
        self.departures += 1;
        let (last, sum) = self.hosts.entry((host.to_owned(), view.peer.ip())).or_default();
        *last = self.departures;
        sum.add(&traffic);
        if self.hosts.len() > DEPARTED_MAX {
            let oldest = self.hosts.values().map(|(last, _)| *last).min();
            self.hosts.retain(|_, (last, _)| Some(*last) != oldest);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, IpAddr, &Traffic)> {
        self.hosts.iter().map(|((host, address), (_, traffic))| (host.as_str(), *address, traffic))
    }
}

#[cfg(test)]
mod tests {
    use rocewell_engine::io_stats::LimitWaits;

    use super::*;

    #[test]
    fn sums_outlast_their_connections_and_only_so_many_hosts_are_kept() {
        let (region, mut departed) = (StatsRegion::new().unwrap(), Departed::default());
        let mut close = |host: String| {
            let counters = region.unnamed_counters::<ConnectionCounter>();
            counters.io_stats().record_waits(LimitWaits { commands: 1, nanoseconds: 5, overruns: 0 });
            let view = ConnectionView::new(Protocol::NvmeTcp, "tcp".into(), ([192, 0, 2, 1], 1).into());
            let view = ConnectionView { host: Some(host), queue: Some(1), counters: counters.slot(), ..view };
            drop(counters);
            departed.add(&region, &view);
        };
        for number in 0..DEPARTED_MAX + 1 {
            close(format!("once-{number}"));
            close("often".into());
        }
        let waits = |name| departed.iter().find(|(host, ..)| *host == name).map(|(.., it)| it.waits.commands);
        assert_eq!(departed.iter().count(), DEPARTED_MAX);
        assert_eq!([waits("once-1"), waits("once-2"), waits("often")], [None, Some(1), Some(1025)]);
    }
}
