//! The objects that were read lately, so that reading one again needs neither the index nor a thread.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::records::Object;

/// There are two generations. When the young one is full, the old one is dropped.
const GENERATION_BYTES_MAX: usize = 8 << 20;
/// About what an entry takes beyond its key and its encoded record.
const ENTRY_BYTES: usize = 512;

#[derive(Default)]
pub struct Cache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<String, (Arc<Object>, usize)>,
    young_bytes: usize,
    old: HashMap<String, (Arc<Object>, usize)>,
    /// The keys of the commit that is under way. A look-up may find either version of those.
    changing: HashSet<String>,
}

impl Generations {
    fn add(&mut self, key: String, object: Arc<Object>, bytes: usize) {
        if self.young_bytes + bytes > GENERATION_BYTES_MAX {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young_bytes += bytes;
        self.young.insert(key, (object, bytes));
    }
}

impl Cache {
    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// No commit changes the key while `take` runs.
    pub fn get<T>(&self, key: &str, take: impl FnOnce(Arc<Object>) -> T) -> Option<T> {
        let mut generations = self.lock();
        if let Some((object, _)) = generations.young.get(key) {
            return Some(take(object.clone()));
        }
        let (key, (object, bytes)) = generations.old.remove_entry(key)?;
        generations.add(key, object.clone(), bytes);
        Some(take(object))
    }

    /// Within the look-up that found it.
    pub fn add(&self, key: &str, object: &Arc<Object>, record_bytes: usize) {
        let mut generations = self.lock();
        if !generations.changing.contains(key) {
            generations.add(key.to_owned(), object.clone(), key.len() + record_bytes + ENTRY_BYTES);
        }
    }

    /// Before the commit.
    pub fn begin_change(&self, key: &str) {
        let mut generations = self.lock();
        generations.young.remove(key);
        generations.old.remove(key);
        generations.changing.insert(key.to_owned());
    }

    /// After it, and once every look-up from before it has ended.
    pub fn end_changes(&self) {
        self.lock().changing.clear();
    }
}
