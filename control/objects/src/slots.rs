//! Bounded room for connections. When it is full, one that is not pinned is evicted: the largest, and of equals the
//! one that has been unpinned for longest. While one address has much of the room, it is one of that address's, so a
//! flood displaces only itself. A slot has a size of 1 unless it is made to grow.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// No connection loses its slot to a new one sooner, so a crowd of honest ones waits its turn.
const GRACE: Duration = Duration::from_millis(100);
/// An address has much if its unpinned slots are over one part in this many.
const MUCH: usize = 8;

#[derive(Clone)]
pub struct Slots(Arc<Shared>);

struct Shared {
    capacity: usize,
    state: Mutex<State>,
    freed: Notify,
}

#[derive(Default)]
struct State {
    /// By number.
    taken: HashMap<u64, Holder>,
    /// In the order of eviction: each one's number, and since when it is here.
    unpinned: BTreeMap<Rank, (u64, Instant)>,
    /// The same by address, and the sum of each one's sizes.
    by_address: HashMap<IpAddr, (BTreeSet<Rank>, usize)>,
    /// Those sums, in order.
    sums: BTreeSet<(usize, IpAddr)>,
    used: usize,
    /// Of the numbers and the turns.
    last: u64,
    evictions: u64,
}

/// A size and a turn.
type Rank = (Reverse<usize>, u64);

struct Holder {
    address: IpAddr,
    size: usize,
    rank: Option<Rank>,
    evicted: Arc<Notify>,
}

/// Dropping it frees it.
pub struct Slot {
    slots: Slots,
    number: u64,
    evicted: Arc<Notify>,
}

impl State {
    /// Does nothing to a slot that has been evicted.
    fn set(&mut self, number: u64, resize: impl FnOnce(usize) -> usize, is_pinned: bool) {
        let Some(holder) = self.taken.get_mut(&number) else { return };
        let address = holder.address;
        let (ranks, sum) = self.by_address.entry(address).or_default();
        self.sums.remove(&(*sum, address));
        if let Some(rank) = holder.rank.take() {
            self.unpinned.remove(&rank);
            ranks.remove(&rank);
            *sum -= holder.size;
        }
        self.used -= holder.size;
        holder.size = resize(holder.size);
        self.used += holder.size;
        if !is_pinned {
            self.last += 1;
            let rank = *holder.rank.insert((Reverse(holder.size), self.last));
            self.unpinned.insert(rank, (number, Instant::now()));
            ranks.insert(rank);
            *sum += holder.size;
        }
        if ranks.is_empty() {
            self.by_address.remove(&address);
        } else {
            self.sums.insert((*sum, address));
        }
    }

    fn remove(&mut self, number: u64) -> Option<Holder> {
        self.set(number, |_| 0, true);
        self.taken.remove(&number)
    }

    fn evict_down_to(&mut self, used: usize, grace: Duration) -> Option<()> {
        while self.used > used {
            let rank = match self.sums.last()? {
                (sum, address) if *sum > (used / MUCH).max(1) => self.by_address[address].0.first()?,
                _ => self.unpinned.keys().next()?,
            };
            let &(number, _) = self.unpinned.get(rank).filter(|(_, since)| since.elapsed() >= grace)?;
            self.remove(number)?.evicted.notify_one();
            self.evictions += 1;
        }
        Some(())
    }
}

impl Slots {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Shared { capacity, state: Mutex::default(), freed: Notify::new() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The sum of the slots' sizes.
    pub fn used(&self) -> usize {
        self.state().used
    }

    pub fn evictions(&self) -> u64 {
        self.state().evictions
    }

    /// Waits for a slot.
    pub async fn take(&self, address: IpAddr) -> Slot {
        loop {
            if let Some(slot) = self.take_after(address, GRACE) {
                return slot;
            }
            _ = timeout(GRACE / 8, self.0.freed.notified()).await;
        }
    }

    /// For a caller that cannot wait, and so gives no grace. `None` if every slot is pinned.
    pub fn try_take(&self, address: IpAddr) -> Option<Slot> {
        self.take_after(address, Duration::ZERO)
    }

    /// One that is pinned, and has no size until it grows.
    pub fn take_empty(&self, address: IpAddr) -> Slot {
        self.add(&mut self.state(), address)
    }

    fn take_after(&self, address: IpAddr, grace: Duration) -> Option<Slot> {
        let state = &mut *self.state();
        state.evict_down_to(self.0.capacity.checked_sub(1)?, grace)?;
        let slot = self.add(state, address);
        state.set(slot.number, |_| 1, false);
        Some(slot)
    }

    fn add(&self, state: &mut State, address: IpAddr) -> Slot {
        state.last += 1;
        let (number, evicted) = (state.last, Arc::<Notify>::default());
        state.taken.insert(number, Holder { address, size: 0, rank: None, evicted: evicted.clone() });
        Slot { slots: self.clone(), number, evicted }
    }
}

impl Slot {
    /// From now on it keeps its slot, unless it has been evicted already.
    pub fn pin(&self) {
        self.slots.state().set(self.number, |size| size, true);
    }

    /// It may be evicted again.
    pub fn unpin(&self) {
        self.slots.state().set(self.number, |size| size, false);
    }

    /// Also unpins it. What no longer fits is evicted, which may be this one.
    pub fn grow(&self, more: usize) {
        let mut state = self.slots.state();
        state.set(self.number, |size| size + more, false);
        state.evict_down_to(self.slots.0.capacity, Duration::ZERO);
    }

    /// Undoes all growth, and pins it.
    pub fn empty(&self) {
        self.slots.state().set(self.number, |_| 0, true);
    }

    /// Ends when another connection has been given the room. This one must then close.
    pub async fn evicted(&self) {
        self.evicted.notified().await;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.state().remove(self.number);
        self.slots.0.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    fn are_held<const N: usize>(slots: [&Slot; N]) -> [bool; N] {
        slots.map(|slot| slot.slots.state().taken.contains_key(&slot.number))
    }

    #[test]
    fn only_the_one_that_is_unpinned_for_longest_is_evicted() {
        let slots = Slots::new(3);
        let [first, second, third] = [(); 3].map(|()| slots.try_take(PEER).unwrap());
        first.pin();
        assert!(slots.take_after(PEER, Duration::MAX).is_none(), "none has had its grace");
        let fourth = slots.try_take(PEER).unwrap();
        assert_eq!(are_held([&first, &second, &third, &fourth]), [true, false, true, true]);
        third.pin();
        fourth.pin();
        second.unpin();
        drop(second);
        assert!(slots.try_take(PEER).is_none());
        third.unpin();
        first.unpin();
        let fifth = slots.try_take(PEER).unwrap();
        assert_eq!(are_held([&first, &third, &fourth, &fifth]), [true, false, true, true]);
    }

    #[test]
    fn a_flood_displaces_only_itself() {
        let slots = Slots::new(64);
        let others = [1, 2, 2].map(|last| slots.try_take([192, 0, 2, last].into()).unwrap());
        let flood = Vec::from_iter((0..200).map(|_| slots.try_take(PEER).unwrap()));
        assert_eq!(are_held(others.each_ref()), [true; 3]);
        assert_eq!(are_held([&flood[138], &flood[139]]), [false, true]);
        drop((others, flood));
        let state = slots.state();
        assert!(state.by_address.is_empty() && state.sums.is_empty() && state.used == 0);
    }

    #[test]
    fn of_those_that_grow_the_largest_is_evicted() {
        let slots = Slots::new(100);
        let [small, large, late, idle] = [(); 4].map(|()| slots.take_empty(PEER));
        small.grow(10);
        large.grow(80);
        late.grow(20);
        assert_eq!((are_held([&small, &large, &late, &idle]), slots.used()), ([true, false, true, true], 30));
        small.empty();
        late.grow(81);
        assert_eq!((are_held([&small, &late]), slots.used(), slots.evictions()), ([true, false], 0, 2));
    }
}
