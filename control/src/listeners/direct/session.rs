//! One direct session's TCP channel. A request is answered before the next is read.

mod authentication;
mod messaging;
mod refusals;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rocewell_boundary::{
    self as boundary, CONNECTIONS_MAX, Caller, DIRECT_CORES_MAX, DIRECT_TASKS_MAX, DirectRequest, DirectSpec,
    DirectVolume, Refusal, RefusalCode, RequestError,
};
use rocewell_objects::ServiceError;
use rocewell_objects::slots::{Slot, Slots};
use rocewell_wire::claim::Claim;
use rocewell_wire::direct::{
    self as wire, Code, FrameError, FrameIds, Granted, Hello, HelloReply, Init, QueuePairEnd, Reply, Request,
    Role, feature,
};
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::authentication::Credentials;
use self::refusals::Claims;
use super::lifecycle::{Lifecycle, LifecycleError};
use crate::handle::Handle;
use crate::model::sessions::{NewSession, SessionHandle};

/// Sessions that have not started hold no connection, so they need a bound of their own.
pub const SESSIONS_MAX: usize = CONNECTIONS_MAX;
/// From accepting a client to its start, from its stop to its shutdown, and for one frame either way.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(15);
/// For the dataplane's part of a request. A stop waits for the requests in flight.
const DATAPLANE_TIMEOUT: Duration = Duration::from_secs(60);
const OPENING_RETRY: Duration = Duration::from_millis(20);
/// For the client to read our last reply: closing a socket with unread input would discard them.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum SessionError {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Lifecycle(#[from] LifecycleError),
    #[error(transparent)]
    Refused(#[from] RequestError),
    #[error(transparent)]
    Messaging(#[from] ServiceError),
    #[error("timed out waiting for {0}")]
    TimedOut(&'static str),
    #[error("timed out waiting for the dataplane or the volume")]
    Stalled,
    #[error("the limit is {SESSIONS_MAX} sessions")]
    TooMany,
    #[error("it had not been admitted, and made room for another; the limit is {SESSIONS_MAX} sessions")]
    Evicted,
}

impl SessionError {
    fn reply(&self) -> Reply {
        let code = match self {
            Self::Frame(error) => error.code(),
            Self::Lifecycle(error) => error.code(),
            Self::Messaging(error) => error.code,
            Self::TimedOut(_) | Self::Stalled => Code::TIME_OUT,
            Self::TooMany | Self::Evicted => Code::FULL,
            Self::Refused(error) => match error {
                RequestError::Full(_) => Code::FULL,
                RequestError::NoDefaultExport => Code::UNEXPECTED,
                RequestError::NoExport(_) | RequestError::NoVolume => Code::NOT_FOUND,
                RequestError::HostNotAllowed(_)
                | RequestError::Unauthenticated(_)
                | RequestError::TlsRequired(_) => Code::NOT_PERMITTED,
                RequestError::Offline | RequestError::NotOwner => Code::AGAIN,
                RequestError::Opening | RequestError::NoFabric(_) => Code::AGAIN,
                RequestError::Invalid(_) => Code::INVALID_VALUE,
                RequestError::Setup(_) => Code::INITIALIZATION,
                RequestError::Disk(_) | RequestError::Volume(_) | RequestError::NotBegun(_) => {
                    Code::IO_FAILED
                }
                RequestError::Ended(_) => Code::CONNECTION_ABORTED,
            },
        };
        Reply::Error { code, text: self.to_string() }
    }
}

/// Why a request has no ordinary reply.
enum NoReply {
    /// The session goes on as it was.
    Refused(SessionError),
    Fatal(SessionError),
    ClientGone,
    Unlinked,
}

fn refused(error: impl Into<SessionError>) -> NoReply {
    NoReply::Refused(error.into())
}

fn fatal(error: impl Into<SessionError>) -> NoReply {
    NoReply::Fatal(error.into())
}

impl From<io::Error> for NoReply {
    fn from(_: io::Error) -> Self {
        Self::ClientGone
    }
}

struct Session {
    handle: SessionHandle,
    listener: String,
    peer: SocketAddr,
    stream: TcpStream,
    slot: Arc<Slot>,
    ended: oneshot::AsyncReceiver<RequestError>,
    appliance: Handle,
    lifecycle: Lifecycle,
    /// It does not apply while the session is started.
    deadline: Instant,
    /// Of the request that is being answered.
    frame_ids: FrameIds,
    credentials: Credentials,
    claims: Claims,
}

pub fn spawn(new: NewSession, slots: &Slots, appliance: Handle) {
    let slot = slots.try_take(new.peer.ip());
    // At once, or the next new session could evict it.
    slot.iter().filter(|_| new.is_started).for_each(Slot::pin);
    tokio::spawn(run(new, slot, appliance));
}

/// It has no `slot` if there are too many sessions.
async fn run(new: NewSession, slot: Option<Slot>, appliance: Handle) {
    let NewSession { handle, listener, peer, socket, is_started, ended } = new;
    match (prepare(socket), slot) {
        (Err(_), _) => {}
        (Ok(mut stream), None) => {
            // It does not linger, so that a flood holds no descriptors.
            let reply = SessionError::TooMany.reply().encode(FrameIds::default());
            let _ = timeout(LINGER, stream.write_all(&reply)).await;
            let refusal = Refusal::new(
                RefusalCode::NoRoom,
                SessionError::TooMany,
                Caller::UNNAMED_HOST,
                &listener,
                peer,
            );
            appliance.events.refuse(refusal);
        }
        (Ok(stream), Some(slot)) => {
            let session = Session {
                handle,
                listener,
                peer,
                stream,
                slot: Arc::new(slot),
                ended: ended.into_future(),
                appliance: appliance.clone(),
                lifecycle: if is_started { Lifecycle::Started } else { Lifecycle::New },
                deadline: Instant::now() + CLIENT_TIMEOUT,
                frame_ids: FrameIds::default(),
                credentials: Credentials::default(),
                claims: Claims::default(),
            };
            session.run().await;
        }
    }
    appliance.call(move |appliance| appliance.sessions.remove(handle)).await;
}

fn prepare(socket: OwnedFd) -> io::Result<TcpStream> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    TcpStream::from_std(socket.into())
}

impl Session {
    async fn run(mut self) {
        let slot = self.slot.clone();
        tokio::select! {
            _ = self.serve() => return self.explain_departure(),
            () = slot.evicted() => {}
        }
        self.refuse(RefusalCode::NoRoom, SessionError::Evicted);
        // It neither waits nor lingers, so that a flood holds no descriptors.
        _ = self.stream.try_write(&SessionError::Evicted.reply().encode(FrameIds::default()));
    }

    async fn serve(&mut self) -> Result<(), NoReply> {
        while self.lifecycle != Lifecycle::Over {
            match self.serve_request().await {
                Ok(reply) => self.send(&reply).await?,
                Err(NoReply::Refused(error)) => {
                    self.record(&error).await;
                    self.send(&error.reply()).await?;
                }
                Err(NoReply::Fatal(error)) => return self.fail(error).await,
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    async fn fail(&mut self, error: SessionError) -> Result<(), NoReply> {
        // One that has connections is recorded through them, and the services record their own.
        let has_connections = !matches!(self.lifecycle, Lifecycle::New | Lifecycle::Open);
        if !matches!(error, SessionError::Refused(_) | SessionError::Stalled if has_connections) {
            self.record(&error).await;
        }
        self.send(&error.reply()).await?;
        self.stream.shutdown().await?;
        let mut unread = (&mut self.stream).take(1 << 20);
        let _ = timeout(LINGER, tokio::io::copy(&mut unread, &mut tokio::io::sink())).await;
        Ok(())
    }

    async fn send(&mut self, reply: &Reply) -> Result<(), NoReply> {
        let frame = reply.encode(std::mem::take(&mut self.frame_ids));
        timeout(CLIENT_TIMEOUT, self.stream.write_all(&frame)).await.map_err(io::Error::from)??;
        Ok(())
    }

    async fn serve_request(&mut self) -> Result<Reply, NoReply> {
        let deadline = (self.lifecycle != Lifecycle::Started).then_some(self.deadline);
        let frame = tokio::select! {
            biased;
            cause = &mut self.ended => return Err(ending(cause)),
            frame = read_frame(&mut self.stream, deadline, self.lifecycle.expected()) => frame?,
        };
        let (frame_ids, request) = Request::decode(&frame);
        self.frame_ids = frame_ids;
        let request = request.map_err(refused)?;
        let next = self.lifecycle.after(&request).map_err(refused)?;
        if self.lifecycle == Lifecycle::New && matches!(request, Request::Query | Request::Init(_)) {
            self.open(Hello {
                features: 0,
                nsid: 0,
                export: String::new(),
                host: String::new(),
                claim: None,
            })
            .await?;
        }
        let reply = self.execute(request).await?;
        self.lifecycle = next;
        Ok(reply)
    }

    async fn execute(&mut self, request: Request) -> Result<Reply, NoReply> {
        self.claims.is_unchallenged = false;
        Ok(match request {
            Request::Hello(hello) => Reply::Hello(self.open(hello).await?),
            Request::Messaging(request) => match self.serve_messaging(request).await? {},
            Request::Authenticate { host, message } => {
                Reply::Authenticate { message: self.authenticate(host, &message).await? }
            }
            Request::Query => {
                let DirectVolume { size, block_size, .. } =
                    volume_in(self.ask(DirectRequest::Query, None).await?);
                Reply::Query { size, block_size }
            }
            Request::Init(Init { task_count, core_count, memory }) => {
                let listener = self.listener.clone();
                let cpus = self.appliance.call(move |it| it.spread(&listener, core_count as usize)).await;
                self.ask(DirectRequest::Init { tasks: task_count as u16, cpus, memory }, None).await?;
                Reply::Init
            }
            Request::Connect(QueuePairEnd { context, role, blob }) => {
                let request = DirectRequest::Connect { context, is_control: role == Role::Control, blob };
                let boundary::Reply::QueuePair { blob, .. } = self.ask(request, None).await? else {
                    unreachable!("a connection is answered with a blob")
                };
                Reply::Connect(QueuePairEnd { context, role, blob })
            }
            Request::Start => {
                let socket = self.stream.as_fd().try_clone_to_owned();
                let socket = socket.map_err(|error| refused(RequestError::Setup(error.to_string())))?;
                self.ask(DirectRequest::Start, Some(socket)).await.map(|_| Reply::Start)?
            }
            Request::Stop => {
                self.ask(DirectRequest::Stop, None).await?;
                self.deadline = Instant::now() + CLIENT_TIMEOUT;
                Reply::Stop
            }
            Request::Shutdown => Reply::Shutdown,
        })
    }

    /// A caller that is refused gets no second guess.
    async fn open(
        &mut self,
        Hello { features, nsid, export, host, claim }: Hello,
    ) -> Result<HelloReply, NoReply> {
        let (listener, peer, features) = (self.listener.clone(), self.peer, features & feature::ALL);
        let local = self.stream.local_addr()?.ip().to_canonical();
        let is_proven = self.credentials.prove(&host);
        (self.claims.host, self.claims.export) = (Some(host.clone()), Some(export.clone()));
        let claim = claim.map(Claim::words);
        let spec = DirectSpec { listener, peer, local, export, host, is_proven, nsid, features, claim };
        let volume = loop {
            match self.ask(DirectRequest::Open(spec.clone()), None).await {
                Ok(reply) => break volume_in(reply),
                Err(NoReply::Refused(SessionError::Refused(RequestError::Opening)))
                    if Instant::now() < self.deadline =>
                {
                    sleep(OPENING_RETRY).await;
                }
                Err(NoReply::Refused(error)) => return Err(NoReply::Fatal(error)),
                Err(failure) => return Err(failure),
            }
        };
        self.lifecycle = Lifecycle::Open;
        self.slot.pin();
        Ok(HelloReply {
            features,
            nsid: volume.nsid,
            is_read_only: volume.read_only,
            transfer_max: volume.transfer_max,
            inline_max: volume.inline_max,
            task_count_max: DIRECT_TASKS_MAX.into(),
            core_count_max: DIRECT_CORES_MAX.into(),
            granted: claim.and(Some(Granted {
                instance: volume.instance,
                has_cache: volume.has_cache,
                uuid: volume.uuid,
            })),
        })
    }

    async fn ask(
        &mut self,
        request: DirectRequest,
        socket: Option<OwnedFd>,
    ) -> Result<boundary::Reply, NoReply> {
        let handle = self.handle;
        let reply =
            self.appliance.call(move |appliance| appliance.sessions.submit(handle, request, socket)).await;
        tokio::select! {
            biased;
            Ok(result) = reply.ok_or(NoReply::Unlinked)? => result.map_err(refused),
            cause = &mut self.ended => Err(ending(cause)),
            () = sleep(DATAPLANE_TIMEOUT) => Err(fatal(SessionError::Stalled)),
        }
    }
}

fn ending(cause: Result<RequestError, oneshot::RecvError>) -> NoReply {
    cause.map_or(NoReply::Unlinked, fatal)
}

fn volume_in(reply: boundary::Reply) -> DirectVolume {
    let boundary::Reply::Volume(volume) = reply else {
        unreachable!("that request is answered with its volume")
    };
    volume
}

/// It takes nothing beyond the frame from the socket, which the next control may have to go on with.
async fn read_frame(
    stream: &mut TcpStream,
    deadline: Option<Instant>,
    expected: &'static str,
) -> Result<Vec<u8>, NoReply> {
    let (deadline, awaited) = match deadline {
        // A client that never pauses would never time out by itself.
        Some(deadline) if Instant::now() >= deadline => return Err(fatal(SessionError::TimedOut(expected))),
        Some(deadline) => (deadline, expected),
        None => {
            stream.peek(&mut [0]).await.map(|_| (Instant::now() + CLIENT_TIMEOUT, "the rest of a frame"))?
        }
    };
    let read = async {
        let mut prefix = [0; wire::LENGTH_BYTES];
        stream.read_exact(&mut prefix).await?;
        let mut frame = vec![0; wire::frame_length(prefix).map_err(fatal)?];
        stream.read_exact(&mut frame).await?;
        Ok(frame)
    };
    timeout_at(deadline, read).await.unwrap_or(Err(fatal(SessionError::TimedOut(awaited))))
}
