//! A controller's asynchronous events. Each kind is named by the bit that turns it on.

use std::collections::VecDeque;

use rocewell_wire::nvme::event::{
    AsyncEvent, ENABLE_ANA_CHANGED, ENABLE_DISCOVERY_CHANGED, ENABLE_NAMESPACE_CHANGED,
};
use rocewell_wire::nvme::{Command, Status};

use super::controller::Controller;
use super::{Outcome, Outputs, Refusal, Request};
use crate::limits::EVENT_REQUESTS_MAX;

/// It is always on, so it has a bit that NVMe leaves unused.
pub(super) const RESERVATION_LOG_AVAILABLE: u32 = 1 << 26;

const KINDS: [(u32, AsyncEvent); 4] = [
    (RESERVATION_LOG_AVAILABLE, AsyncEvent::RESERVATION_LOG_AVAILABLE),
    (ENABLE_NAMESPACE_CHANGED, AsyncEvent::NAMESPACE_CHANGED),
    (ENABLE_ANA_CHANGED, AsyncEvent::ANA_CHANGED),
    (ENABLE_DISCOVERY_CHANGED, AsyncEvent::DISCOVERY_CHANGED),
];

#[derive(Default)]
pub(super) struct Events {
    /// The slots and command ids of the requests that are waiting.
    requests: VecDeque<(u32, u16)>,
    pending: u32,
    /// Reported, and the host has yet to read their log pages.
    masked: u32,
}

impl Events {
    pub fn set_pending(&mut self, kind: u32, is_pending: bool) {
        self.pending = self.pending & !kind | if is_pending { kind } else { 0 };
    }
}

impl Controller {
    pub(super) fn supported_events(&self) -> u32 {
        if self.is_discovery() {
            ENABLE_DISCOVERY_CHANGED
        } else {
            ENABLE_NAMESPACE_CHANGED | ENABLE_ANA_CHANGED
        }
    }

    pub(super) fn request_event(&mut self, request: Request, outputs: &mut Outputs) -> Outcome {
        if self.events.requests.len() == EVENT_REQUESTS_MAX {
            return Err(Refusal::temporary(Status::EVENT_LIMIT_EXCEEDED));
        }
        self.events.requests.push_back((request.slot, request.command.cid.get()));
        self.report_events(outputs);
        Ok(None)
    }

    pub(super) fn raise_event(&mut self, kind: u32, outputs: &mut Outputs) {
        self.events.set_pending(kind, true);
        self.report_events(outputs);
    }

    pub(super) fn report_events(&mut self, outputs: &mut Outputs) {
        let Events { requests, pending, masked } = &mut self.events;
        for (kind, event) in KINDS {
            if *pending & !*masked & (self.features.events | RESERVATION_LOG_AVAILABLE) & kind != 0
                && let Some((slot, _)) = requests.pop_front()
            {
                (*pending, *masked) = (*pending & !kind, *masked | kind);
                outputs.answer(self.admin, slot, Ok(Some(event.result())));
            }
        }
    }

    /// The host has read this log page. A change that came after its event is reported anew.
    pub(super) fn clear_event(&mut self, log_page: u8, outputs: &mut Outputs) {
        if let Some((kind, _)) = KINDS.iter().find(|(_, event)| event.log_page == log_page) {
            self.events.masked &= !kind;
            self.report_events(outputs);
        }
    }

    pub(super) fn reset_events(&mut self, outputs: &mut Outputs) {
        for (slot, _) in std::mem::take(&mut self.events).requests {
            outputs.answer(self.admin, slot, Err(Refusal::temporary(Status::ABORTED_QUEUE_DELETED)));
        }
    }

    /// Only an event request waits long enough to be worth aborting. Result 1 says "not aborted".
    pub(super) fn abort(&mut self, command: &Command, outputs: &mut Outputs) -> u64 {
        let found = self.events.requests.iter().position(|(_, cid)| command.abort_target() == (0, *cid));
        let Some((slot, _)) = found.and_then(|index| self.events.requests.remove(index)) else { return 1 };
        outputs.answer(self.admin, slot, Err(Refusal::temporary(Status::ABORT_REQUESTED)));
        0
    }
}
