//! Listeners that answer only discovery.

use std::fs;
use std::net::TcpListener;

use rocewell_wire::nvme::text;
use support::commands::{run, shows};
use support::operator::*;

use crate::kinds::*;

#[test]
fn no_export_is_on_one() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    let address = site.address(8009);
    run(&site, &format!("listener create d --protocol nvme-tcp --address {address} --discovery-only"));
    shows(&site, "listener list", &format!("d api nvme-tcp {address} true "));
    assert_eq!(get(&site, "exports/scratch")["listeners"], json!(["rdma", "tcp"]));
    let host = Host { address, ..Host::new(&site, Transport::Tcp) };
    assert!(host.try_connect(&nqn("scratch")).is_err());
    let entries = host.discover().discovery_log().1;
    let of_export = entries.iter().filter(|entry| text::unpadded(&entry.subnqn) == Some(&nqn("scratch")));
    assert_eq!(Vec::from_iter(of_export.map(|entry| text::unpadded(&entry.trsvcid))), [Some("4420"); 2]);
    let export = json!({ "name": "e", "hosts": "any", "listeners": ["tcp", "d"] });
    refused(&site, "POST exports", export, (400, "listeners[1]", "discovery_only"));

    done(&site, "PATCH listeners/d", json!({ "discovery_only": null, "tls": null }));
    host.connect("scratch");
}

/// On the site's own address.
fn site_with_the_built_in_config() -> Site {
    let text = fs::read_to_string(repository().join("config/default.toml")).unwrap();
    Site::new(&[&text.replace("127.0.0.1", "{ip}").replace("256MiB", "1MiB")])
}

#[test]
fn the_built_in_config_serves_while_port_8009_is_taken_and_takes_it_when_it_is_free() {
    let site = site_with_the_built_in_config();
    let other_target = TcpListener::bind(site.address(8009)).unwrap();
    let appliance = site.serve();
    let host = Host::new(&site, Transport::Tcp);
    host.connect("scratch").io_queue().write(1, 0, &pattern(1, BLOCK)).ok();
    assert!(appliance.status()["problems"][0]["cause"].as_str().unwrap().contains(":8009"));
    drop(other_target);
    appliance.status_when("the port", |status| status["health"] == "ok");
    assert!(!Host { address: site.address(8009), ..host }.discover().discovery_log().1.is_empty());
}

#[test]
fn an_appliance_that_answers_only_discovery_is_down() {
    let discovery = "[[listener]]\nprotocol = 'nvme-tcp'\naddress = '{ip}:8009'\ndiscovery_only = true\n";
    let site = Site::new(&[TCP_LISTENER, discovery]);
    let _other_target = TcpListener::bind(site.address(4420)).unwrap();
    let _appliance = site.spawn();
    let status = wait_for("both listeners", || {
        let (_, status) = site.request("GET", "/api/v1/status", None)?;
        let states = json!([status["listeners"][0]["state"], status["listeners"][1]["state"]]);
        (states == json!(["pending", "listening"]) && status["problems"][0]["resource"] != "dataplane")
            .then_some(status)
    });
    assert_eq!(json!([status["health"], status["problems"][0]["resource"]]), json!(["down", "listeners"]));
}
