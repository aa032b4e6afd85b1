//! Making and deleting buckets.

use std::fs;

use support::s3::*;

fn create(site: &Site, query: &str) -> Value {
    done(site, &format!("POST buckets{query}"), json!({ "name": "logs", "path": "logs" }))
}

/// A new key, with every right in `logs`.
fn client(site: &Site) -> Api {
    send(site, "DELETE access-keys/app", NONE);
    let key = done(site, "POST access-keys", json!({ "id": "app", "buckets": { "logs": "read-write" } }));
    Api { secret: key["secret"].as_str().unwrap().to_owned().leak(), ..api(site, "app") }
}

/// One that is large enough to have a file.
fn create_with_object(site: &Site) {
    create(site, "");
    client(site).attempt("PUT /logs/key", &Headers::default(), &[7; 20_000]).unwrap().ok();
}

#[track_caller]
fn expect_object(site: &Site, status: u16) {
    client(site).call("GET /logs/key", &Headers::default()).expect(status, "");
}

#[test]
fn old_objects_return_only_when_asked_for_and_not_after_a_purge() {
    let site = s3_site(&[]);
    let (_appliance, logs) = (serve(&site), json!({ "name": "logs", "path": "logs" }));
    refused(&site, "POST buckets?existing=true", logs.clone(), (400, "path", "No such file"));
    create_with_object(&site);
    done(&site, "DELETE buckets/logs", NONE);
    refused(&site, "POST buckets", logs, (409, "path", "--existing"));
    refused(&site, "POST buckets", json!({ "name": "other", "path": "logs" }), (409, "path", "--existing"));
    assert!(site.admin(&["bucket", "create", "logs", "--existing"]).status.success());
    expect_object(&site, 200);

    assert!(site.admin(&["bucket", "delete", "logs", "--delete-objects"]).status.success());
    assert!(!site.path("data/logs").exists());
    assert_eq!(fs::read_dir(site.path("state/bucket_marks")).unwrap().count(), 1);
    create(&site, "");
    expect_object(&site, 404);
    refused(&site, "DELETE buckets/models?delete_objects=true", NONE, (409, "", "config file"));
}

#[test]
fn a_purge_deletes_its_own_bucket_even_if_damaged_and_nothing_else() {
    let site = s3_site(&[]);
    let (appliance, purge) = (serve(&site), "DELETE buckets/logs?delete_objects=true");
    create_with_object(&site);
    shell(&site, "mv data/logs away; cp -a models data/logs");
    bucket_when(&appliance, "logs", "offline", "no longer holds");
    refused(&site, purge, NONE, (409, "delete_objects", "nothing is deleted"));
    shell(
        &site,
        "test -s data/logs/index.redb; mv data/logs other; : >away/index.redb; echo mine >away/notes
         ln -s ../../../other away/data/link; mv away data/logs",
    );
    done(&site, purge, NONE);
    shell(&site, "test \"$(ls data/logs)\" = notes -a -s other/index.redb");
}

/// Each script leaves what a kill between two steps does.
#[test]
fn a_creation_or_a_purge_that_is_cut_short_is_all_or_nothing() {
    let site = s3_site(&[]);
    let mut appliance = serve(&site);
    let (unnamed, condemned) = ("mv bucket.json bucket.json.new", "mv bucket.json bucket.json.purged");
    for (has_object, is_saved, script, stays) in [
        (false, false, &*format!("{unnamed}; rm data/*"), false),
        (false, true, unnamed, true),
        (true, true, condemned, false),
        (true, true, &format!("{condemned}; rm -r index.redb data/00"), false),
        (true, false, &format!("{condemned}; rm -r index.redb data"), false),
    ] {
        if has_object {
            create_with_object(&site)
        } else {
            drop(create(&site, ""))
        }
        if !is_saved {
            done(&site, "DELETE buckets/logs", NONE);
        }
        appliance.stop();
        shell(&site, &format!("cd data/logs; {script}"));
        appliance = serve(&site);
        appliance.status_when("the outcome", |status| length(&status["buckets"]) == 1 + usize::from(stays));
        if !stays {
            wait_for("the directory to go", || (!is_saved || !site.path("data/logs").exists()).then_some(()));
            create(&site, "");
        }
        expect_object(&site, 404);
        done(&site, "DELETE buckets/logs?delete_objects=true", NONE);
    }
}

#[test]
fn control_may_be_killed_while_it_purges() {
    let site = s3_site(&[]);
    let appliance = serve(&site);
    create_with_object(&site);
    (0..5000).for_each(|name| fs::write(site.path(&format!("data/logs/data/00/{name}")), "").unwrap());
    let control = appliance.pid("control");
    std::thread::scope(|scope| {
        scope.spawn(|| site.admin(&["bucket", "delete", "logs", "--delete-objects"]));
        wait_for("the decision", || (!site.path("data/logs/bucket.json").exists()).then_some(()));
        signal(control, Signal::KILL);
    });
    appliance.status_when("the bucket to go", |status| {
        status["processes"]["control"] != control && length(&status["buckets"]) == 1
    });
    create(&site, "");
    expect_object(&site, 404);
}

#[test]
fn a_creation_that_cannot_be_saved_leaves_nothing() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    fs::create_dir(site.path("state/state.json.new")).unwrap();
    refused(&site, "POST buckets", json!({ "name": "logs", "path": "logs" }), (500, "", "cannot save"));
    assert!(!site.path("data/logs").exists());
}
