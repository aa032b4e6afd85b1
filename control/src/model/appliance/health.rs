//! The one health: all that is wrong, each with its cure. The status, the metrics, the page and the log tell it.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use rocewell_boundary::{Diagnosis, ListenerState, Orphan, VolumeState};
use rocewell_config::{Backend, Size, Volume};
use serde::Serialize;
use utoipa::ToSchema;

use super::ownership::{is_faulty, unavailability};
use super::{Appliance, ListenerEntry};
use crate::model::buckets::BucketState;
use crate::model::events::{Kind, Occurrence};
use crate::model::hazards::{lowered_size, never_shrinks};
use crate::model::scope::Scope;
use crate::model::state::UNSAVED_CURE;

/// The dataplane shows its cores' progress once a second.
const SILENCE_MAX: Duration = Duration::from_secs(4);
const CONFIG: &str = "config";
const DATAPLANE: &str = "dataplane";

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    /// There are problems, but I/O can be served.
    Degraded,
    /// No I/O can be served, and `/healthz` fails.
    Down,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, ToSchema)]
#[schema(as = HealthProblem)]
pub struct Problem {
    /// Its kind and its name, such as `volume db`; or `dataplane`, `config`, `state` or `admin`.
    pub resource: String,
    pub cause: String,
    pub cure: String,
}

impl Problem {
    /// What stays the same while it lasts, as a figure such as the free space does not.
    fn without_figures(&self) -> Self {
        Self { cause: self.cause.replace(|each: char| each.is_ascii_digit(), ""), ..self.clone() }
    }
}

fn problem(resource: &str, cause: &str, cure: &str) -> Problem {
    Problem { resource: resource.to_string(), cause: cause.to_string(), cure: cure.to_string() }
}

/// The reason is only text, from the kernel or from either RDMA provider.
fn cure_of_pending(reason: &str) -> &'static str {
    if reason.contains("have the address") || reason.contains("has the address") {
        "add the address to an interface that is up, or change the listener's address"
    } else if reason.contains("in use") {
        "stop the program that has the port, which `ss -lntup` names, or change the listener's address"
    } else {
        "run `rocewell check` to see what this machine lacks, or change the listener"
    }
}

impl Appliance {
    pub fn health(&mut self) -> (Health, Vec<Problem>) {
        let problems = self.log_problems(&Scope::all());
        let health = match (self.outage(), problems.is_empty()) {
            (Some(_), _) => Health::Down,
            (None, false) => Health::Degraded,
            (None, true) => Health::Ok,
        };
        (health, problems)
    }

    /// Why no I/O can be served, if that is so.
    pub fn outage(&self) -> Option<Problem> {
        let is_silent = self.dataplane.as_ref().is_some_and(|it| it.alive_at.elapsed() > SILENCE_MAX)
            && !self.has_paused();
        let listening = |listener: &ListenerEntry| matches!(listener.state, ListenerState::Listening { .. });
        if is_silent {
            let cure = "it is restarted if that lasts; see whether something stops it, or takes its CPUs";
            Some(problem(DATAPLANE, "the dataplane is frozen, or one of its cores is", cure))
        } else if let Some(cause) = self.starting() {
            Some(problem(DATAPLANE, &cause, "wait; if that lasts, see the log"))
        } else {
            let mut for_data = self.listeners.iter().filter(|entry| !entry.config.discovery_only).peekable();
            let is_unreachable = for_data.peek().is_some() && !for_data.any(listening);
            is_unreachable.then(|| match self.is_a_listener_opening() {
                true => problem("listeners", "a listener is opening", "wait; if that lasts, see the log"),
                false => problem("listeners", "no listener is listening", "see each listener's problem"),
            })
        }
    }

    fn is_a_listener_opening(&self) -> bool {
        self.listeners
            .iter()
            .any(|entry| !entry.config.discovery_only && entry.state == ListenerState::Opening)
    }

    /// Whether control itself has been held up, and so may have yet to read the dataplane's events.
    fn has_paused(&self) -> bool {
        self.ticked_at.elapsed() > SILENCE_MAX / 2
    }

    pub(super) fn watch_health(&mut self) {
        if let (true, Some(dataplane)) = (self.has_paused(), &mut self.dataplane) {
            dataplane.alive_at = Instant::now();
        }
        self.ticked_at = Instant::now();
        self.log_problems(&Scope::all());
    }

    /// Logs those that are new, and returns all. It looks at no volume outside `scope`.
    pub(super) fn log_problems(&mut self, scope: &Scope) -> Vec<Problem> {
        let mut problems = self.find_problems(scope);
        let outage = self.outage();
        let is_passing = |outage: &Problem| {
            self.starting().is_some() || (outage.resource != DATAPLANE && self.is_a_listener_opening())
        };
        let lasting = problems.iter().chain(outage.as_ref().filter(|outage| !is_passing(outage)));
        // A reload logs its own failure, each time.
        let is_new = |it: &&Problem| !self.logged.contains(&it.without_figures()) && it.resource != CONFIG;
        for Problem { resource, cause, cure } in lasting.clone().filter(is_new) {
            match cause.strip_prefix("it ") {
                Some(rest) => log::warn!("{resource} {rest}; {cure}"),
                None => log::warn!("{resource}: {cause}; {cure}"),
            }
            let (resource, cause, cure) = (resource.clone(), cause.clone(), Some(cure.clone()));
            self.events.add(Occurrence {
                time: SystemTime::now(),
                kind: Kind::Problem,
                resource,
                cause,
                cure,
                from: None,
            });
        }
        let lasting = Vec::from_iter(lasting.map(Problem::without_figures));
        self.logged
            .retain(|it| it.resource.strip_prefix("volume ").is_some_and(|name| !scope.has_volume(name)));
        self.logged.extend(lasting);
        problems.splice(..0, outage);
        problems
    }

    fn find_problems(&self, scope: &Scope) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut add = |resource: &str, cause: &str, cure: &str| problems.push(problem(resource, cause, cure));
        if let Some(error) = self.unsaved.as_ref().or(self.unwritten.as_ref()) {
            add("state", error, UNSAVED_CURE);
        }
        if let Some(error) = &self.reload_error {
            let cure = "put that right, and run `rocewell reload`";
            add(CONFIG, &format!("the last reload failed: {error}"), cure);
        }
        for ListenerEntry { name, state, halves, .. } in &self.listeners {
            for half in halves {
                if let Some(ListenerState::Listening { conflict: Some(conflict), .. }) = half {
                    add(&format!("listener {name}"), conflict, rocewell_boundary::SOFT_CONFLICT_CURE);
                }
            }
            let ListenerState::Pending { reason } = state else { continue };
            let cure = format!("{}; it is tried again every second", cure_of_pending(reason));
            add(&format!("listener {name}"), &format!("it is pending: {reason}"), &cure);
        }
        for (subject, Diagnosis { cause, cure }) in self.certificates.diagnoses(SystemTime::now()) {
            add(&subject.to_string(), &cause, &cure);
        }
        for pool in &self.config.pools {
            let diagnoses = self.pools.entry(&pool.name).map(|entry| entry.diagnoses(pool.overcommit));
            for Diagnosis { cause, cure } in diagnoses.unwrap_or_default() {
                add(&format!("pool {}", pool.name), &cause, &cure);
            }
        }
        if let Some(error) = self.pools.ambiguity() {
            add("snapshots", &error.to_string(), "`rocewell snapshot delete NAME --pool POOL` does that");
        }
        // One that is absent goes with its file, whose volume tells of that.
        for (id, entry) in
            self.pools.entries.iter().filter(|(id, entry)| id.pool().is_none() && !entry.is_lost)
        {
            for Diagnosis { cause, cure } in entry.diagnoses(true) {
                add(&id.to_string(), &cause, &cure);
            }
        }
        for volume in scope.volumes_of(&self.config.volumes) {
            for Diagnosis { cause, cure } in self.diagnoses(volume) {
                add(&format!("volume {}", volume.name), &cause, &cure);
            }
        }
        for Orphan { volume, deleted_file } in self.orphans() {
            let cause = match deleted_file.as_deref().map(Path::display) {
                Some(path) => &format!("it is no longer declared, and its deleted file is still at {path}"),
                None => "it is a RAM volume that is no longer declared, and still has its content",
            };
            let cure = "declare it again and reload, or free it with `rocewell reload --force`";
            add(&format!("volume {volume}"), cause, cure);
        }
        for conflict in &self.conflicts {
            let cause = conflict.cause() + ", so it is withheld from the volume that the config gives it to";
            let cure = "give it back and reload, or accept the change with `rocewell reload --force`";
            add(&format!("export {}", conflict.export), &cause, cure);
        }
        for bucket in &self.config.buckets {
            let Some(Diagnosis { cause, cure }) = self.objects.bucket_fault(bucket) else { continue };
            let state =
                if self.objects.state(bucket) == BucketState::Offline { "it is offline: " } else { "" };
            add(&format!("bucket {}", bucket.name), &format!("{state}{cause}"), cure);
        }
        for key in &self.config.access_keys {
            let Some(fault) = self.objects.fault(key) else { continue };
            let cure = "restore its secret and reload, or make the key anew";
            add(&format!("access key \"{}\"", key.id), &format!("it cannot be used: {fault}"), cure);
        }
        for (resource, error) in &self.key_faults {
            if problems.iter().all(|known| known.resource != *resource) {
                let cause =
                    format!("it works with the key that was read, but the next start would fail: {error}");
                problems.push(problem(
                    resource,
                    &cause,
                    "restore that file, or take it out of the config and reload",
                ));
            }
        }
        problems
    }

    fn diagnoses(&self, volume: &Volume) -> Vec<Diagnosis> {
        if self.is_withheld(&volume.name) && !self.pools.failures.contains_key(&volume.name) {
            return Vec::new();
        }
        if let Some(Diagnosis { cause, cure }) = self.offline.get(&volume.name) {
            return vec![Diagnosis::new(format_args!("it is offline: {cause}"), cure)];
        }
        let Some(view) = self.volume_view(volume.name.as_str()) else { return Vec::new() };
        let mut diagnoses = view.diagnoses.clone();
        diagnoses.extend(self.growth_failure(volume));
        let faulty = view.ownership.as_ref().filter(|it| is_faulty(it));
        if let Some((state, reason)) = faulty.and_then(unavailability) {
            let cure = "see `ceph status`, and the network to the cluster";
            diagnoses.push(Diagnosis::new(format_args!("it is {state}: {reason}"), cure));
        }
        let kept_size = match view.state {
            _ if self.changing.contains(volume.name.as_str()) => None,
            VolumeState::Open { size, .. } if volume.backend == Backend::Ram => {
                Some(Size(size)).filter(|size| Some(*size) > volume.size)
            }
            _ => lowered_size(volume, &self.state),
        };
        if let Some(size) = kept_size {
            let cause = format!("its size was lowered, but {}", never_shrinks(size));
            diagnoses.push(Diagnosis::new(cause, format_args!("set it to {size}")));
        }
        diagnoses
    }
}
