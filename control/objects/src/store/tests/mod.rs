mod commits;
mod copies;
mod migration;
mod model;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::{self, File};
use std::time::Instant;

use super::*;

fn open(path: &Path, known: Option<Uuid>) -> Result<Arc<Bucket>, StoreError> {
    let expected = Expected { path, id: known, state_marker: None, is_accepted: false };
    Bucket::open(File::open(path).unwrap().into(), expected).map(Arc::new)
}

/// With a file, however small it is.
fn body(bucket: &Bucket, content: &[u8]) -> Sealed {
    bucket.file(draft(bucket, content).seal().unwrap()).unwrap()
}

fn draft(bucket: &Bucket, content: &[u8]) -> Draft {
    let mut draft = bucket.draft().unwrap();
    content.chunks(10_000).for_each(|chunk| draft.write(chunk).unwrap());
    draft
}

fn always(_: Option<&Summary>) -> Result<(), Infallible> {
    Ok(())
}

fn put(bucket: &Bucket, key: &str, content: &[u8]) {
    bucket.put(key, body(bucket, content), Vec::new(), always).unwrap().unwrap();
}

fn delete(bucket: &Bucket, key: &str) -> Pending<Vec<Result<bool, Infallible>>> {
    bucket.delete(vec![key.into()], |_, _| Ok(()))
}

fn get(bucket: &Bucket, key: &str) -> Option<Vec<u8>> {
    bucket.get(key).unwrap().as_mut().map(content)
}

/// Of the parts that `is_used` chooses by number.
fn complete(bucket: &Bucket, key: &str, id: &str, is_used: fn(u16) -> bool) {
    let assemble = move |_, parts: &Parts, _: Option<&Summary>| {
        let used = parts.iter().filter(|(number, _)| is_used(**number));
        let bodies = Vec::from_iter(used.map(|(_, part)| part.body));
        let summary =
            Summary { size: bodies.iter().map(|body| body.size).sum(), etag: "-".into(), modified: 0 };
        Ok::<_, Infallible>(Object { bodies, ..Object::described(summary, Vec::new()) })
    };
    bucket.complete_upload(key, id, assemble).wait().unwrap().unwrap().unwrap();
}

/// As a crash before its commit leaves it.
fn abandon(bucket: &Bucket, body: Sealed) {
    bucket.leases.keep(body.part.body.id);
}

fn content(reader: &mut Reader) -> Vec<u8> {
    let size = reader.object().summary.size;
    let (mut range, most) = (0..size, 1 + size as usize / 5);
    std::iter::from_fn(|| reader.next_chunk(&mut range, most).unwrap()).collect::<Vec<_>>().concat()
}

fn files(path: &Path) -> usize {
    let shards = fs::read_dir(path.join("data")).unwrap();
    shards.map(|shard| fs::read_dir(shard.unwrap().path()).map_or(0, Iterator::count)).sum()
}

fn upload() -> Upload {
    let (headers, tags) = Default::default();
    Upload { initiated: now(), active: 0, headers, tags, algorithm: None, is_composite: false }
}

#[test]
fn a_reader_keeps_its_version_and_nothing_else_stays() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    let id = bucket.begin_upload("key", upload()).unwrap();
    for (number, part) in [(1, "replaced"), (1, "one"), (2, "unused"), (3, "three")] {
        assert!(bucket.put_part("key", &id, number, body(&bucket, part.as_bytes())).unwrap());
    }
    complete(&bucket, "key", &id, |number| number != 2);
    assert!(!bucket.put_part("key", &id, 4, body(&bucket, b"late")).unwrap());
    assert_eq!(
        bucket.put("key", body(&bucket, b"refused"), Vec::new(), |old| Err(old.unwrap().size)).unwrap(),
        Err(8)
    );
    drop(body(&bucket, b"dropped"));
    assert_eq!(files(directory.path()), 2);

    let mut reader = bucket.get("key").unwrap().unwrap();
    put(&bucket, "key", b"new");
    assert_eq!(content(&mut reader), b"onethree");
    drop(reader);
    assert_eq!(
        (content(&mut bucket.get("key").unwrap().unwrap()), files(directory.path())),
        (b"new".to_vec(), 1)
    );
    let deleted = bucket.delete(vec!["absent".into(), "key".into()], |_, _| Ok::<_, Infallible>(()));
    assert_eq!(deleted.wait().unwrap(), [Ok(false), Ok(true)]);
    assert!(bucket.get("key").unwrap().is_none() && files(directory.path()) == 0);
}

#[test]
fn a_sweep_takes_what_a_crash_left_and_nothing_that_is_wanted() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    ["kept", "being read"].into_iter().for_each(|key| put(&bucket, key, key.as_bytes()));
    let id = bucket.begin_upload("key", upload()).unwrap();
    bucket.put_part("key", &id, 1, body(&bucket, b"a part")).unwrap();
    abandon(&bucket, body(&bucket, b"never named"));
    drop(bucket);

    let bucket = open(directory.path(), None).unwrap();
    let (mut reader, _under_way) = (bucket.get("being read").unwrap().unwrap(), body(&bucket, b""));
    delete(&bucket, "being read").wait().unwrap();
    assert_eq!((bucket.clone().sweep().unwrap().deleted, files(directory.path())), (1, 4));
    assert_eq!(content(&mut reader), b"being read");
    assert_eq!(content(&mut bucket.get("kept").unwrap().unwrap()), b"kept");
}

#[test]
fn a_directory_that_is_not_the_bucket_is_refused_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let (path, refusal) =
        (directory.path(), |known| open(directory.path(), known).err().unwrap().to_string());
    assert!(refusal(Some(Uuid::nil())).contains("no longer holds"));
    fs::write(path.join("index.redb"), "somebody's").unwrap();
    assert!(refusal(None).contains("not empty"));
    // As a crash while the bucket was being made leaves it.
    fs::write(path.join("bucket.json.new"), "").unwrap();
    let bucket = open(path, None).unwrap();
    put(&bucket, "key", b"content");
    assert!(refusal(None).contains("in use"));
    let id = bucket.id();
    drop(bucket);

    assert!(refusal(Some(Uuid::nil())).contains("no longer holds"));
    for (name, damaged, cause) in [
        ("bucket.json", Some(r#"{"format": 3}"#), "format 3"),
        ("bucket.json", Some("{"), "damaged"),
        ("bucket.json", None, "not empty"),
        ("index.redb", Some(""), "damaged"),
        ("index.redb", None, "index.redb"),
    ] {
        let whole = fs::read(path.join(name)).unwrap();
        damaged
            .map_or_else(|| fs::remove_file(path.join(name)), |text| fs::write(path.join(name), text))
            .unwrap();
        assert!(refusal(None).contains(cause), "{}", refusal(None));
        fs::write(path.join(name), whole).unwrap();
    }
    assert_eq!(content(&mut open(path, Some(id)).unwrap().get("key").unwrap().unwrap()), b"content");
}

#[test]
fn an_index_of_any_shorter_length_gives_errors_and_no_wrong_answer() {
    let directory = tempfile::tempdir().unwrap();
    let (path, keys) =
        (directory.path().join("index.redb"), Vec::from_iter((0..40).map(|key| format!("{key:0900}"))));
    let bucket = open(directory.path(), None).unwrap();
    keys.iter().for_each(|key| put(&bucket, key, b"content"));
    let as_killed = fs::read(&path).unwrap();
    drop(bucket);
    let (as_closed, data) = (fs::read(&path).unwrap(), File::open(directory.path().join("data")).unwrap());
    for whole in [as_killed, as_closed] {
        let lengths = (0..whole.len()).step_by(whole.len() / 4096 / 24 * 4096).chain([1, 400, 4096, 5000]);
        for (length, is_lengthened) in lengths.flat_map(|length| [(length, false), (length, true)]) {
            let mut cut = whole[..length].to_vec();
            cut.resize(if is_lengthened { whole.len() } else { length }, 0);
            fs::write(&path, cut).unwrap();
            if let Ok(bucket) = open(directory.path(), None) {
                assert!(keys.iter().all(|key| !matches!(bucket.get(key), Ok(None))), "{length}");
                _ = bucket.clone().sweep();
                // Or every later copy would be refused for its age.
                marks::Marker::new(data.try_clone().unwrap(), true).unwrap();
            }
            assert_eq!(files(directory.path()), keys.len(), "{length}");
        }
    }
}

#[test]
fn an_index_that_has_never_seen_a_bodys_run_only_sets_it_aside() {
    let (directory, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let path = directory.path();
    put(&open(path, None).unwrap(), "key", b"content");
    // As a bucket without marks is, whose index is older than its bodies.
    index::make(&File::open(other.path()).unwrap().into()).unwrap();
    fs::rename(other.path().join("index.redb"), path.join("index.redb")).unwrap();
    let marks = fs::read_dir(path.join("data")).unwrap().map(|entry| entry.unwrap().path());
    marks.filter(|mark| mark.is_file()).for_each(|mark| fs::remove_file(mark).unwrap());
    let bucket = open(path, None).unwrap();
    assert!(bucket.usage().objects == 0 && bucket.has_set_aside().unwrap());
    let aside = fs::read_dir(path.join("unnamed")).unwrap().next().unwrap().unwrap();
    assert_eq!(fs::read(aside.path()).unwrap(), b"content");
}

#[test]
fn a_failure_to_write_is_reported_until_a_probe_succeeds() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    let later = || Instant::now() + health::FAILURE_HOLD;
    let obstacles = ["00", "01"].map(|shard| directory.path().join("data").join(shard));
    obstacles.iter().for_each(|path| fs::write(path, "").unwrap());
    let start = Instant::now();
    assert!(bucket.check(start).unwrap().is_none() && bucket.try_file(b"").is_err());
    assert!(matches!(bucket.check(later()), Ok(Some(HealthIssue::Failing(_)))));
    assert!(matches!(bucket.check(start), Ok(Some(HealthIssue::Failing(_)))));
    assert_eq!((bucket.check(later()).unwrap(), files(directory.path())), (None, 0));
}

#[test]
fn a_commit_that_does_not_end_is_reported() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    let check = || bucket.check(Instant::now() + STALL).unwrap();
    let (during, pending) = commits::while_held_up(&bucket, || (check(), delete(&bucket, "key")));
    pending.wait().unwrap();
    assert_eq!((during, check()), (Some(HealthIssue::Stalled), None));
}

#[test]
fn pages_together_are_what_a_plain_walk_gives() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let bucket = open(directory.path(), None).unwrap();
    let mut text = |lengths| {
        String::from_iter((0..rng.usize(lengths)).map(|_| rng.choice(['a', '/', '\0', 'é']).unwrap()))
    };
    let keys = BTreeSet::from_iter((0..60).map(|_| text(1..5)));
    keys.iter().for_each(|key| put(&bucket, key, b""));
    for round in 0..500 {
        let (prefix, delimiter, most) = (text(0..3), text(0..3), 1 + round % 5);
        let rolled_up = keys.iter().filter_map(|key| {
            let rest = key.strip_prefix(&prefix)?;
            Some(match rest.split_once(&delimiter).filter(|_| !delimiter.is_empty()) {
                Some((head, _)) => format!("{prefix}{head}{delimiter}"),
                None => key.clone(),
            })
        });
        let (mut found, mut next) = (Vec::new(), Some(String::new()));
        while let Some(after) = next {
            let page =
                bucket.list(Query { prefix: &prefix, delimiter: &delimiter, after: &after, most }).unwrap();
            let names =
                BTreeSet::from_iter(page.entries.into_iter().map(|(key, _)| key).chain(page.prefixes));
            assert!(names.len() == most || page.next.is_none());
            found.extend(names);
            next = page.next;
        }
        assert_eq!(found, Vec::from_iter(BTreeSet::from_iter(rolled_up)), "{prefix:?} {delimiter:?}");
    }
}
