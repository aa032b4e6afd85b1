//! Signed requests to one S3 server.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, SystemTime};

use rocewell_wire::sigv4::{self, UNSIGNED_PAYLOAD};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::NextTimeout;
use ureq::{Agent, Body};

use super::socket::Dialer;
use super::{Options, Url, url};
use crate::interrupt;
use crate::{Error, ErrorKind, https};

const KEY_BYTES_MAX: usize = 1024;
const CONNECTIONS_KEPT: usize = 64;
/// A longer body waits for the server's word, or its refusal would be lost in a broken connection.
const UNANNOUNCED_BYTES_MAX: usize = 64 << 10;
const ERROR_BYTES_MAX: u64 = 64 << 10;
/// A page of a thousand keys of the greatest length, each byte escaped, is about 3 MiB.
const DOCUMENT_BYTES_MAX: u64 = 8 << 20;
const TIMEOUT_MAX: Duration = Duration::from_secs(u32::MAX as u64);

pub(super) struct Http {
    agent: Agent,
    pub url: Url,
    pub address: SocketAddr,
    pub options: Options,
}

pub(super) struct Call<'a> {
    pub method: Method,
    /// Percent-encoded.
    pub path: &'a str,
    /// Names, and values that are not encoded.
    pub query: Vec<(&'static str, String)>,
    pub headers: Vec<(&'a str, String)>,
    pub body: &'a [u8],
    /// How many bytes it moves at most, by either way.
    pub load: usize,
}

impl<'a> Call<'a> {
    pub fn new(method: Method, path: &'a str) -> Self {
        Self { method, path, query: Vec::new(), headers: Vec::new(), body: &[], load: 0 }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn asking(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub fn if_match(self, etag: Option<&str>) -> Result<Self, Error> {
        match etag.map(|etag| etag.trim_matches('"')) {
            None => Ok(self),
            Some(etag)
                if (1..=KEY_BYTES_MAX).contains(&etag.len())
                    && etag.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"') =>
            {
                Ok(self.with("if-match", format_args!("\"{etag}\"")))
            }
            Some(etag) => Err(Error::invalid(format!("{etag:?} is not an ETag"))),
        }
    }

    /// As a signature needs it.
    fn encoded_query(&self) -> String {
        let encode = |(name, value): &(_, String)| (*name, sigv4::encode_path(value).replace('/', "%2F"));
        let mut pairs: Vec<(&str, _)> = self.query.iter().map(encode).collect();
        pairs.sort_unstable();
        Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}={value}"))).join("&")
    }
}

/// A request that did not succeed.
pub(super) struct HttpError {
    pub error: Error,
    /// The status and S3's code, if there was an answer.
    pub answer: Option<(u16, String)>,
}

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self { error, answer: None }
    }
}

impl From<HttpError> for Error {
    fn from(failure: HttpError) -> Self {
        failure.error
    }
}

impl Http {
    /// It keeps to one of a name's addresses, since a channel leads to one machine.
    pub fn new(url: Url, mut options: Options) -> Result<Self, Error> {
        options.timeout = options.timeout.min(TIMEOUT_MAX);
        let unknown = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Unavailable, format!("cannot reach {}: {cause}", url.host()))
        };
        let found =
            Vec::from_iter((url.host(), url.port()).to_socket_addrs().map_err(|error| unknown(&error))?);
        let timeout = NextTimeout { after: options.timeout.into(), ..NextTimeout::default() };
        let answering =
            found.iter().find(|address| found.len() == 1 || Dialer(**address).dial(timeout).is_ok());
        interrupt::check()?;
        let address = *answering.ok_or_else(|| unknown(&"none of its addresses answers"))?;
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections(CONNECTIONS_KEPT)
            .max_idle_connections_per_host(CONNECTIONS_KEPT)
            .timeout_connect(Some(options.timeout))
            .build();
        let agent = match url.is_https() {
            true => https::agent_over(Dialer(address), config, url.host(), options.ca_bundle.as_deref())?,
            false => Agent::with_parts(config, Dialer(address), DefaultResolver::default()),
        };
        Ok(Self { agent, url, address, options })
    }

    /// For people.
    pub fn protocol(&self) -> &'static str {
        if self.url.is_https() { "HTTPS" } else { "HTTP" }
    }

    pub fn bucket_path(&self) -> String {
        format!("/{}", self.url.bucket())
    }

    pub fn path_of(&self, key: &str) -> Result<String, Error> {
        Self::path_in(self.url.bucket(), key)
    }

    pub fn path_in(bucket: &str, key: &str) -> Result<String, Error> {
        url::check_bucket(bucket).map_err(Error::invalid)?;
        if !(1..=KEY_BYTES_MAX).contains(&key.len()) {
            return Err(Error::invalid(format!("a key has from 1 to {KEY_BYTES_MAX} bytes")));
        }
        Ok(format!("/{bucket}/{}", sigv4::encode_path(key)))
    }

    pub fn send(&self, call: &Call<'_>) -> Result<Response<Body>, HttpError> {
        let time = sigv4::format_time(SystemTime::now());
        let mut headers = vec![
            ("host", self.url.authority.as_str()),
            ("x-amz-content-sha256", UNSIGNED_PAYLOAD),
            ("x-amz-date", &time),
        ];
        headers.extend(call.headers.iter().map(|(name, value)| (*name, value.as_str())));
        headers.sort_unstable();
        let Options { access_key, secret, region, timeout, .. } = &self.options;
        let (method, path, payload_hash) = (call.method.as_str(), call.path, UNSIGNED_PAYLOAD);
        let query = call.encoded_query();
        let signed = sigv4::Request {
            method,
            path,
            query: &query,
            headers: &headers,
            payload_hash,
            time: &time,
            region,
            service: "s3",
        };
        let scheme = if self.url.is_https() { "https" } else { "http" };
        let mark = if query.is_empty() { "" } else { "?" };
        let uri = format!("{scheme}://{}{path}{mark}{query}", self.address);
        let mut request = Request::builder().method(method).uri(uri);
        request = request.header("authorization", signed.authorization(access_key, secret));
        headers.extend((call.body.len() > UNANNOUNCED_BYTES_MAX).then_some(("expect", "100-continue")));
        // Not signed, since a proxy that traces replaces it.
        headers.extend(self.options.traceparent.as_deref().map(|value| ("traceparent", value)));
        request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let time_limit = Some(*timeout + Duration::from_secs(call.load as u64 >> 20));
        let response = match call.method {
            Method::PUT | Method::POST => {
                self.run(request.body(call.body).map_err(Error::invalid)?, time_limit)
            }
            _ => self.run(request.body(()).map_err(Error::invalid)?, time_limit),
        };
        match response.map_err(|error| self.broken(error.into_io()))? {
            response if response.status().is_success() => Ok(response),
            mut response => {
                let body = response.body_mut().with_config().limit(ERROR_BYTES_MAX).read_to_string();
                let fault = body.ok().and_then(|body| quick_xml::de::from_str(&body).ok());
                Err(refusal(response.status(), fault))
            }
        }
    }

    /// For a call whose answer is XML.
    pub fn document<T: DeserializeOwned>(&self, call: &Call<'_>) -> Result<T, Error> {
        let body = self.send(call)?.body_mut().with_config().limit(DOCUMENT_BYTES_MAX).read_to_string();
        let body = body.map_err(|error| self.broken(error.into_io()))?;
        // A copy or a completion can fail after its status has been sent.
        if let Ok(fault) = quick_xml::de::from_str(&body) {
            return Err(refusal(StatusCode::INTERNAL_SERVER_ERROR, Some(fault)).error);
        }
        quick_xml::de::from_str(&body)
            .map_err(|error| Error::new(ErrorKind::Protocol, format!("the server's XML is wrong: {error}")))
    }

    /// With one limit on the whole, ureq would start a thread for each request.
    fn run(
        &self,
        request: Request<impl ureq::AsSendBody>,
        time_limit: Option<Duration>,
    ) -> Result<Response<Body>, ureq::Error> {
        let request = self.agent.configure_request(request);
        let request = request.timeout_send_request(time_limit).timeout_send_body(time_limit);
        self.agent.run(request.timeout_recv_response(time_limit).timeout_recv_body(time_limit).build())
    }

    pub fn broken(&self, error: io::Error) -> Error {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
        let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
        // ureq does not export the type of this error.
        if matches!(inner, Some(ureq::Error::Protocol(cause)) if cause.to_string().starts_with("http parse fail"))
        {
            let cure = "use the address of an `s3` listener, which `rocewell listener list` shows";
            return Error::new(ErrorKind::Protocol, format!("{} does not speak HTTP; {cure}", self.address));
        }
        let kind = match (error.kind(), inner) {
            (TimedOut, _) | (_, Some(ureq::Error::Timeout(_))) => ErrorKind::TimedOut,
            (_, Some(ureq::Error::Protocol(_))) => ErrorKind::Protocol,
            (ConnectionRefused | HostUnreachable | NetworkUnreachable, _) => ErrorKind::Unavailable,
            _ => ErrorKind::Disconnected,
        };
        // Of a TLS handshake, or an interruption.
        let own = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>());
        let kind = own.map_or(kind, Error::kind);
        Error::new(kind, format!("the request to {} failed: {error}", self.address))
    }
}

pub(super) fn text<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn etag(response: &Response<Body>) -> String {
    text(response, "etag").unwrap_or_default().trim_matches('"').to_owned()
}

/// A header that the answer must have.
pub(super) fn stated<T>(
    response: &Response<Body>,
    name: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, Error> {
    let found = text(response, name).and_then(parse);
    found.ok_or_else(|| Error::new(ErrorKind::Protocol, format!("the server's {name} is missing or wrong")))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Fault {
    code: String,
    message: Option<String>,
}

fn refusal(status: StatusCode, fault: Option<Fault>) -> HttpError {
    let Fault { code, message } = fault.unwrap_or_else(|| Fault { code: status.to_string(), message: None });
    let kind = match status.as_u16() {
        412 => ErrorKind::Changed,
        400 | 411..=416 => ErrorKind::InvalidInput,
        401 | 403 => ErrorKind::PermissionDenied,
        404 if !code.contains("Rdma") => ErrorKind::NotFound,
        404 | 502 => ErrorKind::Disconnected,
        429 | 501 | 503 => ErrorKind::Unavailable,
        500 => ErrorKind::Storage,
        507 => ErrorKind::StorageFull,
        _ => ErrorKind::Protocol,
    };
    let message = message.map(|message| format!(": {message}")).unwrap_or_default();
    let error =
        Error::new(kind, format!("the server answered {code}{message}").replace(char::is_control, " "));
    HttpError { error, answer: Some((status.as_u16(), code)) }
}
