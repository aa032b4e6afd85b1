//! Whether a datagram of several packets reaches a peer whole.
//!
//! The ICRC of each assumes that their IPv4 ids count up. But with "don't fragment" set, the NIC that cuts the
//! datagram may repeat the first id (RFC 6864), and a peer that sees the id then drops all but the first packet.
//! No socket is told. So each requester follows the fate of one such packet at a time, its [`Sample`].

use super::RcAttributes;
use crate::soft::counters::{Counter, Counters};

/// So many samples lost in a row end segmentation: before one has arrived, and afterwards, as routes can change.
const LOSSES_UNPROVEN: u8 = 3;
const LOSSES_PROVEN: u8 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// IPv6 has no id, and a soft peer takes either kind.
    Harmless,
    Unproven,
    Proven,
    Stopped,
}

/// A packet that was not the first of its datagram.
#[derive(Clone, Copy)]
pub struct Sample {
    pub sequence: u64,
    /// Whether it has been sent again by itself, so that its acknowledgement proves nothing.
    pub was_repeated: bool,
    /// The losses when it was sent. Samples that were on the way together are lost for one cause.
    losses: u8,
}

pub struct Segmentation {
    state: State,
    losses: u8,
}

impl Segmentation {
    pub fn new(attrs: &RcAttributes) -> Self {
        let is_harmless = attrs.peer_is_soft || attrs.route.peer.is_ipv6();
        Self { state: if is_harmless { State::Harmless } else { State::Unproven }, losses: 0 }
    }

    #[inline]
    pub fn allows_requests(&self) -> bool {
        self.state != State::Stopped
    }

    /// Only the peer's timer repairs the loss of an ACK or a READ response, so those wait for proof.
    #[inline]
    pub fn allows_responses(&self) -> bool {
        matches!(self.state, State::Harmless | State::Proven)
    }

    #[inline]
    pub fn sample(&self, sequence: u64) -> Option<Sample> {
        (self.state != State::Harmless).then_some(Sample {
            sequence,
            was_repeated: false,
            losses: self.losses,
        })
    }

    #[inline]
    pub fn handle_arrival(&mut self) {
        if self.state != State::Stopped {
            (self.state, self.losses) = (State::Proven, 0);
        }
    }

    /// The peer is alive and has all that came before the sample, but lacked that.
    #[cold]
    pub fn handle_loss(&mut self, sample: Sample, counters: &Counters) {
        if self.state == State::Stopped || sample.losses != self.losses {
            return;
        }
        self.losses += 1;
        if self.losses == if self.state == State::Proven { LOSSES_PROVEN } else { LOSSES_UNPROVEN } {
            counters.add(Counter::SegmentationStopped, 1);
            self.state = State::Stopped;
        }
    }
}
