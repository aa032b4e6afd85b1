//! The library's uploads in parts, copies and listings.

use std::io::Write;
use std::time::{Duration, SystemTime};

use crc_fast::CrcAlgorithm::Crc64Nvme;
use rocewell::ErrorKind;
use rocewell::object::{Bucket, Entry, Listing, Options};

use crate::library::{connect, options};
use support::s3::*;

const PART: usize = 5 << 20;

fn in_small_parts(site: &Site, way: &str) -> Bucket {
    Bucket::connect(&bucket_url(site, way), &options().multipart_threshold(PART as u64).part_size(PART))
        .unwrap()
}

fn has_uploads(site: &Site) -> bool {
    api(site, "writer").call("GET /models?uploads=", &Headers::default()).ok().text().contains("<Upload>")
}

#[test]
fn a_long_put_or_copy_goes_in_parts_by_itself() {
    let site = s3_site(&[]);
    let (_appliance, data, api) = (serve(&site), random(2 * PART + 1), api(&site, "writer"));
    for way in ["rdma", "http"] {
        let bucket = in_small_parts(&site, way);
        assert!(!bucket.put_from("key", &data[..PART]).unwrap().etag.contains('-'));
        let put = bucket.put_from("key", &data).unwrap();
        assert_eq!((put.bytes, put.by_rdma, &put.etag[32..]), (data.len(), way == "rdma", "-3"));
        let object = bucket.stat("key").unwrap();
        assert_eq!((object.etag, object.crc64nvme), (put.etag, Some(crc_fast::checksum(Crc64Nvme, &data))));
        assert!(api.get("key") == data);
    }
    let described = Headers::default().with("x-amz-meta-step", 7).with("content-type", "text/plain");
    for length in [10, data.len()] {
        api.attempt("PUT /models/a%20%2B%3F", &described, &data[..length]).unwrap().ok();
        let copy = in_small_parts(&site, "rdma").copy("a +?", "copy").unwrap();
        assert_eq!((copy.size, copy.etag.contains('-')), (length as u64, length > PART));
        let answer = api.call("GET /models/copy", &Headers::default());
        assert_eq!([answer.header("x-amz-meta-step"), answer.header("content-type")], ["7", "text/plain"]);
        assert!(answer.body == data[..length]);
    }
    let bucket = connect(&site, "http");
    assert_eq!(bucket.copy("absent", "copy").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(bucket.copy_from("models/..", "key", "copy").unwrap_err().kind(), ErrorKind::InvalidInput);
    for wrong in [options().part_size(PART - 1), options().multipart_threshold(6 << 30)] {
        assert_eq!(
            Bucket::connect(&bucket_url(&site, "http"), &wrong).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert!(!has_uploads(&site));
}

#[test]
fn a_writer_stores_all_or_nothing() {
    let site = s3_site(&[]);
    let (_appliance, data, api) = (serve(&site), random(3 * PART + 9), api(&site, "writer"));
    let bucket = in_small_parts(&site, "rdma");
    for (length, piece) in [(0, 1), (100, 7), (PART, PART), (data.len(), 2 * PART + 1), (2 * PART, 1 << 20)] {
        let mut writer = bucket.writer("key").unwrap();
        data[..length].chunks(piece).for_each(|piece| writer.write_all(piece).unwrap());
        assert_eq!((writer.length(), writer.finish().unwrap().bytes), (length as u64, length));
        assert!(api.get("key") == data[..length]);
    }
    bucket.put_from("key", b"old").unwrap();
    let mut writer = bucket.writer("key").unwrap();
    writer.append(&data[..PART + 1]).unwrap();
    assert!(has_uploads(&site) && api.get("key") == b"old");
    drop(writer);
    assert!(!has_uploads(&site));

    done(&site, "POST buckets", json!({ "name": "small", "path": site.path("data/small"), "quota": "7MiB" }));
    let key = json!({ "id": "other", "buckets": { "small": "read-write", "models": "read" } });
    let key = done(&site, "POST access-keys", key);
    let options = Options::new("other", key["secret"].as_str().unwrap()).part_size(PART);
    let url = bucket_url(&site, "rdma").replace("models", "small");
    let small = Bucket::connect(&url, &options).unwrap();
    assert_eq!(small.copy_from("models", "key", "key").unwrap().size, 3);
    let mut writer = small.writer("key").unwrap();
    let errors =
        [writer.append(&data).unwrap_err(), writer.append(b"x").unwrap_err(), writer.finish().unwrap_err()];
    assert!(errors.iter().all(|error| error.to_string().contains("QuotaExceeded")), "{errors:?}");
    assert_eq!(small.size("key").unwrap(), 3);
}

#[test]
fn parts_come_in_any_order_and_none_may_be_missing() {
    let site = s3_site(&[]);
    let (_appliance, data, bucket) = (serve(&site), random(2 * PART + 1), connect(&site, "rdma"));
    let upload = bucket.multipart("key").unwrap();
    std::thread::scope(|scope| {
        for (number, part) in [3, 2, 1].into_iter().zip(data.chunks(PART).rev()) {
            let upload = &upload;
            scope.spawn(move || upload.put_part(number, part).unwrap());
        }
    });
    assert_eq!(upload.put_part(0, b"").unwrap_err().kind(), ErrorKind::InvalidInput);
    upload.complete().unwrap();
    let upload = bucket.multipart("key").unwrap();
    upload.put_part(2, b"last").unwrap();
    assert!(upload.complete().unwrap_err().to_string().contains("part 1 "));
    assert!(!has_uploads(&site) && api(&site, "reader").get("key") == data);
}

#[test]
fn a_listing_has_each_key_once_in_order_whatever_its_pages() {
    let site = s3_site(&[]);
    let (_appliance, bucket) = (serve(&site), connect(&site, "http"));
    let keys = [" \u{1}<&> ", "a +%é/1", "a +%é/b/1", "a +%é/b/2", "a +%é/c", "a +%é/d/", "z"];
    let etags = keys.map(|key| bucket.put_from(key, key.as_bytes()).unwrap().etag);
    let listed = |listing: Listing| Vec::from_iter(listing.map(|entry| entry.unwrap().key().to_owned()));
    for page in [1, 2, 1000] {
        assert_eq!(listed(bucket.list("").page_size(page)), keys);
        assert_eq!(listed(bucket.list("a").start_after(keys[2]).page_size(page)), keys[3..6]);
        let directory = bucket.list("a +%é/").delimiter("/").page_size(page);
        assert_eq!(listed(directory), [keys[1], "a +%é/b/", keys[4], keys[5]]);
    }
    assert!(bucket.list("absent").next().is_none());
    assert_eq!(bucket.list("a").delimiter("/").next().unwrap().unwrap(), Entry::Prefix("a +%é/".into()));
    let Some(Ok(Entry::Object(object))) = bucket.list("z").next() else { panic!("an object") };
    assert_eq!((object.size, &object.etag), (1, &etags[6]));
    for time in [object.modified, bucket.stat("z").unwrap().modified] {
        assert!(SystemTime::now().duration_since(time).unwrap() < Duration::from_secs(600));
    }
}

#[test]
fn a_get_that_is_tied_to_an_etag_never_reads_another_object() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    for way in ["rdma", "http"] {
        let (bucket, mut buffer) = (connect(&site, way), [0; 3]);
        let etag = bucket.put_from("key", b"older").unwrap().etag;
        assert_eq!(bucket.get_if_match("key", &etag, 0, &mut buffer).unwrap().bytes, 3);
        bucket.put_from("key", b"new").unwrap();
        for (offset, length) in [(0, 3), (0, 0), (3, 2), (4, 1)] {
            let refusal = bucket.get_if_match("key", &etag, offset, &mut buffer[..length]).unwrap_err();
            assert_eq!((refusal.kind(), &buffer), (ErrorKind::Changed, b"old"));
        }
        assert_eq!(
            bucket.get_if_match("key", "a\nb", 0, &mut buffer).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(bucket.uses_rdma(), way == "rdma");
    }
}
