//! The buffers that steps of Copy and Verify read into, which tasks get in the order in which they ask.

use std::collections::VecDeque;

use rocewell_engine::Span;

use super::async_channel::COPY_STEP;
use crate::TASKS_PER_VOLUME;

const BUFFER_COUNT: usize = 2;

pub(super) struct Staging {
    /// Each with the slot of the task that has it. None is free while a task waits.
    buffers: [(Span, Option<u16>); BUFFER_COUNT],
    waiting: VecDeque<u16>,
}

impl Staging {
    pub(super) const BYTES: usize = BUFFER_COUNT * COPY_STEP as usize;

    pub(super) fn new(mut memory: Span) -> Self {
        Self {
            buffers: std::array::from_fn(|_| (memory.take(COPY_STEP as usize), None)),
            waiting: VecDeque::with_capacity(TASKS_PER_VOLUME),
        }
    }

    pub(super) fn request(&mut self, slot: u16) {
        match self.buffers.iter_mut().find(|(_, holder)| holder.is_none()) {
            Some((_, holder)) => *holder = Some(slot),
            None => self.waiting.push_back(slot),
        }
    }

    pub(super) fn buffer(&self, slot: u16) -> Option<Span> {
        self.buffers.iter().find(|(_, holder)| *holder == Some(slot)).map(|(buffer, _)| *buffer)
    }

    /// Passes the task's buffer on, or gives up its place in the queue.
    pub(super) fn release(&mut self, slot: u16) {
        match self.buffers.iter_mut().find(|(_, holder)| *holder == Some(slot)) {
            Some((_, holder)) => *holder = self.waiting.pop_front(),
            None => self.waiting.retain(|waiter| *waiter != slot),
        }
    }
}
