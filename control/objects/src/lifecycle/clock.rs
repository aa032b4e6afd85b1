//! The time by which rules are judged. It follows the system's clock, but cannot jump ahead with it.

use std::time::Instant;

/// How many times faster than real time it catches up, after a jump or after the appliance was off.
const CATCH_UP: u64 = 4;

pub struct Clock {
    /// It never goes back, so a clock that is wrong for a while in that direction leaves nothing to catch up.
    reached: u64,
    read_at: Instant,
}

impl Clock {
    pub fn new(time: u64, instant: Instant) -> Self {
        Self { reached: time, read_at: instant }
    }

    /// `known` is a time that has surely come.
    pub fn read(&mut self, known: u64, system: u64, instant: Instant) -> u64 {
        let elapsed = instant.saturating_duration_since(std::mem::replace(&mut self.read_at, instant));
        let furthest = self.reached.saturating_add(CATCH_UP * elapsed.as_millis() as u64);
        self.reached = system.min(furthest).max(self.reached).max(known);
        self.reached.min(system)
    }
}
