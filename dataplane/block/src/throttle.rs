//! A queue's commands that wait for their volumes' [rate limits](crate::limiter).

use std::collections::VecDeque;

use rocewell_engine::Time;
use rocewell_volume::VolumeId;
use rocewell_wire::nvme::Status;

use crate::limiter::{Cost, Share, Ticket};
use crate::limits::LIMIT_WAIT_MAX;
use crate::messages::Shares;
use crate::{Attachment, LimitedAttachment};

impl LimitedAttachment {
    /// `share_of` gives the host's share of a volume that has a limit. `None` if none has.
    pub fn new(whole: &Attachment, mut share_of: impl FnMut(VolumeId) -> Option<Share>) -> Option<Self> {
        let shares: Shares =
            whole.namespaces.iter().map(|entry| share_of(entry.as_ref().ok()?.volume)).collect();
        shares.iter().any(Option::is_some).then(|| {
            let entries = whole.namespaces.iter().zip(&*shares);
            let unlimited = entries
                .map(|(entry, share)| if share.is_some() { Err(Status::INVALID_NAMESPACE) } else { *entry });
            let plain = Attachment { namespaces: unlimited.collect(), ..whole.clone() };
            Self { whole: whole.clone(), plain, shares }
        })
    }
}

struct Waiter {
    slot: u32,
    share: Share,
    ticket: Ticket,
    since: Time,
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.share.cancel(&self.ticket);
    }
}

/// A command that waits no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Released {
    pub slot: u32,
    pub since: Time,
    /// It has not paid, and goes because its host would time out.
    pub is_overrun: bool,
}

/// How far a look at the waiting commands has come.
pub(crate) struct Turn {
    left: usize,
    /// The share that last refused, which would refuse its next command too.
    refused: Option<Share>,
}

#[repr(C)]
pub(crate) struct Throttle {
    /// When to look at those that wait. [`Time::NEVER`] only if there are none.
    due: Time,
    /// Whether the queue has yet to be served since `due` came forward.
    pub needs_timer: bool,
    shares: Option<Shares>,
    /// Oldest first.
    waiters: VecDeque<Waiter>,
}

impl Throttle {
    pub fn new(commands_max: usize) -> Self {
        Self {
            due: Time::NEVER,
            needs_timer: false,
            shares: None,
            waiters: VecDeque::with_capacity(commands_max),
        }
    }

    #[inline]
    pub fn due(&self) -> Option<Time> {
        Some(self.due).filter(|due| *due != Time::NEVER)
    }

    #[inline]
    pub fn has_limits(&self) -> bool {
        self.shares.is_some()
    }

    #[inline]
    pub fn share(&self, nsid: u32) -> Option<&Share> {
        self.shares.as_ref()?.get(nsid.wrapping_sub(1) as usize)?.as_ref()
    }

    /// Those that wait are looked at again, as the new attachment may have failed them.
    pub fn set_shares(&mut self, shares: Option<Shares>) {
        self.shares = shares;
        self.due = if self.waiters.is_empty() { Time::NEVER } else { Time(0) };
    }

    /// Returns whether the command has to wait.
    pub fn hold(&mut self, slot: u32, nsid: u32, cost: Cost, now: Time) -> bool {
        let Some(share) = self.share(nsid) else { return false };
        let mut ticket = share.join(cost);
        let Err(due) = share.pay(&mut ticket, now) else { return false };
        let waiter = Waiter { slot, share: share.clone(), ticket, since: now };
        self.waiters.push_back(waiter);
        self.needs_timer |= due < self.due;
        self.due = self.due.min(due);
        true
    }

    /// If it is time. Follow with [`Self::next_released`] until that has no more.
    pub fn begin_turn(&mut self, now: Time) -> Option<Turn> {
        (now >= self.due).then(|| {
            self.due = Time::NEVER;
            Turn { left: self.waiters.len(), refused: None }
        })
    }

    /// A command that `has_failed` goes at once, and pays nothing.
    pub fn next_released(
        &mut self,
        turn: &mut Turn,
        now: Time,
        has_failed: impl Fn(u32) -> bool,
    ) -> Option<Released> {
        while turn.left > 0 {
            turn.left -= 1;
            let mut waiter = self.waiters.pop_front().expect("it was counted");
            let may_go = has_failed(waiter.slot)
                || turn.refused.as_ref() != Some(&waiter.share)
                    && waiter
                        .share
                        .pay(&mut waiter.ticket, now)
                        .map_err(|due| {
                            (self.due, turn.refused) = (self.due.min(due), Some(waiter.share.clone()));
                        })
                        .is_ok();
            if may_go || now >= waiter.since + LIMIT_WAIT_MAX {
                return Some(Released { slot: waiter.slot, since: waiter.since, is_overrun: !may_go });
            }
            self.waiters.push_back(waiter);
        }
        None
    }

    /// Its connection has closed.
    pub fn clear(&mut self) {
        self.waiters.clear();
        self.due = Time::NEVER;
    }
}

#[cfg(test)]
mod tests;
