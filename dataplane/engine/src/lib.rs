//! The progress engine, and the memory, rings and counters of a polling core.
