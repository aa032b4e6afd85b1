//! The handshake, on a socket that may or may not wait.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Waker};

use rocewell_auth::{HostTlsKey, IdentityError, Psk, PskIdentity};
use rocewell_engine::Span;
use s2n_tls::callbacks::{ClientHelloCallback, ConnectionFuture};
use s2n_tls::config::Config;
use s2n_tls::connection::Connection;
use s2n_tls::enums::PskHmac;
use s2n_tls::error::Error;

use crate::driver::{Driver, Io};
use crate::hello::{self, HelloError, Offer};
use crate::session::{self, Peer, Session, SetupError};

/// All that a peer may send before its first PDU. Two ClientHellos with the largest key shares take less than half.
const INPUT_BYTES_MAX: usize = 16 << 10;
/// Each costs a few hashes to try. Linux offers one, and our initiator two.
const IDENTITIES_MAX: usize = 8;
const CLOSE_NOTIFY: u8 = 0;
/// The alert handshake_failure, whatever the cause. The library would send close_notify, which peers take for no error.
const REFUSAL: [u8; 7] = [21, 3, 3, 0, 2, 2, 40];

static HOST: LazyLock<Result<Config, SetupError>> = LazyLock::new(|| Ok(session::settings()?.build()?));
static CONTROLLER: LazyLock<Result<Config, SetupError>> = LazyLock::new(|| {
    let mut settings = session::settings()?;
    settings.set_client_hello_callback(ChooseKey)?;
    Ok(settings.build()?)
});

/// By the host's NQN.
pub type HostKeys = BTreeMap<String, HostTlsKey>;

/// "It" is the peer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error(transparent)]
    Hello(#[from] HelloError),
    #[error(transparent)]
    Identity(#[from] IdentityError),
    #[error("it has no TLS key here")]
    UnknownHost,
    #[error(
        "its key is not the host's key here, or was derived otherwise than the host's `tls_key_derivation` says"
    )]
    WrongKey,
    #[error(
        "it does not use the hash that its identity names; tlshd 1.0 cannot use SHA-384, so make a key with --hmac=1"
    )]
    BinderHash,
    #[error("it did not use the pre-shared key")]
    KeyUnused,
    #[error("it sent more than a handshake needs")]
    TooLong,
    #[error("it sent TLS alert {0}")]
    Alert(u8),
    #[error("it closed the connection")]
    Closed,
    #[error("socket error: {0}")]
    Socket(io::ErrorKind),
    #[error("it does not offer the cipher suite for its key's hash")]
    NoCipherSuite,
    #[error("it offers none of the groups X25519, P-256 and P-384")]
    NoGroup,
    #[error("the TLS library says: {0}")]
    Protocol(&'static str),
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::Closed,
            kind => Self::Socket(kind),
        }
    }
}

pub struct Handshake {
    driver: Driver,
    is_host: bool,
    input_left: usize,
    unsent: Vec<u8>,
    /// Until then there are no keys, and an alert goes in the clear.
    has_sent: bool,
}

impl Handshake {
    pub fn controller(keys: Arc<HostKeys>) -> Result<Self, SetupError> {
        let mut connection = session::connection(false, &CONTROLLER)?;
        connection.set_application_context(Choice { keys, names: None, refusal: None });
        // The library wants one for any callback. Ours never waits.
        connection.set_waker(Some(Waker::noop()))?;
        Self::new(connection, false)
    }

    /// The controller chooses among `offers`.
    pub fn host(offers: &[Psk]) -> Result<Self, SetupError> {
        let mut connection = session::connection(true, &HOST)?;
        offers.iter().try_for_each(|psk| append(&mut connection, psk))?;
        Self::new(connection, true)
    }

    fn new(connection: Connection, is_host: bool) -> Result<Self, SetupError> {
        Ok(Self {
            driver: Driver::new(connection)?,
            is_host,
            input_left: INPUT_BYTES_MAX,
            unsent: Vec::new(),
            has_sent: false,
        })
    }

    /// The host and the subsystem that its identity has claimed, once it has. Only a session proves them.
    pub fn claimed_names(&self) -> Option<&(String, String)> {
        self.choice()?.names.as_ref()
    }

    /// Whether [`Self::advance`] waits for room in the socket, and not for input.
    pub fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Goes on until the socket would block. It reads nothing beyond the handshake. A session or an error ends it.
    pub fn advance(&mut self, mut socket: impl Read + Write) -> Result<Option<Session>, HandshakeError> {
        loop {
            if !self.flush(&mut socket)? {
                return Ok(None);
            } else if self.driver.connection().handshake_complete() {
                return self.finish().map(Some);
            }
            let (mut output, mut failure, input_left) = (Vec::new(), None, &mut self.input_left);
            // Its flight goes out in one piece, before it waits for the answer.
            let has_written = Cell::new(false);
            let read = &mut |room| match has_written.get() {
                true => 0,
                false => read(&mut socket, room, input_left).unwrap_or_else(|error| {
                    failure = Some(error);
                    0
                }),
            };
            let write = &mut |bytes: &[u8]| {
                has_written.set(true);
                output.extend_from_slice(bytes);
            };
            let outcome = self.driver.negotiate(Io { read, write });
            self.has_sent |= !output.is_empty();
            self.unsent = output;
            match (failure, outcome) {
                (Some(failure), _) => return Err(failure),
                (None, Poll::Ready(Err(error))) => {
                    let cause = self.explain(&error);
                    match self.has_sent {
                        true => self.driver.close(&mut |alert| self.unsent.extend_from_slice(alert)),
                        false => self.unsent = REFUSAL.into(),
                    }
                    _ = self.flush(&mut socket);
                    return Err(cause);
                }
                (None, Poll::Pending) if self.unsent.is_empty() => return Ok(None),
                (None, _) => {}
            }
        }
    }

    /// Returns whether all has gone.
    fn flush(&mut self, socket: &mut impl Write) -> io::Result<bool> {
        while !self.unsent.is_empty() {
            match socket.write(&self.unsent) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if is_busy(&error) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    fn choice(&self) -> Option<&Choice> {
        self.driver.connection().application_context()
    }

    fn explain(&self, error: &Error) -> HandshakeError {
        let connection = self.driver.connection();
        match (self.choice(), connection.alert()) {
            (Some(Choice { refusal: Some(refusal), .. }), _) => refusal.clone(),
            (_, Some(CLOSE_NOTIFY)) => HandshakeError::Closed,
            (_, Some(alert)) => HandshakeError::Alert(alert),
            _ => match error.name() {
                "S2N_ERR_BAD_PSK_BINDER" => HandshakeError::WrongKey,
                "S2N_ERR_CIPHER_NOT_SUPPORTED" => HandshakeError::NoCipherSuite,
                "S2N_ERR_INVALID_SUPPORTED_GROUP_STATE" => HandshakeError::NoGroup,
                _ => HandshakeError::Protocol(error.message()),
            },
        }
    }

    fn finish(&self) -> Result<Session, HandshakeError> {
        let connection = self.driver.connection();
        let mut identity = vec![0; connection.negotiated_psk_identity_length().map_err(SetupError::from)?];
        if identity.is_empty() {
            return Err(HandshakeError::KeyUnused);
        }
        let export = |identity: &mut [u8]| {
            connection.negotiated_psk_identity(identity)?;
            let cipher_suite = connection.cipher_suite()?.to_owned();
            let mut state = vec![0; connection.serialization_length()?];
            connection.serialize(&mut state)?;
            Ok::<_, SetupError>((cipher_suite, state))
        };
        let (cipher_suite, state) = export(&mut identity)?;
        let PskIdentity { host, subsystem, .. } = PskIdentity::parse(&identity)?;
        let key = self.choice().and_then(|choice| choice.keys.get(host)).map(|it| it.key.id());
        let peer = Peer { host: host.to_owned(), subsystem: subsystem.to_owned(), key };
        Ok(Session { peer, cipher_suite, is_host: self.is_host, state })
    }
}

fn is_busy(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Returns zero if nothing has arrived.
fn read(socket: &mut impl Read, room: Span, input_left: &mut usize) -> Result<usize, HandshakeError> {
    if room.len() > *input_left {
        return Err(HandshakeError::TooLong);
    }
    let mut bytes = vec![0; room.len()];
    match socket.read(&mut bytes) {
        Ok(0) => Err(HandshakeError::Closed),
        Ok(length) => {
            room.write(0, &bytes[..length]);
            *input_left -= length;
            Ok(length)
        }
        Err(error) if is_busy(&error) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

fn append(connection: &mut Connection, Psk { identity, secret }: &Psk) -> Result<(), Error> {
    let mut psk = s2n_tls::psk::Psk::builder()?;
    let hash = if secret.len() == 32 { PskHmac::SHA256 } else { PskHmac::SHA384 };
    psk.set_identity(identity.as_bytes())?.set_secret(secret)?.set_hmac(hash)?;
    connection.append_psk(&psk.build()?)
}

/// The controller's choice among the identities that a host offers.
struct Choice {
    keys: Arc<HostKeys>,
    names: Option<(String, String)>,
    refusal: Option<HandshakeError>,
}

/// An identity, with the length of its binder.
type Parsed<'a> = Result<(PskIdentity<'a>, usize), IdentityError>;

impl Choice {
    fn make<'a>(&mut self, hello: &'a [u8]) -> Result<Psk, HandshakeError> {
        let parse = |offer: Offer<'a>| Ok((PskIdentity::parse(offer.identity)?, offer.binder.len()));
        let mut offers = Vec::from_iter(hello::offers(hello)?.into_iter().take(IDENTITIES_MAX).map(parse));
        // Version 1 is preferred, as it needs no setting.
        let version = |offer: &Parsed<'_>| offer.ok().map(|(identity, _)| identity.version());
        let best = offers.iter().map(version).max();
        offers.retain(|offer| Some(version(offer)) == best);
        let resolve = |offer: &Parsed<'_>| {
            let (identity, binder_bytes) = (*offer)?;
            let psk = self.keys.get(identity.host).ok_or(HandshakeError::UnknownHost)?.psk_for(&identity)?;
            if binder_bytes == psk.secret.len() { Ok(psk) } else { Err(HandshakeError::BinderHash) }
        };
        let offer = offers.iter().find(|offer| resolve(offer).is_ok()).unwrap_or(&offers[0]);
        self.names =
            offer.ok().map(|(identity, _)| (identity.host.to_owned(), identity.subsystem.to_owned()));
        resolve(offer)
    }
}

struct ChooseKey;

impl ClientHelloCallback for ChooseKey {
    fn on_client_hello(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<Pin<Box<dyn ConnectionFuture>>>, Error> {
        let hello = connection.client_hello()?.raw_message()?;
        let choice: &mut Choice = connection.application_context_mut().expect("a controller has one");
        match choice.make(&hello) {
            Ok(psk) => append(connection, &psk).map(|()| None),
            Err(refusal) => Err(Error::application(Box::new(choice.refusal.insert(refusal).clone()))),
        }
    }
}
