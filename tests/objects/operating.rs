//! Rights, quotas and layouts, as an operator sets them and is told of them.

use std::fs;

use support::commands::{answer, failure, run, shows};
use support::s3::*;

fn new_key(site: &Site, rights: &str) -> Api {
    let key = answer(site, &format!("access-key create app --buckets={rights}"));
    Api { secret: key["secret"].as_str().unwrap().to_owned().leak(), ..api(site, "app") }
}

fn send_s3(api: &Api, request: &str, body: &[u8]) -> Response {
    api.attempt(request, &Headers::default(), body).unwrap()
}

#[test]
fn rights_come_and_go_one_at_a_time_and_hold_by_rdma() {
    let site = s3_site(&[]);
    let (_appliance, mut peer) = (serve(&site), soft_peer(3));
    api(&site, "writer").put("b/key", b"old");
    let app = new_key(&site, "");
    run(&site, "access-key add-right app models/a/* read");
    run(&site, "access-key add-right app mod*/Q=1,é%/* read");
    let key = answer(&site, "access-key add-right app models/a/* read-write");
    assert_eq!(key["buckets"], json!({ "models/a/*": "read-write", "mod*/Q=1,é%/*": "read" }));
    peer.put_by_session(&app, "a/key", b"new");
    let channel = peer.connect(&app);
    for operation in ["GET", "PUT"] {
        app.hipobj("prepare", &plan(operation, "b/key", 3)).expect(403, "other prefixes");
        app.call(&format!("{operation} /models/b/key"), &peer.lend(&channel, 3))
            .expect(403, "other prefixes");
    }
    let session = peer.prepare(&app, plan("GET", "a/key", 3));
    assert_eq!(
        answer(&site, "access-key remove-right app models/a/*")["buckets"],
        json!({ "mod*/Q=1,é%/*": "read" })
    );
    app.hipobj("ready", &peer.ready(&session)).expect(403, "other prefixes");

    for (request, wanted) in [
        ("DELETE access-keys/app/buckets/models", (404, "", "no right")),
        ("PUT access-keys/app/buckets/absent?access=read", (400, "buckets", "no bucket named")),
        ("PUT access-keys/app/buckets/models%2Fa*?access=manage", (400, "buckets", "whole buckets")),
        ("PUT access-keys/reader/buckets/models?access=manage", (409, "", "config file")),
    ] {
        refused(&site, request, NONE, wanted);
    }
}

#[test]
fn a_key_of_the_file_may_have_a_bucket_of_the_api() {
    let site = s3_site(&[]);
    let appliance = serve(&site);
    let right = "buckets.models = 'read'\nbuckets.logs = 'read'\n";
    rewrite(&site, |text| text.replace("buckets.models = 'read'\n", right));
    assert!(refusal(site.command("check").output().unwrap()).contains("no bucket named \"logs\""));
    refused(&site, "POST reload", NONE, (400, "", "no bucket named \"logs\""));
    run(&site, "bucket create logs");
    run(&site, "reload");
    appliance.stop();
    let _appliance = serve(&site);
    send_s3(&api(&site, "reader"), "GET /logs", b"").ok();
    for request in ["DELETE buckets/logs", "DELETE buckets/logs?delete_objects=true"] {
        refused(&site, request, NONE, (409, "", "gives access key \"reader\" a right"));
    }
    send_s3(&new_key(&site, "*=manage"), "DELETE /logs", b"").expect(403, "config file names");
    send_s3(&api(&site, "reader"), "GET /logs", b"").ok();
}

#[test]
fn a_quota_changes_while_the_bucket_is_served_and_shows_with_its_usage() {
    let site = s3_site(&[]);
    let (appliance, writer) = (serve(&site), api(&site, "writer"));
    writer.put("key", &[0; 3072]);
    let upload = begin_upload(&writer, "large");
    writer.put(&format!("large?partNumber=1&uploadId={upload}"), &[0; 1024]);
    rewrite(&site, |text| text.replace("path = 'models'", "path = 'models'\nquota = '4KiB'"));
    run(&site, "reload");
    send_s3(&writer, "PUT /models/more", b"x").expect(403, "QuotaExceeded");
    shows(&site, "bucket list", "models file online 1 3KiB 1 1KiB 4KiB");
    assert!(run(&site, "config show").contains("quota = \"4KiB\""));
    bucket_when(&appliance, "models", "online", "at its quota");
    assert_eq!(appliance.status()["problems"][0]["resource"], "bucket models");
    writer.call(&format!("DELETE /models/large?uploadId={upload}"), &Headers::default()).expect(204, "");
    appliance.status_when("health", |status| status["health"] == "ok");

    run(&site, "bucket create logs --quota 2");
    let app = new_key(&site, "logs=read-write");
    appliance.stop();
    let _appliance = serve(&site);
    for (change, status) in
        [("--label a=b", 403), ("--quota 3", 200), ("--quota 4", 403), ("--no-quota", 200)]
    {
        run(&site, &format!("bucket set logs {change}"));
        send_s3(&app, &format!("PUT /logs/{}", change.replace([' ', '='], "")), b"new").expect(status, "");
    }
}

#[test]
fn a_tree_of_files_is_confined_never_written_to_and_not_served_empty_by_mistake() {
    let site = s3_site(&[]);
    let appliance = serve(&site);
    shell(&site, "mkdir data/hub; echo weights >data/hub/file; ln -s ../models data/link");
    run(&site, "bucket create store");
    run(&site, "bucket delete store");
    for (path, cause) in
        [("../models", "inside data_dirs"), ("link", "directory"), ("absent", "No such"), ("store", "layout")]
    {
        refused(
            &site,
            "POST buckets",
            json!({ "name": "hub", "path": path, "layout": "files" }),
            (400, "path", cause),
        );
    }
    run(&site, "bucket create hub --layout files");
    let app = new_key(&site, "hub=manage");
    assert_eq!(send_s3(&app, "GET /hub/file", b"").ok().text(), "weights\n");
    for request in ["PUT /hub/new", "DELETE /hub/file", "POST /hub/new?uploads=", "DELETE /hub?cors="] {
        send_s3(&app, request, b"").expect(403, "read-only");
    }
    assert_eq!(failure(&site, "bucket set hub --quota 1GiB")["field"], "quota");
    refused(&site, "PATCH buckets/hub", json!({ "layout": "store" }), (409, "layout", "cannot change"));
    refused(&site, "DELETE buckets/hub?delete_objects=true", NONE, (409, "delete_objects", "never written"));

    shell(&site, "mv data/hub away; mkdir data/hub");
    bucket_when(&appliance, "hub", "offline", "is empty now");
    appliance.stop();
    assert!(refusal(site.command("check").output().unwrap()).contains("is empty now"));
    let appliance = serve(&site);
    bucket_when(&appliance, "hub", "offline", "is empty now");
    assert_eq!(answer(&site, "bucket accept hub")["state"], "online");
    shell(&site, "mv -T away data/hub");
    wait_for("the files", || (send_s3(&app, "GET /hub/file", b"").status == 200).then_some(()));
    run(&site, "bucket delete hub");
    shell(&site, "test \"$(ls -A data/hub)\" = file -a ! -e data/absent");
    assert_eq!(fs::read_dir(site.path("state/bucket_marks")).unwrap().count(), 1);
}

#[test]
fn a_right_in_a_tree_of_files_goes_with_its_path() {
    let site = s3_site(&["[[bucket]]\nname = 'hub'\nlayout = 'files'\npath = 'one'\n"]);
    shell(&site, "mkdir one two");
    let _appliance = serve(&site);
    let app = new_key(&site, "hub=read");
    for (from, to, status) in [("'one'", "'two'", 403), ("'two'", "'one'", 200)] {
        rewrite(&site, |text| text.replace(from, to));
        run(&site, "reload");
        send_s3(&app, "GET /hub", b"").expect(status, "");
    }
    // One that is taken away meanwhile does not come back.
    for (from, to) in [("'one'", "'two'"), ("'two'", "'one'")] {
        rewrite(&site, |text| text.replace(from, to));
        run(&site, "reload");
        if to == "'two'" {
            run(&site, "access-key remove-right app hub");
        }
        send_s3(&app, "GET /hub", b"").expect(403, "");
    }
}
