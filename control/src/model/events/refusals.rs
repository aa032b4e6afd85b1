//! A refusal's line in the log, and its place among the recent ones.

use std::collections::{HashMap, VecDeque};
use std::time::SystemTime;

use log::kv::Value;
use rocewell_boundary::{Caller, Refusal};
use rocewell_config::without_keys;

use super::{KEPT, cure};

const TEXT_BYTES_MAX: usize = 512;
/// An address, or a kind of refusal, that has more entries than this gives its own up first.
const FAIR_SHARE: usize = KEPT / 4;

/// The latest of those that are alike, with the count of them all.
#[derive(Clone)]
pub struct Refused {
    pub first_time: SystemTime,
    pub time: SystemTime,
    pub refusal: Refusal,
}

/// Bounded, and without a key that a peer has given in place of a name.
pub fn tidied(mut refusal: Refusal) -> Refusal {
    let names = match &mut refusal.caller {
        Caller::Host { host, subsystem, .. } => [host.as_mut(), subsystem.as_mut()],
        Caller::Client { bucket, .. } => [bucket.as_mut(), None],
        Caller::Admin => [None, None],
    };
    for text in names.into_iter().flatten().chain([&mut refusal.cause]) {
        *text = without_keys(&text[..text.floor_char_boundary(TEXT_BYTES_MAX)]);
    }
    refusal.peer.set_ip(refusal.peer.ip().to_canonical());
    refusal
}

pub fn log(Refusal { code, cause, peer, caller, listener, count }: &Refusal) {
    let (who, names) = match caller {
        Caller::Host { host, subsystem, .. } => ("host", vec![("host", host), ("subsystem", subsystem)]),
        Caller::Client { access_key, bucket, request_id } => {
            ("client", vec![("access_key", access_key), ("bucket", bucket), ("request_id", request_id)])
        }
        Caller::Admin => ("admin client", Vec::new()),
    };
    let name = serde_json::json!(code);
    let mut fields = vec![("code", Value::from(name.as_str().unwrap_or_default()))];
    fields.extend((!listener.is_empty()).then(|| ("listener", listener.as_str().into())));
    fields.push(("peer", Value::from_display(peer)));
    fields.extend(names.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?.into()))));
    fields.extend((*count > 1).then(|| ("count", Value::from(*count))));
    fields.push(("cure", cure(*code).into()));
    // What a cause quotes of the peer's text must not pass for a field.
    let cause = cause.replace('=', " ");
    log::logger().log(
        &log::Record::builder()
            .level(log::Level::Warn)
            .target(module_path!())
            .file_static(Some(file!()))
            .line(Some(line!()))
            .key_values(&fields.as_slice())
            .args(format_args!("{who} refused: {cause}"))
            .build(),
    );
}

/// A host that tries again has another port, and a request another id.
fn is_repeat(old: &Refusal, new: &Refusal) -> bool {
    let is_same_caller = match (&old.caller, &new.caller) {
        (
            Caller::Client { access_key, bucket, .. },
            Caller::Client { access_key: key, bucket: other, .. },
        ) => (access_key, bucket) == (key, other),
        (old, new) => old == new,
    };
    is_same_caller
        && (old.code, old.peer.ip(), &old.listener, &old.cause)
            == (new.code, new.peer.ip(), &new.listener, &new.cause)
}

pub fn keep(all: &mut VecDeque<Refused>, mut refusal: Refusal, time: SystemTime) {
    let repeated =
        all.iter().position(|old| is_repeat(&old.refusal, &refusal)).and_then(|index| all.remove(index));
    refusal.count += repeated.as_ref().map_or(0, |old| old.refusal.count);
    if all.len() == KEPT {
        all.remove(victim(all));
    }
    all.push_front(Refused { first_time: repeated.map_or(time, |old| old.first_time), time, refusal });
}

/// A flood loses its own entries, whether it comes from one address, is of one kind, or both.
fn victim(all: &VecDeque<Refused>) -> usize {
    let oldest_of_crowd = |(by_address, by_code): (bool, bool)| {
        let mut groups = HashMap::<_, (usize, usize)>::new();
        for (index, Refused { refusal, .. }) in all.iter().enumerate() {
            let group = (by_address.then_some(refusal.peer.ip()), by_code.then_some(refusal.code));
            let (count, oldest) = groups.entry(group).or_default();
            (*count, *oldest) = (*count + 1, index);
        }
        groups.into_values().max().filter(|(count, _)| *count > FAIR_SHARE).map(|(_, oldest)| oldest)
    };
    [(true, true), (true, false), (false, true)].into_iter().find_map(oldest_of_crowd).unwrap_or(KEPT - 1)
}

#[cfg(test)]
mod tests {
    use rocewell_boundary::RefusalCode::{self, NoKey, WrongKey, WrongPort};

    use super::*;

    fn refusal(code: RefusalCode, address: u32, cause: u32) -> Refusal {
        Refusal::new(code, cause, Caller::UNNAMED_HOST, "tcp", (address.to_be_bytes(), cause as u16).into())
    }

    #[test]
    fn no_flood_pushes_another_hosts_refusal_out() {
        let floods: [fn(u32) -> Refusal; 4] = [
            |number| refusal(WrongKey, 2, number),
            |number| refusal(NoKey, 1, number),
            |number| refusal(WrongPort, number, 0),
            |number| refusal([NoKey, WrongKey, WrongPort][number as usize % 3], 2, number),
        ];
        for flood in floods {
            let (mut all, lone) = (VecDeque::new(), refusal(WrongKey, 1, 0));
            keep(&mut all, lone.clone(), SystemTime::now());
            (1..1000).for_each(|number| keep(&mut all, flood(number), SystemTime::now()));
            assert_eq!((all.len(), &all[0].refusal, &all[KEPT - 1].refusal), (KEPT, &flood(999), &lone));
        }
    }
}
