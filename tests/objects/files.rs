//! Buckets of the layout `files`, by HTTP and by RDMA.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;

use support::filesystem::{Filesystem, Kind, SMALLEST_BYTES};
use support::s3::*;

/// More than the sockets, or a channel's staging memory, hold.
const LARGE: usize = 48 << 20;

fn files_site() -> Site {
    let site = site(&[
        "[[bucket]]\nname = 'models'\npath = 'tree'\nlayout = 'files'\n\
         [[access_key]]\nid = 'writer'\nsecret_file = 'secret'\nbuckets.models = 'read-write'\n\
         [[listener]]\nprotocol = 's3'\naddress = '{ip}:9000'\n",
        &format!("rdma_address = '{}'\nack_timeout = 20\n", loopback_address()),
    ]);
    fs::write(site.path("secret"), SECRET).unwrap();
    fs::create_dir(site.path("tree")).unwrap();
    site
}

#[test]
fn each_path_reads_a_file_and_none_writes() {
    let (site, data) = (files_site(), random((2 << 20) + 1));
    shell(&site, "mkdir tree/blobs tree/main; ln -s ../blobs/1 tree/main/weights; ln -s ../secret tree/out");
    fs::write(site.path("tree/blobs/1"), &data).unwrap();
    shell(&site, "find tree -printf '%p %s %C@\\n' | sort > before");
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(data.len()));
    bucket_when(&appliance, "models", "online", "");
    let (whole, channel) =
        (api.call("GET /models/main/weights", &Headers::default()).ok(), peer.connect(&api));
    let lent = peer.lend(&channel, data.len());
    assert_eq!(
        peer.request(&api, "GET /models/main/weights", &lent).ok().header("etag"),
        whole.header("etag")
    );
    assert!(whole.body == data && peer.memory(data.len()).to_vec() == data);
    let (part, answer) = peer.get_by_session(&api, "main/weights", 5, 70_000);
    assert!(part == data[5..70_005] && answer.header("-etag") == whole.header("etag"));

    peer.request(&api, "GET /models/out", &lent).expect(404, "NoSuchKey");
    peer.request(&api, "PUT /models/new", &lent).expect(403, "read-only");
    let put = plan("PUT", "new", 1).with("-token", rc_token(peer.ip, 0));
    api.hipobj("prepare", &put).expect(403, "read-only");
    let counted = || Some(appliance.get("/api/v1/buckets/models")).filter(|bucket| bucket["objects"] == 2);
    assert_eq!(wait_for("the count", counted)["bytes"], 2 * data.len());
    shell(&site, "find tree -printf '%p %s %C@\\n' | sort | cmp - before");
}

#[test]
fn a_change_fails_the_download_by_each_path() {
    let site = files_site();
    let file = File::create(site.path("tree/key")).unwrap();
    file.set_len(LARGE as u64).unwrap();
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(LARGE));
    bucket_when(&appliance, "models", "online", "");
    let change = || file.write_all_at(&random(8), LARGE as u64 - 8).unwrap();

    let (mut stream, mut body) = (api.dial(), Vec::new());
    stream.write_all(&api.head("GET /models/key", &Headers::default())).unwrap();
    let old = Response::read_head(&mut stream).ok();
    change();
    _ = stream.take(LARGE as u64).read_to_end(&mut body);
    assert!(body.len() < LARGE && body.iter().all(|byte| *byte == 0), "{} bytes came", body.len());
    let resumed = Headers::default().with("range", "bytes=1-").with("if-match", old.header("etag"));
    api.call("GET /models/key", &resumed).expect(412, "PreconditionFailed");

    let once_begun = |peer: &mut Peer<_>, act: &dyn Fn()| {
        let first = peer.memory(1);
        peer.poll_until(|_| first.to_vec() == [0]);
        act();
    };
    peer.corrupt(1);
    let session = peer.prepare(&api, plan("GET", "key", LARGE));
    let ready = peer.ready(&session);
    peer.during(|| api.hipobj("ready", &ready), |peer| once_begun(peer, &change)).expect(500, "it changed");
    for act in [&change as &dyn Fn(), &|| file.set_len(1).unwrap()] {
        peer.corrupt(1);
        let channel = peer.connect(&api);
        let lent = peer.lend(&channel, LARGE);
        let answer = peer.during(|| api.call("GET /models/key", &lent), |peer| once_begun(peer, act));
        assert_eq!(answer.expect(500, "it changed").header("-reply"), "");
    }
    assert_eq!(api.get("key"), [0]);
}

#[test]
fn a_tree_that_is_unmounted_is_offline_until_it_is_back() {
    let site = files_site();
    let Some(mut disk) = Filesystem::mount(Kind::Ext4, SMALLEST_BYTES, &site.path("tree")) else { return };
    fs::write(site.path("tree/key"), "bytes").unwrap();
    let (appliance, api) = (serve(&site), api(&site, "writer"));
    bucket_when(&appliance, "models", "online", "");
    disk.unmount();
    api.call("GET /models", &Headers::default()).expect(503, "offline");
    bucket_when(&appliance, "models", "offline", "not mounted");
    disk.mount_again(&site.path("tree"));
    bucket_when(&appliance, "models", "online", "");
    assert_eq!(api.get("key"), b"bytes");
}

#[test]
fn a_stores_directory_is_not_served_as_files() {
    let site = files_site();
    shell(&site, "touch tree/bucket.json tree/index.redb");
    bucket_when(&serve(&site), "models", "offline", "layout store");
}
