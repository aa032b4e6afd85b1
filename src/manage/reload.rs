//! `rocewell reload`

use serde_json::Value;

use super::admin::Api;
use super::audit::describe;
use super::call::escaped;
use super::failure::Failure;
use super::print;

/// It reads what changed from the audit record, since the API's answer has no body.
pub fn run(api: &Api, is_forced: bool) -> Result<(), Failure> {
    let entries = |query: &str| api.send("GET", &format!("audit?only=changes&{query}"), None).ok();
    let route = if is_forced { "reload?force=true" } else { "reload" };
    if api.json {
        return api.send("POST", route, None).map(drop);
    }
    let before = entries("limit=1").and_then(|latest| Some(latest[0]["time"].as_str()?.to_owned()));
    api.send("POST", route, None)?;
    let since = entries(&before.map_or("limit=100".to_owned(), |time| format!("since={}", escaped(&time))));
    let is_ours =
        |entry: &&Value| entry["request"] == format!("POST /api/v1/{route}") && entry["status"] == 204;
    let entry = since.as_ref().and_then(Value::as_array).and_then(|all| all.iter().rfind(is_ours));
    Ok(print(&match entry.and_then(|entry| entry["changes"].as_array()) {
        None => "Reloaded\n".to_owned(),
        Some(changes) if changes.is_empty() => "Reloaded; the config is as it was\n".to_owned(),
        Some(changes) => format!(
            "Reloaded\n{}",
            String::from_iter(changes.iter().map(|it| format!("  {}\n", describe(it))))
        ),
    })?)
}
