//! The TCP half of every listener: a task that binds its socket, accepts, and passes each client on.

pub mod direct;
mod s3;
mod tls;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rocewell_boundary::{Caller, ListenerState, Refusal, RefusalCode, ToSupervisor};
use rocewell_config::{Listener, Protocol, Tls};
use rocewell_objects::slots::Slots;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep};

pub use self::s3::S3;
use self::tls::{Arrival, HANDSHAKES_MAX};
use crate::handle::Handle;
use crate::model::Resource;
use crate::model::appliance::{Accepted, Appliance, Half};
use crate::tcp::{accept, bind_listener, is_absent, set_traffic_class, watch_peer};

const BIND_RETRY: Duration = Duration::from_millis(250);
const ADDRESS_CHECK: Duration = Duration::from_secs(1);
const SOCKET_PREFIX: &str = "listener/";

/// Keeps a task running for each listener that has a TCP port.
pub struct Acceptors {
    appliance: Handle,
    accepted: mpsc::Sender<Accepted>,
    s3: Arc<S3>,
    handshake_slots: Slots,
    inherited: BTreeMap<String, OwnedFd>,
    running: Vec<(Listener, JoinHandle<()>, Bound)>,
}

/// A copy of a task's socket. A changed listener's next task takes it over, so no host is refused meanwhile.
type Bound = Arc<OnceLock<OwnedFd>>;

impl Acceptors {
    pub fn new(
        appliance: Handle,
        accepted: mpsc::Sender<Accepted>,
        s3: S3,
        mut inherited: BTreeMap<String, OwnedFd>,
    ) -> Self {
        inherited.retain(|name, _| name.starts_with(SOCKET_PREFIX));
        let handshake_slots = Slots::new(HANDSHAKES_MAX);
        Self { appliance, accepted, s3: Arc::new(s3), handshake_slots, inherited, running: Vec::new() }
    }

    pub fn follow(&mut self, appliance: &mut Appliance) {
        let wanted =
            appliance.listeners.iter().map(|entry| &entry.config).filter(|each| each.protocol.uses_tcp());
        let mut forget = |name| appliance.to_supervisor.push((ToSupervisor::Forget { name }, Vec::new()));
        for (listener, task, bound) in
            self.running.extract_if(.., |(old, ..)| wanted.clone().all(|new| new != old))
        {
            task.abort();
            match bound.get().and_then(|socket| socket.try_clone().ok()) {
                Some(socket) => drop(self.inherited.insert(socket_name(&listener), socket)),
                None => forget(socket_name(&listener)),
            }
        }
        for listener in wanted {
            if self.running.iter().all(|(running, ..)| running != listener) {
                let (appliance, accepted) = (self.appliance.clone(), self.accepted.clone());
                let (s3, handshake_slots) = (self.s3.clone(), self.handshake_slots.clone());
                let task = Acceptor { listener: listener.clone(), appliance, accepted, s3, handshake_slots };
                let inherited = self.inherited.remove(&socket_name(listener));
                let bound = Bound::default();
                self.running.push((
                    listener.clone(),
                    tokio::spawn(task.run(inherited, bound.clone())),
                    bound,
                ));
            }
        }
        std::mem::take(&mut self.inherited).into_keys().for_each(forget);
    }
}

/// One listener's task.
struct Acceptor {
    listener: Listener,
    appliance: Handle,
    accepted: mpsc::Sender<Accepted>,
    s3: Arc<S3>,
    handshake_slots: Slots,
}

impl Acceptor {
    /// `inherited` is the socket of an earlier control or task, with the hosts that have waited on it since.
    async fn run(self, mut inherited: Option<OwnedFd>, bound: Bound) {
        let socket = loop {
            match self.open(inherited.take(), &bound).await {
                Ok(socket) => break socket,
                Err(error) => self.report(self.pending(&error)).await,
            }
            sleep(BIND_RETRY).await;
        };
        // A bound socket works again by itself when its address returns, so only the status has to follow.
        let mut address_check = interval(ADDRESS_CHECK);
        address_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // They end with the listener.
        let (mut s3_clients, mut handshakes) = (JoinSet::new(), JoinSet::new());
        while let Ok(permit) = self.accepted.reserve().await {
            tokio::select! {
                biased;
                _ = address_check.tick() => self.report(self.bound_state()).await,
                Some(_) = s3_clients.join_next() => {}
                Some(_) = handshakes.join_next() => {}
                (stream, peer) = accept(&socket) => match stream.into_std() {
                    Ok(stream) if self.listener.protocol == Protocol::S3 => self.s3.serve(&self.listener, stream, peer, &mut s3_clients).await,
                    Ok(stream) => self.pass_on(stream.into(), peer, permit, &mut handshakes).await,
                    Err(_) => {}
                },
            }
        }
    }

    async fn pass_on(
        &self,
        socket: OwnedFd,
        peer: SocketAddr,
        permit: mpsc::Permit<'_, Accepted>,
        handshakes: &mut JoinSet<()>,
    ) {
        let listener = self.listener.id();
        match watch_peer(&socket) {
            Ok(()) if self.listener.tls == Tls::Off => {
                permit.send(Accepted { listener, peer, socket, tls: None })
            }
            Ok(()) => {
                let arrival = Arrival::new(&self.listener, peer, self.appliance.clone());
                let slot = self.handshake_slots.take(peer.ip()).await;
                handshakes.spawn(arrival.run(socket, slot, self.accepted.clone()));
            }
            Err(error) => {
                let cause = format_args!("cannot turn TCP keep-alive on: {error}");
                let refusal =
                    Refusal::new(RefusalCode::NotReady, cause, Caller::UNNAMED_HOST, &listener, peer);
                self.appliance.events.refuse(refusal);
            }
        }
    }

    async fn open(&self, inherited: Option<OwnedFd>, bound: &Bound) -> io::Result<TcpListener> {
        let socket = match inherited {
            Some(socket) => set_traffic_class(&socket, &self.listener).map(|()| socket)?,
            None => bind_listener(&self.listener)?,
        };
        let socket = TcpListener::from_std(socket.into())?;
        _ = bound.set(socket.as_fd().try_clone_to_owned()?);
        let (name, copy) = (socket_name(&self.listener), socket.as_fd().try_clone_to_owned()?);
        self.if_current(|appliance| appliance.keep(name, copy)).await;
        Ok(socket)
    }

    fn bound_state(&self) -> ListenerState {
        if is_absent(self.listener.address.0) {
            return self.pending(&io::ErrorKind::AddrNotAvailable.into());
        }
        ListenerState::Listening {
            conflict: None,
            provider: "kernel".into(),
            reason: "the kernel's TCP stack".into(),
        }
    }

    fn pending(&self, error: &io::Error) -> ListenerState {
        let address = self.listener.address.0;
        let reason = match error.kind() {
            io::ErrorKind::AddrNotAvailable => {
                format!("this machine does not have the address {}", address.ip())
            }
            _ => format!("cannot listen on {address}: {error}"),
        };
        ListenerState::Pending { reason }
    }

    async fn report(&self, state: ListenerState) {
        let name = self.listener.name();
        self.if_current(move |appliance| appliance.set_listener_state(name.as_str(), Half::Tcp, state)).await;
    }

    /// A call may still be in the queue when its listener is removed or changed.
    async fn if_current(&self, call: impl FnOnce(&mut Appliance) + Send + 'static) {
        let listener = self.listener.clone();
        self.appliance
            .call(move |it| it.listeners.iter().any(|entry| entry.config == listener).then(|| call(it)))
            .await;
    }
}

/// The name under which the supervisor keeps a listener's socket.
fn socket_name(listener: &Listener) -> String {
    format!("{SOCKET_PREFIX}{}/{}", listener.name(), listener.address)
}
