//! How RDMA is opened on an address. `rocewell check` asks the same of the machine as the dataplane does.

use std::net::IpAddr;

pub use rocewell_block::rdma::queue_shape;
use rocewell_boundary::{CONNECTIONS_MAX, Provider, Tuning};
use rocewell_core::limits::SHARED_RECEIVES;
use rocewell_engine::numa::Node;
use rocewell_fabric::select::{self, Choice, ProviderKind};
use rocewell_fabric::{FabricError, Options};

pub fn choose(provider: Provider, address: IpAddr) -> Result<Choice, FabricError> {
    let configured = |kind| Ok(Choice { kind, reason: "the config asks for it".into() });
    match provider {
        Provider::Auto => select::choose(address),
        Provider::Soft => configured(ProviderKind::Soft),
        Provider::Verbs => configured(ProviderKind::Verbs),
    }
}

/// `nodes` has each core's.
pub fn options(address: IpAddr, tuning: Tuning, nodes: Vec<Node>) -> Options {
    Options {
        workers: nodes.len(),
        nodes,
        shared_receives: if tuning.shared_receives == Some(false) { 0 } else { SHARED_RECEIVES },
        // A direct queue has two, and a handshake may try a few more.
        queue_pairs_max: 2 * CONNECTIONS_MAX as u32,
        tuning,
        ..Options::new(address)
    }
}
