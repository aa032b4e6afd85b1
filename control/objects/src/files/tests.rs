use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, FileType, Mode};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::*;
use crate::Loss;
use crate::store::Query;

fn open(path: &Path) -> Tree {
    let root = Root::new(File::open(path).unwrap().into(), path).unwrap();
    // Windows so small that a directory of some hundred names needs several.
    Tree { root, names: Names::new(16 << 10), count: Count::default() }
}

fn write(path: &Path, key: &str, content: &str) {
    fs::create_dir_all(path.join(key).parent().unwrap()).unwrap();
    fs::write(path.join(key), content).unwrap();
}

fn content(mut reader: Reader) -> Result<Vec<u8>> {
    let (mut range, mut bytes) = (0..reader.object().summary.size, Vec::new());
    while let Some(chunk) = reader.next_chunk(&mut range, usize::MAX)? {
        bytes.extend(chunk);
    }
    Ok(bytes)
}

/// The keys and common prefixes of every page, in order.
fn listed(tree: &Tree, query: Query<'_>, time: Duration) -> Vec<String> {
    let (mut all, mut next) = (Vec::new(), Some(query.after.to_owned()));
    while let Some(after) = next {
        let page = tree.list_within(Query { after: &after, ..query }, time).unwrap();
        assert!(page.entries.is_sorted_by_key(|(key, _)| key) && page.prefixes.is_sorted());
        assert!(page.next.as_ref().is_none_or(|next| *next > after), "no progress after {after:?}");
        let mut found = Vec::from_iter(page.entries.into_iter().map(|(key, _)| key).chain(page.prefixes));
        assert!(found.len() <= query.most);
        found.sort();
        all.extend(found);
        next = page.next;
    }
    all
}

const ALL: Query<'static> = Query { prefix: "", delimiter: "", after: "", most: 1000 };

#[test]
fn listings_are_those_of_a_sorted_set_of_keys() {
    for seed in 0..6 {
        let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let mut text = |from: &[&str], most| {
            String::from_iter((0..random.usize(..=most)).map(|_| from[random.usize(..from.len())]))
        };
        // `-` and `.` sort before `/`, and `0` after it.
        let pieces = ["a", "a", "b", "-", ".", "0", "é", "/", "/"];
        let mut keys = BTreeSet::<String>::new();
        let crowd = (0..if seed == 0 { 700 } else { 0 }).map(|number| format!("a/{number}"));
        for key in crowd.chain(Vec::from_iter((0..150).map(|_| text(&pieces, 7)))) {
            let holds = |one: &str, other: &str| other.starts_with(&format!("{one}/"));
            if is_path(&key) && !keys.iter().any(|other| holds(&key, other) || holds(other, &key)) {
                write(directory.path(), &key, "");
                keys.insert(key);
            }
        }
        let tree = open(directory.path());
        assert_eq!(listed(&tree, ALL, Duration::MAX), Vec::from_iter(keys.clone()), "seed {seed}");
        for round in 0..if seed == 0 { 20 } else { 150 } {
            let (prefix, delimiter, after) =
                (text(&pieces, 2), text(&["/", "/", "-", "a"], 2), text(&pieces, 3));
            let query =
                Query { prefix: &prefix, delimiter: &delimiter, after: &after, most: 1 + round % 7 * 9 };
            let wanted = keys.iter().filter(|key| key.starts_with(&prefix));
            let wanted = BTreeSet::from_iter(wanted.map(|key| query.common_prefix(key).unwrap_or(key)));
            let wanted = Vec::from_iter(wanted.into_iter().filter(|key| *key > after.as_str()));
            let time = if round % 3 == 0 { Duration::ZERO } else { Duration::MAX };
            assert_eq!(listed(&tree, query, time), wanted, "seed {seed}: {prefix:?} {delimiter:?} {after:?}");
        }
    }
}

#[test]
fn a_large_directory_shows_each_change_at_once() {
    let directory = tempfile::tempdir().unwrap();
    (0..300).for_each(|number| write(directory.path(), &format!("{number:03}"), ""));
    let tree = open(directory.path());
    for round in 0..20 {
        // Some are listed within the tick of their change, and some after it.
        std::thread::sleep(Duration::from_millis(round % 4 * 10));
        assert_eq!(listed(&tree, Query { prefix: "new", ..ALL }, Duration::MAX).len() as u64, round);
        write(directory.path(), &format!("new{round}"), "");
    }
}

#[test]
fn only_regular_files_inside_the_tree_are_served() {
    serves_only_regular_files_inside(true);
}

#[test]
fn the_same_holds_where_openat2_is_forbidden() {
    serves_only_regular_files_inside(false);
}

fn serves_only_regular_files_inside(may_use_openat2: bool) {
    let directory = tempfile::tempdir().unwrap();
    let (outer, path) = (directory.path(), directory.path().join("tree"));
    ["secret", "tree2/secret"].iter().for_each(|key| write(outer, key, "secret"));
    write(&path, "blobs/1", "inside");
    fs::create_dir_all(path.join("links/empty")).unwrap();
    symlink("tree", outer.join("alias")).unwrap();
    for (name, target) in [
        ("absolute", path.join("blobs/1")),
        ("absolute-by-alias", outer.join("alias/links/relative")),
        ("absolute-directory", path.join("links/../blobs")),
        ("directory", "../blobs".into()),
        ("relative", "./empty/../../blobs/1".into()),
        ("x-above", "../..".into()),
        ("x-absolute", outer.join("secret")),
        ("x-absolute-up", path.join("../secret")),
        ("x-absolute-loop", path.join("links/x-absolute-loop")),
        ("x-dangling", "nothing".into()),
        ("x-loop", "x-loop".into()),
        ("x-parent", "..".into()),
        ("x-relative", "../../secret".into()),
        ("x-self", ".".into()),
        ("x-sibling", outer.join("tree2/secret")),
        ("x-through-file", path.join("blobs/1/../1")),
        ("x-to-fifo", "../fifo".into()),
    ] {
        symlink(target, path.join("links").join(name)).unwrap();
    }
    rustix::fs::mknodat(CWD, path.join("fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    let _socket = UnixListener::bind(path.join("socket")).unwrap();
    fs::write(path.join(OsStr::from_bytes(b"caf\xe9")), "").unwrap();
    write(&path, &vec!["x".repeat(250); 5].join("/"), "its key is too long");

    let mut tree = open(&outer.join("alias"));
    tree.root.has_openat2 &= may_use_openat2;
    let links = ["absolute", "absolute-by-alias", "absolute-directory/1", "directory/1", "relative"];
    let served = [vec!["blobs/1".to_owned()], links.map(|name| format!("links/{name}")).into()].concat();
    for time in [Duration::ZERO, Duration::MAX] {
        assert_eq!(listed(&tree, ALL, time), served);
    }
    for key in &served {
        assert_eq!(content(tree.get(key).unwrap().unwrap()).unwrap(), b"inside", "{key}");
    }
    let names =
        fs::read_dir(path.join("links")).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let bad_links = names.filter(|name| name.starts_with("x-")).map(|name| format!("links/{name}"));
    let others =
        ["fifo", "socket", "blobs", "blobs/", "blobs/1/", "../secret", "links/../blobs/1", "blobs//1"];
    let more = ["./blobs/1", "/blobs/1", "blobs/1\0", "links/x-above/secret", &"x".repeat(300)];
    for key in bad_links.chain(others.iter().chain(&more).map(|key| key.to_string())) {
        assert!(tree.get(&key).unwrap().is_none(), "{key}");
    }
    for prefix in ["../", "/", "links/x-above/", "links/x-parent/", "links/../", "fifo/", "blobs/1/", "\0/"] {
        assert_eq!(listed(&tree, Query { prefix, ..ALL }, Duration::MAX), [""; 0], "{prefix}");
    }
}

#[test]
fn a_file_that_may_not_be_read_is_listed_and_refused() {
    let directory = tempfile::tempdir().unwrap();
    let set_mode =
        |name, mode| fs::set_permissions(directory.path().join(name), fs::Permissions::from_mode(mode));
    ["closed/file", "private", "public"].iter().for_each(|key| write(directory.path(), key, ""));
    ["closed", "private"].into_iter().for_each(|name| set_mode(name, 0).unwrap());
    // Of this thread alone, for when root runs the tests.
    let held = capabilities(None).unwrap();
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..held }).unwrap();
    let tree = open(directory.path());
    assert_eq!(listed(&tree, ALL, Duration::MAX), ["private", "public"]);
    assert!(["closed/file", "private"].iter().all(|key| matches!(tree.get(key), Err(StoreError::Forbidden))));
    set_capabilities(None, held).unwrap();
    set_mode("closed", 0o700).unwrap();
}

#[test]
fn every_change_gives_another_etag_and_fails_the_readers_of_the_last() {
    let directory = tempfile::tempdir().unwrap();
    let (path, tree) = (directory.path().join("file"), open(directory.path()));
    fs::write(&path, "0").unwrap();
    let file = File::options().write(true).open(&path).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    let changes: [&dyn Fn(); 5] = [
        &|| file.write_all_at(b"1", 0).unwrap(),
        &|| file.write_all_at(b"2", 0).and_then(|()| file.set_modified(time)).unwrap(),
        &|| file.write_all_at(b"3", 0).and_then(|()| file.set_modified(time)).unwrap(),
        &|| file.set_modified(SystemTime::UNIX_EPOCH - Duration::from_secs(5)).unwrap(),
        &|| file.set_len(0).unwrap(),
    ];
    let mut etags = BTreeSet::new();
    for change in changes {
        let reader = tree.get("file").unwrap().unwrap();
        assert_eq!(tree.list(ALL).unwrap().entries[0].1, reader.object().summary);
        assert!(etags.insert(reader.object().summary.etag.clone()));
        change();
        assert!(content(reader).unwrap_err().to_string().contains("it changed"));
    }
}

/// Each write takes longer than the grain of the file's times.
#[test]
fn a_write_that_is_under_way_is_never_read_in_part() {
    const BYTES: u64 = 128 << 20;
    let directory = tempfile::tempdir().unwrap();
    let (file, tree) = (File::create(directory.path().join("file")).unwrap(), open(directory.path()));
    file.set_len(BYTES).unwrap();
    let is_over = AtomicBool::new(false);
    let ends = || -> Result<_> {
        let mut reader = tree.get("file")?.unwrap();
        Ok((reader.next_chunk(&mut (0..1), 1)?, reader.next_chunk(&mut (BYTES - 1..BYTES), 1)?))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (1..=3).for_each(|version| file.write_all_at(&vec![version; BYTES as usize], 0).unwrap());
            is_over.store(true, Ordering::Relaxed);
        });
        while !is_over.load(Ordering::Relaxed) {
            _ = ends().inspect(|(first, last)| assert_eq!(first, last));
        }
    });
    assert_eq!(ends().unwrap(), (Some(vec![3]), Some(vec![3])));
}

#[test]
fn a_tree_that_has_gone_is_not_an_empty_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("tree");
    write(&path, "file", "");
    let tree = open(&path);
    fs::remove_dir_all(&path).unwrap();
    assert!(matches!(tree.list(ALL), Err(StoreError::Lost(Loss::Directory))));
    assert!(matches!(tree.get("file"), Err(StoreError::Lost(Loss::Directory))));
}
