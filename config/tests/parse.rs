use std::path::Path;

use rocewell_config::{Address, Config, Cores, Hosts, Nqn, Protocol, Size, Source, Tls};

const EXAMPLE: &str = include_str!("../example.toml");
const TCP: &str = "[[listener]]\nprotocol = 'nvme-tcp'\naddress = '192.0.2.1:4420'\n";
const RDMA: &str = "[[listener]]\nprotocol = 'nvme-rdma'\naddress = '192.0.2.1:4420'\n";
const RAM: &str = "[[volume]]\nname = 'a'\nbackend = 'ram'\nsize = '1MiB'\n";
const EXPORT: &str = "[[export]]\nname = 'e'\nhosts = 'any'\n";

fn parse(text: &str) -> Config {
    Source::new("/etc/r.toml", text).parse().unwrap()
}

#[track_caller]
fn refused(parts: &[&str], line: usize, cause: &str) {
    let error = Source::new("r.toml", &parts.concat()).parse().unwrap_err().to_string();
    let place = format!("r.toml:{line}: ");
    assert!(error.lines().any(|said| said.starts_with(&place) && said.contains(cause)), "{error}");
}

#[test]
fn the_built_in_config_offers_scratch_to_any_host() {
    let config = Source::read(None).unwrap().parse().unwrap();
    let names: Vec<_> = config.listeners.iter().map(|listener| listener.name().to_string()).collect();
    assert_eq!(names, ["nvme-rdma-127.0.0.1-4420", "nvme-tcp-127.0.0.1-4420", "nvme-tcp-127.0.0.1-8009"]);
    assert!(!config.exports[0].is_on(&config.listeners[2]));
    assert_eq!(parse(include_str!("../debian/rocewell.toml")).listeners, config.listeners);
    assert_eq!(config.admin.listen.to_string(), "127.0.0.1:9420");
    assert_eq!((config.volumes[0].size, config.volumes[0].block_size), (Some(Size(256 << 20)), Size(4096)));
    assert_eq!(config.exports[0].nqn().as_str(), "nqn.2026-12.io.rocewell:scratch");
    assert_eq!(config.exports[0].hosts, Hosts::Any);
}

#[test]
fn the_example_reads_the_same_however_it_is_saved() {
    let config = parse(EXAMPLE);
    assert_eq!(config.listeners[0].protocol, Protocol::NvmeRdma);
    assert!(config.exports[1].is_on(&config.listeners[0]) && !config.exports[1].is_on(&config.listeners[1]));
    let retyped =
        EXAMPLE.replace("nvme-rdma", "NVMe-RDMA").replace("\"any\"", "\"Any\"").replace("1GiB", "1 g");
    let retyped = retyped.replace("[[volume]]", "[[Volume]]").replace("nsid =", "NSID =");
    assert_eq!(parse(&format!("\u{feff}{}", retyped.replace('\n', "\r\n"))), config);
    assert_eq!(parse(&toml::to_string(&config).unwrap()), config);
}

#[test]
fn relative_paths_start_at_the_file() {
    let config = parse("state_dir = 'state'\n[[volume]]\nname = 'a'\nbackend = 'file'\npath = './a.img'");
    assert_eq!(config.state_dir, Path::new("/etc/state"));
    assert_eq!(config.volumes[0].path.as_deref(), Some(Path::new("/etc/a.img")));
}

#[test]
fn sizes() {
    for text in ["1073741824", "1G", "1 GiB", "1gi", "1024M", " 1073741824B ", "1.0G", "0.0009765625 TiB"] {
        assert_eq!(text.parse(), Ok(Size(1 << 30)), "{text}");
    }
    for text in [
        "",
        "G",
        "1GB",
        "1.5GB",
        "1.1G",
        "1.5",
        "1.G",
        ".5G",
        "-1",
        "1,024",
        "1 BiB",
        "8192PiB",
        "1é",
        "99999999999999999999",
    ] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
    assert_eq!([0, 512, 3 << 20].map(|bytes| Size(bytes).to_string()), ["0B", "512B", "3MiB"]);
}

#[test]
fn addresses() {
    let long = "[2001:db8:1111:2222:3333:4444:5555:6666]:4421";
    for (text, meaning) in [
        ("192.0.2.1", "192.0.2.1:4420"),
        ("::", "[::]:4420"),
        ("[::1]", "[::1]:4420"),
        ("[::ffff:192.0.2.1]:1", "192.0.2.1:1"),
        ("[fe80::1%2]:4420", "[fe80::1%2]:4420"),
        (long, long),
    ] {
        assert_eq!(text.parse::<Address<4420>>().unwrap().to_string(), meaning);
    }
    for text in ["localhost:4420", "192.0.2.1:0", "192.0.2.1:65536", "224.0.0.1", "fe80::1", ""] {
        assert!(text.parse::<Address<4420>>().is_err(), "{text}");
    }
    let both = [TCP.replace("192.0.2.1", "0.0.0.0"), TCP.replace("192.0.2.1", "[::]"), RDMA.to_owned()];
    assert_eq!(parse(&both.concat()).listeners[1].name().as_str(), "nvme-tcp-__-4420");
}

#[test]
fn cores() {
    assert_eq!("8, 2-3".parse::<Cores>().unwrap().as_slice(), [2, 3, 8]);
    refused(&["[dataplane]\ncores = 2"], 2, "[2, 3]");
    refused(&["[dataplane]\ncores = []"], 2, "at least one");
    refused(&["[dataplane]\ncores = [1, 1]"], 2, "twice");
    refused(&["[dataplane]\ncores = '3-2'"], 2, "not a list of cores");
    refused(&["[dataplane]\ncores = '0-99999999999'"], 2, "1023");
    refused(&["[dataplane]\ncores = [1]\n", TCP, "cores = [2]"], 6, "core 2 is not among");
}

#[test]
fn unknown_and_unsupported_things_are_refused() {
    refused(&["\nstate_dri = 'x'"], 2, "unknown field `state_dri`");
    refused(&[RAM, "blocksize = 512"], 5, "did you mean `block_size`?");
    refused(&["[[volumes]]"], 1, "did you mean `volume`?");
    refused(&[RAM, "colour = 1"], 5, "expected one of `name`");
    refused(&[&TCP.replace("nvme-tcp", "nvme_tcp")], 2, "did you mean \"nvme-tcp\"?");
    refused(&["\n\n[admin"], 3, "]");
    refused(&["\nstate_dir\u{a0}= 'x'"], 2, "U+00A0");
    refused(&["state_dir = “x”"], 1, "U+201C");
    refused(&["[[host]]\nnqn = 'nqn.2026-12.a:b'\ncontroller_secret_file = 'x'"], 3, "needs secret_file too");
    let key = "secret = 'DHHC-1:00:Rit4qiHOTSTUofp7pfFl9RdJuRSSyXTzhcAAMnolOlOAlAGU:'";
    refused(&["[[host]]\nnqn = 'nqn.2026-12.a:b'\n", key], 1, "does not belong in this file");
    refused(&[RAM, "Size = 4096"], 4, "another letter case");
    refused(&["[admin]\ntls_key_file = 'x'"], 1, "both");
}

#[test]
fn roce_settings_have_ranges() {
    for (key, least, most) in [
        ("traffic_class", 0, 255),
        ("service_level", 0, 7),
        ("hop_limit", 1, 255),
        ("ack_timeout", 1, 31),
        ("retry_count", 0, 7),
        ("rnr_retry_count", 0, 7),
        ("read_depth", 1, 128),
        ("completion_queue_depth", 4095, 4_194_303),
    ] {
        let line = |value: u32| format!("{key} = {value}");
        assert_ne!(parse(&[RDMA, &line(least)].concat()), parse(&[RDMA, &line(most)].concat()));
        for bad in least.checked_sub(1).into_iter().chain([most + 1]) {
            refused(&[RDMA, &line(bad)], 4, &format!("{key} must be from {least} to {most}"));
        }
        refused(&[TCP, &line(least)], 4, "RDMA listeners only");
    }
    parse(&[RDMA, "partition_key = 0xffff\nreset_on_failure = true"].concat());
    refused(&[RDMA, "partition_key = 0x8001"], 4, "default partition");
    refused(&[RDMA, "reset_on_failure = false"], 4, "host connects afresh");
    refused(&[RDMA, "dscp = 26\ntraffic_class = 106"], 5, "not both");
}

#[test]
fn rdma_listeners_on_one_address_agree() {
    let (other_port, wildcard) =
        (RDMA.replace("4420", "4421"), RDMA.replace("192.0.2.1:4420", "0.0.0.0:4421"));
    parse(&[RDMA, "dscp = 26\n", &other_port, "traffic_class = 104"].concat());
    parse(&[RDMA, "dscp = 26\n", &RDMA.replace(".1:", ".2:"), TCP].concat());
    refused(&[RDMA, &other_port, "read_depth = 4"], 7, "read_depth differs");
    refused(&[RDMA, &wildcard, "provider = 'soft'"], 7, "provider differs");
}

#[test]
fn bad_listeners() {
    refused(&[TCP, TCP], 6, "overlaps");
    refused(&[RDMA, &RDMA.replace("192.0.2.1", "0.0.0.0")], 6, "overlaps");
    refused(&[&TCP.replace("192.0.2.1:4420", "0.0.0.0:9420")], 3, "admin address");
    refused(&[TCP, "name = 'n'\n", RDMA, "name = 'n'"], 8, "used twice");
    refused(&[TCP, "provider = 'soft'"], 4, "RDMA listeners only");
    refused(&[TCP, "in_capsule_size = 100"], 4, "multiple of 16");
    refused(&[TCP, "in_capsule_size = '32KiB'"], 4, "at most 16KiB");
    refused(&[RDMA, "in_capsule_size = '8KiB'"], 4, "at most 4KiB");
    refused(&[RDMA, "dscp = 64"], 4, "0 to 63");
    assert_eq!(parse(&[RDMA, "in_capsule_size = 0"].concat()).listeners[0].in_capsule_size, Size(0));
}

#[test]
fn direct_listeners_take_a_tcp_port_an_rdma_address_and_odd_blocks() {
    let direct = &TCP.replace("nvme-tcp", "direct");
    let odd = "[[volume]]\nname = 'a'\nbackend = 'ram'\nsize = 1920\nblock_size = 192\n";
    parse(&[direct, "default_export = 'e'\n", odd, EXPORT, "volumes = ['a']"].concat());
    refused(&[direct, RDMA, odd, EXPORT, "volumes = ['a']"], 15, "must be 512 or 4096, as export \"e\"");
    refused(&[TCP, direct], 6, "overlaps");
    refused(&[RDMA, direct, "provider = 'soft'"], 7, "provider differs");
    refused(&[direct, "send_with_invalidate = true"], 4, "nvme-rdma listeners only");
    refused(&[direct, "default_export = 'e'"], 4, "no export named \"e\"");
    refused(&[TCP, "default_export = 'e'\n", EXPORT], 4, "direct listeners only");
    refused(&[&RAM.replace("ram", "null"), "preload = 'x'"], 5, "for a ram volume");
}

#[test]
fn bad_volumes() {
    let other = &RAM.replace("'a'", "'b'");
    refused(&[RAM, RAM], 6, "the name \"a\" is used twice");
    refused(&[RAM, "[[volume]]\nname = 'b'\nbackend = 'ram'"], 5, "needs a size");
    refused(&[&RAM.replace("ram", "file")], 1, "needs a path");
    refused(&[RAM, "path = '/x'"], 5, "has no path");
    refused(&[RAM, "block_size = 0"], 5, "512 or 4096");
    refused(&[&RAM.replace("1MiB", "5000")], 4, "whole blocks");
    refused(&[&RAM.replace("'a'", "'../a'")], 2, "not a name");
    refused(&[RAM, "uuid = '00000000-0000-0000-0000-000000000000'"], 5, "zeros");
    for field in ["uuid", "nguid"] {
        let line = &format!("{field} = '6f1c0d5e-8a52-4d0b-9c57-3b1f6a7e2d90'\n");
        refused(&[RAM, line, other, &line.replace("6f1c", "6F1C")], 10, "used twice");
    }
}

#[test]
fn bad_exports() {
    refused(&["\n[[export]]\nname = 'e'"], 2, "missing field `hosts`");
    refused(&[&EXPORT.replace("'any'", "['any']")], 3, "not an NQN");
    refused(&[&EXPORT.replace("any", "all")], 3, "list of host NQNs");
    refused(&[RAM, EXPORT, "volumes = [\n'a',\n'b']"], 10, "no volume named \"b\"");
    refused(&[RAM, EXPORT, "volumes = ['a', 'a']"], 8, "used twice");
    refused(&[RAM, EXPORT, "volumes = [{ name = 'a', nsid = 0 }]"], 8, "from 1 to");
    refused(&[EXPORT, "listeners = ['x']"], 4, "no listener");
    refused(&[EXPORT, "nqn = 'nqn.2014-08.org.nvmexpress.discovery'"], 4, "discovery");
    refused(&[EXPORT, "serial = '123456789012345678901'"], 4, "1 to 20");
    refused(&[EXPORT, &EXPORT.replace("'e'", "'f'"), "nqn = 'nqn.2026-12.io.rocewell:e'"], 7, "used twice");
}

#[test]
fn buckets_and_keys_are_checked() {
    const BUCKET: &str = "[[bucket]]\nname = 'models'\npath = '/srv/models'\n";
    const KEY: &str = "[[access_key]]\nid = 'loader'\nsecret_file = '/etc/loader'\n";
    let config = parse(&[BUCKET, KEY, "buckets = { models = 'Read-Write' }"].concat());
    assert_eq!(config.access_keys[0].buckets[&"models".parse().unwrap()].to_string(), "read-write");
    for name in ["ab", "Models", "a..b", "-ab", "a_b", "192.0.2.1", "xn--a"] {
        refused(&[&BUCKET.replace("'models'", &format!("'{name}'"))], 2, "is not a bucket's name");
    }
    refused(&[BUCKET, "[[bucket]]\nname = 'inner'\npath = '/srv/models/in'"], 6, "overlaps");
    refused(&[BUCKET, "[[bucket]]\nname = 'outer'\npath = '/srv'"], 6, "overlaps");
    refused(
        &[BUCKET, "[[volume]]\nname = 'v'\nbackend = 'file'\npath = '/srv/models/v'"],
        7,
        "inside bucket",
    );
    refused(&[BUCKET, KEY, "buckets = { models = 'write' }"], 7, "read-write");
    refused(&["[[access_key]]\nid = 'loader'"], 1, "needs a secret_file");
    refused(&[KEY, KEY], 5, "twice");
}

#[test]
fn a_right_is_by_name_pattern_or_prefix_and_a_prefix_keeps_its_letter_case() {
    const KEY: &str = "[[access_key]]\nid = 'loader'\nsecret_file = '/etc/loader'\n";
    let rights = "buckets = { 'Run-*' = 'Manage', 'Data/Team A/y=1,é/*' = 'read', '*/logs/*' = 'read' }";
    let config = parse(&[KEY, rights].concat());
    let targets = Vec::from_iter(config.access_keys[0].buckets.keys().map(ToString::to_string));
    assert_eq!(targets, ["data/Team A/y=1,é/*", "*/logs/*", "run-*"]);
    for (target, cause) in [
        ("*-run", "not a pattern"),
        ("run**", "not a pattern"),
        ("a_*", "not a pattern"),
        ("-*", "not a pattern"),
        ("data/team-a/", "not a prefix"),
        ("data/", "not a prefix"),
        ("data/*/logs/*", "not a prefix"),
        ("data/a\tb*", "control characters"),
        ("/data/*", "not a bucket's name"),
    ] {
        refused(&[KEY, &format!("buckets = {{ '{target}' = 'read' }}")], 4, cause);
    }
    refused(&[KEY, "buckets = { 'data/a/*' = 'manage' }"], 4, "whole buckets");
    refused(&[KEY, "max_buckets = 257"], 4, "from 0 to 256");
}

#[test]
fn a_tree_of_files_has_no_quota_and_serves_no_secret() {
    const HUB: &str = "[[bucket]]\nname = 'hub'\npath = '/srv/hub'\nlayout = 'files'\n";
    const INNER: &str = "[[bucket]]\nname = 'inner'\npath = '/srv/hub/in'\n";
    assert_eq!(parse(&[HUB, INNER, "layout = 'Files'"].concat()).buckets.len(), 2);
    refused(&[HUB, INNER], 7, "overlaps");
    refused(&[HUB, "quota = '1GiB'"], 5, "takes no quota");
    refused(&[INNER, "quota = 0"], 4, "leave it out");
    refused(&[HUB, "[[access_key]]\nid = 'a'\nsecret_file = '/srv/hub/a'"], 3, "would serve the secret");
}

#[test]
fn an_s3_listener_follows_the_rdma_of_its_address_unless_it_has_its_own() {
    let (s3, soft) = (&TCP.replace("nvme-tcp", "s3"), "provider = 'soft'\n");
    assert!(parse(&[RDMA, soft, s3].concat()).listeners[1].follows_others());
    let apart = parse(&[RDMA, s3, soft, "rdma_address = '2001:db8::1'\nrdma_mtu = 1024"].concat());
    assert_eq!(apart.listeners[1].rdma_ip(), "2001:db8::1".parse().ok());
    refused(&[RDMA, s3, soft], 7, "provider differs");
    for key in ["relaxed_ordering", "shared_receives"] {
        refused(&[RDMA, s3, &format!("{key} = false")], 7, &format!("{key} differs"));
        refused(&[TCP, &format!("{key} = false")], 4, "RDMA listeners only");
    }
    refused(&[s3, "rdma = false\n", soft], 5, "RDMA listeners only");
    refused(&[s3, "rdma = false\nrdma_address = '192.0.2.2'"], 4, "RDMA is off");
    refused(&[s3, "rdma_address = '0.0.0.0'"], 4, "one address");
    refused(&[s3, "rdma_mtu = 1500"], 4, "256, 512");
    for domain in ["*.example.com", "example.com:9000", "https://example.com", "192.0.2.1", ""] {
        refused(&[s3, &format!("domains = ['{domain}']")], 4, "is not a DNS name");
    }
    refused(&[RDMA, "rdma = true"], 4, "s3 listeners only");
    refused(&["[transfers]\nchannel_idle_seconds = 0"], 2, "from 1 to 86400");
}

const RBD: &str = "[[volume]]\nname = 'a'\nbackend = 'rbd'\npool = 'p'\nimage = 'i'\n";

#[test]
fn bad_rbd_volumes() {
    refused(&[RAM, "pool = 'p'"], 5, "pool is for rbd volumes only");
    refused(&[&RBD.replace("image = 'i'", "")], 1, "needs its image");
    refused(&[&RBD.replace("'i'", "'p/i'")], 5, "is not a Ceph name");
    refused(&[RBD, "size = '1G'"], 6, "has the size of its image");
    refused(&[RBD, "path = 'x'"], 6, "has no path");
    refused(&[RBD, "ceph_config = '/a,/b'"], 6, "Ceph reads no file");
    refused(&[RBD, &RBD.replace("'a'", "'b'")], 10, "\"p/i of /etc/ceph/ceph.conf\" is used twice");
}

#[test]
fn bad_gateways() {
    let export = |volumes| format!("[[export]]\nname = 'e'\nhosts = 'any'\nvolumes = [{volumes}]\n");
    let referral =
        |protocol, address| format!("referrals = [{{ protocol = '{protocol}', address = '{address}' }}]");
    let gateway = "[gateway]\nid = 1\n";
    refused(&["[gateway]\nid = 33"], 2, "from 1 to 32");
    refused(&["[gateway]\ntakeover_seconds = 1"], 2, "from 2 to 300");
    refused(&["[gateway]\n", &referral("nvme-tcp", "192.0.2.1")], 2, "needs an id");
    refused(&[gateway, &referral("s3", "192.0.2.1")], 3, "nvme-rdma or nvme-tcp");
    refused(&[gateway, &referral("nvme-tcp", "0.0.0.0")], 3, "the address that hosts connect to");
    refused(&[gateway, RBD, &export("'a'")], 11, "an nsid, the same on every gateway");
    let local = "[[volume]]\nname = 'b'\nbackend = 'null'\nsize = '1M'\n";
    refused(
        &[gateway, RBD, local, &export("{ name = 'a', nsid = 1 }, 'b'")],
        15,
        "cannot serve volume \"b\"",
    );
}

const POOL: &str = "[[pool]]\nname = 'fast'\npath = '/srv/fast'\n";
const POOLED: &str = "[[volume]]\nname = 'db'\npool = 'fast'\nsize = '1GiB'\n";

#[test]
fn a_pools_volume_is_placed_and_can_be_stated_again() {
    let ceph = "[[pool]]\nname = 'fast'\nbackend = 'rbd'\nceph_pool = 'rbd'\nceph_user = 'gw'\n";
    let [file, image] = [POOL, ceph].map(|pool| {
        let config = parse(&[pool, POOLED].concat());
        let placed = config.clone().placed().volumes.remove(0);
        assert_eq!(placed.stated(), config.volumes[0]);
        placed
    });
    assert_eq!(file.path.unwrap(), Path::new("/srv/fast/rocewell-pool/volumes/db/data"));
    assert_eq!((image.image_spec().unwrap().as_str(), image.ceph_user()), ("rbd/rocewell.volume.db", "gw"));
}

#[test]
fn pools_and_their_volumes_are_checked() {
    refused(&[POOLED], 3, "no pool named \"fast\"");
    refused(&["[[volume]]\nname = 'a'\nsize = '1MiB'\n"], 1, "needs a backend, or else a pool");
    refused(&[POOL, "[[pool]]\nname = 'b'\npath = '/srv/fast/'\n"], 6, "is there already");
    refused(&[POOL, "[[bucket]]\nname = 'all'\npath = '/srv'\n"], 3, "would overlap");
    refused(&[POOL, "ceph_pool = 'rbd'\n"], 4, "needs backend = \"rbd\"");
    refused(&[POOL, POOLED, "image = 'db'\n"], 8, "set backend = \"rbd\"");
    refused(&[POOL, POOLED, "overcommit = true\n"], 8, "on the volume's pool");
    refused(&[POOL, POOLED, "from_volume = 'db'\n"], 8, "from itself");
    refused(&[RAM, "from_snapshot = 's'\n"], 5, "for a pool's volume");
    let snapshot =
        "[[volume]]\nname = 'a'\nbackend = 'file'\npath = '/srv/fast/rocewell-pool/snapshots/s/data'\n";
    refused(&[POOL, snapshot], 7, "belongs to pool");
}

#[test]
fn labels_keep_their_letter_case() {
    let config = parse(&[RAM, "Labels = { Team = 'Web', team = 'db' }\n"].concat());
    let labels = &config.volumes[0].labels;
    assert_eq!((labels.get("Team"), labels.get("team")), (Some("Web"), Some("db")));
    refused(&[RAM, "labels = { example.com = 'c' }\n"], 5, "needs quotes");
    refused(&[RAM, "labels = { 'a b' = 'c' }\n"], 5, "not a label's key");
}

#[test]
fn a_limit_is_high_enough_for_a_full_queue() {
    let volume = parse(&[RAM, "max_iops = 100\nmax_bandwidth = '10 M'"].concat()).volumes.remove(0);
    assert_eq!((volume.max_iops, volume.max_bandwidth), (Some(100), Some(Size(10 << 20))));
    refused(&[RAM, "max_iops = 99"], 5, "at least 100");
    refused(&[RAM, "max_bandwidth = 200"], 5, "at least 10MiB");
    refused(&[RAM, "max_bandwidth = '200MiB/s'"], 5, "not a size");
}

#[test]
fn a_volume_is_read_only_in_one_export_and_not_in_another() {
    let backup = &EXPORT.replace("'e'", "'backup'");
    let text = [RAM, EXPORT, "volumes = ['a']\n", backup, "volumes = [{ name = 'a', read_only = true }]"];
    let config = parse(&text.concat());
    assert_eq!([0, 1].map(|index| config.exports[index].volumes[0].read_only), [false, true]);
    assert_eq!(parse(&toml::to_string(&config).unwrap()), config);
    refused(&[RAM, EXPORT, "volumes = [{ name = 'a', readonly = true }]"], 8, "did you mean `read_only`?");
}

#[test]
fn discovery_and_tls_go_with_their_protocols() {
    let (s3, files) = (&TCP.replace("nvme-tcp", "s3"), "tls_cert_file = 'c.pem'\ntls_key_file = 'k.pem'\n");
    assert_eq!(parse(&[TCP, "tls = 'Required'"].concat()).listeners[0].tls, Tls::Required);
    let https = parse(&[s3, files].concat()).listeners.remove(0);
    assert_eq!(https.tls_files(), Some((Path::new("/etc/c.pem"), Path::new("/etc/k.pem"))));
    refused(&[TCP, "tls = true"], 4, "\"required\"");
    refused(&[TCP, files], 4, "each host's tls_key_file");
    refused(&[s3, "tls = 'required'"], 4, "this one takes tls_cert_file");
    refused(&[s3, "tls_key_file = 'k.pem'"], 4, "both");
    refused(&[RDMA, "tls = 'optional'"], 4, "RDMA is not encrypted");
    refused(&[s3, "discovery_only = true"], 4, "nvme-tcp and nvme-rdma");
    refused(
        &[TCP, "name = 'd'\ndiscovery_only = true\n", EXPORT, "listeners = ['d']"],
        9,
        "that serves exports",
    );

    let host = "[[host]]\nnqn = 'app1'\n";
    let key = "tls_key = 'NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:'";
    refused(&[host, key], 1, "name a tls_key_file");
    refused(&[host, "tls_key_derivation = 'compat'"], 3, "has a TLS key");
}

#[test]
fn a_host_or_an_export_may_have_a_name_that_is_no_nqn() {
    for (name, is_well_formed) in
        [("nqn.2026-12.com.example:a", true), ("testnqn", false), ("nqn.2026-12.", false)]
    {
        assert_eq!(name.parse::<Nqn>().unwrap().is_well_formed(), is_well_formed, "{name}");
    }
    for text in ["", "*", "ANY", "(withheld)", "a b", "\u{feff}a", "a\r", &"a".repeat(224)] {
        assert!(text.parse::<Nqn>().is_err(), "{text:?}");
    }
    assert!(!"DHHC-1:00:c2VjcmV0:".parse::<Nqn>().unwrap_err().contains("c2VjcmV0"));
}
