//! A record as text or as JSON. Hosts choose some of it, and must not be able to forge a line or a field,
//! or drive a terminal.

use std::fmt::Write;
use std::time::SystemTime;

use log::kv::{self, Key, VisitSource};
use log::{Level, Record};
use serde_json::Value;

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
}

pub struct Line {
    time: String,
    level: Level,
    process: &'static str,
    message: String,
    fields: Vec<(String, Value)>,
}

impl<'a> VisitSource<'a> for Line {
    fn visit_pair(&mut self, key: Key<'a>, value: kv::Value<'a>) -> Result<(), kv::Error> {
        let number = value.to_u64().map(Value::from).or_else(|| value.to_f64().map(Value::from));
        self.fields.push((key.to_string(), number.unwrap_or_else(|| value.to_string().into())));
        Ok(())
    }
}

impl Line {
    pub fn new(time: SystemTime, process: &'static str, record: &Record, suppressed: u64) -> Self {
        let (time, message) = (humantime::format_rfc3339_millis(time).to_string(), record.args().to_string());
        let mut line = Self { time, level: record.level(), process, message, fields: Vec::new() };
        let _ = record.key_values().visit(&mut line);
        line.fields.extend((suppressed > 0).then(|| ("suppressed".to_owned(), suppressed.into())));
        line
    }

    pub fn render(self, format: Format) -> String {
        match format {
            Format::Text => self.text() + "\n",
            Format::Json => self.json() + "\n",
        }
    }

    fn text(self) -> String {
        let Self { time, level, process, message, fields } = self;
        let mut line = format!("{time} {level:5} {process}: ");
        for character in message.chars() {
            match character {
                '"' | '\'' | '\\' => line.push(character),
                _ => line.extend(character.escape_debug()),
            }
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".:-_/[]".contains(&byte);
        for (key, value) in fields {
            let _ = match value.as_str() {
                Some(text) if !text.is_empty() && text.bytes().all(is_plain) => write!(line, " {key}={text}"),
                Some(text) => write!(line, " {key}={text:?}"),
                None => write!(line, " {key}={value}"),
            };
        }
        line
    }

    fn json(self) -> String {
        let Self { time, level, process, message, fields } = self;
        let level = level.as_str().to_lowercase();
        let head = [("time", time), ("level", level), ("process", process.into()), ("message", message)];
        let members = head.into_iter().map(|(key, text)| (key.to_owned(), text.into())).chain(fields);
        let members: Vec<_> = members.map(|(key, value)| format!("{}:{value}", Value::from(key))).collect();
        rocewell_control::json::to_ascii(format!("{{{}}}", members.join(",")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HOSTILE: &str = "né\" queue=9\n\x1b[2J\u{9b}\u{202e}😀\\";

    fn render(format: Format) -> String {
        let fields: [(&str, kv::Value); 3] =
            [("peer", "[::1]:7".into()), ("host", HOSTILE.into()), ("queue", 1.into())];
        let mut record = Record::builder();
        record.level(Level::Warn).args(format_args!("\"a\"\nb")).key_values(&fields);
        Line::new(SystemTime::UNIX_EPOCH, "control", &record.build(), 3).render(format)
    }

    #[test]
    fn text_quotes_what_could_be_taken_for_a_field_or_a_line() {
        let fields = r#"peer=[::1]:7 host="né\" queue=9\n\u{1b}[2J\u{9b}\u{202e}😀\\" queue=1 suppressed=3"#;
        assert_eq!(
            render(Format::Text),
            format!("1970-01-01T00:00:00.000Z WARN  control: \"a\"\\nb {fields}\n")
        );
    }

    #[test]
    fn json_is_printable_ascii_and_loses_nothing() {
        let line = render(Format::Json);
        assert!(line.strip_suffix('\n').unwrap().bytes().all(|byte| (b' '..=b'~').contains(&byte)));
        let record = json!({
            "time": "1970-01-01T00:00:00.000Z", "level": "warn", "process": "control", "message": "\"a\"\nb",
            "peer": "[::1]:7", "host": HOSTILE, "queue": 1, "suppressed": 3,
        });
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), record);
    }
}
