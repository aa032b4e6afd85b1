//! Where files and RBD images differ, for the stages that they share.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::task::{Erase, Stage, Task};
use crate::backend::file::{Disk, Starter};
use crate::backend::rbd::{Fenced, Permit, RbdChannel};
use crate::request::TaskKey;
use crate::submitter::{Action, Call, Filesystem, Route, Submitter};
use crate::{Operation, VolumeError};

pub(crate) enum AsyncBackend {
    File(Arc<Disk>, Route),
    Rbd(RbdChannel),
}

impl AsyncBackend {
    pub(crate) fn file(disk: &Arc<Disk>, submitter: &mut Submitter) -> io::Result<Self> {
        let route = match disk.starter {
            Starter::Issuer => submitter.route_by_issuer(Filesystem::OfVolumes(disk.facts.filesystem)),
            Starter::Core | Starter::KernelWorker => submitter.route_by_core(),
        };
        Ok(AsyncBackend::File(disk.clone(), route?))
    }

    pub(crate) fn disk(&self) -> Option<&Disk> {
        if let AsyncBackend::File(disk, _) = self { Some(disk) } else { None }
    }

    /// Asked for each step, once its range is locked.
    pub(crate) fn enter(&self) -> Result<Option<Permit>, Fenced> {
        if let AsyncBackend::Rbd(rbd) = self { rbd.enter().map(Some) } else { Ok(None) }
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
        let offset = task.request.offset + task.done;
        match self {
            AsyncBackend::File(disk, route) => {
                let needs_worker = disk.starter != Starter::Core && !matches!(route, Route::Issuer(_))
                    || !matches!(action, Action::Read(_) | Action::Write(_))
                    || task.retries != 0;
                let (descriptor, is_fua) = (disk.file.as_raw_fd(), task.is_fua);
                submitter.issue(route, key, Call { descriptor, offset, action, needs_worker, is_fua })
            }
            AsyncBackend::Rbd(rbd) => {
                rbd.issue(key, offset, action, submitter);
                true
            }
        }
    }

    pub(crate) fn map_errno(&self, errno: i32) -> VolumeError {
        if let AsyncBackend::Rbd(rbd) = self { rbd.map_errno(errno) } else { VolumeError::from_errno(errno) }
    }

    pub(crate) fn first_stage(&self, task: &Task) -> Stage {
        match task.request.operation {
            Operation::Read { .. } | Operation::Write { .. } => Stage::Transfer,
            Operation::Compare { .. } | Operation::CompareAndWrite { .. } => Stage::Scratch,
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

    /// What is left to do for durability, once the data has been written.
    pub(crate) fn last_stage(&self, task: &Task) -> Stage {
        let operation = task.request.operation;
        match self {
            _ if !operation.changes_data() || task.is_fua => Stage::Complete(Ok(())),
            AsyncBackend::File(disk, _) if disk.has_cache() && !operation.is_durable() => {
                Stage::Complete(Ok(()))
            }
            // RWF_DSYNC would be a sync for each write, and could swallow the error of another.
            AsyncBackend::File(disk, _) => Stage::AwaitSync(disk.durability.target(task.epoch)),
            // Ceph answers a write only once every replica has it safe.
            AsyncBackend::Rbd(_) => Stage::Complete(Ok(())),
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
