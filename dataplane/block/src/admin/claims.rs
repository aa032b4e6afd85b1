//! Lets a host that reconnects learn that none of its earlier writes can still land.
//!
//! A claim is granted only where the volume is served, and only once the session's earlier queues here have drained.
//! Those on another gateway have ended too, since a queue with a claim ends when its volume stops being served.

use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_wire::claim::Claim;
use rocewell_wire::nvme::{Command, Status};

use super::{AdminPlane, Outcome, Refusal};

impl AdminPlane {
    /// Random for each dataplane. While it is the same, no write cache has been lost unnoticed.
    pub fn instance(&self) -> u32 {
        self.instance
    }

    /// For a direct session's queue. The claim lasts until [`Self::handle_closed`].
    pub fn handle_claimed(&mut self, index: ConnectionIndex, host: &str, claim: Claim) {
        self.claims.insert(index, (host.to_owned(), claim));
    }

    /// Closes the session's earlier queues. Returns whether they have all drained.
    pub fn supersede(&mut self, host: &str, claim: Claim) -> bool {
        let earlier =
            self.claims.iter().filter(|(_, (owner, other))| owner == host && claim.supersedes(*other));
        let earlier = Vec::from_iter(earlier.map(|(index, _)| *index));
        earlier.iter().for_each(|index| self.outputs.close(*index, CloseReason::Superseded));
        earlier.is_empty()
    }

    pub(super) fn claim(&mut self, id: u16, command: &Command) -> Outcome {
        let (nsid, claim, controller) = (command.nsid.get(), Claim::parse(command), &self.controllers[&id]);
        if controller.claim.is_some() || !controller.io_queues.is_empty() {
            return Err(Status::COMMAND_SEQUENCE_ERROR.into());
        }
        let subsystem = self.catalog.subsystem(controller.nqn());
        let subsystem =
            subsystem.filter(|it| it.namespaces.contains_key(&nsid)).ok_or(Status::INVALID_NAMESPACE)?;
        if subsystem.inaccessible.contains(&nsid) {
            return Err(Refusal::temporary(Status::ANA_INACCESSIBLE));
        }
        let host = controller.host.nqn.clone();
        for earlier in self.controllers.values_mut().filter(|each| each.host.nqn == host) {
            if earlier.claim.is_some_and(|(other, _)| claim.supersedes(other)) {
                earlier.disconnect(CloseReason::Superseded, &mut self.outputs);
            }
        }
        if !self.supersede(&host, claim) {
            return Err(Refusal::temporary(Status::NAMESPACE_NOT_READY));
        }
        self.controllers.get_mut(&id).expect("it was looked up").claim = Some((claim, nsid));
        Ok(Some(self.instance.into()))
    }
}
