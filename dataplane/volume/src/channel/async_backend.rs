//! Where files and RBD images differ, for the stages that they share.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::task::{Erase, Stage, Task};
use crate::backend::file::{Disk, Starter};
use crate::backend::rbd::{Fenced, Permit, RbdChannel};
use crate::request::TaskKey;
use crate::submitter::{Action, Call, Filesystem, Route, Submitter};
use crate::{Allocation, Operation, VolumeError};

pub(crate) enum AsyncBackend {
    /// With the route of its reflinks, if it has them.
    File(Arc<Disk>, Route, Option<Route>),
    Rbd(RbdChannel, Option<Allocation>),
}

impl AsyncBackend {
    pub(crate) fn file(disk: &Arc<Disk>, submitter: &mut Submitter) -> io::Result<Self> {
        let route = match disk.starter {
            Starter::Issuer => submitter.route_by_issuer(Filesystem::OfVolumes(disk.facts.filesystem)),
            Starter::Core | Starter::KernelWorker => submitter.route_by_core(),
        };
        let clones = disk.clone_unit.and_then(|_| submitter.route_for_clones(disk.facts.filesystem));
        Ok(AsyncBackend::File(disk.clone(), route?, clones))
    }

    pub(crate) fn disk(&self) -> Option<&Disk> {
        if let AsyncBackend::File(disk, ..) = self { Some(disk) } else { None }
    }

    /// Asked for each step, once its range is locked.
    pub(crate) fn enter(&self) -> Result<Option<Permit>, Fenced> {
        if let AsyncBackend::Rbd(rbd, _) = self { rbd.enter().map(Some) } else { Ok(None) }
    }

    /// Before the task's first call.
    pub(crate) fn prepare(&self, task: &mut Task) {
        if let Some(disk) = self.disk() {
            task.epoch = disk.durability.epoch();
            task.is_fua = disk.prefers_fua && !disk.has_cache() && !task.request.operation.erases();
        }
    }

    /// False if the call cannot be taken just now.
    pub(crate) fn issue(&self, key: TaskKey, task: &Task, action: Action, submitter: &mut Submitter) -> bool {
        let offset = match (task.stage, task.request.operation) {
            (Stage::Load, Operation::Copy { from, .. }) => from + task.done,
            _ => task.request.offset + task.done,
        };
        match self {
            AsyncBackend::File(disk, route, clones) => {
                let route =
                    clones.as_ref().filter(|_| matches!(action, Action::Clone { .. })).unwrap_or(route);
                let needs_worker = disk.starter != Starter::Core && !matches!(route, Route::Issuer(_))
                    || !matches!(action, Action::Read(_) | Action::Write(_))
                    || task.retries != 0;
                let (descriptor, is_fua) = (disk.file.as_raw_fd(), task.is_fua);
                submitter.issue(route, key, Call { descriptor, offset, action, needs_worker, is_fua })
            }
            AsyncBackend::Rbd(rbd, _) => {
                rbd.issue(key, offset, action, submitter);
                true
            }
        }
    }

    pub(crate) fn map_errno(&self, errno: i32) -> VolumeError {
        if let AsyncBackend::Rbd(rbd, _) = self {
            rbd.map_errno(errno)
        } else {
            VolumeError::from_errno(errno)
        }
    }

    pub(crate) fn first_stage(&self, task: &Task) -> Stage {
        match task.request.operation {
            Operation::Read { .. } | Operation::Write { .. } => Stage::Transfer,
            Operation::Compare { .. } | Operation::CompareAndWrite { .. } => Stage::Scratch,
            Operation::Copy { from, .. } if self.can_clone(task, from) => Stage::Clone,
            Operation::Copy { .. } | Operation::Verify => Stage::Load,
            Operation::Discard if self.disk().is_none_or(|disk| disk.facts.is_device) => {
                Stage::Erase(Erase::DiscardBlocks)
            }
            Operation::Discard | Operation::Zero { deallocate: true, .. } => Stage::Erase(Erase::PunchHole),
            Operation::Zero { .. } => Stage::Erase(Erase::ZeroRange),
            Operation::Flush => {
                self.disk().map_or(Stage::Sync, |disk| Stage::AwaitSync(disk.durability.target(task.epoch)))
            }
        }
    }

    /// Whether a Copy's step is whole blocks of a filesystem that can share them. The kernel refuses an overlap.
    fn can_clone(&self, task: &Task, from: u64) -> bool {
        let AsyncBackend::File(disk, _, Some(_)) = self else { return false };
        let (to, length) = (task.request.offset, task.step_end - task.step_start);
        let bounds = [from + task.step_start, to + task.step_start, length];
        disk.clone_unit.is_some_and(|unit| bounds.iter().all(|bound| bound.is_multiple_of(unit)))
            && from.abs_diff(to) >= length
    }

    /// Whether a Copy should free a step that is all zeroes, so that the volume stays thin.
    pub(crate) fn frees_zeroes(&self) -> bool {
        self.disk().is_none_or(|disk| disk.punches_holes)
    }

    /// What is left to do for durability, once the data has been written.
    pub(crate) fn last_stage(&self, task: &Task) -> Stage {
        let operation = task.request.operation;
        match self {
            _ if !operation.changes_data() || task.is_fua => Stage::Complete(Ok(())),
            AsyncBackend::File(disk, ..) if disk.has_cache() && !operation.is_durable() => {
                Stage::Complete(Ok(()))
            }
            // RWF_DSYNC would be a sync for each write, and could swallow the error of another.
            AsyncBackend::File(disk, ..) => Stage::AwaitSync(disk.durability.target(task.epoch)),
            // Ceph answers a write only once every replica has it safe.
            AsyncBackend::Rbd(_, allocation) => {
                allocation.iter().for_each(Allocation::mark_stale);
                Stage::Complete(Ok(()))
            }
        }
    }

    pub(crate) fn next_method(&self, failed: Erase, operation: Operation) -> Stage {
        let must_zero =
            !matches!(operation, Operation::Discard) || self.disk().is_some_and(|disk| disk.punches_holes);
        match failed {
            Erase::DiscardBlocks => Stage::Erase(Erase::PunchHole),
            _ if !must_zero => Stage::Complete(Ok(())),
            Erase::PunchHole => Stage::Erase(Erase::ZeroRange),
            Erase::ZeroRange | Erase::WriteZeroes => Stage::Erase(Erase::WriteZeroes),
        }
    }
}
