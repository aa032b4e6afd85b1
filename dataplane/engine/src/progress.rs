//! The progress engine: one loop that runs whatever is ready on a core.
//!
//! A poller that has just done work is polled on every pass. One that has been idle for a while is *armed*, as a
//! completion queue is: it costs nothing until its descriptor, a timer or [`Poller::has_work`] wakes it. When all
//! are armed, the thread sleeps.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::ring::Receiver;
use crate::{Counters, Deadlines, PollerId, Slab, Time, Timer, Timers, allocations, counter_set};

pub const POLLERS_MAX: usize = 64;

/// A few for each poller, and one for each volume.
const TIMERS_MAX: usize = 2048;
/// The engine's own, for a poller's [`Wakeup::At`].
const WAKEUP: Timer = Timer(u16::MAX);

/// How long an idle poller is still polled: several times what going to sleep and waking costs.
const BUSY_POLL: Duration = Duration::from_micros(200);
/// How often armed pollers' descriptors are checked while others are polled.
const CHECK_INTERVAL: Duration = Duration::from_micros(50);

/// What a core does when it has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Idle {
    #[default]
    Sleep,
    Spin,
}

/// When an armed poller must be polled again, if its descriptor does not become readable first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wakeup {
    /// It has work, and is not armed.
    Now,
    At(Time),
}

impl Wakeup {
    pub const NEVER: Self = Self::At(Time::NEVER);
}

/// A source of work on a core. `Shared` is the state that all of the core's pollers use.
pub trait Poller<Shared> {
    /// Does a bounded amount of what is ready, and returns how many operations that was.
    fn progress(&mut self, shared: &mut Shared, timers: &mut Timers<'_>, now: Time) -> usize;

    /// A timer that it set is due. [`Self::progress`] follows in the same pass.
    fn handle_timeout(&mut self, _: Timer, _: &mut Shared, _: &mut Timers<'_>, _now: Time) {}

    /// Makes sure that new work will make [`Self::descriptor`] readable.
    fn arm(&mut self, shared: &mut Shared, now: Time) -> Wakeup;

    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Whether another poller has left work for this one. Asked on every pass while it is armed.
    fn has_work(&self, _shared: &Shared) -> bool {
        false
    }
}

counter_set! {
    pub enum EngineCounter {
        /// Passes of the core's loop that found work.
        Hits = "hits",
        /// Passes that found none.
        Misses = "misses",
        /// Pieces of work that passes found: packets, socket reads, completions.
        Operations = "operations",
        /// Times that the core went to sleep.
        Sleeps = "sleeps",
        /// Time in passes that found work.
        BusyNanoseconds = "busy_nanoseconds",
        /// Heap allocations by the core. It stands still in steady state.
        Allocations = "allocations",
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PollState {
    Polled {
        last_hit: Time,
    },
    Armed,
    /// It gets one pass, and is armed again unless that finds work.
    TimedOut,
}

struct Attached<P: ?Sized> {
    poller: Box<P>,
    state: PollState,
}

pub struct Engine<Shared, P: ?Sized> {
    pub shared: Shared,
    pollers: Slab<Attached<P>>,
    deadlines: Deadlines,
    counters: Counters<EngineCounter>,
    idle: Idle,
    now: Time,
    last_pass_hit: bool,
    any_armed: bool,
    next_check: Time,
}

impl<Shared, P: Poller<Shared> + ?Sized> Engine<Shared, P> {
    pub fn new(shared: Shared, idle: Idle, counters: Counters<EngineCounter>) -> Self {
        let (pollers, deadlines, now) = (Slab::new(POLLERS_MAX), Deadlines::new(TIMERS_MAX), Time::now());
        let (last_pass_hit, any_armed) = (false, false);
        Self { shared, pollers, deadlines, counters, idle, now, last_pass_hit, any_armed, next_check: now }
    }

    /// Returns `None` if [`POLLERS_MAX`] are attached.
    pub fn attach(&mut self, poller: Box<P>) -> Option<PollerId> {
        let state = PollState::Polled { last_hit: self.now };
        self.pollers.insert(Attached { poller, state }).ok().map(PollerId)
    }

    pub fn detach(&mut self, id: PollerId) -> Option<Box<P>> {
        self.deadlines.cancel_all(id);
        self.pollers.remove(id.0).map(|attached| attached.poller)
    }

    /// A poller that is attached, to give it work. The next pass polls it.
    pub fn wake(&mut self, id: PollerId) -> (&mut P, &mut Shared, Timers<'_>) {
        let Attached { poller, state } = &mut self.pollers[id.0];
        *state = PollState::Polled { last_hit: self.now };
        (poller, &mut self.shared, self.deadlines.of(id))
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
        if self.any_armed && now >= self.next_check {
            self.poll_descriptors(None, now);
        }
        if now >= self.deadlines.earliest() {
            self.fire_timers();
        }
        let mut operations = 0;
        self.any_armed = false;
        for (id, attached) in self.pollers.iter_mut() {
            if attached.state != PollState::Armed || attached.poller.has_work(&self.shared) {
                let timers = &mut self.deadlines.of(PollerId(id));
                operations += attached.poll(&mut self.shared, timers, now, self.idle);
            }
            self.any_armed |= attached.state == PollState::Armed;
        }
        self.last_pass_hit = operations > 0;
        self.counters.add(if self.last_pass_hit { EngineCounter::Hits } else { EngineCounter::Misses }, 1);
        self.counters.add(EngineCounter::Operations, operations as u64);
        self.counters.set(EngineCounter::Allocations, allocations::on_this_thread());
        self.last_pass_hit
    }

    /// A timer that is set meanwhile must lie in the future.
    #[cold]
    fn fire_timers(&mut self) {
        while let Some((id, timer)) = self.deadlines.pop_due(self.now) {
            let Attached { poller, state } = &mut self.pollers[id.0];
            if timer != WAKEUP {
                poller.handle_timeout(timer, &mut self.shared, &mut self.deadlines.of(id), self.now);
            }
            if *state == PollState::Armed {
                *state = PollState::TimedOut;
            }
        }
    }

    /// Arms every poller that has no work now, for a caller that is about to leave the engine alone.
    pub fn arm_all(&mut self) {
        for (id, attached) in self.pollers.iter_mut().filter(|(_, each)| each.state != PollState::Armed) {
            attached.arm(&mut self.shared, &mut self.deadlines.of(PollerId(id)), self.now);
            self.any_armed |= attached.state == PollState::Armed;
        }
    }

    /// Lets the next wait sleep at once, unless the engine is to spin.
    pub fn end_busy_poll(&mut self) {
        if self.idle == Idle::Sleep {
            self.arm_all();
        }
    }

    /// Call after a miss. If every poller is armed, sleeps until one has work or `deadline` comes.
    pub fn wait(&mut self, deadline: Time) {
        if self.is_all_armed() {
            self.sleep(None, deadline);
        }
    }

    /// Like [`Self::wait`], but a task on `ring` ends the sleep too.
    pub fn wait_for_task<T>(&mut self, ring: &Receiver<T>, deadline: Time) {
        if self.is_all_armed() && (self.idle == Idle::Spin || ring.arm()) {
            self.sleep(Some(std::os::fd::AsFd::as_fd(ring)), deadline);
        }
    }

    fn is_all_armed(&self) -> bool {
        self.pollers.iter().all(|(_, it)| it.state == PollState::Armed && !it.poller.has_work(&self.shared))
    }

    fn sleep(&mut self, doorbell: Option<BorrowedFd<'_>>, deadline: Time) {
        if self.idle == Idle::Spin {
            return self.poll_descriptors(None, self.now);
        }
        self.counters.add(EngineCounter::Sleeps, 1);
        self.poll_descriptors(doorbell, deadline.min(self.deadlines.earliest()));
    }

    /// Wakes the armed pollers that are readable, waiting for one no longer than `until`.
    ///
    /// This is `ppoll`, not epoll, so that a busy socket has no waiter for the kernel to wake.
    fn poll_descriptors(&mut self, doorbell: Option<BorrowedFd<'_>>, until: Time) {
        let unused = PollFd::from_borrowed_fd(rustix::fs::CWD, PollFlags::empty());
        let mut descriptors = [(); POLLERS_MAX + 1].map(|()| unused.clone());
        let mut ids = [0; POLLERS_MAX];
        let mut count = 0;
        for (id, Attached { poller, .. }) in
            self.pollers.iter().filter(|(_, it)| it.state == PollState::Armed)
        {
            if let Some(descriptor) = poller.descriptor() {
                (descriptors[count], ids[count]) = (PollFd::from_borrowed_fd(descriptor, PollFlags::IN), id);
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
            (0..count).fold(0u64, |set, n| set | u64::from(!descriptors[n].revents().is_empty()) << n);
        if until > self.now {
            self.now = Time::now();
        }
        for (_, id) in ids.into_iter().enumerate().take(count).filter(|(n, _)| readable >> n & 1 == 1) {
            self.pollers[id].state = PollState::Polled { last_hit: self.now };
        }
        self.next_check = self.now + CHECK_INTERVAL;
    }
}

impl<P: ?Sized> Attached<P> {
    #[inline]
    fn poll<Shared>(&mut self, shared: &mut Shared, timers: &mut Timers<'_>, now: Time, idle: Idle) -> usize
    where
        P: Poller<Shared>,
    {
        let operations = self.poller.progress(shared, timers, now);
        // A spinning core has nothing better to do than to keep polling what was busy last.
        let busy_poll = if idle == Idle::Spin { BUSY_POLL * 5000 } else { BUSY_POLL };
        match self.state {
            _ if operations > 0 => self.state = PollState::Polled { last_hit: now },
            PollState::Polled { last_hit } if now < last_hit + busy_poll => {}
            _ => self.arm(shared, timers, now),
        }
        operations
    }

    fn arm<Shared>(&mut self, shared: &mut Shared, timers: &mut Timers<'_>, now: Time)
    where
        P: Poller<Shared>,
    {
        self.state = match self.poller.arm(shared, now) {
            Wakeup::Now => PollState::Polled { last_hit: now },
            Wakeup::At(time) => {
                timers.set(WAKEUP, time);
                PollState::Armed
            }
        };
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

    impl Poller<usize> for Reader {
        fn progress(&mut self, total: &mut usize, _: &mut Timers<'_>, _: Time) -> usize {
            let length = self.0.read(&mut [0; 16]).unwrap_or(0);
            *total += length;
            length
        }

        fn arm(&mut self, _: &mut usize, _: Time) -> Wakeup {
            Wakeup::NEVER
        }

        fn descriptor(&self) -> Option<BorrowedFd<'_>> {
            Some(self.0.as_fd())
        }
    }

    struct NeverDone;

    /// Adds the numbers of its timers to the shared count.
    struct Timed;

    impl Poller<usize> for Timed {
        fn progress(&mut self, _: &mut usize, _: &mut Timers<'_>, _: Time) -> usize {
            0
        }

        fn handle_timeout(&mut self, timer: Timer, total: &mut usize, _: &mut Timers<'_>, _: Time) {
            *total += usize::from(timer.0);
        }

        fn arm(&mut self, _: &mut usize, _: Time) -> Wakeup {
            Wakeup::NEVER
        }

        fn descriptor(&self) -> Option<BorrowedFd<'_>> {
            None
        }
    }

    impl Poller<usize> for NeverDone {
        fn progress(&mut self, _: &mut usize, _: &mut Timers<'_>, _: Time) -> usize {
            1
        }

        fn arm(&mut self, _: &mut usize, _: Time) -> Wakeup {
            Wakeup::Now
        }

        fn descriptor(&self) -> Option<BorrowedFd<'_>> {
            None
        }
    }

    fn armed_engine() -> (Engine<usize, dyn Poller<usize>>, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let mut engine = Engine::<_, dyn Poller<usize>>::new(0, Idle::Sleep, Counters::unlisted());
        engine.attach(Box::new(Reader(near))).unwrap();
        while engine.counters().get(EngineCounter::Sleeps) == 0 {
            assert!(!engine.progress());
            engine.wait(engine.now());
        }
        (engine, far)
    }

    #[test]
    fn a_sleeping_engine_wakes_for_a_descriptor() {
        let (mut engine, mut far) = armed_engine();
        far.write_all(b"abc").unwrap();
        engine.wait(Time::NEVER);
        assert!(engine.progress());
        assert_eq!((engine.shared, engine.counters().get(EngineCounter::Operations)), (3, 3));
    }

    #[test]
    fn a_sleeping_engine_wakes_for_a_timer_but_not_for_a_detached_pollers() {
        let (mut engine, _far) = armed_engine();
        let ids = [1, 2].map(|number| {
            let id = engine.attach(Box::new(Timed)).unwrap();
            engine.wake(id).2.set(Timer(number), Time::now() + Duration::from_millis(number.into()));
            id
        });
        engine.detach(ids[0]);
        while engine.shared == 0 {
            engine.wait(Time::NEVER);
            engine.progress();
        }
        assert_eq!(engine.shared, 2);
    }

    #[test]
    fn ending_the_busy_poll_arms_at_once_unless_the_engine_spins() {
        for (idle, is_armed) in [(Idle::Sleep, true), (Idle::Spin, false)] {
            let mut engine = Engine::<_, dyn Poller<usize>>::new(0, idle, Counters::unlisted());
            engine.attach(Box::new(Timed)).unwrap();
            assert!(!engine.is_all_armed());
            engine.end_busy_poll();
            assert_eq!(engine.is_all_armed(), is_armed);
        }
    }

    #[test]
    fn a_busy_poller_does_not_starve_an_armed_one() {
        let (mut engine, mut far) = armed_engine();
        engine.attach(Box::new(NeverDone)).unwrap();
        far.write_all(b"a").unwrap();
        let deadline = Time::now() + Duration::from_secs(60);
        while engine.shared == 0 {
            assert!(engine.progress() && engine.now() < deadline);
        }
    }
}
