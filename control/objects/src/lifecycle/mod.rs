//! Carries out lifecycle rules, and aborts abandoned uploads. All is due at a midnight, so a bucket gets one pass a
//! day, and one when it opens or its rules change.

mod clock;
mod pass;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use self::clock::Clock;
use self::pass::{Pass, Removed};
pub use self::rules::RULES;
use self::rules::{DAY, Rules, rules_of};
use crate::{Bucket, Catalog, StoreError, store};

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(600);
/// Each has a thread, so that a stalled disk holds up only its own bucket.
const JOBS_MAX: usize = 8;
/// The setting that has the [`Clock`]'s time, for as long as there is something to judge by it.
const TIME: &str = "lifecycle-time";
const SAVE_INTERVAL: u64 = DAY / 24;

/// It ends with the catalog.
pub fn start(catalog: &Arc<Catalog>) -> io::Result<()> {
    let (catalog, mut worker) = (Arc::downgrade(catalog), Worker::default());
    let run = move || {
        while let Some(catalog) = catalog.upgrade() {
            worker.step(&catalog, store::now(), Instant::now());
            drop(catalog);
            thread::sleep(INTERVAL);
        }
    };
    thread::Builder::new().name("lifecycle".into()).spawn(run).map(drop)
}

pub fn save_time(bucket: &Bucket, time: Option<u64>) -> Result<(), StoreError> {
    bucket.set_setting(TIME, time.map(|time| time.to_string())).wait()
}

#[derive(Default)]
struct Worker(BTreeMap<String, Watched>);

struct Watched {
    bucket: Weak<Bucket>,
    clock: Clock,
    /// The day and the rules of the last pass.
    passed: Option<(u64, Arc<Rules>)>,
    /// It tells whether it succeeded.
    job: Option<JoinHandle<bool>>,
    failed_at: Option<Instant>,
    is_behind: bool,
}

impl Worker {
    /// It does not block.
    fn step(&mut self, catalog: &Catalog, system: u64, instant: Instant) {
        let entries = catalog.read();
        let stores = entries
            .buckets
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.as_ref()?.store()?.clone())));
        let stores = BTreeMap::from_iter(stores);
        drop(entries);
        self.0
            .retain(|name, it| stores.get(name).is_some_and(|open| Arc::as_ptr(open) == it.bucket.as_ptr()));
        let mut jobs = self.0.values().filter(|watched| watched.job.is_some()).count();
        for (name, bucket) in stores {
            let saved = saved_time(&bucket);
            let watched = self.0.entry(name.clone()).or_insert_with(|| Watched {
                bucket: Arc::downgrade(&bucket),
                clock: Clock::new(saved.unwrap_or(system), instant),
                passed: None,
                job: None,
                failed_at: None,
                is_behind: false,
            });
            let now = watched.clock.read(saved.unwrap_or(0), system, instant);
            let (rules, has_uploads) = (rules_of(&bucket), bucket.usage().uploads > 0);
            let has_work = has_uploads || !rules.prefixes().is_empty();
            watched.tell_lag(&name, if has_work { system - now } else { 0 });
            if watched.is_ready(instant) && jobs < JOBS_MAX {
                let pass = Pass { bucket: watched.bucket.clone(), rules, now };
                jobs += usize::from(watched.begin(name, pass, has_work, saved));
            }
        }
    }
}

impl Watched {
    fn tell_lag(&mut self, name: &str, lag: u64) {
        if !std::mem::replace(&mut self.is_behind, lag >= DAY) && self.is_behind {
            log::warn!(
                "the clock has jumped, or bucket {name} was not served, for {} days; expiry catches up slowly. If \
                 the clock is right, putting the bucket's lifecycle rules again ends the delay",
                lag / DAY
            );
        }
    }

    fn is_ready(&mut self, instant: Instant) -> bool {
        if let Some(job) = self.job.take_if(|job| job.is_finished())
            && !job.join().unwrap_or(false)
        {
            (self.passed, self.failed_at) = (None, Some(instant));
        }
        self.job.is_none() && self.failed_at.is_none_or(|time| instant >= time + RETRY)
    }

    /// Whether there was a job to begin.
    fn begin(&mut self, name: String, pass: Pass, has_work: bool, saved: Option<u64>) -> bool {
        let today = Some((pass.now / DAY, pass.rules.clone()));
        let is_due = std::mem::replace(&mut self.passed, today) != self.passed && has_work;
        let is_stale =
            saved.map_or(has_work, |saved| !has_work || pass.now >= saved.saturating_add(SAVE_INTERVAL));
        if !is_due && !is_stale {
            return false;
        }
        let job = move || {
            let mut removed = Removed::default();
            // The pass comes first, since it may make the room for the time.
            let outcome = if is_due { pass.run(&mut removed) } else { Ok(()) }.and_then(|()| {
                let bucket = pass.bucket.upgrade().filter(|it| is_stale && saved_time(it) == saved);
                bucket.map_or(Ok(()), |bucket| save_time(&bucket, has_work.then_some(pass.now)))
            });
            if removed != Removed::default() {
                let Removed { objects, uploads } = removed;
                log::info!(
                    "bucket {name}: {objects} objects have expired, and {uploads} uploads were aborted"
                );
            }
            outcome
                .inspect_err(|error| log::warn!("expiry in bucket {name} will be tried again: {error}"))
                .is_ok()
        };
        self.job = thread::Builder::new().name("lifecycle".into()).spawn(job).ok();
        self.passed.take_if(|_| self.job.is_none());
        true
    }
}

fn saved_time(bucket: &Bucket) -> Option<u64> {
    bucket.setting(TIME)?.parse().ok()
}
