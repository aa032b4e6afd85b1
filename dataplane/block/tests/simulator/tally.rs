//! What happened in a run. It shows that the faults are reached, and that a seed repeats.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::LazyLock;

use rocewell_engine::Time;

macro_rules! happenings {
    ($($name:ident)*; $($clustered:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Happening { $($name,)* $($clustered),* }

        impl Happening {
            pub const ANYWHERE: &[Self] = &[$(Self::$name),*];
            pub const IN_CLUSTERS: &[Self] = &[$(Self::$clustered),*];
        }
    };
}

happenings! {
    Submitted Succeeded Failed Abandoned Reset Reconnect Closed Lingered
    PacketLost PacketDamaged Partition
    DiskError ShortTransfer DiskStall SyncFailure
    Kill PowerCut;
    Saved SaveFailure Drained Reported Conflict Preempted
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub counts: BTreeMap<Happening, u64>,
    /// Of every happening and its time, in order.
    digest: u64,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        other.counts.iter().for_each(|(each, count)| *self.counts.entry(*each).or_default() += count);
    }
}

thread_local!(static TALLY: RefCell<Tally> = RefCell::default());
static IS_TRACED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("TRACE").is_some());

pub fn note(happening: Happening, detail: impl Debug) {
    let now = Time::now().0;
    if *IS_TRACED {
        println!("{:.6} {happening:?} {detail:?}", now as f64 / 1e9);
    }
    TALLY.with_borrow_mut(|tally| {
        *tally.counts.entry(happening).or_default() += 1;
        tally.digest = (tally.digest ^ now ^ happening as u64).wrapping_mul(0x100_0000_01b3);
    });
}

pub fn count(happening: Happening) -> u64 {
    TALLY.with_borrow(|tally| tally.counts.get(&happening).copied().unwrap_or(0))
}

pub fn take() -> Tally {
    TALLY.take()
}
