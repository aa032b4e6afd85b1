//! Carries out a RAM volume's requests on one core.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rocewell_engine::Span;

use super::Ram;
use super::redo::Redo;
use super::store::SLOTS;
use crate::{AddError, Operation, VolumeError};

/// Bytes zeroed or copied before the core turns to other work.
pub(crate) const ERASE_STEP: u64 = 256 << 10;

pub(crate) struct RamChannel {
    data: Span,
    redo: Redo,
    slot: usize,
    ram: Arc<Ram>,
}

impl RamChannel {
    pub(crate) fn new(ram: Arc<Ram>, core_index: usize) -> Result<RamChannel, AddError> {
        let mut slots = (0..SLOTS).map(|n| (core_index + n) % SLOTS);
        let slot = slots.find(|&slot| !ram.slots_in_use[slot].swap(true, Ordering::Acquire));
        let slot = slot.ok_or(AddError::TooManyCores(SLOTS))?;
        Ok(RamChannel { data: ram.grown_data(), redo: ram.redo(slot), slot, ram })
    }

    pub(crate) fn follow_growth(&mut self) {
        self.data = self.ram.grown_data();
    }

    /// The caller holds the range's lock, here and in `perform`.
    #[inline]
    pub(crate) fn write(&self, offset: u64, from: Span) {
        self.redo.write(self.data, offset as usize, from);
    }

    pub(crate) fn perform(&self, operation: Operation, offset: u64, length: u64) -> Result<(), VolumeError> {
        let length = length as usize;
        let stored = self.data.slice(offset as usize, length);
        match operation {
            Operation::Read { into } => into.first(length).copy_from(stored),
            Operation::Compare { with: expect } | Operation::CompareAndWrite { expect, .. }
                if !stored.same_bytes(expect.first(length)) =>
            {
                return Err(VolumeError::Miscompare);
            }
            Operation::Write { from, .. } | Operation::CompareAndWrite { replace: from, .. } => {
                self.write(offset, from.first(length));
            }
            // No hole is punched: a NIC that has the pages pinned would go on reading the old ones.
            Operation::Discard | Operation::Zero { .. } => self.redo.zero(self.data, offset as usize, length),
            Operation::Copy { from, .. } => self.redo.copy(self.data, from as usize, offset as usize, length),
            Operation::Compare { .. } | Operation::Flush | Operation::Verify => {}
        }
        Ok(())
    }
}

impl Drop for RamChannel {
    fn drop(&mut self) {
        self.ram.slots_in_use[self.slot].store(false, Ordering::Release);
    }
}
