//! TLS for the admin API and the `s3` listeners. Each of those bounds its connections, and so its handshakes.

use std::borrow::Borrow;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rocewell_boundary::{Caller, Refusal, RefusalCode};
use rocewell_objects::{RequestId, blocking};
use rustls::AlertDescription::{
    self, BadCertificate, CertificateExpired, CertificateUnknown, DecryptError, UnknownCA,
};
use rustls::PeerIncompatible;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::certificates::{Certificates, Subject};
use crate::model::events::Events;

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// Of records that wait for the socket. It holds one chunk of an object, which then takes one system call.
const SEND_BYTES_MAX: usize = 320 << 10;
/// Of a plain request. Closing with input unread would reset the connection, and lose the refusal.
const DISCARDED_BYTES_MAX: u64 = 1 << 20;
const INSPECTION_INTERVAL: Duration = Duration::from_secs(1);
const HTTPS_ONLY: &str = "this port speaks HTTPS only, and the request was plain HTTP";

#[derive(Debug, thiserror::Error)]
enum HandshakeError {
    #[error("there is no certificate to present; see `rocewell status`")]
    NoCertificate,
    #[error("{HTTPS_ONLY}")]
    Plain,
    #[error("it took over {} s", HANDSHAKE_TIME_MAX.as_secs())]
    TimedOut,
    #[error(
        "the client does not accept the certificate ({0:?}); see its dates, its names and the client's CAs"
    )]
    Distrusted(AlertDescription),
    #[error("the client offers neither TLS 1.2 nor TLS 1.3")]
    OldVersion,
    #[error("the client left, as some do when they do not accept the certificate: {0}")]
    Left(io::Error),
    #[error(transparent)]
    Tls(rustls::Error),
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        use PeerIncompatible::{
            SignatureAlgorithmsExtensionRequired, Tls12NotOffered, Tls12NotOfferedOrEnabled,
        };
        match error.downcast() {
            // The last is for a signature that is not that of the CA that the client knows by that name.
            Ok(rustls::Error::AlertReceived(
                alert @ (UnknownCA | BadCertificate | CertificateExpired | CertificateUnknown | DecryptError),
            )) => Self::Distrusted(alert),
            // That extension came with TLS 1.2.
            Ok(rustls::Error::PeerIncompatible(
                Tls12NotOffered | Tls12NotOfferedOrEnabled | SignatureAlgorithmsExtensionRequired,
            )) => Self::OldVersion,
            Ok(error) => Self::Tls(error),
            Err(error) => Self::Left(error),
        }
    }
}

/// Whose connection it is.
#[derive(Clone)]
struct Client {
    subject: Subject,
    peer: SocketAddr,
    events: Arc<Events>,
}

impl Client {
    fn refuse(&self, code: RefusalCode, cause: String) {
        let (caller, listener) = match &self.subject {
            Subject::Admin => (Caller::Admin, ""),
            Subject::Listener(name) => (Caller::UNNAMED_CLIENT, name.as_str()),
        };
        self.events.refuse(Refusal::new(code, cause, caller, listener, self.peer));
    }

    fn fail_handshake(&self, error: HandshakeError) {
        let code = match error {
            HandshakeError::Plain => RefusalCode::PlainHttp,
            HandshakeError::TimedOut => RefusalCode::TimedOut,
            HandshakeError::Distrusted(_) | HandshakeError::Left(_) => RefusalCode::CertificateRejected,
            HandshakeError::NoCertificate => RefusalCode::NotReady,
            HandshakeError::OldVersion | HandshakeError::Tls(_) => RefusalCode::TlsFailed,
        };
        self.refuse(code, format!("a TLS handshake failed: {error}"));
    }
}

/// A TCP connection, or what meters one.
pub trait Socket: AsyncRead + AsyncWrite + Borrow<TcpStream> + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Borrow<TcpStream> + Unpin + Send + 'static> Socket for S {}

#[derive(Clone)]
pub struct Https {
    certificates: Certificates,
    /// One thread does all handshakes, so that a flood of them holds up neither control nor a connection that is made.
    handshakes: Handle,
    events: Arc<Events>,
}

impl Https {
    pub fn start(certificates: Certificates, events: Arc<Events>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_time().build()?;
        let https = Self { certificates: certificates.clone(), handshakes: runtime.handle().clone(), events };
        std::thread::Builder::new()
            .name("https".into())
            .spawn(move || runtime.block_on(inspect_files(certificates)))?;
        Ok(https)
    }

    /// `None` after a failure, which is recorded.
    pub async fn accept<S: Socket>(
        &self,
        subject: Subject,
        stream: S,
        peer: SocketAddr,
    ) -> Option<Secured<S>> {
        // Dropping the set ends the handshake.
        let (mut task, client) = (JoinSet::new(), Client { subject, peer, events: self.events.clone() });
        task.spawn_on(handshake(self.certificates.clone(), client.clone(), stream), &self.handshakes);
        Some(Secured { stream: task.join_next().await?.ok()??, client })
    }
}

/// Dropping it records the failure of TLS that ended it, if one did.
pub struct Secured<S> {
    pub stream: TlsStream<S>,
    client: Client,
}

impl<S> Drop for Secured<S> {
    fn drop(&mut self) {
        let Self { stream, client } = self;
        // rustls repeats it.
        if let Err(error) = stream.get_mut().1.process_new_packets() {
            client.refuse(RefusalCode::TlsFailed, format!("a TLS connection failed: {error}"));
        }
    }
}

async fn handshake<S: Socket>(
    certificates: Certificates,
    client: Client,
    mut stream: S,
) -> Option<TlsStream<S>> {
    let (deadline, mut first) = (Instant::now() + HANDSHAKE_TIME_MAX, [0]);
    let (subject, failed) = (&client.subject, |error| client.fail_handshake(error));
    // A load balancer's probe leaves without a word, which is no failure.
    let tcp: &TcpStream = stream.borrow();
    if timeout_at(deadline, tcp.peek(&mut first)).await.is_ok_and(|peeked| !matches!(peeked, Ok(1))) {
        return None;
    }
    // A method's name begins so, and no record does.
    if first[0].is_ascii_uppercase() {
        failed(HandshakeError::Plain);
        _ = timeout_at(deadline, refuse_plain(&mut stream, subject, first == *b"H")).await;
        return None;
    }
    let accept = async {
        let config = certificates.server_config(subject).ok_or(HandshakeError::NoCertificate)?;
        let limit =
            |connection: &mut rustls::ServerConnection| connection.set_buffer_limit(Some(SEND_BYTES_MAX));
        Ok(TlsAcceptor::from(config).accept_with(stream, limit).await?)
    };
    timeout_at(deadline, accept).await.unwrap_or(Err(HandshakeError::TimedOut)).map_err(failed).ok()
}

/// In the form of the port's other errors. The status line has the cause too, since an answer to HEAD has no body.
async fn refuse_plain(stream: &mut impl Socket, subject: &Subject, is_head: bool) -> io::Result<()> {
    let (kind, body) = match subject {
        Subject::Admin => ("json", serde_json::json!({ "error": HTTPS_ONLY, "code": "invalid" }).to_string()),
        Subject::Listener(_) => {
            let fields =
                format!("<Message>{HTTPS_ONLY}</Message><RequestId>{}</RequestId>", RequestId::generate());
            ("xml", format!("<Error><Code>InvalidRequest</Code>{fields}</Error>"))
        }
    };
    let answer = format!(
        "HTTP/1.1 400 HTTPS Required\r\ncontent-type: application/{kind}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{}",
        body.len(),
        if is_head { "" } else { &body }
    );
    stream.write_all(answer.as_bytes()).await?;
    stream.shutdown().await?;
    tokio::io::copy(&mut stream.take(DISCARDED_BYTES_MAX), &mut tokio::io::sink()).await.map(drop)
}

async fn inspect_files(certificates: Certificates) {
    loop {
        sleep(INSPECTION_INTERVAL).await;
        let certificates = certificates.clone();
        if !certificates.is_empty()
            && let Ok(done) = blocking::spawn(move || certificates.inspect_files())
        {
            _ = done.await;
        }
    }
}
