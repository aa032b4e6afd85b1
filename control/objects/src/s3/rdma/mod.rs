//! The two protocols for objects by RDMA, as they appear in HTTP. `docs/reference/s3-rdma.md` specifies them.

mod call;
mod channels;
mod sessions;
mod signature;

use std::sync::Arc;

use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use rocewell_boundary::RefusalCode;
use rocewell_wire::s3rdma::{Descriptor, Token, header, is_cuobject, route};
use rocewell_wire::sigv4::{EMPTY_PAYLOAD, UNSIGNED_PAYLOAD};
use s3s::{HttpResponse, S3Error, S3Result, s3_error};

use self::call::Call;
pub use self::channels::Buffer;
use super::exchange::Exchange;
use super::headers::text;
use super::{custom_error, foreign};
use crate::transfers::TransferError;
use crate::{Catalog, Origin, Transfers};

/// All that one HTTP connection's requests need for RDMA.
pub struct Client {
    pub catalog: Arc<Catalog>,
    pub transfers: Arc<Transfers>,
    pub origin: Origin,
}

pub enum Class {
    /// It sets RDMA up or takes it down.
    Route,
    /// An S3 operation, with the client's buffer if it is on a channel.
    S3(Option<Buffer>),
}

pub fn classify(client: &Arc<Client>, head: &Parts, is_empty: bool) -> S3Result<Class> {
    let exchange = Exchange::of(&head.extensions);
    // No bucket's name starts with a dot.
    let is_route =
        [route::SESSIONS, route::CHANNELS].iter().any(|routes| head.uri.path().starts_with(routes));
    let class = match text(&head.headers, header::TOKEN) {
        _ if is_route => Class::Route,
        _ if foreign::has_token(head, is_empty) => return Err(client.decline_token(exchange)),
        None => return Ok(Class::S3(None)),
        Some(token) if let Some(descriptor) = Descriptor::parse(token) => {
            Class::S3(Some(Buffer::new(client.transfers.clone(), descriptor, exchange.clone())))
        }
        Some(token) if is_cuobject(token) || Token::parse(token).is_some() => {
            return Err(client.decline_token(exchange));
        }
        Some(_) => return Err(invalid(format_args!("{} is malformed", header::TOKEN))),
    };
    // What is said of the body cannot be held against the bytes that take its place.
    let hash = text(&head.headers, "x-amz-content-sha256");
    let is_described = hash.is_some_and(|hash| ![EMPTY_PAYLOAD, UNSIGNED_PAYLOAD].contains(&hash))
        || head.headers.contains_key("x-amz-decoded-content-length");
    if is_empty && !is_described {
        Ok(class)
    } else {
        Err(invalid("a request for RDMA has no body, and describes none"))
    }
}

pub async fn answer(client: Arc<Client>, head: Parts) -> S3Result<HttpResponse> {
    let (operation, work): (_, fn(&Call<'_>) -> _) = match head.uri.path() {
        route::PREPARE => ("RdmaPrepare", sessions::prepare),
        route::READY => ("RdmaReady", sessions::ready),
        route::CANCEL => ("RdmaCancel", sessions::cancel),
        route::CONNECT => ("RdmaConnect", channels::connect),
        route::DISCONNECT => ("RdmaDisconnect", channels::disconnect),
        _ => return Err(s3_error!(NotImplemented, "there is no such route")),
    };
    let exchange = Exchange::of(&head.extensions).clone();
    exchange
        .note(|record| (record.operation, record.bucket, record.key) = (Some(operation.into()), None, None));
    if head.method != Method::POST || head.uri.query().is_some() {
        return Err(invalid("this route takes a POST without a query"));
    }
    let caller = signature::verify(&client.catalog, &head)?;
    exchange.admit(&caller.access_key)?;
    let answer = tokio::task::spawn_blocking(move || {
        work(&Call { client: &client, caller, headers: head.headers, exchange })
    });
    answer.await.map_err(S3Error::internal_error)?
}

impl Client {
    /// Never with a status of success: a client takes that for a PUT that has moved its data.
    fn decline_token(&self, exchange: &Exchange) -> S3Error {
        self.decline(
            exchange,
            (header::REPLY, "501"),
            "this kind of token needs a transport that this server lacks",
        )
    }

    fn decline(&self, exchange: &Exchange, sign: (&'static str, &'static str), cause: &str) -> S3Error {
        self.transfers.count_decline();
        exchange.note(|record| record.refusal = Some(RefusalCode::RdmaDeclined));
        let mut error = s3_error!(NotImplemented, "{cause}; send the request without RDMA");
        let sign = (HeaderName::from_static(sign.0), HeaderValue::from_static(sign.1));
        let xml = (CONTENT_TYPE, HeaderValue::from_static("application/xml"));
        error.set_headers([xml, sign].into_iter().collect());
        error
    }
}

fn invalid(cause: impl ToString) -> S3Error {
    TransferError::Invalid(cause.to_string()).into()
}

/// The codes are versitygw's.
impl From<TransferError> for S3Error {
    fn from(error: TransferError) -> Self {
        let (status, code) = match error {
            TransferError::Store(error) => return error.into(),
            TransferError::Invalid(_) => (StatusCode::BAD_REQUEST, "InvalidRdmaRequest"),
            TransferError::WrongCookie => (StatusCode::FORBIDDEN, "AccessDenied"),
            TransferError::Unknown => (StatusCode::NOT_FOUND, "NoSuchRdmaSession"),
            TransferError::Spent => (StatusCode::CONFLICT, "RdmaSessionConflict"),
            TransferError::Full(_) => (StatusCode::TOO_MANY_REQUESTS, "RdmaResourceLimit"),
            TransferError::Failed(_) => (StatusCode::BAD_GATEWAY, "RdmaTransferFailed"),
            TransferError::NoFabric(_) | TransferError::Unlinked => {
                (StatusCode::SERVICE_UNAVAILABLE, "RdmaServiceUnavailable")
            }
        };
        custom_error(status, code, error)
    }
}
