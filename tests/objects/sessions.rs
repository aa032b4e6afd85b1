//! hipobj-rc-v2.

use std::time::Duration;

use rocewell_fabric::{Kind, Operation, QueuePairError, Remote};

use support::s3::*;

#[test]
fn both_forms_of_signature_are_checked() {
    let site = s3_site(&[]);
    let (appliance, writer, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(4096));
    let answer =
        peer.put_by_session(&Api { service: "hipobj", ..writer.clone() }, "a/../%C3%A9", b"123456789");
    assert_eq!(answer.header("-etag"), "\"25f9e794323b453885f5181f1b624d0b\"");
    assert_eq!(answer.header("-checksum"), "CRC64NVME rosUhgp5mIg=");
    let (part, answer) = peer.get_by_session(&api(&site, "reader"), "a/../%C3%A9", 6, 3);
    assert_eq!(
        (&part[..], answer.header("-checksum"), answer.header("-protocol")),
        (&b"789"[..], "", "hipobj-rc-v2")
    );

    let (put, hour) = (plan("PUT", "key", 1), Duration::from_secs(3600));
    for (api, status, cause) in [
        (Api { key: "", ..writer.clone() }, 403, "must be signed"),
        (Api { key: "nobody", ..writer.clone() }, 403, "InvalidAccessKeyId"),
        (Api { key: "reader", ..writer.clone() }, 403, "may only read"),
        (Api { secret: "another", ..writer.clone() }, 403, "SignatureDoesNotMatch"),
        (Api { service: "iam", ..writer.clone() }, 400, "AuthorizationHeaderMalformed"),
        (Api { time: writer.time - hour, ..writer.clone() }, 403, "RequestTimeTooSkewed"),
        (Api { time: writer.time + hour, ..writer.clone() }, 403, "RequestTimeTooSkewed"),
        (Api { unsigned: Headers::default().with("-offset", 0), ..writer.clone() }, 403, "is not signed"),
        (Api { unsigned: Headers::default().with("-size", 2), ..writer.clone() }, 403, "comes twice"),
    ] {
        api.hipobj("prepare", &put).expect(status, cause);
    }
    expect_nothing_held(&appliance);
}

#[test]
fn a_bad_prepare_names_its_cause_and_holds_nothing() {
    let site = s3_site(&[]);
    let (appliance, api) = (serve(&site), api(&site, "writer"));
    api.put("key", b"old");
    let get = || plan("GET", "key", 3);
    let dc = format!("00{}", &rc_token(site.ip.into(), 17)[2..]);
    for (headers, status, cause) in [
        (get().without("-protocol"), 400, "x-amz-rdma-protocol is missing"),
        (get().with("-token", "01"), 400, "x-amz-rdma-token is malformed"),
        (get().with("-token", rc_token([192, 0, 2, 9].into(), 17)), 400, "the request came from 127."),
        (get().with("-psn", "1000000"), 400, "x-amz-rdma-psn"),
        (get().without("-cookie"), 400, "x-amz-rdma-cookie"),
        (get().with("-op", "DELETE"), 400, "x-amz-rdma-op"),
        (get().with("-size", 0), 400, "x-amz-rdma-size"),
        (get().with("-size", 1u64 << 31), 400, "x-amz-rdma-size"),
        (get().with("-offset", 1), 400, "runs past"),
        (get().with("-offset", u64::MAX), 400, "runs past"),
        (plan("PUT", "key", 1).with("if-none-match", "*"), 501, "means nothing"),
        (plan("PUT", "key", (1 << 30) + 1), 400, "max_staging_per_key is"),
        (get().with("x-amz-meta-note", "lost"), 501, "means nothing"),
        (get().with("-target", "/absent/key"), 404, "NoSuchBucket"),
        (plan("GET", "absent", 1), 404, "NoSuchKey"),
        (plan("GET", "key?versionId=1", 1), 400, "x-amz-rdma-target"),
        (plan("PUT", "key", 1).with("-offset", 1), 400, "no offset"),
        (plan("PUT", "key?partNumber=1&uploadId=0", 1), 404, "NoSuchUpload"),
    ] {
        assert_eq!(api.hipobj("prepare", &headers).expect(status, cause).header("-protocol-status"), "");
    }
    for headers in [get().with("-protocol", "hipobj-rc-v3"), get().with("-token", dc)] {
        assert_eq!(
            api.hipobj("prepare", &headers)
                .expect(501, "send the request without RDMA")
                .header("-protocol-status"),
            "unsupported"
        );
    }
    assert_eq!(
        (&transfers(&appliance)["by_session"]["opened"], &transfers(&appliance)["declined"]),
        (&json!(0), &json!(2))
    );
}

#[test]
fn a_session_is_its_owners_and_moves_once() {
    let site = s3_site(&[]);
    let (appliance, writer, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(4096));
    peer.withholds_number = true;
    let connection = peer.prepare(&writer, plan("PUT", "key", 3));
    let ready = peer.ready(&connection);
    for step in ["ready", "cancel"] {
        api(&site, "reader").hipobj(step, &ready).expect(404, "NoSuchRdmaSession");
        writer.hipobj(step, &ready.clone().with("-cookie", "00000001")).expect(403, "cookie");
    }
    writer.call("POST /.s3rdma-rc/disconnect", &ready).expect(404, "NoSuchRdmaSession");
    writer.call("PUT /models/key", &peer.lend(&connection, 3)).expect(404, "NoSuchRdmaSession");

    peer.memory(3).write(0, &b"new"[..]);
    let first = peer.during(
        || writer.hipobj("ready", &ready),
        |peer| {
            wait_for("the READY", || {
                (appliance.get("/api/v1/connections")[0]["state"] == "live").then_some(())
            });
            writer.hipobj("ready", &ready).expect(409, "RdmaSessionConflict");
            peer.write(&connection, 3, connection.put_buffer(), COOKIE);
        },
    );
    first.ok();
    assert_eq!(writer.get("key"), b"new");
    writer.hipobj("cancel", &connection.session()).expect(404, "NoSuchRdmaSession");
    expect_nothing_held(&appliance);
    wait_for("the retired ring", || {
        (appliance.get("/api/v1/connections/registry")["retired_ring"]["retired"] == 1).then_some(())
    });
}

/// hipObject's WRITE does not wait for READY to be handled.
#[test]
fn a_put_may_write_before_its_ready_arrives_and_is_stored_only_then() {
    let site = s3_site(&[]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(4096));
    api.put("key", b"old");
    peer.memory(3).write(0, &b"new"[..]);
    for (last_step, stored) in [("cancel", b"old"), ("ready", b"new")] {
        let connection = peer.prepare(&api, plan("PUT", "key", 3));
        peer.seen.clear();
        peer.write(&connection, 3, connection.put_buffer(), COOKIE);
        peer.poll_until(|seen| !seen.is_empty());
        assert_eq!((&peer.seen[..], api.get("key")), (&[Kind::Done][..], b"old".to_vec()));
        let another = peer.ready(&connection).with("-qpn", format!("{:x}", connection.number ^ 1));
        api.hipobj("ready", &another).expect(400, "is not the queue pair");
        api.hipobj(last_step, &peer.ready(&connection)).ok();
        assert_eq!(api.get("key"), stored);
    }
    expect_nothing_held(&appliance);
}

#[test]
fn a_put_that_is_not_as_announced_leaves_the_old_object() {
    let site = s3_site(&[]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(8192));
    api.put("key", b"old");
    peer.withholds_number = true;
    let bystander = peer.prepare(&api, plan("PUT", "other", 4096));
    for (bytes, elsewhere, immediate) in [
        (4095, None, COOKIE),
        (4097, None, COOKIE),
        (4096, None, 7),
        (4096, Some(bystander.put_buffer()), COOKIE),
    ] {
        let connection = peer.prepare(&api, plan("PUT", "key", 4096));
        peer.write_and_complete(
            &api,
            &connection,
            bytes,
            elsewhere.unwrap_or(connection.put_buffer()),
            immediate,
        )
        .expect(502, "RdmaTransferFailed");
    }
    api.hipobj("cancel", &bystander.session()).ok();
    assert_eq!((api.get("key"), stored_bytes(&site)), (b"old".to_vec(), 0));
    assert_eq!(transfers(&appliance)["by_session"]["failures"], 4);
    expect_nothing_held(&appliance);
}

#[test]
fn staging_memory_cannot_be_read_and_a_cancel_ends_the_wait() {
    let site = s3_site(&[]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(4096));
    peer.withholds_number = true;
    for reads in [true, false] {
        let connection = peer.prepare(&api, plan("PUT", "key", 4096));
        let (ready, from): (_, Remote) = (peer.ready(&connection), connection.put_buffer());
        let answer = peer.during(
            || api.hipobj("ready", &ready),
            |peer| {
                wait_for("the READY", || {
                    (appliance.get("/api/v1/connections")[0]["state"] == "live").then_some(())
                });
                if reads {
                    peer.post(&connection, 4096, |into| Operation::Read { into, from });
                    peer.poll_until(|seen| seen == [Kind::Failed(QueuePairError::RemoteAccess)]);
                } else {
                    api.hipobj("cancel", &connection.session()).ok();
                }
            },
        );
        answer.expect(502, "RdmaTransferFailed");
        expect_nothing_held(&appliance);
    }
    api.call("GET /models/key", &Headers::default()).expect(404, "NoSuchKey");
}

#[test]
fn parts_come_by_either_protocol_and_are_read_across_their_seams() {
    const PART: usize = 5 << 20;
    let site = s3_site(&[]);
    let (_appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(PART));
    let (data, id, channel) = (random(PART + 1000), begin_upload(&api, "key"), peer.connect(&api));
    let first = peer.put_by_session(&api, &format!("key?uploadId={id}&partNumber=1"), &data[..PART]);
    assert_eq!(first.header("-capabilities"), "mp");
    peer.memory(1000).write(0, &data[PART..]);
    let second = peer
        .request(&api, &format!("PUT /models/key?partNumber=2&uploadId={id}"), &peer.lend(&channel, 1000))
        .ok();
    let part = |number, etag| format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>");
    let parts = part(1, first.header("-etag")) + &part(2, second.header("etag"));
    let xml = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
    api.attempt(&format!("POST /models/key?uploadId={id}"), &Headers::default(), xml.as_bytes())
        .unwrap()
        .ok();

    assert!(api.get("key") == data);
    assert!(peer.get_by_session(&api, "key", PART - 300_000, 300_500).0 == data[PART - 300_000..PART + 500]);
    let range = peer.lend(&channel, 4096).with("range", "bytes=-2000");
    let answer = peer.request(&api, "GET /models/key", &range).expect(206, "");
    assert_eq!((answer.header("-reply"), answer.header("-bytes-transferred")), ("206", "2000"));
    assert!(peer.memory(2000).to_vec() == data[PART - 1000..]);
}

#[test]
fn a_client_with_a_smaller_mtu_needs_the_listener_to_know() {
    let site = s3_site(&["rdma_mtu = 1024\n"]);
    let (_appliance, api, mut peer, data) =
        (serve(&site), api(&site, "writer"), soft_peer(5000), random(5000));
    peer.mtu = Some(1024);
    peer.put_by_session(&api, "key", &data);
    assert!(peer.get_by_session(&api, "key", 0, 5000).0 == data);
}
