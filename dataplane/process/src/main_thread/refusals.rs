//! Tells control of the hosts that are turned away here, at a bounded rate.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use rocewell_block::admin::StatedNames;
use rocewell_boundary::{Event, Refusal, RefusalCode};
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_fabric::{self as fabric, RefusalCause};

use super::MainThread;

/// Of one kind from one address, in a tick. Any more are told as one when it ends.
const ALLOWANCE: u32 = 32;
/// Past this, all other addresses share an allowance for each kind.
const SOURCES_MAX: usize = 64;

pub(super) const EVICTED: &str = "no export had admitted it, and it made room for another";

/// How many have been told, and the latest of the rest, with their count.
#[derive(Default)]
pub(super) struct Throttle(HashMap<(RefusalCode, Option<IpAddr>), (u32, Option<Refusal>)>);

impl Throttle {
    fn pass(&mut self, mut refusal: Refusal, allowance: u32) -> Option<Refusal> {
        let own = (refusal.code, Some(refusal.peer.ip()));
        let has_room = self.0.len() < SOURCES_MAX || self.0.contains_key(&own);
        let (told, held) = self.0.entry(if has_room { own } else { (refusal.code, None) }).or_default();
        if *told < allowance {
            *told += 1;
            return Some(refusal);
        }
        refusal.count += held.as_ref().map_or(0, |held| held.count);
        *held = Some(refusal);
        None
    }

    fn end_tick(&mut self) -> Vec<Refusal> {
        self.0.drain().filter_map(|(_, (_, held))| held).collect()
    }
}

pub(super) fn code_of(cause: &RefusalCause) -> RefusalCode {
    match cause {
        RefusalCause::NoListener => RefusalCode::WrongPort,
        RefusalCause::MtuTooLarge { .. } => RefusalCode::MtuTooLarge,
        RefusalCause::PeerHalfOpen { .. } | RefusalCause::HalfOpen { .. } => RefusalCode::NoRoom,
        RefusalCause::Unsupported { .. } => RefusalCode::Malformed,
        RefusalCause::OtherAddress { .. } | RefusalCause::OtherDevicePort => RefusalCode::WrongRoute,
    }
}

impl MainThread {
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        // While control is starting again, all are held for it.
        let allowance = if self.control.is_some() { ALLOWANCE } else { 0 };
        if let Some(refusal) = self.refusals.pass(refusal, allowance) {
            self.tell_control(&Event::Refused(refusal));
        }
    }

    pub(super) fn tell_held_refusals(&mut self) {
        if self.control.is_some() {
            self.refusals
                .end_tick()
                .into_iter()
                .for_each(|refusal| self.tell_control(&Event::Refused(refusal)));
        }
    }

    /// For what the connection manager on `address` has refused by itself.
    pub(super) fn pass_on_refusal(
        &mut self,
        address: IpAddr,
        fabric::Refusal { peer, port, cause }: fabric::Refusal,
    ) {
        let port = port.unwrap_or_default();
        let text = match cause {
            RefusalCause::NoListener => format!("no RoCE listener has port {port} of {address}"),
            _ => cause.to_string(),
        };
        self.refuse_request(code_of(&cause), text, SocketAddr::new(address, port), peer);
    }

    /// One that fails to authenticate again stays, and its end is then told as usual.
    pub(super) fn refuse_queue(
        &mut self,
        index: ConnectionIndex,
        code: RefusalCode,
        cause: &str,
        names: StatedNames,
    ) {
        let view = &mut self.registry[index].view;
        view.is_refused = view.host.is_none();
        let refusal = Refusal::of_queue(code, cause, view, names);
        self.refuse(refusal);
    }

    /// An NVMe queue that closes before it has been let in may have been refused by that.
    pub(super) fn explain_early_close(&mut self, index: ConnectionIndex, reason: CloseReason) {
        use CloseReason::{
            ConnectTimeout, Fabric, HostLeft, Http, NotACapsule, Post, QueueOverrun, Socket, Terminated, Tls,
            TlsOff, Unauthenticated, Unreachable, Violation,
        };
        let entry = &self.registry[index];
        if !entry.view.is_unauthenticated() || entry.view.host.is_some() || entry.view.is_refused {
            return;
        }
        let unproven = self.admin.unproven(index);
        let names = unproven.as_ref().map(|(.., names)| names.clone()).unwrap_or_default();
        let (code, cause) = match (reason, unproven) {
            _ if entry.is_evicted => (RefusalCode::NoRoom, EVICTED.to_owned()),
            (HostLeft | Socket(_) | Unauthenticated, Some((code, cause, _))) => (code, cause.to_owned()),
            (TlsOff, _) => (RefusalCode::TlsOff, reason.to_string()),
            (Http(_), _) => (RefusalCode::WrongProtocol, reason.to_string()),
            (Tls(_), _) => (RefusalCode::TlsFailed, reason.to_string()),
            (ConnectTimeout, _) => (RefusalCode::TimedOut, reason.to_string()),
            (Unreachable | Fabric(_) | Post(_), _) => (RefusalCode::RdmaFailed, reason.to_string()),
            (Violation(_) | Terminated(_) | NotACapsule | QueueOverrun, _) => {
                (RefusalCode::Malformed, reason.to_string())
            }
            _ => return,
        };
        self.refuse_queue(index, code, &cause, names);
    }
}

#[cfg(test)]
mod tests {
    use rocewell_boundary::Caller;

    use super::*;

    #[test]
    fn a_flood_is_counted_in_few_events_and_hides_no_other_kind() {
        let refusal = |code, address: u32| {
            Refusal::new(code, "", Caller::UNNAMED_HOST, "", (IpAddr::from(address.to_be_bytes()), 1).into())
        };
        let mut throttle = Throttle::default();
        let flood = (0..100_000).map(|number| refusal(RefusalCode::WrongPort, number % 1000));
        let mut told = Vec::from_iter(flood.filter_map(|refusal| throttle.pass(refusal, ALLOWANCE)));
        assert!(throttle.pass(refusal(RefusalCode::WrongKey, 5000), ALLOWANCE).is_some());
        told.extend(throttle.end_tick());
        assert_eq!(told.len(), (SOURCES_MAX + 1) * (ALLOWANCE as usize + 1));
        assert_eq!(told.iter().map(|refusal| refusal.count).sum::<u64>(), 100_000);
    }
}
