//! S3 over HTTP. A request is read by [`receiving`], passes the [`filter`], s3s's signature check, [`admission`] and
//! [`access`], and is answered by its [`connection`]. What may block is done on a pool of threads.

mod access;
mod address;
mod admission;
mod attributes;
mod body;
mod buckets;
mod budget;
mod chunks;
mod conditions;
mod connection;
mod cors;
mod download;
mod errors;
mod exchange;
mod filter;
mod foreign;
mod headers;
mod ingest;
mod lenient;
mod lifecycle;
mod listing;
mod multipart;
mod presigned;
mod rdma;
mod reading;
mod receiving;
mod refusals;
mod service;
mod signature;
mod socket;
mod spare;
mod tags;
mod threads;
mod visible;
mod writing;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::HeaderName;
use rustix::process::{Resource, getrlimit};
use s3s::config::{S3Config, StaticConfigProvider};
use s3s::service::S3ServiceBuilder;
use s3s::{S3Error, S3ErrorCode, S3Response, S3Result};
use tokio::runtime::{Builder, Handle};

use self::access::Authorizer;
use self::address::Domains;
pub use self::budget::{Budget, Load};
pub use self::connection::Connection;
use self::filter::Filter;
use self::rdma::Client;
use self::service::Service;
use crate::blocking::S3_THREADS_MAX;
use crate::catalog::Denial;
use crate::{Catalog, Origin, StoreError, Transfers};

/// For a client to send more of a body, or to take more of one.
const STALL_TIME_MAX: Duration = Duration::from_secs(60);
/// There is an event loop for every two CPUs, since its pool is as busy as it is.
const EVENT_LOOPS_MAX: usize = 4;

type Answer<T> = S3Result<S3Response<T>>;

/// It has threads of its own, so that no load on it delays the rest of control.
pub struct Server {
    runtimes: Vec<Handle>,
    turn: AtomicUsize,
    budget: Arc<Budget>,
    catalog: Arc<Catalog>,
    transfers: Arc<Transfers>,
}

impl Server {
    pub fn start(catalog: Arc<Catalog>, transfers: Arc<Transfers>) -> io::Result<Self> {
        crate::lifecycle::start(&catalog)?;
        let count =
            std::thread::available_parallelism().map_or(1, |cpus| cpus.get() / 2).clamp(1, EVENT_LOOPS_MAX);
        let start = |_| {
            let runtime = Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(S3_THREADS_MAX / count)
                .thread_name("s3")
                .build()?;
            let handle = runtime.handle().clone();
            let run = move || runtime.block_on(std::future::pending::<()>());
            std::thread::Builder::new().name("s3".into()).spawn(run).map(|_| handle)
        };
        let runtimes = (0..count).map(start).collect::<io::Result<_>>()?;
        let budget =
            Budget::new(getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize));
        Ok(Self { runtimes, turn: AtomicUsize::new(0), budget, catalog, transfers })
    }

    /// Where the next connection is to be adopted and served.
    pub fn runtime(&self) -> &Handle {
        &self.runtimes[self.turn.fetch_add(1, Ordering::Relaxed) % self.runtimes.len()]
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Makes room for it. `domains` are those under which a host's name gives a bucket, in lower case.
    pub async fn connection(&self, listener: Arc<str>, origin: Origin, domains: Arc<[String]>) -> Connection {
        let (mut config, domains) = (S3Config::default(), Domains(domains));
        config.xml_max_body_size = body::XML_BYTES_MAX;
        let mut builder = S3ServiceBuilder::new(Service(self.catalog.clone()));
        builder.set_config(Arc::new(StaticConfigProvider::new(config.into())));
        builder.set_auth(Authorizer(self.catalog.clone()));
        builder.set_access(Authorizer(self.catalog.clone()));
        if !domains.0.is_empty() {
            builder.set_host(domains.clone());
        }
        let account = self.budget.account(origin.peer.ip()).await;
        let client = Client { catalog: self.catalog.clone(), transfers: self.transfers.clone(), origin };
        let filter = Filter { service: builder.build(), client: Arc::new(client), domains };
        Connection::new(filter, account, listener)
    }
}

impl From<StoreError> for S3Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::OverQuota { .. } => {
                return custom_error(StatusCode::FORBIDDEN, "QuotaExceeded", error);
            }
            StoreError::Closed => {
                return Self::with_message(S3ErrorCode::OperationAborted, error.to_string());
            }
            StoreError::Forbidden => return Self::with_message(S3ErrorCode::AccessDenied, error.to_string()),
            StoreError::Changing => {
                return Self::with_message(S3ErrorCode::ServiceUnavailable, error.to_string());
            }
            _ => {}
        }
        if let StoreError::Lost(_) = error {
            return Self::with_message(S3ErrorCode::ServiceUnavailable, Denial::Offline.to_string());
        } else if !error.is_full() {
            return Self::with_message(S3ErrorCode::InternalError, format!("the bucket failed: {error}"));
        }
        custom_error(StatusCode::INSUFFICIENT_STORAGE, "InsufficientStorage", "the bucket's disk is full")
    }
}

/// One with a code that s3s does not know.
fn custom_error(status: StatusCode, code: &'static str, message: impl ToString) -> S3Error {
    let mut error = S3Error::with_message(S3ErrorCode::Custom(code.into()), message.to_string());
    error.set_status_code(status);
    error
}

fn with_header(mut error: S3Error, name: HeaderName, value: String) -> S3Error {
    error.set_headers(value.parse().map(|value| (name, value)).into_iter().collect());
    error
}
