//! The log: one line for each record, on standard error.
//!
//! Give what a peer chose as a field, never in the message: `log::warn!(peer:% = address, host; "refused")`.
//! A record with a `peer` or a `host` field is one that a peer can cause, and is rate-limited.

mod limit;
mod line;

use std::io::{self, Write};
use std::time::{Instant, SystemTime};

use log::kv::Key;
use log::{LevelFilter, Log, Metadata, Record};

use self::limit::Limiter;
use self::line::{Format, Line};
use crate::CommandError;

pub const LEVEL_VARIABLE: &str = "ROCEWELL_LOG";
const FORMAT_VARIABLE: &str = "ROCEWELL_LOG_FORMAT";
const PEERS_FIELDS: [&str; 2] = ["peer", "host"];

struct Logger {
    process: &'static str,
    format: Format,
    limiter: Limiter,
}

pub fn install(process: &'static str) -> Result<(), CommandError> {
    let setting = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let level = setting(LEVEL_VARIABLE).map_or(Ok(LevelFilter::Info), |level| level.parse());
    let level =
        level.map_err(|_| format!("{LEVEL_VARIABLE} must be off, error, warn, info, debug or trace"))?;
    log::set_max_level(level);
    let format = match setting(FORMAT_VARIABLE).map(|format| format.to_lowercase()).as_deref() {
        None | Some("text") => Format::Text,
        Some("json") => Format::Json,
        Some(_) => return Err(format!("{FORMAT_VARIABLE} must be text or json").into()),
    };
    Ok(log::set_boxed_logger(Box::new(Logger { process, format, limiter: Limiter::default() }))?)
}

impl Log for Logger {
    /// Libraries are left out: some would quote a peer's every packet, or a secret.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level() && metadata.target().starts_with("rocewell")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let has_field = |name: &&str| record.key_values().get(Key::from_str(name)).is_some();
        let suppressed = if PEERS_FIELDS.iter().any(has_field) {
            let code = record.key_values().get(Key::from_str("code")).map(|code| code.to_string());
            self.limiter.admit((record.file_static(), record.line(), code), Instant::now())
        } else {
            Some(0)
        };
        let Some(suppressed) = suppressed else { return };
        let line = Line::new(SystemTime::now(), self.process, record, suppressed).render(self.format);
        // One write, so that the three processes' lines stay whole. A closed log is no reason to stop.
        let _ = io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}
