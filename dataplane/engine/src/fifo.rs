//! A queue of fixed capacity for a core's shortest paths.
//!
//! `VecDeque` can grow, so its push is not inlined, and a large value then travels through the stack.

pub struct Fifo<T> {
    /// Places are added as they are first reached, so a queue that is hardly used costs little memory.
    places: Vec<Option<T>>,
    /// One less than the capacity, which is a power of two.
    mask: usize,
    pushed: usize,
    popped: usize,
}

impl<T> Fifo<T> {
    /// With room for at least `capacity`.
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.next_power_of_two();
        Self { places: Vec::with_capacity(capacity), mask: capacity - 1, pushed: 0, popped: 0 }
    }

    /// Panics if it is full.
    #[inline(always)]
    pub fn push(&mut self, value: T) {
        assert!(self.pushed - self.popped <= self.mask, "its owner bounds it");
        let index = self.pushed & self.mask;
        if index == self.places.len() {
            self.add_place();
        }
        self.places[index] = Some(value);
        self.pushed += 1;
    }

    #[cold]
    fn add_place(&mut self) {
        self.places.push(None);
    }

    #[inline(always)]
    pub fn pop_if(&mut self, is_wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let value = self.places.get_mut(self.popped & self.mask)?.take_if(is_wanted)?;
        self.popped += 1;
        Some(value)
    }

    /// Oldest first.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.popped..self.pushed).filter_map(|count| self.places[count & self.mask].as_ref())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let (wrapped, oldest) = self.places.split_at_mut(self.popped & self.mask);
        oldest.iter_mut().chain(wrapped).take(self.pushed - self.popped).flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_keeps_order_as_it_wraps() {
        let (mut fifo, mut model) = (Fifo::new(3), VecDeque::new());
        for value in 0..40 {
            fifo.push(value);
            model.push_back(value);
            assert!(fifo.iter().eq(&model) && fifo.iter_mut().eq(&mut model));
            assert_eq!(fifo.pop_if(|_| false), None);
            while model.len() > value % 4 || value % 7 == 0 && !model.is_empty() {
                assert_eq!(fifo.pop_if(|_| true), model.pop_front());
            }
            assert!(!model.is_empty() || fifo.pop_if(|_| true).is_none());
        }
    }
}
