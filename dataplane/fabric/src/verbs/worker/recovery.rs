//! Getting back the shared receives that a device used up without a completion.
//!
//! A queue pair that stops in the middle of a message has taken a receive. Broadcom's driver frees the entry and hides
//! its completion (`bnxt_re_poll_err_rcqe`), and any driver may delete the completions of a queue pair that is
//! destroyed. So once one has gone, the worker audits the receives: it notes each that completes, until all have.
//!
//! One that stays away may be lost, or still be waiting in the queue, or be half filled by a slow peer. Posting it again
//! in the last two cases would let two messages into one buffer. It is lost for certain in two cases:
//!
//! - The device takes receives in order, and has taken later ones. Every queue pair that existed then has since
//!   completed a later one too, or has been destroyed.
//! - No queue pair uses the queue, and the queue itself has been replaced.

use std::ops::Range;
use std::time::Duration;

use rocewell_engine::Time;
use rocewell_verbs_sys::*;

use super::{Counter, VerbsWorker};
use crate::verbs::shared_queue::Census;
use crate::verbs::wr_id::{WrId, WrKind};

const DEPARTURE_WAIT: Duration = Duration::from_millis(100);

pub struct Audit {
    /// The attached queue pairs that use the shared queue.
    pub attached: u32,
    stage: Stage,
    /// The departures that came before it began.
    covers: u32,
    /// By id.
    has_completed: Box<[bool]>,
    missing: u32,
    /// The departures at which a new queue could not be made.
    failed_renewal: Option<u32>,
}

enum Stage {
    Off,
    /// Counts the completions of receives that were posted after the audit began.
    Watching {
        later: u32,
    },
    /// The device has taken those that are missing.
    Asking(Census),
    /// With the ids that are yet to be looked at.
    Returning(Range<u32>),
}

impl Audit {
    pub fn new(receives: u32) -> Self {
        let has_completed = vec![false; receives as usize].into();
        Self { attached: 0, stage: Stage::Off, covers: 0, has_completed, missing: 0, failed_renewal: None }
    }

    fn begin(&mut self, stage: Stage, covers: u32) {
        self.has_completed.fill(false);
        (self.stage, self.covers, self.missing) = (stage, covers, self.has_completed.len() as u32);
    }
}

impl VerbsWorker {
    /// Another thread destroys a detached queue pair, and that wakes nobody.
    pub(super) fn audit_due(&self, now: Time) -> Time {
        let shared = &self.queues.shared;
        if shared.drops_receives && shared.members() > self.audit.attached {
            now + DEPARTURE_WAIT
        } else {
            Time::NEVER
        }
    }

    /// In place of `take_batch`, while there are departures.
    #[cold]
    pub(super) fn take_audited_batch(&mut self) {
        if matches!(self.audit.stage, Stage::Returning(_)) {
            return self.return_missing();
        }
        // All this is read before the poll, which then finds whatever a destroyed queue pair has left.
        let shared = &self.queues.shared;
        let (size, departures) = (shared.size, shared.departures());
        let are_all_posted = self.shared_room == 0 && self.shared_chain.is_empty();
        let may_renew = are_all_posted && shared.members() == 0 && shared.is_due_for_renewal();
        let is_answered = matches!(self.audit.stage, Stage::Asking(_)) && shared.all_have_answered();
        if matches!(self.audit.stage, Stage::Off) && are_all_posted && self.unattached.is_empty() {
            self.audit.begin(Stage::Watching { later: 0 }, departures);
        }
        self.take_batch();
        let is_emptied = !self.polled.is_full();
        let mut has_receives = !self.unattached.is_empty();
        for index in self.polled.left.clone() {
            let ibv_wc { wr_id, qp_num, status, .. } = self.polled.entries[index];
            if WrId(wr_id).kind() == WrKind::SharedReceive {
                has_receives = true;
                self.note_receive(WrId(wr_id).id(), (status == IBV_WC_SUCCESS).then_some(qp_num));
            }
        }
        match self.audit.stage {
            Stage::Watching { .. } | Stage::Asking(_) if self.audit.missing == 0 => self.end_audit(),
            _ if may_renew && is_emptied && !has_receives => self.renew(departures),
            // A whole further round, in case a device that takes them in order fetches some ahead.
            Stage::Watching { later } if later >= size && self.queues.shared.drops_receives => {
                self.audit.stage = Stage::Asking(self.queues.shared.begin_census());
            }
            Stage::Asking(_) if is_answered && is_emptied => {
                self.counters.add(Counter::RecoveredReceives, self.audit.missing.into());
                self.audit.stage = Stage::Returning(0..size);
            }
            _ => {}
        }
        if self.polled.is_empty() {
            self.return_missing();
        }
    }

    /// `filled_by` is a queue pair's number.
    fn note_receive(&mut self, id: u32, filled_by: Option<u32>) {
        let is_later = std::mem::replace(&mut self.audit.has_completed[id as usize], true);
        match &mut self.audit.stage {
            Stage::Off | Stage::Returning(_) => {}
            _ if !is_later => self.audit.missing -= 1,
            Stage::Watching { later } => *later = later.saturating_add(1),
            Stage::Asking(census) => {
                if let Some((_, pair)) = filled_by.and_then(|number| self.pairs.find(number))
                    && let Some(answered) = &mut pair.queue_pair.reservation.census
                    && answered != census
                {
                    self.queues.shared.answer(answered);
                }
            }
        }
    }

    fn renew(&mut self, departures: u32) {
        if self.audit.failed_renewal == Some(departures) {
            return;
        }
        match self.queues.shared.renew(departures) {
            Ok(true) => {
                self.counters.add(Counter::SharedQueueRenewals, 1);
                self.audit.begin(Stage::Returning(0..self.queues.shared.size), departures);
            }
            Ok(false) => {}
            Err(_) => {
                self.counters.add(Counter::DeviceErrors, 1);
                self.audit.failed_renewal = Some(departures);
            }
        }
    }

    /// Makes up a batch of the completions that the device left out. They name no queue pair, so each is `Returned`.
    fn return_missing(&mut self) {
        let Audit { stage: Stage::Returning(ids), has_completed, .. } = &mut self.audit else { return };
        let missing = ids.by_ref().filter(|id| !has_completed[*id as usize]);
        self.polled.left = 0..0;
        for (entry, id) in self.polled.entries.iter_mut().zip(missing) {
            let WrId(wr_id) = WrId::new(WrKind::SharedReceive, 0, 0, id);
            *entry = ibv_wc { wr_id, status: IBV_WC_WR_FLUSH_ERR, ..Default::default() };
            self.polled.left.end += 1;
        }
        if Range::is_empty(ids) {
            self.end_audit();
        }
        if self.polled.is_empty() {
            self.take_batch();
        }
    }

    fn end_audit(&mut self) {
        self.queues.shared.settle(self.audit.covers);
        (self.audit.stage, self.audit.failed_renewal) = (Stage::Off, None);
    }
}
