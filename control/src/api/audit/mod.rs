//! The audit record. The operator's changes, those by S3 and refused tokens have a journal each, so that none can push
//! another out.

mod access;
mod entry;
mod events;
mod flood;
mod journal;
pub mod reading;
mod record;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use rocewell_objects::{BucketRequest, blocking};
use tokio::sync::Mutex;

pub use self::access::start_access_log;
pub use self::entry::{Difference, Token};
use self::entry::{Entry, Event};
use self::flood::Flood;
use self::journal::Journal;
pub use self::record::Record;
use super::ApiError;
use super::auth::AdminAuthenticator;
use super::server::Peer;
use crate::model::events::Events;

/// In the state directory.
pub const DIRECTORY: &str = "audit";
/// How long a request waits for a disk that has stalled.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
const ROUTE_BYTES_MAX: usize = 512;

type Shared = Arc<Mutex<Journal>>;

#[derive(Clone)]
pub struct Audit {
    changes: Shared,
    changes_by_s3: Shared,
    refusals: Shared,
    flood: Arc<std::sync::Mutex<Flood>>,
    /// Held while the journals are read, which takes memory.
    reading: Arc<Mutex<()>>,
    authenticator: Arc<AdminAuthenticator>,
    events: Arc<Events>,
}

impl Audit {
    pub fn start(state_dir: &Path, authenticator: Arc<AdminAuthenticator>, events: Arc<Events>) -> Self {
        let journal = |name, file_bytes_max, rotations| {
            Arc::new(Mutex::new(Journal {
                path: state_dir.join(DIRECTORY).join(name),
                file_bytes_max,
                rotations,
            }))
        };
        let audit = Self {
            changes: journal("changes.jsonl", 8 << 20, 7),
            changes_by_s3: journal("buckets.jsonl", 8 << 20, 3),
            refusals: journal("refusals.jsonl", 1 << 20, 3),
            flood: Arc::default(),
            reading: Arc::default(),
            authenticator,
            events,
        };
        tokio::spawn(audit.clone().recall_changes(SystemTime::now()));
        let counting = audit.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(flood::PERIOD).await;
                counting.write_counts().await;
            }
        });
        audit
    }

    pub fn record_signal(&self) -> Record {
        let entry = Entry::new(Event::Begun, "SIGHUP".to_owned(), Token::None, "reload".to_owned());
        Record::new(self.clone(), entry)
    }

    pub fn record_s3(&self, asked: &BucketRequest) -> Record {
        let request = format!("{:?} {}", asked.operation, asked.bucket);
        let mut entry = Entry::new(Event::Begun, asked.peer.to_string(), Token::AccessKey, request);
        entry.access_key = Some(asked.access_key.clone());
        Record::new(self.clone(), entry)
    }

    /// `request` has no query, where a client may have put a token.
    pub async fn refuse(
        &self,
        from: SocketAddr,
        token: Token,
        mut request: String,
        status: StatusCode,
        error: Option<ApiError>,
    ) {
        self.events.refuse(events::refusal(from, token, status, error.as_ref()));
        if self.flood().admits(from.ip(), token, Instant::now()) {
            request.truncate(request.floor_char_boundary(ROUTE_BYTES_MAX));
            let mut entry = Entry::new(Event::Refused, from.to_string(), token, request);
            entry.set_error(error.as_ref());
            entry.status = Some(status.as_u16());
            self.write(&self.refusals, vec![entry]).await;
        }
    }

    fn flood(&self) -> std::sync::MutexGuard<'_, Flood> {
        self.flood.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn write_counts(&self) {
        let counts = self.flood().take_counts();
        if !counts.is_empty() {
            self.write(&self.refusals, counts).await;
        }
    }

    async fn write_change(&self, entry: Entry) {
        let journal = if entry.access_key.is_some() { &self.changes_by_s3 } else { &self.changes };
        self.write(journal, vec![entry]).await
    }

    /// What cannot be written goes to the log. To refuse changes instead would keep a full disk from being freed.
    async fn write(&self, journal: &Shared, entries: Vec<Entry>) {
        let tokens = self.authenticator.credentials().tokens();
        let lines = Arc::new(String::from_iter(entries.into_iter().map(|entry| entry.into_line(&tokens))));
        lines.lines().for_each(|line| _ = events::add_changes(&self.events, line.as_bytes(), None));
        let written = lines.clone();
        if let Err(error) = with_journal(journal, move |journal| journal.append(&written)).await {
            lines.lines().for_each(|line| {
                log::error!("the audit record cannot be written ({error}), and lacks: {line}")
            });
        }
    }
}

/// Jobs take turns in the order in which they came, so a stalled disk holds one thread.
async fn with_journal<T: Send + 'static>(
    journal: &Shared,
    job: impl FnOnce(&Journal) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let work = async {
        let journal = journal.clone().lock_owned().await;
        blocking::spawn(move || job(&journal))?.await.map_err(io::Error::other)?
    };
    tokio::time::timeout(DISK_TIMEOUT, work)
        .await
        .map_err(|_| io::Error::other("its disk does not answer"))?
}

pub fn request_line(request: &Request, with_query: bool) -> String {
    let uri = request.uri();
    let route = uri.path_and_query().filter(|_| with_query).map_or(uri.path(), |whole| whole.as_str());
    format!("{} {}", request.method(), percent_decode_str(route).decode_utf8_lossy())
}

/// Records a change that has the admin token. It runs to its end even if its client hangs up.
pub async fn follow(State(audit): State<Audit>, mut request: Request, next: Next) -> Response {
    if request.method().is_safe() {
        return next.run(request).await;
    }
    let from = Peer::of(&request).to_string();
    let record =
        Record::new(audit, Entry::new(Event::Begun, from, Token::Admin, request_line(&request, true)));
    request.extensions_mut().insert(record.clone());
    let change = tokio::spawn(async move {
        let response = next.run(request).await;
        let (status, error) = (response.status(), response.extensions().get::<ApiError>().cloned());
        record.answer(status, error.as_ref()).await;
        response
    });
    change.await.unwrap_or_else(|error| ApiError::internal(error).into_response())
}
