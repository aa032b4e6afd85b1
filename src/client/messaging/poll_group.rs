//! All of a worker's endpoints, as one poller of a progress engine.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rocewell_engine::{Poller, Slab, Span, Time, Timers, Wakeup};
use rocewell_fabric::{Completion, Kind, Local, Region};
use rocewell_messaging::Counts;

use super::device::Device;
use super::matcher::Matcher;
use super::peer::{HELD_BYTES_MAX, Peer, Unexpected};
use super::{Delivery, Endpoint, Event};
use crate::Memory;
use crate::fabric::Domain;

const COMPLETIONS_MAX: usize = 64;
/// What the unexpected messages of endpoints that have gone may cost before they take the places of new ones.
const ORPHANED_BYTES_FREE: usize = 16 << 20;
const TICK: Duration = Duration::from_millis(250);
/// Nothing says when the program drops a buffer.
const RETRY_STARVED: Duration = Duration::from_millis(1);

/// What the program has yet to collect.
#[derive(Default)]
pub(super) struct Output {
    pub events: Vec<Event>,
    pub deliveries: Vec<Delivery>,
    /// Whether a probe may find something new, or a stream has run short of memory.
    pub has_changed: bool,
}

impl Output {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.deliveries.is_empty() && !self.has_changed
    }
}

/// What a worker is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// It takes no tagged message.
    Node,
    /// It refuses no message for want of memory, but tells the program.
    Stream,
}

/// What the endpoints share.
pub(super) struct Common {
    // These three go in this order.
    pub device: Box<dyn Device>,
    pub region: Box<dyn Region>,
    pub memory: Memory,
    pub domain: Box<dyn Domain>,
    pub matcher: Matcher,
    pub role: Role,
    pub handlers: Vec<u16>,
    pub queue_max: usize,
    pub timeout: Duration,
    pub now: Time,
    pub next_tick: Time,
}

impl Common {
    pub fn local(&self, span: Span) -> Local {
        Local { span, key: self.region.local_key() }
    }
}

pub(super) struct PollGroup {
    // The queue pairs go before the buffers that they reach.
    pub common: Common,
    pub peers: Slab<Box<Peer>>,
    /// Of the endpoints that have gone.
    past: Vec<(&'static str, u64)>,
    /// To be served in the next pass.
    ready: Vec<u32>,
    starved: Vec<u32>,
    completions: Vec<Completion>,
    next_regular_tick: Time,
}

impl PollGroup {
    pub fn new(common: Common, endpoints_max: usize) -> Self {
        let (ready, starved, completions) = (Vec::new(), Vec::new(), Vec::with_capacity(COMPLETIONS_MAX));
        let (peers, past) = (Slab::new(endpoints_max), Counts::default().by_name().into());
        Self { common, peers, past, ready, starved, completions, next_regular_tick: Time(0) }
    }

    /// An endpoint that has not gone, to give it work.
    #[inline]
    pub fn wake(&mut self, endpoint: Endpoint) -> (Option<&mut Peer>, &mut Common) {
        let mut peer = self.peers.get_mut(endpoint.slot).filter(|peer| peer.endpoint == endpoint);
        peer.iter_mut().for_each(|peer| mark(peer, &mut self.ready));
        (peer.map(Box::as_mut), &mut self.common)
    }

    /// Sends what the program has given since the last pass.
    pub fn serve(&mut self, out: &mut Output) -> usize {
        let served = self.ready.len();
        for slot in self.ready.drain(..) {
            let Some(peer) = self.peers.get_mut(slot) else { continue };
            peer.is_ready = false;
            if peer.serve(&mut self.common, out) && !self.starved.contains(&slot) {
                self.starved.push(slot);
            }
        }
        self.common.device.flush(self.common.now);
        served
    }

    /// How many endpoints could have held the messages that others have left. Those are never dropped, as their
    /// senders have been told that they arrived.
    pub fn places_of_orphans(&self) -> usize {
        let messages = self.common.matcher.unexpected.iter();
        let bytes: usize = messages.filter(|each| is_orphan(each, &self.peers)).map(Unexpected::cost).sum();
        bytes.saturating_sub(ORPHANED_BYTES_FREE).div_ceil(HELD_BYTES_MAX)
    }

    pub fn statistics(&self) -> Vec<(&'static str, u64)> {
        let mut sums = self.past.clone();
        self.peers.iter().for_each(|(_, peer)| add_counts(&mut sums, peer));
        let unexpected = ("early_messages", self.common.matcher.unexpected.len() as u64);
        [
            &[("endpoints", self.peers.len() as u64)],
            &sums[..],
            &[unexpected],
            &self.common.device.loss_counters(),
        ]
        .concat()
    }

    fn remove_peer(&mut self, slot: u32, out: &mut Output) {
        let peer = self.peers.remove(slot).expect("it stays until it has drained");
        self.common.device.destroy(peer.channel.handle());
        self.common.matcher.unexpected.retain(|each| each.is_eager() || !is_orphan(each, &self.peers));
        add_counts(&mut self.past, &peer);
        peer.fail_outstanding(out);
    }

    fn tick(&mut self) {
        let is_regular = self.common.now >= self.next_regular_tick;
        if is_regular {
            self.next_regular_tick = self.common.now + TICK;
        }
        self.common.next_tick = self.next_regular_tick;
        for (_, peer) in self.peers.iter_mut() {
            let wanted = peer.tick(is_regular, &mut self.common);
            self.common.next_tick = self.common.next_tick.min(wanted);
        }
    }
}

fn add_counts(sums: &mut [(&str, u64)], peer: &Peer) {
    sums.iter_mut().zip(peer.channel.counts.by_name()).for_each(|((_, sum), (_, count))| *sum += count);
}

fn is_orphan(unexpected: &Unexpected, peers: &Slab<Box<Peer>>) -> bool {
    peers.get(unexpected.endpoint.slot).is_none_or(|peer| peer.endpoint != unexpected.endpoint)
}

#[inline]
fn mark(peer: &mut Peer, ready: &mut Vec<u32>) {
    if !std::mem::replace(&mut peer.is_ready, true) {
        ready.push(peer.endpoint.slot);
    }
}

impl Poller<Output> for PollGroup {
    fn progress(&mut self, out: &mut Output, _: &mut Timers<'_>, now: Time) -> usize {
        self.common.now = now;
        let mut work = if self.ready.is_empty() { 0 } else { self.serve(out) };
        let mut completions = std::mem::take(&mut self.completions);
        work += self.common.device.poll(now, &mut completions);
        for Completion { tag, id, kind } in completions.drain(..) {
            if kind == Kind::Drained {
                self.remove_peer(tag, out);
            } else {
                self.peers[tag].complete(id, kind, &mut self.common, out);
                mark(&mut self.peers[tag], &mut self.ready);
            }
        }
        self.completions = completions;
        if now >= self.common.next_tick {
            self.tick();
        }
        for slot in self.starved.drain(..) {
            self.peers.get_mut(slot).into_iter().for_each(|peer| mark(peer, &mut self.ready));
        }
        self.serve(out);
        work
    }

    fn arm(&mut self, _: &mut Output, now: Time) -> Wakeup {
        let until = if self.starved.is_empty() { self.common.next_tick } else { now + RETRY_STARVED };
        if self.ready.is_empty() { self.common.device.arm(now).min(Wakeup::At(until)) } else { Wakeup::Now }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.common.device.descriptor())
    }
}
