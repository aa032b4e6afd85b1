//! What has happened lately: refusals, ends of connections, restarts, changes and new problems. Each kind has its own
//! room, so a flood of one hides no other. Any thread may add to it.

mod cures;
mod refusals;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use rocewell_boundary::{ConnectionView, Refusal, Restart};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::cures::cure;
pub use self::refusals::Refused;

/// Of each kind.
pub const KEPT: usize = 64;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = EventKind)]
pub enum Kind {
    Refusal,
    Restart,
    Change,
    Problem,
}

/// An event that is not about one connection.
#[derive(Clone)]
pub struct Occurrence {
    pub time: SystemTime,
    pub kind: Kind,
    pub resource: String,
    pub cause: String,
    pub cure: Option<String>,
    /// Who asked for a change.
    pub from: Option<String>,
}

/// A connection that was not refused, and has ended.
#[derive(Clone)]
pub struct Ended {
    pub time: SystemTime,
    pub connection: ConnectionView,
    pub reason: String,
}

/// Each list has its newest first.
#[derive(Clone, Default)]
pub struct Recent {
    pub refusals: VecDeque<Refused>,
    pub ends: VecDeque<Ended>,
    pub occurrences: Vec<Occurrence>,
}

#[derive(Default)]
pub struct Events(Mutex<Recent>);

impl Events {
    fn lock(&self) -> MutexGuard<'_, Recent> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn recent(&self) -> Recent {
        self.lock().clone()
    }

    /// The one place where a refusal is logged and recorded.
    pub fn refuse(&self, refusal: Refusal) {
        let refusal = refusals::tidied(refusal);
        refusals::log(&refusal);
        refusals::keep(&mut self.lock().refusals, refusal, SystemTime::now());
    }

    pub fn end(&self, connection: ConnectionView, reason: String) {
        let ends = &mut self.lock().ends;
        ends.truncate(KEPT - 1);
        ends.push_front(Ended { time: SystemTime::now(), connection, reason });
    }

    pub fn restart(&self, Restart { time, process, cause }: Restart) {
        let cure = "the log says why; if it happens again, report it with `rocewell support-bundle`";
        let (cure, resource) =
            (process.as_ref().map(|_| cure.to_owned()), process.unwrap_or("appliance".into()));
        self.add(Occurrence { time, kind: Kind::Restart, resource, cause, cure, from: None });
    }

    /// They need not come in order.
    pub fn add(&self, new: Occurrence) {
        let (all, kind) = (&mut self.lock().occurrences, new.kind);
        all.insert(all.partition_point(|old| old.time > new.time), new);
        let excess = all.iter().enumerate().filter(|(_, each)| each.kind == kind).nth(KEPT);
        if let Some((index, _)) = excess {
            all.remove(index);
        }
    }
}
