use std::convert::Infallible;
use std::fs::File;

use s3s::S3Result;
use s3s::dto::BucketLifecycleConfiguration;

use super::*;
use crate::store::{Query, Sealed, Summary, Tags, Upload};
use crate::{Expected, Served, settings};

/// 15 January 2026, 00:00 UTC.
const MIDNIGHT: u64 = 20_468 * DAY;
const EVERY: &str = "<Filter/>";
const IN_A_DAY: &str = "<Expiration><Days>1</Days></Expiration>";
const BY_TAG: &str = "<Filter><Tag><Key>keep</Key><Value>no</Value></Tag></Filter>";

fn document(rules: &[&[&str]]) -> BucketLifecycleConfiguration {
    let rule = |(id, parts): (usize, &&[&str])| {
        format!("<Rule><ID>{id}</ID><Status>Enabled</Status>{}</Rule>", parts.concat())
    };
    let rules = String::from_iter(rules.iter().enumerate().map(rule));
    settings::parse(&format!("<LifecycleConfiguration>{rules}</LifecycleConfiguration>")).unwrap()
}

fn rules(rules: &[&[&str]]) -> S3Result<Rules> {
    Rules::new(&document(rules))
}

fn abort_after(days: u64) -> String {
    let days = format!("<DaysAfterInitiation>{days}</DaysAfterInitiation>");
    format!("<AbortIncompleteMultipartUpload>{days}</AbortIncompleteMultipartUpload>")
}

fn on(date: &str) -> String {
    format!("<Expiration><Date>{date}</Date></Expiration>")
}

fn tagged(value: &str) -> Tags {
    vec![("keep".into(), value.into())]
}

fn upload(initiated: u64, active: u64) -> Upload {
    Upload { initiated, active, headers: Vec::new(), tags: Tags::new(), algorithm: None, is_composite: false }
}

#[test]
fn an_object_expires_at_the_first_midnight_that_a_rule_gives() {
    let and = "<Filter><And><Prefix>a/</Prefix><Tag><Key>keep</Key><Value>no</Value></Tag><ObjectSizeGreaterThan>10\
        </ObjectSizeGreaterThan><ObjectSizeLessThan>20</ObjectSizeLessThan></And></Filter>";
    let in_three_days = "<Prefix>a</Prefix><Expiration><Days>3</Days></Expiration>";
    let rules =
        rules(&[&[in_three_days], &[and, IN_A_DAY], &["<Prefix>b</Prefix>", &on("2026-01-15T00:00:00Z")]]);
    let rules = rules.unwrap();
    assert_eq!(rules.prefixes(), ["a", "b"]);
    for (key, size, modified, tag, wanted) in [
        ("a/x", 11, MIDNIGHT + 1, "no", Some((2, "1"))),
        ("a/x", 19, MIDNIGHT, "no", Some((1, "1"))),
        ("a/x", 10, MIDNIGHT + 1, "no", Some((4, "0"))),
        ("a/x", 20, MIDNIGHT + 1, "no", Some((4, "0"))),
        ("a/x", 11, MIDNIGHT + 1, "No", Some((4, "0"))),
        ("ax", 11, MIDNIGHT + 1, "no", Some((4, "0"))),
        ("b", 0, MIDNIGHT + 9 * DAY, "", Some((0, "2"))),
        ("c", 11, MIDNIGHT, "no", None),
        ("a/of-a-clock-that-was-not-set", 11, 5000, "no", None),
    ] {
        let found = rules.expiry(key, &Summary { size, etag: String::new(), modified }, &tagged(tag));
        assert_eq!(found, wanted.map(|(days, id)| (MIDNIGHT + days * DAY, id)), "{key} {size}");
    }
}

#[test]
fn a_rule_for_an_upload_takes_the_place_of_the_seven_idle_days() {
    let rules = rules(&[&["<Prefix>slow/</Prefix>", &abort_after(30)], &[EVERY, IN_A_DAY]]).unwrap();
    let upload = upload(MIDNIGHT, MIDNIGHT + 5 * DAY);
    assert_eq!(rules.abort("slow/x", &upload), Some(MIDNIGHT + 30 * DAY));
    assert_eq!(rules.abort("x", &upload), Some(MIDNIGHT + 12 * DAY));
}

#[test]
fn what_would_not_be_carried_out_as_written_is_refused() {
    let transition = "<Transition><Days>1</Days><StorageClass>GLACIER</StorageClass></Transition>";
    let two = "<Filter><Prefix>a</Prefix><ObjectSizeLessThan>1</ObjectSizeLessThan></Filter>";
    let refused: [(&[&str], _); 15] = [
        (&[EVERY, IN_A_DAY, transition], "NotImplemented"),
        (&[EVERY], "InvalidRequest"),
        (&[IN_A_DAY], "MalformedXML"),
        (&[EVERY, "<Prefix>a</Prefix>", IN_A_DAY], "MalformedXML"),
        (&[two, IN_A_DAY], "MalformedXML"),
        (&["<Filter><And></And></Filter>", IN_A_DAY], "MalformedXML"),
        (&["<Filter><Tag><Key>a</Key></Tag></Filter>", IN_A_DAY], "InvalidRequest"),
        (&["<Filter><ObjectSizeLessThan>-1</ObjectSizeLessThan></Filter>", IN_A_DAY], "InvalidArgument"),
        (&[EVERY, "<Expiration/>"], "MalformedXML"),
        (&[EVERY, "<Expiration><Days>0</Days></Expiration>"], "InvalidArgument"),
        (&[EVERY, &on("2030-01-01T12:00:00Z")], "InvalidArgument"),
        (&[EVERY, &on("2029-12-31T19:00:00-05:00")], "InvalidArgument"),
        (&[EVERY, &on("1970-01-01T00:00:00Z")], "InvalidArgument"),
        (&[BY_TAG, &abort_after(1)], "InvalidRequest"),
        (&[EVERY, &abort_after(0)], "InvalidArgument"),
    ];
    for (rule, code) in refused {
        assert_eq!(
            rules(&[rule]).err().map(|error| error.code().as_str().to_owned()).as_deref(),
            Some(code),
            "{rule:?}"
        );
    }
}

#[test]
fn the_clock_follows_the_systems_but_not_its_jumps() {
    let start = Instant::now();
    let mut clock = Clock::new(MIDNIGHT, start);
    let mut read = |known, system, seconds| clock.read(known, system, start + Duration::from_secs(seconds));
    assert_eq!(read(0, MIDNIGHT + 1000, 1), MIDNIGHT + 1000);
    assert_eq!(read(0, 0, 2), 0);
    assert_eq!(read(0, MIDNIGHT + 3000, 3), MIDNIGHT + 3000);
    assert_eq!(read(0, MIDNIGHT + 999 * DAY, 4), MIDNIGHT + 7000);
    assert_eq!(read(0, MIDNIGHT + 5000, 5), MIDNIGHT + 5000);
    assert_eq!(read(MIDNIGHT + 9 * DAY, MIDNIGHT + 9 * DAY, 6), MIDNIGHT + 9 * DAY);
}

struct Fixture {
    bucket: Arc<Bucket>,
    catalog: Catalog,
    start: (u64, Instant),
    _directory: tempfile::TempDir,
}

impl Fixture {
    fn new(rules: &[&[&str]]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let expected = Expected { path: directory.path(), id: None, state_marker: None, is_accepted: false };
        let bucket = Arc::new(Bucket::open(File::open(directory.path()).unwrap().into(), expected).unwrap());
        RULES.put(&bucket, &document(rules)).unwrap();
        let catalog = Catalog::default();
        catalog.set_bucket("bucket", Some(Served::Store(bucket.clone())));
        Self { bucket, catalog, start: (store::now(), Instant::now()), _directory: directory }
    }

    fn body(&self, content: &str) -> Sealed {
        let mut draft = self.bucket.draft().unwrap();
        draft.write(content.as_bytes()).unwrap();
        draft.seal().unwrap()
    }

    fn put(&self, keys: impl IntoIterator<Item = impl AsRef<str>>, content: &str, tags: &Tags) {
        let new = || self.body(content).into_object(Vec::new(), tags.clone());
        let store = |key: &str| self.bucket.store(key, new(), |_| Ok::<_, Infallible>(()));
        let pending = Vec::from_iter(keys.into_iter().map(|key| store(key.as_ref())));
        pending.into_iter().for_each(|each| each.wait().unwrap().unwrap());
    }

    fn objects(&self) -> Vec<(String, Summary)> {
        self.bucket.list(Query { prefix: "", delimiter: "", after: "", most: 1000 }).unwrap().entries
    }

    fn keys(&self) -> Vec<String> {
        self.objects().into_iter().map(|(key, _)| key).collect()
    }

    fn pass(&self, days: u64) -> Pass {
        Pass {
            bucket: Arc::downgrade(&self.bucket),
            rules: rules_of(&self.bucket),
            now: self.start.0 + days * DAY,
        }
    }

    /// When the system's clock says that `days` have gone by, and `real_days` have.
    fn step(&self, worker: &mut Worker, days: u64, real_days: u64) {
        let instant = self.start.1 + Duration::from_millis(real_days * DAY);
        worker.step(&self.catalog, self.start.0 + days * DAY, instant);
        assert!(worker.0.get_mut("bucket").unwrap().job.take().is_none_or(|job| job.join().unwrap()));
    }
}

#[test]
fn the_worker_removes_what_is_due_and_nothing_else() {
    let fixture = Fixture::new(&[&["<Prefix>tmp/</Prefix>", IN_A_DAY], &[BY_TAG, IN_A_DAY]]);
    let (bucket, mut worker) = (&fixture.bucket, Worker::default());
    fixture.put((0..600).map(|number| format!("tmp/{number}")), "", &Tags::new());
    fixture.put(["tagged"], "", &tagged("no"));
    fixture.put(["kept", "tmp"], "", &tagged("yes"));
    for active in [0, 0, 5] {
        bucket.begin_upload("key", upload(fixture.start.0, fixture.start.0 + active * DAY)).unwrap();
    }
    for (days, objects, uploads) in [(0, 603, 3), (3, 2, 3), (6, 2, 3), (8, 2, 1), (13, 2, 0)] {
        fixture.step(&mut worker, days, days);
        assert_eq!((bucket.usage().objects, bucket.usage().uploads), (objects, uploads), "day {days}");
    }
    assert_eq!(fixture.keys(), ["kept", "tmp"]);
    RULES.delete(bucket).unwrap();
    fixture.step(&mut worker, 13, 13);
    assert_eq!(saved_time(bucket), None);
}

#[test]
fn a_jump_of_the_clock_deletes_nothing_even_after_a_restart() {
    let fixture = Fixture::new(&[&[EVERY, "<Expiration><Days>30</Days></Expiration>"]]);
    fixture.put(["key"], "", &Tags::new());
    let (mut worker, mut restarted) = Default::default();
    fixture.step(&mut worker, 0, 0);
    fixture.step(&mut worker, 3650, 1);
    fixture.step(&mut restarted, 3650, 1);
    fixture.step(&mut restarted, 3650, 7);
    assert_eq!(fixture.keys(), ["key"]);
    fixture.step(&mut restarted, 3650, 8);
    assert_eq!(fixture.keys(), [""; 0]);
}

#[test]
fn what_changed_after_it_was_listed_is_judged_again() {
    let fixture = Fixture::new(&[&[BY_TAG, IN_A_DAY]]);
    let (bucket, pass) = (&fixture.bucket, fixture.pass(3));
    fixture.put(["replaced", "retagged", "same"], "old", &tagged("no"));
    let seen = fixture.objects();
    fixture.put(["replaced"], "new", &tagged("no"));
    bucket.set_tags("retagged", tagged("yes")).wait().unwrap();
    assert_eq!(pass.delete(bucket, seen).unwrap(), 1);
    assert_eq!(fixture.keys(), ["replaced", "retagged"]);

    let long_ago = fixture.start.0 - 30 * DAY;
    let [resumed, idle] = [(); 2].map(|()| bucket.begin_upload("key", upload(long_ago, long_ago)).unwrap());
    assert!(bucket.put_part("key", &resumed, 1, fixture.body("part")).unwrap());
    assert!(!pass.abort(bucket, "key", &resumed).unwrap());
    assert!(pass.abort(bucket, "key", &idle).unwrap());

    RULES.delete(bucket).unwrap();
    assert_eq!(pass.delete(bucket, fixture.objects()).unwrap(), 0);
}
