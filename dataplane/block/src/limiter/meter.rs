//! One limit of one volume.
//!
//! Its words are independent, so no ordering is needed. Cores that race between [`Meter::allow`] and
//! [`Meter::charge`] each overdraw by one part, which the next commands wait for.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rocewell_engine::Time;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;

/// What a round gives each host, as time at the volume's rate. A host's commands start in batches of this much, so
/// a limited volume wakes a core a hundred times a second, whatever its rate.
const ROUND: u64 = 10 * MILLISECOND;
/// What an idle volume saves up. It also makes up for a core that is this late.
const SAVINGS_MAX: u64 = 50 * MILLISECOND;
/// How far ahead hosts may spend what rounds have given them. So one that asks for less than its share does not wait.
const DEBT_MAX: u64 = 50 * MILLISECOND;
/// Between rounds, so that other cores use one before the next begins.
const PAUSE: u64 = MILLISECOND;
/// More than any machine can do. It keeps the sums in range.
const RATE_MAX: u64 = 1 << 42;

#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Meter {
    /// Units for each second, or zero for no limit.
    rate: AtomicU64,
    /// The time at which all that has started would have ended, at exactly that rate.
    spent_until: AtomicU64,
    /// Places below this may start.
    horizon: AtomicU64,
    next_round: AtomicU64,
}

/// The units that `nanoseconds` are worth.
fn units(rate: u64, nanoseconds: u64) -> u64 {
    (rate * (nanoseconds / MILLISECOND)).div_ceil(SECOND / MILLISECOND)
}

impl Meter {
    pub fn set_rate(&self, rate: Option<u64>) {
        self.rate.store(rate.map_or(0, |rate| rate.clamp(1, RATE_MAX)), Relaxed);
    }

    fn rate(&self) -> Option<u64> {
        Some(self.rate.load(Relaxed)).filter(|rate| *rate > 0)
    }

    pub fn horizon(&self) -> u64 {
        self.horizon.load(Relaxed)
    }

    /// For a host that has fallen behind, which keeps no more than the largest round gives. `None` without a limit.
    pub fn earliest_place(&self) -> Option<u64> {
        Some(self.horizon().saturating_sub(units(self.rate()?, ROUND + SAVINGS_MAX)))
    }

    /// Whether what stands at `place` may start, or else when to ask again.
    pub fn allow(&self, place: Option<u64>, Time(now): Time) -> Result<(), Time> {
        let Some(rate) = self.rate() else { return Ok(()) };
        let spent_until = self.spent_until.load(Relaxed);
        let has_turn = || place.is_none_or(|place| place < self.horizon());
        if has_turn() {
            // It then waits until there is room for a batch.
            let is_overdrawn = spent_until > now + DEBT_MAX;
            return if is_overdrawn { Err(Time(spent_until - DEBT_MAX + ROUND)) } else { Ok(()) };
        }
        let next_round = self.next_round.load(Relaxed);
        if spent_until.max(next_round) > now {
            return Err(Time(spent_until.max(next_round)));
        }
        if self.next_round.compare_exchange(next_round, now + PAUSE, Relaxed, Relaxed).is_ok() {
            self.horizon.fetch_add(units(rate, ROUND + SAVINGS_MAX.min(now - spent_until)), Relaxed);
        }
        if has_turn() { Ok(()) } else { Err(Time(now + PAUSE)) }
    }

    /// `amount` is at most a part.
    pub fn charge(&self, amount: u64, Time(now): Time) {
        if let Some(rate) = self.rate().filter(|_| amount > 0) {
            self.spent_until.fetch_max(now.saturating_sub(SAVINGS_MAX), Relaxed);
            self.spent_until.fetch_add((amount * SECOND).div_ceil(rate), Relaxed);
        }
    }
}
