//! The progress engine, and the memory, rings and counters of a polling core.
//!
//! Unsafe code lives in [`span`], [`mapping`], [`stream`] and [`allocations`].

pub mod allocations;
pub mod buffers;
mod capacity;
pub mod counters;
pub mod cpu;
pub mod mapping;
pub mod meter;
pub mod progress;
pub mod ring;
pub mod slab;
mod sleep;
pub mod span;
pub mod stream;
pub mod time;

pub use buffers::{Buffer, Buffers};
pub use capacity::memory_limit;
pub use counters::{Board, CounterSet, Counters, Scope};
pub use mapping::{Hugepages, Mapping, MemoryError};
pub use progress::{Context, ContextId, Engine, Idle, Rest};
pub use slab::Slab;
pub use span::Span;
pub use time::Time;
