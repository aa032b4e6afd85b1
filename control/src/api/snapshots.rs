//! `/api/v1/snapshots`

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use rocewell_config::{DATA_FILE, Labels, Name};
use rocewell_pools::{Directory, PoolError, SnapshotRecord, StoredSnapshot};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::audience::Audience;
use super::change::{self, Change, conflict};
use super::extract::{Path, Query};
use super::kind::{Edit, Kind, Wish};
use super::selection::Selection;
use super::{ApiError, ApiResult, Code};
use crate::handle::Handle;
use crate::model::pools::{SNAPSHOTS_MAX, StoreId};
use crate::model::state::Unfinished;
use crate::model::{Appliance, Owner};
use crate::pools::operations::{self, off_thread};

const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
const OPENING_POLL: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    name: Name,
    volume: Name,
    #[serde(default)]
    labels: Labels,
}

#[derive(Serialize, ToSchema)]
pub struct SnapshotStatus {
    name: Name,
    /// What it was taken of, which may have been deleted since.
    volume: Name,
    /// Null for a file's snapshot outside any pool.
    pool: Option<Name>,
    /// `creating`, `ready`, or `offline` while its pool is.
    state: &'static str,
    /// In bytes, once it is ready.
    size: Option<u64>,
    /// The bytes that it holds, whether or not it shares them.
    allocated: Option<u64>,
    block_size: u64,
    /// RFC 3339.
    created: String,
    /// The longest that taking it can have held a command up.
    pause_seconds: Option<f64>,
    /// A raw image of it, which may be read. Null in a Ceph pool.
    #[schema(value_type = Option<String>)]
    stored_at: Option<PathBuf>,
    labels: Labels,
}

fn selected(
    appliance: &Appliance,
    is_wanted: impl Fn(&StoreId, &SnapshotRecord) -> bool,
) -> Vec<SnapshotStatus> {
    let pools = &appliance.pools;
    let ready = pools.snapshots().map(|(id, name, it)| (id, name, &it.record, Some(it)));
    let creating = pools.creating.iter().filter(|(name, _)| pools.named(name).is_empty());
    let all = ready.chain(creating.map(|(name, (id, record))| (id, name, record, None)));
    let wanted = all.filter(|(id, _, record, _)| is_wanted(id, record));
    wanted.map(|(id, name, record, stored)| describe(appliance, id, name, record, stored)).collect()
}

fn describe(
    appliance: &Appliance,
    id: &StoreId,
    name: &Name,
    record: &SnapshotRecord,
    stored: Option<&StoredSnapshot>,
) -> SnapshotStatus {
    let is_online = appliance.pools.entries.get(id).is_some_and(|entry| entry.usage().is_some());
    let directory = match id {
        StoreId::Pool(pool) => {
            appliance.config.pools.iter().find(|it| it.name == *pool).and_then(|it| it.directory())
        }
        StoreId::Beside(directory) => Some(directory.clone()),
    };
    // A damaged record must not be beyond what RFC 3339 can say.
    let created = SystemTime::UNIX_EPOCH + Duration::from_secs(record.created.min(u32::MAX.into()));
    SnapshotStatus {
        name: name.clone(),
        volume: record.volume.clone(),
        pool: id.pool().cloned(),
        state: match stored {
            None => "creating",
            Some(_) if is_online => "ready",
            Some(_) => "offline",
        },
        size: stored.map(|it| it.size),
        allocated: stored.map(|it| it.allocated),
        block_size: record.block_size,
        created: humantime::format_rfc3339_seconds(created).to_string(),
        pause_seconds: stored.map(|_| record.pause_microseconds as f64 / 1e6),
        stored_at: stored
            .and(directory)
            .map(|it| it.join(Directory::SNAPSHOTS).join(name.as_str()).join(DATA_FILE)),
        labels: record.labels.clone(),
    }
}

/// A pool that has yet to open may hold any snapshot, so nothing can be said to be missing.
async fn await_pools(appliance: &Handle, name: Option<&Name>) -> ApiResult<()> {
    let wait = async {
        loop {
            let name = name.cloned();
            let is_known = appliance.call(move |Appliance { pools, .. }| {
                name.is_some_and(|name| !pools.named(&name).is_empty())
                    || !pools.entries.values().any(|entry| entry.is_opening())
            });
            if is_known.await {
                break;
            }
            tokio::time::sleep(OPENING_POLL).await;
        }
    };
    let outcome = tokio::time::timeout(OPENING_TIMEOUT, wait).await;
    outcome.map_err(|_| ApiError::unavailable("a pool is still opening; try again"))
}

/// One that is being taken has no data yet.
fn find<'a>(
    appliance: &'a Appliance,
    name: &Name,
) -> ApiResult<(&'a StoreId, &'a SnapshotRecord, Option<&'a StoredSnapshot>)> {
    match (appliance.pools.snapshot(name), appliance.pools.creating.get(name)) {
        (Ok((id, stored)), _) => Ok((id, &stored.record, Some(stored))),
        (Err(_), Some((id, record))) => Ok((id, record, None)),
        (Err(error), None) => Err(error.into()),
    }
}

fn known_name(text: &str) -> ApiResult<Name> {
    text.parse().map_err(|_| PoolError::Missing("snapshot", text.to_owned()).into())
}

impl Kind for Snapshot {
    type Status = SnapshotStatus;
    const NOUN: &str = "snapshot";
    const CREATION: &str = "Take a snapshot. It holds every write that was acknowledged before the request";
    const CHANGE: &str = "Set a snapshot's labels";
    const READ_ONLY: &[&str] =
        &["pool", "state", "size", "allocated", "block_size", "created", "pause_seconds", "stored_at"];
    const CHANGEABLE: Option<&[&str]> = Some(&["labels"]);
    const FILTERS: &[&str] = &["volume", "pool"];
    const HAS_STEPS: bool = true;

    async fn refresh(appliance: &Handle, name: Option<&str>) -> ApiResult<()> {
        let name = name.and_then(|name| name.parse::<Name>().ok());
        await_pools(appliance, name.as_ref()).await
    }

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)> {
        let name = known_name(name)?;
        // A pool that is offline must not keep the others from taking snapshots.
        let (_, record, _) = find(appliance, &name).map_err(|error| match error.code() {
            Code::Offline => PoolError::Missing("snapshot", name.to_string()).into(),
            _ => error,
        })?;
        Ok((Self { name, volume: record.volume.clone(), labels: record.labels.clone() }, Owner::Api))
    }

    fn identity(&self, appliance: &Appliance) -> Value {
        let Ok((id, record, _)) = find(appliance, &self.name) else { return Value::Null };
        json!({ "pool": id.pool(), "identity": record.id })
    }

    fn show(appliance: &Appliance, name: &str, _: Audience) -> ApiResult<SnapshotStatus> {
        let name = known_name(name)?;
        find(appliance, &name).map(|(id, record, stored)| describe(appliance, id, &name, record, stored))
    }

    fn require_known(appliance: &Appliance, selection: &Selection) -> ApiResult<()> {
        let mut volumes = appliance.config.volumes.iter();
        let named = volumes.find(|it| selection.admits_field("volume", Some(&it.name)));
        let home = named.filter(|_| !selection.admits_field("volume", None)).map(StoreId::of);
        let is_meant = |id: &&StoreId| {
            selection.admits_field("pool", id.pool())
                && home.as_ref().is_none_or(|home| home.as_ref() == Some(id))
        };
        let Some(id) = appliance.pools.unknown().find(is_meant) else { return Ok(()) };
        let cause =
            format!("{id} is offline, so its snapshots are not known; list those of another pool or volume");
        Err(ApiError::refused(Code::Offline, cause))
    }

    fn list(appliance: &Appliance, _: Audience, selection: &Selection) -> Vec<SnapshotStatus> {
        selected(appliance, |id, record| {
            selection.admits(&record.labels)
                && selection.admits_field("volume", Some(&record.volume))
                && selection.admits_field("pool", id.pool())
        })
    }

    /// A request for a snapshot of a volume is not met by one of an earlier volume of that name.
    fn complete(self, appliance: &Appliance, old: Option<&Self>, wish: &Wish) -> ApiResult<Self> {
        let present = appliance.state.volumes.get(&self.volume).map(|saved| saved.uuid);
        if old.is_some_and(|old| old.volume == self.volume)
            && !wish.is_answer()
            && present.is_some()
            && present != Some(find(appliance, &self.name)?.1.volume_uuid)
        {
            let cause =
                format!("snapshot \"{}\" exists already, of an earlier volume of that name", self.name);
            return Err(ApiError::refused(Code::Clash, cause).at("volume"));
        }
        Ok(self)
    }

    async fn finish(change: &Change, Edit { old, new, .. }: Edit<Self>) -> ApiResult<bool> {
        match old {
            None => change.alone(new.volume.as_str(), create(change, new.clone())).await?,
            Some(_) => operations::label_snapshot(&change.appliance, new.name, new.labels).await?,
        }
        Ok(true)
    }

    async fn settle(_: &Change, _: &str) -> bool {
        true
    }
}

async fn create(change: &Change, snapshot: Snapshot) -> ApiResult<()> {
    let (name, volume) = (snapshot.name.clone(), snapshot.volume.clone());
    if let Ok(source) = change.call(move |appliance| appliance.source(&volume).cloned()).await {
        super::unfinished::await_ledger(change, &source).await?;
    }
    let (id, record, file) = change.call(move |appliance| begin(appliance, snapshot)).await?;
    let take = async {
        if let (StoreId::Beside(directory), Some(file)) = (&id, file) {
            open_beside(change, directory.clone(), file).await?;
        }
        Ok(operations::create_snapshot(&change.appliance, id, name.clone(), record).await?)
    };
    let outcome: ApiResult<()> = take.await;
    let taken = name.clone();
    change.call(move |appliance| appliance.pools.creating.remove(&taken)).await;
    outcome.inspect(|()| log::info!("the admin API took snapshot {name}"))
}

fn begin(
    appliance: &mut Appliance,
    Snapshot { name, volume, labels }: Snapshot,
) -> ApiResult<(StoreId, SnapshotRecord, Option<PathBuf>)> {
    if appliance.pools.entries.values().map(|entry| entry.counts().1).sum::<usize>() >= SNAPSHOTS_MAX {
        return Err(ApiError::refused(
            Code::NoSpace,
            format!("there may be at most {SNAPSHOTS_MAX} snapshots"),
        ));
    }
    let source = appliance.source(&volume).map_err(|error| named_in("volume", error))?;
    let (id, file) = (StoreId::of(source).expect("a source has one"), source.path.clone());
    let record = SnapshotRecord {
        id: uuid::Uuid::new_v4(),
        volume_id: appliance.pools.stored(source).map(|stored| stored.id),
        volume_uuid: appliance.state.volumes[&volume].uuid,
        volume,
        block_size: source.block_size.0,
        created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        pause_microseconds: 0,
        labels,
    };
    appliance.pools.creating.insert(name, (id.clone(), record.clone()));
    Ok((id, record, file))
}

/// What a body names, and is not there, is the request's fault: its route was found.
pub(super) fn named_in(field: &str, error: PoolError) -> ApiError {
    match error {
        PoolError::Missing(..) => ApiError::invalid(field, error),
        error => ApiError::from(error).at(field),
    }
}

async fn open_beside(change: &Change, directory: PathBuf, file: PathBuf) -> ApiResult<()> {
    off_thread(move || Directory::require_reflinks(&file))
        .await
        .map_err(|error| named_in("volume", error))?;
    let id = StoreId::Beside(directory.clone());
    let declare = move |appliance: &mut Appliance| {
        let (mut next, id) = (appliance.state.clone(), StoreId::Beside(directory.clone()));
        // Its file has just been seen, so no disk is missing: one that has been lost was deleted.
        let is_lost = appliance.pools.entries.get(&id).is_some_and(|entry| entry.is_lost);
        next.pools.directories.entry(directory).or_default().take_if(|_| is_lost);
        appliance.save_pools(next).map_err(ApiError::internal)
    };
    change.call(declare).await?;
    change
        .until(move |it| it.pools.entries.get(&id).is_some_and(|entry| !entry.is_opening() && !entry.is_lost))
        .await;
    Ok(())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Whereabouts {
    /// Needed only if two pools have a snapshot of this name.
    pool: Option<Name>,
}

/// Delete a snapshot. Its clones stay
#[utoipa::path(delete, path = "/api/v1/snapshots/{name}", params(("name" = Name, Path), Whereabouts),
    responses((status = NO_CONTENT)))]
pub async fn delete_snapshot(
    change: Change,
    Path(name): Path<String>,
    Query(Whereabouts { pool }): Query<Whereabouts>,
) -> ApiResult<StatusCode> {
    let name = known_name(&name)?;
    await_pools(&change.appliance, Some(&name)).await?;
    let work = async move {
        let delete = async {
            let asked = name.clone();
            let id = change.call(move |appliance| deletable(appliance, &asked, pool)).await?;
            operations::delete_snapshot(&change.appliance, id, name.clone()).await?;
            log::info!("the admin API removed snapshot {name}");
            Ok(())
        };
        change.in_steps(Snapshot::subject(name.as_str()), delete).await
    };
    Ok(change::status(change::at_length(work).await?.is_some(), StatusCode::NO_CONTENT))
}

fn deletable(appliance: &Appliance, name: &Name, pool: Option<Name>) -> ApiResult<StoreId> {
    let needs_it =
        |task: &&Unfinished| matches!(task, Unfinished::Rollback { snapshot, .. } if snapshot == name);
    if let Some(task) = appliance.state.unfinished.iter().find(needs_it) {
        let cause = format!("volume \"{}\" is being rolled back to it", task.volume());
        return Err(ApiError::refused(Code::InUse, cause));
    }
    let named = appliance.pools.named(name);
    if let Some((id, _)) = named.iter().find(|(id, _)| pool.is_some() && id.pool() == pool.as_ref()) {
        return Ok((*id).clone());
    }
    match appliance.pools.snapshot(name)? {
        (id, _) if pool.is_some() => Err(conflict(format!("the snapshot is in {id}")).at("pool")),
        (id, _) => Ok(id.clone()),
    }
}
