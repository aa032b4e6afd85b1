//! A client's proof of its host's key, before its hello or its request for messages.

use rocewell_auth::{Examiner, Names, Step};
use rocewell_boundary::Refusal;

use super::{Failure, Session};

#[derive(Default)]
pub(super) struct Credentials {
    examiner: Examiner,
    proven_host: Option<String>,
}

impl Credentials {
    pub fn prove(&self, host: &str) -> bool {
        self.proven_host.as_deref() == Some(host)
    }
}

impl Session {
    /// Returns the message for the client. A failure is told in it, and the session then gets nothing.
    pub(super) async fn authenticate(&mut self, host: String, message: &[u8]) -> Result<Vec<u8>, Failure> {
        if self.credentials.proven_host.is_some() {
            return Err(Failure::Fatal(Refusal::Ended("it has authenticated already".into()).into()));
        }
        let asked = host.clone();
        let Some(keys) = self.appliance.call(move |appliance| appliance.keys.get(&asked).cloned()).await
        else {
            return Ok(Vec::new());
        };
        let Step { reply, verdict } = self.credentials.examiner.hear(message, &keys, Names::direct(&host));
        match verdict {
            None => {}
            Some(Ok(())) => self.credentials.proven_host = Some(host),
            Some(Err(fault)) => {
                log::warn!(listener = self.listener, peer:% = self.peer, host; "host refused: {fault}")
            }
        }
        Ok(reply.unwrap_or_default())
    }
}
