//! Keeps commands for an NSID's earlier data from the data that has it now.
//!
//! A command names only an NSID, and Linux resumes the ones that it held before it compares identifiers
//! (`nvme_start_ctrl`). So a controller does no I/O on a successor until its host has identified it. A host that
//! sends some before that has the earlier data in mind, and is first shown the NSID as absent.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use rocewell_engine::Time;
use rocewell_wire::nvme::identify::cns;
use rocewell_wire::nvme::{Command, event};

use super::controller::Controller;
use super::{Output, Outputs, Subsystem};

/// How long a new controller's Identify of a successor waits, so that held commands arrive first.
const HELD_COMMANDS_TIME: Duration = Duration::from_millis(200);
const PATHS_MAX: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hiding {
    /// Until the host has seen it absent.
    Hidden,
    /// Until the host has identified it.
    Unidentified,
}

/// Which paths have had which successors, ahead of the catalog. Their held commands are for the data that is there.
#[derive(Default)]
pub(super) struct Paths {
    known: HashSet<u64>,
    hasher: RandomState,
}

impl Paths {
    fn key(&self, controller: &Controller, nsid: u32, uuid: [u8; 16]) -> u64 {
        self.hasher.hash_one((&controller.host.nqn, &controller.listener.name, controller.nqn(), nsid, uuid))
    }

    /// The successors that this controller's path has not had.
    fn unknown(&self, controller: &Controller, subsystem: &Subsystem) -> Vec<(u32, [u8; 16])> {
        let path = (controller.host.nqn.clone(), controller.listener.name.clone());
        let new = subsystem.successors.iter().filter(|(_, known)| !known.contains(&path));
        let shown = new.filter_map(|(nsid, _)| Some((*nsid, subsystem.namespaces.get(nsid)?.uuid)));
        shown.filter(|(nsid, uuid)| !self.known.contains(&self.key(controller, *nsid, *uuid))).collect()
    }

    /// Notes the successors that this controller's host may use.
    pub fn learn(&mut self, controller: &Controller, subsystem: &Subsystem, outputs: &mut Outputs) {
        for (nsid, uuid) in self.unknown(controller, subsystem) {
            if !controller.hidden.contains_key(&nsid) && self.known.len() < PATHS_MAX {
                self.known.insert(self.key(controller, nsid, uuid));
                let path = (controller.host.nqn.clone(), controller.listener.name.clone());
                let subsystem = subsystem.nqn.clone();
                outputs.ready.push_back(Output::Identified { subsystem, nsid, uuid, path });
            }
        }
    }

    /// For a new controller.
    pub fn hide_unknown(&self, controller: &mut Controller, subsystem: &Subsystem) {
        let unknown = self.unknown(controller, subsystem);
        controller.hidden.extend(unknown.into_iter().map(|(nsid, _)| (nsid, Hiding::Unidentified)));
    }
}

impl Controller {
    pub(super) fn is_hidden(&self, nsid: u32) -> bool {
        self.hidden.get(&nsid) == Some(&Hiding::Hidden)
    }

    /// Until when this Identify has to wait, if it has to.
    pub(super) fn identify_due(&mut self, command: &Command, now: Time) -> Option<Time> {
        let is_hidden = self.hidden.get(&command.nsid.get()) == Some(&Hiding::Unidentified);
        let is_watched = is_hidden && command.identify_cns() != cns::ACTIVE_NAMESPACES;
        is_watched
            .then(|| *self.identifies_at.get_or_insert(now + HELD_COMMANDS_TIME))
            .filter(|due| now < *due)
    }

    /// Takes note of an Identify that has succeeded. Returns whether that lifts a bar.
    pub(super) fn identified(&mut self, command: &Command, outputs: &mut Outputs) -> bool {
        let nsid = command.nsid.get();
        let shown = match (command.identify_cns(), self.hidden.get(&nsid)) {
            (cns::NAMESPACE, Some(Hiding::Unidentified)) => return self.hidden.remove(&nsid).is_some(),
            (cns::NAMESPACE, _) => nsid..=nsid,
            (cns::ACTIVE_NAMESPACES, _) => nsid + 1..=u32::MAX,
            _ => return false,
        };
        let hidden = self.hidden.range(shown).filter(|(_, hiding)| **hiding == Hiding::Hidden);
        for nsid in Vec::from_iter(hidden.map(|(nsid, _)| *nsid)) {
            self.hiding(nsid, Hiding::Unidentified, outputs);
        }
        false
    }

    pub(super) fn refused_io(&mut self, nsid: u32, outputs: &mut Outputs) {
        if self.hidden.get(&nsid) == Some(&Hiding::Unidentified) {
            self.hiding(nsid, Hiding::Hidden, outputs);
        }
    }

    /// For a host that is connected while an NSID passes to other data.
    pub(super) fn follow_successions(&mut self, before: &Subsystem, after: &Subsystem) {
        self.hidden.retain(|nsid, _| after.namespaces.contains_key(nsid));
        for (nsid, entry) in &after.namespaces {
            if before.namespaces.get(nsid).is_some_and(|earlier| earlier.uuid != entry.uuid) {
                self.hidden.insert(*nsid, Hiding::Hidden);
            }
        }
    }

    fn hiding(&mut self, nsid: u32, hiding: Hiding, outputs: &mut Outputs) {
        self.hidden.insert(nsid, hiding);
        self.changed_namespaces.insert(nsid);
        self.raise_event(event::ENABLE_NAMESPACE_CHANGED, outputs);
    }
}
