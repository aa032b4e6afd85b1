//! Counts S3 requests and Arrow streams, makes their spans, and queues them for the access log.
//!
//! Only names from the config have tallies, so a peer cannot make more by claiming names.

mod spans;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rocewell_engine::io_stats::{BOUNDS_NANOSECONDS, IoKind, IoTotals, Traffic};
use rocewell_objects::Record;

pub const TRANSPORTS: [&str; 2] = ["http", "rdma"];
/// Records that wait for the access log's disk. One more is dropped.
pub const QUEUED_MAX: usize = 16384;
const KEY_BYTES_MAX: usize = 1024;
const NAME_BYTES_MAX: usize = 128;

/// By operation, and then by transport. The operations' names are the server's own.
#[derive(Clone, Default)]
pub struct Tally(BTreeMap<String, [IoTotals; TRANSPORTS.len()]>);

#[derive(Clone, Default)]
pub struct Tallies {
    pub all: Tally,
    pub buckets: BTreeMap<String, Tally>,
    pub keys: BTreeMap<String, Tally>,
    /// By S3's code.
    pub errors: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Requests {
    state: Mutex<State>,
    queued: Condvar,
    /// Records that the access log has, and that it lacks.
    pub logged: AtomicU64,
    pub unlogged: AtomicU64,
}

#[derive(Default)]
struct State {
    tallies: Tallies,
    logged_listeners: HashSet<String>,
    queue: Vec<Record>,
}

impl Requests {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tallies(&self) -> Tallies {
        self.state().tallies.clone()
    }

    pub fn add_bucket(&self, name: &str) {
        self.state().tallies.buckets.entry(name.to_owned()).or_default();
    }

    pub fn remove_bucket(&self, name: &str) {
        self.state().tallies.buckets.remove(name);
    }

    pub fn configure(&self, keys: impl Iterator<Item = String>, logged_listeners: HashSet<String>) {
        let mut state = self.state();
        let mut old = std::mem::take(&mut state.tallies.keys);
        state.tallies.keys = keys.map(|id| old.remove_entry(&id).unwrap_or((id, Tally::default()))).collect();
        state.logged_listeners = logged_listeners;
    }

    /// Waits for some. It is for the one thread that writes the access log.
    pub fn take_queued(&self) -> Vec<Record> {
        let state = self.queued.wait_while(self.state(), |state| state.queue.is_empty());
        std::mem::take(&mut state.unwrap_or_else(PoisonError::into_inner).queue)
    }

    /// It waits for no disk.
    pub fn count(&self, record: &Record) {
        spans::of_request(record);
        let State { tallies, logged_listeners, queue } = &mut *self.state();
        tallies.add(record);
        if !logged_listeners.contains(&*record.listener) {
            return;
        }
        if queue.is_empty() {
            self.queued.notify_one();
        }
        if queue.len() < QUEUED_MAX {
            queue.push(for_log(record, &tallies.keys));
        } else {
            self.unlogged.fetch_add(1, Ordering::Relaxed);
        }
    }
}

fn cut(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].to_owned()
}

/// Bounded, and without the secrets that a mistaken client sends in place of a name.
fn for_log(record: &Record, keys: &BTreeMap<String, Tally>) -> Record {
    // A presigned URL that was encoded twice has its signature in its path.
    let key = record.key.as_deref().and_then(|key| match record.is_authenticated {
        true => Some(key),
        false => key.split('?').next(),
    });
    Record {
        method: record.method.clone().filter(|method| method.as_str().len() <= NAME_BYTES_MAX),
        access_key: record.access_key.clone().filter(|id| record.is_authenticated || keys.contains_key(id)),
        bucket: record.bucket.as_deref().map(|bucket| cut(bucket, NAME_BYTES_MAX)),
        key: key.map(|key| cut(key, KEY_BYTES_MAX)),
        trace: None,
        ..record.clone()
    }
}

/// S3's code, or ours for an answer that was cut.
pub fn error_of(record: &Record) -> Option<&str> {
    match record.error.as_deref() {
        code if record.status >= 400 => code.or(Some("Unknown")),
        _ => (!record.is_complete).then_some("IncompleteResponse"),
    }
}

pub fn transport_of(record: &Record) -> usize {
    record.rdma_bytes.is_some().into()
}

impl Tallies {
    fn add(&mut self, record: &Record) {
        self.all.add(record);
        if let Some(code) = error_of(record) {
            *entry(&mut self.errors, code) += 1;
        }
        // Anyone can claim a name.
        if record.is_authenticated {
            for (tallies, name) in [(&mut self.buckets, &record.bucket), (&mut self.keys, &record.access_key)]
            {
                if let Some(tally) = name.as_ref().and_then(|name| tallies.get_mut(name)) {
                    tally.add(record);
                }
            }
        }
    }
}

/// Allocates only for a new name.
fn entry<'a, T: Default>(map: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    if !map.contains_key(name) {
        map.insert(name.to_owned(), T::default());
    }
    map.get_mut(name).expect("it has just been inserted")
}

impl Tally {
    fn add(&mut self, record: &Record) {
        let operation = record.operation.as_deref().unwrap_or("Unknown");
        let totals = &mut entry(&mut self.0, operation)[transport_of(record)];
        let nanoseconds = u64::try_from(record.latency.as_nanos()).unwrap_or(u64::MAX);
        totals.buckets[BOUNDS_NANOSECONDS.partition_point(|bound| *bound < nanoseconds)] += 1;
        totals.nanoseconds = totals.nanoseconds.wrapping_add(nanoseconds);
        totals.errors += u64::from(error_of(record).is_some());
        if record.status < 400 {
            totals.bytes += record.rdma_bytes.unwrap_or(record.received + record.sent);
        }
    }

    /// Each operation and transport that has had a request.
    pub fn rows(&self) -> impl Iterator<Item = (&str, &'static str, &IoTotals)> + Clone {
        let rows = self.0.iter().flat_map(|(operation, totals)| {
            TRANSPORTS.into_iter().zip(totals).map(move |(way, totals)| (operation.as_str(), way, totals))
        });
        rows.filter(|(.., totals)| totals.operations() > 0)
    }

    /// The sums of downloads, of uploads and of the rest, in the form of a volume's.
    pub fn traffic(&self) -> Traffic {
        let mut all = Traffic::default();
        for (operation, _, totals) in self.rows() {
            let kind = match operation {
                "GetObject" | "ArrowStream" => IoKind::Read,
                "PutObject" | "UploadPart" => IoKind::Write,
                _ => IoKind::Other,
            };
            let mut one = Traffic::default();
            one.commands[kind as usize] = *totals;
            all.add(&one);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_is_not_written_holds_back_no_request_and_little_memory() {
        let requests = Requests::default();
        requests.configure(std::iter::empty(), HashSet::from(["s3".to_owned()]));
        let mut record = Record::new("s3".into(), ([127, 0, 0, 1], 1).into());
        record.key = Some("€".repeat(KEY_BYTES_MAX));
        (0..QUEUED_MAX + 7).for_each(|_| requests.count(&record));
        let queue = requests.take_queued();
        assert_eq!((queue.len(), requests.unlogged.load(Ordering::Relaxed)), (QUEUED_MAX, 7));
        assert_eq!(queue[0].key, Some("€".repeat(KEY_BYTES_MAX / 3)));
    }
}
