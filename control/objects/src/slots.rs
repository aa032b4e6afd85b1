//! Bounded room for connections. When it is full, one that is not pinned is evicted: the largest, and of equals the
//! one that has been unpinned for longest. A slot has a size of 1 unless it is made to grow.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// No connection loses its slot to a new one sooner, so a crowd of honest ones waits its turn.
const GRACE: Duration = Duration::from_millis(100);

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
    used: usize,
    /// Of the numbers and the turns.
    last: u64,
    evictions: u64,
}

/// A size and a turn.
type Rank = (Reverse<usize>, u64);

struct Holder {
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
        if let Some(rank) = holder.rank.take() {
            self.unpinned.remove(&rank);
        }
        self.used -= holder.size;
        holder.size = resize(holder.size);
        self.used += holder.size;
        if !is_pinned {
            self.last += 1;
            let rank = *holder.rank.insert((Reverse(holder.size), self.last));
            self.unpinned.insert(rank, (number, Instant::now()));
        }
    }

    fn remove(&mut self, number: u64) -> Option<Holder> {
        self.set(number, |_| 0, true);
        self.taken.remove(&number)
    }

    fn evict_down_to(&mut self, used: usize, grace: Duration) -> Option<()> {
        while self.used > used {
            let &(number, _) = self.unpinned.values().next().filter(|(_, since)| since.elapsed() >= grace)?;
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
    pub async fn take(&self) -> Slot {
        loop {
            if let Some(slot) = self.take_after(GRACE) {
                return slot;
            }
            _ = timeout(GRACE / 8, self.0.freed.notified()).await;
        }
    }

    /// For a caller that cannot wait, and so gives no grace. `None` if every slot is pinned.
    pub fn try_take(&self) -> Option<Slot> {
        self.take_after(Duration::ZERO)
    }

    /// One that is pinned, and has no size until it grows.
    pub fn take_empty(&self) -> Slot {
        self.add(&mut self.state())
    }

    fn take_after(&self, grace: Duration) -> Option<Slot> {
        let state = &mut *self.state();
        state.evict_down_to(self.0.capacity.checked_sub(1)?, grace)?;
        let slot = self.add(state);
        state.set(slot.number, |_| 1, false);
        Some(slot)
    }

    fn add(&self, state: &mut State) -> Slot {
        state.last += 1;
        let (number, evicted) = (state.last, Arc::<Notify>::default());
        state.taken.insert(number, Holder { size: 0, rank: None, evicted: evicted.clone() });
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

    fn are_held<const N: usize>(slots: [&Slot; N]) -> [bool; N] {
        slots.map(|slot| slot.slots.state().taken.contains_key(&slot.number))
    }

    #[test]
    fn only_the_one_that_is_unpinned_for_longest_is_evicted() {
        let slots = Slots::new(3);
        let [first, second, third] = [(); 3].map(|()| slots.try_take().unwrap());
        first.pin();
        assert!(slots.take_after(Duration::MAX).is_none(), "none has had its grace");
        let fourth = slots.try_take().unwrap();
        assert_eq!(are_held([&first, &second, &third, &fourth]), [true, false, true, true]);
        third.pin();
        fourth.pin();
        second.unpin();
        drop(second);
        assert!(slots.try_take().is_none());
        third.unpin();
        first.unpin();
        let fifth = slots.try_take().unwrap();
        assert_eq!(are_held([&first, &third, &fourth, &fifth]), [true, false, true, true]);
    }

    #[test]
    fn of_those_that_grow_the_largest_is_evicted() {
        let slots = Slots::new(100);
        let [small, large, late, idle] = [(); 4].map(|()| slots.take_empty());
        small.grow(10);
        large.grow(80);
        late.grow(20);
        assert_eq!((are_held([&small, &large, &late, &idle]), slots.used()), ([true, false, true, true], 30));
        small.empty();
        late.grow(81);
        assert_eq!((are_held([&small, &late]), slots.used(), slots.evictions()), ([true, false], 0, 2));
    }
}
