//! `/api/v1/pools`

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use rocewell_config::{CephName, Labels, Name, Pool, PoolBackend};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::audience::Audience;
use super::change::{self, Change, conflict};
use super::extract::Path;
use super::files::{self, DataPath};
use super::kind::{self, Edit, Kind, Wish};
use super::resources::Shown;
use super::selection::Selection;
use super::{ApiError, ApiResult, Code};
use crate::handle::Handle;
use crate::model::pools::{Entry, StoreId};
use crate::model::state::Unfinished;
use crate::model::{Appliance, Owner, Resource};
use crate::pools::operations::off_thread;

/// How long a reader waits for new figures, before it is given the last.
const SURVEY_TIMEOUT: Duration = Duration::from_millis(500);
const SURVEY_POLL: Duration = Duration::from_millis(2);

#[derive(Serialize, ToSchema)]
pub struct PoolStatus {
    pub name: Name,
    owner: Owner,
    backend: PoolBackend,
    #[schema(value_type = Option<String>)]
    path: Option<PathBuf>,
    #[schema(value_type = Option<String>)]
    ceph_pool: Option<CephName>,
    #[schema(value_type = Option<String>)]
    ceph_config: Option<PathBuf>,
    #[schema(value_type = Option<String>)]
    ceph_user: Option<CephName>,
    overcommit: bool,
    labels: Labels,
    /// `opening`, `online` or `offline`.
    pub state: &'static str,
    /// Why it is offline.
    reason: Option<String>,
    /// Of its filesystem or its Ceph pool as a whole. This and the next three are bytes, and null unless it is online.
    pub capacity: Option<u64>,
    /// Of that capacity, by anything.
    pub used: Option<u64>,
    /// Its volumes' sizes, and what its snapshots hold.
    pub provisioned: Option<u64>,
    /// What can still be admitted without `overcommit`.
    pub available: Option<u64>,
    volumes: usize,
    snapshots: usize,
    /// Volumes that it holds, and that this appliance does not serve.
    undeclared: Vec<Name>,
}

pub fn all(appliance: &Appliance) -> Vec<PoolStatus> {
    appliance.config.pools.iter().map(|pool| describe(appliance, pool)).collect()
}

fn describe(appliance: &Appliance, pool: &Pool) -> PoolStatus {
    let entry = appliance.pools.entry(&pool.name);
    let (usage, fault) = (entry.and_then(Entry::usage), entry.and_then(|entry| entry.fault.as_ref()));
    let declared: HashSet<_> = appliance.config.volume_names(|it| it.placed_in.as_ref() == Some(&pool.name));
    let held = entry.into_iter().flat_map(Entry::volumes).map(|(name, _)| name);
    let (volumes, snapshots) = entry.map(Entry::counts).unwrap_or_default();
    PoolStatus {
        name: pool.name.clone(),
        owner: pool.owner(&appliance.file),
        backend: pool.backend,
        path: pool.path.clone(),
        ceph_pool: pool.ceph_pool.clone(),
        ceph_config: pool.ceph_config.clone(),
        ceph_user: pool.ceph_user.clone(),
        overcommit: pool.overcommit,
        labels: pool.labels.clone(),
        state: match (usage, fault) {
            (Some(_), _) => "online",
            (None, Some(_)) => "offline",
            (None, None) => "opening",
        },
        reason: fault.map(ToString::to_string),
        capacity: usage.map(|usage| usage.capacity),
        used: usage.map(|usage| usage.used),
        provisioned: usage.and(entry).map(Entry::provisioned),
        available: usage.map(|usage| usage.available()),
        volumes,
        snapshots,
        undeclared: held.filter(|name| !declared.contains(name)).cloned().collect(),
    }
}

/// Has these pools surveyed now, and returns whether they have been.
async fn survey(appliance: &Handle, only: Option<&str>, limit: Duration) -> bool {
    let (asked, only) = (Instant::now(), only.map(str::to_owned));
    let mut is_first = true;
    loop {
        let (only, wakes) = (only.clone(), std::mem::take(&mut is_first));
        let are_done = appliance.call(move |appliance| {
            let is_meant = |id: &StoreId| {
                id.pool().is_some_and(|it| only.as_ref().is_none_or(|only| only == it.as_str()))
            };
            let due = appliance
                .pools
                .entries
                .iter()
                .filter(|(id, entry)| is_meant(id) && entry.surveyed_at < Some(asked));
            due.clone().filter(|_| wakes).for_each(|(_, entry)| (entry.wake)());
            due.count() == 0
        });
        match are_done.await {
            false if asked.elapsed() < limit => {
                tokio::time::sleep(SURVEY_POLL.max(asked.elapsed() / 8)).await
            }
            are_done => return are_done,
        }
    }
}

impl Kind for Pool {
    type Status = PoolStatus;
    const NOUN: &str = "pool";
    const CREATION: &str = "Create a pool. It serves what an earlier pool has left in its place";
    const CHANGE: &str =
        "Set a pool's `overcommit` or its labels, or say where one that is offline has been moved to";
    const READ_ONLY: &[&str] = &[
        "owner",
        "state",
        "reason",
        "capacity",
        "used",
        "provisioned",
        "available",
        "volumes",
        "snapshots",
        "undeclared",
    ];
    const CHANGEABLE: Option<&[&str]> = Some(&["overcommit", "labels"]);
    const IS_REDEFINABLE: bool = true;
    const HAS_STEPS: bool = true;

    async fn refresh(appliance: &Handle, name: Option<&str>) -> ApiResult<()> {
        survey(appliance, name, SURVEY_TIMEOUT).await;
        Ok(())
    }

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config(appliance, name)
    }

    fn identity(&self, appliance: &Appliance) -> Value {
        json!({ "identity": appliance.state.pools.expected(self) })
    }

    fn show(appliance: &Appliance, name: &str, _: Audience) -> ApiResult<PoolStatus> {
        Ok(describe(appliance, change::find(appliance, name)?))
    }

    fn list(appliance: &Appliance, _: Audience, selection: &Selection) -> Vec<PoolStatus> {
        selection.among(all(appliance), |pool| &pool.labels)
    }

    fn complete(mut self, appliance: &Appliance, old: Option<&Self>, _: &Wish) -> ApiResult<Self> {
        let Some(old) = old else { return Ok(self) };
        if files::is_same(&appliance.config, self.path.as_deref(), old.path.as_deref()) {
            self.path.clone_from(&old.path);
        }
        if (self.ceph_config(), self.ceph_user()) == (old.ceph_config(), old.ceph_user()) {
            (self.ceph_config, self.ceph_user) = (old.ceph_config.clone(), old.ceph_user.clone());
        }
        Ok(self)
    }

    fn save(appliance: &mut Appliance, Edit { old, new, .. }: &Edit<Self>) -> ApiResult<()> {
        let (pool, mut next) = (located(appliance, new.clone())?, appliance.state.clone());
        let is_offline = appliance.pools.entry(&pool.name).is_some_and(|entry| entry.fault.is_some());
        match old {
            // What was elsewhere under this name is no concern of the new pool's.
            None => next
                .pools
                .by_name
                .retain(|name, saved| *name != pool.name || saved.location == pool.location()),
            Some(old)
                if (pool.location(), pool.ceph_user()) != (old.location(), old.ceph_user())
                    && !is_offline =>
            {
                return Err(ApiError::refused(
                    Code::Clash,
                    "a pool's place cannot change while it is online",
                ));
            }
            Some(_) => {}
        }
        change::put(appliance, pool, next)
    }

    /// A new pool that cannot be opened is forgotten.
    async fn finish(change: &Change, Edit { old, new, .. }: Edit<Self>) -> ApiResult<bool> {
        let is_decided = Self::settle(change, new.name.as_str()).await;
        let conclude = move |appliance: &mut Appliance| {
            let fault = appliance.pools.entry(&new.name).and_then(|entry| entry.fault.clone());
            let Some(fault) = fault.filter(|_| old.is_none()) else { return Ok(is_decided) };
            appliance.remove::<Pool>(new.name.as_str(), appliance.state.clone())?;
            Err(ApiError::invalid(if new.backend == PoolBackend::Rbd { "ceph_pool" } else { "path" }, fault))
        };
        change.call(conclude).await
    }

    async fn settle(change: &Change, name: &str) -> bool {
        survey(&change.appliance, Some(name), change::CHANGE_TIMEOUT).await
    }
}

/// With its path absolute, if the API may use its place.
fn located(appliance: &Appliance, mut pool: Pool) -> ApiResult<Pool> {
    files::require_trusted(appliance, pool.ceph_config.as_deref())?;
    if let Some(path) = pool.path.as_mut().filter(|_| pool.backend == PoolBackend::Directory) {
        *path = DataPath::new(&appliance.config, path)?.path;
        if files::is_own(appliance, path) {
            return Err(ApiError::invalid(
                "path",
                "that is in a pool, or is one of the appliance's own files",
            ));
        }
    }
    Ok(pool)
}

/// Delete a pool that holds nothing. One that is offline, or in Ceph, is only forgotten
#[utoipa::path(delete, path = "/api/v1/pools/{name}", params(("name" = Name, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_pool(change: Change, Path(name): Path<String>) -> ApiResult<StatusCode> {
    change.in_steps(Pool::subject(&name), delete(&change, name.clone())).await
}

async fn delete(change: &Change, name: String) -> ApiResult<StatusCode> {
    let remove = move |appliance: &mut Appliance| {
        let pool: Pool = change::own(appliance, &name)?;
        require_unused(appliance, &pool)?;
        let store = appliance.pools.store(&StoreId::Pool(pool.name.clone())).ok();
        let mut next = appliance.state.clone();
        next.pools.forget(&pool);
        next.unfinished
            .retain(|task| !matches!(task, Unfinished::Deletion { pool: Some(it), .. } if *it == pool.name));
        appliance.remove::<Pool>(&name, next)?;
        Ok::<_, ApiError>(store)
    };
    let Some(store) = change.call(remove).await? else { return Ok(StatusCode::NO_CONTENT) };
    let dissolved = tokio::time::timeout(change::CHANGE_TIMEOUT, off_thread(move || store.dissolve())).await;
    if let Ok(Err(error)) = &dissolved {
        log::warn!("a deleted pool's directory stays: {error}");
    }
    Ok(change::status(dissolved.is_ok(), StatusCode::NO_CONTENT))
}

fn require_unused(appliance: &Appliance, pool: &Pool) -> ApiResult<()> {
    let declared =
        appliance.config.volumes.iter().find(|volume| volume.placed_in.as_ref() == Some(&pool.name));
    // What a Ceph pool holds may be another gateway's.
    let entry = appliance.pools.entry(&pool.name).filter(|it| it.usage().is_some() && pool.path.is_some());
    let volume = declared.map(|it| &it.name).or_else(|| Some(entry?.volumes().next()?.0));
    let held =
        volume.map(|name| ("volume", name)).or_else(|| Some(("snapshot", entry?.snapshots().next()?.0)));
    match held {
        Some((kind, name)) => Err(ApiError::refused(
            Code::InUse,
            format!("the pool holds {kind} \"{name}\"; delete that first"),
        )),
        None if appliance.pools.entry(&pool.name).is_some_and(Entry::is_opening) => {
            Err(ApiError::refused(Code::Busy, "the pool is still opening; try again"))
        }
        None => Ok(()),
    }
}

/// Take whatever is in the place of a pool that has been lost, and make the pool afresh if nothing is
#[utoipa::path(post, path = "/api/v1/pools/{name}/accept", params(("name" = Name, Path)),
    responses((status = OK, body = PoolStatus)))]
pub async fn accept_pool(change: Change, Path(name): Path<String>) -> ApiResult<Shown<Pool>> {
    let id = name.clone();
    let forget = move |appliance: &mut Appliance| {
        let pool: &Pool = change::find(appliance, &id)?;
        if !appliance.pools.entry(&pool.name).is_some_and(|entry| entry.is_lost) {
            return Err(conflict("the pool has not been lost, so there is nothing to accept"));
        }
        let (mut next, known) =
            (appliance.state.clone(), appliance.state.pools.expected(pool).map(str::to_owned));
        next.pools.forget(pool);
        let name = pool.name.clone();
        appliance.save_pools(next).map_err(ApiError::internal)?;
        appliance.pools.accepted.insert(name);
        Ok(known)
    };
    let accept = async {
        let known = change.call(forget).await?;
        let is_decided = survey(&change.appliance, Some(&name), change::CHANGE_TIMEOUT).await;
        let id = name.clone();
        // Consent must not outlast the request: the disk may only be unmounted.
        let conclude = move |appliance: &mut Appliance| {
            appliance.pools.accepted.retain(|name| name.as_str() != id);
            let pool: &Pool = change::find(appliance, &id)?;
            let Some(fault) = appliance
                .pools
                .entry(&pool.name)
                .and_then(|entry| entry.fault.clone())
                .filter(|_| is_decided)
            else {
                return Shown::of(appliance, &id, Audience::Operator);
            };
            let store = StoreId::Pool(pool.name.clone());
            known
                .into_iter()
                .try_for_each(|known| appliance.save_store_id(&store, known))
                .map_err(ApiError::internal)?;
            Err(ApiError::refused(Code::Offline, fault))
        };
        Ok(change.call(conclude).await?.with(change::status(is_decided, StatusCode::OK)))
    };
    change.in_steps(Pool::subject(&name), accept).await
}
