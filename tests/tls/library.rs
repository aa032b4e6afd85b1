//! Our own initiator: the library, and `rocewell bench`.

use std::fs;

use rocewell::block::{Disk, Options};
use rocewell::{ErrorKind, TlsKey};

use crate::common::*;

const SECRET: &str = "DHHC-1:00:Rit4qiHOTSTUofp7pfFl9RdJuRSSyXTzhcAAMnolOlOAlAGU:";

fn options(key: &str) -> Options {
    Options::new().host(HOST_NQN).tls_key(key.parse().unwrap())
}

fn bench(site: &Site, transport: &str, flags: &str) -> std::process::Command {
    let mut command = rocewell();
    command.args(["bench", &site.url(transport, "scratch"), "--hostnqn", HOST_NQN, "--tls-key-file"]);
    command.arg(site.path("key")).args(flags.split(' '));
    command
}

#[test]
fn it_uses_both_hashes_and_shows_no_data() {
    let site = keyed_site("required");
    let (appliance, tap) = (serve(&site), Tap::new(&site));
    let url = format!("nvme+tcp://{}/{}", tap.address, nqn("scratch"));
    let retained = KEY.replace(":01:", ":00:");
    for (key, suite) in
        [(KEY, "128_GCM_SHA256"), (SHA384_KEY, "256_GCM_SHA384"), (&retained, "128_GCM_SHA256")]
    {
        fs::write(site.path("key"), format!("\u{feff}{key} \r\n")).unwrap();
        reload(&site);
        let mut disk = Disk::open_with(&url, &options(key)).unwrap();
        assert_eq!(appliance.get("/api/v1/connections")[0]["tls"], format!("TLS_AES_{suite}"));
        let (data, mut read) = (b"a secret".repeat(MIB / 8), vec![0; MIB]);
        disk.write_at(&data, 0).unwrap();
        disk.read_at(&mut read, 0).unwrap();
        assert!(read == data);
        disk.close().unwrap();
        expect_connections(&appliance, 0);
    }
    assert!(!tap.capture().windows(8).any(|window| window == b"a secret"));
}

#[test]
fn it_never_falls_back_to_the_clear() {
    let site = keyed_site("optional");
    let _appliance = serve(&site);
    let url = site.url("tcp", "scratch");
    Disk::open_with(&url, &options(KEY).tls_key(KEY.parse::<TlsKey>().unwrap().compat())).unwrap();
    let error = Disk::open_with(&url, &options(OTHER_KEY)).unwrap_err();
    assert!(
        error.kind() == ErrorKind::PermissionDenied && error.to_string().contains("TLS handshake"),
        "{error}"
    );
    let error = Disk::open_with(&site.url("rdma", "scratch"), &options(KEY)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let said = bench(&site, "rdma", "--once").output().unwrap().stderr;
    assert!(String::from_utf8(said).unwrap().contains("--tls-key-file needs an nvme+tcp:// URL"));

    let site = keyed_site("off");
    let _appliance = serve(&site);
    let error = Disk::open_with(&site.url("tcp", "scratch"), &options(KEY).host(KEYLESS_NQN)).unwrap_err();
    assert!(error.to_string().contains("the listener has TLS on"), "{error}");
}

#[test]
fn a_host_with_both_keys_must_prove_both() {
    let site = keyed_site("optional");
    fs::write(site.path("secret"), SECRET).unwrap();
    configure(&site, "optional", "tls_key_file = 'key'\nsecret_file = 'secret'");
    let _appliance = serve(&site);
    let open = |options: Options| {
        Disk::open_with(&site.url("tcp", "scratch"), &options).map_err(|error| error.kind())
    };
    let secret = || SECRET.parse().unwrap();
    open(options(KEY).secret(secret())).unwrap().write_at(&[1; BLOCK], 0).unwrap();
    assert_eq!(open(options(KEY)).unwrap_err(), ErrorKind::PermissionDenied);
    assert_eq!(
        open(Options::new().host(HOST_NQN).secret(secret())).unwrap_err(),
        ErrorKind::PermissionDenied
    );
}

#[test]
fn bench_verifies_a_load_for_which_no_core_allocates() {
    let site = keyed_site("required");
    let appliance = serve(&site);
    for flags in ["--size 4KiB --depth 64 --queues 2", "--size 1MiB --depth 16 --header-digest --data-digest"]
    {
        let output =
            bench(&site, "tcp", flags).args(["--pattern", "write", "--once", "--verify"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(String::from_utf8(output.stderr).unwrap().contains("TCP with TLS"));
    }
    let allocations = || -> u64 {
        let stats = appliance.stats();
        stats["cores"].as_object().unwrap().values().map(|core| core["allocations"].as_u64().unwrap()).sum()
    };
    let mut disk = Disk::open_with(&site.url("tcp", "scratch"), &options(KEY)).unwrap();
    let mut load = || {
        for length in [BLOCK, 32 * BLOCK].repeat(50) {
            let mut data = vec![1; length];
            disk.write_at(&data, 0).and_then(|()| disk.read_at(&mut data, 0)).unwrap();
        }
    };
    load();
    let before = allocations();
    load();
    assert_eq!(allocations(), before);
}
