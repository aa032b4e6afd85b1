//! A line on the terminal that says how far a command is.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::manage::amount;

const INTERVAL: Duration = Duration::from_millis(200);
const ERASE_LINE: &str = "\r\x1b[K";

/// One pass over some bytes. Dropping it erases its line.
pub struct Progress {
    /// `None` if nothing is shown.
    verb: Option<&'static str>,
    total: u64,
    began: Instant,
    /// The bytes so far, and when they were last shown.
    state: Mutex<(u64, Option<Instant>)>,
}

impl Progress {
    pub fn new(verb: &'static str, total: u64, is_wanted: bool) -> Self {
        let verb = (is_wanted && io::stderr().is_terminal()).then_some(verb);
        Self { verb, total, began: Instant::now(), state: Mutex::default() }
    }

    pub fn add(&self, bytes: usize) {
        let Some(verb) = self.verb else { return };
        let (done, shown) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *done += bytes as u64;
        if shown.is_none_or(|shown| shown.elapsed() >= INTERVAL) {
            *shown = Some(Instant::now());
            let rate = amount((*done as f64 / self.began.elapsed().as_secs_f64()) as u64);
            let percent = 100 * u128::from(*done) / u128::from(self.total.max(1));
            let line = format!(
                "{ERASE_LINE}{verb} {} of {} ({percent}%), {rate}/s",
                amount(*done),
                amount(self.total)
            );
            _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.verb.is_some() {
            _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}
