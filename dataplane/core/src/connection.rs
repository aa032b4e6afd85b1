//! What a protocol implements, and what it and the main thread say to each other.

use std::collections::VecDeque;

use rocewell_engine::Time;
use rocewell_engine::io_stats::IoStats;
use rocewell_volume::Owner;

use crate::{CloseReason, Resources, TeardownResources};

/// A connection's place in the registry and in its table, until its [`ConnectionEvent::Closed`] has been handled.
/// Rings keep order, so a reused index is never mistaken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionIndex(pub u32);

/// For a connection of any protocol. One that has closed ignores it.
#[derive(Clone, Copy, Debug)]
pub enum ConnectionCommand {
    /// Where to count its I/O, until its [`ConnectionEvent::Closed`].
    Count(IoStats),
    /// Takes no new work, and closes for [`CloseReason::Stopping`] once what is in flight is over.
    Drain,
    Close(CloseReason),
}

pub enum ConnectionEvent<E> {
    /// From [`Protocol::report`].
    Protocol(E),
    /// It has closed, but a volume still has requests of it. This is what need not wait for that.
    Lingering { reason: CloseReason, resources: TeardownResources },
    /// No request of it will ever reach a volume again.
    Closed { reason: CloseReason, connection: Box<dyn ClosedConnection> },
}

impl<E> ConnectionEvent<E> {
    pub fn map<T>(self, wrap: impl FnOnce(E) -> T) -> ConnectionEvent<T> {
        match self {
            Self::Protocol(event) => ConnectionEvent::Protocol(wrap(event)),
            Self::Lingering { reason, resources } => ConnectionEvent::Lingering { reason, resources },
            Self::Closed { reason, connection } => ConnectionEvent::Closed { reason, connection },
        }
    }
}

/// When a connection that has been served needs that again, if nothing wakes it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Never,
    NextPass,
    /// Once some connection has released a buffer or a volume's task.
    OnRelease,
    /// After a short time, as nothing announces what it waits for.
    Retry,
    /// At a time that is later than this pass.
    At(Time),
}

/// What the connections of one table share.
pub struct Protocol<C: Connection> {
    pub shared: C::Shared,
    /// For their requests to volumes. It is theirs alone on the core.
    pub owner: Owner,
    pub(crate) id: u16,
    pub(crate) events: VecDeque<(ConnectionIndex, ConnectionEvent<C::Event>)>,
}

impl<C: Connection> Protocol<C> {
    /// Tells the main thread.
    pub fn report(&mut self, index: ConnectionIndex, event: C::Event) {
        self.events.push_back((index, ConnectionEvent::Protocol(event)));
    }
}

/// What a connection works with.
pub struct Context<'a, C: Connection> {
    pub device: &'a mut C::Device,
    pub resources: &'a mut Resources,
    pub protocol: &'a mut Protocol<C>,
}

/// One connection of some protocol. It is made on the main thread, so that a core need not allocate to take it on.
///
/// An error closes it. The table then calls [`Self::close`], waits until it [is disconnected](Self::is_disconnected)
/// and no longer [has requests](Self::has_requests), and gives it back to the main thread.
pub trait Connection: Send + Sized + 'static {
    /// What its poll group sends and receives with.
    type Device;
    type Shared: Send;
    type Command;
    type Event: Send;
    type VolumeCompletion;

    fn attach(&mut self, context: Context<'_, Self>) -> Result<(), CloseReason>;

    fn handle_command(&mut self, command: Self::Command, context: Context<'_, Self>);

    /// The answer to a command for a connection that has closed, if it needs one.
    fn refuse(command: Self::Command) -> Option<Self::Event>;

    fn count_in(&mut self, io_stats: IoStats);

    fn drain(&mut self);

    /// Whether the core's volumes have completed requests of this protocol.
    fn has_volume_completions(_: Owner, _: &Resources) -> bool {
        false
    }

    /// The next of those, and whose it is.
    fn next_volume_completion(
        _: Owner,
        _: &mut Resources,
    ) -> Option<(ConnectionIndex, Self::VolumeCompletion)> {
        None
    }

    /// Also called while it is closing.
    fn handle_volume_completion(
        &mut self,
        _: Self::VolumeCompletion,
        _: Context<'_, Self>,
    ) -> Result<(), CloseReason> {
        Ok(())
    }

    /// Does all that it can, once it has been woken. Returns how many operations that was.
    fn serve(&mut self, context: Context<'_, Self>) -> Result<(usize, Next), CloseReason>;

    /// Counts one [`SWEEP`](crate::limits::SWEEP) against its time-outs.
    fn sweep(&mut self, _: Context<'_, Self>) -> Result<(), CloseReason> {
        Ok(())
    }

    /// Called a [`REVIEW`](crate::limits::REVIEW) after it was served, and again for as long as it returns true:
    /// while it holds memory that others may need.
    fn review(&mut self, _: Context<'_, Self>) -> Result<bool, CloseReason> {
        Ok(false)
    }

    /// Called once for the table, when all that a pass has sent is on its way.
    fn end_pass(_: Context<'_, Self>) {}

    /// Stops its transport, and drops the work that has not started.
    fn close(&mut self, reason: CloseReason, context: Context<'_, Self>);

    /// After `close`: whether its transport has stopped.
    fn is_disconnected(&self) -> bool;

    fn has_requests(&self) -> bool;

    /// Once it is disconnected: gives up its queue pairs, and the core's memory that no request is using.
    fn take_resources(&mut self) -> TeardownResources;
}

/// Taking a connection apart allocates and can block, so that is not done on the core.
pub trait ClosedConnection: Send {
    fn into_resources(self: Box<Self>) -> TeardownResources;
}

impl<C: Connection> ClosedConnection for C {
    fn into_resources(mut self: Box<Self>) -> TeardownResources {
        let mut resources = self.take_resources();
        resources.owners.push(self);
        resources
    }
}
