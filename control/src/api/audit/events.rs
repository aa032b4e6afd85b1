//! The audit record's entries as recent events.

use std::net::SocketAddr;
use std::time::SystemTime;

use axum::http::StatusCode;
use rocewell_boundary::{Caller, Refusal, RefusalCode};
use rocewell_objects::blocking;
use serde_json::Value;

use super::{Audit, Token, reading, with_journal};
use crate::api::{ApiError, Code};
use crate::model::events::{Events, KEPT, Kind, Occurrence};

/// Of one request, so that one reload does not push all other changes out.
const CHANGES_MAX: usize = 8;

/// It leaves the request out, since a client may have put a token there.
pub fn refusal(from: SocketAddr, token: Token, status: StatusCode, error: Option<&ApiError>) -> Refusal {
    let (code, cause) = match (token, status) {
        (Token::AccessKey, _) => (
            RefusalCode::WrongProtocol,
            "its request is signed for S3, and this is the admin API, not an S3 listener",
        ),
        (Token::Wrong, _) => (RefusalCode::WrongToken, "its token is not this appliance's"),
        (_, StatusCode::UNAUTHORIZED) => {
            (RefusalCode::NoToken, "it sent no token, and the request needs one")
        }
        _ if error.is_some_and(|error| error.code() == Code::ReadOnly) => {
            (RefusalCode::ReadOnlyToken, "it asked for a change with the read-only token")
        }
        _ => (RefusalCode::ForeignOrigin, "its request names another site than the appliance"),
    };
    Refusal::new(code, cause, Caller::Admin, "", from)
}

/// From a line of the record, which has no secret. It gives the names of fields, and never their values.
pub fn add_changes(events: &Events, line: &[u8], before: Option<SystemTime>) -> Option<()> {
    let entry: Value = serde_json::from_slice(line).ok()?;
    let time = humantime::parse_rfc3339(entry["time"].as_str()?).ok()?;
    let is_due = entry["event"] != "begun" && before.is_none_or(|before| time < before);
    let changes = entry["changes"].as_array().filter(|_| is_due)?;
    let add = |resource, cause| {
        let from = entry["from"].as_str().map(str::to_owned);
        events.add(Occurrence { time, kind: Kind::Change, resource, cause, cure: None, from });
    };
    if changes.len() > CHANGES_MAX {
        add(
            "config".to_owned(),
            format!("made {} more changes; see `rocewell audit`", changes.len() - CHANGES_MAX),
        );
    }
    changes
        .iter()
        .take(CHANGES_MAX)
        .rev()
        .map(describe_change)
        .for_each(|(resource, cause)| add(resource, cause));
    Some(())
}

/// One of an audit entry's `changes`: its resource, and what became of that.
fn describe_change(change: &Value) -> (String, String) {
    let [kind, name] = ["kind", "name"].map(|field| change[field].as_str().unwrap_or_default());
    let resource = format!("{} {name}", kind.replace('_', " ")).trim_end().to_owned();
    let cause = match (change["old"].as_object(), change["new"].as_object()) {
        (None, _) => format!("created {resource}"),
        (_, None) => format!("deleted {resource}"),
        (Some(old), Some(new)) => {
            let fields = new.keys().chain(old.keys().filter(|field| !new.contains_key(*field)));
            format!("changed {resource}: {}", Vec::from_iter(fields.map(String::as_str)).join(", "))
        }
    };
    (resource, cause)
}

impl Audit {
    /// Those that an earlier control recorded. A change has two lines.
    pub(super) async fn recall_changes(self, before: SystemTime) {
        for journal in [&self.changes, &self.changes_by_s3] {
            let Ok(files) = with_journal(journal, |journal| journal.files()).await else { continue };
            let events = self.events.clone();
            _ = blocking::spawn(move || {
                for (_, line) in reading::latest(files, 2 * KEPT).unwrap_or_default() {
                    add_changes(&events, &line, Some(before));
                }
            });
        }
    }
}
