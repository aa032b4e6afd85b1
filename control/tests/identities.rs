//! Which identity the dataplane is told to serve, and when.

pub mod harness;

use std::fs;
use std::time::UNIX_EPOCH;

use harness::{Control, Site};
use rocewell_boundary::{Backend, Desired, Event, Service, StoreTraits, View, VolumeState, VolumeView};

const UUID: &str = "6f1c0d5e-8a52-4d0b-9c57-3b1f6a7e2d90";

fn file(name: &str) -> String {
    format!("[[volume]]\nname = '{name}'\nbackend = 'file'\npath = '{name}'\nsize = 4096\n")
}

fn fixed(name: &str) -> String {
    format!("{}uuid = '{UUID}'\n", file(name))
}

fn uuid_of(service: &Service) -> String {
    let Service::Online { uuid, .. } = service else { panic!("{service:?}") };
    uuid.to_string()
}

/// One run in which the volume `name` opens with `fingerprint` and is thereupon decided anew.
fn decide(site: &Site, config: &str, name: &str, fingerprint: &str) -> (Control, Service) {
    let (mut control, _) = site.start(config);
    control.open(&[(name, fingerprint)]);
    let service = control.desired().volumes[name].service.clone();
    (control, service)
}

fn creates(desired: &Desired) -> bool {
    matches!(desired.volumes.values().next().unwrap().backend, Backend::File { may_create: true, .. })
}

#[test]
fn an_identity_is_saved_before_it_is_served_and_offered_at_once_by_the_next_control() {
    let site = Site::default();
    let (mut control, first) = site.start(&file("a"));
    assert!(creates(&first) && first.volumes["a"].service == Service::Undecided);
    control.open(&[("a", "one")]);
    let served = control.desired();
    let saved = fs::read_to_string(site.directory.path().join("state.json")).unwrap();
    assert!(saved.contains(&uuid_of(&served.volumes["a"].service)) && !creates(&served));
    assert!(matches!(served.volumes["a"].service, Service::Online { size_min: 4096, .. }));
    assert_eq!(control.relink(), served);
    drop(control);
    assert_eq!(site.start(&file("a")).1, served);
}

#[test]
fn a_state_file_of_format_1_is_read_as_released() {
    let site = Site::default();
    let state = serde_json::json!({
        "format": 1,
        "volumes": { "a": {
            "uuid": UUID, "nguid": "01".repeat(16), "backend": "file", "fingerprint": "one",
            "block_size": 4096, "size": 8192, "cut_to": null,
        } },
        "exports": { "e": { "serial": "S1", "nsids": { "a": 7 } } },
        "made": { "listeners": [], "volumes": [], "hosts": [{ "nqn": "nqn.2026-12.com.example:h" }], "exports": [{
            "name": "e", "nqn": null, "serial": null, "volumes": [{ "name": "a", "nsid": null }],
            "listeners": null, "hosts": "any",
        }] },
    });
    fs::write(site.directory.path().join("state.json"), state.to_string()).unwrap();
    let Desired { volumes, exports, .. } = site.start(&file("a")).1;
    let read = |name| fs::read_to_string(site.directory.path().join(name)).unwrap();
    assert_eq!(read("state.json.1"), state.to_string());
    assert!(read("state.json").contains("\"format\": 2"));
    let (fingerprint, uuid) = ("one".into(), UUID.parse().unwrap());
    assert_eq!(volumes["a"].service, Service::Online { fingerprint, size_min: 8192, uuid, nguid: [1; 16] });
    assert_eq!((exports[0].serial.as_str(), exports[0].namespaces[0].nsid), ("S1", 7));
}

#[test]
fn an_identity_that_cannot_be_saved_is_not_served_until_it_can() {
    let site = Site::default();
    let (mut control, _) = site.start(&file("a"));
    let obstacle = site.directory.path().join("state.json.new");
    fs::create_dir(&obstacle).unwrap();
    control.open(&[("a", "one")]);
    assert_eq!(control.desired().volumes["a"].service, Service::Offline);
    control.get_when("status", |status| status["volumes"][0]["reason"].to_string().contains("not saved"));
    fs::remove_dir(obstacle).unwrap();
    assert!(matches!(control.desired().volumes["a"].service, Service::Online { .. }));
}

#[test]
fn an_identity_is_remembered_while_its_volume_is_out_of_the_config() {
    let site = Site::default();
    let (_, first) = decide(&site, &file("a"), "a", "one");
    decide(&site, &file("b"), "b", "two");
    assert_eq!(site.start(&file("a")).1.volumes["a"].service, first);
}

#[test]
fn a_fixed_identity_follows_its_data_to_a_new_name_but_not_to_other_data() {
    let site = Site::default();
    assert_eq!(uuid_of(&decide(&site, &fixed("a"), "a", "one").1), UUID);
    assert!(!creates(&site.start(&fixed("b")).1));
    assert_eq!(uuid_of(&decide(&site, &fixed("b"), "b", "one").1), UUID);
    let (mut control, service) = decide(&site, &fixed("c"), "c", "two");
    assert_eq!((service, control.accept("c")), (Service::Offline, 200));
    assert_eq!(uuid_of(&control.desired().volumes["c"].service), UUID);
    drop(control);
    assert_ne!(uuid_of(&decide(&site, &file("b"), "b", "one").1), UUID);
}

#[test]
fn the_identity_of_a_volume_in_the_config_cannot_be_taken() {
    let site = Site::default();
    decide(&site, &fixed("a"), "a", "one");
    let (mut control, _) = site.start(&(file("a") + &fixed("b")));
    control.open(&[("a", "one"), ("b", "two")]);
    let desired = control.desired();
    assert_eq!(
        (uuid_of(&desired.volumes["a"].service).as_str(), &desired.volumes["b"].service),
        (UUID, &Service::Offline)
    );
    assert_eq!(
        [control.request("POST /api/v1/volumes/a/accept", &control.token).0, control.accept("b")],
        [409, 409]
    );
}

#[test]
fn a_ram_volume_may_become_a_new_file_but_a_file_does_not_become_ram_unasked() {
    let site = Site::default();
    let ram = "[[volume]]\nname = 'a'\nbackend = 'ram'\nsize = 4096";
    let (_, first) = decide(&site, ram, "a", "ram one");
    assert!(creates(&site.start(&file("a")).1));
    assert_ne!(uuid_of(&decide(&site, &file("a"), "a", "one").1), uuid_of(&first));
    let (mut control, desired) = site.start(ram);
    assert!(matches!(desired.volumes["a"].service, Service::Inaccessible { .. }));
    control.open(&[("a", "ram two")]);
    control.get_when("status", |status| status["volumes"][0]["state"] == "offline");
}

#[test]
fn a_departed_volumes_nsid_is_the_last_to_be_reused() {
    let site = Site::default();
    let nsids = |numbers: std::ops::Range<u32>| {
        let names: Vec<_> = numbers.map(|number| format!("v{number}")).collect();
        let volumes: String = names.iter().map(|name| file(name)).collect();
        let (_, desired) =
            site.start(&format!("{volumes}[[export]]\nname = 'e'\nhosts = 'any'\nvolumes = {names:?}"));
        desired.exports[0].namespaces.iter().map(|namespace| namespace.nsid).collect::<Vec<_>>()
    };
    assert!(nsids(1..1024).into_iter().eq(1..1024));
    assert_eq!(nsids(1023..1025), [1023, 1024]);
    assert_eq!(nsids(1023..1026), [1023, 1024, 1]);
}

fn open_device(control: &mut Control, fingerprint: &str, origin: StoreTraits) {
    let state = VolumeState::Open {
        fingerprint: fingerprint.into(),
        size: 4096,
        block_size: 4096,
        serving: false,
        origin,
    };
    let view =
        VolumeView { name: "a".into(), state, ownership: None, diagnoses: Vec::new(), deleted_file: None };
    control.send_event(Event::View(View { volumes: vec![view], ..View::default() }));
}

#[test]
fn a_disk_that_was_known_by_its_name_and_size_keeps_its_identity_under_its_slot() {
    let site = Site::default();
    let (_, first) = decide(&site, &file("a"), "a", "name=vdb:sectors=8");
    let (mut control, _) = site.start(&file("a"));
    open_device(
        &mut control,
        "slot",
        StoreTraits { former_fingerprint: Some("name=vdb:sectors=8".into()), ..StoreTraits::default() },
    );
    let second = control.desired().volumes["a"].service.clone();
    assert!(
        uuid_of(&second) == uuid_of(&first)
            && matches!(second, Service::Online { fingerprint, .. } if fingerprint == "slot")
    );
}

#[test]
fn a_device_that_has_only_its_kernel_name_waits_to_be_accepted() {
    let site = Site::default();
    let (mut control, _) = site.start(&file("a"));
    open_device(&mut control, "name=zd16", StoreTraits { is_nameless: true, ..StoreTraits::default() });
    assert_eq!(control.desired().volumes["a"].service, Service::Offline);
    control.get_when("status", |status| status["problems"].to_string().contains("by-id"));
    assert_eq!(control.accept("a"), 200);
}

#[test]
fn a_succession_that_has_ended_is_withdrawn_with_a_change_to_another_volume() {
    let site = Site::default();
    let config = file("a") + &file("b") + "[[export]]\nname = 'e'\nhosts = 'any'\nvolumes = ['a']";
    decide(&site, &config, "a", "one");
    let path = site.directory.path().join("state.json");
    let mut state: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let end = UNIX_EPOCH.elapsed().unwrap().as_secs() + 3;
    let succession = serde_json::json!({ "at": end - 3600, "known_to": [] });
    state["bindings"]["nqn.2026-12.io.rocewell:e"]["1"]["succession"] = succession;
    fs::write(&path, state.to_string()).unwrap();
    let (mut control, _) = site.start(&config);
    control.get_when("status", |_| UNIX_EPOCH.elapsed().unwrap().as_secs() >= end);
    control.open(&[("b", "two")]);
    assert_eq!(control.desired().exports[0].namespaces[0].known_to, None);
    assert!(!fs::read_to_string(path).unwrap().contains("succession"));
}
