//! A gate that is paused for a snapshot. The test plays the disk, the clock and the snapshot's thread.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rocewell_engine::{Counters, Deadlines, Mapping, Poller, PollerId, Time};
use rocewell_volume::script::{Call, Script};
use rocewell_volume::{
    Action, Gate, Operation, Owner, Pause, PauseError, Request, RollbackSource, SnapshotError, Submitted,
    VolumeError, VolumeId, VolumePoller, Volumes,
};

use crate::harness::{FileVolume, MIB, file};

const HOLD_MAX: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);
const SIZE: u64 = 96 * MIB;
const BLOCK: u64 = 4096;
const PAUSED: VolumeId = VolumeId(0);
const OTHER: VolumeId = VolumeId(1);

struct Core {
    volumes: Volumes,
    script: Script,
    poller: VolumePoller,
    deadlines: Deadlines,
    now: Time,
    memory: Mapping,
    pause: Arc<Pause>,
    _files: [FileVolume; 2],
}

impl Core {
    fn new() -> Self {
        let (mut volumes, script) = Volumes::scripted(0).unwrap();
        let files = [PAUSED, OTHER].map(|id| {
            let file = file(SIZE, BLOCK as u32);
            file.volume.set_write_cache(true);
            volumes.add(id, file.volume.clone(), Counters::unlisted()).unwrap();
            file
        });
        Self {
            poller: VolumePoller::new(&volumes).unwrap(),
            volumes,
            script,
            deadlines: Deadlines::new(2),
            now: Time::now(),
            memory: Mapping::anonymous(MIB as usize).unwrap(),
            pause: Pause::new(SIZE, 1).into(),
            _files: files,
        }
    }

    fn pause(&mut self) {
        self.volumes.pause(PAUSED, self.pause.clone());
    }

    fn submit(&mut self, volume: VolumeId, range: Range<u64>, operation: Operation) {
        let (offset, length) = (range.start, range.end - range.start);
        let request = Request { volume, offset, length, operation, owner: Owner(0), tag: offset };
        assert_eq!(self.volumes.submit(request), Submitted::Pending);
    }

    fn write(&mut self, volume: VolumeId, range: Range<u64>) {
        self.submit(volume, range, Operation::Write { from: self.memory.span(), durable: false });
    }

    /// Lets the core look at the pause, and returns the calls that it has made. They must be at these offsets.
    #[track_caller]
    fn calls<const N: usize>(&mut self, offsets: [u64; N]) -> [Call; N] {
        self.now = self.now + POLL;
        while let Some((id, timer)) = self.deadlines.pop_due(self.now) {
            self.poller.handle_timeout(timer, &mut self.volumes, &mut self.deadlines.of(id), self.now);
        }
        while self.poller.progress(&mut self.volumes, &mut self.deadlines.of(PollerId(0)), self.now) > 0 {}
        let calls = Vec::from_iter(std::iter::from_fn(|| self.script.next_call()));
        assert_eq!(Vec::from_iter(calls.iter().map(|call| call.offset)), offsets);
        calls.try_into().ok().unwrap()
    }

    #[track_caller]
    fn complete<const N: usize>(&mut self, offsets: [u64; N]) {
        self.calls(offsets).into_iter().for_each(succeed);
    }

    fn wanted(&self) -> Vec<Range<u64>> {
        std::iter::from_fn(|| Some(self.pause.next_wanted(Duration::ZERO)?.0)).collect()
    }
}

fn block(offset: u64) -> Range<u64> {
    offset..offset + BLOCK
}

fn succeed(call: Call) {
    let moved = if let Action::Read(span) | Action::Write(span) = call.action { span.len() } else { 0 };
    call.answer(Ok(moved as u32));
}

#[test]
fn a_write_waits_for_its_own_range_and_nothing_else_waits() {
    let mut core = Core::new();
    core.pause();
    core.write(PAUSED, block(MIB));
    core.write(PAUSED, block(2 * MIB));
    core.submit(PAUSED, block(3 * MIB), Operation::Read { into: core.memory.span() });
    core.write(OTHER, block(4 * MIB));
    core.complete([4 * MIB, 3 * MIB]);
    core.calls([]);
    assert_eq!(core.wanted(), [block(MIB), block(2 * MIB)]);
    core.pause.mark_copied(2 * MIB..3 * MIB);
    core.complete([2 * MIB]);
    core.pause.mark_swept(2 * MIB);
    core.complete([MIB]);
    core.write(PAUSED, block(5 * MIB));
    core.calls([]);
    core.pause.finish().unwrap();
    core.complete([5 * MIB]);
    core.calls([]);
    assert_eq!(core.deadlines.earliest(), Time::NEVER);
}

#[test]
fn a_write_does_not_overtake_a_held_one_that_it_overlaps() {
    let mut core = Core::new();
    core.pause();
    core.pause.mark_swept(MIB);
    core.write(PAUSED, MIB - 2 * BLOCK..MIB + BLOCK);
    core.write(PAUSED, block(MIB - BLOCK));
    core.write(PAUSED, block(0));
    core.complete([0]);
    core.pause.mark_swept(2 * MIB);
    core.complete([MIB - 2 * BLOCK]);
    core.complete([MIB - BLOCK]);
}

#[test]
fn a_core_is_quiesced_after_both_halves_of_a_compare_and_write_and_a_write_that_waited_for_it() {
    let mut core = Core::new();
    let span = core.memory.span();
    core.submit(PAUSED, block(0), Operation::CompareAndWrite { expect: span, replace: span, durable: false });
    core.write(PAUSED, block(0));
    core.pause();
    for _ in 0..3 {
        let [call] = core.calls([0]);
        assert!(!core.pause.take_quiesced(Duration::ZERO));
        succeed(call);
    }
    core.calls([]);
    core.calls([]);
    assert_eq!([(); 2].map(|()| core.pause.take_quiesced(Duration::ZERO)), [true, false]);
}

#[test]
fn a_long_discard_returns_to_the_gate_between_its_steps() {
    let mut core = Core::new();
    core.submit(PAUSED, 0..SIZE, Operation::Discard);
    core.pause();
    core.complete([0]);
    core.calls([]);
    assert!(core.pause.take_quiesced(Duration::ZERO));
    assert_eq!(core.wanted(), std::slice::from_ref(&(32 * MIB..64 * MIB)));
    core.pause.mark_swept(64 * MIB);
    core.complete([32 * MIB]);
    core.calls([]);
    core.pause.abandon();
    core.complete([64 * MIB]);
    core.calls([]);
    assert_eq!(core.volumes.next_completion(Owner(0)).unwrap().result, Ok(()));
}

#[test]
fn a_copy_waits_for_the_destination_of_each_step_and_is_never_quiesced_inside_one() {
    let mut core = Core::new();
    let read = |call: Call| {
        let Action::Read(span) = call.action else { panic!("{:?}", call.action) };
        span.fill(1);
        succeed(call);
    };
    core.submit(PAUSED, 0..2 * MIB, Operation::Copy { from: 8 * MIB, durable: false });
    core.pause();
    core.calls([8 * MIB]).into_iter().for_each(read);
    let [store] = core.calls([0]);
    assert!(!core.pause.take_quiesced(Duration::ZERO));
    succeed(store);
    core.calls([]);
    assert!(core.pause.take_quiesced(Duration::ZERO));
    assert_eq!(core.wanted(), std::slice::from_ref(&(MIB..2 * MIB)));
    core.submit(PAUSED, block(MIB), Operation::Verify);
    core.complete([MIB]);
    core.pause.mark_swept(2 * MIB);
    core.calls([9 * MIB]).into_iter().for_each(read);
    core.complete([MIB]);
    core.calls([]);
    for _ in 0..2 {
        assert_eq!(core.volumes.next_completion(Owner(0)).unwrap().result, Ok(()));
    }
}

#[test]
fn verifies_take_turns_and_hold_up_no_write_copy_or_preempt() {
    let mut core = Core::new();
    [0, 8, 16].into_iter().for_each(|at| core.submit(PAUSED, at * MIB..(at + 2) * MIB, Operation::Verify));
    let [first, second] = core.calls([0, 8 * MIB]);
    core.volumes.mark_pending(PAUSED);
    assert!(!core.volumes.has_marked(PAUSED));

    core.write(PAUSED, block(0));
    core.write(PAUSED, block(16 * MIB));
    core.submit(PAUSED, block(32 * MIB), Operation::Copy { from: 40 * MIB, durable: false });
    core.submit(PAUSED, block(48 * MIB), Operation::Read { into: core.memory.span() });
    core.volumes.mark_pending(PAUSED);
    let [write, other_write, _copy, read] = core.calls([0, 16 * MIB, 40 * MIB, 48 * MIB]);
    [write, other_write, read].into_iter().for_each(succeed);
    core.calls([]);
    assert!(core.volumes.has_marked(PAUSED));

    succeed(first);
    let [_third] = core.calls([16 * MIB]);
    succeed(second);
    core.calls([MIB]);
}

#[test]
fn a_copy_that_waits_for_a_buffer_holds_up_no_write_and_no_pause() {
    let mut core = Core::new();
    for to in [0, 8 * MIB, 16 * MIB] {
        core.submit(PAUSED, to..to + 2 * BLOCK, Operation::Copy { from: to + BLOCK, durable: false });
    }
    let loads = core.calls([BLOCK, 8 * MIB + BLOCK]);
    core.write(PAUSED, block(16 * MIB));
    core.complete([16 * MIB]);
    core.pause();
    loads.into_iter().for_each(succeed);
    core.complete([0, 8 * MIB]);
    core.calls([]);
    assert!(core.pause.take_quiesced(Duration::ZERO));
    core.pause.finish().unwrap();
    core.complete([16 * MIB + BLOCK]);
    core.complete([16 * MIB]);
    core.calls([]);
    for _ in 0..4 {
        assert_eq!(core.volumes.next_completion(Owner(0)).unwrap().result, Ok(()));
    }
}

#[test]
fn a_write_that_is_held_too_long_ends_the_pause_and_fails_the_snapshot() {
    let mut core = Core::new();
    core.pause();
    core.now = core.now + 2 * HOLD_MAX;
    core.write(PAUSED, block(0));
    core.calls([]);
    core.now = core.now + (HOLD_MAX - 2 * POLL);
    core.calls([]);
    core.complete([0]);
    assert!(matches!(core.pause.finish(), Err(PauseError::Overdue)));
}

#[test]
fn retiring_the_volume_abandons_the_pause() {
    let mut core = Core::new();
    core.pause();
    core.write(PAUSED, block(0));
    core.volumes.set_gate(PAUSED, Gate::Retired);
    core.calls([]);
    assert_eq!(core.volumes.next_completion(Owner(0)).unwrap().result, Err(VolumeError::Gone));
    assert!(matches!(core.pause.finish(), Err(PauseError::Abandoned)));
    for _before_and_after_it_has_left in 0..2 {
        core.pause = Pause::new(SIZE, 1).into();
        core.pause();
        assert!(matches!(core.pause.finish(), Err(PauseError::Abandoned)));
        core.volumes.next_retired();
    }
}

/// A rollback to an empty snapshot needs no reflinks.
fn roll_back(core: &mut Core, meanwhile: impl FnOnce(&mut Core)) -> Result<(), SnapshotError> {
    let (volume, pause) = (core.volumes.get(PAUSED).unwrap().clone(), core.pause.clone());
    volume.roll_back(&RollbackSource::File(tempfile::tempfile().unwrap()), &pause, || {
        core.pause();
        meanwhile(core);
    })
}

#[test]
fn a_write_that_the_disk_keeps_fails_the_work_and_the_gate_opens() {
    let mut core = Core::new();
    core.write(PAUSED, block(0));
    let [stalled] = core.calls([0]);
    let outcome = roll_back(&mut core, |core| {
        core.write(PAUSED, block(MIB));
        core.calls([]);
    });
    assert!(matches!(outcome, Err(SnapshotError::Pause(PauseError::NotQuiesced))));
    core.complete([MIB]);
    succeed(stalled);
}

#[test]
fn a_rollback_fails_if_a_write_came_during_it() {
    let mut core = Core::new();
    roll_back(&mut core, |core| _ = core.calls([])).unwrap();
    core.pause = Pause::new(SIZE, 1).into();
    let outcome = roll_back(&mut core, |core| {
        core.write(PAUSED, block(0));
        core.calls([]);
    });
    assert!(matches!(outcome, Err(SnapshotError::Written)));
}
