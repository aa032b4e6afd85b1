//! Whether there is memory for a RAM volume, or space for a file, to be made or to grow.

use std::sync::Arc;

use rocewell_boundary::{Backend, RAM_PREFIX, ram_name};
use rocewell_volume::{Demand, Shortfall, reflink, shortfalls};

use super::{Entry, OpenVolume, VolumeTable};
use crate::memory::{Budget, Excess, cost_of_length, ram_cost};
use crate::supervisor::Supervisor;

pub(super) struct Capacity {
    budget: Budget,
    /// Of the budget.
    taken: u64,
    pub space: Space,
}

/// The files that hosts may write to, each with its filesystem if it is open.
#[derive(Clone)]
pub(super) struct Space(Arc<[(Demand, Option<u64>)]>);

impl VolumeTable {
    pub(super) fn capacity(&self, supervisor: &Supervisor) -> Capacity {
        let kept = supervisor.descriptors(RAM_PREFIX).filter_map(|memfd| {
            let is_ordinary = rustix::fs::fstatfs(memfd).ok()?.f_type as u32 != libc::HUGETLBFS_MAGIC as u32;
            is_ordinary.then_some(cost_of_length(rustix::fs::fstat(memfd).ok()?.st_size as u64))
        });
        let is_forgotten = |open: &&OpenVolume| supervisor.path_of(&ram_name(&open.name)).is_none();
        let departing = self.departing().filter(is_forgotten).map(|open| open.cost_at(open.size));
        let reserved = self.entries.values().map(|entry| entry.reserved);
        Capacity {
            budget: self.budget,
            taken: kept.chain(departing).chain(reserved).fold(0, u64::saturating_add),
            space: Space(self.entries.values().filter_map(Entry::demand).collect()),
        }
    }
}

impl Capacity {
    pub fn reserve(&mut self, entry: &mut Entry, cost: u64) -> Result<(), Excess> {
        if cost > 0 {
            self.budget.admit(self.taken.saturating_add(cost))?;
            (self.taken, entry.reserved) = (self.taken + cost, cost);
        }
        Ok(())
    }
}

impl Space {
    /// It blocks, but looks at no other filesystem's open volumes, as that one may be stalled.
    pub fn admit(&self, wanted: Demand) -> Result<(), Shortfall> {
        if wanted.overcommit {
            return Ok(());
        }
        let own = reflink::space_id_at(&wanted.path);
        let near = self.0.iter().filter(|(_, filesystem)| filesystem.is_none() || *filesystem == own);
        let mut demands = Vec::from_iter(near.map(|(demand, _)| demand.clone()));
        let Some(index) = demands.iter().position(|demand| demand.path == wanted.path) else { return Ok(()) };
        demands[index] = wanted;
        shortfalls(&demands)[index].map_or(Ok(()), Err)
    }
}

impl Entry {
    fn demand(&self) -> Option<(Demand, Option<u64>)> {
        let Backend::File { ref path, size, may_create, overcommit, .. } = self.spec.backend else {
            return None;
        };
        let filesystem = self.open().and_then(|open| open.volume.facts()).map(|facts| facts.filesystem);
        (!self.spec.read_only && (may_create || filesystem.is_some()))
            .then(|| (Demand { path: path.clone(), size, overcommit }, filesystem))
    }
}

impl OpenVolume {
    /// What it would take of the budget, at this size.
    pub(super) fn cost_at(&self, size: u64) -> u64 {
        let is_charged = self.volume.descriptor().is_some() && !self.volume.on_hugepages();
        if is_charged { ram_cost(size, self.volume.block_size()) } else { 0 }
    }
}
