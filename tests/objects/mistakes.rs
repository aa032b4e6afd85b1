//! An operator deletes, replaces or shortens a bucket's files.

use std::fs;

use support::s3::*;

const STALE: &str = "not the bucket's latest";
/// Too large to be kept in the index.
const LARGE: &[u8] = &[7; 20_000];

fn refuses_writes(api: &Api) {
    let none = Headers::default();
    api.attempt("PUT /models/refused", &none, b"refused").unwrap().expect(503, "offline");
    api.call("DELETE /models/early", &none).expect(503, "offline");
    api.call("POST /models/refused?uploads=", &none).expect(503, "offline");
}

/// `backup` is a copy of the directory with the object `early`, and without `late`.
fn fill(site: &Site) -> (Appliance<'_>, Api) {
    let (appliance, api) = (serve(site), api(site, "writer"));
    api.put("early", b"early");
    shell(site, "cp -a models backup");
    api.put("late", LARGE);
    (appliance, api)
}

fn is_whole(appliance: &Appliance<'_>, api: &Api) {
    bucket_when(appliance, "models", "online", "");
    assert_eq!([api.get("early"), api.get("late")], [b"early", LARGE]);
    api.put("another", b"");
}

#[test]
fn an_index_that_is_deleted_or_replaced_while_served_is_rescued_as_the_status_says() {
    for mistake in ["rm models/index.redb", "mv backup/index.redb models/"] {
        let site = s3_site(&[]);
        let (appliance, api) = fill(&site);
        shell(&site, mistake);
        refuses_writes(&api);
        appliance.stop();
        let appliance = serve(&site);
        let bucket = bucket_when(&appliance, "models", "offline", "index.redb");
        refuses_writes(&api);
        shell(&site, bucket["cure"].as_str().unwrap().strip_prefix("the latest index is saved: ").unwrap());
        is_whole(&appliance, &api);
    }
}

#[test]
fn deleting_every_file_but_the_bodies_loses_no_object() {
    let site = s3_site(&[]);
    let (appliance, api) = fill(&site);
    let id = || {
        serde_json::from_slice::<Value>(&fs::read(site.path("models/bucket.json")).unwrap()).unwrap()["id"]
            .take()
    };
    let (old_id, control) = (id(), appliance.pid("control"));
    // No check may come between the two deletions.
    signal(control, Signal::STOP);
    shell(&site, "! rm models/* 2>/dev/null");
    signal(control, Signal::CONT);
    let bucket = bucket_when(&appliance, "models", "offline", "bucket.json is missing");
    refused(&site, "POST buckets/models/accept", NONE, (409, "", "the latest index is saved"));
    let cure = bucket["cure"].as_str().unwrap().strip_prefix("the latest index is saved: ").unwrap();
    let (move_back, accept) = cure.split_once(" && rocewell ").unwrap();
    shell(&site, move_back);
    assert!(site.admin(&Vec::from_iter(accept.split(' '))).status.success());
    is_whole(&appliance, &api);
    assert_eq!(id(), old_id);
}

#[test]
fn accept_writes_a_deleted_label_again_and_never_advises_deleting_bodies() {
    let site = s3_site(&[]);
    let (appliance, api) = fill(&site);
    shell(&site, "rm models/bucket.json");
    let bucket = bucket_when(&appliance, "models", "offline", "bucket.json is missing");
    assert!(bucket["cure"].to_string().contains("writes a new one"));
    shell(&site, "mv models/index.redb latest");
    refused(&site, "POST buckets/models/accept", NONE, (409, "", "restore bucket.json and index.redb"));
    shell(&site, "mv latest models/index.redb");
    done(&site, "POST buckets/models/accept", NONE);
    is_whole(&appliance, &api);
}

#[test]
fn check_and_restart_refuse_a_bucket_whose_files_are_missing() {
    let site = s3_site(&[]);
    let (appliance, api) = fill(&site);
    let run = |subcommand| site.command(subcommand).output().unwrap();
    assert!(run("check").status.success());
    shell(&site, "mkdir models/index.redb.rescued.new; rm models/index.redb");
    bucket_when(&appliance, "models", "offline", "cannot be saved");
    assert!(refusal(run("restart")).contains("the only copy"));
    shell(&site, "rmdir models/index.redb.rescued.new");
    wait_for("the rescue", || site.path("models/index.redb.rescued").exists().then_some(()));
    shell(&site, "mv models/index.redb.rescued models/index.redb");
    is_whole(&appliance, &api);
    appliance.stop();

    shell(&site, "mv models whole");
    let other = r#"echo '{"format":1,"id":"00000000-0000-0000-0000-000000000001","created":1}' >bucket.json"#;
    for (mistake, cause) in [
        ("rm -r ../models", Some("No such file")),
        ("rm -r *", Some("no longer holds")),
        ("rm bucket.json", Some("bucket.json is missing")),
        ("rm index.redb", Some("index.redb is damaged or missing")),
        (other, Some("no longer holds")),
        ("mv bucket.json bucket.json.new", None),
        ("mv bucket.json bucket.json.purged; rm -r index.redb data", None),
    ] {
        shell(&site, &format!("rm -rf models; cp -a whole models; cd models; {mistake}"));
        match (run("check"), cause) {
            (output, Some(cause)) => assert!(refusal(output).contains(cause), "{mistake}"),
            (output, None) => assert!(output.status.success(), "{mistake}: {output:?}"),
        }
    }
}

#[test]
fn a_bucket_that_is_still_held_after_its_cure_says_so() {
    let site = s3_site(&[]);
    let (appliance, api) = fill(&site);
    shell(&site, "mv models away");
    bucket_when(&appliance, "models", "offline", "No such file");
    // As a download from before the loss does.
    let holder = fs::File::open(site.path("away")).unwrap();
    holder.lock().unwrap();
    shell(&site, "mv away/index.redb latest; mv away models");
    bucket_when(&appliance, "models", "offline", "index.redb is damaged or missing");
    shell(&site, "mv latest models/index.redb");
    assert!(bucket_when(&appliance, "models", "offline", "in use")["cure"].to_string().contains("downloads"));
    drop(holder);
    is_whole(&appliance, &api);
}

#[test]
fn a_witness_that_is_deleted_is_made_again_and_knows_an_older_copy() {
    let site = s3_site(&[]);
    let (appliance, _api) = fill(&site);
    let marks = |directory: std::path::PathBuf| {
        let names = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
        Vec::from_iter(names.filter(|name| name.to_string_lossy().starts_with("mark-")))
    };
    let witness = fs::read_dir(site.path("state/bucket_marks")).unwrap().next().unwrap().unwrap().path();
    for mistake in ["rm state/bucket_marks/*/*", "rm -r state/bucket_marks"] {
        shell(&site, mistake);
        wait_for("the mark", || (marks(witness.clone()) == marks(site.path("models/data"))).then_some(()));
    }
    appliance.stop();
    shell(&site, "rm -r models; mv backup models");
    bucket_when(&serve(&site), "models", "offline", STALE);
}

#[test]
fn each_mistake_is_noticed_without_a_request_and_can_be_undone() {
    let site = s3_site(&[]);
    let (appliance, api) = fill(&site);
    let keep = "cp models/index.redb latest";
    let put_back = "mv latest models/index.redb";
    for (mistake, cause, undo) in [
        ("mv models/index.redb latest".into(), "index.redb is damaged or missing", put_back),
        (format!("{keep}; cp backup/index.redb models/"), STALE, put_back),
        (format!("{keep}; truncate -s 8192 models/index.redb"), "index", put_back),
        (format!("{keep}; : >models/index.redb"), "index.redb is damaged", put_back),
        (format!("{keep}; cp -a backup/. models/"), STALE, put_back),
        ("mv models away".into(), "No such file", "mv away models"),
        ("mv models away; mkdir models".into(), "no longer holds", "mv -T away models"),
        ("mv models away; cp -a backup models".into(), STALE, "mv models copy; mv away models"),
        ("mv models/data away".into(), "data is damaged or missing", "mv away models/data"),
        ("mv models/data away; mkdir models/data".into(), "emptied", "mv -T away models/data"),
        ("mv models/bucket.json away".into(), "bucket.json is missing", "mv away models/bucket.json"),
    ] {
        shell(&site, &mistake);
        assert!(bucket_when(&appliance, "models", "offline", cause)["cure"].is_string());
        refuses_writes(&api);
        shell(&site, undo);
        is_whole(&appliance, &api);
    }
}

#[test]
fn no_write_is_acknowledged_after_a_mistake() {
    for mistake in [
        "rm -r models",
        "mv models away",
        "cp backup/index.redb models/",
        "truncate -s -4096 models/index.redb",
    ] {
        let site = s3_site(&[]);
        let (_appliance, api) = fill(&site);
        shell(&site, mistake);
        let answer = api.attempt("PUT /models/refused", &Headers::default(), b"refused").unwrap();
        assert!(answer.status >= 500, "{mistake}: {}", answer.status);
    }
}

#[test]
fn an_older_index_is_served_only_once_accepted_and_costs_no_body() {
    let site = s3_site(&[]);
    let (appliance, api) = fill(&site);
    refused(&site, "POST buckets/models/accept", NONE, (409, "", "not offline"));
    appliance.stop();
    shell(&site, "mv models/index.redb latest; cp backup/index.redb models/");
    let appliance = serve(&site);
    assert!(
        bucket_when(&appliance, "models", "offline", STALE)["cure"]
            .to_string()
            .contains("bucket accept models")
    );
    assert!(site.admin(&["bucket", "accept", "models"]).status.success());
    assert_eq!(api.get("early"), b"early");
    api.call("GET /models/late", &Headers::default()).expect(404, "NoSuchKey");
    wait_for("the sweep", || site.log().contains("1 files that its index does not name").then_some(()));

    shell(&site, "cp latest models/index.redb");
    bucket_when(&appliance, "models", "offline", STALE);
    done(&site, "POST buckets/models/accept", NONE);
    wait_for("the body's return", || (stored_bytes(&site) == LARGE.len() as u64).then_some(()));
    is_whole(&appliance, &api);
}

#[test]
fn a_directory_that_was_rolled_back_or_deleted_while_stopped_waits_to_be_accepted() {
    let site = s3_site(&[]);
    let (mut appliance, api) = fill(&site);
    appliance.stop();
    shell(&site, "cp -a models moved; rm -r models; mv moved models");
    appliance = serve(&site);
    is_whole(&appliance, &api);
    for (mistake, cause, status) in
        [("rm -r models; mv backup models", STALE, 200), ("rm -r models", "No such file", 404)]
    {
        appliance.stop();
        shell(&site, mistake);
        appliance = serve(&site);
        bucket_when(&appliance, "models", "offline", cause);
        refuses_writes(&api);
        assert_eq!(done(&site, "POST buckets/models/accept", NONE)["state"], "online");
        api.call("GET /models/early", &Headers::default()).expect(status, "");
    }
}

#[test]
fn a_body_that_is_deleted_or_shortened_is_reported_until_it_is_back_or_unwanted() {
    let site = s3_site(&[]);
    let (appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(LARGE.len()));
    api.put("key", LARGE);
    let (body, channel) = (bodies(&site).remove(0), peer.connect(&api));
    let name = body.file_name().unwrap().to_str().unwrap();
    fs::write(&body, "who").unwrap();
    let lent = peer.lend(&channel, LARGE.len());
    peer.request(&api, "GET /models/key", &lent).expect(500, "damaged");
    assert!(bucket_when(&appliance, "models", "online", name)["cure"].to_string().contains("restore"));
    fs::write(&body, LARGE).unwrap();
    bucket_when(&appliance, "models", "online", "");

    fs::remove_file(&body).unwrap();
    api.call("GET /models/key", &Headers::default()).expect(500, "No such file");
    bucket_when(&appliance, "models", "online", name);
    api.put("key", b"new");
    bucket_when(&appliance, "models", "online", "");
}
