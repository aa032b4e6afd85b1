//! One endpoint: its channel, all that is under way on it, and how it ends.

mod receiving;
mod sending;

use std::collections::VecDeque;
use std::time::Duration;

use rocewell_engine::{Mapping, Slab, Time};
use rocewell_fabric::{Kind, Region};
use rocewell_messaging::{MessageChannel, MessageError, MessageEvent};

use self::receiving::Fetch;
pub(crate) use self::receiving::Piece;
pub(super) use self::receiving::{HELD_BYTES_MAX, Receive, Unexpected};
use self::sending::{Flush, Outgoing};
use super::poll_group::{Common, Output};
use super::{Endpoint, Event, Path};
use crate::initiator::ControlChannel;
use crate::{Error, ErrorKind};

/// Sends that await their receipts, and messages that are being fetched. More wait their turn.
const UNDER_WAY_MAX: usize = 4096;
/// For the peer to acknowledge our last packet, which is only best effort.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(50);
/// In ticks without a packet.
const PROBE_AFTER: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// It takes no more sends, and waits for its flush.
    Closing {
        until: Time,
        is_flushed: bool,
    },
    Leaving {
        until: Time,
    },
    Draining,
}

/// A channel's memory.
pub(super) struct Packets {
    pub region: Box<dyn Region>,
    pub memory: Mapping,
}

pub(super) struct Peer {
    pub endpoint: Endpoint,
    pub path: Path,
    pub channel: MessageChannel,
    phase: Phase,
    /// How it has ended, once it is leaving or draining.
    ending: Result<(), Error>,
    message_max: usize,
    queue: VecDeque<Outgoing>,
    awaiting: Slab<Outgoing>,
    flushes: Vec<Flush>,
    /// The serials of the last send or flush, of the last send, and of the last flush that has completed.
    sends: u64,
    last_send: u64,
    last_flushed: u64,
    fetches: Slab<Fetch>,
    /// What its unexpected messages cost.
    held: usize,
    /// Since when active messages have found no memory, and the length of the one that waits.
    pub shortage: Option<(Time, usize)>,
    /// To an appliance.
    control: Option<ControlChannel>,
    silent_ticks: u32,
    pub is_ready: bool,
    _packets: Packets,
}

fn disconnected(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Disconnected, format!("the connection has ended: {cause}"))
}

impl Peer {
    pub fn new(
        endpoint: Endpoint,
        path: Path,
        channel: MessageChannel,
        packets: Packets,
        message_max: u32,
        control: Option<ControlChannel>,
    ) -> Self {
        Self {
            endpoint,
            path,
            channel,
            phase: Phase::Open,
            ending: Ok(()),
            message_max: message_max as usize,
            queue: VecDeque::new(),
            awaiting: Slab::new(UNDER_WAY_MAX),
            flushes: Vec::new(),
            sends: 0,
            last_send: 0,
            last_flushed: 0,
            fetches: Slab::new(UNDER_WAY_MAX),
            held: 0,
            shortage: None,
            control,
            silent_ticks: 0,
            is_ready: false,
            _packets: packets,
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing { .. })
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
            && self.awaiting.is_empty()
            && self.fetches.is_empty()
            && self.phase == Phase::Open
    }

    /// For what is under way when it ends, or is asked of it afterwards.
    pub fn failure(&self) -> Error {
        self.ending.clone().err().unwrap_or_else(|| disconnected("it was closed"))
    }

    pub fn complete(&mut self, id: u32, kind: Kind, common: &mut Common, out: &mut Output) {
        self.silent_ticks = 0;
        let mut outcome = self.channel.complete(&mut *common.device, id, kind);
        while let Some(event) = self.channel.next_event() {
            match event {
                MessageEvent::Receipt(frame, status) => {
                    outcome = outcome.and(self.take_receipt(&frame, status, out))
                }
                MessageEvent::Fetched(key) => self.take_fetched(key, out),
                MessageEvent::PeerLeft { is_graceful } => {
                    // Its last messages came before this, and it waits for the acknowledgement.
                    self.take_inbound(common, out);
                    common.device.arm(common.now);
                    let is_cut_off =
                        matches!(self.phase, Phase::Closing { .. }) && self.last_send > self.last_flushed;
                    let ending = match (is_graceful, is_cut_off) {
                        (false, _) => Err(disconnected("the peer aborted it")),
                        (true, true) => {
                            Err(disconnected("the peer closed it first, and may not have all that was sent"))
                        }
                        (true, false) => Ok(()),
                    };
                    self.stop(ending, common);
                }
                MessageEvent::Left => self.stop(Ok(()), common),
            }
        }
        match outcome {
            Ok(()) => {}
            Err(MessageError::Fabric(failure)) => self.stop(Err(disconnected(failure)), common),
            Err(error) => self.leave(Err(Error::new(ErrorKind::Protocol, error)), false, common),
        }
    }

    /// Does all that can be done. Returns whether messages are left that only need room on this side.
    pub fn serve(&mut self, common: &mut Common, out: &mut Output) -> bool {
        if !self.is_live() {
            return false;
        }
        let is_starved = loop {
            let is_starved = self.take_inbound(common, out);
            self.send_queued(common, out);
            self.channel.transmit(&mut *common.device);
            // Receipts that have just gone may have been holding messages back.
            if is_starved || self.channel.peek().is_none() {
                break is_starved;
            }
        };
        if matches!(self.phase, Phase::Closing { is_flushed: true, .. }) && self.fetches.is_empty() {
            self.leave(Ok(()), true, common);
        }
        is_starved
    }

    pub fn close(&mut self, common: &Common) {
        if self.phase == Phase::Open {
            self.flush(None);
            self.phase = Phase::Closing { until: Time::now() + common.timeout, is_flushed: false };
        }
    }

    /// Tells the peer, and then stops.
    pub fn leave(&mut self, ending: Result<(), Error>, is_graceful: bool, common: &mut Common) {
        if !self.is_live() {
        } else if self.channel.leave(&mut *common.device, is_graceful) {
            let until = Time::now() + LEAVE_TIMEOUT;
            (self.ending, self.phase, common.next_tick) =
                (ending, Phase::Leaving { until }, common.next_tick.min(until));
        } else {
            self.stop(ending, common);
        }
    }

    /// The first ending stands.
    fn stop(&mut self, ending: Result<(), Error>, common: &mut Common) {
        if self.is_live() {
            self.ending = ending;
        }
        if std::mem::replace(&mut self.phase, Phase::Draining) != Phase::Draining {
            common.device.close(self.channel.handle(), common.now);
        }
    }

    /// Returns when it needs the next at the latest.
    pub fn tick(&mut self, is_regular: bool, common: &mut Common) -> Time {
        match self.phase {
            Phase::Leaving { until } if common.now < until => return until,
            Phase::Leaving { .. } | Phase::Draining => self.stop(Ok(()), common),
            Phase::Closing { until, .. } if common.now >= until => {
                let error = Error::new(ErrorKind::TimedOut, "the peer did not take all that was sent");
                self.leave(Err(error), false, common);
            }
            _ if !is_regular => {}
            _ if let Some(Err(error)) = self.control.as_mut().map(ControlChannel::try_receive) => {
                self.stop(Err(disconnected(error)), common);
            }
            _ => {
                self.silent_ticks += 1;
                if self.silent_ticks >= PROBE_AFTER {
                    self.channel.probe(&mut *common.device);
                }
            }
        }
        Time::NEVER
    }

    /// Once its queue pair is destroyed, and so no buffer can be reached any more.
    pub fn fail_outstanding(mut self, out: &mut Output) {
        let failure = self.failure();
        self.fail_sends(&failure, out);
        for fetch in self.fetches.drain() {
            if let Fetch::Tagged(_, receive) = fetch {
                receive.fail(failure.clone(), out);
            }
        }
        out.events.push(Event::Closed { endpoint: self.endpoint, result: self.ending });
    }
}
