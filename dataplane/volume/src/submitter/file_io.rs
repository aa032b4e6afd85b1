//! Single calls on files that are not volumes, such as objects' bodies. They need no range lock and no sync.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::call::{Action, Call, CallResult};
use crate::request::TaskKey;
use crate::submitter::{Filesystem, Route, Submitter};
use crate::{Owner, VolumeId};

/// In a task's key, marks the volume as an owner.
const FILE_IO: u16 = 1 << 15;
/// The most that are in flight, or complete and not taken.
const CALLS_MAX: usize = 4096;

/// The caller keeps the file open, and the span untouched, until the result comes.
#[derive(Clone, Copy, Debug)]
pub struct FileRequest<'a> {
    pub file: BorrowedFd<'a>,
    /// Its `st_dev`.
    pub filesystem: u64,
    pub offset: u64,
    pub action: Action,
    pub owner: Owner,
    pub tag: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct FileCompletion {
    pub tag: u16,
    /// Bytes moved, which may be fewer than asked for, or an errno.
    pub result: Result<u32, i32>,
}

pub(crate) struct FileIo {
    /// For each filesystem, from its first call.
    routes: Vec<(u64, Route)>,
    calls: usize,
    completions: VecDeque<(Owner, FileCompletion)>,
}

impl FileIo {
    pub(crate) fn new() -> Self {
        Self { routes: Vec::new(), calls: 0, completions: VecDeque::with_capacity(CALLS_MAX) }
    }

    pub(crate) fn issue(&mut self, call: FileRequest<'_>, submitter: &mut Submitter) -> bool {
        let known = self.routes.iter().position(|(filesystem, _)| *filesystem == call.filesystem);
        let Some(index) = known.or_else(|| {
            let route = submitter.route_by_issuer(Filesystem::OfObjects(call.filesystem)).ok()?;
            self.routes.push((call.filesystem, route));
            Some(self.routes.len() - 1)
        }) else {
            return false;
        };
        // Reading ahead, or noting the time of access, can make even a read of the page cache sleep.
        let (route, action, needs_worker) = match (&self.routes[index].1, call.action) {
            (threads @ Route::Threads(_), action) => (threads, action, true),
            (issuer @ Route::Issuer(_), Action::ReadCached(_)) if !submitter.is_late(issuer) => {
                (issuer, call.action, false)
            }
            (_, Action::ReadCached(span)) => (&Route::Core, Action::Read(span), true),
            (_, action) => (&Route::Core, action, true),
        };
        let key = TaskKey { volume: VolumeId(FILE_IO | call.owner.0), slot: call.tag };
        let call = Call {
            descriptor: call.file.as_raw_fd(),
            offset: call.offset,
            action,
            needs_worker,
            is_fua: false,
        };
        let is_issued = self.calls < CALLS_MAX && submitter.issue(route, key, call);
        self.calls += usize::from(is_issued);
        is_issued
    }

    /// False if the result is a volume's.
    #[inline]
    pub(crate) fn handle_result(&mut self, key: TaskKey, result: CallResult) -> bool {
        let is_file_io = key.volume.0 & FILE_IO != 0;
        if is_file_io {
            self.completions
                .push_back((Owner(key.volume.0 & !FILE_IO), FileCompletion { tag: key.slot, result }));
        }
        is_file_io
    }

    #[inline]
    pub(crate) fn has_completions(&self, owner: Owner) -> bool {
        self.completions.iter().any(|(own, _)| *own == owner)
    }

    pub(crate) fn next_completion(&mut self, owner: Owner) -> Option<FileCompletion> {
        let (_, completion) =
            self.completions.remove(self.completions.iter().position(|(own, _)| *own == owner)?)?;
        self.calls -= 1;
        Some(completion)
    }
}
