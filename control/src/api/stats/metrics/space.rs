//! The bytes of pools, volumes and snapshots, as last surveyed. A scrape waits for no disk.

use rocewell_config::Name;

use super::{Page, label};
use crate::api::pools::{self, PoolStatus};
use crate::model::Appliance;

type PoolFigure = (&'static str, &'static str, fn(&PoolStatus) -> Option<u64>);

const POOL_FIGURES: [PoolFigure; 5] = [
    ("pool_online", "Whether the pool is open. Its other series are absent while it is not.", |pool| {
        Some((pool.state == "online").into())
    }),
    ("pool_capacity_bytes", "The size of the pool's filesystem, or of its Ceph pool.", |pool| pool.capacity),
    ("pool_used_bytes", "How much of that is in use, by anything.", |pool| pool.used),
    ("pool_provisioned_bytes", "Its volumes' sizes, and what its snapshots hold.", |pool| pool.provisioned),
    ("pool_available_bytes", "What it can still admit without overcommit.", |pool| pool.available),
];

/// Labels, a size and what is allocated.
type Extent = (String, Option<u64>, Option<u64>);

impl Page {
    pub(super) fn space(&mut self, appliance: &Appliance) {
        let pools = pools::all(appliance);
        for (name, help, figure) in POOL_FIGURES {
            self.gauge(name, help);
            for pool in &pools {
                self.sample_if_known(&label("pool", pool.name.as_str()), figure(pool));
            }
        }
        let volumes = appliance.config.volumes.iter().map(|volume| {
            let labels = labels(None, &volume.name, volume.placed_in.as_ref());
            (labels, appliance.open_size(volume), appliance.allocated(volume))
        });
        self.extents("volume", &Vec::from_iter(volumes));
        let snapshots = appliance.pools.snapshots().map(|(store, name, it)| {
            (labels(Some(name), &it.record.volume, store.pool()), Some(it.size), Some(it.allocated))
        });
        self.extents("snapshot", &Vec::from_iter(snapshots));
    }

    fn extents(&mut self, kind: &str, members: &[Extent]) {
        self.gauge(&format!("{kind}_size_bytes"), "Its size, as a host sees it.");
        members.iter().for_each(|(labels, size, _)| self.sample_if_known(labels, *size));
        self.gauge(
            &format!("{kind}_allocated_bytes"),
            "The data that it holds, whether or not it shares that.",
        );
        members.iter().for_each(|(labels, _, allocated)| self.sample_if_known(labels, *allocated));
    }

    pub(super) fn sample_if_known(&mut self, labels: &str, value: Option<u64>) {
        if let Some(value) = value {
            self.sample("", &[labels], value);
        }
    }
}

/// One allocation for each of what may be 65,536 snapshots: a name has nothing to escape.
fn labels(snapshot: Option<&Name>, volume: &Name, pool: Option<&Name>) -> String {
    let [start, snapshot, end] = snapshot.map_or([""; 3], |name| ["snapshot=\"", name.as_str(), "\","]);
    [start, snapshot, end, "volume=\"", volume.as_str(), "\",pool=\"", pool.map_or("", Name::as_str), "\""]
        .concat()
}
