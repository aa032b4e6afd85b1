//! The fabric interface: reliable-connected queue pairs, as verbs and the RDMA CM offer them.
//!
//! [`Fabric::open`] takes one local IP address and yields three kinds of object:
//! - the [`Fabric`] itself, a handle for any thread that may block: memory and new queue pairs;
//! - one [`Manager`] for the main thread: connection management;
//! - one [`Worker`] for each core: posting and polling, which never block and never allocate.
//!
//! A queue pair is made, connected and dropped away from the core, and is attached to its worker
//! in between.
//!
//! | Path | Steps |
//! |---|---|
//! | Passive | [`Event::Request`], create, [`Manager::bind`], attach, post receives, [`Manager::accept`], [`Event::Established`] |
//! | Active | create, [`Manager::connect`], [`Event::Reply`], [`Manager::bind`], attach, post receives, [`Manager::establish`] |
//! | By blobs | the [`handshake`](crate::handshake), attach, post receives |
//! | Ending | [`Manager::disconnect`] and [`Worker::close`] in either order, [`Kind::Drained`], [`Worker::detach`], [`QueuePair::destroy`] or drop |
//!
//! A peer's data may arrive before [`Event::Established`], and may be answered at once.

use std::any::Any;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use rocewell_engine::numa::Node;
use rocewell_engine::{CounterSet, Counters, Scope, Span, StatsRegion, Time, Wakeup};
use serde::{Deserialize, Serialize};

use crate::{FabricError, Refusal, Result, Tuning};

/// The longest [`Payload::Inline`].
pub const INLINE_MAX: usize = 64;

/// Where the soft provider receives. Only another soft provider can send to a port other than 4791.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UdpPort {
    Standard,
    StandardIfFree,
    /// A free one from 49152 up.
    Dynamic,
}

#[derive(Clone)]
pub struct Options {
    pub address: IpAddr,
    pub udp_port: UdpPort,
    pub workers: usize,
    /// Where each worker's queues should lie. It may be empty.
    pub nodes: Vec<Node>,
    /// The size of each worker's shared receive queue. Zero for none. [`Capacity`] says what a device gave.
    pub shared_receives: u32,
    /// The most queue pairs on one worker.
    pub queue_pairs_max: u32,
    /// An upper bound on the path MTU, in payload bytes. The link's own MTU always applies.
    pub mtu_max: Option<u32>,
    pub tuning: Tuning,
    /// Where the provider lists its counters, under `Scope::Transport`.
    pub stats_region: Option<StatsRegion>,
    /// [`Options::SURVIVING_BYTES`] of memory, zero at first, that the next process to open this
    /// address gets again. With it, a provider that the kernel does not clean up after can tell its
    /// peers that their connections died in a crash.
    pub surviving: Option<Span>,
}

impl Options {
    pub const SURVIVING_BYTES: usize = 1 << 20;

    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            udp_port: UdpPort::Standard,
            workers: 1,
            nodes: Vec::new(),
            shared_receives: 0,
            queue_pairs_max: 4096,
            mtu_max: None,
            tuning: Tuning::default(),
            stats_region: None,
            surviving: None,
        }
    }

    pub(crate) fn node(&self, worker: usize) -> Node {
        self.nodes.get(worker).copied().unwrap_or_default()
    }

    pub(crate) fn counters<F: Fabric, S: CounterSet>(&self) -> Counters<S> {
        let listed = |region: &StatsRegion| region.counters(Scope::Transport(F::NAME.into()));
        self.stats_region.as_ref().map_or_else(Counters::unlisted, listed)
    }
}

/// The sizes that a provider allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Of each worker: at most [`Options::shared_receives`], and zero on a device without shared receive queues.
    pub shared_receives: u32,
    /// Whether [`Fabric::shares_receives`] can be false.
    pub may_not_share: bool,
    /// The most that a [`QueuePairShape`] may ask for, of work and of its own receives.
    pub queue_depth: u32,
}

pub struct Opened<F: Fabric> {
    pub fabric: F,
    pub manager: F::Manager,
    pub workers: Vec<F::Worker>,
}

/// A provider on one local address. Clones are handles to the same thing, and whatever is made from
/// it keeps alive what it needs, so objects may be dropped in any order.
pub trait Fabric: Clone + Send + Sync + 'static {
    /// `soft` or `verbs`.
    const NAME: &'static str;
    /// Whether local memory needs a [`Region`]. If not, local keys are ignored.
    const NEEDS_LOCAL_KEYS: bool;
    /// Whether its workers can [`relocate`](Worker::relocate) work. A device cannot.
    const CAN_RELOCATE: bool = false;

    /// A protection domain: a queue pair reaches only the regions of its own.
    type Domain: Clone + Send + Sync + 'static;
    type Region: Region;
    type QueuePair: QueuePair;
    type Manager: Manager<QueuePair = Self::QueuePair>;
    type Worker: Worker<QueuePair = Self::QueuePair>;

    fn open(options: &Options) -> Result<Opened<Self>>;

    /// For people: the device, and the MTU in use.
    fn describe(&self) -> String;

    /// The most RDMA READs that one queue pair can have outstanding, in each direction.
    fn reads_max(&self) -> ReadDepths;

    fn capacity(&self) -> Capacity;

    /// Whether a new queue pair of this worker should use [`Receives::Shared`].
    fn shares_receives(&self, _worker: usize) -> bool {
        self.capacity().shared_receives > 0
    }

    /// The domain of the shared receive queues, and so of every queue pair that uses one.
    fn shared_domain(&self) -> &Self::Domain;

    fn create_domain(&self) -> Result<Self::Domain>;

    /// May take long for a large span. Remote addresses in the region are [`Span::address`]es.
    fn register(&self, domain: &Self::Domain, memory: Span, access: Access) -> Result<Self::Region>;

    fn create_queue_pair(&self, domain: &Self::Domain, shape: QueuePairShape) -> Result<Self::QueuePair>;
}

/// What a peer may do with a region. Local reads and writes are always allowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub remote_read: bool,
    pub remote_write: bool,
}

impl Access {
    pub const LOCAL: Self = Self { remote_read: false, remote_write: false };
    pub const REMOTE_READ: Self = Self { remote_read: true, remote_write: false };
    pub const REMOTE_WRITE: Self = Self { remote_read: false, remote_write: true };
    pub const REMOTE: Self = Self { remote_read: true, remote_write: true };
}

/// Registered memory. Once the drop has returned, no peer reaches it.
pub trait Region: Send + Sync + 'static {
    fn local_key(&self) -> u32;
    fn remote_key(&self) -> u32;
}

#[derive(Clone, Copy, Debug)]
pub struct QueuePairShape {
    /// The index of the one worker that it may be attached to.
    pub worker: usize,
    /// Work that is posted, and not yet known complete through a signalled completion at or after it.
    pub send_depth: u32,
    pub receives: Receives,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    Shared,
    Own(u32),
}

impl Receives {
    pub fn own(self) -> u32 {
        if let Self::Own(depth) = self { depth } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadDepths {
    /// READs that this side may have outstanding.
    pub initiator: u8,
    /// READs that this side can be answering.
    pub responder: u8,
}

/// All that a peer needs in order to connect without the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    /// Where it receives: 4791, unless it is soft.
    pub udp_port: u16,
    pub queue_pair_number: u32,
    pub first_psn: u32,
    /// In payload bytes. The connection uses the smaller of the two sides'.
    pub mtu: u32,
    pub reads: ReadDepths,
    /// Whether it is known to be the soft provider's. Either way the traffic is plain RoCE.
    pub is_soft: bool,
}

/// All that tells a queue pair's packets from those for an earlier one: its number, and the first sequence
/// number that it expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub number: u32,
    pub psn: u32,
}

pub trait QueuePair: Any + Send {
    fn endpoint(&self) -> Endpoint;

    fn connect(&mut self, peer: &Endpoint) -> Result<()>;

    /// `None` until it is connected.
    fn incarnation(&self) -> Option<Incarnation>;

    /// Once this has succeeded, the provider touches none of the memory that was posted to it. Dropping does
    /// the same, but cannot report a failure.
    fn destroy(self: Box<Self>) -> Result<(), DestroyError>;
}

/// A queue pair that its device would not let go of.
pub struct DestroyError {
    pub queue_pair: Box<dyn QueuePair>,
    pub error: FabricError,
}

/// Local memory, with its region's local key.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub span: Span,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Must stay unchanged until the work is known complete.
    Registered(Local),
    /// Copied during the call. Up to [`INLINE_MAX`] bytes, on every device.
    Inline(&'a [u8]),
}

/// What a SEND carries beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    None,
    Immediate(u32),
    /// A remote key of the receiver's, which is no longer valid.
    Invalidate(u32),
}

#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    Send { payload: Payload<'a>, extra: Extra },
    Write { payload: Payload<'a>, to: Remote, immediate: Option<u32> },
    Read { into: Local, from: Remote },
}

impl Operation<'_> {
    /// An empty WRITE needs no receive and no key, so only a peer that has gone fails it.
    pub const PROBE: Self =
        Self::Write { payload: Payload::Inline(&[]), to: Remote { address: 0, key: 0 }, immediate: None };
}

#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    pub id: u32,
    pub operation: Operation<'a>,
    /// Work completes in order, so one signalled completion stands for all the work before it.
    pub signalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    #[error("the queue is full")]
    Full,
    #[error("the queue pair is closed or has failed")]
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueuePairError {
    #[error("the peer stopped acknowledging")]
    RetriesExceeded,
    #[error("the peer posted no receive")]
    ReceiverNotReady,
    #[error("the peer refused a key or an address")]
    RemoteAccess,
    #[error("the peer refused a request")]
    RemoteRefused,
    #[error("the peer used a key or an address that it may not")]
    AccessViolation,
    #[error("a message was longer than its receive buffer")]
    TooLong,
    #[error("the peer broke the transport protocol")]
    Protocol,
    #[error("the queue pair was put in the error state")]
    Flushed,
    #[error("the device reported status {0}")]
    Device(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// As given to [`Worker::attach`]. Meaningless for [`Kind::Returned`].
    pub tag: u32,
    /// As given with the work or the receive. Meaningless for `Failed` and `Drained`.
    pub id: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Signalled work, and all work before it, has succeeded.
    Done,
    Received {
        length: u32,
        extra: Extra,
    },
    /// A WRITE with immediate data has landed, and used up a receive without touching its buffer.
    Written {
        length: u32,
        immediate: u32,
    },
    /// A *shared* receive was used up by a queue pair that failed, closed or is gone. Post it again.
    Returned,
    /// The queue pair has stopped. Reported once; no `Done`, `Received` or `Written` follows.
    Failed(QueuePairError),
    /// The last completion with this tag, a bounded time after [`Worker::close`].
    Drained,
}

/// Names an attached queue pair to its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u32);

/// A `dyn Worker` can do all but attach and detach.
pub trait Worker: Send + 'static {
    type QueuePair: QueuePair
    where
        Self: Sized;

    /// There is always room: creating the queue pair reserved it.
    fn attach(&mut self, queue_pair: Self::QueuePair, tag: u32) -> Handle
    where
        Self: Sized;

    /// Shared receives are used in any order. Their keys belong to [`Fabric::shared_domain`]. Each has an id of its
    /// own below [`Capacity::shared_receives`].
    fn post_shared_receive(&mut self, id: u32, buffer: Local) -> Result<(), PostError>;

    /// A queue pair's own receives are used in order.
    fn post_receive(&mut self, queue_pair: Handle, id: u32, buffer: Local) -> Result<(), PostError>;

    fn post(&mut self, queue_pair: Handle, work: Work<'_>) -> Result<(), PostError>;

    /// A number that changes whenever the peer acknowledges a packet, if the provider can tell before work completes.
    fn acknowledgements(&self, _: Handle) -> u32 {
        0
    }

    /// Counts that show loss, by name, if the provider sees packets.
    fn loss_counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// Has posted work go on with the front of `copy`, and leave its own memory alone from now on.
    fn relocate(&mut self, _: Handle, _id: u32, _copy: Span) {
        unreachable!("a device's work cannot be changed")
    }

    /// Starts all that was posted since the last flush, receives included, in as few calls as it can.
    /// Call it after every poll: a provider may send its own acknowledgements here.
    fn flush(&mut self, now: Time);

    /// Appends a bounded batch of completions, never beyond the capacity of `out`, and runs timers.
    /// Returns how many packets or completions it handled, which is not zero if it appended any.
    fn poll(&mut self, now: Time, out: &mut Vec<Completion>) -> usize;

    /// Abandons the queue pair's work, and reports nothing more of it but [`Kind::Drained`]. The memory
    /// of abandoned work and of its own receives is free once the queue pair has been dropped.
    fn close(&mut self, queue_pair: Handle, now: Time);

    /// Only after [`Kind::Drained`].
    fn detach(&mut self, queue_pair: Handle) -> Self::QueuePair
    where
        Self: Sized;

    /// As `Poller::arm`.
    fn arm(&mut self, now: Time) -> Wakeup;

    fn descriptor(&self) -> BorrowedFd<'_>;
}

/// Names a connection to its manager. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// What one side states in a request or a reply, as that side sees it. Private data may arrive padded
/// with zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub private_data: Vec<u8>,
    pub reads: ReadDepths,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Answer with `accept` or `reject`. The peer is kept waiting meanwhile, for a bounded time.
    Request {
        id: ConnectionId,
        port: u16,
        peer: SocketAddr,
        offer: Offer,
    },
    Reply {
        id: ConnectionId,
        offer: Offer,
    },
    /// Passive side only.
    Established {
        id: ConnectionId,
    },
    /// The id is gone. The queue pair, if there is one, must still be closed.
    Ended {
        id: ConnectionId,
        reason: DisconnectReason,
    },
    /// The device or the address has gone. Close everything, drop it, and open again.
    Lost {
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DisconnectReason {
    #[error("the peer disconnected")]
    Disconnected,
    #[error("the peer rejected the connection with reason {reason}")]
    Rejected { reason: u16, private_data: Vec<u8> },
    #[error("the peer did not answer")]
    Unreachable,
    #[error("{0}")]
    Failed(String),
}

/// Calls with an id that has ended do nothing, or return [`FabricError::Ended`]. A `dyn Manager` has all that
/// needs no queue pair.
pub trait Manager: Send + 'static {
    type QueuePair
    where
        Self: Sized;

    fn listen(&mut self, port: u16) -> Result<()>;

    fn stop_listening(&mut self, port: u16);

    fn connect(
        &mut self,
        peer: SocketAddr,
        queue_pair: &Self::QueuePair,
        offer: &Offer,
    ) -> Result<ConnectionId>
    where
        Self: Sized;

    /// Makes the queue pair ready to send to, and receive from, the connection's peer. Its READ
    /// depths are the most that both the device and the peer's offer allow.
    fn bind(&mut self, id: ConnectionId, queue_pair: &mut Self::QueuePair) -> Result<()>
    where
        Self: Sized;

    fn accept(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<()>;

    fn establish(&mut self, id: ConnectionId) -> Result<()>;

    /// Refuses a request. The id is gone, with no event.
    fn reject(&mut self, id: ConnectionId, private_data: &[u8]);

    /// Ends a connection in any state, and tells the peer. The id is gone, with no event.
    fn disconnect(&mut self, id: ConnectionId);

    /// Handles what has arrived, runs timers, and returns the next event. Call it until `None`.
    fn poll(&mut self, now: Time) -> Option<Event>;

    /// The next request that [`poll`](Self::poll) has refused without an event. Only the latest 256 are kept.
    fn poll_refusal(&mut self) -> Option<Refusal>;

    /// Once every connection has been ended: whether a peer may still have to be told so again.
    fn is_disconnecting(&mut self, now: Time) -> bool {
        self.arm(now) != Wakeup::NEVER
    }

    /// As `Poller::arm`.
    fn arm(&mut self, now: Time) -> Wakeup;

    fn descriptor(&self) -> BorrowedFd<'_>;
}
