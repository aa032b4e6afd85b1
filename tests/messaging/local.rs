//! Workers and nodes in this process.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
pub use std::time::Duration;
use std::time::Instant;

pub use rocewell::messaging::*;
pub use rocewell::rpc::{Call, Completion, Node};
pub use rocewell::{Buffer, ErrorKind, Memory};

pub const LONG: Duration = Duration::from_secs(240);
/// The longest message that is sent with its frame.
pub const EAGER_MAX: usize = 4064;
pub const ANY: u64 = 0;
pub const EXACTLY: u64 = u64::MAX;

/// On verbs if a device is named, and otherwise on loopback.
pub fn place() -> (IpAddr, Options) {
    match std::env::var("FABRIC_ADDRESS").map(|address| address.parse().unwrap()) {
        Ok(address) => {
            (address, Options::new().timeout(LONG).source(address).provider(rocewell::Provider::Verbs))
        }
        Err(_) => ([127, 0, 0, 1].into(), Options::new().timeout(LONG)),
    }
}

pub fn node(bytes: usize) -> Node {
    let (toward, options) = place();
    Node::open(toward, &Memory::new(bytes).unwrap(), &options).unwrap()
}

/// As the client's peer `peer`.
pub fn join(client: &mut Node, peer: usize, server: &mut Node) {
    let offer = client.offer().unwrap();
    let answer = server.accept(offer.bytes()).unwrap();
    client.set_peers(peer + 1);
    client.connect(peer, offer, &answer).unwrap();
}

pub fn statistic(statistics: Vec<(&str, u64)>, name: &str) -> u64 {
    statistics.into_iter().find(|(each, _)| *each == name).unwrap().1
}

/// Keeps a node progressing on a thread of its own while `work` runs.
pub fn serving<T>(server: &mut Node, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool, Waker);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
            self.1.wake();
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over, server.waker());
        scope.spawn(|| {
            while !is_over.load(Ordering::SeqCst) {
                server.progress(&mut Vec::new(), LONG);
            }
        });
        work()
    })
}

/// Progresses until so many calls have completed.
pub fn completions(node: &mut Node, count: usize) -> Vec<Completion> {
    let (start, mut done) = (Instant::now(), Vec::new());
    while done.len() < count {
        assert!(start.elapsed() < LONG, "only {} of {count} calls completed", done.len());
        node.progress(&mut done, Duration::from_secs(1));
    }
    assert_eq!(done.len(), count);
    done
}

pub fn one_call(node: &mut Node, peer: usize, call: Call<'_>) -> Result<Data, rocewell::Error> {
    node.call(peer, call);
    completions(node, 1).remove(0).result
}

pub fn bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}

/// A worker, with all that it has told. Its handler 1 keeps what it is given.
pub struct Side {
    pub worker: Worker,
    pub memory: Memory,
    pub events: Vec<Event>,
    deliveries: Arc<Mutex<Vec<Delivery>>>,
}

impl Side {
    pub fn new(bytes: usize) -> Self {
        Self::with(bytes, |options| options)
    }

    pub fn with(bytes: usize, change: impl FnOnce(Options) -> Options) -> Self {
        let ((toward, options), memory, deliveries) =
            (place(), Memory::new(bytes).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (mut worker, kept) =
            (Worker::open(toward, &memory, &change(options)).unwrap(), deliveries.clone());
        worker.set_handler(1, move |_, delivery| kept.lock().unwrap().push(delivery));
        Self { worker, memory, events: Vec::new(), deliveries }
    }

    /// Gives this side's endpoint, and the other's.
    pub fn join(&mut self, other: &mut Self) -> (Endpoint, Endpoint) {
        let offer = self.worker.offer().unwrap();
        let (theirs, answer) = other.worker.accept(offer.bytes()).unwrap();
        (self.worker.connect(offer, &answer).unwrap(), theirs)
    }

    pub fn deliveries(&self) -> std::sync::MutexGuard<'_, Vec<Delivery>> {
        self.deliveries.lock().unwrap()
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.memory.buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// How each send has ended so far.
    pub fn sent(&self) -> Vec<(Request, Option<ErrorKind>)> {
        let outcome = |event: &Event| match event {
            Event::Sent { request, result, .. } => {
                Some((*request, result.as_ref().err().map(|error| error.kind())))
            }
            _ => None,
        };
        self.events.iter().filter_map(outcome).collect()
    }

    pub fn closed(&self) -> Option<Option<ErrorKind>> {
        let Some(Event::Closed { result, .. }) = self.events.last() else { return None };
        Some(result.as_ref().err().map(|error| error.kind()))
    }
}

#[track_caller]
pub fn until<const N: usize>(mut sides: [&mut Side; N], mut holds: impl FnMut(&mut [&mut Side; N]) -> bool) {
    let start = Instant::now();
    while !holds(&mut sides) {
        assert!(start.elapsed() < LONG, "gave up waiting");
        if sides.iter_mut().filter_map(|side| side.worker.progress(&mut side.events).then_some(())).count()
            == 0
        {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// Returns once all that was sent on the endpoint has reached the receiver's worker.
pub fn barrier(sender: &mut Side, endpoint: Endpoint, receiver: &mut Side) {
    let before = receiver.deliveries().len();
    sender.worker.send(endpoint, Message::active(1, 0, b""));
    until([sender, receiver], |[_, receiver]| receiver.deliveries().len() > before);
}
