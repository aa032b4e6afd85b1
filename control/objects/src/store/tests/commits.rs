//! Changes that share a commit, and the quota.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use super::*;

/// All that `submit` asks for waits for one commit.
pub fn while_held_up<T>(bucket: &Bucket, submit: impl FnOnce() -> T) -> T {
    let ((begin, begun), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
    let holder = bucket.submit(bucket.claim(), move |_| {
        begin.send(()).unwrap();
        _ = resumed.recv();
        Ok(())
    });
    begun.recv().unwrap();
    let submitted = submit();
    drop(resume);
    holder.wait().unwrap();
    submitted
}

fn new(bucket: &Bucket, content: &[u8]) -> NewObject {
    draft(bucket, content).seal().unwrap().into_object(Vec::new(), Vec::new())
}

fn if_absent(old: Option<&Summary>) -> Result<(), u64> {
    old.map_or(Ok(()), |old| Err(old.size))
}

#[test]
fn those_who_wait_share_one_commit_and_are_judged_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    let before = bucket.index.commits().unwrap();
    let create = |content| bucket.store("key", new(&bucket, content), if_absent);
    let (first, second, deleted, third) =
        while_held_up(&bucket, || (create(b"1"), create(b"22"), delete(&bucket, "key"), create(b"333")));
    assert_eq!([first, second, third].map(|each| each.wait().unwrap()), [Ok(()), Err(1), Ok(())]);
    assert_eq!(deleted.wait().unwrap(), [Ok(true)]);
    assert_eq!((bucket.index.commits().unwrap() - before, files(directory.path())), (1, 0));
    assert_eq!(get(&bucket, "key").unwrap(), b"333");
}

#[test]
fn a_change_that_fails_halfway_is_undone_alone() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    put(&bucket, "victim", b"kept");
    let large = [7; 20_000];
    let (before, failed, after) = while_held_up(&bucket, || {
        let before = bucket.store("before", new(&bucket, &large), if_absent);
        let failed = bucket.submit(bucket.claim(), |change| {
            change.set_object("victim", None)?;
            Err::<(), _>(StoreError::Damaged("a record"))
        });
        (before, failed, bucket.store("after", new(&bucket, &large), if_absent))
    });
    assert!(matches!(failed.wait(), Err(StoreError::Damaged(_))));
    assert_eq!([before, after].map(|each| each.wait().unwrap()), [Ok(()); 2]);
    assert_eq!(
        ["before", "victim", "after"].map(|key| get(&bucket, key).unwrap()),
        [&large[..], b"kept", &large]
    );
    assert_eq!((bucket.usage().objects, files(directory.path())), (3, 3));
}

#[test]
fn nothing_in_a_commit_that_fails_is_acknowledged_and_no_file_of_it_is_deleted() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    put(&bucket, "key", b"old");
    put(&bucket, "cached", b"");
    assert!(get(&bucket, "cached").is_some() && bucket.get_cached("cached").is_some());
    let label = directory.path().join(LABEL);
    let (replaced, refused, _mistake) = while_held_up(&bucket, || {
        let replaced = bucket.store("key", new(&bucket, &[7; 20_000]), always);
        let refused = bucket.store("key", new(&bucket, b""), if_absent);
        (replaced, refused, bucket.submit(bucket.claim(), move |_| Ok(fs::remove_file(&label))))
    });
    assert!(matches!(
        (replaced.wait(), refused.wait()),
        (Err(StoreError::Lost(_)), Err(StoreError::Lost(_)))
    ));
    assert!(bucket.get_cached("cached").is_none());
    assert_eq!(files(directory.path()), 3);
}

#[test]
fn a_quota_counts_parts_and_bodies_in_flight_and_never_stops_a_delete() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    bucket.set_quota(Some(100));
    put(&bucket, "key", &[0; 40]);
    let id = bucket.begin_upload("upload", upload()).unwrap();
    bucket.put_part("upload", &id, 1, body(&bucket, &[0; 30])).unwrap();
    let mut in_flight = bucket.draft().unwrap();
    in_flight.expect(20).unwrap();
    let refusal = bucket.draft().unwrap().write(&[0; 11]);
    assert!(matches!(refusal, Err(StoreError::OverQuota { quota: 100, used: 90, wanted: 11 })));
    let filled = bucket.draft().unwrap().seal_filled::<StoreError>(11, |_| unreachable!());
    assert!(matches!(filled, Err(StoreError::OverQuota { .. })));
    put(&bucket, "exact", &[0; 10]);
    drop(in_flight);

    let [fits, late] = [(); 2].map(|()| new(&bucket, &[0; 10]));
    bucket.set_quota(Some(95));
    let [fits, late] = while_held_up(&bucket, || {
        [("fits", fits), ("late", late)].map(|(key, new)| bucket.store(key, new, always))
    });
    assert!(matches!((fits.wait(), late.wait()), (Ok(_), Err(StoreError::OverQuota { used: 90, .. }))));

    bucket.set_quota(Some(1));
    complete(&bucket, "upload", &id, |_| true);
    delete(&bucket, "key").wait().unwrap();
    assert_eq!(bucket.usage(), BucketUsage { objects: 3, bytes: 50, uploads: 0, upload_bytes: 0 });
    assert_eq!(bucket.check(Instant::now()).unwrap(), None);
    bucket.set_quota(Some(100));
    assert!(bucket.require_quota(50).is_ok() && bucket.require_quota(51).is_err());
}

#[test]
fn a_bucket_closes_only_while_it_is_empty_and_then_takes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    let store = || bucket.store("key", new(&bucket, b"x"), always);
    let (stored, too_early, deleted, closure, too_late) = while_held_up(&bucket, || {
        (store(), bucket.close_if_empty(), delete(&bucket, "key"), bucket.close_if_empty(), store())
    });
    assert!(stored.wait().is_ok() && too_early.wait().unwrap().is_none() && deleted.wait().is_ok());
    let closure = closure.wait().unwrap().unwrap();
    assert!(matches!(too_late.wait(), Err(StoreError::Closed)));
    drop(closure);
    bucket.begin_upload("key", upload()).unwrap();
    let under_way = draft(&bucket, &[0; 20_000]);
    bucket.close_if_empty().wait().unwrap().unwrap().keep();
    assert!(matches!(under_way.seal(), Err(StoreError::Closed)));
    assert!(matches!(store().wait(), Err(StoreError::Closed)));
}

#[test]
fn readers_and_copies_never_lose_a_body_or_go_back_while_it_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    let is_over = AtomicBool::new(false);
    put(&bucket, "key", &[0]);
    std::thread::scope(|scope| {
        for name in ["a", "b"] {
            let (bucket, is_over) = (&bucket, &is_over);
            scope.spawn(move || {
                let mut latest = 0;
                while !is_over.load(Ordering::Relaxed) {
                    let copy =
                        bucket.share_object(&bucket.get("key").unwrap().unwrap(), name).unwrap().unwrap();
                    bucket.store(name, copy, always).wait().unwrap().unwrap();
                    let version = get(bucket, name).unwrap()[0];
                    assert!(version >= std::mem::replace(&mut latest, version));
                }
            });
        }
        let is_seen = (1..=100).all(|version| {
            put(&bucket, "key", &[version]);
            get(&bucket, "key") == Some(vec![version])
        });
        is_over.store(true, Ordering::Relaxed);
        assert!(is_seen);
    });
    ["key", "a", "b"].into_iter().for_each(|key| drop(delete(&bucket, key).wait().unwrap()));
    assert_eq!(files(directory.path()), 0);
}

#[test]
fn a_commit_that_finds_the_disk_full_is_split_only_if_it_has_not_happened() {
    let mut outcomes = BTreeSet::new();
    for good_syncs in 0..4 {
        let directory = tempfile::tempdir().unwrap();
        let bucket = open(directory.path(), None).unwrap();
        put(&bucket, "old", b"old");
        let (before, full_syncs) = (bucket.index.commits().unwrap(), &bucket.index.file.full_syncs);
        let (stored, deleted) = while_held_up(&bucket, || {
            *full_syncs.lock().unwrap() = Vec::from_iter((0..=good_syncs).map(|sync| sync == 0));
            (bucket.store("new", new(&bucket, &[7; 20_000]), if_absent), delete(&bucket, "old"))
        });
        let answers = (stored.wait().map_err(|it| it.is_full()), deleted.wait().map_err(|it| it.is_full()));
        full_syncs.lock().unwrap().clear();
        let is_in_doubt = answers == (Err(true), Err(true));
        assert!(is_in_doubt || answers == (Ok(Ok(())), Ok(vec![Ok(true)])), "{answers:?}");
        assert!(get(&bucket, "new") == Some(vec![7; 20_000]) && get(&bucket, "old").is_none());
        assert_eq!((bucket.usage().bytes, files(directory.path())), (20_000, 1 + usize::from(is_in_doubt)));
        outcomes.insert((is_in_doubt, bucket.index.commits().unwrap() - before));
    }
    // Split in two; and failed at the sync that follows the commit's last write.
    assert!(outcomes.contains(&(false, 2)) && outcomes.contains(&(true, 1)), "{outcomes:?}");
}

#[test]
fn a_condition_sees_a_setting_that_was_changed_just_before_it() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    put(&bucket, "key", b"");
    let own = bucket.clone();
    let (set, deleted) = while_held_up(&bucket, || {
        let set = bucket.set_setting("rules", Some("new".into()));
        (set, bucket.delete(vec!["key".into()], move |_, _| Err(own.setting("rules"))))
    });
    assert_eq!((set.wait().is_ok(), deleted.wait().unwrap()), (true, vec![Err(Some("new".into()))]));
}
