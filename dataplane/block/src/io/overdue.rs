//! Keeps a host that has stalled from holding up others.
//!
//! A transfer that waits for its host holds a staging buffer, or keeps writes out of a part of a RAM volume. Once
//! it is overdue and somebody else is waiting, its data is *spilled*: copied to other memory, from or into which
//! the transfer goes on. The host notices nothing. Where that cannot be done, a host that stays silent while
//! another can do nothing loses its connection.

use rocewell_core::{Account, CloseReason, Demand, Held, Resources};
use rocewell_volume::VolumeId;

use super::{QueueContext, Transport};
use crate::TargetCounter;
use crate::limits::SILENT_REVIEWS;
use crate::queue::Step;

/// What a review has found of one connection.
#[derive(Default)]
pub struct Review {
    /// It holds memory, so it needs another review.
    pub(crate) holds_memory: bool,
    is_overdue: bool,
    blocks_others: bool,
    can_spill: bool,
    spills: u64,
    /// Whether a volume has waiters, which saves looking at its guards again and again.
    last_volume: Option<(VolumeId, bool)>,
}

impl Review {
    /// Takes memory that is overdue. Returns whether it has been spilled, and so has moved.
    pub(crate) fn spill_if_needed(
        &mut self,
        resources: &mut Resources,
        account: &mut Account,
        held: &mut Held,
    ) -> bool {
        let demand = resources.demand_for(account, held, &mut self.last_volume);
        let is_spilled = demand != Demand::None && self.can_spill && resources.spill(account, held);
        self.is_overdue = true;
        self.blocks_others |= demand == Demand::Blocked && !is_spilled;
        self.spills += u64::from(is_spilled);
        is_spilled
    }
}

impl<T: Transport> QueueContext<'_, T> {
    /// Returns whether the connection needs another review.
    pub(super) fn review(&mut self) -> Result<bool, CloseReason> {
        let mut review = Review { can_spill: T::CAN_SPILL, ..Review::default() };
        self.review_slots(&mut review);
        T::review(self, &mut review);
        self.protocol.shared.counters.add(TargetCounter::Spills, review.spills);
        let (silence, peer_progress) = (&mut self.queue.silence, self.transport.peer_progress(self.link));
        let is_silent = std::mem::replace(&mut silence.peer_progress, peer_progress) == peer_progress
            && review.is_overdue;
        silence.reviews = if is_silent { silence.reviews + 1 } else { 0 };
        if review.blocks_others && silence.reviews >= SILENT_REVIEWS {
            return Err(CloseReason::Stalled);
        }
        Ok(review.holds_memory)
    }

    fn review_slots(&mut self, review: &mut Review) {
        let has_room = self.transport.has_room(self.link);
        for key in self.queue.slots.key_range() {
            let slots = &mut self.queue.slots;
            let Some(slot) = slots.get(key).filter(|slot| !matches!(slot.held, Held::Nothing)) else {
                continue;
            };
            review.holds_memory = true;
            let awaits_host = match slot.step {
                Step::Fetch | Step::Receiving | Step::Reply => true,
                Step::Execute => !has_room,
                Step::Pairing => slot.partner.is_none_or(|partner| {
                    matches!(slots[partner].step, Step::Prepare | Step::Fetch | Step::Receiving)
                }),
                Step::Limited | Step::Prepare | Step::Executing | Step::Forwarded => false,
            };
            let slot = &mut slots[key];
            let is_overdue = std::mem::replace(&mut slot.awaited_host, awaits_host) && awaits_host;
            if is_overdue && review.spill_if_needed(self.resources, &mut self.queue.account, &mut slot.held) {
                slot.data = slot.held.span().first(slot.data.len());
                if slot.step == Step::Receiving {
                    self.transport.redirect(self.link, key, slot.data, slot.progress);
                }
            }
        }
    }
}
