//! The progress engine: one loop that runs whatever is ready on a core.
//!
//! A context that has just done work is *hot*, and is polled on every pass. One that has been quiet
//! for a while is put to *rest*: it costs nothing until its descriptor, its deadline or
//! [`Context::is_wanted`] wakes it. When all rest, the thread sleeps.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::ring::Receiver;
use crate::{Counters, Slab, Time, allocations, counter_set};

pub const CONTEXTS_MAX: usize = 64;

/// How long a quiet context stays hot: several times what going to sleep and waking costs.
const LINGER: Duration = Duration::from_micros(200);
/// How often resting contexts' descriptors are checked while others are hot.
const GLANCE_INTERVAL: Duration = Duration::from_micros(50);

/// What a core does when it has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Idle {
    #[default]
    Sleep,
    Spin,
}

/// A context's answer when it is asked to rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// There is work to do now.
    Busy,
    /// Nothing to do before this time, which may be [`Time::NEVER`], unless the descriptor is readable.
    Until(Time),
}

impl Rest {
    pub const FOREVER: Self = Self::Until(Time::NEVER);

    /// The shorter of two rests.
    pub fn min(self, other: Self) -> Self {
        match (self, other) {
            (Self::Until(ours), Self::Until(theirs)) => Self::Until(ours.min(theirs)),
            _ => Self::Busy,
        }
    }
}

/// A source of work on a core. `Shared` is the state that all of the core's contexts use.
pub trait Context<Shared>: Any + Send {
    /// Does a bounded amount of what is ready, and returns how many operations that was.
    fn progress(&mut self, shared: &mut Shared, now: Time) -> usize;

    /// Makes sure that new work will make [`Self::descriptor`] readable.
    fn rest(&mut self, shared: &mut Shared, now: Time) -> Rest;

    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// For a context that two can wake.
    fn second_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Whether another context has left work for this one. Asked on every pass while it rests.
    fn is_wanted(&self, _shared: &Shared) -> bool {
        false
    }
}

counter_set! {
    pub enum EngineCounter {
        /// Passes that found work.
        Hits = "hits",
        Misses = "misses",
        Operations = "operations",
        Sleeps = "sleeps",
        BusyNanoseconds = "busy_nanoseconds",
        /// Heap allocations by the core's thread. It stands still in steady state.
        Allocations = "allocations",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextId(u32);

#[derive(Clone, Copy)]
enum Heat {
    Hot { last_hit: Time },
    Resting { until: Time },
}

struct Attached<Shared> {
    context: Box<dyn Context<Shared>>,
    heat: Heat,
}

pub struct Engine<Shared> {
    pub shared: Shared,
    contexts: Slab<Attached<Shared>>,
    counters: Counters<EngineCounter>,
    idle: Idle,
    now: Time,
    last_pass_hit: bool,
    any_resting: bool,
    next_glance: Time,
}

impl<Shared: 'static> Engine<Shared> {
    pub fn new(shared: Shared, idle: Idle, counters: Counters<EngineCounter>) -> Self {
        let (contexts, now) = (Slab::new(CONTEXTS_MAX), Time::now());
        Self {
            shared,
            contexts,
            counters,
            idle,
            now,
            last_pass_hit: false,
            any_resting: false,
            next_glance: now,
        }
    }

    /// Returns `None` if [`CONTEXTS_MAX`] are attached.
    pub fn attach(&mut self, context: Box<dyn Context<Shared>>) -> Option<ContextId> {
        self.contexts.insert(Attached { context, heat: Heat::Hot { last_hit: self.now } }).ok().map(ContextId)
    }

    pub fn detach(&mut self, id: ContextId) -> Option<Box<dyn Context<Shared>>> {
        self.contexts.remove(id.0).map(|attached| attached.context)
    }

    /// A context, to give it work. It is made hot.
    pub fn context<C: Context<Shared>>(&mut self, id: ContextId) -> Option<(&mut C, &mut Shared)> {
        let attached = self.contexts.get_mut(id.0)?;
        attached.heat = Heat::Hot { last_hit: self.now };
        let context: &mut dyn Any = attached.context.as_mut();
        Some((context.downcast_mut()?, &mut self.shared))
    }

    /// When the latest pass began.
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn counters(&self) -> &Counters<EngineCounter> {
        &self.counters
    }

    /// One pass over all that is ready. Returns whether it was a hit.
    pub fn progress(&mut self) -> bool {
        let now = Time::now();
        if self.last_pass_hit {
            self.counters.add(EngineCounter::BusyNanoseconds, now.nanos_since(self.now));
        }
        self.now = now;
        if self.any_resting && now >= self.next_glance {
            self.poll_descriptors(None, now);
        }
        let mut operations = 0;
        self.any_resting = false;
        for (_, attached) in self.contexts.iter_mut() {
            operations += attached.run(&mut self.shared, now, self.idle);
            self.any_resting |= matches!(attached.heat, Heat::Resting { .. });
        }
        self.last_pass_hit = operations > 0;
        self.counters.add(if self.last_pass_hit { EngineCounter::Hits } else { EngineCounter::Misses }, 1);
        self.counters.add(EngineCounter::Operations, operations as u64);
        self.counters.set(EngineCounter::Allocations, allocations::on_this_thread());
        self.last_pass_hit
    }

    /// Offers every hot context a rest now, for a caller that is about to leave the engine alone.
    pub fn settle(&mut self) {
        for (_, attached) in self.contexts.iter_mut() {
            if let Heat::Hot { .. } = attached.heat
                && let Rest::Until(until) = attached.context.rest(&mut self.shared, self.now)
            {
                (attached.heat, self.any_resting) = (Heat::Resting { until }, true);
            }
        }
    }

    /// Call after a miss. If every context rests, sleeps until one has work or `deadline` comes.
    pub fn wait(&mut self, deadline: Time) {
        if let Some(until) = self.all_rest_until(deadline) {
            self.sleep(None, until);
        }
    }

    /// Like [`Self::wait`], but a task on `ring` ends the sleep too.
    pub fn wait_for_task<T>(&mut self, ring: &Receiver<T>, deadline: Time) {
        if let Some(until) = self.all_rest_until(deadline)
            && (self.idle == Idle::Spin || ring.rest())
        {
            self.sleep(Some(std::os::fd::AsFd::as_fd(ring)), until);
        }
    }

    fn all_rest_until(&self, deadline: Time) -> Option<Time> {
        self.contexts.iter().try_fold(deadline, |earliest, (_, attached)| match attached.heat {
            Heat::Resting { until } if !attached.context.is_wanted(&self.shared) => Some(earliest.min(until)),
            _ => None,
        })
    }

    fn sleep(&mut self, doorbell: Option<BorrowedFd<'_>>, until: Time) {
        if self.idle == Idle::Spin {
            return self.poll_descriptors(None, self.now);
        }
        self.counters.add(EngineCounter::Sleeps, 1);
        self.poll_descriptors(doorbell, until);
    }

    /// Makes hot the resting contexts that are readable, waiting for one no longer than `until`.
    ///
    /// This is `ppoll`, not epoll, so that a hot socket has no waiter for the kernel to wake.
    fn poll_descriptors(&mut self, doorbell: Option<BorrowedFd<'_>>, until: Time) {
        let unused = PollFd::from_borrowed_fd(rustix::fs::CWD, PollFlags::empty());
        let mut descriptors = [(); 2 * CONTEXTS_MAX + 1].map(|()| unused.clone());
        let mut keys = [0; 2 * CONTEXTS_MAX];
        let mut count = 0;
        for (key, Attached { context, heat }) in self.contexts.iter() {
            let Heat::Resting { .. } = heat else { continue };
            for descriptor in [context.descriptor(), context.second_descriptor()].into_iter().flatten() {
                (descriptors[count], keys[count]) =
                    (PollFd::from_borrowed_fd(descriptor, PollFlags::IN), key);
                count += 1;
            }
        }
        if let Some(doorbell) = doorbell {
            descriptors[count] = PollFd::from_borrowed_fd(doorbell, PollFlags::IN);
        }
        let polled = &mut descriptors[..count + usize::from(doorbell.is_some())];
        let timeout =
            (until != Time::NEVER).then(|| Timespec::try_from(until - self.now).unwrap_or_default());
        if !polled.is_empty() || until > self.now {
            // A signal or a shortage of kernel memory only ends the wait early.
            let _ = poll(polled, timeout.as_ref());
        }
        let readable =
            (0..count).fold(0u128, |set, n| set | u128::from(!descriptors[n].revents().is_empty()) << n);
        if until > self.now {
            self.now = Time::now();
        }
        for (_, key) in keys.into_iter().enumerate().take(count).filter(|(n, _)| readable >> n & 1 == 1) {
            self.contexts[key].heat = Heat::Hot { last_hit: self.now };
        }
        self.next_glance = self.now + GLANCE_INTERVAL;
    }
}

impl<Shared: 'static> Attached<Shared> {
    #[inline]
    fn run(&mut self, shared: &mut Shared, now: Time, idle: Idle) -> usize {
        if let Heat::Resting { until } = self.heat
            && now < until
            && !self.context.is_wanted(shared)
        {
            return 0;
        }
        let operations = self.context.progress(shared, now);
        // A spinning core has nothing better to do than to keep polling what was busy last.
        let linger = if idle == Idle::Spin { LINGER * 5000 } else { LINGER };
        match self.heat {
            _ if operations > 0 => self.heat = Heat::Hot { last_hit: now },
            Heat::Hot { last_hit } if now < last_hit + linger => {}
            _ => {
                self.heat = match self.context.rest(shared, now) {
                    Rest::Busy => Heat::Hot { last_hit: now },
                    Rest::Until(until) => Heat::Resting { until },
                }
            }
        }
        operations
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Adds the bytes that it reads to the shared count.
    struct Reader(UnixStream);

    impl Context<usize> for Reader {
        fn progress(&mut self, total: &mut usize, _: Time) -> usize {
            let length = self.0.read(&mut [0; 16]).unwrap_or(0);
            *total += length;
            length
        }

        fn rest(&mut self, _: &mut usize, _: Time) -> Rest {
            Rest::FOREVER
        }

        fn descriptor(&self) -> Option<BorrowedFd<'_>> {
            Some(self.0.as_fd())
        }
    }

    struct NeverDone;

    impl Context<usize> for NeverDone {
        fn progress(&mut self, _: &mut usize, _: Time) -> usize {
            1
        }

        fn rest(&mut self, _: &mut usize, _: Time) -> Rest {
            Rest::Busy
        }

        fn descriptor(&self) -> Option<BorrowedFd<'_>> {
            None
        }
    }

    fn engine_at_rest() -> (Engine<usize>, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let mut engine = Engine::new(0, Idle::Sleep, Counters::unlisted());
        engine.attach(Box::new(Reader(near))).unwrap();
        while engine.counters().get(EngineCounter::Sleeps) == 0 {
            assert!(!engine.progress());
            engine.wait(engine.now());
        }
        (engine, far)
    }

    #[test]
    fn a_sleeping_engine_wakes_for_a_descriptor() {
        let (mut engine, mut far) = engine_at_rest();
        far.write_all(b"abc").unwrap();
        engine.wait(Time::NEVER);
        assert!(engine.progress());
        assert_eq!((engine.shared, engine.counters().get(EngineCounter::Operations)), (3, 3));
    }

    #[test]
    fn a_busy_context_does_not_starve_a_resting_one() {
        let (mut engine, mut far) = engine_at_rest();
        engine.attach(Box::new(NeverDone)).unwrap();
        far.write_all(b"a").unwrap();
        let deadline = Time::now() + Duration::from_secs(60);
        while engine.shared == 0 {
            assert!(engine.progress() && engine.now() < deadline);
        }
    }
}
