//! nvmet's namespaces, subsystems and ports.

use std::fs;

use rocewell_config::{Nguid, Size, Tls};
use serde_json::{Value, json};
use support::{refusal, temporary_directory};

use crate::*;

fn port(transport: &str, address: &str, service: &str) -> Value {
    json!({ "addr": { "trtype": transport, "traddr": address, "trsvcid": service }, "subsystems": [NQN] })
}

#[test]
fn a_block_size_is_read_from_the_machine_or_stated_and_never_guessed() {
    let directory = holding(NVMET);
    let said = refusal(attempt(&directory, "--output new.toml"));
    assert!(said.contains(DISK) && said.contains("--block-size"), "{said}");
    assert!(
        refusal(attempt(&directory, "--block-size 512 --block-size /srv/typo=512")).contains("/srv/typo")
    );
    assert_eq!(attempt(&directory, "--block-size 520").status.code(), Some(2));
    assert!(!directory.path().join("new.toml").exists());

    // nvmet shows a file in its filesystem's blocks.
    let file = directory.path().join("saved");
    let own = rustix::fs::statvfs(&file).unwrap().f_bsize.min(4096);
    let mut saved = saved_nvmet();
    push(&mut saved["subsystems"][0]["namespaces"], namespace(4, file.to_str().unwrap(), 4));
    let sizes = |arguments: &str| {
        let config = import_from(holding(saved.to_string()), arguments).config;
        Vec::from_iter(config.volumes.iter().map(|volume| (volume.block_size.0, volume.size)))
    };
    assert_eq!(sizes("--block-size 512"), [(512, None), (own, None)]);
    assert_eq!(
        sizes(&format!("--block-size 4096 --block-size {}=512", file.display())),
        [(4096, None), (512, None)]
    );
}

#[test]
fn namespaces_that_hosts_did_not_see_or_could_not_see_here_are_listed() {
    let mut saved = saved_nvmet();
    let mut disabled = namespace(4, "/srv/example/spare", 4);
    disabled["enable"] = 0.into();
    let (unset, high, relative) =
        (namespace(5, "(null)", 5), namespace(1025, "/srv/high", 6), namespace(7, "x.img", 7));
    for each in [disabled, unset, high, relative, namespace(8, DISK, 8), namespace(3, "/srv/twice", 9)] {
        push(&mut saved["subsystems"][0]["namespaces"], each);
    }
    push(&mut saved["subsystems"], json!({ "nqn": OTHER_NQN, "passthru": [{ "enable": 1 }] }));
    let imported = import(&saved);
    assert_eq!(
        (imported.nsids(0), imported.config.volumes.len(), imported.config.exports.len()),
        (vec![3], 1, 1)
    );
    imported.says(&["left out", "namespace 4 ", "disabled", "/srv/example/spare", "uuid 04040404-"]);
    imported.says(&["left out", "namespace 5 ", "no device"]);
    imported.says(&["left out", "namespace 1025 ", "from 1 to 1024"]);
    imported.says(&["left out", "namespace 7 ", "x.img"]);
    imported.says(&["left out", "namespace 8 ", "has its store already"]);
    imported.says(&["left out", "namespace 3 ", "a second namespace"]);
    imported.says(&["left out", OTHER_NQN, "passes commands through"]);
}

#[test]
fn a_store_has_one_identity_and_an_identity_one_store() {
    let (mut saved, mut copy, mut anonymous) =
        (saved_nvmet(), namespace(2, "/srv/copy", 2), namespace(4, "/srv/new", 0));
    copy["device"]["uuid"] = UUID.into();
    anonymous["device"]["nguid"] = "ab".repeat(16).into();
    let namespaces = [namespace(1, DISK, 1), copy, anonymous];
    push(&mut saved["subsystems"], json!({ "nqn": OTHER_NQN, "namespaces": namespaces }));
    let imported = import(&saved);
    let Config { volumes, exports, .. } = &imported.config;
    assert_eq!(exports[0].volumes[0].name, exports[1].volumes[0].name);
    let identities = Vec::from_iter(volumes.iter().map(|volume| (volume.uuid, volume.nguid.unwrap())));
    assert_eq!(
        identities,
        [(UUID.parse().ok(), Nguid::NONE), (None, Nguid::NONE), (None, Nguid([0xab; 16]))]
    );
    imported.says(&["warning", "namespace 1 ", "the identifiers of volume orders-3", "disconnect"]);
    imported.says(&["warning", "namespace 2 ", "another store has its UUID", "disconnect"]);
    imported.says(&["warning", "namespace 4 ", "no UUID is saved"]);
    imported.says(&["warning", OTHER_NQN, "no serial number"]);
}

#[test]
fn an_export_is_on_the_listeners_of_its_own_ports_alone() {
    let mut saved = saved_nvmet();
    let mut idle = port("tcp", "192.0.2.9", "4420");
    idle["subsystems"] = json!([]);
    let (loopback, fibre) = (port("loop", "", ""), port("fc", "nn-0x1:pn-0x2", "none"));
    let usable =
        [port("rdma", "192.0.2.1", "4420"), port("tcp", "::", "4421"), port("tcp", "fe80::1%lo", "4422")];
    for each in usable.into_iter().chain([idle, loopback, fibre, port("tcp", "storage.example", "4420")]) {
        push(&mut saved["ports"], each);
    }
    push(&mut saved["subsystems"], json!({ "nqn": OTHER_NQN, "attr": { "allow_any_host": "1" } }));
    let imported = import(&saved);
    assert_eq!(
        imported.addresses(0),
        [
            "nvme-rdma 192.0.2.1:4420",
            "nvme-tcp 192.0.2.1:4420",
            "nvme-tcp [::]:4421",
            "nvme-tcp [fe80::1%1]:4422"
        ]
    );
    assert_eq!((imported.addresses(1).len(), imported.config.listeners.len()), (0, 4));
    imported.says(&["warning", OTHER_NQN, "no listener"]);
    imported.says(&["warning", "port tcp :: 4421", "IPv4"]);
    for subject in ["port loop", "port fc", "192.0.2.9", "storage.example"] {
        imported.says(&["left out", subject]);
    }
}

#[test]
fn a_path_that_ana_kept_hosts_off_is_not_opened() {
    for (group, state, is_kept) in [
        (1, "non-optimized", true),
        (1, "inaccessible", false),
        (1, "persistent-loss", false),
        (2, "optimized", false),
    ] {
        let mut saved = saved_nvmet();
        saved["subsystems"][0]["namespaces"][0]["ana_grpid"] = group.into();
        saved["ports"][0]["ana_groups"][0]["ana"]["state"] = state.into();
        let imported = import(&saved);
        assert_eq!(imported.addresses(0).len(), usize::from(is_kept), "{state}");
        imported.says(&[if is_kept { "warning" } else { "left out" }, "on port tcp 192.0.2.1 4420"]);
    }
}

#[test]
fn a_port_with_tls_keeps_it() {
    for (requirement, tls) in
        [("required", Tls::Required), ("not required", Tls::Optional), ("", Tls::Required)]
    {
        let mut saved = saved_nvmet();
        saved["ports"][0]["addr"]["tsas"] = "tls1.3".into();
        saved["ports"][0]["addr"]["treq"] = requirement.into();
        let imported = import(&saved);
        assert_eq!(imported.config.listeners[0].tls, tls);
        imported.says(&["left out", "TLS keys", "tls_key_file"]);
    }
}

#[test]
fn settings_that_have_no_place_here_are_listed() {
    let mut saved = saved_nvmet();
    saved["discovery"] = json!({ "nqn": OTHER_NQN });
    saved["ports"][0]["referrals"] = json!([{ "name": "peer" }]);
    let subsystem = &mut saved["subsystems"][0];
    subsystem["attr"] = json!({ "serial": "OLD 1", "cntlid_min": "100", "pi_enable": "1", "fence": "1" });
    subsystem["namespaces"][0]["resv"] = json!({ "enable": "1" });
    subsystem["namespaces"][0]["device"]["path"] = "/dev/sdzzz".into();
    let imported = import(&saved);
    assert_eq!(imported.config.exports[0].serial.as_ref().unwrap().as_str(), "OLD_1");
    let left_out =
        ["own NQN", "referrals", "controller ids, 100 to", "protection information", "does not know: fence"];
    left_out.into_iter().for_each(|text| imported.says(&["left out", text]));
    let warnings =
        ["becomes OLD_1", "register again", "after a reboot", "buffered_io", "max_sectors_kb to 1024"];
    warnings.into_iter().for_each(|text| imported.says(&["warning", text]));
}

#[test]
fn the_kernels_directory_gives_what_its_saved_file_gives() {
    let (directory, subsystem) = (temporary_directory(), format!("subsystems/{NQN}"));
    for (path, value) in [
        ("hosts/app1/dhchap_key", ""),
        ("ports/1/addr_trtype", "tcp"),
        ("ports/1/addr_traddr", "192.0.2.1"),
        ("ports/1/addr_trsvcid", "4420"),
        ("ports/1/ana_groups/1/ana_state", "optimized"),
        (&format!("ports/1/{subsystem}"), ""),
        (&format!("{subsystem}/allowed_hosts/app1"), ""),
        (&format!("{subsystem}/attr_serial"), "8f2c1d7a90b34e65    "),
        (&format!("{subsystem}/passthru/enable"), "0"),
        (&format!("{subsystem}/namespaces/3/device_path"), DISK),
        (&format!("{subsystem}/namespaces/3/device_uuid"), UUID),
        (&format!("{subsystem}/namespaces/3/ana_grpid"), "1"),
        (&format!("{subsystem}/namespaces/3/enable"), "1"),
    ] {
        let path = directory.path().join("saved").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{value}\n")).unwrap();
    }
    let imported = import_from(directory, "--block-size 512");
    assert_eq!(imported.text, import(&saved_nvmet()).text);
    assert_eq!(imported.config.volumes[0].block_size, Size(512));
}
