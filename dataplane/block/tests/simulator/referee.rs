//! Judges one namespace's answers by the model of reservations.
//!
//! Commands overlap, and some are never answered. So it keeps every state that some order of them can have led to, and
//! an answer must agree with one.

use std::collections::{BTreeMap, BTreeSet};

use rocewell_wire::nvme::Status;
use support::reservations::{HostId, Request, State};

use crate::history::{Moment, Owner};

/// The states to keep grow with the factorial of this.
const OPEN_MAX: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// A status's field.
    Status(u16),
    Report(State),
}

#[derive(Debug, PartialEq)]
enum Fate {
    Awaited,
    Abandoned(Owner),
    /// Its queue has gone, but the admin plane may still have it.
    Orphaned,
}

/// A command that may yet take effect, or be answered.
#[derive(Debug)]
struct Open {
    host: HostId,
    /// `None` for a report.
    request: Option<Request>,
    fate: Fate,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    state: State,
    /// The open commands that have taken effect, each with the state that it found.
    applied: BTreeMap<Moment, (Outcome, State)>,
}

/// A time in which no reservation command is sent or answered.
pub type Period = usize;

pub struct Referee {
    open: BTreeMap<Moment, Open>,
    candidates: BTreeSet<Candidate>,
    /// By period: the states by which I/O may be judged. A change binds only once it has been answered.
    in_force: Vec<BTreeSet<State>>,
}

impl Referee {
    pub fn new() -> Self {
        let in_force = vec![[State::default()].into()];
        Self { open: BTreeMap::new(), candidates: [Candidate::default()].into(), in_force }
    }

    pub fn has_room(&self) -> bool {
        self.open.len() < OPEN_MAX
    }

    pub fn period(&self) -> Period {
        self.in_force.len() - 1
    }

    /// Whether that may have been so at any time in these periods.
    pub fn ever(&self, periods: impl IntoIterator<Item = Period>, is_so: impl Fn(&State) -> bool) -> bool {
        periods.into_iter().flat_map(|period| &self.in_force[period]).any(is_so)
    }

    /// One that mostly fits a state that the namespace may be in.
    pub fn make_up(&self, host: HostId) -> Request {
        let Candidate { state, .. } = fastrand::choice(&self.candidates).unwrap();
        Request::random(state.keys.get(&host).copied(), state.kind)
    }

    pub fn begin(&mut self, sent: Moment, host: HostId, request: Option<Request>) {
        self.open.insert(sent, Open { host, request, fate: Fate::Awaited });
        let mut unexplored = Vec::from_iter(self.candidates.iter().cloned());
        while let Some(candidate) = unexplored.pop() {
            for (sent, open) in self.open.iter().filter(|(sent, _)| !candidate.applied.contains_key(sent)) {
                let mut next = candidate.clone();
                let outcome = match open.request.map(|request| next.state.apply(open.host, request)) {
                    Some(Ok(_)) => Outcome::Status(Status::SUCCESS.field()),
                    Some(Err(status)) => Outcome::Status(status.do_not_retry().field()),
                    None => Outcome::Report(next.state.clone()),
                };
                next.applied.insert(*sent, (outcome, candidate.state.clone()));
                unexplored.extend(self.candidates.insert(next.clone()).then_some(next));
            }
        }
        self.begin_period();
    }

    /// Without an outcome, the answer says that the command was not carried out.
    pub fn end(&mut self, sent: Moment, outcome: Option<Outcome>) {
        let agrees = |it: &Candidate| it.applied.get(&sent).map(|(due, _)| due) == outcome.as_ref();
        assert!(
            self.candidates.iter().any(agrees),
            "no order of the commands gives {outcome:x?} for {sent:x} of {:x?}: {:#x?}",
            self.open,
            self.candidates
        );
        self.candidates.retain(agrees);
        self.forget(sent);
    }

    pub fn abandon(&mut self, sent: Moment, owner: Owner) {
        self.open.get_mut(&sent).unwrap().fate = Fate::Abandoned(owner);
    }

    /// These owners' old queues have gone.
    pub fn orphan(&mut self, is_gone: impl Fn(Owner) -> bool) {
        for open in self.open.values_mut() {
            if matches!(open.fate, Fate::Abandoned(owner) if is_gone(owner)) {
                open.fate = Fate::Orphaned;
            }
        }
    }

    /// The admin plane has no change under way, so each orphan has taken effect or never will.
    pub fn settle(&mut self) {
        while let Some((&sent, _)) = self.open.iter().find(|(_, open)| open.fate == Fate::Orphaned) {
            self.forget(sent);
        }
    }

    fn forget(&mut self, sent: Moment) {
        self.open.remove(&sent);
        let without = |mut candidate: Candidate| {
            candidate.applied.remove(&sent);
            candidate
        };
        self.candidates = std::mem::take(&mut self.candidates).into_iter().map(without).collect();
        self.begin_period();
    }

    fn begin_period(&mut self) {
        let states =
            self.candidates.iter().flat_map(|it| it.applied.values().map(|(_, old)| old).chain([&it.state]));
        self.in_force.push(states.cloned().collect());
    }
}
