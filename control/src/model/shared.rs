//! A table, or an entry of one, that copies of the state share until one of them changes it.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

/// Until it is borrowed mutably, it costs nothing to clone, to compare with its clones, or to serialise again.
#[derive(Default)]
pub struct Shared<T>(Arc<Content<T>>);

pub type List<T> = Shared<Vec<Shared<T>>>;
pub type Table<K, V> = Shared<BTreeMap<K, Shared<V>>>;

#[derive(Default)]
struct Content<T> {
    value: T,
    json: OnceLock<Box<RawValue>>,
}

impl<T> From<T> for Content<T> {
    fn from(value: T) -> Self {
        Self { value, json: OnceLock::new() }
    }
}

/// A copy is made only to be changed, so it does without the JSON.
impl<T: Clone> Clone for Content<T> {
    fn clone(&self) -> Self {
        Self::from(self.value.clone())
    }
}

impl<T> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(Content::from(value)))
    }
}

impl<T> Borrow<T> for Shared<T> {
    fn borrow(&self) -> &T {
        self
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Clone> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut T {
        let content = Arc::make_mut(&mut self.0);
        content.json.take();
        &mut content.value
    }
}

impl<T: PartialEq> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.value == other.0.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.value.fmt(formatter)
    }
}

/// For JSON only.
impl<T: Serialize> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = || to_raw_value(&self.0.value).expect("every key is a string");
        self.0.json.get_or_init(json).serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::from)
    }
}

impl<T> List<T> {
    pub fn each(&self) -> impl Iterator<Item = &T> {
        self.iter().map(Deref::deref)
    }
}

impl<K: Clone + Ord, V: PartialEq> Table<K, V> {
    /// `None` removes it. The table stays shared if that changes nothing.
    pub fn set(&mut self, key: &K, value: Option<V>) {
        match value {
            _ if self.get(key).map(Deref::deref) == value.as_ref() => {}
            Some(value) => _ = self.insert(key.clone(), Shared::from(value)),
            None => _ = self.remove(key),
        }
    }

    /// The keys that have another value in `other`, or that only one of the two has.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a K> {
        let mut keys = Vec::new();
        if Arc::ptr_eq(&self.0, &other.0) {
            return keys;
        }
        let (mut ours, mut theirs) = (self.iter().peekable(), other.iter().peekable());
        loop {
            // They are mostly alike, and that is quicker to see than which comes first.
            while ours.next_if(|entry| theirs.next_if_eq(entry).is_some()).is_some() {}
            let Some(key) = [ours.peek(), theirs.peek()].into_iter().flatten().map(|entry| entry.0).min()
            else {
                return keys;
            };
            _ = (ours.next_if(|entry| entry.0 == key), theirs.next_if(|entry| entry.0 == key));
            keys.push(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_copy_has_its_own_json_and_names_its_differences() {
        let json = |table: &Table<u32, u32>| serde_json::to_string(table).unwrap();
        let first: Table<u32, u32> = serde_json::from_str(r#"{"1":1,"2":2,"4":4}"#).unwrap();
        let before = json(&first);
        let mut second = first.clone();
        second.set(&1, Some(1));
        assert!(Arc::ptr_eq(&first.0, &second.0));
        second.set(&2, Some(7));
        assert_eq!(json(&second), r#"{"1":1,"2":7,"4":4}"#);
        second.set(&3, Some(3));
        second.set(&4, None);
        assert_eq!((json(&first), json(&second).as_str()), (before, r#"{"1":1,"2":7,"3":3}"#));
        assert_eq!(first.differences(&second), [&2, &3, &4]);
    }
}
