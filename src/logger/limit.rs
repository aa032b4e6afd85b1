//! Keeps a peer from flooding the log. Each statement has its own allowance, so a flood hides no other.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const BURST: u32 = 20;
const INTERVAL: Duration = Duration::from_secs(1);

/// A file, a line, and the record's `code` if it has one. Those are a closed set.
type Statement = (Option<&'static str>, Option<u32>, Option<String>);

struct Allowance {
    /// When it will be whole again.
    whole_at: Instant,
    suppressed: u64,
}

#[derive(Default)]
pub struct Limiter(Mutex<HashMap<Statement, Allowance>>);

impl Limiter {
    /// `None` if the record is to be dropped, or else how many have been since the last.
    pub fn admit(&self, statement: Statement, now: Instant) -> Option<u64> {
        let mut allowances = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let allowance = allowances.entry(statement).or_insert(Allowance { whole_at: now, suppressed: 0 });
        let whole_at = allowance.whole_at.max(now) + INTERVAL;
        if whole_at > now + BURST * INTERVAL {
            allowance.suppressed += 1;
            return None;
        }
        allowance.whole_at = whole_at;
        Some(std::mem::take(&mut allowance.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_one_a_second_passes_and_says_how_many_did_not() {
        let (limiter, start) = (Limiter::default(), Instant::now());
        let flood =
            |now| (0..100).filter_map(|_| limiter.admit((None, Some(1), None), now)).collect::<Vec<_>>();
        assert_eq!(flood(start), [0; 20]);
        assert_eq!(limiter.admit((None, Some(2), None), start), Some(0), "another statement");
        assert_eq!(limiter.admit((None, Some(1), Some("no-key".into())), start), Some(0), "another code");
        assert_eq!(flood(start + INTERVAL), [80]);
        assert_eq!(flood(start + 1000 * INTERVAL).len(), 20, "a quiet spell earns one burst");
    }
}
