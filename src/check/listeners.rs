//! What each listener would get: its interface, its provider, and for verbs its device.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use rocewell_config::{Config, Key, Listener, Size};
use rocewell_dataplane::rdma_options;
use rocewell_engine::numa::Node;
use rocewell_fabric::select::{self, Choice, LocalAddress, ProviderKind, SOFT_CONFLICT_CURE};
use rocewell_fabric::verbs::Sizes;
use rocewell_fabric::{FabricError, soft, verbs};
use rocewell_wire::roce::{MTU_MAX, UDP_PORT};

use super::Findings;

/// The RDMA addresses that would be open, which each take memory.
pub type Endpoints = std::collections::BTreeMap<IpAddr, Endpoint>;

pub struct Endpoint {
    /// The first listener on it.
    pub key: Key,
    /// Of each core.
    pub shared_receives: u32,
    /// For verbs.
    pub sizes: Option<Sizes>,
    pub has_objects: bool,
}

/// While the appliance `is_running`, it holds its own ports.
pub fn examine(config: &Config, is_running: bool, findings: &mut Findings) -> std::io::Result<Endpoints> {
    let (local, mut endpoints) = (select::local_addresses()?, Endpoints::default());
    for (index, listener) in config.listeners.iter().enumerate() {
        let (key, address) = (Key::new("listener").index(index), listener.address.0);
        findings.fact("listener", format!("{}: {} on {address}", listener.name(), listener.protocol));
        let places = places(address.ip(), &local);
        if places.is_empty() {
            let cure = "add it or bring its interface up, or choose an address from `ip address`";
            let cause = format!("no interface that is up has the address {}; {cure}", address.ip());
            findings.problem(key.field("address"), cause);
        }
        if listener.protocol.uses_tcp()
            && !is_running
            && let Err(cause) = probe_tcp(address)
        {
            // The default config has one, and hosts can connect without it.
            match listener.discovery_only {
                true => findings.advise(format!("there will be no discovery on its own port: {cause}")),
                false => findings.problem(key.field("address"), cause),
            }
        }
        let mut examine_rdma = |place: &LocalAddress, findings: &mut Findings| {
            let mut failures = Vec::new();
            let leader = listener.leader(&config.listeners, place.address);
            match rdma(config, leader, place, is_running, findings, &mut failures) {
                Ok((shared_receives, sizes)) => {
                    let endpoint = Endpoint { key: key.clone(), shared_receives, sizes, has_objects: false };
                    endpoints.entry(place.address).or_insert(endpoint).has_objects |=
                        !listener.protocol.needs_rdma();
                }
                Err(error) => failures.push(("provider", error.to_string())),
            }
            for (field, cause) in failures {
                if listener.protocol.needs_rdma() {
                    findings.problem(key.field(field), cause);
                } else {
                    findings.advise(format!("objects on {} will move by HTTP only: {cause}", place.address));
                }
            }
        };
        for place in places {
            findings.detail(format!("{} is on {}, link MTU {}", place.address, place.interface, place.mtu));
            placement(config, listener, &place, findings);
            if listener.rdma_ip() == Some(address.ip()) {
                examine_rdma(&place, findings);
            }
        }
        if let Some(apart) = listener.rdma_address.filter(|apart| *apart != address.ip()) {
            match self::places(apart, &local).first() {
                Some(place) => examine_rdma(place, findings),
                None => findings
                    .problem(key.field("rdma_address"), format!("no interface that is up has {apart}")),
            }
        }
    }
    Ok(endpoints)
}

/// The local addresses that a listener's stands for.
fn places(address: IpAddr, local: &[LocalAddress]) -> Vec<LocalAddress> {
    let family = local.iter().filter(|place| place.address.is_ipv4() == address.is_ipv4());
    if address.is_unspecified() {
        return family.cloned().collect();
    }
    let is_link_local = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let has_it = |own: IpAddr| own == address || own.is_loopback() && address.is_loopback();
    match family.clone().find(|place| has_it(place.address)) {
        Some(place) => vec![LocalAddress { address, ..place.clone() }],
        // These are not listed. Binding shows whether TCP has it, and RDMA refuses it.
        None if is_link_local => vec![LocalAddress { address, interface: "its link".into(), mtu: 1280 }],
        None => Vec::new(),
    }
}

pub fn probe_tcp(address: SocketAddr) -> Result<(), String> {
    let Err(error) = TcpListener::bind(address) else { return Ok(()) };
    let cure = match error.kind() {
        ErrorKind::AddrInUse => "stop what holds it (`ss -tlnp` names that), or choose another port",
        ErrorKind::PermissionDenied => "choose a port from 1024 up",
        _ => return Ok(()),
    };
    Err(format!("cannot listen on {address}: {error}; {cure}"))
}

fn placement(config: &Config, listener: &Listener, place: &LocalAddress, findings: &mut Findings) {
    let cores = rocewell_control::listener_cores(listener, &super::cores(config));
    let near = rocewell_control::nic_cpus(&place.interface);
    let far: Vec<_> = cores.iter().filter(|core| !near.contains(core)).collect();
    if near.is_empty() {
        findings.detail(format!("cores {cores:?}; the interface has no NUMA node"));
    } else if far.is_empty() {
        findings.detail(format!("cores {cores:?}, on the NIC's NUMA node"));
    } else {
        findings.detail(format!("cores {cores:?}"));
        findings.advise(format!(
            "cores {far:?} are on another NUMA node than {}, which costs latency; choose from {near:?}",
            place.interface
        ));
    }
}

/// Returns an [`Endpoint`]'s shared receives and sizes. Each of the `failures` names a field of the listener.
fn rdma(
    config: &Config,
    listener: &Listener,
    place: &LocalAddress,
    is_running: bool,
    findings: &mut Findings,
    failures: &mut Vec<(&'static str, String)>,
) -> Result<(u32, Option<Sizes>), FabricError> {
    let (provider, tuning) = rocewell_control::rdma_settings(listener);
    let Choice { kind, reason } = rdma_options::choose(provider, place.address)?;
    findings.detail(format!("provider {kind}: {reason}"));
    let nodes = super::cores(config).into_iter().map(Node::of_cpu).collect();
    let options = rdma_options::options(place.address, tuning, nodes);
    let (mtu, sizes) = match kind {
        ProviderKind::Verbs => {
            let found = verbs::query(&options)?;
            let verbs::DeviceInfo { device, port, gid_index, gid, .. } = &found;
            findings.detail(format!("device {device} port {port}, GID {gid_index} ({gid}, RoCE v2)"));
            if !found.is_active {
                let cause = format!("the link of {device} is down; see to its cable and its switch port");
                failures.push(("address", cause));
            }
            (found.mtu, Some(found.sizes))
        }
        ProviderKind::Soft => {
            let found = soft::query(&options, place.mtu)?;
            receive_buffer(found.receive_buffer, findings);
            let bound = (!is_running).then(|| UdpSocket::bind((place.address, UDP_PORT)));
            if let Some(conflict) = select::soft_conflict(place.address) {
                failures.push(("provider", format!("{conflict}; {SOFT_CONFLICT_CURE}")));
            } else if let Some(Err(error)) = bound {
                let cure =
                    "stop what holds it, or use provider = \"verbs\" if that is the kernel's Soft-RoCE";
                let cause = format!("cannot bind UDP port {UDP_PORT} on {}: {error}; {cure}", place.address);
                failures.push(("address", cause));
            }
            (found.mtu, None)
        }
    };
    findings.detail(format!("RoCE MTU {mtu}"));
    if mtu < MTU_MAX as u32 {
        findings.advise(format!(
            "RoCE packets on {0} carry {mtu} bytes; for {MTU_MAX}, run `ip link set {0} mtu 9000`, and do the \
             same on every switch and host",
            place.interface
        ));
    }
    if tuning.traffic_class.is_none() && (kind == ProviderKind::Verbs || !place.address.is_loopback()) {
        let unmarked =
            if kind == ProviderKind::Verbs { "any S3 or direct connections" } else { "all connections" };
        findings.advise(format!(
            "{unmarked} on {} send RoCE in traffic class 0, which a lossless network does not protect; set \
             traffic_class as on the hosts, or to 0 if that is meant",
            place.address
        ));
    }
    Ok((sizes.map_or(options.shared_receives, |sizes| sizes.capacity.shared_receives), sizes))
}

fn receive_buffer(bytes: usize, findings: &mut Findings) {
    const ADVISED: usize = 4 << 20;
    findings.detail(format!("receive buffer {} for each core", Size(bytes as u64 >> 10 << 10)));
    if bytes < ADVISED {
        let limit = fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap_or_default();
        findings.advise(format!(
            "net.core.rmem_max is {}, which limits soft RoCE's speed; run `sysctl net.core.rmem_max={ADVISED} \
             net.core.wmem_max={ADVISED}`",
            limit.trim()
        ));
    }
}
