//! A lasting channel, and when to open another.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use hex_simd::AsciiCase;
use rocewell_engine::Span;
use rocewell_fabric::handshake::{self, Preconnection};
use rocewell_fabric::sharing::WholeKey;
use rocewell_fabric::{Access, Fabric, Opened, QueuePairShape, Receives, Worker};
use rocewell_wire::s3rdma::{Descriptor, header, hex_number, route};
use ureq::http::Method;

use super::http::{Call, Http, stated};
use super::registry::{Key, Registration, Registry};
use super::responder::Responder;
use crate::fabric::{self, AnyFabric, Domain};
use crate::interrupt;
use crate::lock::lock;
use crate::progress_thread::ProgressThread;
use crate::{Error, ErrorKind, Memory};

const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(300);

pub(super) struct Channel {
    name: u128,
    /// The responder keeps it until it is revoked.
    whole_key: Weak<WholeKey>,
    domain: Box<dyn Domain>,
    pub transport: String,
    responder: Mutex<ProgressThread<Responder>>,
    is_abandoned: AtomicBool,
    is_disconnected: AtomicBool,
    /// Outlasts the responder.
    memory: Option<Memory>,
}

/// The server's access to the bytes of one transfer.
pub(super) struct Loan {
    pub descriptor: Descriptor,
    _key: Box<dyn Any>,
    pub channel: Arc<Channel>,
}

impl Drop for Loan {
    /// A panic in the program's check for an interruption leaves a request unanswered, and a key may outlast this.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.channel.destroy_queue_pair();
        }
    }
}

impl Channel {
    fn open(http: &Http, memory: Option<&Memory>) -> Result<Self, Error> {
        match fabric::open(http.options.fabric, http.address.ip(), 1)?.0 {
            AnyFabric::Soft(opened) => Self::connect(http, memory, *opened),
            AnyFabric::Verbs(opened) => Self::connect(http, memory, *opened),
        }
    }

    fn connect<F: Fabric>(http: &Http, memory: Option<&Memory>, opened: Opened<F>) -> Result<Self, Error> {
        let Opened { fabric, mut workers, .. } = opened;
        let domain = fabric.shared_domain();
        let shape = QueuePairShape { worker: 0, send_depth: 1, receives: Receives::Own(0) };
        let key = memory.map_or(Ok(None), |memory| memory.sharing().whole_key(&fabric, domain));
        let key = key.map_err(Error::of_fabric)?.map(Arc::new);
        let own = Preconnection::new(&fabric, domain, shape).map_err(Error::of_fabric)?;
        let blob = hex_simd::encode_to_string(own.blob(), AsciiCase::Lower);
        let reply = http.send(&Call::new(Method::POST, route::CONNECT).with(header::BLOB, blob))?;
        let name = stated(&reply, header::SESSION, hex_number)?;
        let whole_key = key.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let start = || {
            let blob = stated(&reply, header::BLOB, |text| hex_simd::decode_to_vec(text).ok())?;
            let mut worker = workers.remove(0);
            let connected = handshake::read_any_blob(&blob).and_then(|peer| own.finish(&peer));
            worker.attach(connected.map_err(|error| Error::new(ErrorKind::Protocol, error))?, 0);
            ProgressThread::start(Responder::new(worker, key))
        };
        let responder = Mutex::new(start().inspect_err(|_| disconnect(http, name))?);
        let transport = fabric::describe(&fabric);
        Ok(Self {
            name,
            whole_key,
            domain: Box::new(fabric),
            transport,
            responder,
            is_abandoned: false.into(),
            is_disconnected: false.into(),
            memory: memory.cloned(),
        })
    }

    /// Uses a key that reaches `span` already, or else makes one for just that, with just this access.
    pub fn lend(self: Arc<Self>, span: Span, access: Access, registry: &Registry) -> Result<Loan, Error> {
        let is_in_memory = self.memory.as_ref().is_some_and(|memory| memory.span().contains(span));
        let whole = self.whole_key.upgrade().filter(|key| is_in_memory && !key.is_revoked());
        let (key, held): (_, Box<dyn Any>) = if span.is_empty() {
            (0, Box::new(()))
        } else if let Some(whole) = whole {
            (whole.remote, Box::new(whole))
        } else if let Some(registration) = registry.find(span, access) {
            let key = self.key_of(registration)?;
            (key.region.remote_key(), Box::new(key))
        } else {
            let region = self.domain.new_region(span, access)?;
            (region.remote_key(), Box::new(region))
        };
        let descriptor =
            Descriptor { channel: self.name, address: span.address(), size: span.len() as u64, key };
        Ok(Loan { descriptor, _key: held, channel: self })
    }

    pub fn key_of(&self, registration: Arc<Registration>) -> Result<Key, Error> {
        registration.key(self.name, &*self.domain)
    }

    /// Ends it for the sake of an interrupted transfer. Its others fail at once, and go on on the next channel.
    pub fn abandon(&self, http: &Http) {
        self.is_abandoned.store(true, Ordering::SeqCst);
        self.close(http);
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::SeqCst)
    }

    fn close(&self, http: &Http) {
        self.destroy_queue_pair();
        if !self.is_disconnected.swap(true, Ordering::Relaxed) {
            disconnect(http, self.name);
        }
    }

    /// Once this has returned, to any of its callers, the server reaches no buffer through it.
    pub fn destroy_queue_pair(&self) {
        let mut responder = lock(&self.responder);
        drop(responder.stop());
    }
}

/// If this fails, the channel expires.
fn disconnect(http: &Http, name: u128) {
    let call = Call::new(Method::POST, route::DISCONNECT).with(header::SESSION, format_args!("{name:032x}"));
    _ = interrupt::clean_up(|| http.send(&call));
}

/// A bucket's one channel at a time. Nothing waits for the network while it holds the lock.
pub(super) struct Channels {
    state: Mutex<State>,
    opened: Condvar,
    memory: Option<Memory>,
}

#[derive(Default)]
struct State {
    current: Option<Arc<Channel>>,
    is_opening: bool,
    /// Why RDMA is not used, and until when.
    paused: Option<(Error, Instant)>,
    last_pause: Duration,
}

/// One thread's turn to open a channel.
struct Opening<'a>(&'a Channels);

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).is_opening = false;
        self.0.opened.notify_all();
    }
}

impl Channels {
    pub fn new(memory: Option<Memory>) -> Self {
        Self { state: Mutex::default(), opened: Condvar::new(), memory }
    }

    /// The one that is open, or a new one.
    pub fn get(&self, http: &Http) -> Result<Arc<Channel>, Error> {
        let state = interrupt::wait_until((&self.state, &self.opened), http.options.timeout, |state| {
            !state.is_opening
        })?;
        let mut state =
            state.ok_or_else(|| Error::new(ErrorKind::TimedOut, "no RDMA channel opened in time"))?;
        match (&state.current, &state.paused) {
            (_, Some((error, until))) if !http.options.requires_rdma && Instant::now() < *until => {
                return Err(error.clone());
            }
            (Some(channel), _) if lock(&channel.responder).is_running() => return Ok(channel.clone()),
            _ => state.is_opening = true,
        }
        drop(state);
        let _turn = Opening(self);
        self.close(http);
        match Channel::open(http, self.memory.as_ref()) {
            Ok(channel) => {
                let mut state = lock(&self.state);
                state.paused = None;
                Ok(state.current.insert(Arc::new(channel)).clone())
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
            Err(error) => {
                self.pause(&error);
                Err(error)
            }
        }
    }

    pub fn current(&self) -> Option<Arc<Channel>> {
        lock(&self.state).current.clone()
    }

    /// After a failure that another channel did not cure.
    pub fn pause(&self, error: &Error) {
        let mut state = lock(&self.state);
        if state.paused.as_ref().is_none_or(|(_, until)| *until <= Instant::now()) {
            state.last_pause = (2 * state.last_pause).clamp(PAUSE_MIN, PAUSE_MAX);
            state.paused = Some((error.clone(), Instant::now() + state.last_pause));
        }
    }

    pub fn note_success(&self) {
        let mut state = lock(&self.state);
        (state.paused, state.last_pause) = (None, Duration::ZERO);
    }

    pub fn is_working(&self) -> bool {
        lock(&self.state).paused.is_none()
    }

    pub fn transport(&self, http: &Http) -> String {
        let state = lock(&self.state);
        match &state.paused {
            Some((error, _)) => format!("{}, as RDMA failed: {error}", http.protocol()),
            None => state.current.as_ref().map_or(http.protocol(), |channel| &channel.transport).to_owned(),
        }
    }

    pub fn close(&self, http: &Http) {
        if let Some(channel) = self.current() {
            channel.close(http);
        }
    }
}
