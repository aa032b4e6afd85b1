//! Says in JSON's terms what serde and axum say in Rust's, or in the config file's.

use super::audience::REDACTED;

const WHOLE_NUMBER: &str = "a whole number that is not negative";

/// Of a field, a query or a route that cannot be read.
pub fn plainly(cause: &str) -> String {
    let cause = ["Failed to deserialize query string: ", "Invalid URL: "]
        .iter()
        .fold(cause, |cause, prefix| cause.strip_prefix(prefix).unwrap_or(cause));
    let mismatch = ["invalid type: ", "invalid value: "].iter().find_map(|prefix| cause.strip_prefix(prefix));
    if let Some((found, wanted)) = mismatch.and_then(|rest| rest.rsplit_once(", expected ")) {
        return format!("it must be {}, and not {}", wanted_in_json(wanted), found_in_json(found));
    }
    if let Some((found, wanted)) =
        cause.strip_prefix("Cannot parse ").and_then(|rest| rest.rsplit_once(" to a "))
    {
        return format!("{found} is not {}", wanted_in_json(wanted.trim_matches('`')));
    }
    if let Some((_, own)) = cause.strip_prefix("Cannot parse ").and_then(|rest| rest.split_once("`: ")) {
        return own.to_owned();
    }
    if cause.starts_with(&format!("{REDACTED:?}")) {
        return "that name was withheld from the answer; read it again with the admin token".to_owned();
    }
    let phrases = [
        ("invalid digit found in string", "it must be a whole number that is not negative"),
        ("cannot parse integer from empty string", "it must be a whole number that is not negative"),
        ("number too large to fit in target type", "that number is too large"),
        ("provided string was not `true` or `false`", "it must be true or false"),
        ("unknown variant", "unknown value"),
    ];
    phrases.iter().fold(rocewell_config::with_suggestion(cause), |cause, (from, to)| cause.replace(from, to))
}

fn wanted_in_json(wanted: &str) -> &str {
    match wanted {
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => WHOLE_NUMBER,
        "a boolean" => "true or false",
        "a sequence" => "an array",
        "path string" => "a path in quotes",
        "IP address" => "an IP address in quotes",
        "a formatted UUID string" => "a UUID in quotes",
        _ if wanted == "a map" || wanted.starts_with("struct ") || wanted.ends_with("] table") => "an object",
        _ if wanted.starts_with("a volume's name") => r#"a volume's name, or {"name": "db", "nsid": 7}"#,
        _ => wanted,
    }
}

fn found_in_json(found: &str) -> &str {
    match found {
        "sequence" => "an array",
        "map" => "an object",
        "unit value" => "null",
        _ => {
            let value = ["string ", "integer ", "floating point ", "boolean "]
                .iter()
                .find_map(|it| found.strip_prefix(it));
            value.unwrap_or(found).trim_matches('`')
        }
    }
}
