//! The progress engine, and the memory, rings and counters of a polling core.
//!
//! Unsafe code lives in [`span`], [`mapping`], [`numa`], [`stream`] and [`allocations`].

pub mod allocations;
pub mod buffers;
mod capacity;
pub mod counters;
pub mod cpu;
mod deadlines;
mod fifo;
pub mod io_stats;
pub mod mapping;
pub mod numa;
pub mod progress;
pub mod ring;
pub mod slab;
mod sleep;
pub mod span;
pub mod stream;
pub mod time;

pub use buffers::{Buffer, Buffers};
pub use capacity::memory_limit;
pub use counters::{CounterSet, Counters, Scope, StatsRegion};
pub use deadlines::{Deadlines, PollerId, Timer, Timers};
pub use fifo::Fifo;
pub use mapping::{Hugepages, Mapping, MemoryError};
pub use progress::{Engine, Idle, Poller, Wakeup};
pub use slab::Slab;
pub use span::Span;
pub use time::Time;
