//! S3 over HTTP. A request passes the [`filter`], s3s's signature check and [`access`], and is then carried out on a
//! thread that may block.

mod access;
mod buckets;
mod chunks;
mod conditions;
mod filter;
mod foreign;
mod headers;
mod ingest;
mod listing;
mod multipart;
mod rdma;
mod reading;
mod service;
mod spare;
mod writing;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::HeaderName;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use s3s::config::{S3Config, StaticConfigProvider};
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::{S3Error, S3ErrorCode, S3Response, S3Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};

use self::access::Authorizer;
use self::rdma::Client;
use self::service::Service;
use crate::blocking::S3_THREADS_MAX;
use crate::catalog::Denial;
use crate::{Catalog, Origin, StoreError, Transfers};

const HEAD_BYTES_MAX: usize = 256 << 10;
/// For a request's head, and so for a connection to be idle.
const HEAD_TIME_MAX: Duration = Duration::from_secs(30);
/// For a client to send more of a body, or to take more of one.
const STALL_TIME_MAX: Duration = Duration::from_secs(60);

type Answer<T> = S3Result<S3Response<T>>;

/// It has a thread of its own, so that no load on it delays the rest of control.
pub struct Server {
    runtime: Handle,
    service: S3Service,
    catalog: Arc<Catalog>,
    transfers: Arc<Transfers>,
}

impl Server {
    pub fn start(catalog: Arc<Catalog>, transfers: Arc<Transfers>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(S3_THREADS_MAX)
            .thread_name("s3")
            .build()?;
        let mut config = S3Config::default();
        config.xml_max_body_size = filter::XML_BYTES_MAX;
        let mut builder = S3ServiceBuilder::new(Service(catalog.clone()));
        builder.set_config(Arc::new(StaticConfigProvider::new(config.into())));
        builder.set_auth(Authorizer(catalog.clone()));
        builder.set_access(Authorizer(catalog.clone()));
        let server = Self { runtime: runtime.handle().clone(), service: builder.build(), catalog, transfers };
        std::thread::Builder::new()
            .name("s3".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(server)
    }

    /// Where connections are to be adopted and served.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub fn adopt(stream: std::net::TcpStream) -> io::Result<TcpStream> {
        stream.set_nodelay(true)?;
        sockopt::set_tcp_user_timeout(&stream, STALL_TIME_MAX.as_millis() as u32)?;
        TcpStream::from_std(stream)
    }

    pub fn connection(&self, origin: Origin) -> Connection {
        let client = Client { catalog: self.catalog.clone(), transfers: self.transfers.clone(), origin };
        Connection { service: self.service.clone(), client: Arc::new(client) }
    }
}

pub struct Connection {
    service: S3Service,
    client: Arc<Client>,
}

impl Connection {
    /// Until it ends.
    pub async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let mut builder = http1::Builder::new();
        builder.max_buf_size(HEAD_BYTES_MAX).timer(TokioTimer::new()).header_read_timeout(HEAD_TIME_MAX);
        let answer =
            service_fn(move |request| filter::answer(self.service.clone(), self.client.clone(), request));
        builder.serve_connection(TokioIo::new(stream), answer).await.map_err(io::Error::other)
    }
}

impl From<StoreError> for S3Error {
    fn from(error: StoreError) -> Self {
        log::error!("an S3 request failed: {error}");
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
