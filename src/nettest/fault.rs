//! What can be wrong with a path: each fault's likely cause, and its cure.

use std::net::SocketAddr;

use rocewell::messaging::Path;
use rocewell::{Error, ErrorKind};
use rocewell_wire::roce::{OVERHEAD_MAX, UDP_PORT};

use super::probe::{Ways, is_silence};

/// From here on, going back for each lost packet costs much of a fast link.
const LOSS_PERCENT_MAX: f64 = 0.1;

/// Its text is the cause.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("RoCE cannot be opened on this host: {0}")]
    Local(Error),
    #[error("{1}")]
    NotConnected(SocketAddr, Error),
    #[error("the appliance answers on TCP, but not on RoCE: UDP between {} and {} is probably blocked", .0.local, .0.peer)]
    Blocked(Path),
    #[error("with UDP port 4791 taken, a client gets no answer: {0}")]
    NotShared(Box<Self>),
    #[error(
        "small packets pass, but large ones are dropped {}: both ends use a RoCE MTU of {}, and a link between them has a \
         smaller MTU",
        direction(.passing.map(|mtu| mtu < Some(.path.mtu.min(.path.peer_mtu)))),
        .path.mtu.min(.path.peer_mtu)
    )]
    LargeDropped { path: Path, passing: Ways<Option<u32>> },
    #[error(
        "this host's link carries a RoCE MTU of {}, and the appliance's {}. Rocewell's clients use the smaller, but an \
         NVMe host with the larger is refused",
        .0.mtu,
        .0.peer_mtu
    )]
    MtusDiffer(Path),
    #[error("packets are lost or reordered {}", direction(.0.map(|percent| percent > 0.0)))]
    Loss(Ways<f64>),
    #[error("this host's UDP socket overflowed, and dropped {0} datagrams")]
    SocketFull(u64),
    #[error("a call failed: {0}")]
    Interrupted(Error),
}

fn direction(is_affected: Ways<bool>) -> &'static str {
    match (is_affected.to, is_affected.from) {
        (true, false) => "on the way to the appliance",
        (false, true) => "on the way from the appliance",
        _ => "in both directions",
    }
}

impl Fault {
    pub fn of_mtus(path: Path, passing: Ways<Option<u32>>) -> Option<Self> {
        (passing.to.min(passing.from) < Some(path.mtu.min(path.peer_mtu)))
            .then_some(Self::LargeDropped { path, passing })
    }

    /// If not, the path works, and this is a warning.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::NotShared(_) | Self::MtusDiffer(_) | Self::SocketFull(_) => false,
            Self::Loss(percent) => percent.to.max(percent.from) >= LOSS_PERCENT_MAX,
            _ => true,
        }
    }

    pub fn cure(&self) -> String {
        match self {
            Self::Local(_) => "check the route to the appliance, --source and --provider".into(),
            Self::NotConnected(listener, error) => match error.kind() {
                ErrorKind::PermissionDenied => "test as a host that an export admits, with --hostnqn and --secret-file".into(),
                ErrorKind::TimedOut => {
                    format!("check the address and the route, and open TCP port {} in every firewall", listener.port())
                }
                ErrorKind::InvalidInput => "give this client a --source address of its own".into(),
                _ => format!(
                    "give the address of a direct listener that `rocewell status` shows as listening; `rocewell listener \
                     create --protocol direct --address {}` on the appliance makes one",
                    SocketAddr::new(listener.ip(), 4430)
                ),
            },
            Self::Blocked(path) => format!(
                "allow UDP port 4791 to the appliance, and {} to this host, in both machines' firewalls and on the \
                 switches; remove any NAT between them",
                if path.local.port() == UDP_PORT { "UDP port 4791" } else { "UDP from its port 4791 to ports 49152-65535" }
            ),
            Self::NotShared(fault) => fault.cure(),
            Self::LargeDropped { path, passing } => {
                let ip_bytes = if path.local.is_ipv4() { 28 } else { 48 };
                let needed = path.mtu.min(path.peer_mtu) + OVERHEAD_MAX as u32 + ip_bytes;
                let raise = format!("raise the MTU of every switch port and router on the path to at least {needed}");
                match passing.to.min(passing.from) {
                    Some(mtu) => {
                        let link = if mtu == 1024 { 1500 } else { mtu + OVERHEAD_MAX as u32 + ip_bytes };
                        format!("{raise}, or lower that of both machines' interfaces to {link}")
                    }
                    None => raise,
                }
            }
            Self::MtusDiffer(_) => "give both machines' interfaces the same MTU".into(),
            Self::Loss(_) => "look for errors and discards on each port of the path (`ip -s link`, `ethtool -S`), and for \
                              dropped_socket_full in `rocewell stats`; under congestion, put RoCE in a class with PFC and ECN"
                .into(),
            Self::SocketFull(_) => "run `sysctl net.core.rmem_max=16777216` on this host".into(),
            Self::Interrupted(error) if is_silence(error) => {
                "the path stalls under load: look for heavy loss or a pause storm on the switches, or raise --timeout".into()
            }
            Self::Interrupted(_) => "see `rocewell connections recent` on the appliance".into(),
        }
    }
}
