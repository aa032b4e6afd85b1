//! The two sides against each other. The guest scenario `authentication` tries each against Linux.

use crate::group::{Exchange, Group};
use crate::message::Message;
use crate::*;

/// From `nvme gen-dhchap-key`.
const PLAIN: &str = "DHHC-1:00:Rit4qiHOTSTUofp7pfFl9RdJuRSSyXTzhcAAMnolOlOAlAGU:";
const BOUND: &str = "DHHC-1:01:1um0aJrQVMPZ61S9wg+jhZ8yw+q9+ZHbSxvOnELNVbnS1OrF:";
const NAMES: Names<'_> = Names { host: "nqn.2026-12.com.example:a", subsystem: "nqn.2026-12.com.example:b" };

fn keys(host: &str, controller: Option<&str>) -> Keys {
    Keys { host: host.parse().unwrap(), controller: controller.map(|key| key.parse().unwrap()) }
}

type Verdicts = (Result<(), AuthError>, Option<Result<(), Rejection>>);

fn meet(
    authenticator: &mut Authenticator,
    held: &Keys,
    known: &Keys,
    mut spoil: impl FnMut(&mut Vec<u8>),
) -> Verdicts {
    let mut outcome = None;
    let host_outcome = prove(held, NAMES, |message, is_due| {
        let mut message = message.to_vec();
        spoil(&mut message);
        let step = authenticator.handle_message(&message, known);
        outcome = step.outcome;
        Ok(step.reply.filter(|_| is_due).unwrap_or_default())
    });
    (host_outcome, outcome)
}

#[test]
fn each_side_needs_the_right_key() {
    let refused = |rejection| (Err(AuthError::Refused(FailureReason::Key)), Some(Err(rejection)));
    let (one_way, two_way) = (keys(BOUND, None), keys(BOUND, Some(PLAIN)));
    let impostor = Keys { controller: Some(Key::random()), ..one_way.clone() };
    for (held, known, outcomes) in [
        (&one_way, &one_way, (Ok(()), Some(Ok(())))),
        (&one_way, &two_way, (Ok(()), Some(Ok(())))),
        (&two_way, &two_way, (Ok(()), Some(Ok(())))),
        (&keys(PLAIN, None), &two_way, refused(Rejection::WrongKey)),
        (&two_way, &one_way, (Err(AuthError::RefusedTwoWay), Some(Err(Rejection::NoControllerKey)))),
        (
            &two_way,
            &impostor,
            (Err(AuthError::ControllerUnauthenticated), Some(Err(Rejection::WrongControllerKey))),
        ),
    ] {
        assert_eq!(meet(&mut Authenticator::new(NAMES), held, known, |_| {}), outcomes);
    }
}

#[test]
fn a_host_may_begin_again_after_a_success_but_not_after_a_failure() {
    let (mut authenticator, right) = (Authenticator::new(NAMES), keys(PLAIN, None));
    let outcomes = [&right, &right, &keys(BOUND, None), &right]
        .map(|held| meet(&mut authenticator, held, &right, |_| {}).0);
    assert_eq!(
        outcomes,
        [
            Ok(()),
            Ok(()),
            Err(AuthError::Refused(FailureReason::Key)),
            Err(AuthError::Refused(FailureReason::Order))
        ]
    );
}

#[test]
fn every_hash_and_group_works_and_a_replay_does_not() {
    let keys = keys(PLAIN, Some(BOUND));
    for (hash, group) in [(1, 0), (2, 1), (3, 2)] {
        let mut sent = Vec::new();
        let offer_one = |message: &mut Vec<u8>| {
            if let (transaction, Ok(Message::Negotiate { .. })) = Message::decode(message) {
                *message = Message::Negotiate { hashes: &[9, hash], groups: &[group, 9] }.encode(transaction);
            }
            sent.push(message.clone());
        };
        assert_eq!(meet(&mut Authenticator::new(NAMES), &keys, &keys, offer_one), (Ok(()), Some(Ok(()))));
        let mut authenticator = Authenticator::new(NAMES);
        let outcomes =
            Vec::from_iter(sent.iter().map(|message| authenticator.handle_message(message, &keys).outcome));
        assert_eq!(outcomes, [None, Some(Err(Rejection::WrongKey)), Some(Err(FailureReason::Order.into()))]);
    }
}

#[test]
fn a_host_has_the_large_groups_and_a_controller_declines_them() {
    for group in 3..=5 {
        let [ours, theirs] = [(); 2].map(|()| Exchange::new(Group::from_id(group).unwrap()));
        assert_eq!(
            ours.shared_secret(&theirs.public_value()).unwrap(),
            theirs.shared_secret(&ours.public_value()).unwrap()
        );
        let offer = Message::Negotiate { hashes: &[1], groups: &[group] }.encode(1);
        assert_eq!(
            Authenticator::new(NAMES).handle_message(&offer, &keys(PLAIN, None)).outcome,
            Some(Err(FailureReason::Group.into()))
        );
    }
}

#[test]
fn a_reply_that_is_cut_short_or_skipped_fails() {
    let keys = keys(PLAIN, None);
    for length in [0, 5, 15, 16, 47, 80, 335] {
        let cut = |message: &mut Vec<u8>| message.truncate(if message[1] == 2 { length } else { usize::MAX });
        assert_eq!(
            meet(&mut Authenticator::new(NAMES), &keys, &keys, cut).1,
            Some(Err(FailureReason::Payload.into()))
        );
    }
    let skip = |message: &mut Vec<u8>| message[1] *= 2;
    assert_eq!(
        meet(&mut Authenticator::new(NAMES), &keys, &keys, skip).1,
        Some(Err(FailureReason::Order.into()))
    );
}

#[test]
fn public_values_that_fix_the_secret_are_refused() {
    let exchange = Exchange::new(Group::from_id(1).unwrap());
    let prime = hex_simd::decode_to_vec(include_str!("ffdhe.txt").lines().next().unwrap()).unwrap();
    let ending = |start: &[u8], last| [&start[..255], &[last]].concat();
    for value in [vec![], vec![2], vec![0; 256], ending(&[0; 255], 1), ending(&prime, 0xfe), prime.clone()] {
        assert_eq!(exchange.shared_secret(&value), Err(FailureReason::Payload));
    }
    assert_eq!(exchange.shared_secret(&ending(&[0; 255], 2)), Ok(exchange.public_value()));
}

#[test]
fn a_bad_key_is_named_without_being_quoted() {
    assert_eq!(format!("\u{feff}{PLAIN}\r\n").parse::<Key>(), PLAIN.parse());
    for (text, error) in [
        (&PLAIN.replace("Rit4", "Rit5")[..], KeyError::Checksum),
        (&PLAIN.replace("Rit4", ""), KeyError::Length(29)),
        (&PLAIN.replace(":00:", ":04:"), KeyError::Form),
        (PLAIN.trim_end_matches(':'), KeyError::Form),
        ("DHHC-1:00::", KeyError::Form),
        ("", KeyError::Form),
    ] {
        assert_eq!(text.parse::<Key>(), Err(error));
    }
    assert_eq!(format!("{:?}", keys(PLAIN, None)), "Keys { host: Key, controller: None }");
}
