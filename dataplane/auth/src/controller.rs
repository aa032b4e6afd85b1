//! The controller's side of an exchange.

use crate::group::{Exchange, Group};
use crate::hash::Hash;
use crate::message::Message;
use crate::transcript::{Transcript, is_same};
use crate::{FailureReason, Keys, Names, RefusalCode};

/// After a success the host may begin again. After a failure it may not, so a guess costs it a connection.
pub struct Authenticator {
    /// Fixed, as the last message of an exchange proves nothing by itself.
    host: String,
    subsystem: String,
    stage: Stage,
}

enum Stage {
    Idle,
    Challenged(Challenge),
    /// The host has yet to say whether it believes our own response.
    Responded {
        transaction: u16,
    },
    Failed,
}

struct Challenge {
    transaction: u16,
    hash: Hash,
    sequence: u32,
    value: Vec<u8>,
    exchange: Exchange,
}

#[derive(Debug, Default)]
pub struct Step {
    /// For the host.
    pub reply: Option<Vec<u8>>,
    /// Once the exchange is over.
    pub outcome: Option<Result<(), Rejection>>,
}

/// Why an exchange failed, for the operator. The host is not told which key is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("a key is wrong: the host's is not the one that it has here")]
    WrongKey,
    #[error("the host wants proof of a controller key, and it has no controller key here")]
    NoControllerKey,
    #[error("the host rejected the appliance's proof: its controller key is not the one that it has here")]
    WrongControllerKey,
    #[error("authentication failed: {0}")]
    Other(#[from] FailureReason),
}

impl Rejection {
    pub fn code(self) -> RefusalCode {
        match self {
            Self::WrongKey => RefusalCode::WrongKey,
            Self::NoControllerKey => RefusalCode::NoControllerKey,
            Self::WrongControllerKey => RefusalCode::WrongControllerKey,
            Self::Other(_) => RefusalCode::AuthenticationFailed,
        }
    }

    fn for_host(self) -> FailureReason {
        if let Self::Other(reason) = self { reason } else { FailureReason::Key }
    }
}

impl Authenticator {
    pub fn new(names: Names<'_>) -> Self {
        Self { host: names.host.to_owned(), subsystem: names.subsystem.to_owned(), stage: Stage::Idle }
    }

    /// Whom its outcomes are about.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The keys are those of this moment, so one that is replaced stops working at once.
    pub fn handle_message(&mut self, message: &[u8], keys: &Keys) -> Step {
        let (transaction, message) = Message::decode(message);
        let step = match (std::mem::replace(&mut self.stage, Stage::Failed), message) {
            (stage, Ok(Message::HostFailure(reason))) => {
                let distrusts = matches!(stage, Stage::Responded { .. }) && reason == FailureReason::Key;
                let rejection = if distrusts { Rejection::WrongControllerKey } else { reason.into() };
                return Step { reply: None, outcome: Some(Err(rejection)) };
            }
            (_, Err(reason)) => Err(reason.into()),
            (Stage::Idle, Ok(Message::Negotiate { hashes, groups })) => {
                self.challenge(transaction, hashes, groups, keys)
            }
            (Stage::Challenged(sent), Ok(reply)) if sent.transaction == transaction => {
                self.verify(&sent, reply, keys)
            }
            (Stage::Responded { transaction: ours }, Ok(Message::HostSuccess)) if ours == transaction => {
                self.stage = Stage::Idle;
                Ok(Step { reply: None, outcome: Some(Ok(())) })
            }
            _ => Err(FailureReason::Order.into()),
        };
        step.unwrap_or_else(|rejection: Rejection| Step {
            reply: Some(Message::ControllerFailure(rejection.for_host()).encode(transaction)),
            outcome: Some(Err(rejection)),
        })
    }

    fn challenge(
        &mut self,
        transaction: u16,
        hashes: &[u8],
        groups: &[u8],
        keys: &Keys,
    ) -> Result<Step, Rejection> {
        let mut preferred = keys.host.transform.into_iter().chain(Hash::ALL);
        let hash = preferred.find(|hash| hashes.contains(&(*hash as u8))).ok_or(FailureReason::Hash)?;
        let group = Group::CONTROLLER_CHOICES
            .into_iter()
            .find(|group| groups.contains(&group.id()))
            .ok_or(FailureReason::Group)?;
        let (sequence, value, exchange) =
            (crate::sequence_number(), crate::random(hash.length()), Exchange::new(group));
        let public_value = &exchange.public_value();
        let message = Message::Challenge {
            hash: hash as u8,
            group: group.id(),
            sequence,
            challenge: &value,
            public_value,
        };
        let reply = Some(message.encode(transaction));
        self.stage = Stage::Challenged(Challenge { transaction, hash, sequence, value, exchange });
        Ok(Step { reply, outcome: None })
    }

    fn verify(&mut self, sent: &Challenge, reply: Message<'_>, keys: &Keys) -> Result<Step, Rejection> {
        let Message::Reply { response, sequence, challenge, public_value } = reply else {
            return Err(FailureReason::Order.into());
        };
        let Challenge { transaction, hash, .. } = *sent;
        let names = Names { host: &self.host, subsystem: &self.subsystem };
        let shared_secret = sent.exchange.shared_secret(public_value)?;
        let transcript = Transcript { names, transaction, hash, shared_secret };
        if !is_same(response, &transcript.host_response(&keys.host, &sent.value, sent.sequence)) {
            return Err(Rejection::WrongKey);
        }
        let response = match (challenge, &keys.controller) {
            (None, _) => None,
            (Some(challenge), _) if challenge == sent.value => return Err(FailureReason::Payload.into()),
            // Linux would take a success without a response for proof.
            (Some(_), None) => return Err(Rejection::NoControllerKey),
            (Some(challenge), Some(key)) => Some(transcript.controller_response(key, challenge, sequence)),
        };
        self.stage = if response.is_some() { Stage::Responded { transaction } } else { Stage::Idle };
        let success =
            Message::ControllerSuccess { hash_length: hash.length() as u8, response: response.as_deref() };
        Ok(Step { reply: Some(success.encode(transaction)), outcome: response.is_none().then_some(Ok(())) })
    }
}
