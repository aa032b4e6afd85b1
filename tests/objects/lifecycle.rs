//! Quotas, expiry, changes of the config, and crashes.

use support::s3::*;

#[test]
fn each_quota_refuses_and_is_given_back() {
    let site = s3_site(&["[transfers]\nmax_sessions = 3\nmax_sessions_per_key = 2\nmax_channels = 3\n\
        max_channels_per_key = 2\nmax_staging = '13MiB'\nmax_staging_per_key = '10MiB'\n"]);
    let (appliance, mut peer) = (serve(&site), soft_peer(1));
    let [writer, reader] = ["writer", "reader"].map(|key| api(&site, key));
    writer.put("key", b"old");
    let (get, hello) =
        (plan("GET", "key", 3), Headers::default().with("-token", rc_token(peer.ip, 17)).with("-psn", 1));
    let sessions = [&writer, &writer, &reader].map(|api| (api, peer.prepare(api, get.clone())));
    let channels = [&writer, &writer, &reader].map(|api| (api, peer.connect(api)));
    for (api, scope) in [(&writer, "_per_key is 2"), (&reader, " is 3")] {
        api.hipobj("prepare", &get).expect(429, &format!("max_sessions{scope}"));
        api.call("POST /.s3rdma-rc/connect", &hello).expect(429, &format!("max_channels{scope}"));
    }
    assert_eq!(
        transfers(&appliance)["keys"]["writer"],
        json!({ "sessions": 2, "channels": 2, "staging_bytes": 8 * MIB })
    );

    writer.hipobj("cancel", &sessions[0].1.session()).ok();
    wait_for("the quota", || (transfers(&appliance)["usage"]["sessions"] == 2).then_some(()));
    writer.hipobj("prepare", &plan("PUT", "key", (4 << 20) + 1)).expect(429, "max_staging_per_key is");
    writer.hipobj("prepare", &plan("PUT", "key", (3 << 20) + 1)).expect(429, "max_staging is");
    let last = peer.prepare(&writer, plan("PUT", "key", 3 << 20));
    for (api, connection) in sessions[1..].iter().chain([&(&writer, last)]) {
        api.hipobj("cancel", &connection.session()).ok();
    }
    for (api, connection) in channels {
        api.call("POST /.s3rdma-rc/disconnect", &connection.session()).expect(204, "");
    }
    expect_nothing_held(&appliance);
    assert_eq!(transfers(&appliance)["by_session"]["refused"], 4);
}

#[test]
fn what_is_abandoned_is_reclaimed() {
    let site = s3_site(&["[transfers]\nsession_timeout_seconds = 1\nchannel_idle_seconds = 1\n"]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(1));
    let descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", appliance.pid("dataplane"))).unwrap().count();
    let before = descriptors();
    let sessions = [(); 20].map(|()| peer.prepare(&api, plan("PUT", "key", 1 << 20)));
    let channel = peer.connect(&api);
    expect_nothing_held(&appliance);
    let stats = transfers(&appliance);
    assert_eq!([&stats["by_session"]["expired"], &stats["by_channel"]["expired"]], [20, 1]);
    api.hipobj("ready", &peer.ready(&sessions[0])).expect(404, "NoSuchRdmaSession");
    api.call("PUT /models/key", &peer.lend(&channel, 1)).expect(404, "NoSuchRdmaSession");
    wait_for("the descriptors", || (descriptors() <= before).then_some(()));
}

#[test]
fn a_revoked_key_loses_its_channel_and_a_revoked_right_its_session() {
    let site = s3_site(&[]);
    let (appliance, writer, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(1));
    let (connection, _channel) =
        (peer.prepare(&writer, plan("PUT", "key", 1)), peer.connect(&api(&site, "reader")));
    rewrite(&site, |text| text.replace("read-write", "read").replace("'reader'", "'another'"));
    done(&site, "POST reload", NONE);
    writer.hipobj("ready", &peer.ready(&connection)).expect(403, "may only read");
    expect_nothing_held(&appliance);
}

#[test]
fn a_kill_in_the_middle_of_a_put_leaves_the_old_object() {
    const SIZE: usize = 16 << 20;
    let site = s3_site(&[]);
    let (mut appliance, api) = (serve(&site), api(&site, "writer"));
    api.put("key", b"old");
    for victim in ["dataplane", "control", "all"] {
        let mut peer = soft_peer(SIZE);
        let channel = peer.connect(&api);
        let (lent, pids) = (
            peer.lend(&channel, SIZE),
            ["supervisor", "control", "dataplane"].map(|each| (each, appliance.pid(each))),
        );
        let answer = std::thread::scope(|scope| {
            let put = scope.spawn(|| api.attempt("PUT /models/key", &lent, &[]));
            // The rest cannot come while the peer is not polled.
            peer.poll_until(|_| stored_bytes(&site) > 0);
            pids.iter()
                .filter(|(name, _)| [*name, "all"].contains(&victim))
                .rev()
                .for_each(|(_, pid)| signal(*pid, Signal::KILL));
            put.join().unwrap()
        });
        // If all are killed, control may still see the dataplane go first.
        assert!(answer.map_or(victim != "dataplane", |answer| answer.status == 503 && victim != "control"));
        if victim == "all" {
            drop(appliance);
            appliance = serve(&site);
        }
        appliance.status_when("a successor", |status| {
            let is_new = pids.iter().all(|(name, pid)| *name != victim || status["processes"][name] != *pid);
            is_new && status["healthy"] == true
        });
        assert_eq!(api.get("key"), b"old");
        wait_for("the sweep", || (stored_bytes(&site) == 0).then_some(()));
        expect_nothing_held(&appliance);
    }
}

#[test]
fn rdma_can_be_off_or_on_another_address() {
    let apart = loopback_address();
    let site = s3_site(&[&format!("rdma_address = '{apart}'\n")]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(3));
    peer.put_by_session(&api, "key", b"new");
    let channel = peer.connect(&api);
    assert_eq!(
        channel.answer.header("-reply")[4..].to_uppercase(),
        rc_token(apart.into(), channel.answer.hex("-qpn") as u32)
    );

    rewrite(&site, |text| text.replace(&format!("rdma_address = '{apart}'"), "rdma = false"));
    done(&site, "POST reload", NONE);
    expect_nothing_held(&appliance);
    let answer =
        wait_for("the listener", || api.attempt("POST /.hipobj-rc/prepare", &plan("GET", "key", 3), &[]));
    assert_eq!(answer.expect(501, "RDMA is off").header("-protocol-status"), "unsupported");
    assert_eq!(api.get("key"), b"new");
}
