//! A controller's reservation notification log.

use std::collections::{BTreeMap, VecDeque};

use rocewell_engine::Span;
use rocewell_wire::nvme::log::page;
use rocewell_wire::nvme::reservation::{Notice, Notification};
use rocewell_wire::nvme::{Command, NSID_ALL, Status};
use zerocopy::IntoBytes;

use crate::admin::controller::Controller;
use crate::admin::events::RESERVATION_LOG_AVAILABLE;
use crate::admin::{Outcome, Outputs};

/// One, and as many more as a page can count.
const NOTICES_MAX: usize = 256;

#[derive(Default)]
pub(in crate::admin) struct NoticeLog {
    unread: VecDeque<(u64, Notice, u32)>,
    count: u64,
    /// By NSID. That of `NSID_ALL` is for the others.
    masks: BTreeMap<u32, u8>,
}

impl NoticeLog {
    pub(super) fn mask(&self, nsid: u32) -> u8 {
        self.masks.get(&nsid).or(self.masks.get(&NSID_ALL)).copied().unwrap_or(0)
    }

    pub(super) fn set_mask(&mut self, nsid: u32, mask: u8) {
        self.masks.retain(|_, _| nsid != NSID_ALL);
        self.masks.insert(nsid, mask & Notice::ALL_MASKED);
    }
}

impl Controller {
    pub(super) fn notify(&mut self, nsid: u32, notice: Notice, outputs: &mut Outputs) {
        let log = &mut self.notices;
        if log.mask(nsid) & 1 << notice as u8 != 0 {
            return;
        }
        log.count += 1;
        if log.unread.len() < NOTICES_MAX {
            log.unread.push_back((log.count, notice, nsid));
        } else if let Some((count, ..)) = log.unread.back_mut() {
            // The gap in the counts tells the host of the loss.
            *count = log.count;
        }
        self.raise_event(RESERVATION_LOG_AVAILABLE, outputs);
    }

    /// Reading a notice removes it.
    pub(in crate::admin) fn read_notice(
        &mut self,
        command: &Command,
        data: Span,
        outputs: &mut Outputs,
    ) -> Outcome {
        if command.log_length() != data.len() as u64 {
            return Err(Status::SGL_LENGTH_INVALID.into());
        }
        if command.log_offset() != 0 || !matches!(command.nsid.get(), 0 | NSID_ALL) {
            return Err(Status::INVALID_FIELD.into());
        }
        let unread = &mut self.notices.unread;
        if let Some((count, notice, nsid)) = unread.pop_front() {
            let (count, notice, available, nsid) =
                (count.into(), notice as u8, unread.len() as u8, nsid.into());
            let page = Notification { count, notice, available, nsid, ..Notification::default() };
            data.write(0, &page.as_bytes()[..Notification::SIZE.min(data.len())]);
        }
        let has_more = !unread.is_empty();
        self.events.set_pending(RESERVATION_LOG_AVAILABLE, has_more);
        if !command.log_retains_event() {
            self.clear_event(page::RESERVATION_NOTIFICATION, outputs);
        }
        Ok(Some(0))
    }
}
