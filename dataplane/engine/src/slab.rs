//! The fixed pool that tasks and connections come from.

use std::ops::{Index, IndexMut};

/// Holds up to a fixed number of values under small integer keys, and never allocates after it is
/// made. The key freed last is given out first, so a busy pool stays in the cache, and memory that
/// was never needed is never touched.
#[derive(Debug)]
pub struct Slab<T> {
    entries: Vec<Option<T>>,
    free: Vec<u32>,
    capacity: usize,
}

impl<T> Slab<T> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: Vec::with_capacity(capacity), free: Vec::with_capacity(capacity), capacity }
    }

    /// Gives the value back if the pool is full.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Result<u32, T> {
        // With one place to store it, a large value is built there instead of being copied.
        let Some(key) = self.free.pop().or_else(|| self.add_entry()) else { return Err(value) };
        self.entries[key as usize] = Some(value);
        Ok(key)
    }

    #[cold]
    fn add_entry(&mut self) -> Option<u32> {
        (self.entries.len() < self.capacity).then(|| {
            self.entries.push(None);
            self.entries.len() as u32 - 1
        })
    }

    /// The key that the next `insert` will give.
    #[inline]
    pub fn next_key(&self) -> Option<u32> {
        let fresh = (self.entries.len() < self.capacity).then_some(self.entries.len() as u32);
        self.free.last().copied().or(fresh)
    }

    #[inline]
    pub fn remove(&mut self, key: u32) -> Option<T> {
        let value = self.entries.get_mut(key as usize)?.take()?;
        self.free.push(key);
        Some(value)
    }

    #[inline]
    pub fn get(&self, key: u32) -> Option<&T> {
        self.entries.get(key as usize)?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, key: u32) -> Option<&mut T> {
        self.entries.get_mut(key as usize)?.as_mut()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() == self.capacity
    }

    /// Every key in use is in this range. For walks that change the pool as they go.
    pub fn key_range(&self) -> std::ops::Range<u32> {
        0..self.entries.len() as u32
    }

    /// Removes values as it yields them.
    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.key_range().filter_map(|key| self.remove(key))
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.entries).filter_map(|(key, entry)| Some((key, entry.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        (0..).zip(&mut self.entries).filter_map(|(key, entry)| Some((key, entry.as_mut()?)))
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, key: u32) -> &T {
        self.get(key).expect("the key is in use")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, key: u32) -> &mut T {
        self.get_mut(key).expect("the key is in use")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_and_reuses_the_newest_key_first() {
        let mut slab = Slab::new(3);
        let keys = ['a', 'b', 'c'].map(|value| slab.insert(value).unwrap());
        assert_eq!((slab.insert('d'), slab.next_key()), (Err('d'), None));
        assert_eq!(
            (slab.remove(keys[0]), slab.remove(keys[1]), slab.remove(keys[1])),
            (Some('a'), Some('b'), None)
        );
        assert_eq!(slab.next_key(), Some(keys[1]));
        assert_eq!(slab.insert('e'), Ok(keys[1]));
        assert_eq!(slab.iter().map(|(_, value)| value).collect::<String>(), "ec");
    }
}
