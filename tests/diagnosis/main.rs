//! What the appliance tells an operator who asks why: refusals, events, the commands' messages, and the support bundle.

mod bundle;
mod clients;
mod commands;
mod events;
mod hosts;

use std::collections::HashSet;
use std::fs;

use rocewell_auth::Key;
use support::commands::run;
use support::s3::*;

const GUIDE: &str = include_str!("../../docs/guide/troubleshooting.md");
const TLS_KEY: &str = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:";
const OTHER_TLS_KEY: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

/// Writes a new DH-HMAC-CHAP key to a file of the site's.
fn new_key(site: &Site, file: &str) -> String {
    let key = json!(Key::random()).as_str().unwrap().to_owned();
    fs::write(site.path(file), format!("{key}\n")).unwrap();
    key
}

fn list(appliance: &Appliance<'_>, route: &str) -> Vec<Value> {
    appliance.get(&format!("/api/v1/{route}")).as_array().unwrap().clone()
}

fn total(entries: &[Value]) -> u64 {
    entries.iter().map(|entry| entry["count"].as_u64().unwrap()).sum()
}

/// The causes that the guide quotes for a code, and its cure.
fn guide_row(code: &str) -> (Vec<&'static str>, &'static str) {
    let row = GUIDE.lines().find(|line| line.starts_with(&format!("| `{code}` |"))).expect(code);
    let cells = Vec::from_iter(row.split('|').map(str::trim));
    (cells[2].split('`').skip(1).step_by(2).collect(), cells[3])
}

/// Each connection or request of `attempt` must lead to just one record, with these fields, in `connections recent`, the events and the log alike.
/// The guide must quote it truly.
#[track_caller]
fn expect_refusal(appliance: &Appliance<'_>, wanted: Value, attempt: impl FnOnce()) -> Value {
    let (site, before) = (appliance.site, total(&list(appliance, "disconnects")));
    let logged = site.log().len();
    attempt();
    wait_for(&wanted.to_string(), || (total(&list(appliance, "disconnects")) > before).then_some(()));
    // A second record would come with the connection's end.
    appliance.status_when("the connection to go", |status| status["connections"] == 0);
    let all = list(appliance, "disconnects");
    let found = all[0].clone();
    assert_eq!(merged(&found, wanted.clone()), found, "{wanted}");
    let [code, cause, cure, peer] =
        ["code", "reason", "cure", "peer"].map(|field| found[field].as_str().unwrap());
    assert!(peer.starts_with("127."), "{found}");

    let (quotes, guides_cure) = guide_row(code);
    assert!(quotes.is_empty() || quotes.iter().any(|quote| cause.contains(quote)), "the guide lacks {found}");
    assert!(guides_cure.eq_ignore_ascii_case(cure), "{guides_cure}");

    let log = site.log().split_off(logged);
    let warnings =
        Vec::from_iter(log.lines().filter(|line| line.contains(" WARN ") && line.contains(" peer=")));
    let names = ["listener", "host", "subsystem", "access_key", "bucket"].into_iter();
    let names = names
        .filter_map(|name| Some(format!(" {name}={}", found[name].as_str().filter(|it| !it.is_empty())?)));
    let parts = Vec::from_iter(names.chain([format!(" refused: {cause} code={code} "), cure.to_owned()]));
    assert!(warnings.iter().all(|line| parts.iter().all(|part| line.contains(part))), "{found}:\n{log}");
    assert!(log.contains(&format!(" peer={peer} ")), "{found}:\n{log}");
    // Our clients try twice in some cases. The lines then differ in the peer's port or the request's id.
    let attempts =
        HashSet::<_>::from_iter(warnings.iter().map(|line| line.split_once(" WARN ").unwrap().1)).len();
    assert_eq!((warnings.len(), total(&all) - before), (attempts, attempts as u64), "{all:#?}\n{log}");

    let event = list(appliance, "events?kind=refusal&limit=1").remove(0);
    assert_eq!(
        [&event["cause"], &event["cure"], &event["host"]],
        [&found["reason"], &found["cure"], &found["host"]]
    );
    let shown = run(site, "connections recent");
    assert!(shown.lines().nth(1).unwrap().ends_with(cause) && shown.contains(cure), "{shown}");
    found
}

/// `rocewell bench` with these words, in the site's directory, which must fail.
#[track_caller]
fn bench_fails(site: &Site, line: &str) -> String {
    let mut command = rocewell();
    command.arg("bench").args(line.split_whitespace()).args(["--seconds", "0.01"]).current_dir(site.path(""));
    refusal(command.output().unwrap())
}

#[test]
fn the_guide_quotes_only_refusals_that_are_brought_about_here() {
    let tests = [include_str!("hosts.rs"), include_str!("clients.rs")].concat();
    let codes = GUIDE
        .lines()
        .skip_while(|line| !line.starts_with("| Code |"))
        .filter_map(|line| line.strip_prefix("| `"));
    let codes = codes
        .filter_map(|row| row.split_once("` |"))
        .map(|(code, _)| code)
        .filter(|code| !code.contains(['_', ' ']));
    let quoted = Vec::from_iter(codes.filter(|code| !guide_row(code).0.is_empty()));
    assert!(
        quoted.len() > 20 && quoted.iter().all(|code| tests.contains(&format!("\"{code}\""))),
        "{quoted:?}"
    );
}
