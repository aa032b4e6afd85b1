//! The API's answers as tables.

use rocewell_config::Size;
use serde_json::Value;

/// The fields to show.
pub type Columns = &'static [&'static str];

pub const POOLS: Columns = &[
    "name",
    "owner",
    "state",
    "capacity",
    "used",
    "provisioned",
    "available",
    "overcommit",
    "volumes",
    "snapshots",
    "path",
    "ceph_pool",
    "undeclared",
    "labels",
    "reason",
];
pub const VOLUMES: Columns = &[
    "name",
    "owner",
    "backend",
    "size",
    "block_size",
    "state",
    "pool",
    "allocated",
    "max_iops",
    "max_bandwidth",
    "uuid",
    "path",
    "image",
    "labels",
    "reason",
];
pub const SNAPSHOTS: Columns = &["name", "volume", "pool", "state", "size", "allocated", "created", "labels"];
pub const RESERVATION: Columns = &["type", "holder", "generation", "persists_through_power_loss"];
pub const REGISTRANTS: Columns = &["host_nqn", "host_id", "key", "is_holder"];
pub const GATEWAY: Columns = &["id", "drained", "owned"];
pub const EXPORTS: Columns = &["name", "owner", "nqn", "volumes", "listeners", "hosts", "labels"];
pub const HOSTS: Columns =
    &["nqn", "owner", "authentication", "tls_required", "connections", "exports", "labels"];
pub const LISTENERS: Columns = &[
    "name",
    "owner",
    "protocol",
    "address",
    "discovery_only",
    "tls",
    "tls_cert_file",
    "access_log",
    "domains",
    "cores",
    "state",
    "provider",
    "labels",
    "reason",
];
pub const BUCKETS: Columns = &[
    "name",
    "owner",
    "state",
    "layout",
    "objects",
    "bytes",
    "uploads",
    "upload_bytes",
    "quota",
    "path",
    "access_keys",
    "created_by",
    "labels",
    "reason",
    "cure",
];
pub const ACCESS_KEYS: Columns =
    &["id", "owner", "buckets", "max_buckets", "bucket_quota", "labels", "reason"];
pub const NEW_ACCESS_KEY: Columns = &["id", "secret", "buckets"];

/// Shown only if a row has something there, and has it turned on.
const OPTIONAL: Columns = &[
    "pool",
    "ceph_pool",
    "undeclared",
    "labels",
    "max_iops",
    "max_bandwidth",
    "discovery_only",
    "tls",
    "tls_cert_file",
    "tls_required",
    "access_log",
    "domains",
    "layout",
    "created_by",
    "max_buckets",
    "bucket_quota",
    "access_key",
    "bucket",
    "code",
];
/// Bytes that are measured, and so seldom round.
const AMOUNTS: Columns =
    &["capacity", "used", "provisioned", "available", "allocated", "bytes", "upload_bytes"];
const NOTHING: &str = "-";

pub fn table(columns: Columns, rows: &[Value]) -> String {
    let is_on = |row: &Value, column: &str| match &row[column] {
        value if column == "tls" => value.as_str().is_some_and(|mode| mode != "off"),
        value if column == "layout" => *value == "files",
        value => *value != false && cell(value) != NOTHING,
    };
    let is_shown = |column: &&str| !OPTIONAL.contains(column) || rows.iter().any(|row| is_on(row, column));
    let columns = Vec::from_iter(columns.iter().copied().filter(is_shown));
    let mut lines = vec![Vec::from_iter(columns.iter().map(|column| column.to_uppercase()))];
    lines.extend(rows.iter().map(|row| columns.iter().map(|column| field(row, column)).collect()));
    let width = |index: usize| lines.iter().map(|line| line[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    let lay_out = |line: &Vec<String>| {
        let cells: Vec<_> = line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    lines.iter().map(lay_out).collect()
}

/// One resource, with a line for each field that has a value. Those of `first` lead.
pub fn record(first: Columns, resource: &Value) -> String {
    let all = resource.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    // `chosen` repeats others.
    let names = first.iter().copied().chain(all.filter(|name| !first.contains(name) && *name != "chosen"));
    let lines =
        Vec::from_iter(names.map(|name| (name, field(resource, name))).filter(|(_, text)| text != NOTHING));
    let width = lines.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    lines.iter().map(|(name, text)| format!("{name:width$}  {text}\n")).collect()
}

/// A field of an answer, as its column shows it.
pub fn field(row: &Value, name: &str) -> String {
    match row[name].as_u64() {
        Some(bytes)
            if name.ends_with("size") || ["max_bandwidth", "quota", "bucket_quota"].contains(&name) =>
        {
            Size(bytes).to_string()
        }
        Some(bytes) if AMOUNTS.contains(&name) => amount(bytes),
        _ => cell(&row[name]),
    }
}

/// Rounded down to a tenth of its unit, so that what is shown as available is.
pub fn amount(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let tenths = (u128::from(bytes) * 10) >> (10 * power);
    format!("{}{}", tenths as f64 / 10.0, units[power as usize])
}

/// The lines of a message, each as a [`cell`].
pub fn lines(message: &Value) -> Vec<String> {
    message.as_str().unwrap_or_default().lines().map(|line| cell(&line.into())).collect()
}

/// Hosts choose some of this text, so nothing in it may steer the terminal.
pub fn cell(value: &Value) -> String {
    let escape = |character: char| match character {
        '"' | '\'' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    match value {
        Value::Null => NOTHING.to_owned(),
        Value::String(text) => text.chars().map(escape).collect(),
        Value::Array(items) if items.is_empty() => NOTHING.to_owned(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        Value::Object(_) if value["nsid"].is_number() => {
            let mode = if value["read_only"] == true { ":ro" } else { "" };
            format!("{}={}{mode}", cell(&value["name"]), value["nsid"])
        }
        Value::Object(fields) => {
            cell(&fields.iter().map(|(name, value)| format!("{name}={}", cell(value))).collect())
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_amount_is_never_shown_as_more_than_it_is() {
        let amounts = [0, 1023, 1024, (2 << 30) - 1, 100 << 40, u64::MAX].map(amount);
        assert_eq!(amounts, ["0B", "1023B", "1KiB", "1.9GiB", "100TiB", "15.9EiB"]);
    }

    #[test]
    fn columns_line_up_and_a_hosts_text_cannot_steer_the_terminal() {
        let rows = [json!({"host": "a\u{1b}[2J\n", "size": 1024}), json!({"host": "é"})];
        assert_eq!(
            table(&["host", "size"], &rows),
            "HOST          SIZE\na\\u{1b}[2J\\n  1KiB\né             -\n"
        );
    }
}
