//! Striped range locks, shared by all cores. A core only ever tries one.
//!
//! Each stripe is a ticket reader-writer lock in one word. A request that cannot enter takes a ticket and is
//! parked, and nobody overtakes a ticket, so neither writers nor readers starve. Every request takes its
//! stripes in ascending order and keeps them while it waits for the next, so there is no deadlock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::atomic::AtomicU64;

const READER: u64 = 1;
const WAITER: u64 = 1 << 24;
const WRITER: u64 = 1 << 43;
/// The ticket now being served is the top field, so that it wraps by itself.
const TURN: u64 = 1 << 44;
const READERS: u64 = WAITER - READER;
const WAITERS: u64 = WRITER - WAITER;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u64)]
pub(crate) enum Mode {
    Shared = READER,
    Exclusive = WRITER,
}

impl Mode {
    #[inline]
    fn conflicts(self) -> u64 {
        match self {
            Mode::Shared => WRITER,
            Mode::Exclusive => WRITER | READERS,
        }
    }
}

/// The stripes that cover a range: `count` of them from `first`, wrapping round the table.
#[derive(Clone, Copy, Default, Debug)]
pub(crate) struct Stripes {
    first: u32,
    count: u32,
}

impl Stripes {
    const NONE: Stripes = Stripes { first: 0, count: 0 };
}

/// A place in one stripe's queue. It must be served or abandoned, or the queue stops for ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    stripe: u32,
    turn: u32,
}

/// How far a request that is prepared to wait has come with its stripes.
#[derive(Debug)]
pub(crate) struct LockRequest {
    stripes: Stripes,
    mode: Mode,
    /// What a Copy reads. Those that are not among `stripes` it holds shared.
    source: Stripes,
    /// How many stripes it has; with a source, the index below which it has them all.
    held: u32,
    ticket: Option<Ticket>,
}

impl LockRequest {
    pub(crate) const NONE: LockRequest = LockRequest::new(Stripes::NONE, Mode::Shared);

    pub(crate) const fn new(stripes: Stripes, mode: Mode) -> LockRequest {
        LockRequest { stripes, mode, source: Stripes::NONE, held: 0, ticket: None }
    }

    pub(crate) const fn for_copy(source: Stripes, destination: Stripes) -> LockRequest {
        LockRequest { source, ..LockRequest::new(destination, Mode::Exclusive) }
    }
}

pub(crate) struct RangeLocks {
    words: Box<[AtomicU64]>,
    granule_shift: u32,
}

impl RangeLocks {
    /// `granule` and `stripes_max` are powers of two.
    pub(crate) fn new(size: u64, granule: u64, stripes_max: u64) -> RangeLocks {
        let stripes = size.div_ceil(granule).min(stripes_max).next_power_of_two();
        let words = (0..stripes).map(|_| AtomicU64::new(0)).collect();
        RangeLocks { words, granule_shift: granule.ilog2() }
    }

    /// `length` is not zero, and the range is inside the volume.
    #[inline]
    pub(crate) fn cover(&self, offset: u64, length: u64) -> Stripes {
        let first = offset >> self.granule_shift;
        let last = (offset + length - 1) >> self.granule_shift;
        let total = self.words.len() as u64;
        Stripes { first: (first & (total - 1)) as u32, count: (last - first + 1).min(total) as u32 }
    }

    /// The index of the `n`th lowest of `stripes`.
    fn nth(&self, stripes: Stripes, n: u32) -> usize {
        let wrapped = (stripes.first + stripes.count).saturating_sub(self.words.len() as u32);
        (if n < wrapped { n } else { stripes.first + n - wrapped }) as usize
    }

    /// The lowest of a Copy's stripes from `index` on, and how it is held.
    fn next_of_copy(&self, request: &LockRequest, index: u32) -> Option<(u32, Mode)> {
        let total = self.words.len() as u32;
        let next = |Stripes { first, count }| match index + total < first + count {
            true => Some(index),
            false => Some(index.max(first)).filter(|&next| next < total.min(first + count)),
        };
        match (next(request.stripes), next(request.source)) {
            (Some(own), source) if source.is_none_or(|source| own <= source) => Some((own, request.mode)),
            (_, source) => Some((source?, Mode::Shared)),
        }
    }

    /// Runs `work` with the range locked, if it is free.
    #[inline]
    pub fn try_with<T>(&self, offset: u64, length: u64, mode: Mode, work: impl FnOnce() -> T) -> Option<T> {
        let stripes = self.cover(offset, length);
        self.try_lock(stripes, mode).then(|| {
            let result = work();
            self.unlock(stripes, mode);
            result
        })
    }

    /// A shared `try_lock`, shortest for a range inside one granule, whose size the caller knows.
    #[inline(always)]
    pub(crate) fn try_lock_shared<const GRANULE: u64>(&self, offset: u64, length: u64) -> Option<Stripes> {
        debug_assert_eq!(GRANULE, 1 << self.granule_shift);
        if offset % GRANULE + length > GRANULE {
            return self.try_lock_shared_many(offset, length);
        }
        let first = (offset / GRANULE) as usize & (self.words.len() - 1);
        lock_if_free(&self.words[first], Mode::Shared).then_some(Stripes { first: first as u32, count: 1 })
    }

    #[inline(never)]
    fn try_lock_shared_many(&self, offset: u64, length: u64) -> Option<Stripes> {
        Some(self.cover(offset, length)).filter(|&stripes| self.try_lock(stripes, Mode::Shared))
    }

    /// Takes all of the stripes or none.
    #[inline]
    pub(crate) fn try_lock(&self, stripes: Stripes, mode: Mode) -> bool {
        if stripes.count == 1 {
            return lock_if_free(&self.words[stripes.first as usize], mode);
        }
        self.try_lock_many(stripes, mode)
    }

    fn try_lock_many(&self, stripes: Stripes, mode: Mode) -> bool {
        let free = |&n: &u32| lock_if_free(&self.words[self.nth(stripes, n)], mode);
        let held = (0..stripes.count).take_while(free).count() as u32;
        if held < stripes.count {
            self.unlock_lowest(stripes, held, mode);
        }
        held == stripes.count
    }

    #[inline]
    pub(crate) fn unlock(&self, stripes: Stripes, mode: Mode) {
        if stripes.count == 1 {
            self.words[stripes.first as usize].fetch_sub(mode as u64, Release);
        } else {
            self.unlock_lowest(stripes, stripes.count, mode);
        }
    }

    fn unlock_lowest(&self, stripes: Stripes, held: u32, mode: Mode) {
        for n in 0..held {
            self.words[self.nth(stripes, n)].fetch_sub(mode as u64, Release);
        }
    }

    /// Whether any request is queued for one of these stripes.
    pub(crate) fn is_wanted(&self, stripes: Stripes) -> bool {
        (0..stripes.count).any(|n| self.words[self.nth(stripes, n)].load(Relaxed) & WAITERS != 0)
    }

    /// Whether any request is queued for any stripe.
    pub(crate) fn has_waiters(&self) -> bool {
        self.is_wanted(Stripes { first: 0, count: self.words.len() as u32 })
    }

    /// Takes as many more stripes as it can, and queues for the next. True once the request has them all.
    pub(crate) fn acquire(&self, request: &mut LockRequest) -> bool {
        if request.source.count != 0 {
            return self.acquire_for_copy(request);
        }
        while request.held < request.stripes.count {
            if !self.take(self.nth(request.stripes, request.held), request.mode, &mut request.ticket) {
                return false;
            }
            request.held += 1;
        }
        true
    }

    #[cold]
    fn acquire_for_copy(&self, request: &mut LockRequest) -> bool {
        while let Some((stripe, mode)) = self.next_of_copy(request, request.held) {
            if !self.take(stripe as usize, mode, &mut request.ticket) {
                return false;
            }
            request.held = stripe + 1;
        }
        true
    }

    /// On false, `queued` has the request's place in the stripe's queue.
    #[inline(always)]
    fn take(&self, stripe: usize, mode: Mode, queued: &mut Option<Ticket>) -> bool {
        let word = &self.words[stripe];
        if queued.is_none() && lock_if_free(word, mode) {
            return true;
        }
        queued.get_or_insert_with(|| {
            let before = word.fetch_add(WAITER, Relaxed);
            let turn = before.wrapping_add((before & WAITERS) / WAITER * TURN) / TURN;
            Ticket { stripe: stripe as u32, turn: turn as u32 }
        });
        queued.take_if(|ticket| self.serve(*ticket, mode.conflicts(), mode as u64)).is_some()
    }

    /// Lets go of what the request holds. A ticket that comes back is owed to [`RangeLocks::abandon`].
    #[must_use]
    pub(crate) fn release(&self, request: &mut LockRequest) -> Option<Ticket> {
        if request.source.count == 0 {
            self.unlock_lowest(request.stripes, request.held, request.mode);
        } else {
            self.unlock_for_copy(request);
        }
        std::mem::replace(request, LockRequest::NONE).ticket.filter(|&ticket| !self.abandon(ticket))
    }

    #[cold]
    fn unlock_for_copy(&self, request: &LockRequest) {
        let after = |&(stripe, _): &(u32, Mode)| self.next_of_copy(request, stripe + 1);
        let all = std::iter::successors(self.next_of_copy(request, 0), after);
        for (stripe, mode) in all.take_while(|(stripe, _)| *stripe < request.held) {
            self.words[stripe as usize].fetch_sub(mode as u64, Release);
        }
    }

    /// Passes the ticket's turn on. False until that turn has come.
    pub(crate) fn abandon(&self, ticket: Ticket) -> bool {
        self.serve(ticket, 0, 0)
    }

    fn serve(&self, ticket: Ticket, conflicts: u64, hold: u64) -> bool {
        let step = |word: u64| {
            (word / TURN == u64::from(ticket.turn) && word & conflicts == 0)
                .then(|| word.wrapping_add(TURN - WAITER + hold))
        };
        self.words[ticket.stripe as usize].fetch_update(Acquire, Relaxed, step).is_ok()
    }
}

#[inline]
fn lock_if_free(word: &AtomicU64, mode: Mode) -> bool {
    let step = |word: u64| (word & (mode.conflicts() | WAITERS) == 0).then(|| word + mode as u64);
    word.fetch_update(Acquire, Relaxed, step).is_ok()
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::thread;

    use super::Mode::{Exclusive, Shared};
    use super::*;

    #[test]
    fn turns_are_served_in_order_and_wrap() {
        loom::model(|| {
            let locks = RangeLocks::new(8, 1, 8);
            locks.words[3].store(0u64.wrapping_sub(TURN), Relaxed);
            let stripes = locks.cover(3, 1);
            assert!(locks.try_lock(stripes, Shared));
            let (mut writer, mut reader) =
                (LockRequest::new(stripes, Exclusive), LockRequest::new(stripes, Shared));
            assert!(!locks.acquire(&mut writer));
            assert!(!locks.acquire(&mut reader), "a reader overtook a writer");
            locks.unlock(stripes, Shared);
            assert!(!locks.acquire(&mut reader) && locks.acquire(&mut writer));
            assert!(locks.release(&mut writer).is_none());
            assert!(!locks.try_lock(stripes, Exclusive), "a writer overtook a reader");
            assert!(locks.acquire(&mut reader));
        });
    }

    #[test]
    fn an_abandoned_ticket_passes_its_turn_on() {
        loom::model(|| {
            let locks = RangeLocks::new(8, 1, 8);
            let stripes = locks.cover(0, 2);
            assert!(locks.try_lock(locks.cover(1, 1), Shared));
            let (mut first, mut second) =
                (LockRequest::new(stripes, Exclusive), LockRequest::new(locks.cover(1, 1), Shared));
            assert!(!locks.acquire(&mut first) && !locks.acquire(&mut second));
            let ticket = locks.release(&mut second).unwrap();
            assert!(locks.release(&mut first).is_none());
            assert!(locks.abandon(ticket));
            assert!(!locks.is_wanted(stripes) && locks.try_lock(stripes, Shared));
        });
    }

    #[test]
    fn a_failed_try_keeps_nothing_of_a_wrapping_range() {
        loom::model(|| {
            let locks = RangeLocks::new(64, 1, 8);
            assert!(locks.try_lock(locks.cover(7, 1), Shared));
            assert!(!locks.try_lock(locks.cover(6, 4), Exclusive));
            assert!(!locks.try_lock(locks.cover(0, 64), Exclusive));
            assert!(locks.try_lock(locks.cover(8, 7), Exclusive));
        });
    }

    #[test]
    fn a_copy_has_its_destination_alone_and_shares_its_source_wherever_they_lie() {
        for (from, to, length) in [(0, 4, 2), (4, 0, 2), (1, 2, 3), (7, 6, 3), (2, 10, 2), (5, 7, 8)] {
            loom::model(move || {
                let locks = RangeLocks::new(64, 1, 8);
                let mut copy = LockRequest::for_copy(locks.cover(from, length), locks.cover(to, length));
                let last = locks.cover(from + length - 1, 1);
                assert!(locks.try_lock(last, Exclusive) && !locks.acquire(&mut copy));
                locks.unlock(last, Exclusive);
                assert!(locks.acquire(&mut copy));
                for stripe in 0..8 {
                    let is_in = |start: u64| (stripe + 16 - start) % 8 < length;
                    let is_free = |mode| locks.try_with(stripe, 1, mode, || ()).is_some();
                    assert_eq!(
                        [is_free(Shared), is_free(Exclusive)],
                        [!is_in(to), !is_in(to) && !is_in(from)]
                    );
                }
                assert!(locks.release(&mut copy).is_none() && locks.try_lock(locks.cover(0, 8), Exclusive));
            });
        }
    }

    /// Each thread wants both stripes. Loom fails a run in which two touch the data unordered, or one waits for ever.
    fn contend(parts: [fn(&RangeLocks, &UnsafeCell<u8>); 2]) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(4);
        builder.check(move || {
            let shared = loom::sync::Arc::new((RangeLocks::new(2, 1, 2), UnsafeCell::new(0)));
            let other = shared.clone();
            let thread = thread::spawn(move || parts[1](&other.0, &other.1));
            parts[0](&shared.0, &shared.1);
            thread.join().unwrap();
            assert!(shared.0.try_lock(shared.0.cover(0, 2), Exclusive), "a stripe was left taken");
        });
    }

    fn wait_for(locks: &RangeLocks, mode: Mode, work: impl FnOnce()) {
        let mut request = LockRequest::new(locks.cover(0, 2), mode);
        while !locks.acquire(&mut request) {
            thread::yield_now();
        }
        work();
        assert!(locks.release(&mut request).is_none());
    }

    #[test]
    fn loom_a_waiting_writer_is_alone_whatever_the_other_does() {
        let write = |locks: &_, data: &UnsafeCell<u8>| wait_for(locks, Exclusive, || data.with_mut(drop));
        contend([write, write]);
        contend([write, |locks, data| wait_for(locks, Shared, || data.with(drop))]);
        contend([write, |locks, data| _ = locks.try_with(1, 1, Shared, || data.with(drop))]);
        contend([write, |locks, data| _ = locks.try_with(0, 2, Exclusive, || data.with_mut(drop))]);
        contend([write, |locks, _| {
            let mut request = LockRequest::new(locks.cover(1, 1), Shared);
            locks.acquire(&mut request);
            if let Some(ticket) = locks.release(&mut request) {
                while !locks.abandon(ticket) {
                    thread::yield_now();
                }
            }
        }]);
    }
}
