//! A lasting channel, and when to open another.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use hex_simd::AsciiCase;
use rocewell_engine::Span;
use rocewell_fabric::handshake::{self, Preconnection};
use rocewell_fabric::sharing::WholeKey;
use rocewell_fabric::{Access, Fabric, Opened, QueuePairShape, Receives, Worker};
use rocewell_wire::s3rdma::{Descriptor, header, hex_number, route};
use ureq::http::Method;

use super::http::{Call, Http, stated};
use super::responder::Responder;
use crate::fabric::{self, AnyFabric, Domain};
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
    /// Outlasts the responder.
    _memory: Memory,
}

impl Channel {
    fn open(http: &Http, memory: &Memory) -> Result<Self, Error> {
        match fabric::open(http.options.fabric, http.address.ip(), 1)?.0 {
            AnyFabric::Soft(opened) => Self::connect(http, memory, *opened),
            AnyFabric::Verbs(opened) => Self::connect(http, memory, *opened),
        }
    }

    fn connect<F: Fabric>(http: &Http, memory: &Memory, opened: Opened<F>) -> Result<Self, Error> {
        let Opened { fabric, mut workers, .. } = opened;
        let domain = fabric.shared_domain();
        let shape = QueuePairShape { worker: 0, send_depth: 1, receives: Receives::Own(0) };
        let key = memory.sharing().whole_key(&fabric, domain).map_err(Error::of_fabric)?.map(Arc::new);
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
        Ok(Self { name, whole_key, domain: Box::new(fabric), transport, responder, _memory: memory.clone() })
    }

    /// The server has this access to `span` until the second result is dropped.
    pub fn lend(&self, span: Span, access: Access) -> Result<(Descriptor, Box<dyn Any>), Error> {
        let (key, held): (_, Box<dyn Any>) = match self.whole_key.upgrade().filter(|key| !key.is_revoked()) {
            Some(whole) => (whole.remote, Box::new(whole)),
            None if span.is_empty() => (0, Box::new(())),
            None => {
                let region = self.domain.new_region(span, access)?;
                (region.remote_key(), Box::new(region))
            }
        };
        Ok((Descriptor { channel: self.name, address: span.address(), size: span.len() as u64, key }, held))
    }

    /// Once this has returned, to any of its callers, the server reaches no buffer through it.
    pub fn destroy_queue_pair(&self) {
        let mut responder = lock(&self.responder);
        drop(responder.stop());
    }
}

/// If this fails, the channel expires.
fn disconnect(http: &Http, name: u128) {
    _ = http
        .send(&Call::new(Method::POST, route::DISCONNECT).with(header::SESSION, format_args!("{name:032x}")));
}

/// A bucket's one channel at a time.
#[derive(Default)]
pub(super) struct Channels {
    current: Option<Arc<Channel>>,
    /// Why RDMA is not used, and until when.
    paused: Option<(Error, Instant)>,
    last_pause: Duration,
}

impl Channels {
    /// The one that is open, or a new one.
    pub fn get(&mut self, http: &Http, memory: &Memory) -> Result<Arc<Channel>, Error> {
        match (&self.current, &self.paused) {
            (_, Some((error, until))) if !http.options.requires_rdma && Instant::now() < *until => {
                Err(error.clone())
            }
            (Some(channel), _) if channel.responder.lock().is_ok_and(|thread| thread.is_running()) => {
                Ok(channel.clone())
            }
            _ => {
                self.close(http);
                let channel = Channel::open(http, memory).inspect_err(|error| self.pause(error))?;
                self.paused = None;
                Ok(self.current.insert(Arc::new(channel)).clone())
            }
        }
    }

    /// After a failure that another channel did not cure.
    pub fn pause(&mut self, error: &Error) {
        if self.paused.as_ref().is_none_or(|(_, until)| *until <= Instant::now()) {
            self.last_pause = (2 * self.last_pause).clamp(PAUSE_MIN, PAUSE_MAX);
            self.paused = Some((error.clone(), Instant::now() + self.last_pause));
        }
    }

    pub fn note_success(&mut self) {
        (self.paused, self.last_pause) = (None, Duration::ZERO);
    }

    pub fn transport(&self, http: &Http) -> String {
        match &self.paused {
            Some((error, _)) => format!("{}, as RDMA failed: {error}", http.protocol()),
            None => self.current.as_ref().map_or(http.protocol(), |channel| &channel.transport).to_owned(),
        }
    }

    pub fn close(&mut self, http: &Http) {
        if let Some(channel) = self.current.take() {
            channel.destroy_queue_pair();
            disconnect(http, channel.name);
        }
    }
}
