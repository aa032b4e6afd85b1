//! Ranges that share a file.

use super::*;
use crate::digest::{Algorithm, Digester};

const MIB: u64 = 1 << 20;

#[test]
fn ranges_have_their_own_digests_and_keep_one_file_which_the_quota_counts() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [own, other] = directories.each_ref().map(|directory| open(directory.path(), None).unwrap());
    let whole = Vec::from_iter((0..3 * MIB).map(|offset| (offset % 251) as u8));
    put(&own, "source", &whole);
    let mut source = own.get("source").unwrap().unwrap();
    assert!(own.share_range(&mut source, 0..MIB - 1, None).unwrap().is_none());
    other.set_quota(Some(2 * MIB));
    assert!(other.share_range(&mut source, 0..MIB, None).unwrap().is_none());
    other.set_quota(Some(3 * MIB));
    for bucket in [&own, &other] {
        let id = bucket.begin_upload("copy", upload()).unwrap();
        for (number, range) in [(1, 2 * MIB..3 * MIB), (2, 1..MIB + 2)] {
            let mut digester = Digester::new(Algorithm::Sha1);
            digester.update(&whole[range.start as usize..range.end as usize]);
            let part = bucket.share_range(&mut source, range, Some(Algorithm::Sha1)).unwrap().unwrap();
            let digests = digester.finish();
            assert_eq!((&part.part.etag, &part.part.checksum), (&digests.etag, &digests.checksum));
            bucket.put_part("copy", &id, number, part).unwrap();
        }
        complete(bucket, "copy", &id, |_| true);
    }
    drop(source);
    delete(&own, "source").wait().unwrap();
    let expected = [&whole[2 * MIB as usize..], &whole[1..MIB as usize + 2]].concat();
    for (bucket, directory) in [&own, &other].into_iter().zip(&directories) {
        let mut copy = bucket.get("copy").unwrap().unwrap();
        assert!(content(&mut copy) == expected);
        assert_eq!(copy.next_extent(&mut (MIB + 5..MIB + 9)).unwrap().unwrap().1, 6..10);
        assert!(bucket.share_range(&mut copy, 1..2 * MIB, None).unwrap().is_none());
        bucket.set_quota(None);
        let inner = bucket.share_range(&mut copy, MIB + 1..2 * MIB + 1, None).unwrap().unwrap();
        drop(copy);
        bucket.put("copy", inner, Vec::new(), always).unwrap().unwrap();
        assert!(get(bucket, "copy").unwrap() == whole[2..MIB as usize + 2]);

        bucket.set_quota(Some(3 * MIB));
        assert!(bucket.require_quota(1).is_err() && files(directory.path()) == 1);
        delete(bucket, "copy").wait().unwrap();
        assert!(bucket.require_quota(3 * MIB).is_ok() && files(directory.path()) == 0);
    }
}

#[test]
fn an_object_whose_file_is_cut_short_is_not_copied() {
    let directory = tempfile::tempdir().unwrap();
    let bucket = open(directory.path(), None).unwrap();
    put(&bucket, "key", b"whole");
    let source = bucket.get("key").unwrap().unwrap();
    fs::write(directory.path().join(bodies::path_of(source.object().bodies[0].id)), "who").unwrap();
    assert!(matches!(bucket.share_object(&source, "copy"), Err(StoreError::Damaged(_))));
}
