//! SPDK's bdevs, limits and listeners.

use std::fs;

use rocewell_config::{BANDWIDTH_MIN, Backend, Nguid, Size, Tls};
use serde_json::{Value, json};

use crate::*;

pub fn add_listener(nqn: &str, service: &str, is_secure: bool) -> (&'static str, Value) {
    let address = json!({ "trtype": "TCP", "traddr": "192.0.2.1", "trsvcid": service });
    (
        "nvmf_subsystem_add_listener",
        json!({ "nqn": nqn, "listen_address": address, "secure_channel": is_secure }),
    )
}

#[test]
fn each_plain_bdev_becomes_a_volume() {
    let (uuid, ceph) = ("11".repeat(16), json!({ "mon_host": "192.0.2.7;192.0.2.8", "key": "AQCsecret==" }));
    let imported = import(&saved_spdk(&[
        ("bdev_uring_create", json!({ "name": "U", "filename": "/srv/u", "block_size": 4096, "uuid": uuid })),
        ("bdev_aio_create", json!({ "name": "A", "filename": "/srv/a", "readonly": true })),
        ("bdev_malloc_create", json!({ "name": "M", "num_blocks": 4096, "block_size": 512, "md_size": 0 })),
        ("bdev_null_create", json!({ "name": "N", "num_blocks": 1024, "block_size": 4096 })),
        (
            "bdev_rbd_create",
            json!({ "name": "R", "pool_name": "p", "rbd_name": "i", "block_size": 512, "user_id": "u", "config": ceph }),
        ),
        ("bdev_rbd_create", json!({ "name": "S", "pool_name": "p", "rbd_name": "j", "block_size": 4096 })),
        add_ns(0, "U"),
        add_ns(0, "A"),
        add_ns(0, "M"),
        add_ns(10, "N"),
        add_ns(11, "R"),
        add_ns(12, "S"),
    ]));
    assert_eq!(imported.nsids(0), [3, 1, 2, 4, 10, 11, 12]);
    let volumes = &imported.config.volumes[1..];
    assert_eq!(
        Vec::from_iter(volumes.iter().map(|it| (
            it.name.as_str(),
            it.backend,
            it.block_size.0,
            it.size,
            it.read_only
        ))),
        [
            ("U", Backend::File, 4096, None, false),
            ("A", Backend::File, 512, None, true),
            ("M", Backend::Ram, 512, Some(Size(2 << 20)), false),
            ("N", Backend::Null, 4096, Some(Size(4 << 20)), false),
            ("R", Backend::Rbd, 512, None, false),
            ("S", Backend::Rbd, 4096, None, false),
        ]
    );
    assert_eq!((volumes[0].uuid, volumes[0].nguid), (uuid.parse().ok(), Some(Nguid([0x11; 16]))));
    assert_eq!((volumes[4].image_spec().unwrap().as_str(), volumes[4].ceph_user()), ("p/i", "u"));
    let settings = fs::read_to_string(volumes[4].ceph_config()).unwrap();
    assert_eq!(settings, "[global]\nkey = \"AQCsecret==\"\nmon_host = \"192.0.2.7\\;192.0.2.8\"\n");
    assert!(!imported.text.contains("AQCsecret") && !imported.report.contains("AQCsecret"));
    imported.says(&["warning", "namespace 4 ", "not carried over"]);
    imported.says(&["warning", "namespace 12 ", "cluster_name"]);
}

#[test]
fn what_only_spdk_can_read_is_listed_and_its_base_is_never_served() {
    let lvol = "21571f84-1860-4f65-88b1-c24e9bd8b65e";
    let image = |name, key: &str, value: Value| {
        (
            "bdev_rbd_create",
            json!({ "name": name, "pool_name": "p", "rbd_name": name, "block_size": 512, key: value }),
        )
    };
    let mut calls = vec![
        ("bdev_aio_create", json!({ "name": "Base", "filename": "/srv/base", "block_size": 512 })),
        ("bdev_raid_create", json!({ "name": "Raid0", "base_bdevs": ["Base"] })),
        ("bdev_nvme_attach_controller", json!({ "name": "Nvme0", "trtype": "PCIe" })),
        ("bdev_null_create", json!({ "name": "Md", "num_blocks": 8, "block_size": 520, "md_size": 8 })),
        ("bdev_aio_create", json!({ "name": "Wide", "filename": "/srv/wide", "block_size": 8192 })),
        image("Far", "cluster_name", json!("far")),
        image("Odd", "config", json!({ "key": "a\"\nb" })),
        ("iscsi_create_target_node", json!({ "name": "t" })),
        ("accel_crypto_key_create", json!({ "key": "00112233" })),
    ];
    let causes = [
        (lvol, "logical volume"),
        ("Raid0", "bdev_raid_create"),
        ("Nvme0n1", "kernel's"),
        ("Md", "metadata"),
        ("Wide", "blocks of 8192"),
        ("Far", "cluster_name"),
        ("Odd", "ceph.conf"),
    ];
    calls.extend(causes.iter().zip(10..).map(|((bdev, _), nsid)| add_ns(nsid, bdev)));
    let imported = import(&saved_spdk(&calls));
    assert_eq!((imported.nsids(0), imported.config.volumes.len()), (vec![3], 1));
    for ((_, cause), nsid) in causes.iter().zip(10..) {
        imported.says(&["left out", &format!("namespace {nsid} "), cause]);
    }
    for subject in ["bdev Base", "iscsi_create_target_node", "accel_crypto_key_create"] {
        imported.says(&["left out", subject]);
    }
    assert!(!imported.text.contains("00112233"));
}

#[test]
fn two_images_of_one_name_are_one_volume_only_if_their_cluster_is_known_to_be_the_same() {
    for (config, nsids) in [(json!({}), vec![]), (json!({ "mon_host": "192.0.2.7" }), vec![1])] {
        let image = |name| {
            let call = json!({ "name": name, "pool_name": "p", "rbd_name": "i", "block_size": 512, "config": config });
            ("bdev_rbd_create", call)
        };
        let imported = import(&saved_spdk(&[
            image("East"),
            image("West"),
            add_ns(10, "East"),
            ("nvmf_create_subsystem", json!({ "nqn": OTHER_NQN })),
            (
                "nvmf_subsystem_add_ns",
                json!({ "nqn": OTHER_NQN, "namespace": { "nsid": 1, "bdev_name": "West" } }),
            ),
        ]));
        assert_eq!((imported.config.volumes.len(), &imported.nsids(1)), (2, &nsids));
        if nsids.is_empty() {
            imported.says(&["left out", "namespace 1 ", OTHER_NQN, "another cluster"]);
        }
    }
}

#[test]
fn limits_on_both_directions_are_kept() {
    let limits =
        json!({ "name": "Aio0", "rw_ios_per_sec": 20000, "rw_mbytes_per_sec": 200, "w_mbytes_per_sec": 50 });
    let imported = import(&saved_spdk(&[("bdev_set_qos_limit", limits)]));
    let volume = &imported.config.volumes[0];
    assert_eq!((volume.max_iops, volume.max_bandwidth), (Some(20000), Some(Size(200 << 20))));
    imported.says(&["warning", "50 MiB a second on writes alone"]);

    // SPDK's lowest.
    let limits = json!({ "name": "Aio0", "rw_ios_per_sec": 1000, "rw_mbytes_per_sec": 1 });
    let imported = import(&saved_spdk(&[("bdev_set_qos_limit", limits)]));
    let volume = &imported.config.volumes[0];
    assert_eq!((volume.max_iops, volume.max_bandwidth), (Some(1000), Some(BANDWIDTH_MIN)));
    imported.says(&["warning", "max_bandwidth rises from 1MiB"]);
}

#[test]
fn what_a_connected_host_would_notice_is_named() {
    let saved =
        SPDK.replace("\"nsid\": 3,", "\"nsid\": 3, \"eui64\": \"0011223344556677\", \"ptpl_file\": \"/r\",");
    let imported = import_from(holding(saved.replace("131072", "2097152")), "");
    imported.says(&["warning", "transport tcp", "max_sectors_kb"]);
    imported.says(&["warning", "EUI-64", "disconnect"]);
    imported.says(&["warning", "register again"]);
}

#[test]
fn subsystems_keep_a_shared_serial_and_their_own_listeners() {
    let imported = import(&saved_spdk(&[
        ("nvmf_create_subsystem", json!({ "nqn": OTHER_NQN, "serial_number": "SPDK00000000000001" })),
        add_listener(OTHER_NQN, "4420", false),
        add_listener(OTHER_NQN, "4421", true),
        add_listener(NQN, "4421", false),
        add_listener("nqn.2014-08.org.nvmexpress.discovery", "4420", false),
        add_listener("nqn.2014-08.org.nvmexpress.discovery", "8009", false),
    ]));
    let Config { exports, listeners, .. } = &imported.config;
    assert!(exports[0].serial.is_some() && exports[0].serial == exports[1].serial);
    assert_eq!(imported.addresses(0), ["nvme-tcp 192.0.2.1:4420"]);
    assert_eq!(imported.addresses(1), ["nvme-tcp 192.0.2.1:4420", "nvme-tcp 192.0.2.1:4421"]);
    let kinds = Vec::from_iter(listeners.iter().map(|listener| (listener.tls, listener.discovery_only)));
    assert_eq!(kinds, [(Tls::Off, false), (Tls::Required, false), (Tls::Off, true)]);
    imported.says(&["left out", "4421", "another TLS setting"]);
}
