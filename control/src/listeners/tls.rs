//! The TLS handshakes of NVMe/TCP listeners. A core gets a socket only when its handshake is over.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rocewell_auth::{IdentityError, TlsDenied};
use rocewell_boundary::{Caller, ConnectionView, Protocol, Refusal, RefusalCode};
use rocewell_config::{Listener, Tls};
use rocewell_objects::slots::Slot;
use rocewell_tls::{Handshake, HandshakeError, Session, is_handshake};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::handle::Handle;
use crate::model::Resource;
use crate::model::appliance::Accepted;

/// On all listeners together. When all are taken, the oldest is ended.
pub const HANDSHAKES_MAX: usize = 256;
/// Linux gives its own side as long.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A failure keeps its slot so long, which bounds the CPU that a flood can take.
const REST: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Denied(#[from] TlsDenied),
    #[error("the TLS handshake failed: {0}")]
    Handshake(#[from] HandshakeError),
    #[error("the TLS handshake failed: the host did not complete it within {TIMEOUT:?}")]
    Timeout,
    #[error("the TLS handshake failed: the host was slow, while {HANDSHAKES_MAX} handshakes were under way")]
    Evicted,
    /// As a load balancer's check does.
    #[error("the host disconnected")]
    Silent,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Handshake(error.into())
    }
}

struct NoWait<'a>(&'a TcpStream);

impl Read for NoWait<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.try_read(into)
    }
}

impl Write for NoWait<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A new connection on a listener that has TLS on.
pub struct Arrival {
    listener: String,
    is_required: bool,
    peer: SocketAddr,
    appliance: Handle,
    /// The host and the subsystem.
    claimed_names: Option<(String, String)>,
}

impl Arrival {
    pub fn new(listener: &Listener, peer: SocketAddr, appliance: Handle) -> Self {
        let is_required = listener.tls == Tls::Required;
        Self { listener: listener.id(), is_required, peer, appliance, claimed_names: None }
    }

    pub async fn run(mut self, socket: OwnedFd, slot: Slot, accepted: mpsc::Sender<Accepted>) {
        let outcome = tokio::select! {
            biased;
            outcome = timeout(TIMEOUT, self.negotiate(socket)) => outcome.unwrap_or(Err(Failure::Timeout)),
            () = slot.evicted() => Err(Failure::Evicted),
        };
        match outcome {
            Ok((socket, tls)) => {
                slot.pin();
                let Self { listener, peer, .. } = self;
                _ = accepted.send(Accepted { listener, peer, socket, tls }).await;
            }
            Err(failure) => {
                self.report(&failure);
                sleep(REST).await;
            }
        }
    }

    /// There is no session if the host has chosen the clear, and may.
    async fn negotiate(&mut self, socket: OwnedFd) -> Result<(OwnedFd, Option<Session>), Failure> {
        let (socket, mut first) = (TcpStream::from_std(socket.into())?, [0]);
        let peeked = socket.peek(&mut first).await;
        let session = match (peeked, is_handshake(first[0])) {
            (Ok(0) | Err(_), _) => return Err(Failure::Silent),
            (_, true) => Some(self.shake_hands(&socket).await?),
            (_, false) if self.is_required => return Err(TlsDenied::ListenerRequires.into()),
            (_, false) => None,
        };
        Ok((socket.into_std()?.into(), session))
    }

    async fn shake_hands(&mut self, socket: &TcpStream) -> Result<Session, Failure> {
        let keys = self.appliance.call(|appliance| appliance.tls_keys.clone()).await;
        let mut handshake = Handshake::controller(keys).map_err(HandshakeError::from)?;
        loop {
            let progress = handshake.advance(NoWait(socket));
            self.claimed_names = handshake.claimed_names().cloned();
            if let Some(session) = progress? {
                return Ok(session);
            }
            if handshake.has_output() { socket.writable().await? } else { socket.readable().await? }
        }
    }

    fn report(self, failure: &Failure) {
        use HandshakeError::{Identity, UnknownHost, WrongKey};
        let Self { listener, peer, appliance, claimed_names, .. } = self;
        let code = match failure {
            Failure::Silent => {
                let connection = ConnectionView::new(Protocol::NvmeTcp, listener, peer);
                return appliance.events.end(connection, failure.to_string());
            }
            Failure::Denied(denied) => (*denied).into(),
            Failure::Handshake(UnknownHost) => RefusalCode::NoTlsKey,
            Failure::Handshake(WrongKey | Identity(IdentityError::OtherKey | IdentityError::OtherHash)) => {
                RefusalCode::WrongTlsKey
            }
            Failure::Handshake(Identity(_)) => RefusalCode::TlsIdentity,
            Failure::Handshake(_) => RefusalCode::TlsFailed,
            Failure::Timeout => RefusalCode::TimedOut,
            Failure::Evicted => RefusalCode::NoRoom,
        };
        let (host, subsystem) = claimed_names.unzip();
        let caller = Caller::Host { host, subsystem, queue: None };
        appliance.events.refuse(Refusal::new(code, failure, caller, &listener, peer));
    }
}
