//! Turns a file or RBD volume's requests into calls, and their results into the next stage.

use std::io;

use rocewell_engine::{Mapping, Span};

use super::async_backend::AsyncBackend;
use super::staging::Staging;
use super::task::{Erase, Outcome, Stage, Task};
use crate::backend::file::{Disk, SyncStatus};
use crate::backend::rbd::Fenced;
use crate::range_lock::RangeLocks;
use crate::request::TaskKey;
use crate::submitter::{Action, CallResult, Submitter};
use crate::{Operation, Request, VolumeError};

/// Bytes erased under one range lock. Taking its stripes costs the core time in proportion.
pub(crate) const ERASE_STEP: u64 = 32 << 20;
/// Bytes copied or verified in one step. A clone holds up all of its file, and this is at most 256 extents.
pub(crate) const COPY_STEP: u64 = 1 << 20;
const SCRATCH_COUNT: usize = 8;
const SCRATCH_BYTES: usize = 128 << 10;
const ZEROES_BYTES: usize = 1 << 20;
/// Keeps a call's length, and its result, within 31 bits.
const TRANSFER_BYTES_MAX: u64 = 1 << 30;
const RETRIES_MAX: u8 = 16;
const _: () = assert!(COPY_STEP as usize <= ZEROES_BYTES);

pub(crate) struct AsyncChannel {
    backend: AsyncBackend,
    scratch: Vec<Span>,
    copying: Staging,
    /// Apart, since a preempt and a snapshot wait for a Copy, and any reader may send Verify.
    verifying: Staging,
    zeroes: Span,
    /// Behind those four. Its pages are touched only if they are needed.
    _memory: Mapping,
}

impl AsyncChannel {
    pub(crate) fn new(backend: AsyncBackend) -> io::Result<AsyncChannel> {
        let length = ZEROES_BYTES + SCRATCH_COUNT * SCRATCH_BYTES + 2 * Staging::BYTES;
        let memory = Mapping::anonymous(length).map_err(io::Error::other)?;
        let mut unused = memory.span();
        Ok(AsyncChannel {
            backend,
            zeroes: unused.take(ZEROES_BYTES),
            scratch: (0..SCRATCH_COUNT).map(|_| unused.take(SCRATCH_BYTES)).collect(),
            copying: Staging::new(unused.take(Staging::BYTES)),
            verifying: Staging::new(unused.take(Staging::BYTES)),
            _memory: memory,
        })
    }

    fn staging(&mut self, task: &Task) -> &mut Staging {
        if task.request.operation.changes_data() { &mut self.copying } else { &mut self.verifying }
    }

    /// The part of the task's staging buffer that its stage has still to move.
    fn rest_of_step(&mut self, slot: u16, task: &Task) -> Span {
        let buffer = self.staging(task).buffer(slot).expect("a step begins with its buffer");
        buffer.slice((task.done - task.step_start) as usize, (task.step_end - task.done) as usize)
    }

    /// Takes back any staging buffer that the task has, or has asked for.
    #[inline]
    pub(crate) fn release_staging(&mut self, slot: u16, task: &Task) {
        if task.request.operation.needs_staging() {
            self.staging(task).release(slot);
        }
    }

    /// Runs the task until it is complete, must wait, or has a call in flight.
    pub(crate) fn advance(
        &mut self,
        key: TaskKey,
        task: &mut Task,
        locks: &RangeLocks,
        submitter: &mut Submitter,
    ) -> Outcome {
        let Request { offset, length, operation, .. } = task.request;
        let end = offset.max(operation.source().unwrap_or(0)) + length;
        let action = loop {
            let left = task.step_end - task.done;
            task.stage = match task.stage {
                Stage::Gated => unreachable!("it has been started"),
                Stage::Lock if !locks.acquire(&mut task.lock) => return Outcome::Blocked,
                Stage::Lock if self.backend.disk().is_some_and(|disk| disk.is_truncated_for(end)) => {
                    Stage::Complete(Err(VolumeError::Truncated))
                }
                Stage::Lock => match self.backend.enter() {
                    Ok(permit) => {
                        task.permit = permit;
                        if task.finished == 0 {
                            self.backend.prepare(task);
                        }
                        self.backend.first_stage(task)
                    }
                    Err(Fenced::Closed) => Stage::Complete(Err(VolumeError::NotOwner)),
                    Err(Fenced::LeaseExpired) => return Outcome::Blocked,
                },
                // Scratch comes after the range lock, so whoever holds some waits for nothing but the device.
                Stage::Scratch => match self.scratch.pop() {
                    Some(scratch) => Stage::Compare { scratch },
                    None => return Outcome::Blocked,
                },
                // Staging comes before it, so whoever holds a range lock never waits for that.
                Stage::Staging => {
                    self.staging(task).request(key.slot);
                    Stage::AwaitBuffer
                }
                Stage::AwaitBuffer => match self.staging(task).buffer(key.slot) {
                    Some(_) => Stage::Lock,
                    None => return Outcome::Blocked,
                },
                Stage::AwaitSync(target) => {
                    match self.backend.disk().map_or(SyncStatus::Durable, |disk| disk.durability.poll(target))
                    {
                        SyncStatus::Durable => Stage::Complete(Ok(())),
                        SyncStatus::Failed(errno) => Stage::Complete(Err(VolumeError::from_errno(errno))),
                        SyncStatus::Sync => Stage::Sync,
                        SyncStatus::Wait => return Outcome::Blocked,
                    }
                }
                Stage::Complete(result) => return Outcome::Complete(result),
                Stage::Compare { scratch } => break Action::Read(at_most(scratch, left)),
                Stage::Transfer => break transfer(task),
                Stage::Erase(method) => break self.erase(method, left),
                Stage::Clone => {
                    let from = operation.source().expect("only a Copy clones") + task.done;
                    break Action::Clone { from, length: left };
                }
                Stage::Load => break Action::Read(self.rest_of_step(key.slot, task)),
                Stage::Store => break Action::Write(self.rest_of_step(key.slot, task)),
                Stage::Sync => break Action::Sync,
            };
        };
        if self.backend.issue(key, task, action, submitter) { Outcome::InFlight } else { Outcome::Blocked }
    }

    fn erase(&self, method: Erase, length: u64) -> Action {
        match method {
            Erase::DiscardBlocks => Action::Discard { length },
            Erase::PunchHole => Action::Zero { deallocate: true, length },
            Erase::ZeroRange => Action::Zero { deallocate: false, length },
            Erase::WriteZeroes => Action::Write(at_most(self.zeroes, length)),
        }
    }

    /// Moves the task on by the result of its call.
    pub(crate) fn handle_result(
        &mut self,
        slot: u16,
        task: &mut Task,
        result: CallResult,
        locks: &RangeLocks,
    ) {
        let was_truncated = || self.backend.disk().is_some_and(Disk::was_truncated);
        let moved = match (task.stage, result) {
            // Never retried: the second attempt would succeed whatever the first one lost.
            (Stage::Sync, _) => {
                self.backend.disk().inspect(|disk| disk.finish_sync(result.map(drop)));
                task.stage = Stage::Complete(result.map(drop).map_err(|errno| self.backend.map_errno(errno)));
                return;
            }
            // Checked after each result too: no write restores the length, and no gap passes for data.
            _ if was_truncated() => {
                return self.change_stage(task, Stage::Complete(Err(VolumeError::Truncated)));
            }
            (_, Err(libc::EINTR | libc::EAGAIN)) if task.retries < RETRIES_MAX => {
                task.retries += 1;
                return;
            }
            (Stage::Erase(method), _) if method != Erase::WriteZeroes => match result {
                Err(errno) if is_unsupported(errno) => {
                    task.stage = self.backend.next_method(method, task.request.operation);
                    return;
                }
                _ => result.map(|_| task.step_end - task.done),
            },
            // XFS wants room for records that an overwrite in place does not.
            (Stage::Clone, Err(errno)) if is_unsupported(errno) || errno == libc::ENOSPC => {
                task.stage = Stage::Load;
                return;
            }
            (Stage::Clone, _) => result.map(|_| task.step_end - task.done),
            // The end of the file, inside the volume: somebody has shrunk it.
            (_, Ok(0)) => Err(libc::EIO),
            _ => result.map(u64::from),
        };
        match moved.map_err(|errno| self.backend.map_errno(errno)).and_then(|moved| account(task, moved)) {
            Ok(()) if task.done < task.step_end => {}
            Ok(()) => self.end_stage(slot, task, locks),
            Err(error) => self.change_stage(task, Stage::Complete(Err(error))),
        }
    }

    fn end_stage(&mut self, slot: u16, task: &mut Task, locks: &RangeLocks) {
        match (task.stage, task.request.operation) {
            (Stage::Compare { .. }, Operation::CompareAndWrite { .. }) => {
                task.done = task.step_start;
                self.change_stage(task, Stage::Transfer);
            }
            (Stage::Load, Operation::Copy { .. }) => {
                task.done = task.step_start;
                let loaded = self.rest_of_step(slot, task);
                if self.backend.frees_zeroes() && loaded.same_bytes(self.zeroes.first(loaded.len())) {
                    self.change_stage(task, Stage::Erase(Erase::PunchHole));
                } else {
                    task.stage = Stage::Store;
                }
            }
            _ => {
                self.release_staging(slot, task);
                self.change_stage(task, Stage::Lock);
                if !task.end_step(locks) {
                    task.stage = self.backend.last_stage(task);
                }
            }
        }
    }

    /// Takes back any scratch that the task had.
    fn change_stage(&mut self, task: &mut Task, stage: Stage) {
        if let Stage::Compare { scratch } = std::mem::replace(&mut task.stage, stage) {
            self.scratch.push(scratch);
        }
    }
}

fn is_unsupported(errno: i32) -> bool {
    matches!(errno, libc::EOPNOTSUPP | libc::EINVAL | libc::ENOSYS | libc::ENOTTY | libc::ENODEV)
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
