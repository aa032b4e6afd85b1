//! Random changes to two buckets, with crashes, against maps in memory.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use tempfile::TempDir;

use super::*;

const KEYS: [&str; 3] = ["a", "b", "c"];

#[derive(Default)]
struct Model {
    objects: BTreeMap<&'static str, (Vec<u8>, Tags)>,
    uploads: BTreeMap<&'static str, (String, BTreeMap<u16, Vec<u8>>)>,
    setting: Option<String>,
}

struct Subject {
    bucket: Arc<Bucket>,
    directory: TempDir,
    model: Model,
}

fn bytes(rng: &mut Rng) -> Vec<u8> {
    let most = draft::INLINE_BYTES_MAX as usize;
    let mut bytes = vec![0; rng.choice([0, 1, 300, most, most + 1, 30_000]).unwrap()];
    rng.fill(&mut bytes);
    bytes
}

/// As the dataplane reads.
fn by_extents(reader: &Reader) -> Vec<u8> {
    let (mut range, mut found) = (0..reader.object().summary.size, Vec::new());
    while let Some((file, place)) = reader.next_extent(&mut range).unwrap() {
        let start = found.len();
        found.resize(start + (place.end - place.start) as usize, 0);
        file.read_exact_at(&mut found[start..], place.start).unwrap();
    }
    found
}

impl Subject {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { bucket: open(directory.path(), None).unwrap(), directory, model: Model::default() }
    }

    /// `source` is an object of either bucket, which may have been deleted since it was opened.
    fn step(&mut self, rng: &mut Rng, source: Option<&mut (Reader, Vec<u8>)>) {
        let (Self { bucket, model, .. }, key) = (self, rng.choice(KEYS).unwrap());
        match (rng.u8(..12), source, model.uploads.get_mut(key)) {
            (0..3, Some((source, content)), _) => {
                if let Some(copy) = bucket.share_object(source, key).unwrap() {
                    bucket.store(key, copy, always).wait().unwrap().unwrap();
                    model.objects.insert(key, (content.clone(), source.object().tags.clone()));
                }
            }
            (3, Some((source, content)), Some((id, parts))) => {
                let (range, number) = (source.body_ranges().last().unwrap(), rng.u16(1..4));
                if let Some(part) = bucket.share_range(source, range.clone(), None).unwrap() {
                    assert!(bucket.put_part(key, id, number, part).unwrap());
                    parts.insert(number, content[range.start as usize..].to_vec());
                }
            }
            (4, _, Some((id, parts))) => {
                let (number, content) = (rng.u16(1..4), bytes(rng));
                assert!(bucket.put_part(key, id, number, draft(bucket, &content).seal().unwrap()).unwrap());
                parts.insert(number, content);
            }
            (5, _, Some((id, parts))) => {
                if parts.keys().any(|number| *number != 2) {
                    complete(bucket, key, id, |number| number != 2);
                    parts.remove(&2);
                    model.objects.insert(key, (parts.values().flatten().copied().collect(), Tags::new()));
                } else {
                    assert!(!bucket.abort_upload(key, id, |_| false).wait().unwrap());
                    assert!(bucket.abort_upload(key, id, |_| true).wait().unwrap());
                }
                model.uploads.remove(key);
            }
            (3..6, _, None) => {
                model.uploads.insert(key, (bucket.begin_upload(key, upload()).unwrap(), BTreeMap::new()));
            }
            (6 | 7, ..) => {
                assert_eq!(delete(bucket, key).wait().unwrap(), [Ok(model.objects.remove(key).is_some())]);
            }
            (8, ..) => {
                let tags = vec![("n".to_owned(), rng.u8(..).to_string())];
                let exists = bucket.set_tags(key, tags.clone()).wait().unwrap();
                assert_eq!(exists, model.objects.get_mut(key).map(|object| object.1 = tags).is_some());
                model.setting = rng.bool().then(|| rng.u8(..).to_string());
                bucket.set_setting("rules", model.setting.clone()).wait().unwrap();
            }
            _ => {
                let content = bytes(rng);
                bucket
                    .put(key, draft(bucket, &content).seal().unwrap(), Vec::new(), always)
                    .unwrap()
                    .unwrap();
                model.objects.insert(key, (content, Tags::new()));
            }
        }
    }

    /// Opens the index as it was before it was closed.
    fn crash(self) -> Self {
        let Self { bucket, directory, model } = self;
        abandon(&bucket, body(&bucket, b"never named"));
        let as_killed = fs::read(directory.path().join(INDEX)).unwrap();
        drop(bucket);
        fs::write(directory.path().join(INDEX), as_killed).unwrap();
        let bucket = open(directory.path(), None).unwrap();
        assert_eq!(bucket.clone().sweep().unwrap(), Swept { deleted: 1, set_aside: 0 });
        Self { bucket, directory, model }
    }

    /// Returns how many files are named.
    fn check(&self) -> usize {
        let (Self { bucket, model, .. }, mut named) = (self, BTreeMap::new());
        let mut expected = usage::Totals::default();
        for key in KEYS {
            let found = bucket.get(key).unwrap().map(|mut reader| {
                let object = reader.object().clone();
                named.extend(object.bodies.iter().map(|body| (body.id, body.size)));
                expected.inline_bytes += object.content.map_or(0, |content| content.len() as u64);
                assert!(by_extents(&reader) == content(&mut reader));
                (content(&mut reader), object.tags)
            });
            assert!(found.as_ref() == model.objects.get(key), "{key}");
        }
        for (id, _) in model.uploads.values() {
            named.extend(bucket.parts(id).unwrap().values().map(|part| (part.body.id, part.body.size)));
        }
        let parts = model.uploads.values().flat_map(|(_, parts)| parts.values());
        expected.file_bytes = named.values().sum();
        expected.usage = BucketUsage {
            objects: model.objects.len() as u64,
            bytes: model.objects.values().map(|(content, _)| content.len() as u64).sum(),
            uploads: model.uploads.len() as u64,
            upload_bytes: parts.map(|part| part.len() as u64).sum(),
        };
        assert_eq!(bucket.ledger.totals(), expected);
        assert_eq!(bucket.setting("rules").as_deref(), model.setting.as_deref());
        named.len()
    }
}

#[test]
fn objects_totals_and_files_follow_the_model() {
    for seed in 0..2 {
        println!("seed {seed}");
        let (mut rng, mut subjects) = (Rng::with_seed(seed), [Subject::new(), Subject::new()]);
        for _ in 0..30 {
            let (from, key) = (&subjects[rng.usize(..2)], rng.choice(KEYS).unwrap());
            let mut source =
                from.bucket.get(key).unwrap().map(|reader| (reader, from.model.objects[key].0.clone()));
            for _ in 0..8 {
                let subject = &mut subjects[rng.usize(..2)];
                subject.step(&mut rng, source.as_mut());
                subject.check();
            }
            assert!(source.is_none_or(|(mut reader, expected)| content(&mut reader) == expected));
            subjects = subjects.map(|subject| if rng.u8(..8) == 0 { subject.crash() } else { subject });
            subjects.iter().for_each(|subject| assert_eq!(subject.check(), files(subject.directory.path())));
        }
    }
}
