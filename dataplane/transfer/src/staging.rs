//! A conduit's memory. It is freshly mapped, so it never holds another's bytes.

use rocewell_block::target::rdma::SetupError;
use rocewell_engine::{Mapping, Span};
use rocewell_fabric::{Access, Fabric, Local, Region, Remote};

use crate::CHUNKED_BYTES;

pub struct Staging<F: Fabric> {
    // The region goes before its memory.
    region: F::Region,
    memory: Mapping,
    length: usize,
    is_landing: bool,
    /// For the conduit's queue pair.
    pub domain: F::Domain,
}

impl<F: Fabric> Staging<F> {
    /// Can take long. With a `landing`, it has that many bytes, which only the conduit's own peer may write.
    pub fn new(fabric: &F, landing: Option<usize>) -> Result<Self, SetupError> {
        let length = landing.unwrap_or(CHUNKED_BYTES);
        // A mapping's addresses are reused only by one of the same size, and peers choose this size.
        let memory = Mapping::anonymous(length.next_power_of_two())?;
        let (domain, access) = match landing {
            Some(_) => (fabric.create_domain()?, Access { remote_read: false, remote_write: true }),
            None => (fabric.shared_domain().clone(), Access::LOCAL),
        };
        let region = fabric.register(&domain, memory.span().first(length), access)?;
        Ok(Self { region, memory, length, is_landing: landing.is_some(), domain })
    }

    /// Where the peer may write.
    pub fn landing(&self) -> Option<Remote> {
        self.is_landing.then(|| Remote { address: self.span().address(), key: self.region.remote_key() })
    }

    pub(crate) fn span(&self) -> Span {
        self.memory.span().first(self.length)
    }

    pub(crate) fn local(&self, span: Span) -> Local {
        Local { span, key: self.region.local_key() }
    }
}
