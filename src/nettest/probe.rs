//! Calls that show whether packets pass, and up to which size.

use std::fmt;
use std::time::Duration;

use rocewell::messaging::{Options, Path};
use rocewell::rpc::{Call, Node, Url};
use rocewell::{Error, ErrorKind, Memory};
use rocewell_fabric::QueuePairError;
use rocewell_wire::messaging::{EAGER_MAX, PACKET_BYTES};
use serde::Serialize;

use super::fault::Fault;

const MTU_MIN: u32 = 256;
const MEMORY_BYTES: usize = 16 << 20;
/// What a message takes of its packet, beside its bytes.
const FRAMING_BYTES: usize = PACKET_BYTES - EAGER_MAX;

/// Something of each direction: to the appliance, and from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Ways<T> {
    pub to: T,
    pub from: T,
}

impl<T> Ways<T> {
    pub fn map<U>(self, change: impl Fn(T) -> U) -> Ways<U> {
        Ways { to: change(self.to), from: change(self.from) }
    }
}

impl<T: fmt::Display> fmt::Display for Ways<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} to the appliance, {} from it", self.to, self.from)
    }
}

/// What the soft provider has counted.
#[derive(Clone, Copy)]
pub struct Losses {
    /// Times that the receiver found a packet missing.
    pub gaps: Ways<u64>,
    pub socket_drops: u64,
}

/// A node whose one peer is an echo service that has answered.
pub struct Echo {
    pub node: Node,
    pub memory: Memory,
    pub path: Path,
    url: Url,
}

impl Echo {
    pub fn reach(url: Url, options: &Options) -> Result<Self, Fault> {
        let memory = Memory::new(MEMORY_BYTES).map_err(Fault::Local)?;
        let mut node = Node::open(url.address().ip(), &memory, options).map_err(Fault::Local)?;
        node.set_peers(1);
        node.dial(0, &url.to_string()).map_err(|error| Fault::NotConnected(url.address(), error))?;
        let path = ping(&mut node, 0)?;
        Ok(Self { node, memory, path, url })
    }

    /// The largest RoCE MTU that passes each way, of those that both ends allow. It leaves the connection unusable.
    pub fn largest_packets(&mut self) -> Result<Ways<Option<u32>>, Fault> {
        let to = self.largest(|bytes| Ways { to: bytes, from: 0 })?;
        // Nothing overtakes a packet that cannot pass.
        self.node.churn(0).map_err(|error| Fault::NotConnected(self.url.address(), error))?;
        Ok(Ways { to, from: self.largest(|bytes| Ways { to: 0, from: bytes })? })
    }

    fn largest(&mut self, sizes: impl Fn(usize) -> Ways<usize>) -> Result<Option<u32>, Fault> {
        let (mut passed, most) = (None, self.path.mtu.min(self.path.peer_mtu));
        for mtu in (MTU_MIN.ilog2()..=most.ilog2()).map(|power| 1 << power) {
            if !is_answered(&mut self.node, 0, sizes(mtu as usize - FRAMING_BYTES))? {
                break;
            }
            passed = Some(mtu);
        }
        Ok(passed)
    }

    /// `None` with an RDMA device, which repairs losses unseen.
    pub fn losses(&mut self) -> Option<Losses> {
        let statistics = self.node.statistics();
        let count = |name| statistics.iter().find(|(each, _)| *each == name).map(|(_, count)| *count);
        let gaps = Ways { to: count("roce_naks_received")?, from: count("roce_naks_sent")? };
        Some(Losses { gaps, socket_drops: count("roce_socket_drops")? })
    }
}

/// Connecting takes only TCP, so this is the first that shows RoCE to work.
pub fn ping(node: &mut Node, peer: usize) -> Result<Path, Fault> {
    let path = node.path(peer).map_err(Fault::Interrupted)?;
    is_answered(node, peer, Ways { to: 0, from: 0 })?.then_some(path).ok_or(Fault::Blocked(path))
}

/// Whether this is how a call fails whose packets never arrive.
pub fn is_silence(error: &Error) -> bool {
    error.kind() == ErrorKind::TimedOut
        || error.to_string().ends_with(&QueuePairError::RetriesExceeded.to_string())
}

pub fn echo_call<'a>(request: impl Into<rocewell::messaging::Payload<'a>>, response: usize) -> Call<'a> {
    Call::new(request).argument(response as u32 + 1)
}

fn is_answered(node: &mut Node, peer: usize, sizes: Ways<usize>) -> Result<bool, Fault> {
    let mut completions = Vec::new();
    node.call(peer, echo_call(&[0; EAGER_MAX][..sizes.to], sizes.from));
    while completions.is_empty() {
        node.progress(&mut completions, Duration::MAX);
    }
    match completions.remove(0).result {
        Ok(_) => Ok(true),
        Err(error) if is_silence(&error) => Ok(false),
        Err(error) => Err(Fault::Interrupted(error)),
    }
}

/// Why calls that had been answered no longer are, if the path is to blame.
pub fn diagnose(url: Url, options: &Options) -> Option<Fault> {
    match Echo::reach(url, options) {
        Ok(mut echo) => Fault::of_mtus(echo.path, echo.largest_packets().ok()?),
        Err(fault) => matches!(fault, Fault::Blocked(_)).then_some(fault),
    }
}
