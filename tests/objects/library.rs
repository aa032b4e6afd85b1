//! `rocewell::object`, and `rocewell bench` on a bucket.

use std::net::UdpSocket;

use rocewell::object::{Bucket, Options};
use rocewell::{ErrorKind, Memory};

use support::s3::*;

pub fn options() -> Options {
    Options::new("writer", SECRET)
}

pub fn connect(site: &Site, way: &str) -> Bucket {
    Bucket::connect(&bucket_url(site, way), &options().require_rdma(way == "rdma")).unwrap()
}

#[test]
fn both_ways_give_the_same_answers() {
    let site = s3_site(&[]);
    let (appliance, memory) = (serve(&site), Memory::new(1 << 20).unwrap());
    let (data, key) = (random(300_000), "a/../b é+%?");
    for way in ["rdma", "http"] {
        let url = bucket_url(&site, way);
        let (bucket, mut buffer) =
            (Bucket::open(&url, &memory, &options()).unwrap(), memory.buffer(400_000).unwrap());
        buffer[..data.len()].copy_from_slice(&data);
        let put = bucket.put(key, &buffer, data.len()).unwrap();
        assert_eq!((put.by_rdma, bucket.transport().starts_with("RDMA")), (way == "rdma", way == "rdma"));
        assert!(api(&site, "reader").get("a/../b%20%C3%A9%2B%25%3F") == data);
        let got = bucket.get(key, 100, &mut buffer).unwrap();
        assert_eq!(
            (got.bytes, got.object_size, got.etag, got.by_rdma),
            (299_900, 300_000, put.etag, put.by_rdma)
        );
        assert!(buffer[..got.bytes] == data[100..]);
        assert_eq!(bucket.get(key, 0, &mut memory.buffer(7).unwrap()).unwrap().bytes, 7);
        assert_eq!(bucket.get(key, 300_000, &mut buffer).unwrap().bytes, 0);
        for offset in [300_001, u64::MAX] {
            assert_eq!(bucket.get(key, offset, &mut buffer).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        bucket.put(key, &buffer, 0).unwrap();
        assert_eq!((bucket.get(key, 0, &mut buffer).unwrap().bytes, bucket.size(key).unwrap()), (0, 0));
        bucket.delete(key).unwrap();
        assert_eq!(bucket.get(key, 0, &mut buffer).unwrap_err().kind(), ErrorKind::NotFound);

        let foreign = Memory::new(64).unwrap().buffer(64).unwrap();
        for (key, buffer, length) in [("", &buffer, 1), ("key", &buffer, 400_001), ("key", &foreign, 1)] {
            assert_eq!(bucket.put(key, buffer, length).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let reader = Bucket::open(&url, &memory, &Options::new("reader", SECRET)).unwrap();
        assert_eq!(reader.put(key, &buffer, 400_000).unwrap_err().kind(), ErrorKind::PermissionDenied);
        let refusal = Bucket::open(&url, &memory, &Options::new("writer", "another")).unwrap_err();
        assert!(refusal.to_string().contains("SignatureDoesNotMatch"), "{refusal}");
        assert_eq!(
            Bucket::open(&format!("{url}x"), &memory, &options()).unwrap_err().kind(),
            ErrorKind::NotFound
        );
    }
    assert_eq!(transfers(&appliance)["by_channel"]["opened"], 2);
    expect_nothing_held(&appliance);
}

#[test]
fn a_lost_channel_is_replaced_unnoticed() {
    let site = s3_site(&[]);
    let (appliance, memory) = (serve(&site), Memory::new(4096).unwrap());
    let bucket = Bucket::open(&bucket_url(&site, "rdma"), &memory, &options().require_rdma(true)).unwrap();
    let mut buffer = memory.buffer(4096).unwrap();
    bucket.put("key", &buffer, 4096).unwrap();
    let connection = appliance.get("/api/v1/connections")[0].take();
    assert_eq!([&connection["protocol"], &connection["host"]], ["s3", "writer"]);
    done(&site, &format!("DELETE connections/{}", connection["id"]), NONE);
    assert!(bucket.get("key", 0, &mut buffer).unwrap().by_rdma);
    for process in ["dataplane", "control"] {
        appliance.crash(process);
        assert!(bucket.get("key", 0, &mut buffer).unwrap().by_rdma);
    }
}

#[test]
fn http_takes_over_where_rdma_cannot_be_had() {
    for (setting, cause) in [
        ("rdma = false\n", "RDMA is off"),
        ("[transfers]\nmax_channels = 0\n", "max_channels"),
        ("rdma_address = '{apart}'\n", "not open"),
    ] {
        let taken = UdpSocket::bind((loopback_address(), 4791)).unwrap();
        let site = s3_site(&[&setting.replace("{apart}", &taken.local_addr().unwrap().ip().to_string())]);
        let (_appliance, memory, url) = (serve(&site), Memory::new(4096).unwrap(), bucket_url(&site, "rdma"));
        let refusal = Bucket::open(&url, &memory, &options().require_rdma(true)).unwrap_err();
        assert!(refusal.kind() == ErrorKind::Unavailable && refusal.to_string().contains(cause), "{refusal}");
        let (bucket, mut buffer) =
            (Bucket::open(&url, &memory, &options()).unwrap(), memory.buffer(3).unwrap());
        buffer.copy_from_slice(b"new");
        assert!(!bucket.put("key", &buffer, 3).unwrap().by_rdma);
        assert!(bucket.transport().contains(cause));
        assert_eq!(api(&site, "reader").get("key"), b"new");
    }
}

#[test]
fn the_bench_verifies_across_paths_and_sees_damage() {
    let site = s3_site(&[]);
    let appliance = serve(&site);
    let bench = |way, options: &str| {
        let mut command = rocewell();
        command.env("AWS_ACCESS_KEY_ID", "writer").env("AWS_SECRET_ACCESS_KEY", SECRET);
        command.args([
            "bench",
            &bucket_url(&site, way),
            "--verify",
            "--json",
            "--size=576KiB",
            "--depth=8",
            "--span=9MiB",
        ]);
        command.args(options.split(' ')).output().unwrap()
    };
    for (way, options) in
        [("rdma", "--pattern=write --once"), ("http", "--once"), ("rdma", "--pattern=mixed --seconds=1")]
    {
        let output = bench(way, options);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            report["verify"]["checked_blocks"].as_u64()
                >= Some(if options.contains("once") { 16 } else { 1 })
        );
    }
    let (api, key) = (api(&site, "writer"), "rocewell-bench/589824/5");
    let mut object = api.get(key);
    object[300_000] ^= 1;
    api.put(key, &object);
    assert!(refusal(bench("rdma", "--once")).contains(&format!("{key} is damaged at byte 300000")));
    assert!(refusal(bench("rdma", "--queues=2")).contains("not for this URL"));
    expect_nothing_held(&appliance);
}

#[test]
fn two_servers_share_one_memory_with_a_key_for_each_transfer() {
    let sites = [(); 2].map(|()| s3_site(&[]));
    let (_appliances, memory) = (sites.each_ref().map(serve), Memory::new(1 << 20).unwrap());
    // The second opens only once the first has given up its key to all of the memory.
    let open =
        |site| Bucket::open(&bucket_url(site, "rdma"), &memory, &options().require_rdma(true)).unwrap();
    let (data, mut buffer) = (random(300_000), memory.buffer(300_000).unwrap());
    buffer.copy_from_slice(&data);
    for bucket in sites.each_ref().map(open) {
        bucket.put("empty", &buffer, 0).and_then(|_| bucket.put("key", &buffer, data.len())).unwrap();
        buffer.fill(0);
        assert!(bucket.get("key", 0, &mut buffer).unwrap().by_rdma && *buffer == *data);
    }
}
