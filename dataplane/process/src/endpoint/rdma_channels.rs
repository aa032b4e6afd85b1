//! The handshake of an RDMA channel.

use std::sync::Arc;

use rocewell_boundary::{RdmaChannelKind, Reply};
use rocewell_core::rdma::SetupError;
use rocewell_engine::numa::Node;
use rocewell_fabric::handshake::Preconnection;
use rocewell_fabric::{Access, Endpoint, Fabric};
use rocewell_messaging::MessageChannel;
use rocewell_transfer::services::MessageConnection;
use rocewell_transfer::{Channel, Staging};

use super::AdmitError;
use crate::cores::{Cores, NewConnection, Provider, Route};
use crate::registry::Reserved;

/// Makes more memory that an RDMA channel's peer may read. It can block.
pub type Lender = Arc<dyn Fn(usize) -> Result<Staging, SetupError> + Send + Sync>;
/// Makes an RDMA channel's memory. It can block.
pub type Stager = Box<dyn FnOnce() -> StageResult + Send>;
pub type StageResult = Result<Box<dyn UnconnectedChannel>, SetupError>;

type Connected = Result<Option<Lender>, AdmitError>;

/// An RDMA channel's memory, and later its queue pair too, with the provider's type hidden. Dropping it can take long.
pub trait UnconnectedChannel: Send {
    /// Adds a queue pair, for a peer that will begin with `psn`.
    fn preconnect(&mut self, entry: Reserved<'_>, psn: u32) -> Result<Reply, AdmitError>;

    /// Sends it to its core, and gives a stream its lender.
    fn connect(self: Box<Self>, entry: Reserved<'_>, peer: &Endpoint, cores: &mut Cores) -> Connected;
}

pub(super) fn stager<F: Provider>(fabric: F, route: Route, node: Node, kind: RdmaChannelKind) -> Stager {
    Box::new(move || {
        let _near = node.prefer();
        let (domain, access) = match kind {
            RdmaChannelKind::Objects => (fabric.shared_domain().clone(), Access::LOCAL),
            RdmaChannelKind::PutBuffer(_) => (fabric.create_domain()?, Staging::PUT_BUFFER),
            RdmaChannelKind::Echo | RdmaChannelKind::Stream => (fabric.create_domain()?, Staging::LENT),
        };
        let staging = Staging::new(&fabric, &domain, kind.staging_bytes() as usize, access)?;
        Ok(Box::new(Staged { queue_pair: None, staging, domain, fabric, route, node, kind }))
    })
}

/// Its parts are dropped in this order.
struct Staged<F: Fabric> {
    queue_pair: Option<Preconnection<F::QueuePair>>,
    staging: Staging,
    domain: F::Domain,
    fabric: F,
    route: Route,
    node: Node,
    kind: RdmaChannelKind,
}

impl<F: Provider> UnconnectedChannel for Staged<F> {
    fn preconnect(&mut self, entry: Reserved<'_>, psn: u32) -> Result<Reply, AdmitError> {
        let _near = self.node.prefer();
        let shape = match self.kind {
            RdmaChannelKind::Echo | RdmaChannelKind::Stream => MessageChannel::shape(self.route.core),
            RdmaChannelKind::Objects | RdmaChannelKind::PutBuffer(_) => {
                Channel::<F>::shape(&self.staging, self.route.core)
            }
        };
        let queue_pair =
            Preconnection::admitted(&self.fabric, &self.domain, shape, psn, |each| entry.may_use(each))?;
        let put_buffer = self.staging.put_buffer();
        Ok(Reply::QueuePair { blob: self.queue_pair.insert(queue_pair).blob(), put_buffer })
    }

    fn connect(self: Box<Self>, mut entry: Reserved<'_>, peer: &Endpoint, cores: &mut Cores) -> Connected {
        let Self { fabric, domain, staging, queue_pair, route, node, kind } = *self;
        let _near = node.prefer();
        let queue_pair = queue_pair.expect("it has been opened").finish(peer)?;
        entry.record(&queue_pair)?;
        let index = entry.index();
        let connection: NewConnection<F> = match kind {
            RdmaChannelKind::Echo => {
                NewConnection::Messages(MessageConnection::of_echo(index, queue_pair, staging))
            }
            RdmaChannelKind::Stream => {
                NewConnection::Messages(MessageConnection::of_stream(index, queue_pair, staging))
            }
            RdmaChannelKind::Objects | RdmaChannelKind::PutBuffer(_) => {
                NewConnection::Objects(Channel::new(index, queue_pair, staging))
            }
        };
        entry.place(cores.attach(route, index, connection));
        let lender: Lender = Arc::new(move |length| {
            let _near = node.prefer();
            Staging::new(&fabric, &domain, length, Staging::LENT)
        });
        Ok((kind == RdmaChannelKind::Stream).then_some(lender))
    }
}
