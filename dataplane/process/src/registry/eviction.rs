//! Which connection makes room when places run short: the oldest that no export has admitted.

use std::time::Duration;

use rocewell_core::ConnectionIndex;

use super::{Entry, Phase, Registry};

/// One that is younger may be a host that is just connecting, so it goes only if there is a crowd, or no room at all.
const GRACE: Duration = Duration::from_secs(1);
const CROWD: usize = 1024;

impl Registry {
    pub fn free_places(&self) -> usize {
        self.capacity - self.entries.len()
    }

    /// Whether fewer than `spare` of something will be free once the evicted have gone, if `free` are now.
    pub fn is_short(&self, free: usize, spare: usize) -> bool {
        free < spare && free + self.iter().filter(|(_, entry)| entry.is_evicted).count() < spare
    }

    /// Marks one of the unauthenticated connections that `is_candidate` chooses, for the caller to close.
    ///
    /// It is from the larger of two groups, those that have not connected and discovery controllers, so that a
    /// flood of one kind costs the other nothing.
    pub fn evict(
        &mut self,
        is_full: bool,
        is_candidate: impl Fn(ConnectionIndex, &Entry) -> bool,
    ) -> Option<ConnectionIndex> {
        let mut groups = [(0, None::<(ConnectionIndex, &Entry)>); 2];
        for (index, entry) in self.iter() {
            let is_open = matches!(entry.phase, Phase::Reserved { .. } | Phase::Live(_)) && !entry.is_evicted;
            if is_open && entry.view.is_unauthenticated() && is_candidate(index, entry) {
                let (count, oldest) = &mut groups[usize::from(entry.view.subsystem.is_some())];
                *count += 1;
                *oldest = oldest.filter(|(_, old)| old.view.id < entry.view.id).or(Some((index, entry)));
            }
        }
        let (count, oldest) = groups[usize::from(groups[1].0 > groups[0].0)];
        let (index, _) =
            oldest.filter(|(_, entry)| is_full || count > CROWD || self.now >= entry.made + GRACE)?;
        self[index].is_evicted = true;
        Some(index)
    }
}
