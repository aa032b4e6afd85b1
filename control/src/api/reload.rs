//! Reads the config file and the API's keys again, for SIGHUP and for `/api/v1/reload`.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Extension;
use axum::http::StatusCode;
use rocewell_boundary::Request;
use rocewell_config::{
    AccessKey, Bucket, Config, Export, Host, Key, Listener, Pool, Problem, Source, Volume,
};
use rocewell_objects::blocking;
use rocewell_pools::{Charge, PoolError};
use rocewell_volume::Shortfall;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use utoipa::IntoParams;

use super::audit::{Audit, Difference, Record};
use super::auth::{AdminAuthenticator, Credentials};
use super::change::{self, Change, Unbegun};
use super::extract::Query;
use super::kind::Kind;
use super::server::READ_TIME_MAX;
use super::subject::Subject;
use super::{ApiError, ApiResult, Code, spans};
use crate::handle::Handle;
use crate::inheritance;
use crate::model::appliance::{Appliance, ChangeError};
use crate::model::state::State;
use crate::model::{Resource, bindings, hazards, identity, inventory, secrets, takeover};
use crate::pools::operations;

#[derive(Clone)]
pub struct Reloader {
    pub(super) appliance: Handle,
    pub(super) authenticator: Arc<AdminAuthenticator>,
    pub(super) audit: Audit,
    /// Held from reading the file to applying it, so that an older one never follows a newer.
    pub(super) lock: Arc<Mutex<()>>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Consent {
    /// Go ahead even if that destroys a RAM volume, or gives an NSID to another volume.
    #[serde(default)]
    force: bool,
}

/// Read the config file, the tokens, the TLS keys and the secrets again. If any is bad, nothing changes
#[utoipa::path(post, path = "/api/v1/reload", tag = "appliance", params(Consent), responses((status = NO_CONTENT)))]
pub async fn reload(
    Unbegun(change): Unbegun,
    Extension(reloader): Extension<Reloader>,
    Query(Consent { force }): Query<Consent>,
) -> ApiResult<StatusCode> {
    Ok(change::status(reloader.reload_for(change, force).await?, StatusCode::NO_CONTENT))
}

impl Reloader {
    /// For SIGHUP.
    pub async fn reload(self, is_forced: bool) {
        let (time, record) = (SystemTime::now(), self.audit.record_signal());
        let (status, error) =
            match self.reload_for(Change::new(&self.appliance, record.clone()), is_forced).await {
                Ok(is_settled) => (change::status(is_settled, StatusCode::NO_CONTENT), None),
                Err(error) => (error.status(), Some(error)),
            };
        record.answer(status, error.as_ref()).await;
        spans::of_signal(time, &record, status, error.as_ref());
    }

    /// Returns whether the result is in effect yet. The log and the status tell of a failure too.
    async fn reload_for(&self, change: Change, is_forced: bool) -> ApiResult<bool> {
        change.check(settings(), |_| Ok(())).await?;
        let outcome = self.attempt(change, is_forced).await;
        let failure = outcome.as_ref().err().map(ToString::to_string);
        match &failure {
            Some(failure) => failure.lines().for_each(|line| log::error!("reload failed: {line}")),
            None => log::info!("reloaded the config"),
        }
        self.appliance.call(|appliance| appliance.reload_error = failure).await;
        outcome?
    }

    /// The inner error is a growth's. That is its volume's problem, and ends when the volume grows.
    async fn attempt(&self, change: Change, is_forced: bool) -> ApiResult<ApiResult<bool>> {
        let lock = self.lock.lock().await;
        let (change, authenticator) = (change.begun().await?, self.authenticator.clone());
        let (source, file) = self.appliance.call(read).await?;
        source
            .refuse(self.space_problems(file.clone()).await)
            .map_err(|error| refused(error).or_no_space())?;
        let _charges = self.admit_files(&source, &file).await?;
        let (record, new) = (change.record.clone(), Arc::new(NewFile { source, file, is_forced }));
        record.begin().await;
        let staged = new.clone();
        let former = change.call(move |appliance| staged.stage(appliance)).await?;
        let apply = move |appliance: &mut Appliance| new.apply(appliance, &authenticator, &record);
        if let Err(error) = change.decide(settings(), apply).await {
            change
                .call(|it| former.into_iter().for_each(|copy| it.keep(inheritance::CONFIG.to_owned(), copy)))
                .await;
            return Err(error);
        }
        drop(lock);
        change.call(|appliance| appliance.retry_failures()).await;
        let is_measured = change.ask(Request::Measure).await.transpose();
        let have_opened = |appliance: &mut Appliance| {
            appliance.objects.have_opened()
                && !appliance.pools.entries.values().any(|entry| entry.is_opening())
                && appliance
                    .config
                    .volumes
                    .iter()
                    .all(|it| appliance.is_decided(it) && appliance.has_grown(it))
        };
        let is_settled = change.settle().await && change.until(have_opened).await && change.settle().await;
        let shortfalls = change.call(|appliance| appliance.shortfalls()).await;
        if !shortfalls.is_empty() {
            return Ok(Err(ApiError::refused(super::Code::NoSpace, shortfalls.join("\n"))
                .despite("the file is in effect")));
        }
        let failed = |causes| change::conflict(causes).or_no_space().despite("the file is in effect");
        Ok(is_measured.map(|answer| answer.is_some() && is_settled).map_err(failed))
    }

    /// Of the files that are new or are to grow. If a disk does not answer, the dataplane still refuses them.
    async fn space_problems(&self, file: Config) -> Vec<Problem> {
        let asked = file.clone();
        let snapshot = move |appliance: &mut Appliance| {
            let has_changed = |new: &Volume| new.path.is_some() && !appliance.file.volumes.contains(new);
            asked.volumes.iter().any(has_changed).then(|| appliance.state.clone())
        };
        let Some(mut state) = self.appliance.call(snapshot).await else { return Vec::new() };
        let look = blocking::spawn(move || {
            takeover::apply(&file, &mut state);
            let problems = hazards::space_problems(&inventory::merge(&file, &state), &state);
            inventory::blame_file(&file, problems, &state.made)
        });
        let Ok(answer) = look else { return Vec::new() };
        timeout(READ_TIME_MAX, answer).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Files that are to be made or grown must leave the pools what those have promised.
    async fn admit_files(&self, source: &Source, file: &Config) -> ApiResult<Vec<Charge>> {
        let volumes = file.volumes.clone();
        let select = move |it: &mut Appliance| {
            let takes_space = |volume: &Volume| {
                let is_known = || it.open_size(volume).is_some() || !identity::had_file(volume, &it.state);
                volume.path.is_some() && !volume.read_only && !it.file.volumes.contains(volume) && is_known()
            };
            Vec::from_iter(volumes.into_iter().enumerate().filter(|(_, volume)| takes_space(volume)))
        };
        let (mut charges, deadline) = (Vec::new(), Instant::now() + READ_TIME_MAX);
        for (index, volume) in self.appliance.call(select).await {
            let name = volume.name.clone();
            match timeout_at(deadline, operations::admit_file(&self.appliance, volume)).await {
                Ok(Ok(charge)) => charges.extend(charge),
                Ok(Err(error @ PoolError::NoSpace { .. })) => {
                    let cause = format!("volume \"{name}\" does not fit: {error}; {}", Shortfall::CURE);
                    let problem = Key::new("volume").index(index).field("size").problem(cause);
                    return Err(refused(source.locate([problem])).coded(Code::NoSpace));
                }
                // Any other fault is that volume's own, and its status will tell it.
                Ok(Err(_)) => {}
                Err(_) => break,
            }
        }
        Ok(charges)
    }
}

fn refused(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, cause)
}

fn read(appliance: &mut Appliance) -> ApiResult<(Source, Config)> {
    let source = Source::read(appliance.file.origin.as_deref()).map_err(refused)?;
    let file = source.parse_replacement().map_err(refused)?;
    source.refuse(restart_only(&appliance.file, &file)).map_err(refused)?;
    source.refuse(secrets::problems(&file)).map_err(refused)?;
    source.refuse(appliance.certificates.refusals(&file)).map_err(refused)?;
    let file = secrets::with_host_keys(&file).map_err(|problems| refused(source.locate(problems)))?;
    Ok((source, file))
}

struct NewFile {
    source: Source,
    file: Config,
    is_forced: bool,
}

impl NewFile {
    /// If the file takes over some of the API's resources, the supervisor is given it first: a control that started
    /// with the old file and the new state would have them from neither. Returns the old file, to put back.
    fn stage(&self, appliance: &mut Appliance) -> ApiResult<Option<OwnedFd>> {
        let mut next = appliance.state.clone();
        takeover::apply(&self.file, &mut next);
        if next.made == appliance.state.made {
            return Ok(None);
        }
        self.next_state(appliance)?;
        let [old, new] = [&appliance.file, &self.file].map(inheritance::config_copy);
        let old = old.map_err(ApiError::internal)?;
        appliance.keep(inheritance::CONFIG.to_owned(), new.map_err(ApiError::internal)?);
        Ok(Some(old))
    }

    /// Unless the file is refused.
    fn next_state(&self, appliance: &Appliance) -> ApiResult<State> {
        let (Self { source, file, is_forced }, mut next) = (self, appliance.state.clone());
        takeover::apply(file, &mut next);
        let made = next.made.clone();
        let locate = |problems| source.locate(inventory::blame_file(file, problems, &made));
        let config = inventory::resolve(file, &mut next).map_err(|problems| refused(locate(problems)))?;
        let losses = appliance.losses(&config, &next);
        bindings::accept(&config, &mut next);
        // What `--force` would not help with comes first.
        appliance.validate(file, &mut next).map_err(|error| match error {
            ChangeError::Refused(problems) => refused(locate(problems)),
            error => error.into(),
        })?;
        if !losses.is_empty() && !is_forced {
            let is_freed =
                |name: &&String| !config.volumes.iter().any(|volume| volume.name.as_str() == *name);
            let freed = appliance.orphans().map(|orphan| &orphan.volume).filter(is_freed);
            let freed =
                freed.map(|name| format!("volume {name} is no longer declared, and would be freed too\n"));
            let (losses, freed) = (locate(losses), String::from_iter(freed));
            return Err(refused(format!(
                "{losses}\n{freed}`rocewell reload --force` goes ahead in spite of this"
            )));
        }
        Ok(next)
    }

    fn apply(
        &self,
        appliance: &mut Appliance,
        authenticator: &AdminAuthenticator,
        record: &Record,
    ) -> ApiResult<()> {
        let credentials = Credentials::load(&self.file).map_err(refused)?;
        let copy = inheritance::config_copy(&self.file).map_err(ApiError::internal)?;
        let next = self.next_state(appliance)?;
        watch_changes(appliance, &self.file, record);
        appliance.reconfigure(self.file.clone(), next)?;
        appliance.releases_all |= self.is_forced;
        appliance.keep(inheritance::CONFIG.to_owned(), copy);
        appliance.objects.forget_secrets();
        appliance.key_faults.clear();
        appliance.certificates.follow(&appliance.config, true);
        for file in credentials.replaced(&authenticator.credentials()) {
            let token = |which| Some(change::fields_of(&json!({ "secret": which })));
            record.note(Difference::new("token", file, token("old"), token("new")));
        }
        authenticator.replace(credentials);
        Ok(())
    }
}

/// What a reload can change besides resources.
fn settings() -> Subject {
    Subject::new("config", "", |Appliance { file, .. }, _| {
        let Config { data_dirs, admin, transfers, gateway, telemetry, .. } = file;
        let settings = json!({
            "data_dirs": data_dirs, "admin": admin, "transfers": transfers, "gateway": gateway, "telemetry": telemetry,
        });
        Some(change::fields_of(&settings))
    })
}

/// Has the audit record follow each resource that `new` declares otherwise than the file did before.
fn watch_changes(appliance: &Appliance, new: &Config, record: &Record) {
    fn changed<R: Resource + Kind>(old: &Config, new: &Config) -> Vec<Subject> {
        let [old, new] =
            [old, new].map(|it| BTreeMap::from_iter(R::all(it).iter().map(|each| (each.id(), each))));
        let ids = BTreeSet::from_iter(old.keys().chain(new.keys()));
        ids.into_iter().filter(|id| old.get(*id) != new.get(*id)).map(|id| R::subject(id)).collect()
    }

    let kinds = [
        changed::<Listener>,
        changed::<Pool>,
        changed::<Volume>,
        changed::<Export>,
        changed::<Host>,
        changed::<Bucket>,
        changed::<AccessKey>,
    ];
    kinds
        .iter()
        .flat_map(|changed| changed(&appliance.file, new))
        .for_each(|subject| record.watch(appliance, subject));
}

fn restart_only(old: &Config, new: &Config) -> Vec<Problem> {
    let (admin, has_tls) = (Key::new("admin"), |config: &Config| config.admin.tls_cert_file.is_some());
    let differences = [
        (Key::new("state_dir"), old.state_dir != new.state_dir),
        (admin.field("listen"), old.admin.listen != new.admin.listen),
        (admin.field("tls_cert_file"), has_tls(old) != has_tls(new)),
        (Key::new("gateway").field("id"), old.gateway.id != new.gateway.id),
        (Key::new("dataplane"), old.dataplane != new.dataplane),
    ];
    let problem = |(key, _): (Key, bool)| {
        let remedy = if key == Key::new("state_dir") { "a stop and a start" } else { "a restart" };
        key.clone().problem(format!("a change to {key} takes {remedy}"))
    };
    differences.into_iter().filter(|(_, differs)| *differs).map(problem).collect()
}
