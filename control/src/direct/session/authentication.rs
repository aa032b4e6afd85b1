//! A client's proof of its host's key, before its hello or its request for messages.

use rocewell_auth::{Examiner, Names, Step};
use rocewell_boundary::Refusal;

use super::{Failure, Session};

#[derive(Default)]
pub(super) struct Credentials {
    examiner: Option<Examiner>,
    is_proven: bool,
}

impl Credentials {
    pub fn prove(&self, host: &str) -> bool {
        self.is_proven && self.examiner.as_ref().is_some_and(|examiner| examiner.host() == host)
    }
}

impl Session {
    /// Returns the message for the client. A failure is told in it, and the session then gets nothing.
    pub(super) async fn authenticate(&mut self, host: String, message: &[u8]) -> Result<Vec<u8>, Failure> {
        let Credentials { examiner, is_proven } = &mut self.credentials;
        let examiner = examiner.get_or_insert_with(|| Examiner::new(Names::direct(&host)));
        if *is_proven || examiner.host() != host {
            return Err(Failure::Fatal(
                Refusal::Ended("a session authenticates once, as one host".into()).into(),
            ));
        }
        let asked = host.clone();
        let Some(keys) = self.appliance.call(move |appliance| appliance.keys.get(&asked).cloned()).await
        else {
            return Ok(Vec::new());
        };
        let Step { reply, verdict } = examiner.hear(message, &keys);
        match verdict {
            None => {}
            Some(Ok(())) => *is_proven = true,
            Some(Err(fault)) => {
                log::warn!(listener = self.listener, peer:% = self.peer, host; "host refused: {fault}")
            }
        }
        Ok(reply.unwrap_or_default())
    }
}
