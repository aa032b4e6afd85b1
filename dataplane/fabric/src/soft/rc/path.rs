//! Congestion control. All of a worker's queue pairs that send to one socket share a window, because
//! what overflows is that socket's buffer; READs are charged for their responses.

use std::net::SocketAddr;
use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use rocewell_engine::Time;

use super::RcAttributes;
use super::receive_buffer::Share;
use super::segmentation::Segmentation;

const WINDOW_MIN: u64 = 32 * 1024;
const WINDOW_MAX: u64 = 2 * 1024 * 1024;
/// What the window grows by for each window's worth that is acknowledged.
const WINDOW_STEP: u64 = 8 * 1024;
const FIRST_TIMEOUT: Duration = Duration::from_millis(20);

/// What packets hold until they are acknowledged, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub window: u64,
    /// In our socket, for their responses.
    pub room: u64,
}

impl AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = Self { window: self.window + other.window, room: self.room + other.room };
    }
}

impl SubAssign for Cost {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = Self { window: self.window - other.window, room: self.room - other.room };
    }
}

pub struct Path {
    pub peer: SocketAddr,
    pub socket_index: u8,
    pub users: u32,
    pub deliveries: u32,
    pub segmentation: Segmentation,
    /// What is sent and not yet acknowledged holds so much of the window.
    flight: u64,
    share: Share,
    window: u64,
    window_max: u64,
    growth: u64,
    /// The smoothed round trip and its mean deviation, in nanoseconds (RFC 6298).
    round_trip: Option<(u64, u64)>,
    shrunk_at: Time,
}

impl Path {
    /// Our own receive buffer must hold the READ responses, and is the best guess at the peer's.
    pub fn new(attrs: &RcAttributes, share: Share) -> Self {
        let window = (attrs.receive_buffer as u64 * 5 / 8).clamp(WINDOW_MIN, WINDOW_MAX);
        Self {
            peer: attrs.route.peer,
            socket_index: attrs.route.socket_index,
            segmentation: Segmentation::new(attrs),
            share,
            users: 0,
            flight: 0,
            deliveries: 0,
            window,
            window_max: window,
            growth: 0,
            round_trip: None,
            shrunk_at: Time(0),
        }
    }

    /// Whether large bursts are safe: the socket is large, and there has been next to no loss.
    #[inline]
    pub fn is_wide(&self) -> bool {
        self.window >= WINDOW_MAX / 2
    }

    /// Small messages may overdraw a little, so that bulk data never starves a keep-alive.
    #[inline]
    pub fn admits(&self, is_bulk: bool, needs_room: bool) -> bool {
        self.flight < if is_bulk { self.window } else { self.window + self.window / 4 }
            && (!needs_room || self.share.has_room())
    }

    #[inline]
    pub fn charge(&mut self, cost: Cost) {
        self.flight += cost.window;
        self.share.reserve(cost.room);
    }

    #[inline]
    pub fn refund(&mut self, cost: Cost) {
        self.flight -= cost.window;
        self.share.release(cost.room);
    }

    /// Whether to ask for an ACK in the middle of a burst, so that the window opens before it has closed.
    #[inline]
    pub fn wants_ack(&self, unrequested: u64) -> bool {
        unrequested >= self.window / 4 && self.flight >= self.window / 2
    }

    #[inline]
    pub fn handle_delivery(&mut self, cost: u64) {
        self.deliveries = self.deliveries.wrapping_add(1);
        self.growth += cost;
        if self.growth >= self.window {
            self.growth = 0;
            self.window = (self.window + WINDOW_STEP).min(self.window_max);
        }
    }

    /// Losses within one round trip have one cause.
    pub fn handle_congestion(&mut self, now: Time) {
        if now.nanos_since(self.shrunk_at) >= self.round_trip.map_or(0, |(smoothed, _)| smoothed) {
            self.window = (self.window / 2).max(WINDOW_MIN);
            (self.growth, self.shrunk_at) = (0, now);
        }
    }

    pub fn handle_round_trip(&mut self, nanos: u64) {
        self.round_trip = Some(match self.round_trip {
            None => (nanos, nanos / 2),
            Some((smoothed, deviation)) => {
                ((7 * smoothed + nanos) / 8, (3 * deviation + smoothed.abs_diff(nanos)) / 4)
            }
        });
    }

    #[inline]
    pub fn timeout(&self) -> Duration {
        self.round_trip
            .map_or(FIRST_TIMEOUT, |(smoothed, deviation)| Duration::from_nanos(smoothed + 4 * deviation))
    }
}
