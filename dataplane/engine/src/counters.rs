//! Counters in shared memory: one thread writes each, and another process reads them for free.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use serde::{Deserialize, Serialize};

use crate::Mapping;
use crate::io_stats::{IO_STATS_WORDS, IoStats};

/// Whole cache lines, so that no two writers share one.
pub const GROUP_WORDS: usize = 128;
const GROUPS_MAX: usize = 65_536;
/// A slot is not reused until so many have been freed after it, so that a reader can still take its last values.
const FREED_KEPT: usize = 256;
const STATS_REGION_BYTES: usize = GROUPS_MAX * GROUP_WORDS * 8;

/// An enum whose variants name counters. Declare it with [`counter_set!`](crate::counter_set).
pub trait CounterSet: Copy {
    const NAMES: &'static [&'static str];
    /// What each means.
    const HELP: &'static [&'static str];

    fn index(self) -> usize;
}

/// Declares a [`CounterSet`]: `pub enum Name { Variant = "public_name", .. }`. A variant's doc comment is its
/// HELP in `/metrics`, so sets that count one name in one kind of scope must agree on it.
#[macro_export]
macro_rules! counter_set {
    ($(#[$meta:meta])* $visibility:vis enum $set:ident {
        $($(#[doc = $help:literal])* $variant:ident = $name:literal),+ $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility enum $set { $($(#[doc = $help])* $variant),+ }

        impl $crate::CounterSet for $set {
            const NAMES: &'static [&'static str] = &[$($name),+];
            const HELP: &'static [&'static str] = &[$(concat!($($help),*).trim_ascii()),+];

            #[inline]
            fn index(self) -> usize {
                self as usize
            }
        }
    };
}

/// What a group counts. A reader adds up the groups of one scope, name by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    /// By CPU number.
    Core(usize),
    /// A core's, by CPU number. These are levels, not counts.
    Pools(usize),
    Volume(String),
    Transport(String),
}

/// What counters mean, by name. It is not in each [`Group`], as there can be tens of thousands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Help {
    pub core: BTreeMap<String, String>,
    pub pools: BTreeMap<String, String>,
    pub volume: BTreeMap<String, String>,
    pub transport: BTreeMap<String, String>,
}

impl Help {
    fn add<S: CounterSet>(&mut self, scope: &Scope) {
        let texts = match scope {
            Scope::Core(_) => &mut self.core,
            Scope::Pools(_) => &mut self.pools,
            Scope::Volume(_) => &mut self.volume,
            Scope::Transport(_) => &mut self.transport,
        };
        texts.extend(S::NAMES.iter().zip(S::HELP).map(|(&name, &help)| (name.into(), help.into())));
    }
}

/// Where a group's counters are, and what they are called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub scope: Scope,
    pub slot: usize,
    pub names: Vec<String>,
}

#[derive(Default)]
struct Directory {
    groups: BTreeMap<usize, Group>,
    help: Help,
    /// Oldest first.
    free: VecDeque<usize>,
    /// Transports' groups that nothing counts in now. They stay listed, or their sums would fall, which Prometheus
    /// takes for a restart followed by a burst.
    idle: Vec<usize>,
    /// Slots from here on have never been used.
    fresh: usize,
    /// The slots that have gained or lost a group since [`StatsRegion::take_changes`].
    changed: BTreeSet<usize>,
}

struct Memory {
    memfd: OwnedFd,
    mapping: Mapping,
    directory: Mutex<Directory>,
}

/// The shared memory that holds all of a process's counters. Clones are handles to the same stats region.
#[derive(Clone)]
pub struct StatsRegion(Arc<Memory>);

impl StatsRegion {
    pub fn new() -> io::Result<Self> {
        let memfd = memfd_create("rocewell-counters", MemfdFlags::CLOEXEC)?;
        ftruncate(&memfd, STATS_REGION_BYTES as u64)?;
        Self::open(memfd)
    }

    /// Maps another process's stats region, to [`read`](Self::read) it.
    pub fn open(memfd: OwnedFd) -> io::Result<Self> {
        let mapping = Mapping::shared(memfd.as_fd(), STATS_REGION_BYTES).map_err(io::Error::other)?;
        Ok(Self(Arc::new(Memory { memfd, mapping, directory: Mutex::default() })))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.memfd.as_fd()
    }

    /// A new group, at zero, listed until it is dropped. On a full stats region it counts unlisted. A transport's stays
    /// listed, and the next of its kind goes on from it.
    pub fn counters<S: CounterSet>(&self, scope: Scope) -> Counters<S> {
        if let Some(slot) = self.take_idle(&scope, S::NAMES)
            && let Some(words) = self.words(slot)
        {
            return Counters { words, home: Home::Listed(self.clone(), slot), set: PhantomData };
        }
        let counters = self.unnamed_counters();
        if let Some(slot) = counters.slot() {
            let names = S::NAMES.iter().map(|name| (*name).to_owned()).collect();
            let mut directory = self.directory();
            directory.help.add::<S>(&scope);
            directory.groups.insert(slot, Group { scope, slot, names });
            directory.changed.insert(slot);
        }
        counters
    }

    fn take_idle(&self, scope: &Scope, names: &[&str]) -> Option<usize> {
        let Directory { groups, idle, .. } = &mut *self.directory();
        let place =
            idle.iter().position(|slot| groups[slot].scope == *scope && groups[slot].names == names)?;
        Some(idle.swap_remove(place))
    }

    /// A group that is not among [`Self::groups`], for what comes and goes often. Tell readers its slot.
    pub fn unnamed_counters<S: CounterSet>(&self) -> Counters<S> {
        const { assert!(S::NAMES.len() <= GROUP_WORDS) };
        let mut directory = self.directory();
        let may_reuse = directory.free.len() > FREED_KEPT || directory.fresh == GROUPS_MAX;
        let slot = directory.free.pop_front_if(|_| may_reuse).unwrap_or(directory.fresh);
        let Some(words) = self.words(slot) else { return Counters::unlisted() };
        directory.fresh = directory.fresh.max(slot + 1);
        words.iter().for_each(|word| word.store(0, Ordering::Relaxed));
        Counters { words, home: Home::Listed(self.clone(), slot), set: PhantomData }
    }

    pub fn groups(&self) -> Vec<Group> {
        self.directory().groups.values().cloned().collect()
    }

    pub fn help(&self) -> Help {
        self.directory().help.clone()
    }

    /// How [`Self::groups`] has changed since the last call: the new groups, and the slots that now have none.
    pub fn take_changes(&self) -> (Vec<Group>, Vec<usize>) {
        let Directory { groups, changed, .. } = &mut *self.directory();
        let slots = std::mem::take(changed);
        let new = slots.iter().filter_map(|slot| groups.get(slot).cloned()).collect();
        (new, slots.into_iter().filter(|slot| !groups.contains_key(slot)).collect())
    }

    pub fn read<'a>(&self, group: &'a Group) -> impl Iterator<Item = (&'a str, u64)> + use<'a> {
        let values = self.words(group.slot).into_iter().flatten().map(|word| word.load(Ordering::Relaxed));
        group.names.iter().map(String::as_str).zip(values)
    }

    pub fn get(&self, slot: usize, counter: impl CounterSet) -> Option<u64> {
        Some(self.words(slot)?[counter.index()].load(Ordering::Relaxed))
    }

    /// To read what a group's [`Counters::io_stats`] has recorded.
    pub fn io_stats(&self, slot: usize) -> Option<IoStats> {
        self.words(slot).map(io_stats_in)
    }

    fn words(&self, slot: usize) -> Option<&'static [AtomicU64; GROUP_WORDS]> {
        self.0.mapping.span().atomics().as_chunks().0.get(slot)
    }

    fn directory(&self) -> MutexGuard<'_, Directory> {
        self.0.directory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[inline]
fn io_stats_in(words: &'static [AtomicU64; GROUP_WORDS]) -> IoStats {
    IoStats(words.last_chunk().expect("they are smaller than a group"))
}

enum Home {
    Listed(StatsRegion, usize),
    Unlisted { _memory: Mapping },
}

/// One group of counters. Only one thread may count in it at a time.
pub struct Counters<S> {
    words: &'static [AtomicU64; GROUP_WORDS],
    home: Home,
    set: PhantomData<S>,
}

impl<S: CounterSet> Counters<S> {
    /// Counters on no stats region.
    pub fn unlisted() -> Self {
        let memory = Mapping::anonymous(GROUP_WORDS * 8).expect("one page can be mapped");
        let words = &memory.span().atomics().as_chunks().0[0];
        Self { words, home: Home::Unlisted { _memory: memory }, set: PhantomData }
    }

    /// Its place on the stats region, if it is on one.
    pub fn slot(&self) -> Option<usize> {
        match self.home {
            Home::Listed(_, slot) => Some(slot),
            Home::Unlisted { .. } => None,
        }
    }

    /// I/O stats, in the words that the named counters leave free.
    #[inline]
    pub fn io_stats(&self) -> IoStats {
        const { assert!(S::NAMES.len() + IO_STATS_WORDS <= GROUP_WORDS) };
        io_stats_in(self.words)
    }

    /// A load and a store, not a locked instruction: there is one writer.
    #[inline]
    pub fn add(&self, counter: S, amount: u64) {
        self.set(counter, self.get(counter).wrapping_add(amount));
    }

    #[inline]
    pub fn set(&self, counter: S, value: u64) {
        self.words[counter.index()].store(value, Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self, counter: S) -> u64 {
        self.words[counter.index()].load(Ordering::Relaxed)
    }
}

impl<S> Drop for Counters<S> {
    fn drop(&mut self) {
        if let Home::Listed(stats_region, slot) = &self.home {
            let mut directory = stats_region.directory();
            if let Some(Group { scope: Scope::Transport(_), .. }) = directory.groups.get(slot) {
                return directory.idle.push(*slot);
            }
            if directory.groups.remove(slot).is_some() {
                directory.changed.insert(*slot);
            }
            directory.free.push_back(*slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    counter_set! {
        enum Fruit {
            /// Red ones,
            /// and green.
            Apples = "apples",
            Pears = "pears",
        }
    }

    #[test]
    fn a_second_mapping_reads_what_is_counted_and_a_reused_slot_starts_at_zero() {
        let stats_region = StatsRegion::new().unwrap();
        let reader = StatsRegion::open(stats_region.descriptor().try_clone_to_owned().unwrap()).unwrap();
        let counters = stats_region.counters(Scope::Core(3));
        counters.add(Fruit::Pears, 2);
        counters.add(Fruit::Pears, 3);
        assert_eq!(reader.read(&stats_region.groups()[0]).collect::<Vec<_>>(), [("apples", 0), ("pears", 5)]);
        assert_eq!(stats_region.help().core["apples"], "Red ones, and green.");
        assert_eq!(stats_region.take_changes(), (stats_region.groups(), Vec::new()));
        drop(counters);
        assert!(stats_region.groups().is_empty());
        assert_eq!(stats_region.take_changes(), (Vec::new(), vec![0]));
        for _ in 0..FREED_KEPT {
            drop(stats_region.unnamed_counters::<Fruit>());
        }
        assert_eq!(reader.get(0, Fruit::Pears), Some(5), "its last values stay for a while");
        let next = stats_region.counters(Scope::Core(4));
        assert_eq!((next.slot(), next.get(Fruit::Apples), next.get(Fruit::Pears)), (Some(0), 0, 0));
    }

    #[test]
    fn a_transports_sum_never_falls_and_its_groups_are_reused() {
        let stats_region = StatsRegion::new().unwrap();
        for round in 1..4 {
            stats_region.counters(Scope::Transport("soft".into())).add(Fruit::Pears, 1);
            let [group] = &stats_region.groups()[..] else { panic!("one group is listed") };
            assert_eq!(stats_region.get(group.slot, Fruit::Pears), Some(round));
        }
    }
}
