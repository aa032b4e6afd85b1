//! Pausing and retiring a volume on a core.

use std::sync::Arc;

use rocewell_engine::{Time, Wakeup, allocations};
use rocewell_volume::{Completion, Gate, Operation, Owner, Submitted, TASKS_PER_VOLUME, Volume, VolumeError};

use crate::harness::*;

const BLOCK: u64 = 4096;
const ZERO: Operation = Operation::Zero { deallocate: false, durable: false };

fn on_each_backend(test: impl Fn(&Arc<Volume>) + Sync) {
    test(&ram(MIB, BLOCK as u32));
    test(&Arc::new(Volume::null(MIB, BLOCK as u32, false).unwrap()));
    on_both_paths(|| {
        let file = file(MIB, BLOCK as u32);
        // Writes that share a sync complete in any order.
        file.volume.set_write_cache(true);
        test(&file.volume);
    });
}

fn is_null(volume: &Volume) -> bool {
    volume.fingerprint() == "null"
}

/// As another core reads it.
fn first_byte(volume: &Arc<Volume>) -> u8 {
    let mut core = Core::serving(volume);
    let into = core.buffer(BLOCK as usize, 0xff);
    core.run(0, BLOCK, Operation::Read { into }).unwrap();
    into.read(0)
}

/// Whether each of the two ways that need no task lets a request in.
fn fast_paths(core: &mut Core) -> [bool; 2] {
    let is_lent = core.volumes.lend(ID, BLOCK, 1).map(|loan| core.volumes.give_back(loan)).is_some();
    let data = core.buffer(BLOCK as usize, 1);
    [is_lent, core.volumes.try_write(ID, BLOCK, data)]
}

/// Each tag is the byte that it writes to the first block.
fn start_writes(core: &mut Core, tags: impl IntoIterator<Item = u8>) {
    for tag in tags {
        let data = core.buffer(BLOCK as usize, tag);
        core.start(tag.into(), 0, BLOCK, write(data));
    }
}

fn expect(core: &mut Core, tags: impl IntoIterator<Item = u64>, result: Result<(), VolumeError>) {
    tags.into_iter().for_each(|tag| assert_eq!(core.wait(OWNER), Completion { tag, result }));
}

#[test]
fn a_closed_gate_stops_all_three_ways_in_and_an_open_one_restores_them() {
    on_each_backend(|volume| {
        let mut core = Core::serving(volume);
        let open = [volume.memory().is_some(), volume.facts().is_none()];
        let into = core.buffer(BLOCK as usize, 0);
        assert_eq!(fast_paths(&mut core), open);
        core.volumes.set_gate(ID, Gate::Paused);
        core.volumes.follow_growth(ID);
        assert_eq!(fast_paths(&mut core), [false; 2]);
        for operation in [Operation::Read { into }, write(into), Operation::Flush, ZERO] {
            core.start(0, 0, BLOCK, operation);
        }
        assert_eq!(core.run(MIB, BLOCK, ZERO), Err(VolumeError::OutOfRange));
        core.run_until_idle();
        assert!(!core.volumes.has_completions(OWNER));
        core.volumes.set_gate(ID, Gate::Open);
        assert_eq!(core.arm(), Wakeup::Now);
        expect(&mut core, [0; 4], Ok(()));
        assert_eq!(fast_paths(&mut core), open);
    });
}

#[test]
fn requests_leave_the_gate_in_order_and_none_overtakes_them() {
    on_each_backend(|volume| {
        let mut core = Core::serving(volume);
        core.volumes.set_gate(ID, Gate::Paused);
        start_writes(&mut core, 1..=20);
        core.volumes.set_gate(ID, Gate::Open);
        assert_eq!(fast_paths(&mut core), [false; 2]);
        start_writes(&mut core, [21]);
        expect(&mut core, 1..=21, Ok(()));
        assert_eq!(first_byte(volume), if is_null(volume) { 0 } else { 21 });
    });
}

#[test]
fn the_gate_has_bounded_room_and_allocates_nothing() {
    on_each_backend(|volume| {
        let mut core = Core::serving(volume);
        let read = Operation::Read { into: core.buffer(BLOCK as usize, 0) };
        let allocated = allocations::on_this_thread();
        core.volumes.set_gate(ID, Gate::Paused);
        (0..TASKS_PER_VOLUME).for_each(|_| core.start(0, 0, BLOCK, read));
        assert_eq!(core.volumes.submit(request(0, BLOCK, read)), Submitted::Full);
        core.volumes.set_gate(ID, Gate::Open);
        expect(&mut core, [0; TASKS_PER_VOLUME], Ok(()));
        assert_eq!(core.run(0, BLOCK, read), Ok(()));
        assert_eq!(allocations::on_this_thread(), allocated);
    });
}

#[test]
fn a_request_at_the_gate_holds_no_range_lock_and_lets_the_core_sleep() {
    on_each_backend(|volume| {
        let (mut paused, mut other) = (Core::serving(volume), Core::serving(volume));
        paused.volumes.set_gate(ID, Gate::Paused);
        start_writes(&mut paused, [1, 2]);
        paused.run_until_idle();
        assert_eq!(paused.arm(), Wakeup::NEVER);
        assert!(!other.volumes.has_waiters(ID) && paused.volumes.is_quiesced(ID));
        assert_eq!(first_byte(volume), 0);
        assert_eq!(other.run(0, MIB, ZERO), Ok(()));
    });
}

#[test]
fn a_request_at_the_gate_can_be_cancelled() {
    on_each_backend(|volume| {
        let mut core = Core::serving(volume);
        core.volumes.set_gate(ID, Gate::Paused);
        start_writes(&mut core, 1..=3);
        core.volumes.cancel(Owner(1), |_| true);
        assert!(!core.volumes.has_completions(OWNER));
        core.volumes.cancel(OWNER, |tag| tag != 2);
        assert!(core.volumes.has_completions(OWNER));
        expect(&mut core, [1, 3], Err(VolumeError::Cancelled));
        core.volumes.set_gate(ID, Gate::Open);
        expect(&mut core, [2], Ok(()));
        assert_eq!(first_byte(volume), if is_null(volume) { 0 } else { 2 });
    });
}

#[test]
fn a_pause_is_quiet_once_the_changes_that_were_admitted_are_complete() {
    on_each_backend(|volume| {
        let mut core = Core::serving(volume);
        assert!(!core.volumes.is_quiesced(ID));
        // The loan keeps a RAM write waiting, and a file's waits for the next pass.
        let (loan, data) = (core.volumes.lend(ID, 0, 1), core.buffer(BLOCK as usize, 7));
        let is_pending = core.volumes.submit(request(0, BLOCK, write(data))) == Submitted::Pending;
        core.volumes.set_gate(ID, Gate::Paused);
        start_writes(&mut core, [8]);
        assert_eq!([is_pending, !core.volumes.is_quiesced(ID)], [!is_null(volume); 2]);
        loan.into_iter().for_each(|loan| core.volumes.give_back(loan));
        let deadline = Time::now() + TIME_LIMIT;
        while !core.volumes.is_quiesced(ID) {
            core.progress(Time::now());
            assert!(Time::now() < deadline);
        }
        assert_eq!(first_byte(volume), if is_pending { 7 } else { 0 });
    });
}

#[test]
fn retiring_is_final_and_fails_what_waits_at_the_gate() {
    on_each_backend(|volume| {
        let mut core = Core::serving(volume);
        core.volumes.set_gate(ID, Gate::Paused);
        start_writes(&mut core, [1, 2]);
        assert!(core.volumes.next_retired().is_none());
        core.volumes.set_gate(ID, Gate::Retired);
        core.volumes.set_gate(ID, Gate::Open);
        assert_eq!((fast_paths(&mut core), core.run(0, BLOCK, ZERO)), ([false; 2], Err(VolumeError::Gone)));
        expect(&mut core, [1, 2], Err(VolumeError::Gone));
        assert!(core.volumes.next_retired().is_some());
        assert_eq!(first_byte(volume), 0);
    });
}
