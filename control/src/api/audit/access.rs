//! The access log: a line of JSON for each request on a listener that has `access_log`.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rocewell_objects::Record;
use serde::Serialize;
use serde_json::json;

use super::DIRECTORY;
use super::entry::time;
use super::journal::Journal;
use crate::json::to_ascii;
use crate::model::requests::{QUEUED_MAX, Requests, TRANSPORTS, error_of, transport_of};

const FORMAT: u32 = 1;
const FILE_BYTES_MAX: u64 = 16 << 20;
const ROTATIONS: usize = 7;
/// Of one write. Even at their longest, they are less than a file holds.
const LINES_MAX: usize = 2000;
/// Between writes, so that the log's syncs are few beside those of the buckets.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize)]
struct Line<'a> {
    format: u32,
    time: String,
    request_id: String,
    listener: &'a str,
    peer: SocketAddr,
    access_key: Option<&'a str>,
    authenticated: bool,
    method: Option<&'a str>,
    operation: Option<&'a str>,
    transport: &'a str,
    bucket: Option<&'a str>,
    key: Option<&'a str>,
    status: u16,
    error: Option<&'a str>,
    received_bytes: u64,
    sent_bytes: u64,
    rdma_bytes: u64,
    latency_microseconds: u128,
}

/// On a thread of its own, which alone waits for the disk.
pub fn start_access_log(state_dir: &Path, requests: Arc<Requests>) -> io::Result<()> {
    let path = state_dir.join(DIRECTORY).join("access.jsonl");
    let journal = Journal { path, file_bytes_max: FILE_BYTES_MAX, rotations: ROTATIONS };
    let thread = std::thread::Builder::new().name("access-log".into());
    thread.spawn(move || write(&journal, &requests)).map(drop)
}

fn write(journal: &Journal, requests: &Requests) {
    let (mut told, mut is_failing) = (0, false);
    loop {
        let queued = requests.take_queued();
        for records in queued.chunks(LINES_MAX) {
            let unlogged = requests.unlogged.load(Relaxed);
            let gap = (unlogged > told).then(|| {
                let gap =
                    json!({ "format": FORMAT, "time": time(SystemTime::now()), "dropped": unlogged - told });
                format!("{gap}\n")
            });
            let outcome = journal.append(&String::from_iter(gap.into_iter().chain(records.iter().map(line))));
            match &outcome {
                Ok(()) => told = unlogged,
                Err(_) if is_failing => {}
                Err(error) => log::error!("the access log {:?} cannot be written: {error}", journal.path),
            }
            is_failing = outcome.is_err();
            let count = if is_failing { &requests.unlogged } else { &requests.logged };
            count.fetch_add(records.len() as u64, Relaxed);
        }
        if queued.len() < QUEUED_MAX / 2 {
            std::thread::sleep(PAUSE);
        }
    }
}

fn line(record: &Record) -> String {
    let line = Line {
        format: FORMAT,
        time: time(record.time),
        request_id: record.id.to_string(),
        listener: &record.listener,
        peer: record.peer,
        access_key: record.access_key.as_deref(),
        authenticated: record.is_authenticated,
        method: record.method.as_ref().map(|method| method.as_str()),
        operation: record.operation.as_deref(),
        transport: TRANSPORTS[transport_of(record)],
        bucket: record.bucket.as_deref(),
        key: record.key.as_deref(),
        status: record.status,
        error: error_of(record),
        received_bytes: record.received,
        sent_bytes: record.sent,
        rdma_bytes: record.rdma_bytes.unwrap_or(0),
        latency_microseconds: record.latency.as_micros(),
    };
    to_ascii(serde_json::to_string(&line).expect("it has only text and numbers")) + "\n"
}
