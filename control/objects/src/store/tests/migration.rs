//! From format 1, with a crash at each step. `tests/fixtures` has a bucket that the released version wrote.

use redb::{Database, ReadableDatabase};

use super::super::migration::BODIES;
use super::*;

const UPLOAD_ID: &str = "0123456789abcdef0123456789abcdef";

fn label(format: u32) -> String {
    format!(r#"{{"format":{format},"id":"{}","created":5}}"#, Uuid::from_u128(9))
}

/// With the object `key`, a damaged one, and an upload of one part.
fn make_format_1(path: &Path) {
    fs::write(path.join(LABEL), label(1)).unwrap();
    let [object, part] = [(1, "old"), (2, "a part")].map(|(id, content)| {
        let (id, size) = (Uuid::from_u128(id), content.len());
        fs::create_dir_all(path.join(bodies::path_of(id)).parent().unwrap()).unwrap();
        fs::write(path.join(bodies::path_of(id)), content).unwrap();
        format!(r#"{{"id":"{id}","size":{size}}}"#)
    });
    let summary = r#"{"size":3,"etag":"e","modified":1}"#;
    let object =
        format!(r#"{{"summary":{summary},"checksum":null,"headers":[],"bodies":[{object}],"upload":null}}"#);
    let upload = r#"{"initiated":1,"headers":[],"algorithm":null,"is_composite":false}"#;
    let part =
        format!(r#"{{"body":{part},"etag":"e","checksum":{{"algorithm":"crc32","value":""}},"modified":1}}"#);
    let database = Database::create(path.join(INDEX)).unwrap();
    let transaction = database.begin_write().unwrap();
    for (table, key, record) in [
        (index::SUMMARIES, b"key".to_vec(), summary),
        (index::SUMMARIES, b"damaged".to_vec(), "{"),
        (index::OBJECTS, b"key".to_vec(), &object),
        (index::UPLOADS, uploads::upload_key("unfinished", UPLOAD_ID), upload),
        (index::PARTS, uploads::part_key(UPLOAD_ID, 1), &part),
    ] {
        transaction.open_table(table).unwrap().insert(&key[..], record.as_bytes()).unwrap();
    }
    [1, 2].into_iter().for_each(|id| drop(transaction.open_table(BODIES).unwrap().insert(id, ()).unwrap()));
    transaction.commit().unwrap();
}

#[test]
fn a_bucket_of_format_1_opens_whole_from_each_step_of_its_migration() {
    let steps: [fn(&Path); 4] = [
        |_| {},
        |path| fs::write(path.join("bucket.json.new"), "{").unwrap(),
        |path| fs::write(path.join(LABEL), label(2)).unwrap(),
        // Not a crash: an older label was put back.
        |path| {
            drop(open(path, None).unwrap());
            fs::write(path.join(LABEL), label(1)).unwrap();
        },
    ];
    for step in steps {
        let (directory, start) = (tempfile::tempdir().unwrap(), now());
        let path = directory.path();
        make_format_1(path);
        step(path);
        let bucket = open(path, Some(Uuid::from_u128(9))).unwrap();
        assert_eq!(fs::read_to_string(path.join(LABEL)).unwrap(), label(2));
        assert_eq!(bucket.usage(), BucketUsage { objects: 2, bytes: 3, uploads: 1, upload_bytes: 6 });
        assert!(bucket.upload("unfinished", UPLOAD_ID).unwrap().unwrap().active >= start);
        assert_eq!(bucket.clone().sweep().unwrap(), Swept::default());
        complete(&bucket, "unfinished", UPLOAD_ID, |_| true);
        assert_eq!(["key", "unfinished"].map(|key| get(&bucket, key).unwrap()), [&b"old"[..], b"a part"]);
        delete(&bucket, "key").wait().unwrap();
        assert_eq!(files(path), 1);
        drop(bucket);
        let index = Database::open(path.join(INDEX)).unwrap();
        assert!(index.begin_read().unwrap().open_table(BODIES).is_err(), "format 1's reader would go on");
    }
}

#[test]
fn one_that_is_refused_stays_of_format_1() {
    let directory = tempfile::tempdir().unwrap();
    make_format_1(directory.path());
    fs::write(directory.path().join("data/mark-0000000000000001-1"), "").unwrap();
    assert!(matches!(open(directory.path(), None), Err(StoreError::Stale)));
    assert_eq!(fs::read_to_string(directory.path().join(LABEL)).unwrap(), label(1));
}
