//! What the API has for every kind, for snapshots and clones.

use crate::common::*;

#[test]
fn a_snapshot_is_put_once_labelled_and_told_from_its_namesakes() {
    with_pool(Kind::Xfs, |site, _| {
        let (name, body) = (format!("snapshots/{}", "s".repeat(128)), json!({ "volume": "db" }));
        let put = |headers: &[&str], body: &Value| send_with(site, &format!("PUT {name}"), headers, body);
        let post = |volume: &str| json!({ "name": "s".repeat(128), "volume": volume });
        create(site, "db", MIB);
        create(site, "other", MIB);
        let mut statuses = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(|| put(&[], &body).status)).map(|it| it.join().unwrap())
        });
        statuses.sort();
        assert_eq!(statuses, [200, 200, 201]);
        let (answer, first) = (get(site, &name), etag(site, &name));
        assert_eq!(put(&[], &answer).body, answer);
        expect_refusal(site, "POST snapshots", post("db"), "exists", "exists already");
        expect_refusal(site, "POST snapshots", post("other"), "clash", "volume");
        expect_refusal(site, &format!("PUT {name}"), post("other"), "clash", "volume");

        let (stale, labelled) =
            (format!("If-Match: {first}"), merged(&answer, json!({ "labels": { "a": "b" } })));
        assert_eq!([put(&[&stale], &labelled).status, put(&[&stale], &answer).status], [200, 412]);
        let listed = ["label=a=b&volume=db&pool=p", "label=a=c", "volume=other"];
        assert_eq!(listed.map(|query| length(&get(site, &format!("snapshots?{query}")))), [1, 0, 0]);
        assert_eq!(send_with(site, &format!("DELETE {name}"), &[&stale], &NONE).status, 412);
        delete(site, &name);
        assert_eq!(get(site, "audit?limit=1")[0]["changes"][0]["old"]["labels"], json!({ "a": "b" }));
        let again = put(&[], &answer);
        assert!(again.status == 201 && again.etag != Some(first), "{again:?}");

        delete(site, "volumes/db");
        create(site, "db", MIB);
        expect_refusal(site, &format!("PUT {name}"), body.clone(), "clash", "earlier volume");
        assert_eq!(put(&[], &again.body).status, 200);
    });
}

#[test]
fn a_clone_can_be_repeated_and_declared_after_its_source_has_gone() {
    with_pool(Kind::Xfs, |site, _| {
        done(site, "PUT volumes/db", json!({ "size": MIB, "block_size": 512 }));
        snapshot(site, "s", "db");
        let clone = json!({ "name": "copy", "from_snapshot": "s" });
        let made = done(site, "PUT volumes/copy", clone.clone());
        delete(site, "snapshots/s");
        let tag = etag(site, "volumes/copy");
        for body in [&clone, &made, &json!({})] {
            let answer = send_with(site, "PUT volumes/copy", &[], body);
            assert_eq!((answer.status, answer.etag.as_ref()), (200, Some(&tag)), "{body}: {}", answer.text);
        }
        expect_refusal(site, "POST volumes", clone, "exists", "exists already");
        expect_refusal(
            site,
            "POST volumes",
            json!({ "name": "copy", "size": MIB }),
            "clash",
            "from_snapshot",
        );
        expect_refusal(site, "PUT volumes/copy", json!({ "from_snapshot": "t" }), "clash", "from_snapshot");

        fs::write(site.path("rocewell.toml"), send_with(site, "GET config", &[], &NONE).text).unwrap();
        done(site, "POST reload", NONE);
        let declared = get(site, "volumes/copy");
        assert_eq!(
            json!([declared["owner"], declared["state"], declared["uuid"]]),
            json!(["file", "online", made["uuid"]])
        );
    });
}

#[test]
fn a_reload_gives_no_file_the_space_that_a_pool_has_promised() {
    with_pool(Kind::Xfs, |site, _| {
        let most = get(site, "pools/p")["available"].as_u64().unwrap() * 3 / 4 / MIB * MIB;
        create(site, "kept", most);
        delete(site, "volumes/kept?keep_data=true");
        let file = |size: u64| {
            format!("[[volume]]\nname = 'f'\nbackend = 'file'\npath = 'data/f.img'\nsize = {size}\n")
        };
        for size in [MIB, 2 * MIB] {
            configure(site, &[DIRECT_LISTENER, &pool("p"), &file(most)]);
            expect_refusal(site, "POST reload", NONE, "no_space", "volume \"f\" does not fit");
            configure(site, &[DIRECT_LISTENER, &pool("p"), &file(size)]);
            done(site, "POST reload", NONE);
            assert_eq!(get(site, "volumes/f")["size"], size);
        }
    });
}
