//! What an operator sees of a reservation, and clearing it.

use support::commands::*;
use support::operator::*;
use support::reservations::{Node, Type};

use crate::kinds::*;
use crate::monitor::monitor_token;

const ROUTE: &str = "volumes/scratch/reservation";

fn node(site: &Site, number: u16) -> Node {
    Node::new(site, number, Transport::Tcp, ("scratch", 1))
}

#[test]
fn the_api_shows_the_holder_and_the_registrants_and_records_what_it_clears() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    let nothing = json!({
        "type": null, "holder": null, "generation": 0, "persists_through_power_loss": false, "registrants": [],
    });
    assert_eq!(get(&site, ROUTE), nothing);
    let [mut first, mut second] = [1, 2].map(|number| node(&site, number));
    first.key = u64::MAX - 1;
    first.reserve(Type::WriteExclusive);
    second.register();
    appliance.crash("control");
    let registrant = |number: u16, key: &str| {
        json!({
            "host_id": format!("00ff0000-0000-0000-0000-00000000000{number}"),
            "host_nqn": format!("nqn.2026-12.com.example:node{number}"),
            "key": key,
            "is_holder": number == 1,
        })
    };
    let held = json!({
        "type": "write-exclusive",
        "holder": "nqn.2026-12.com.example:node1",
        "generation": 2,
        "persists_through_power_loss": true,
        "registrants": [registrant(1, "0xfffffffffffffffe"), registrant(2, "0x2")],
    });
    assert_eq!((get(&site, ROUTE), second.access()), (held.clone(), [true, false]));
    let is_withheld = |route: &str| {
        let text = site
            .request("GET", &format!("/api/v1/{route}"), Some(&monitor_token(&site)))
            .unwrap()
            .1
            .to_string();
        text.contains("write-exclusive") && !text.contains("node") && !text.contains("00ff0000-")
    };
    assert!(is_withheld(ROUTE));

    assert_eq!(send(&site, &format!("DELETE {ROUTE}"), NONE).0, 204);
    assert_eq!((second.access(), length(&get(&site, ROUTE)["registrants"])), ([true, true], 0));
    let change = json!({ "kind": "reservation", "name": "scratch", "old": held, "new": null });
    assert_eq!(get(&site, "audit?limit=1")[0]["changes"], json!([change]));
    assert!(is_withheld("audit"));

    first.reserve(Type::ExclusiveAccessAllRegistrants);
    let shared = get(&site, ROUTE);
    assert_eq!(
        json!([shared["type"], shared["holder"], shared["registrants"][0]["is_holder"]]),
        json!(["exclusive-access-all-registrants", null, true])
    );
}

#[test]
fn a_volume_that_is_unknown_or_offline_has_none_to_show_or_clear() {
    let site = site(&["[[volume]]\nname = 'gone'\nbackend = 'file'\npath = 'gone.img'\n"]);
    let _appliance = site.serve();
    for method in ["GET", "DELETE"] {
        refused_as(&site, &format!("{method} {ROUTE}"), NONE, (404, "not_found", ""));
        refused_as(&site, &format!("{method} volumes/gone/reservation"), NONE, (409, "offline", ""));
    }
}

#[test]
fn the_command_clears_only_with_consent_and_only_what_it_described() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    shows(&site, "reservation show scratch", "No host has registered.");
    run(&site, "reservation clear scratch");
    let [mut first, mut second] = [1, 2].map(|number| node(&site, number));
    first.reserve(Type::ExclusiveAccess);
    shows(&site, "reservation show scratch", "exclusive-access nqn.2026-12.com.example:node1 1 true");
    shows(
        &site,
        "reservation show scratch",
        "nqn.2026-12.com.example:node1 00ff0000-0000-0000-0000-000000000001 0x1",
    );
    assert_eq!(answer(&site, "reservation show scratch"), get(&site, ROUTE));

    let refusal = failure(&site, "reservation clear scratch");
    assert!(refusal["code"] == "unconfirmed" && refusal["error"].to_string().contains("node1"), "{refusal}");
    assert_eq!(Prompt::of(&site, "reservation clear scratch").reply("n"), 1);
    let mut prompt = Prompt::of(&site, "reservation clear scratch");
    second.register();
    assert!(prompt.reply("y") == 1 && prompt.screen().contains("has changed"), "{}", prompt.screen());
    assert_eq!(second.access(), [false, false]);

    assert_eq!(Prompt::of(&site, "reservation clear scratch").reply("y"), 0);
    assert_eq!(second.access(), [true, true]);
    first.reserve(Type::ExclusiveAccess);
    run(&site, "reservation clear scratch --yes");
    assert_eq!(second.access(), [true, true]);
}
