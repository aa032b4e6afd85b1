//! An operator sees the holder and the registrants, and can clear them.

use support::commands::{answer, failure, run};
use support::operator::{self, NONE, create_export, create_volume, done, json};

use crate::common::*;

const NAMES: [&str; 6] = [
    "write-exclusive",
    "exclusive-access",
    "write-exclusive-registrants-only",
    "exclusive-access-registrants-only",
    "write-exclusive-all-registrants",
    "exclusive-access-all-registrants",
];

fn view(site: &Site, volume: &str) -> Value {
    done(site, &format!("GET volumes/{volume}/reservation"), NONE)
}

#[test]
fn the_api_and_the_command_show_each_type_its_holder_and_the_registrants() {
    with_appliance(&[], |site, appliance| {
        let [mut first, mut second] = nodes(site, FILE);
        second.key = 0xfedc_ba98_7654_3210;
        for (kind, name) in Type::ALL.into_iter().zip(NAMES) {
            first.register();
            second.reserve(kind);
            let (state, shown) = (first.report(), view(site, "file"));
            assert_eq!(
                json!([shown["type"], shown["generation"], shown["persists_through_power_loss"]]),
                json!([name, state.generation, true])
            );
            let registrants = shown["registrants"].as_array().unwrap();
            assert_eq!(registrants.len(), 2);
            for (number, node) in [(1, &first), (2, &second)] {
                let id = format!("00ff0000-0000-0000-0000-00000000000{number}");
                let entry = registrants.iter().find(|entry| entry["host_id"] == id).unwrap();
                let key = u64::from_str_radix(entry["key"].as_str().unwrap().strip_prefix("0x").unwrap(), 16);
                assert_eq!((key, &entry["host_nqn"]), (Ok(node.key), &json!(node.controller.host.nqn)));
                assert_eq!(entry["is_holder"], state.holders.contains(&node.id));
            }
            assert_eq!(shown["holder"].is_null(), state.holders.len() > 1, "{shown}");
            assert_eq!(answer(site, "reservation show file"), shown);
            let text = run(site, "reservation show file");
            assert!(
                [name, "0xfedcba9876543210", "example:node1"].iter().all(|it| text.contains(it)),
                "{text}"
            );
            first.clear();
        }
        second.reserve(WriteExclusive);
        let shown = view(site, "file");
        drop((first, second));
        expect_connections(appliance, 0);
        assert_eq!(view(site, "file"), shown);
        assert_eq!(json!([view(site, "ram")["type"], view(site, "ram")["registrants"]]), json!([null, []]));
        assert_eq!(failure(site, "reservation show absent")["code"], "not_found");
    });
}

#[test]
fn a_clear_admits_everyone_at_once_tells_the_registrants_and_is_saved() {
    let site = site(&[MIXED]);
    let appliance = serve(&site);
    let [mut holder, mut registrant, mut stranger] = nodes(&site, FILE);
    holder.reserve(ExclusiveAccess);
    registrant.register();
    let generation = stranger.report().generation;
    assert_eq!(site.request("DELETE", "/api/v1/volumes/file/reservation", None).unwrap().0, 401);
    assert_eq!(stranger.access(), NOTHING);

    run(&site, "reservation clear file --yes");
    assert_eq!(stranger.access(), EVERYTHING);
    let cleared = State { generation: generation + 1, persists: true, ..State::default() };
    assert_eq!(stranger.report(), cleared);
    let told = [&mut holder, &mut registrant, &mut stranger].map(Node::notices);
    assert_eq!(told, [&[Notice::ReservationPreempted][..], &[Notice::ReservationPreempted], &[]]);
    appliance.kill();
    let _appliance = serve(&site);
    assert_eq!(nodes::<1>(&site, FILE)[0].report(), cleared);
    done(&site, "DELETE volumes/file/reservation", NONE);
}

#[test]
fn a_new_volume_of_a_deleted_ones_name_starts_without_and_no_record_stays() {
    let site = operator::site(&[]);
    let _appliance = serve(&site);
    for _ in 0..2 {
        create_volume(&site, "db", "file");
        create_export(&site, &["db"]);
        let mut node = Node::new(&site, 1, Tcp, ("e", 1));
        identify(&mut node, 1);
        assert_eq!(node.report(), State::default());
        node.reserve(ExclusiveAccess);
        done(&site, "DELETE exports/e", NONE);
        run(&site, "volume delete db --delete-file --yes");
    }
    let records = || std::fs::read_dir(site.path("state/reservations")).unwrap().count();
    wait_for("the records to go", || (records() == 0).then_some(()));
}
