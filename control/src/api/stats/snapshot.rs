//! One reading of every counter. It borrows its names, so that a scrape allocates little.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rocewell_boundary::{ConnectionView, Group};
use rocewell_engine::io_stats::{BOUNDS_NANOSECONDS, Traffic};
use rocewell_engine::{Scope, StatsRegion, Time};
use rocewell_objects::TransferStats;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::commands::{CommandStats, Commands};
use super::objects::S3Stats;
use crate::api::audience::Audience;
use crate::model::{Appliance, traffic};

/// Every counter starts from zero with the dataplane, but those of `transfers` and `s3` with control.
#[derive(Default, Serialize, ToSchema)]
pub struct Stats<'a> {
    /// The dataplane's pid, while there is one. Compare two readings only if it is the same.
    pub dataplane: Option<u32>,
    /// When the counters were read, on the machine's monotonic clock.
    time_nanoseconds: u64,
    /// The inclusive upper bounds of `latency_buckets`. One more bucket takes all that is slower.
    latency_bounds_nanoseconds: &'a [u64],
    /// By CPU number.
    #[schema(value_type = BTreeMap<String, BTreeMap<String, u64>>)]
    pub cores: BTreeMap<usize, Totals<'a>>,
    /// What each core has lent out, by CPU number. These are levels, and may be half a second old.
    #[schema(value_type = BTreeMap<String, BTreeMap<String, u64>>)]
    pub pools: BTreeMap<usize, Totals<'a>>,
    #[schema(value_type = BTreeMap<String, VolumeStats>)]
    pub volumes: BTreeMap<&'a str, VolumeStats<'a>>,
    /// Oldest first.
    pub connections: Vec<ConnectionStats<'a>>,
    /// The sums of each host's I/O queues, with those that have closed since control started. By NQN; or by address,
    /// without the admin token.
    pub hosts: BTreeMap<String, HostStats>,
    #[schema(value_type = BTreeMap<String, BTreeMap<String, u64>>)]
    pub transports: BTreeMap<&'a str, Totals<'a>>,
    pub transfers: TransferStats,
    pub s3: S3Stats,
}

/// Beside `commands` and `limit` are the backend's counters, by name.
#[derive(Default, Serialize, ToSchema)]
pub struct VolumeStats<'a> {
    #[serde(flatten)]
    #[schema(ignore, value_type = BTreeMap<String, u64>)]
    pub backend: Totals<'a>,
    #[serde(flatten, serialize_with = "describe")]
    #[schema(value_type = TrafficStats, inline)]
    pub traffic: Traffic,
}

#[derive(Serialize, ToSchema)]
pub struct ConnectionStats<'a> {
    pub id: u64,
    pub listener: &'a str,
    #[schema(value_type = String)]
    pub peer: SocketAddr,
    pub core: usize,
    pub queue: Option<u16>,
    pub host: Option<&'a str>,
    pub subsystem: Option<&'a str>,
    #[serde(flatten, serialize_with = "describe")]
    #[schema(value_type = TrafficStats, inline)]
    pub traffic: Traffic,
}

#[derive(Default, Serialize, ToSchema)]
pub struct HostStats {
    /// Its I/O queues that are open.
    pub queues: u64,
    #[serde(flatten, serialize_with = "describe")]
    #[schema(value_type = TrafficStats, inline)]
    pub traffic: Traffic,
}

#[derive(Serialize, ToSchema)]
struct TrafficStats<'a> {
    #[schema(value_type = BTreeMap<String, CommandStats>)]
    commands: Commands<'a>,
    limit: LimitStats,
}

/// Waits for a volume's rate limits. Each is counted when it ends.
#[derive(Serialize, ToSchema)]
struct LimitStats {
    /// Commands that waited.
    waits: u64,
    /// The sum of their waits.
    wait_nanoseconds: u64,
    /// Those of them that exceeded the limit, as they had waited 20 s.
    overruns: u64,
}

/// The sums of one scope's groups, which all have the same names.
#[derive(Default)]
pub struct Totals<'a>(pub Vec<(&'a str, u64)>);

impl<'a> Stats<'a> {
    pub fn read(appliance: &'a Appliance, audience: Audience) -> Self {
        let (time_nanoseconds, latency_bounds_nanoseconds) = (Time::now().0, &BOUNDS_NANOSECONDS);
        let mut transfers = appliance.objects.transfers.stats();
        transfers.keys.retain(|_, _| audience != Audience::Anybody);
        let s3 = S3Stats::read(appliance, audience);
        let mut stats =
            Self { time_nanoseconds, latency_bounds_nanoseconds, transfers, s3, ..Self::default() };
        let Some(dataplane) = &appliance.dataplane else { return stats };
        let region = &dataplane.stats_region;
        stats.dataplane = Some(dataplane.pid);
        for group in &dataplane.view.counters {
            match &group.scope {
                Scope::Core(cpu) => stats.cores.entry(*cpu).or_default().add(region, group),
                Scope::Pools(cpu) => stats.pools.entry(*cpu).or_default().add(region, group),
                Scope::Transport(name) => stats.transports.entry(name).or_default().add(region, group),
                Scope::Volume(name) => {
                    let volume = stats.volumes.entry(name).or_default();
                    volume.backend.add(region, group);
                    region.io_stats(group.slot).into_iter().for_each(|io| volume.traffic.add_stats(io));
                }
            }
        }
        for (host, address, traffic) in dataplane.departed.iter() {
            stats.host(host, address, audience).traffic.add(traffic);
        }
        stats.connections.reserve(appliance.connections.count());
        for view in appliance.connections.views() {
            let Some(traffic) = traffic::of_connection(region, view) else { continue };
            if let Some(host) = traffic::block_host(view) {
                let host = stats.host(host, view.peer.ip(), audience);
                host.queues += 1;
                host.traffic.add(&traffic);
            }
            stats.connections.push(ConnectionStats::new(view, traffic, audience));
        }
        stats
    }

    fn host(&mut self, nqn: &str, address: IpAddr, audience: Audience) -> &mut HostStats {
        let is_named = audience == Audience::Operator && !nqn.is_empty();
        self.hosts.entry(if is_named { nqn.to_owned() } else { address.to_string() }).or_default()
    }
}

impl<'a> ConnectionStats<'a> {
    fn new(view: &'a ConnectionView, traffic: Traffic, audience: Audience) -> Self {
        Self {
            id: view.id.0,
            listener: &view.listener,
            peer: view.peer,
            core: view.core,
            queue: view.queue,
            host: view.host.as_deref().map(|host| audience.name_of(view.protocol.into(), host)),
            subsystem: view.subsystem.as_deref(),
            traffic,
        }
    }
}

impl<'a> Totals<'a> {
    fn add(&mut self, region: &StatsRegion, group: &'a Group) {
        if self.0.is_empty() {
            return self.0.extend(region.read(group));
        }
        for ((_, total), (_, value)) in self.0.iter_mut().zip(region.read(group)) {
            *total = total.wrapping_add(value);
        }
    }
}

impl Serialize for Totals<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}

fn describe<S: Serializer>(traffic: &Traffic, serializer: S) -> Result<S::Ok, S::Error> {
    let waits = traffic.waits;
    let limit =
        LimitStats { waits: waits.commands, wait_nanoseconds: waits.nanoseconds, overruns: waits.overruns };
    TrafficStats { commands: Commands(traffic), limit }.serialize(serializer)
}
