//! A client's proof of its host's key, before its hello or its request for messages.

use rocewell_auth::{Authenticator, Names, Step};
use rocewell_boundary::RequestError;

use super::{NoReply, Session, fatal};

#[derive(Default)]
pub(super) struct Credentials {
    authenticator: Option<Authenticator>,
    is_proven: bool,
}

impl Credentials {
    pub fn prove(&self, host: &str) -> bool {
        self.is_proven
            && self.authenticator.as_ref().is_some_and(|authenticator| authenticator.host() == host)
    }
}

impl Session {
    /// Returns the message for the client. A failure is told in it, and the session then gets nothing.
    pub(super) async fn authenticate(&mut self, host: String, message: &[u8]) -> Result<Vec<u8>, NoReply> {
        self.claims.host = Some(host.clone());
        let Credentials { authenticator, is_proven } = &mut self.credentials;
        let authenticator = authenticator.get_or_insert_with(|| Authenticator::new(Names::direct(&host)));
        if *is_proven || authenticator.host() != host {
            return Err(fatal(RequestError::Ended("a session authenticates once, as one host".into())));
        }
        let asked = host.clone();
        let keys = self.appliance.call(move |appliance| appliance.keys.get(&asked).cloned()).await;
        self.claims.is_unchallenged = keys.is_none();
        let Some(keys) = keys else { return Ok(Vec::new()) };
        let Step { reply, outcome } = authenticator.handle_message(message, &keys);
        match outcome {
            None => {}
            Some(Ok(())) => *is_proven = true,
            Some(Err(rejection)) => {
                self.refuse(rejection.code(), rejection);
                self.claims.is_refused = true;
            }
        }
        Ok(reply.unwrap_or_default())
    }
}
