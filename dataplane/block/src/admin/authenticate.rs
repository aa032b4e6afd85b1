//! Authentication Send and Receive. Every queue of a host that has a key proves it, and may do so again later.

use rocewell_auth::{Authenticator, Keys, Names, RefusalCode, Step};
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::fabrics::{Authentication, DISCOVERY_NQN};

use super::denial::StatedNames;
use super::{AdminPlane, Outcome, Request};

#[derive(Default)]
pub(super) struct Exchange {
    authenticator: Option<Authenticator>,
    /// For the next Receive.
    reply: Option<Vec<u8>>,
}

impl AdminPlane {
    /// Linux's tools give no key to a discovery controller.
    pub(super) fn keys_for(&self, host: &str, subsystem: &str) -> Option<&Keys> {
        self.catalog.keys.get(host).filter(|_| subsystem != DISCOVERY_NQN)
    }

    /// For a queue that ends while it owes the proof of its host's key. Linux, lacking a key, just leaves.
    pub fn unproven(&self, index: ConnectionIndex) -> Option<(RefusalCode, &'static str, StatedNames)> {
        let queue = self.queues.get(&index).filter(|queue| !queue.is_authenticated)?;
        let names = queue.target.as_ref()?.names();
        Some(match queue.exchange.authenticator {
            None => (RefusalCode::NoKey, "it has a key here, and did not authenticate", names),
            Some(_) => (
                RefusalCode::AuthenticationFailed,
                "authentication failed: the host did not finish it",
                names,
            ),
        })
    }

    pub(super) fn authenticate(&mut self, request: Request, fields: Authentication) {
        let outcome = if !Authentication::names_nvme_protocol(&request.command) {
            Err(Status::INVALID_FIELD.into())
        } else if fields.length as usize != request.data.len() {
            Err(Status::SGL_LENGTH_INVALID.into())
        } else if fields.is_send {
            self.handle_authentication_send(request)
        } else {
            self.handle_authentication_receive(request)
        };
        self.outputs.answer(request.index, request.slot, outcome);
    }

    fn exchange(&mut self, index: ConnectionIndex) -> &mut Exchange {
        &mut self.queues.get_mut(&index).expect("it has connected").exchange
    }

    fn handle_authentication_send(&mut self, Request { index, data, .. }: Request) -> Outcome {
        let queue = &self.queues[&index];
        let (target, is_authenticated) =
            (queue.target.clone().expect("it has connected"), queue.is_authenticated);
        let names = Names { host: &target.host.nqn, subsystem: &target.subsystem };
        let keys = self.keys_for(names.host, names.subsystem).ok_or(Status::COMMAND_SEQUENCE_ERROR)?.clone();
        let proof = self.exchange(index).authenticator.get_or_insert_with(|| Authenticator::new(names));
        let Step { reply, outcome } = proof.handle_message(&data.to_vec(), &keys);
        let is_over = match outcome {
            None => false,
            // The controller may have gone meanwhile.
            Some(Ok(())) if is_authenticated => false,
            Some(Ok(())) => {
                let denial = self.complete_connect(index).err();
                denial.map(|denial| self.deny(index, denial, target.names())).is_some()
            }
            Some(Err(rejection)) => {
                self.tell_refusal(index, rejection.code(), rejection.to_string(), target.names());
                // It is left to read why. An unauthenticated queue then goes or times out. One that had proved its key
                // stays: a host changes its two keys one at a time, and tries after each.
                false
            }
        };
        if is_over {
            self.outputs.close(index, CloseReason::Unauthenticated);
            return Ok(None);
        }
        self.exchange(index).reply = reply;
        Ok(Some(0))
    }

    fn handle_authentication_receive(&mut self, Request { index, data, .. }: Request) -> Outcome {
        let reply = self.exchange(index).reply.take().ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        data.get(0, reply.len()).ok_or(Status::INVALID_FIELD)?.write(0, &reply[..]);
        Ok(Some(0))
    }
}
