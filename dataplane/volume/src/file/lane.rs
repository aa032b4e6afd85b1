//! Turns a file volume's requests into calls, and their answers into the next stage.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rocewell_engine::{Mapping, Span};

use super::call::{Action, Answer, Call};
use super::durability::{Goal, Verdict};
use super::workers::Workers;
use super::{Disk, Issuer};
use crate::guard::Guards;
use crate::task::{Outcome, Stage, Task, TaskKey};
use crate::{Operation, VolumeError};

/// Bytes erased under one set of guards. Taking them costs the core time in proportion.
pub(crate) const ERASE_STEP: u64 = 32 << 20;
const SCRATCH_COUNT: usize = 8;
const SCRATCH_BYTES: usize = 128 << 10;
const ZEROES_BYTES: usize = 1 << 20;
/// Keeps a call's length, and its answer, within 31 bits.
const TRANSFER_BYTES_MAX: u64 = 1 << 30;
const RETRIES_MAX: u8 = 16;

/// Ways to erase a range. One that the store lacks gives way to the next.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Erase {
    DiscardBlocks,
    PunchHole,
    ZeroRange,
    WriteZeroes,
}

pub(crate) struct FileLane {
    disk: Arc<Disk>,
    workers: Option<Workers>,
    scratch: Vec<Span>,
    zeroes: Span,
    /// Behind `scratch` and `zeroes`. Its pages are touched only if they are needed.
    _memory: Mapping,
}

impl FileLane {
    pub(crate) fn new(disk: Arc<Disk>, issuer: &mut Issuer) -> io::Result<FileLane> {
        let memory =
            Mapping::anonymous(ZEROES_BYTES + SCRATCH_COUNT * SCRATCH_BYTES).map_err(io::Error::other)?;
        let scratch = |n| memory.span().slice(ZEROES_BYTES + n * SCRATCH_BYTES, SCRATCH_BYTES);
        Ok(FileLane {
            disk,
            workers: issuer.prepare()?,
            scratch: (0..SCRATCH_COUNT).map(scratch).collect(),
            zeroes: memory.span().slice(0, ZEROES_BYTES),
            _memory: memory,
        })
    }

    pub(crate) fn sync_goal(&self) -> Goal {
        self.disk.durability.goal()
    }

    /// Runs the task until it is over, must wait, or has a call out.
    pub(crate) fn advance(
        &mut self,
        key: TaskKey,
        task: &mut Task,
        guards: &Guards,
        issuer: &mut Issuer,
    ) -> Outcome {
        let action = loop {
            let left = task.step_end - task.done;
            task.stage = match task.stage {
                Stage::Guard if !guards.pursue(&mut task.claim) => return Outcome::Blocked,
                Stage::Guard => self.first_stage(task.request.operation),
                // Scratch comes after the guards, so whoever holds some waits for nothing but the device.
                Stage::Scratch => match self.scratch.pop() {
                    Some(scratch) => Stage::Compare { scratch },
                    None => return Outcome::Blocked,
                },
                Stage::Settle(goal) => match self.disk.durability.pursue(goal) {
                    Verdict::Durable => Stage::Over(Ok(())),
                    Verdict::Failed(errno) => Stage::Over(Err(VolumeError::from_errno(errno))),
                    Verdict::Sync => Stage::Sync,
                    Verdict::Wait => return Outcome::Blocked,
                },
                Stage::Over(result) => return Outcome::Over(result),
                Stage::Compare { scratch } => break Action::Read(at_most(scratch, left)),
                Stage::Transfer => break transfer(task),
                Stage::Erase(way) => break self.erase(way, left),
                Stage::Sync => break Action::Sync,
            };
        };
        if issuer.issue(self.workers.as_ref(), key, self.call(task, action)) {
            Outcome::Issued
        } else {
            Outcome::Blocked
        }
    }

    fn call(&self, task: &Task, action: Action) -> Call {
        let inline = match action {
            Action::Read(_) => self.disk.reads_inline,
            Action::Write(_) => self.disk.writes_inline,
            _ => false,
        };
        Call {
            descriptor: self.disk.file.as_raw_fd(),
            offset: task.request.offset + task.done,
            action,
            may_sleep: !inline || task.retries != 0,
        }
    }

    fn first_stage(&self, operation: Operation) -> Stage {
        match operation {
            Operation::Read { .. } | Operation::Write { .. } => Stage::Transfer,
            Operation::Compare { .. } | Operation::CompareAndWrite { .. } => Stage::Scratch,
            Operation::Discard if self.disk.is_device => Stage::Erase(Erase::DiscardBlocks),
            Operation::Discard | Operation::Zero { deallocate: true, .. } => Stage::Erase(Erase::PunchHole),
            Operation::Zero { .. } => Stage::Erase(Erase::ZeroRange),
            Operation::Flush => Stage::Settle(self.sync_goal()),
        }
    }

    fn erase(&self, way: Erase, length: u64) -> Action {
        let allocate = |mode| Action::Allocate { mode: mode | libc::FALLOC_FL_KEEP_SIZE, length };
        match way {
            Erase::DiscardBlocks => Action::Discard { length },
            Erase::PunchHole => allocate(libc::FALLOC_FL_PUNCH_HOLE),
            Erase::ZeroRange => allocate(libc::FALLOC_FL_ZERO_RANGE),
            Erase::WriteZeroes => Action::Write(at_most(self.zeroes, length)),
        }
    }

    /// Moves the task on by the answer to its call.
    pub(crate) fn absorb(&mut self, task: &mut Task, answer: Answer, guards: &Guards) {
        let moved = match (task.stage, answer) {
            // Never retried: the second attempt would succeed whatever the first one lost.
            (Stage::Sync, _) => {
                self.disk.durability.finish(answer.map(drop));
                task.stage = Stage::Over(answer.map(drop).map_err(VolumeError::from_errno));
                return;
            }
            (_, Err(libc::EINTR | libc::EAGAIN)) if task.retries < RETRIES_MAX => {
                task.retries += 1;
                return;
            }
            (Stage::Erase(way), _) if way != Erase::WriteZeroes => match answer {
                Err(libc::EOPNOTSUPP | libc::EINVAL | libc::ENOSYS | libc::ENOTTY | libc::ENODEV) => {
                    task.stage = self.next_way(way, task.request.operation);
                    return;
                }
                _ => answer.map(|_| task.step_end - task.done),
            },
            // The end of the file, inside the volume: somebody has shrunk it.
            (_, Ok(0)) => Err(libc::EIO),
            _ => answer.map(u64::from),
        };
        match moved.map_err(VolumeError::from_errno).and_then(|moved| account(task, moved)) {
            Ok(()) if task.done < task.step_end => {}
            Ok(()) => self.end_stage(task, guards),
            Err(error) => self.change_stage(task, Stage::Over(Err(error))),
        }
    }

    fn next_way(&self, failed: Erase, operation: Operation) -> Stage {
        let must_zero = !matches!(operation, Operation::Discard) || self.disk.punches_holes;
        match failed {
            Erase::DiscardBlocks => Stage::Erase(Erase::PunchHole),
            _ if !must_zero => Stage::Over(Ok(())),
            Erase::PunchHole => Stage::Erase(Erase::ZeroRange),
            Erase::ZeroRange | Erase::WriteZeroes => Stage::Erase(Erase::WriteZeroes),
        }
    }

    fn end_stage(&mut self, task: &mut Task, guards: &Guards) {
        let operation = task.request.operation;
        if let (Stage::Compare { .. }, Operation::CompareAndWrite { .. }) = (task.stage, operation) {
            task.done = 0;
            self.change_stage(task, Stage::Transfer);
            return;
        }
        task.end_step(guards);
        if task.done < task.request.length {
            task.begin_step(guards);
            return;
        }
        // Not RWF_DSYNC, which would be a second sync at a time, and could swallow the other's error.
        let last = if operation.is_durable() { Stage::Settle(self.sync_goal()) } else { Stage::Over(Ok(())) };
        self.change_stage(task, last);
    }

    fn change_stage(&mut self, task: &mut Task, stage: Stage) {
        if let Stage::Compare { scratch } = std::mem::replace(&mut task.stage, stage) {
            self.scratch.push(scratch);
        }
    }
}

/// Counts `moved` bytes as done, after comparing them if that is what they were read for.
fn account(task: &mut Task, moved: u64) -> Result<(), VolumeError> {
    if let Stage::Compare { scratch } = task.stage
        && let Operation::Compare { with: expect } | Operation::CompareAndWrite { expect, .. } =
            task.request.operation
        && !at_most(scratch, moved).same_bytes(expect.slice(task.done as usize, moved as usize))
    {
        return Err(VolumeError::Miscompare);
    }
    task.done += moved;
    task.retries = 0;
    Ok(())
}

fn transfer(task: &Task) -> Action {
    let length = (task.step_end - task.done).min(TRANSFER_BYTES_MAX);
    let rest = |span: Span| span.slice(task.done as usize, length as usize);
    match task.request.operation {
        Operation::Read { into } => Action::Read(rest(into)),
        Operation::Write { from, .. } | Operation::CompareAndWrite { replace: from, .. } => {
            Action::Write(rest(from))
        }
        _ => unreachable!("only reads and writes transfer"),
    }
}

fn at_most(span: Span, length: u64) -> Span {
    span.slice(0, length.min(span.len() as u64) as usize)
}
