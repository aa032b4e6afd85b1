//! The volume layer through its public interface, on real memory, files and system calls.

mod concurrency;
mod copy;
mod crash;
mod faults;
mod files;
mod gate;
mod harness;
mod model;
mod pause;
mod ram;

#[global_allocator]
static ALLOCATOR: rocewell_engine::allocations::CountingAllocator =
    rocewell_engine::allocations::CountingAllocator;
