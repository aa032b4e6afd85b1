//! One line of the audit record, and what is kept out of it.

use std::time::SystemTime;

use rocewell_config::KEY_PREFIXES;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;
use uuid::Uuid;

use crate::api::audience::{Audience, REDACTED};
use crate::api::extract::Fields;
use crate::api::subject::Subject;
use crate::api::{ApiError, Code};

const FORMAT: u32 = 1;
/// Of the body, and of the old and new values together. What is beyond is left out.
const VALUES_BYTES_MAX: usize = 512 << 10;
const TEXT_BYTES_MAX: usize = 1024;
const HIDDEN: &str = "(secret)";
/// In the first line of a certificate's key.
const PEM_KEY: &str = "PRIVATE KEY-----";

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AuditEvent)]
pub enum Event {
    /// A change is about to be made.
    Begun,
    /// It has been answered.
    Answered,
    /// It has ended, after an answer of 202.
    Finished,
    /// A token has been refused.
    Refused,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AuditToken)]
pub enum Token {
    Admin,
    Monitor,
    Wrong,
    None,
    /// The request came by S3.
    AccessKey,
}

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = AuditEntry)]
pub struct Entry {
    format: u32,
    /// RFC 3339, in microseconds.
    time: String,
    pub event: Event,
    /// The same in all entries of one request.
    pub id: Uuid,
    /// The peer's address, or `SIGHUP`.
    from: String,
    token: Token,
    /// That of a request by S3.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access_key: Option<String>,
    /// The method and the route, or S3's operation and its bucket.
    request: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub body: Option<Fields>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<Code>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Difference>>,
    /// How many refusals it stands for, in a flood.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// Values were too large, and have been left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated: Option<bool>,
}

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = AuditChange)]
pub struct Difference {
    kind: &'static str,
    name: String,
    /// The fields that differ. Null if it did not exist.
    #[schema(value_type = Option<Object>)]
    old: Option<Fields>,
    #[schema(value_type = Option<Object>)]
    new: Option<Fields>,
}

impl Difference {
    /// Its kind and its name, as the read-only token may know them.
    pub fn subject(&self) -> String {
        let name = if self.kind == "host" { REDACTED } else { &self.name };
        format!("{} {name}", self.kind).trim_end().to_owned()
    }

    pub fn of(subject: &Subject, old: Option<Fields>, new: Option<Fields>) -> Option<Self> {
        Self::new(subject.kind, &subject.name, old, new)
    }

    /// `None` if they are the same.
    pub fn new(kind: &'static str, name: &str, old: Option<Fields>, new: Option<Fields>) -> Option<Self> {
        let own = |these: &Option<Fields>, others: &Option<Fields>| {
            let other = |field: &String| others.as_ref().and_then(|it| it.get(field)).unwrap_or(&Value::Null);
            let mut own = these.clone()?;
            own.retain(|field, value| *value != *other(field));
            Some(without_secrets(own))
        };
        (old != new).then(|| Self { kind, name: name.to_owned(), old: own(&old, &new), new: own(&new, &old) })
    }
}

pub fn without_secrets(mut fields: Fields) -> Fields {
    let is_secret = |field: &str| {
        let field = field.to_ascii_lowercase();
        field == "tls_key" || field.contains("secret") && !field.ends_with("_file")
    };
    fields
        .iter_mut()
        .filter(|(field, value)| is_secret(field) && !value.is_null())
        .for_each(|(_, value)| *value = HIDDEN.into());
    fields
}

impl Entry {
    pub fn new(event: Event, from: String, token: Token, request: String) -> Self {
        Self {
            format: FORMAT,
            time: String::new(),
            event,
            id: Uuid::new_v4(),
            from,
            token,
            access_key: None,
            request,
            body: None,
            status: None,
            code: None,
            error: None,
            changes: None,
            count: None,
            truncated: None,
        }
    }

    pub fn set_error(&mut self, error: Option<&ApiError>) {
        (self.code, self.error) = error.map(|error| (error.code(), error.to_string())).unzip();
    }

    /// With the time now, and without any of `tokens` or a key, wherever a user may have pasted one.
    pub fn into_line(mut self, tokens: &[String]) -> String {
        self.time = time(SystemTime::now());
        self.bound_values();
        let mut line = serde_json::json!(self);
        rewrite(&mut line, &|text| {
            if text.contains(PEM_KEY) {
                return HIDDEN.to_owned();
            }
            let long_enough = tokens.iter().filter(|token| token.len() <= text.len());
            let text = long_enough.fold(text.to_owned(), |text, token| text.replace(token, HIDDEN));
            let mut text = KEY_PREFIXES.iter().fold(text, |text, start| without_words(&text, start, HIDDEN));
            text.truncate(text.floor_char_boundary(TEXT_BYTES_MAX));
            text
        });
        format!("{line}\n")
    }

    fn bound_values(&mut self) {
        let bytes = |fields: &Option<Fields>| serde_json::to_vec(fields).map_or(0, |it| it.len());
        if bytes(&self.body) > VALUES_BYTES_MAX {
            (self.body, self.truncated) = (None, Some(true));
        }
        let mut total = 0;
        for Difference { old, new, .. } in self.changes.iter_mut().flatten() {
            total += bytes(old) + bytes(new);
            if total > VALUES_BYTES_MAX {
                old.iter_mut().chain(new).for_each(Fields::clear);
                self.truncated = Some(true);
            }
        }
    }
}

/// These sort as the times do.
pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string()
}

/// For a reader who may not have hosts' names. An error may quote anything from the config file.
pub fn withhold(entry: &mut Value, audience: Audience) {
    if let Some(Value::String(error)) = entry.get_mut("error") {
        *error = audience.message(error);
    }
    if let Some(Value::String(request)) = entry.get_mut("request") {
        *request = without_host(request);
    }
    withhold_hosts(entry);
    rewrite(entry, &|text| without_words(text, "nqn.", REDACTED));
}

/// A route that names a host ends with it.
fn without_host(request: &str) -> String {
    let route = request.split_once("/hosts/");
    route.map_or_else(|| request.to_owned(), |(before, _)| format!("{before}/hosts/{REDACTED}"))
}

/// It goes by where they stand, as a host's name need not start with `nqn.`.
fn withhold_hosts(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(withhold_hosts),
        Value::Object(fields) => {
            let is_of_host = fields.get("kind").is_some_and(|kind| kind == "host");
            for (field, value) in fields {
                let is_name = match field.as_str() {
                    "nqn" | "host" | "holder" | "host_nqn" | "host_id" => true,
                    "hosts" => *value != "any",
                    "name" => is_of_host,
                    "labels" => continue,
                    _ => false,
                };
                if is_name { rewrite(value, &|_| REDACTED.to_owned()) } else { withhold_hosts(value) }
            }
        }
        _ => {}
    }
}

/// Of every string, and every field's name.
fn rewrite(value: &mut Value, edit: &dyn Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = edit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, edit)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|value| rewrite(value, edit));
            *fields =
                std::mem::take(fields).into_iter().map(|(field, value)| (edit(&field), value)).collect();
        }
        _ => {}
    }
}

/// Each word loses all from `start` on, which may be in any letter case.
fn without_words(text: &str, start: &str, mark: &str) -> String {
    if !text.as_bytes().windows(start.len()).any(|part| part.eq_ignore_ascii_case(start.as_bytes())) {
        return text.to_owned();
    }
    let cut = |word: &str| match word.to_ascii_lowercase().find(start) {
        Some(index) => [&word[..index], mark].concat(),
        None => word.to_owned(),
    };
    Vec::from_iter(text.split(' ').map(cut)).join(" ")
}
