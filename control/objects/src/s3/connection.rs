//! One client's connection: its requests in turn, the answer to each, and its record.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::{Buf, Bytes};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, Request, StatusCode, Version};
use rocewell_boundary::{Caller, Refusal, RefusalCode};
use s3s::{HttpResponse, s3_error};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::budget::Account;
use super::exchange::Exchange;
use super::filter::Filter;
use super::receiving::{HEAD_TIME_MAX, PARSER_BYTES, Stream, first_bytes, receive};
use super::socket::{Output, Sender, Socket};
use super::{errors, refusals};
use crate::record::Record;

/// For a connection that has made a signed request. Any other has as long as a head.
const IDLE_TIME_MAX: Duration = Duration::from_secs(300);
/// Closing with input unread would reset the connection, and the client could lose the answer (RFC 9112, 9.6).
const LINGER_TIME_MAX: Duration = Duration::from_secs(5);
/// The first byte of a client's hello (RFC 8446, 5.1).
const TLS_HANDSHAKE: u8 = 22;

pub struct Connection {
    filter: Filter,
    account: Arc<Account>,
    listener: Arc<str>,
}

impl Connection {
    pub(super) fn new(filter: Filter, account: Arc<Account>, listener: Arc<str>) -> Self {
        Self { filter, account, listener }
    }

    /// On the runtime that is to serve it.
    pub fn adopt(&self, stream: std::net::TcpStream) -> io::Result<Socket> {
        Socket::new(stream, self.account.clone())
    }

    /// Ends when the connection must close to make room, whatever it is doing.
    pub async fn evicted(&self) {
        let (cause, peer) = (self.account.evicted().await, self.filter.client.origin.peer);
        let cause = format_args!("an S3 connection was closed to make room: {cause}");
        let refusal = Refusal::new(RefusalCode::NoRoom, cause, Caller::UNNAMED_CLIENT, &self.listener, peer);
        self.filter.client.catalog.refuse(refusal);
    }

    pub async fn serve_plain(&self, mut socket: Socket) -> io::Result<()> {
        let sender = socket.sender();
        self.serve(Output { stream: &mut socket, sender, is_plain: true }).await
    }

    /// `stream` is TLS over the socket of `sender`.
    pub async fn serve_secured(&self, stream: &mut impl Stream, sender: Sender) -> io::Result<()> {
        self.serve(Output { stream, sender, is_plain: false }).await
    }

    async fn serve(&self, mut output: Output<'_, impl Stream>) -> io::Result<()> {
        let (mut input, mut patience) = (Bytes::new(), HEAD_TIME_MAX);
        loop {
            if input.is_empty() {
                let Ok(first) = timeout(patience, first_bytes(output.stream)).await else { break };
                input = first?;
            }
            if input.is_empty() {
                break;
            }
            self.account.charge_unsigned(PARSER_BYTES + input.len());
            let record = Record::new(self.listener.clone(), self.filter.client.origin.peer);
            let exchange = Exchange::new(self.account.clone(), output.sender.presence(), record);
            // Boxed, or an idle connection would take as much memory as a request.
            let goes_on = Box::pin(self.exchange(&mut output, &mut input, &exchange)).await;
            if exchange.note(|record| record.is_authenticated) {
                patience = IDLE_TIME_MAX;
            }
            self.account.end_request();
            drop(exchange);
            if !goes_on? {
                break;
            }
        }
        drop(input);
        let linger = async {
            output.stream.shutdown().await?;
            while !first_bytes(output.stream).await?.is_empty() {
                self.account.end_request();
            }
            Ok(())
        };
        timeout(LINGER_TIME_MAX, linger).await.unwrap_or(Ok(()))
    }

    /// Says whether another request may follow.
    async fn exchange(
        &self,
        output: &mut Output<'_, impl Stream>,
        input: &mut Bytes,
        exchange: &Exchange,
    ) -> io::Result<bool> {
        let (began, mut is_persistent) = (Instant::now(), false);
        let is_hello = output.is_plain && input.first() == Some(&TLS_HANDSHAKE);
        let received = receive(output.stream, input, exchange, |request| {
            is_persistent = allows_another(&request);
            self.filter.answer(request, exchange)
        });
        let mut response = match received.await {
            Ok(response) => response,
            Err(Some(_)) if is_hello => {
                exchange.note(|record| record.refusal = Some(RefusalCode::HttpsOff));
                let cause = "the client began a TLS handshake, and this port has TLS off";
                errors::response(s3_error!(InvalidRequest, "{cause}"))
            }
            Err(Some(error)) => errors::response(error),
            Err(None) => return Ok(false),
        };
        exchange.note(|record| errors::complete(&mut response, record));
        let goes_on = is_persistent && exchange.is_body_read();
        if !goes_on {
            *input = Bytes::new();
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let sent = send(output, response, exchange).await;
        exchange.note(|record| {
            (record.is_complete, record.latency) = (sent.is_ok(), began.elapsed());
            self.finish(record);
        });
        sent.map(|()| goes_on)
    }

    /// Once for every request.
    fn finish(&self, record: &Record) {
        self.filter.client.catalog.report(record);
        let catalog = &self.filter.client.catalog;
        if let Some(message) = record.message.as_ref().filter(|_| record.status == 500) {
            record.log_failure(message);
        }
        refusals::of(record, catalog).into_iter().for_each(|refusal| catalog.refuse(refusal));
    }
}

fn allows_another(request: &Request<Incoming>) -> bool {
    let options = request.headers().get_all(CONNECTION).into_iter();
    let mut options = options.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    // hyper sends no 100 for an empty body, after which botocore misreads the connection's next answer.
    let misses_continue =
        request.headers().contains_key(EXPECT) && hyper::body::Body::is_end_stream(request.body());
    request.version() == Version::HTTP_11
        && !misses_continue
        && !options.any(|option| option.trim_ascii().eq_ignore_ascii_case(b"close"))
}

async fn send(
    output: &mut Output<'_, impl Stream>,
    response: HttpResponse,
    exchange: &Exchange,
) -> io::Result<()> {
    let (mut head, mut body) = response.into_parts();
    let (mut body, download) = match exchange.take_content().filter(|_| head.status.is_success()) {
        Some(content) => content,
        None => (body.store_all_limited(usize::MAX).await.map_err(io::Error::other)?, None),
    };
    let length = body.len() as u64 + download.as_ref().map_or(0, |download| download.length());
    if [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status) {
        head.headers.remove(CONTENT_LENGTH);
        body.clear();
    } else if exchange.note(|record| record.method == Some(Method::HEAD)) {
        head.headers.entry(CONTENT_LENGTH).or_insert(length.into());
        body.clear();
    } else {
        head.headers.insert(CONTENT_LENGTH, length.into());
    }
    let length = body.len() as u64;
    output.stream.write_all_buf(&mut encode(head)?.chain(body)).await?;
    output.stream.flush().await?;
    exchange.note(|record| record.sent += length);
    match download {
        Some(download) => download.send(output, exchange).await,
        None => Ok(()),
    }
}

fn encode(Parts { status, headers, .. }: Parts) -> io::Result<Bytes> {
    let mut head = Vec::with_capacity(512);
    write!(head, "HTTP/1.1 {status}\r\ndate: {}\r\n", httpdate::HttpDate::from(SystemTime::now()))?;
    for (name, value) in &headers {
        for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
            head.extend_from_slice(part);
        }
    }
    head.extend_from_slice(b"\r\n");
    Ok(head.into())
}
