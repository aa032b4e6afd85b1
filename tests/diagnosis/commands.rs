//! How the commands find the appliance, and what they say.

use std::fs;
use std::process::Output;

use support::commands::{attempt, run, shows};
use support::s3::*;

use crate::hosts::keyed_site;

fn with_variable(site: &Site, line: &str) -> Output {
    rocewell().args(line.split(' ')).env("ROCEWELL_CONFIG", site.path("rocewell.toml")).output().unwrap()
}

#[test]
fn the_config_says_where_the_appliance_and_its_token_are() {
    let site = site(&[]);
    let mut serve = rocewell();
    serve.arg("serve").env("ROCEWELL_CONFIG", site.path("rocewell.toml"));
    let mut appliance = site.spawn_as(serve);
    appliance.wait_until_healthy();
    for line in [
        "volume create a --backend null --size 1M",
        "status --check",
        "check",
        "audit",
        "config show",
        "restart",
    ] {
        let output = with_variable(&site, line);
        assert!(output.status.success(), "{line}: {output:?}");
    }
    let mut flagged = site.command("volume");
    let output = flagged.args(["delete", "a"]).env("ROCEWELL_CONFIG", "/absent").output().unwrap();
    assert!(output.status.success(), "{output:?}");

    rewrite(&site, |text| text.replace("address", "adress") + "oops\n");
    assert!(refusal(with_variable(&site, "reload")).contains("rocewell.toml:"));
    assert!(appliance.status()["reload_error"].is_string(), "a bad file must still lead to the appliance");
    fs::remove_file(site.path("rocewell.toml")).unwrap();
    assert!(refusal(with_variable(&site, "status")).contains("rocewell.toml: cannot read it"));
}

#[test]
fn a_plain_meaning_is_accepted_and_any_other_gets_its_cure() {
    let lone = "[volume]\nname = 'lone'\nbackend = 'null'\nsize = '1.5G'\n";
    let site = site(&[lone]);
    let _appliance = serve(&site);
    shows(&site, "volume list", "lone file null 1536MiB");
    run(&site, "volume create a --backend ram --size 1M");
    shows(&site, "volume resize a 1.5M", "a api ram 1536KiB");
    shows(&site, "volume resize a --size 2M", "a api ram 2MiB");
    for (line, said) in [
        (
            "volume create b --backend ram --size 5000",
            "size: size must be one or more whole blocks of 4096 bytes; the next is 8KiB\n",
        ),
        (
            "export create e --volumes a",
            "it needs --hosts; give a list of the NQNs that may connect, or \"any\"\n",
        ),
        ("listener create --protocol s3", "it needs --address\n"),
    ] {
        assert_eq!(refusal(attempt(&site, line)), said);
    }
    let said = String::from_utf8(attempt(&site, "volume resize a 1.1G").stderr).unwrap();
    assert!(said.contains("is not a whole number of bytes; write \"1127MiB\""), "{said}");
    let said = String::from_utf8(attempt(&site, "access-key create a --buckets models").stderr).unwrap();
    assert!(said.contains("write models=read, "), "{said}");
    rewrite(&site, |text| text + lone);
    assert!(refusal(attempt(&site, "reload")).contains("to have several, begin each with [[volume]]"));
}

#[test]
fn a_resource_is_a_record_a_host_is_a_row_and_a_reload_says_what_changed() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    ["name scratch", "size 16MiB", "state online"]
        .into_iter()
        .for_each(|row| shows(&site, "volume show scratch", row));
    assert!(run(&site, "volume show scratch").lines().all(|line| line.len() < 80));

    let mut controller = Host::new(&site, Transport::Tcp).connect("scratch");
    let _queues = [(); 5].map(|()| controller.io_queue());
    wait_for("the queues", || {
        (run(&site, "connections --queues").matches(HOST_NQN).count() == 6).then_some(())
    });
    let table = run(&site, "connections");
    let row = Vec::from_iter(table.lines().skip(1).flat_map(str::split_whitespace));
    assert_eq!(
        [&row[..2], &row[3..4], &row[5..]].concat(),
        ["1", "tcp", "6", "live", HOST_NQN, &nqn("scratch")]
    );

    assert_eq!(run(&site, "reload"), "Reloaded; the config is as it was\n");
    rewrite(&site, |text| text.replace("16MiB", "32MiB") + "[[host]]\nnqn = 'new'\n");
    assert_eq!(run(&site, "reload"), "Reloaded\n  volume scratch: size 16MiB -> 32MiB\n  host new created\n");
}

#[test]
fn an_export_gives_the_commands_that_connect_to_it() {
    let site = keyed_site();
    let appliance = serve(&site);
    let start = format!("nvme connect --transport tcp --traddr {} --trsvcid", site.ip);
    let said = run(&site, "export create e --volumes db --hosts any --listeners tcp,secure");
    let lines = Vec::from_iter(said.lines().filter_map(|line| line.strip_prefix("  ")));
    assert_eq!(
        lines,
        [format!("{start} 4420 --nqn {}", nqn("e")), format!("{start} 4421 --nqn {} --tls", nqn("e"))]
    );

    let ways = crate::list(&appliance, "exports/db/connect");
    let of = |host: &str| Vec::from_iter(ways.iter().filter(|way| way["hosts"] == json!([host])));
    assert_eq!(Vec::from_iter(of("nqn.a:tls").iter().map(|way| &way["listener"])), ["secure", "either"]);
    let direct = of("nqn.a:two-way").into_iter().find(|way| way["protocol"] == "direct").unwrap();
    let filled = direct["command"]
        .as_str()
        .unwrap()
        .replace("HOST_KEY", "key")
        .replace("CONTROLLER_KEY", "controller");
    let mut bench = rocewell();
    let output =
        bench.args(filled.split(' ').skip(1)).args(["--seconds", "0.01"]).current_dir(site.path("")).output();
    assert!(output.as_ref().unwrap().status.success(), "{filled}: {output:?}");
    let withheld = site.request("GET", "/api/v1/exports/db/connect", None).unwrap().1;
    assert!(length(&withheld) == ways.len() && !withheld.to_string().contains("nqn.a:"), "{withheld}");
}

#[test]
fn a_fault_that_may_hide_the_appliance_leads_to_no_other() {
    let (state, admin) = ("state_dir = 'state'\n", "[admin]\nlisten = '127.0.0.9:1'\n");
    let find = |text: &str| rocewell_config::Source::new("a.toml", text).whereabouts();
    for text in [
        format!("note = \"\"\"\n{state}{admin}"),
        format!("cores = [\n{state}{admin}"),
        format!("{state}[admin]\nlisten = '127.0.0.9:1\n"),
        format!("{state}{admin}listen = '127.0.0.9:2'\n"),
        format!("{state}[admn]\nlisten = '127.0.0.9:1'\n"),
        format!("{admin}{state}"),
    ] {
        let said = find(&text).expect_err(&text).to_string();
        assert!(said.starts_with("a.toml:") && said.contains("not certain which appliance"), "{said}");
    }
    assert_eq!(find(&format!("{state}{admin}[[volume]]\noops\n")).unwrap().1.port(), 1);
    assert_eq!(find(state).unwrap().1.port(), 9420);

    // The address stays in sight, so that a failure here sends nothing to the default one.
    let site = site(&[]);
    fs::write(
        site.path("rocewell.toml"),
        format!("admin.listen = '{}'\nnote = '''\n{state}", site.address(9420)),
    )
    .unwrap();
    assert!(refusal(with_variable(&site, "volume delete a")).contains("not certain which appliance"));
}
