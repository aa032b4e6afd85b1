//! `rocewell audit`: the record of changes and refused tokens, one line for each request.

use std::collections::HashSet;

use clap::Args;
use serde_json::{Value, json};

use super::admin::Api;
use super::call::Call;
use super::failure::Failure;
use super::table::{Columns, cell, field};

const ENTRIES: Columns = &["time", "from", "token", "request", "outcome", "changes"];

#[derive(Args)]
pub struct Audit {
    /// Show the first entries after this time, such as 2026-12-31T06:00:00Z [default: the latest entries]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The most entries to read. Most changes have two
    #[arg(long, value_name = "N", default_value = "100")]
    limit: u32,
    /// Only one part of the record
    #[arg(long, value_parser = ["changes", "refusals"])]
    only: Option<String>,
    #[command(flatten)]
    api: Api,
}

impl Audit {
    pub fn run(self) -> Result<(), Failure> {
        let call = Call::new("GET", "audit", ENTRIES).query("limit", Some(self.limit));
        call.query("since", self.since).query("only", self.only).shown_as(rows).run(&self.api)
    }
}

/// A beginning is shown only if nothing came of it.
fn rows(entries: Vec<Value>) -> Vec<Value> {
    let is_beginning = |entry: &Value| entry["event"] == "begun";
    let answered: HashSet<_> = entries.iter().filter(|it| !is_beginning(it)).map(|it| &it["id"]).collect();
    entries.iter().filter(|it| !is_beginning(it) || !answered.contains(&it["id"])).map(row).collect()
}

fn row(entry: &Value) -> Value {
    let mut outcome = match (&entry["code"], &entry["status"]) {
        (Value::Null, Value::Null) => cell(&entry["event"]),
        (Value::Null, status) => cell(status),
        (code, _) => cell(code),
    };
    outcome.extend(entry["count"].as_u64().map(|count| format!(", {count} times")));
    let changes = Vec::from_iter(entry["changes"].as_array().into_iter().flatten().map(describe));
    let mut row = entry.clone();
    if let Some(id) = entry["access_key"].as_str() {
        row["token"] = json!(format!("key {id}"));
    }
    (row["outcome"], row["changes"]) =
        (json!(outcome), json!((!changes.is_empty()).then(|| changes.join("; "))));
    row
}

pub fn describe(change: &Value) -> String {
    let subject = format!("{} {}", cell(&change["kind"]), cell(&change["name"]));
    let (subject, old, new) = (subject.trim_end(), &change["old"], &change["new"]);
    let Some((before, after)) = old.as_object().zip(new.as_object()) else {
        return format!("{subject} {}", if old.is_null() { "created" } else { "deleted" });
    };
    let names = after.keys().chain(before.keys().filter(|name| !after.contains_key(*name)));
    let fields = names.map(|name| format!("{name} {} -> {}", field(old, name), field(new, name)));
    format!("{subject}: {}", Vec::from_iter(fields).join(", "))
}
