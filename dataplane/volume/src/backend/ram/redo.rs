//! Makes a change to a RAM volume all or nothing, a chunk at a time, wherever the process dies.
//!
//! A killed thread stops between two instructions and all its earlier stores land, so only the compiler has to
//! be kept in order. A record is cleared before its range lock is released, so no two records overlap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use rocewell_engine::Span;

use crate::OpenError;

/// In the length word: fill the range with zeroes, instead of from the chunk.
const ZEROES: u64 = 1 << 63;

pub(super) struct Redo {
    offset: &'static AtomicU64,
    /// Zero while no change is under way.
    length: &'static AtomicU64,
    chunk: Span,
}

impl Redo {
    pub(super) fn new(record: Span, chunk: Span) -> Redo {
        let words = record.atomics();
        Redo { offset: &words[0], length: &words[1], chunk }
    }

    /// The range is whole blocks, and so is a chunk.
    #[inline]
    pub(super) fn write(&self, data: Span, mut offset: usize, mut from: Span) {
        while !from.is_empty() {
            let length = from.len().min(self.chunk.len());
            let (staged, target) = (self.chunk.first(length), data.slice(offset, length));
            staged.copy_prefetching(from.take(length), Span::EMPTY);
            self.under_record(offset, length as u64, || target.copy_streaming(staged));
            offset += length;
        }
    }

    /// The ranges may overlap: each chunk is read before anything has been written over it.
    pub(super) fn copy(&self, data: Span, from: usize, to: usize, length: usize) {
        let starts = (0..length).step_by(self.chunk.len());
        let copy =
            |at: usize| self.write(data, to + at, data.slice(from + at, self.chunk.len().min(length - at)));
        if from < to { starts.rev().for_each(copy) } else { starts.for_each(copy) }
    }

    pub(super) fn zero(&self, data: Span, offset: usize, length: usize) {
        let target = data.slice(offset, length);
        self.under_record(offset, length as u64 | ZEROES, || target.fill(0));
    }

    #[inline]
    fn under_record(&self, offset: usize, length: u64, change: impl FnOnce()) {
        self.offset.store(offset as u64, Relaxed);
        self.length.store(length, Release);
        compiler_fence(SeqCst);
        change();
        self.length.store(0, Release);
        compiler_fence(SeqCst);
    }

    /// Finishes the change that a dead process left. Dying in here does no harm either.
    pub(super) fn replay(&self, data: Span) -> Result<(), OpenError> {
        let word = self.length.load(Acquire);
        if word == 0 {
            return Ok(());
        }
        let (offset, length) = (self.offset.load(Relaxed) as usize, (word & !ZEROES) as usize);
        match (data.get(offset, length), self.chunk.get(0, length)) {
            (Some(target), _) if word & ZEROES != 0 => target.fill(0),
            (Some(target), Some(staged)) => target.copy_from(staged),
            _ => return Err(OpenError::Format("a redo record is out of range")),
        }
        self.length.store(0, Release);
        Ok(())
    }
}
