//! Flushes that the main thread waits for. Each volume has one thread at a time, so a stalled one delays no other.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::{Arc, mpsc};

use rocewell_boundary::{Amendment, CONNECTIONS_MAX, Desired, SessionId};
use rocewell_volume::{Disk, Volume, VolumeId};
use uuid::Uuid;

use super::{OpenVolume, State, VolumeEvent, VolumeTable};
use crate::DataplaneError;
use crate::background;

#[derive(Clone, Copy)]
pub enum FlushReason {
    /// With the admin plane's ticket.
    Admin(u64),
    StopSession(SessionId),
    Sync(Uuid),
    Retire(VolumeId),
}

/// Shared by its volumes. The last to let go of it ends it.
struct Waiter {
    reason: FlushReason,
    is_durable: Cell<bool>,
}

struct Round {
    volume: Arc<Volume>,
    running: Vec<Rc<Waiter>>,
    next: Vec<Rc<Waiter>>,
}

#[derive(Default)]
pub struct Flushes {
    rounds: HashMap<VolumeId, Round>,
    /// With whether every volume is durable.
    pub finished: Vec<(FlushReason, bool)>,
}

impl Flushes {
    fn release(&mut self, waiters: impl IntoIterator<Item = Rc<Waiter>>, is_durable: bool) {
        for waiter in waiters {
            waiter.is_durable.set(waiter.is_durable.get() && is_durable);
            self.finished.extend(Rc::into_inner(waiter).map(|last| (last.reason, last.is_durable.get())));
        }
    }
}

impl VolumeTable {
    fn start_round(&mut self, id: VolumeId, volume: Arc<Volume>, running: Vec<Rc<Waiter>>) {
        let flushed = volume.clone();
        match self.background.run(move || VolumeEvent::Flushed(id, flushed.flush().is_ok())) {
            Ok(()) => drop(self.flushes.rounds.insert(id, Round { volume, running, next: Vec::new() })),
            Err(_) => self.flushes.release(running, false),
        }
    }

    pub fn flushed(&mut self, id: VolumeId, is_durable: bool) {
        let Round { volume, running, next } = self.flushes.rounds.remove(&id).expect("it was running");
        self.flushes.release(running, is_durable);
        if next.is_empty() { background::dispose(volume) } else { self.start_round(id, volume, next) }
    }

    /// It ends in [`Flushes::finished`], perhaps at once.
    pub fn flush(&mut self, reason: FlushReason, ids: &[VolumeId]) {
        let chosen = self
            .all_open()
            .filter(|open| ids.contains(&open.id) && open.volume.disk().is_some_and(Disk::has_had_cache));
        let waiter = Rc::new(Waiter { reason, is_durable: true.into() });
        for (id, volume) in Vec::from_iter(chosen.map(|open| (open.id, open.volume.clone()))) {
            match self.flushes.rounds.get_mut(&id) {
                Some(round) if round.next.len() >= CONNECTIONS_MAX => waiter.is_durable.set(false),
                Some(round) => round.next.push(waiter.clone()),
                None => self.start_round(id, volume, vec![waiter.clone()]),
            }
        }
        self.flushes.release([waiter], true);
    }

    pub(super) fn schedule_flushes(&mut self, before: &Desired, amendment: &Amendment) {
        let exports = amendment.desired.exports.iter().map(|export| &export.name);
        let exports = BTreeSet::from_iter(exports.chain(&amendment.removed_exports));
        let changed = before.exports.iter().filter(|export| exports.contains(&export.name));
        let moved: HashSet<_> =
            changed.flat_map(|export| &export.namespaces).map(|each| &each.volume).collect();
        for (name, entry) in &self.entries {
            let State::Open(open) = &entry.state else { continue };
            // A settled volume has a cache only if its spec says so.
            let needs_flush = if entry.spec.write_cache { moved.contains(name) } else { !entry.is_settled };
            if needs_flush && open.volume.has_volatile_cache() && !self.scheduled_flushes.contains(&open.id) {
                self.scheduled_flushes.push(open.id);
            }
        }
    }

    /// Flushes those whose hosts can no longer do it: their cache or their place in an export has gone.
    pub fn flush_scheduled(&mut self, reason: FlushReason) {
        let scheduled = std::mem::take(&mut self.scheduled_flushes);
        self.flush(reason, &scheduled);
    }

    /// The last thing before the process ends. Disks flush side by side, so a hung one holds no other back.
    pub fn flush_files(&self) -> Result<(), DataplaneError> {
        let (failures, failed) = mpsc::channel();
        for OpenVolume { name, volume, .. } in
            self.all_open().filter(|open| open.volume.disk().is_some_and(Disk::has_had_cache))
        {
            let (name, volume, failures) = (name.to_owned(), volume.clone(), failures.clone());
            background::run_anywhere(move || {
                let _ = volume.flush().map_err(|error| failures.send(format!("volume {name}: {error}")));
            });
        }
        drop(failures);
        let failed = Vec::from_iter(failed);
        if failed.is_empty() { Ok(()) } else { Err(DataplaneError::Flush(failed.join("; "))) }
    }
}
