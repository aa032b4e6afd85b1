//! The log: one line for each record, on standard error.

use std::io::{self, Write};
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};

use crate::Failure;

const LEVEL_VARIABLE: &str = "ROCEWELL_LOG";

struct Logger {
    process: &'static str,
}

pub fn install(process: &'static str) -> Result<(), Failure> {
    let level = std::env::var(LEVEL_VARIABLE).map_or(Ok(LevelFilter::Info), |level| level.parse());
    log::set_max_level(
        level.map_err(|_| format!("{LEVEL_VARIABLE} must be off, error, warn, info, debug or trace"))?,
    );
    Ok(log::set_boxed_logger(Box::new(Logger { process }))?)
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let line =
            format!("{time} {:5} {}: {}\n", record.level(), self.process, escape(&record.args().to_string()));
        // One write, so that the three processes' lines stay whole. A closed log is no reason to stop.
        let _ = io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

/// Hosts choose some of the text, and must not be able to forge a line or drive a terminal.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_escaped_and_text_is_not() {
        assert_eq!(super::escape("\"né\"\n\x1b[2J\u{202e}"), r#""né"\n\u{1b}[2J\u{202e}"#);
    }
}
