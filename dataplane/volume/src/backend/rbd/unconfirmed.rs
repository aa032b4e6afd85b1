//! Results that librbd may have given without asking an OSD, held until one has confirmed the lock.
//!
//! librbd reads zeroes from an object that its map lacks, and zeroes it, all by itself. In a clone it reads the
//! parent's instead, whose OSD may not know of the blocklisting. A fenced gateway would go on doing so, whatever its
//! successor has written there. The lease cannot prevent that alone: in a paused virtual machine every clock stands
//! still.

use std::sync::{Mutex, OnceLock};
use std::thread::Thread;

use rocewell_engine::Span;

use super::error::BLOCKLISTED;
use crate::backend::locked;
use crate::request::TaskKey;
use crate::submitter::{CallResult, CompletionRing};

pub(super) struct UnconfirmedResult {
    pub ring: CompletionRing,
    pub key: TaskKey,
    pub result: CallResult,
}

impl UnconfirmedResult {
    pub fn resolve(self, is_confirmed: bool) {
        self.ring.post(self.key, if is_confirmed { self.result } else { Err(BLOCKLISTED) });
    }
}

/// Each has a task, which bounds them.
pub(super) struct UnconfirmedResults {
    /// `None` once the lock manager has ended.
    waiting: Mutex<Option<Vec<UnconfirmedResult>>>,
    pub manager: OnceLock<Thread>,
}

impl UnconfirmedResults {
    pub fn new() -> Self {
        Self { waiting: Mutex::new(Some(Vec::new())), manager: OnceLock::new() }
    }

    pub fn push(&self, result: UnconfirmedResult) {
        match &mut *locked(&self.waiting) {
            Some(waiting) => waiting.push(result),
            None => result.resolve(false),
        }
        self.wake_manager();
    }

    pub fn wake_manager(&self) {
        self.manager.get().into_iter().for_each(Thread::unpark);
    }

    /// One check of the lock, begun after this, confirms all of them.
    pub fn take(&self) -> Vec<UnconfirmedResult> {
        locked(&self.waiting).as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Refuses these and all later ones.
    pub fn close(&self) {
        let waiting = locked(&self.waiting).take();
        waiting.into_iter().flatten().for_each(|result| result.resolve(false));
    }
}

/// Whether all that a read at `offset` got from some one object is zeroes.
pub(super) fn has_blank_object(mut offset: u64, mut read: Span, stripe_unit: u64) -> bool {
    while !read.is_empty() {
        let part = read.take(read.len().min((stripe_unit - offset % stripe_unit) as usize));
        if part.read::<u8>(0) == 0 && part.after(1).same_bytes(part.first(part.len() - 1)) {
            return true;
        }
        offset += part.len() as u64;
    }
    false
}

#[cfg(test)]
mod tests {
    use rocewell_engine::Mapping;

    use super::*;

    #[test]
    fn a_read_needs_confirmation_if_any_object_gave_it_only_zeroes() {
        let memory = Mapping::anonymous(12288).unwrap();
        let read = memory.span();
        read.write(4095, &1u8);
        read.write(12287, &1u8);
        assert_eq!([4096, 8192, 16384].map(|unit| has_blank_object(0, read, unit)), [true, false, false]);
        assert!(has_blank_object(16384 - 512, read, 16384));
    }
}
