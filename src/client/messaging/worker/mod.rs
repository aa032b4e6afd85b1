mod connecting;
mod tagged;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rocewell_engine::ring::{self, Receiver, Sender};
use rocewell_engine::{Counters, Engine, Idle, PollerId, Time};
use rocewell_fabric::Access;

pub use self::connecting::Offer;
use super::matcher::Matcher;
use super::poll_group::{Common, Output, PollGroup, Role};
use super::{Delivery, Endpoint, Event, Message, Options, Path, Request, device};
use crate::fabric::{self, AnyFabric};
use crate::progress_thread::{NextPoll, Progress, ProgressThread, STEPS_MAX};
use crate::{Buffer, Error, ErrorKind, Memory};

const ENDPOINTS_MAX: usize = 4096;

type Handler = Box<dyn FnMut(&mut Worker, Delivery) + Send>;

/// Some endpoints on one local address, with their handlers and the tagged messages of them all.
///
/// What it is given goes out at the next [`progress`](Self::progress) or [`wait`](Self::wait), together. Only
/// `progress` runs handlers and gives events. While the program calls neither, a thread keeps the connections alive.
///
/// ```
/// use rocewell::Memory;
/// use rocewell::messaging::{Event, Message, Options, Worker};
///
/// let memory = Memory::new(1 << 20)?;
/// let open = || Worker::open([127, 0, 0, 1].into(), &memory, &Options::new());
/// let (mut sender, mut receiver) = (open()?, open()?);
/// let offer = sender.offer()?;
/// let (_, answer) = receiver.accept(offer.bytes())?;
/// let endpoint = sender.connect(offer, &answer)?;
///
/// receiver.receive(0x700, 0xf00, memory.buffer(64)?);
/// sender.send(endpoint, Message::tagged(0x7ab, b"hello"));
/// sender.progress(&mut Vec::new());
///
/// let mut events = Vec::new();
/// receiver.wait(std::time::Duration::from_secs(60));
/// receiver.progress(&mut events);
/// let [Event::Received { buffer, result: Ok(envelope), .. }] = &events[..] else { panic!() };
/// assert_eq!((envelope.tag, &buffer[..envelope.length]), (0x7ab, &b"hello"[..]));
/// # Ok::<(), rocewell::Error>(())
/// ```
pub struct Worker {
    running: ProgressThread<Running>,
    /// `None` while it runs.
    handlers: HashMap<u16, Option<Handler>>,
    deliveries: Vec<Delivery>,
    waker: Waker,
    address: IpAddr,
    transport: String,
    pub(crate) options: Options,
    serial: u64,
    requests: u64,
}

struct Running {
    engine: Engine<Output, PollGroup>,
    group: PollerId,
    wake_ups: Receiver<()>,
    /// Whether a wait has just made the pass that found something.
    is_fresh: bool,
}

/// Ends its worker's [`wait`](Worker::wait), or the next one, from any thread.
#[derive(Clone)]
pub struct Waker(Sender<()>);

impl Waker {
    /// It never blocks.
    pub fn wake(&self) {
        // If the ring is full, it has been woken already.
        _ = self.0.try_send(());
    }
}

/// Tells apart the workers and the endpoints of the whole program.
fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn gone() -> Error {
    Error::new(ErrorKind::Disconnected, "the endpoint has closed, or is another worker's")
}

impl Running {
    #[inline]
    fn group(&mut self) -> (&mut PollGroup, &mut Output) {
        let (group, output, _) = self.engine.wake(self.group);
        (group, output)
    }
}

impl Progress for Running {
    fn background_progress(&mut self, _: &Receiver<()>) -> NextPoll {
        self.group();
        let steps = (0..STEPS_MAX).take_while(|_| self.engine.progress()).count();
        let is_idle = self.group().0.peers.iter().all(|(_, peer)| peer.is_idle());
        self.engine.arm_all();
        if is_idle && steps == 0 { NextPoll::WhenIdle } else { NextPoll::Soon }
    }
}

impl Worker {
    /// Opens RoCE on the local address from which `toward`, any of its peers, is reached. A peer can read only
    /// a message that is being sent to it, and write nothing.
    pub fn open(toward: IpAddr, memory: &Memory, options: &Options) -> Result<Self, Error> {
        Self::open_as(Role::Plain, toward, memory, options)
    }

    pub(crate) fn open_as(
        role: Role,
        toward: IpAddr,
        memory: &Memory,
        options: &Options,
    ) -> Result<Self, Error> {
        if !(1..=ENDPOINTS_MAX).contains(&options.endpoints_max) || memory.size() == 0 {
            return Err(Error::invalid(format!(
                "a worker needs some memory, and from 1 to {ENDPOINTS_MAX} endpoints"
            )));
        }
        memory.admit(None, options.timeout)?;
        // Offers have queue pairs too.
        let (opened, address) = fabric::open(options.fabric, toward, 2 * options.endpoints_max as u32)?;
        let (device, domain, transport) = match opened {
            AnyFabric::Soft(opened) => device::of(*opened),
            AnyFabric::Verbs(opened) => device::of(*opened),
        };
        let common = Common {
            region: domain.new_region(memory.span(), Access::LOCAL)?,
            domain,
            device,
            memory: memory.clone(),
            matcher: Matcher::default(),
            role,
            handlers: Vec::new(),
            queue_max: options.queue_max,
            timeout: options.timeout,
            now: Time::now(),
            next_tick: Time(0),
        };
        let idle = if options.spins { Idle::Spin } else { Idle::Sleep };
        let mut engine = Engine::new(Output::default(), idle, Counters::unlisted());
        let group =
            engine.attach(Box::new(PollGroup::new(common, options.endpoints_max))).expect("there is room");
        let (waker, wake_ups) = ring::ring(1).map_err(|error| Error::new(ErrorKind::Unavailable, error))?;
        Ok(Self {
            running: ProgressThread::start(Running { engine, group, wake_ups, is_fresh: false })?,
            handlers: HashMap::new(),
            deliveries: Vec::new(),
            waker: Waker(waker),
            address,
            transport,
            options: options.clone(),
            serial: next_serial(),
            requests: 0,
        })
    }

    #[inline]
    fn running<T>(&mut self, work: impl FnOnce(&mut Running) -> T) -> T {
        self.running.with(work).expect("it is taken only by the drop")
    }

    #[inline]
    fn with<T>(&mut self, work: impl FnOnce(&mut PollGroup, &mut Output) -> T) -> T {
        self.running(|running| {
            running.is_fresh = false;
            let (group, out) = running.group();
            work(group, out)
        })
    }

    fn next_request(&mut self) -> Request {
        self.requests += 1;
        Request(self.requests)
    }

    /// Has `progress` call this for each active message with that number, in place of any earlier handler. Numbers
    /// from 0xff00 up are for [`rpc`](crate::rpc).
    pub fn set_handler(&mut self, number: u16, handler: impl FnMut(&mut Worker, Delivery) + Send + 'static) {
        self.handlers.insert(number, Some(Box::new(handler)));
        self.admit(number);
    }

    pub(crate) fn admit(&mut self, number: u16) {
        self.with(|group, _| {
            if !group.common.handlers.contains(&number) {
                group.common.handlers.push(number);
            }
        });
    }

    /// It completes in exactly one [`Event::Sent`], whatever goes wrong. An endpoint's tagged messages are matched
    /// in the order sent. So are active ones handled, but a short one can overtake one that has to be fetched.
    pub fn send(&mut self, endpoint: Endpoint, message: Message<'_>) -> Request {
        let request = self.next_request();
        if let Err((error, buffers)) = self.try_send(endpoint, request, false, message) {
            let event = Event::Sent { request, endpoint, buffers, result: Err(error) };
            self.with(|_, out| out.events.push(event));
        }
        request
    }

    /// If `is_quiet`, only a failure has an event.
    #[inline]
    pub(crate) fn try_send(
        &mut self,
        endpoint: Endpoint,
        request: Request,
        is_quiet: bool,
        message: Message<'_>,
    ) -> Result<(), (Error, Vec<Buffer>)> {
        self.with(|group, out| match group.wake(endpoint) {
            (Some(peer), common) => peer.send(request, is_quiet, message, common, out),
            (None, _) => Err((gone(), message.payload.buffers)),
        })
    }

    /// It completes in exactly one [`Event::Flushed`].
    pub fn flush(&mut self, endpoint: Endpoint) -> Request {
        let request = self.next_request();
        self.with(|group, out| {
            let (peer, common) = group.wake(endpoint);
            let started = peer.ok_or_else(gone).and_then(|peer| peer.try_flush(request, common));
            out.events.extend(started.is_err().then(|| Event::Flushed { request, result: started }));
        });
        request
    }

    /// Takes no more sends, flushes, and then closes. If that takes longer than the time-out, it aborts.
    pub fn close(&mut self, endpoint: Endpoint) {
        self.with(|group, _| {
            if let (Some(peer), common) = group.wake(endpoint) {
                peer.close(common);
            }
        });
    }

    /// Closes at once. All that is under way fails.
    pub fn abort(&mut self, endpoint: Endpoint) {
        self.with(|group, _| {
            if let (Some(peer), common) = group.wake(endpoint) {
                peer.leave(Ok(()), false, common);
            }
        });
    }

    /// Sends and takes what it can without waiting, runs handlers, and appends events. Returns whether a handler
    /// ran, an event came, or a probe may find something new. A handler must not call it.
    pub fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        let mut deliveries = std::mem::take(&mut self.deliveries);
        let (has_changed, has_deliveries) = (self.collect(events, &mut deliveries), !deliveries.is_empty());
        for delivery in deliveries.drain(..) {
            let number = delivery.handler;
            let handler = self.handlers.get_mut(&number).and_then(Option::take);
            let mut handler = handler.expect("a handler does not call progress");
            handler(self, delivery);
            self.handlers.entry(number).or_default().get_or_insert(handler);
        }
        self.deliveries = deliveries;
        if has_deliveries {
            self.transmit();
        }
        has_changed
    }

    /// One pass, which leaves the active messages to the caller.
    #[inline]
    pub(crate) fn collect(&mut self, events: &mut Vec<Event>, deliveries: &mut Vec<Delivery>) -> bool {
        self.running(|running| {
            if !std::mem::take(&mut running.is_fresh) {
                // An armed poller would be looked at only now and then.
                running.group();
                running.engine.progress();
            }
            let out = &mut running.engine.shared;
            let has_changed = !out.is_empty();
            events.append(&mut out.events);
            deliveries.append(&mut out.deliveries);
            out.has_changed = false;
            has_changed
        })
    }

    /// The length of an active message that waits for memory.
    pub(crate) fn shortage(&mut self) -> Option<usize> {
        self.with(|group, _| group.peers.iter().find_map(|(_, peer)| peer.shortage).map(|(_, length)| length))
    }

    pub(crate) fn transmit(&mut self) {
        self.with(|group, out| group.serve(out));
    }

    /// Returns true as soon as `progress` has something to give, or a [`Waker`] has been used since the last wait;
    /// and false after `timeout`. What happened before the call counts too, so no wake-up can be missed.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        self.running(|Running { engine, wake_ups, is_fresh, .. }| {
            let deadline = Time::now() + timeout;
            loop {
                let is_busy = engine.progress();
                *is_fresh = !engine.shared.is_empty();
                if wake_ups.receive().is_some() || *is_fresh {
                    return true;
                } else if engine.now() >= deadline {
                    return false;
                } else if !is_busy {
                    engine.wait_for_task(wake_ups, deadline);
                }
            }
        })
    }

    /// For other threads.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// The addresses and MTUs of an endpoint that has not closed.
    pub fn path(&mut self, endpoint: Endpoint) -> Result<Path, Error> {
        self.with(|group, _| group.wake(endpoint).0.map(|peer| peer.path).ok_or_else(gone))
    }

    /// Counters over all endpoints that it has had, by name. Later releases may add names.
    pub fn statistics(&mut self) -> Vec<(&'static str, u64)> {
        self.with(|group, _| group.statistics())
    }

    /// For people: the provider and its device.
    pub fn transport(&self) -> String {
        self.transport.clone()
    }
}

/// Aborts every endpoint, and takes up to 50 ms to tell their peers.
impl Drop for Worker {
    fn drop(&mut self) {
        let Some(mut running) = self.running.stop() else { return };
        let PollGroup { peers, common, .. } = running.group().0;
        peers.iter_mut().for_each(|(_, peer)| peer.leave(Ok(()), false, common));
        while !running.group().0.peers.is_empty() {
            if !running.engine.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Worker({})", self.address)
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Waker")
    }
}
