//! How objects are kept: small ones in the index, copies without new bytes, and all within the quota.

use std::os::unix::fs::MetadataExt;

use support::s3::*;

const PART: usize = 5 << 20;

fn between<'a>(text: &'a str, element: &str) -> &'a str {
    text.split_once(&format!("<{element}>")).unwrap().1.split_once('<').unwrap().0
}

fn from(source: &str) -> Headers {
    Headers::default().with("x-amz-copy-source", source)
}

/// `send` is given each part's position and its request, and returns its ETag. So does this, of the object.
fn upload(api: &Api, path: &str, parts: usize, send: impl Fn(usize, &str) -> String) -> String {
    let begun = api.call(&format!("POST {path}?uploads="), &Headers::default()).ok();
    let id = between(begun.text(), "UploadId");
    let listed = String::from_iter((1..=parts).map(|number| {
        let etag = send(number - 1, &format!("PUT {path}?partNumber={number}&uploadId={id}"));
        format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>")
    }));
    let list = format!("<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>");
    let completed = api.attempt(&format!("POST {path}?uploadId={id}"), &Headers::default(), list.as_bytes());
    between(completed.unwrap().ok().text(), "ETag").to_owned()
}

/// Of both buckets, with a file that has several links counted once.
fn space(site: &Site) -> usize {
    let within = |path| std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = bodies(site).into_iter().chain(within(site.path("other/data")).flat_map(within));
    let sizes = files.filter_map(|file| file.metadata().ok()).map(|file| (file.ino(), file.len() as usize));
    std::collections::BTreeMap::from_iter(sizes).values().sum()
}

#[test]
fn copies_take_no_space_and_outlive_their_sources_and_a_kill() {
    let site = s3_site(&["[[bucket]]\nname = 'other'\npath = 'other'\n"]);
    rewrite(&site, |text| text.replace("= 'read-write'", "= 'read-write'\nbuckets.other = 'read-write'"));
    let (appliance, api, none) = (serve(&site), api(&site, "writer"), Headers::default());
    let content = random(PART + (1 << 20));
    let parts = Vec::from_iter(content.chunks(PART));
    api.put("plain", &content);
    let etag = upload(&api, "/models/parts", 2, |position, request| {
        api.attempt(request, &none, parts[position]).unwrap().ok().header("etag").to_owned()
    });
    let mut copies = Vec::new();
    for (source, bucket) in [("plain", "models"), ("plain", "other"), ("parts", "models"), ("parts", "other")]
    {
        let [whole, by_parts] = ["whole", "by-parts"].map(|way| format!("/{bucket}/{source}-{way}"));
        let source = from(&format!("models/{source}"));
        api.call(&format!("PUT {whole}"), &source).expect(200, "<ETag>");
        let copied = upload(&api, &by_parts, 2, |position, request| {
            let range = format!("bytes={}-{}", position * PART, position * PART + parts[position].len() - 1);
            let answer = api.call(request, &source.clone().with("x-amz-copy-source-range", range)).ok();
            between(answer.text(), "ETag").to_owned()
        });
        assert_eq!(copied, etag);
        copies.extend([whole, by_parts]);
    }
    assert_eq!(space(&site), 2 * content.len());
    for source in ["plain", "parts"] {
        api.call(&format!("DELETE /models/{source}"), &none).expect(204, "");
    }
    ["dataplane", "control", "supervisor"]
        .map(|each| appliance.pid(each))
        .into_iter()
        .for_each(|pid| signal(pid, Signal::KILL));
    drop(appliance);

    let _appliance = serve(&site);
    let mut peer = soft_peer(8);
    let channel = peer.connect(&api);
    let lent = peer.lend(&channel, 8).with("range", format!("bytes={}-{}", PART - 4, PART + 3));
    for copy in copies {
        assert!(api.call(&format!("GET {copy}"), &none).ok().body == content, "{copy}");
        peer.request(&api, &format!("GET {copy}"), &lent).expect(206, "");
        assert_eq!(peer.memory(8).to_vec(), content[PART - 4..PART + 4]);
        api.call(&format!("DELETE {copy}"), &none).expect(204, "");
    }
    wait_for("the space", || (space(&site) == 0).then_some(()));
}

#[test]
fn a_small_object_has_no_file_whether_it_comes_by_http_or_by_rdma() {
    const MOST: usize = 16 << 10;
    let site = s3_site(&[]);
    let (_appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(MOST + 1));
    let channel = peer.connect(&api);
    for (size, files) in [(1, 0), (MOST, 0), (MOST + 1, 2)] {
        let [by_http, by_rdma] = [(); 2].map(|()| random(size));
        api.put("by-http", &by_http);
        peer.put_by_session(&api, "by-rdma", &by_rdma);
        assert_eq!(bodies(&site).len(), files);
        let lent = peer.lend(&channel, size);
        peer.request(&api, "GET /models/by-http", &lent).ok();
        assert!(peer.memory(size).to_vec() == by_http && api.get("by-rdma") == by_rdma, "{size}");
    }
}

#[test]
fn a_quota_refuses_every_way_of_storing_and_changes_live() {
    let site = s3_site(&[]);
    rewrite(&site, |text| text.replace("path = 'models'", "path = 'models'\nquota = '1MiB'"));
    let (_appliance, api, mut peer) = (serve(&site), api(&site, "writer"), soft_peer(1));
    let (none, half, channel) = (Headers::default(), random(1 << 19), peer.connect(&api));
    api.put("key", &half);
    let begun = api.call("POST /models/unfinished?uploads=", &none).ok();
    let part =
        |number| format!("unfinished?partNumber={number}&uploadId={}", between(begun.text(), "UploadId"));
    api.put(&part(1), &half);

    let refusals = [
        api.attempt("PUT /models/more", &none, b"x").unwrap(),
        api.attempt(&format!("PUT /models/{}", part(2)), &none, b"x").unwrap(),
        api.call("PUT /models/more", &from("models/key")),
        api.call(&format!("PUT /models/{}", part(2)), &from("models/key")),
        api.call("PUT /models/more", &peer.lend(&channel, 1)),
    ];
    refusals.into_iter().for_each(|refusal| drop(refusal.expect(403, "QuotaExceeded")));
    api.call("PUT /models/key", &from("models/key").with("x-amz-metadata-directive", "REPLACE")).ok();

    rewrite(&site, |text| text.replace("'1MiB'", "'2MiB'"));
    done(&site, "POST reload", NONE);
    peer.put_by_session(&api, "more", b"x");
    rewrite(&site, |text| text.replace("'2MiB'", "'1MiB'"));
    done(&site, "POST reload", NONE);
    api.call("DELETE /models/key", &none).expect(204, "");
    api.put("again", &half[1..]);
}

#[test]
fn a_copy_onto_itself_never_undoes_a_put() {
    let site = s3_site(&[]);
    let (_appliance, api) = (serve(&site), api(&site, "writer"));
    let itself = from("models/key").with("x-amz-metadata-directive", "REPLACE");
    api.put("key", &[0]);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for version in 1..=50 {
                api.put("key", &[version]);
                assert_eq!(api.get("key"), [version]);
            }
        });
        while !writer.is_finished() {
            assert!([200, 503].contains(&api.call("PUT /models/key", &itself).status));
        }
    });
}

#[test]
fn a_lifecycle_filter_with_stray_text_is_refused() {
    let site = s3_site(&[]);
    rewrite(&site, |text| text.replace("'read-write'", "'manage'"));
    let (_appliance, api) = (serve(&site), api(&site, "writer"));
    for (filter, status) in [
        ("<Filter>tmp/</Filter>", 400),
        ("<Filter><And>tmp/</And></Filter>", 400),
        ("<Filter><Prefix/>tmp/</Filter>", 400),
        ("<Filter>tmp/<Prefix></Prefix></Filter>", 400),
        ("<Filter>\r\n <Prefix>tmp/></Prefix>\r\n</Filter>", 200),
    ] {
        let rules = format!(
            "<LifecycleConfiguration><Rule>{filter}<Status>Enabled</Status><Expiration><Days>1</Days></Expiration>\
             </Rule></LifecycleConfiguration>"
        );
        let answer = api.attempt("PUT /models?lifecycle=", &Headers::default(), rules.as_bytes()).unwrap();
        answer.expect(status, if status == 400 { "outside a field" } else { "" });
    }
}
