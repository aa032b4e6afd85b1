//! Lasting channels, and the tokens that are declined.

use crate::paths;
use support::s3::*;

#[test]
fn what_one_path_writes_each_reads() {
    let site = s3_site(&[]);
    let appliance = serve(&site);
    let sizes = [0, 1, 4096, 4097, (256 << 10) - 1, (2 << 20) + 1, 256 << 20];
    paths::write_and_read_by_each_path(&api(&site, "writer"), &sizes, soft_peer);
    expect_nothing_held(&appliance);
    let (stats, bytes) = (transfers(&appliance), sizes.iter().sum::<usize>());
    for by in ["by_session", "by_channel"] {
        assert_eq!(
            [&stats[by]["put_bytes"], &stats[by]["get_bytes"], &stats[by]["failures"]],
            [bytes, 2 * bytes, 0]
        );
    }
    let metrics = appliance.get("/metrics");
    assert!(
        metrics
            .as_str()
            .unwrap()
            .contains(&format!("rocewell_transfer_put_bytes_total{{by=\"channel\"}} {bytes}\n"))
    );
}

#[test]
fn a_refused_request_leaves_the_object_and_the_channel() {
    let site = s3_site(&[]);
    let (_appliance, writer, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(4096));
    writer.put("key", b"old");
    let (channel, none) = (peer.connect(&writer), Headers::default);
    let lent = peer.lend(&channel, 3);
    let cuobject = "0102030405060708:01020304:01020304:0102:010203:1:0102030405060708090a0b0c0d0e0f10";
    for headers in [
        none().with("-token", cuobject),
        none().with("-token", rc_token(peer.ip, 17)),
        none().with("x-cuobj-rdma-descr", "any"),
        none().with("x-cuobj-remote-buf-start", 1),
        none().with("x-rdma-info", cuobject),
        none().with("x-amz-meta-rdma-token", cuobject),
    ] {
        for request in ["PUT /models/key", "GET /models/key"] {
            assert_eq!(
                writer.call(request, &headers).expect(501, "send the request without RDMA").header("-reply"),
                "501"
            );
        }
    }
    for (request, headers, status, cause) in [
        ("PUT", none().with("-token", "rc:1:2:3"), 400, "malformed"),
        ("PUT", none().with("-token", "rc:1:2:0:4"), 404, "NoSuchRdmaSession"),
        ("PUT", peer.lend(&channel, (5 << 30) + 1), 400, "EntityTooLarge"),
        ("PUT", lent.clone().with("x-amz-checksum-crc32", "AAAAAA=="), 400, "BadDigest"),
        ("PUT", lent.clone().with("if-none-match", "*"), 412, "PreconditionFailed"),
        ("PUT", lent.clone().with("x-amz-decoded-content-length", 5), 400, "describes none"),
        ("GET", peer.lend(&channel, 2), 400, "do not fit"),
        ("GET", lent.clone().with("range", "bytes=3-"), 416, "InvalidRange"),
        ("DELETE", lent.clone(), 501, "not implemented"),
    ] {
        let answer = peer.request(&writer, &format!("{request} /models/key"), &headers).expect(status, cause);
        assert_eq!(answer.header("-reply"), "");
    }
    writer.attempt("PUT /models/key", &lent, b"new").unwrap().expect(400, "has no body");
    Api { unsigned: lent.clone(), ..writer.clone() }
        .call("PUT /models/key", &none())
        .expect(403, "not signed");
    let reader = api(&site, "reader");
    reader.call("GET /models/key", &lent).expect(404, "NoSuchRdmaSession");
    reader.call("POST /.s3rdma-rc/disconnect", &channel.session()).expect(404, "NoSuchRdmaSession");
    reader.call("PUT /models/key", &peer.lend(&channel, 3)).expect(403, "may only read");

    peer.request(&writer, "GET /models/key", &lent).ok();
    assert_eq!((peer.memory(3).to_vec(), stored_bytes(&site)), (b"old".to_vec(), 0));
}

#[test]
fn a_channel_that_fails_is_gone_and_stores_nothing() {
    let site = s3_site(&[]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(1 << 20));
    api.put("key", b"old");
    let channel = peer.connect(&api);
    let beyond_the_memory = peer.lend(&channel, 2 << 20);
    peer.request(&api, "PUT /models/key", &beyond_the_memory).expect(502, "refused a key or an address");
    peer.request(&api, "GET /models/key", &peer.lend(&channel, 3)).expect(404, "NoSuchRdmaSession");
    assert_eq!((api.get("key"), stored_bytes(&site)), (b"old".to_vec(), 0));
    expect_nothing_held(&appliance);
}

#[test]
fn a_silent_client_holds_up_no_block_io() {
    let site = s3_site(&[SCRATCH]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(8 << 20));
    api.put("key", &random(8 << 20));
    let channel = peer.connect(&api);
    let (lent, mut disk) =
        (peer.lend(&channel, 8 << 20), rocewell::block::Disk::open(&site.url("rdma", "scratch")).unwrap());
    std::thread::scope(|scope| {
        let stalled = ["GET", "PUT"].map(|method| {
            let (api, lent) = (&api, &lent);
            scope.spawn(move || api.call(&format!("{method} /models/key"), lent))
        });
        let mut served_meanwhile = 0;
        while !stalled.iter().all(|request| request.is_finished()) {
            disk.write_at(&[7; 65536], 0).unwrap();
            let has_begun = appliance.stats()["transports"]["soft"]["packets_retransmitted"] != 0;
            served_meanwhile += u32::from(has_begun && !stalled[0].is_finished());
        }
        assert!(served_meanwhile > 1);
        for request in stalled {
            request.join().unwrap().expect(502, "stopped acknowledging");
        }
    });
    disk.close().unwrap();
    expect_nothing_held(&appliance);
}

#[test]
fn transfers_that_their_clients_have_left_hold_few_threads() {
    let site = s3_site(&[&format!("rdma_address = '{}'\nack_timeout = 26\n", loopback_address())]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(3));
    api.put("key", b"old");
    let channels = [(); 5].map(|()| peer.connect(&api));
    let hasty = Api { timeout: std::time::Duration::from_millis(300), ..api.clone() };
    let lent = channels.each_ref().map(|channel| peer.lend(channel, 3));
    let refusal = wait_for("a refusal", || {
        std::thread::scope(|scope| {
            let requests = lent
                .iter()
                .cycle()
                .take(60)
                .map(|lent| scope.spawn(|| hasty.attempt("GET /models/key", lent, &[])));
            Vec::from_iter(requests).into_iter().find_map(|request| request.join().unwrap())
        })
    });
    refusal.expect(429, "half for one key");
    assert_eq!(api.get("key"), b"old");
    for channel in &channels {
        api.call("POST /.s3rdma-rc/disconnect", &channel.session()).expect(204, "");
    }
    expect_nothing_held(&appliance);
}
