//! The host's side of an exchange.

use crate::group::{Exchange, Group};
use crate::hash::Hash;
use crate::message::Message;
use crate::transcript::{Transcript, is_same};
use crate::{Fault, Keys, Names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProofError {
    #[error("the target demands a key of this host, and none is given")]
    NoKey,
    #[error("the target refused to authenticate this host: {0}")]
    Refused(Fault),
    #[error("the target did not prove that it has the controller's key")]
    Unproven,
    #[error("cannot authenticate with the target: {0}")]
    Malformed(Fault),
}

/// `converse` sends a message, and returns the controller's if its second argument says that one is due.
pub fn prove<E: From<ProofError>>(
    keys: &Keys,
    names: Names<'_>,
    mut converse: impl FnMut(&[u8], bool) -> Result<Vec<u8>, E>,
) -> Result<(), E> {
    let transaction = crate::sequence_number() as u16;
    let (hashes, groups) = (&Hash::ALL.map(|hash| hash as u8), &Group::ALL.map(Group::id));
    let answer = converse(&Message::Negotiate { hashes, groups }.encode(transaction), true)?;
    let Message::Challenge { hash, group, sequence, challenge, public_value } = heard(&answer, transaction)?
    else {
        return Err(ProofError::Malformed(Fault::Order).into());
    };
    let hash = Hash::from_id(hash).filter(|hash| hash.length() == challenge.len());
    let hash = hash.ok_or(ProofError::Malformed(Fault::Hash))?;
    let exchange = Exchange::new(Group::from_id(group).ok_or(ProofError::Malformed(Fault::Group))?);
    let shared_secret = exchange.shared_secret(public_value).map_err(ProofError::Malformed)?;
    let transcript = Transcript { names, transaction, hash, shared_secret };

    let (own_challenge, own_sequence) = (crate::random(hash.length()), crate::sequence_number());
    let reply = Message::Reply {
        response: &transcript.host_response(&keys.host, challenge, sequence),
        sequence: if keys.controller.is_some() { own_sequence } else { 0 },
        challenge: keys.controller.is_some().then_some(&own_challenge),
        public_value: &exchange.public_value(),
    };
    let answer = converse(&reply.encode(transaction), true)?;
    let Message::ControllerSuccess { response, .. } = heard(&answer, transaction)? else {
        return Err(ProofError::Malformed(Fault::Order).into());
    };
    let Some(key) = &keys.controller else { return Ok(()) };
    let expected = transcript.controller_response(key, &own_challenge, own_sequence);
    if response.is_some_and(|response| is_same(response, &expected)) {
        return converse(&Message::HostSuccess.encode(transaction), false).map(drop);
    }
    // A courtesy: whatever becomes of it, the reason is ours.
    _ = converse(&Message::HostFailure(Fault::Key).encode(transaction), false);
    Err(ProofError::Unproven.into())
}

fn heard(answer: &[u8], transaction: u16) -> Result<Message<'_>, ProofError> {
    match Message::decode(answer) {
        (_, Ok(Message::ControllerFailure(fault))) => Err(ProofError::Refused(fault)),
        (theirs, Ok(_)) if theirs != transaction => Err(ProofError::Malformed(Fault::Order)),
        (_, message) => message.map_err(ProofError::Malformed),
    }
}
