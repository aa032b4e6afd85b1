//! The disk behind the file volume. It is slow, works in any order, fails, and forgets what was not synced.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use rocewell_engine::Time;
use rocewell_volume::Action;
use rocewell_volume::script::Call;

use crate::history::{BLOCK, BLOCKS, SECTOR};
use crate::system::{chance, within};
use crate::tally::{Happening, note};

struct Job {
    call: Call,
    due: Time,
    /// What a sync found to write when it began.
    syncing: Vec<(usize, Vec<u8>)>,
}

pub struct Disk {
    /// The chance of each kind of fault, for each call.
    pub noise: f64,
    pub stalled_until: Time,
    pub has_failed: bool,
    /// As in Linux, what a failed sync held stays in the cache, and no later sync writes it.
    pub has_failed_sync: bool,
    cache: Vec<Vec<u8>>,
    medium: Vec<Vec<u8>>,
    dirty: BTreeSet<usize>,
    jobs: Vec<Job>,
}

fn blocks(call: &Call) -> Range<usize> {
    let length = match call.action {
        Action::Read(span) | Action::ReadCached(span) | Action::Write(span) => span.len(),
        Action::Zero { length, .. } | Action::Discard { length } => length as usize,
        _ => 0,
    };
    call.offset as usize / BLOCK..(call.offset as usize + length) / BLOCK
}

/// What the call puts in a block, as its buffer is now.
fn written(call: &Call, block: usize) -> Option<Vec<u8>> {
    let index = blocks(call).position(|each| each == block)?;
    match call.action {
        Action::Write(span) => Some(span.slice(index * BLOCK, BLOCK).to_vec()),
        Action::Zero { .. } | Action::Discard { .. } => Some(vec![0; BLOCK]),
        _ => None,
    }
}

impl Disk {
    pub fn new(noise: f64) -> Self {
        Self {
            noise,
            stalled_until: Time(0),
            has_failed: false,
            has_failed_sync: false,
            cache: vec![vec![0; BLOCK]; BLOCKS],
            medium: vec![vec![0; BLOCK]; BLOCKS],
            dirty: BTreeSet::new(),
            jobs: Vec::new(),
        }
    }

    pub fn start(&mut self, call: Call) {
        let dirty =
            if matches!(call.action, Action::Sync) { std::mem::take(&mut self.dirty) } else { [].into() };
        let syncing = dirty.into_iter().map(|block| (block, self.cache[block].clone())).collect();
        self.jobs.push(Job { call, due: within(Duration::from_millis(10)), syncing });
    }

    pub fn stamp(&self, block: usize) -> u64 {
        u64::from_le_bytes(*self.cache[block].first_chunk().unwrap())
    }

    pub fn due(&self) -> Time {
        self.jobs.iter().map(|job| job.due).min().unwrap_or(Time::NEVER).max(self.stalled_until)
    }

    pub fn run(&mut self, now: Time) {
        while let Some(index) = self.jobs.iter().position(|job| job.due.max(self.stalled_until) <= now) {
            let Job { call, syncing, .. } = self.jobs.remove(index);
            let answer =
                if matches!(call.action, Action::Sync) { self.sync(syncing) } else { self.transfer(&call) };
            call.answer(answer);
        }
    }

    /// The process has died. The kernel finishes its syncs, and some part of each of its writes.
    pub fn abandon_calls(&mut self) {
        while let Some(Job { call, syncing, .. }) = self.jobs.pop() {
            syncing.into_iter().for_each(|(block, bytes)| self.medium[block] = bytes);
            blocks(&call).filter(|_| fastrand::bool()).for_each(|block| self.move_block(&call, block));
            call.answer(Err(libc::EIO));
        }
    }

    pub fn lose_power(&mut self) {
        let syncing = self.jobs.iter_mut().flat_map(|job| std::mem::take(&mut job.syncing));
        syncing.filter(|_| fastrand::bool()).for_each(|(block, bytes)| self.medium[block] = bytes);
        self.abandon_calls();
        for block in std::mem::take(&mut self.dirty).into_iter().filter(|_| chance(0.3)) {
            self.medium[block] = self.cache[block].clone();
        }
        (self.cache, self.has_failed_sync) = (self.medium.clone(), false);
    }

    fn sync(&mut self, syncing: Vec<(usize, Vec<u8>)>) -> Result<u32, i32> {
        if chance(self.noise) {
            note(Happening::SyncFailure, ());
            (self.has_failed, self.has_failed_sync) = (true, true);
            return Err(libc::EIO);
        }
        syncing.into_iter().for_each(|(block, bytes)| self.medium[block] = bytes);
        Ok(0)
    }

    fn transfer(&mut self, call: &Call) -> Result<u32, i32> {
        let (mut range, is_erase) = (blocks(call), matches!(call.action, Action::Zero { .. }));
        if chance(self.noise) {
            return Err(if is_erase { libc::EOPNOTSUPP } else { libc::EAGAIN });
        }
        if !is_erase && range.len() > 1 && chance(self.noise * 4.0) {
            note(Happening::ShortTransfer, &range);
            range.end = fastrand::usize(range.start + 1..range.end);
        }
        let fails = chance(self.noise);
        range.clone().filter(|_| !fails || fastrand::bool()).for_each(|block| self.move_block(call, block));
        if fails {
            note(Happening::DiskError, &range);
            self.has_failed = true;
            return Err(libc::EIO);
        }
        Ok(if is_erase { 0 } else { (range.len() * BLOCK) as u32 })
    }

    /// A block is whole unless another call is writing it at the same time.
    fn move_block(&mut self, call: &Call, block: usize) {
        let mut bytes = written(call, block).unwrap_or_else(|| self.cache[block].clone());
        if let Some(rival) = self.jobs.iter().find_map(|job| written(&job.call, block)) {
            bytes[..SECTOR].copy_from_slice(&rival[..SECTOR]);
        }
        if let Action::Read(span) = call.action {
            span.write((block - blocks(call).start) * BLOCK, &bytes[..]);
        } else {
            self.cache[block] = bytes;
            self.dirty.insert(block);
        }
    }
}
