//! The host's side of an exchange.

use crate::group::{Exchange, Group};
use crate::hash::Hash;
use crate::message::Message;
use crate::transcript::{Transcript, is_same};
use crate::{FailureReason, Keys, Names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    #[error("the target demands a key of this host, and none is given")]
    NoKey,
    #[error("the target refused to authenticate this host: {0}")]
    Refused(FailureReason),
    /// A failure message has one code for both.
    #[error(
        "the target refused to authenticate this host: a key is wrong, or it has no controller key for the host"
    )]
    RefusedTwoWay,
    #[error("the target did not prove that it has the controller's key")]
    ControllerUnauthenticated,
    #[error("cannot authenticate with the target: {0}")]
    Malformed(FailureReason),
}

/// `exchange_messages` sends a message, and returns the controller's if its second argument says that one is due.
pub fn prove<E: From<AuthError>>(
    keys: &Keys,
    names: Names<'_>,
    mut exchange_messages: impl FnMut(&[u8], bool) -> Result<Vec<u8>, E>,
) -> Result<(), E> {
    let transaction = crate::sequence_number() as u16;
    let (hashes, groups) = (&Hash::ALL.map(|hash| hash as u8), &Group::ALL.map(Group::id));
    let answer = exchange_messages(&Message::Negotiate { hashes, groups }.encode(transaction), true)?;
    let Message::Challenge { hash, group, sequence, challenge, public_value } =
        decode_reply(&answer, transaction)?
    else {
        return Err(AuthError::Malformed(FailureReason::Order).into());
    };
    let hash = Hash::from_id(hash).filter(|hash| hash.length() == challenge.len());
    let hash = hash.ok_or(AuthError::Malformed(FailureReason::Hash))?;
    let exchange = Exchange::new(Group::from_id(group).ok_or(AuthError::Malformed(FailureReason::Group))?);
    let shared_secret = exchange.shared_secret(public_value).map_err(AuthError::Malformed)?;
    let transcript = Transcript { names, transaction, hash, shared_secret };

    let (own_challenge, own_sequence) = (crate::random(hash.length()), crate::sequence_number());
    let reply = Message::Reply {
        response: &transcript.host_response(&keys.host, challenge, sequence),
        sequence: if keys.controller.is_some() { own_sequence } else { 0 },
        challenge: keys.controller.is_some().then_some(&own_challenge),
        public_value: &exchange.public_value(),
    };
    let answer = exchange_messages(&reply.encode(transaction), true)?;
    let verdict = decode_reply(&answer, transaction).map_err(|error| match error {
        AuthError::Refused(FailureReason::Key) if keys.controller.is_some() => AuthError::RefusedTwoWay,
        _ => error,
    });
    let Message::ControllerSuccess { response, .. } = verdict? else {
        return Err(AuthError::Malformed(FailureReason::Order).into());
    };
    let Some(key) = &keys.controller else { return Ok(()) };
    let expected = transcript.controller_response(key, &own_challenge, own_sequence);
    if response.is_some_and(|response| is_same(response, &expected)) {
        return exchange_messages(&Message::HostSuccess.encode(transaction), false).map(drop);
    }
    // Best effort: whatever becomes of it, the reason is ours.
    _ = exchange_messages(&Message::HostFailure(FailureReason::Key).encode(transaction), false);
    Err(AuthError::ControllerUnauthenticated.into())
}

fn decode_reply(answer: &[u8], transaction: u16) -> Result<Message<'_>, AuthError> {
    match Message::decode(answer) {
        (_, Ok(Message::ControllerFailure(reason))) => Err(AuthError::Refused(reason)),
        (theirs, Ok(_)) if theirs != transaction => Err(AuthError::Malformed(FailureReason::Order)),
        (_, message) => message.map_err(AuthError::Malformed),
    }
}
