//! `/api/v1/volumes`

use std::path::PathBuf;

use axum::http::StatusCode;
use rocewell_boundary::{Request, VolumeState};
use rocewell_config::{Backend, CephName, Labels, Name, Nguid, Size, Volume};
use rocewell_pools::{Charge, PoolError};
use rocewell_volume::Shortfall;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::audience::Audience;
use super::change::{self, Change, Unbegun, conflict};
use super::chosen::Chosen;
use super::extract::{Fields, Path, Query, from_fields};
use super::files::{self, DataPath};
use super::kind::{self, Edit, Kind, Verb, Wish};
use super::resources::Shown;
use super::selection::Selection;
use super::unfinished::{self, FAILURE_GRACE};
use super::{ApiError, ApiResult, Code, pool_volumes};
use crate::model::appliance::ownership::unavailability;
use crate::model::appliance::{AcceptError, Appliance};
use crate::model::hazards::never_shrinks;
use crate::model::state::Unfinished;
use crate::model::{Owner, Resource, identity};
use crate::pools::operations;

#[derive(Serialize, ToSchema)]
pub struct VolumeStatus {
    name: Name,
    owner: Owner,
    /// `pool` for a pool's volume.
    backend: Backend,
    /// One of the appliance's pools. For `rbd`, Ceph's.
    #[schema(value_type = Option<String>)]
    pool: Option<CephName>,
    from_snapshot: Option<Name>,
    from_volume: Option<Name>,
    /// The file or the image that a pool keeps it in.
    stored_at: Option<String>,
    #[schema(value_type = Option<String>)]
    path: Option<PathBuf>,
    #[schema(value_type = Option<String>)]
    preload: Option<PathBuf>,
    /// For `rbd`, as `pool/image`.
    image: Option<String>,
    #[schema(value_type = Option<String>)]
    ceph_config: Option<PathBuf>,
    #[schema(value_type = Option<String>)]
    ceph_user: Option<CephName>,
    /// Who has that image's lock, if anybody does.
    holder: Option<String>,
    /// In bytes, once it is open.
    size: Option<u64>,
    /// The bytes that it holds, whether or not it shares them. Null for a device, and for an image outside a pool.
    allocated: Option<u64>,
    block_size: u64,
    read_only: bool,
    write_cache: bool,
    overcommit: bool,
    /// `opening`, `online`, `offline` or `rolling-back`. A volume in Ceph can be `standby` or `stalled` too.
    state: &'static str,
    /// Why it is not online.
    reason: Option<String>,
    /// Why the latest rollback was given up before it had changed anything, if it was.
    rollback_error: Option<String>,
    uuid: Option<Uuid>,
    nguid: Option<Nguid>,
    labels: Labels,
    chosen: Chosen,
}

pub fn all(appliance: &Appliance) -> Vec<VolumeStatus> {
    appliance.config.volumes.iter().map(|volume| describe(appliance, volume)).collect()
}

fn describe(appliance: &Appliance, volume: &Volume) -> VolumeStatus {
    let saved = appliance.state.volumes.get(&volume.name);
    let ownership = appliance.ownership(volume.name.as_str());
    let word = if appliance.is_withheld(&volume.name) { "rolling-back" } else { "offline" };
    let offline = appliance.offline.get(&volume.name).map(|it| (word, it.to_string()));
    let (stated, place) = (volume.stated(), volume.path.as_ref().map(|path| path.display().to_string()));
    let (state, reason) = offline.or_else(|| ownership.and_then(unavailability)).unzip();
    let (size, uuid, nguid) =
        (appliance.open_size(volume), saved.map(|it| it.uuid), saved.map(|it| it.nguid));
    VolumeStatus {
        chosen: Chosen::default().with("size", size, volume.size).with("uuid", uuid, volume.uuid).with(
            "nguid",
            nguid,
            volume.nguid,
        ),
        name: volume.name.clone(),
        owner: volume.owner(&appliance.file),
        backend: stated.backend,
        stored_at: place.or(volume.image_spec()).filter(|_| volume.placed_in.is_some()),
        image: stated.image_spec(),
        pool: stated.pool,
        from_snapshot: stated.from_snapshot,
        from_volume: stated.from_volume,
        path: stated.path,
        preload: stated.preload,
        ceph_config: stated.ceph_config,
        ceph_user: stated.ceph_user,
        labels: stated.labels,
        allocated: appliance.allocated(volume),
        holder: ownership.and_then(|ownership| ownership.holder.clone()),
        size,
        block_size: volume.block_size.0,
        read_only: volume.read_only,
        write_cache: volume.write_cache,
        overcommit: volume.overcommit,
        state: state.unwrap_or(if appliance.is_serving(volume) { "online" } else { "opening" }),
        reason,
        rollback_error: appliance.pools.abandoned.get(&volume.name).cloned(),
        uuid,
        nguid,
    }
}

impl Kind for Volume {
    type Status = VolumeStatus;
    const NOUN: &str = "volume";
    const CREATION: &str = "Create a volume";
    const CHANGE: &str = "Grow a volume, set its write cache or its labels, or redefine one that is offline";
    const READ_ONLY: &[&str] = &["owner", "stored_at", "holder", "allocated", "state", "reason", "rollback_error"];
    const KEPT: &[&str] = &["pool", "block_size", "from_snapshot", "from_volume"];
    const CHANGEABLE: Option<&[&str]> = Some(&["size", "write_cache", "overcommit", "labels"]);
    const IS_REDEFINABLE: bool = true;
    const HAS_STEPS: bool = true;

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config::<Self>(appliance, name).map(|(volume, owner)| (volume.stated(), owner))
    }

    fn identity(&self, appliance: &Appliance) -> Value {
        let Some(saved) = appliance.state.volumes.get(&self.name) else { return Value::Null };
        json!({ "uuid": saved.uuid, "store": saved.fingerprint, "size": self.size.or(saved.size.map(Size)) })
    }

    fn show(appliance: &Appliance, name: &str, _: Audience) -> ApiResult<VolumeStatus> {
        Ok(describe(appliance, change::find(appliance, name)?))
    }

    fn list(appliance: &Appliance, _: Audience, selection: &Selection) -> Vec<VolumeStatus> {
        let wanted = appliance.config.volumes.iter().filter(|volume| selection.admits(&volume.labels));
        wanted.map(|volume| describe(appliance, volume)).collect()
    }

    fn parse(mut fields: Fields) -> ApiResult<Self> {
        fields.retain(|key, value| !value.is_null() || !["backend", "block_size"].contains(&key.as_str()));
        // An answer gives `pool/image`.
        let spec = fields.get("image").and_then(Value::as_str).and_then(|it| it.split_once('/'));
        if let Some((pool, image)) = spec.map(|(pool, image)| (json!(pool), json!(image)))
            && fields.get("pool").is_none_or(|given| given.is_null() || *given == pool)
        {
            fields.extend([("pool".to_owned(), pool), ("image".to_owned(), image)]);
        }
        from_fields(fields)
    }

    fn complete(self, appliance: &Appliance, old: Option<&Self>, wish: &Wish) -> ApiResult<Self> {
        let mut new = pool_volumes::completed(appliance, self, wish)?;
        let Some(old) = old else { return Ok(new) };
        let saved = appliance.state.volumes.get(&old.name);
        new.size = new.size.filter(|size| Some(*size) != present_size(appliance, old)).or(old.size);
        new.uuid = new.uuid.filter(|uuid| Some(*uuid) != saved.map(|it| it.uuid)).or(old.uuid);
        new.nguid = new.nguid.filter(|nguid| Some(*nguid) != saved.map(|it| it.nguid)).or(old.nguid);
        if files::is_same(&appliance.config, new.path.as_deref(), old.path.as_deref()) {
            new.path.clone_from(&old.path);
        }
        if (new.ceph_config(), new.ceph_user()) == (old.ceph_config(), old.ceph_user()) {
            (new.ceph_config, new.ceph_user) = (old.ceph_config.clone(), old.ceph_user.clone());
        }
        Ok(new)
    }

    fn save(appliance: &mut Appliance, Edit { old, new, wish }: &Edit<Self>) -> ApiResult<()> {
        let old = old.as_ref().filter(|old| wish.verb == Verb::Put && new.size != old.size);
        match old.and_then(|old| present_size(appliance, old)).filter(|size| new.size < Some(*size)) {
            Some(size) => Err(ApiError::refused(Code::Clash, never_shrinks(size)).at("size")),
            None => Ok(()),
        }
    }

    async fn finish(change: &Change, Edit { old, new, wish }: Edit<Self>) -> ApiResult<bool> {
        match (old, new.from_volume.clone().filter(|source| *source != new.name)) {
            (Some(old), _) => edit(change, old, new, &wish).await,
            (None, Some(source)) => change.alone(source.as_str(), create(change, new, &wish)).await,
            (None, None) => create(change, new, &wish).await,
        }
    }

    async fn settle(change: &Change, name: &str) -> bool {
        let Ok(name) = name.parse::<Name>() else { return true };
        unfinished::await_opening(change, &name).await
    }
}

fn present_size(appliance: &Appliance, volume: &Volume) -> Option<Size> {
    let saved = || appliance.state.volumes.get(&volume.name)?.size;
    appliance.open_size(volume).or_else(saved).map(Size)
}

async fn create(change: &Change, mut volume: Volume, wish: &Wish) -> ApiResult<bool> {
    refuse_untrusted_files(change, &volume).await?;
    let has_file = locate(change, &mut volume).await?;
    if let Some(path) = volume.path.clone().filter(|_| has_file && wish.is_answer()) {
        // An answer describes the data that is there.
        let place = change.call(move |appliance| DataPath::new(&appliance.config, &path)).await?;
        let length = place.with_place(|place| place.examine()).await?.ok().map(|facts| Size(facts.length));
        volume.size.take_if(|size| Some(*size) == length);
    }
    let _charge = if has_file { None } else { admit_file(change, volume.clone()).await? };
    let task = change.call(move |appliance| add(appliance, volume, has_file)).await?;
    unfinished::finish(change, task).await
}

/// The dataplane's own check knows nothing of what pools have set aside.
async fn admit_file(change: &Change, volume: Volume) -> ApiResult<Option<Charge>> {
    operations::admit_file(&change.appliance, volume).await.map_err(|error| match error {
        PoolError::NoSpace { .. } => {
            ApiError::invalid("size", format!("on its filesystem, {error}; {}", Shortfall::CURE))
                .coded(Code::NoSpace)
        }
        error => error.into(),
    })
}

/// A preloaded image would show any file of the machine to hosts.
async fn refuse_untrusted_files(change: &Change, volume: &Volume) -> ApiResult<()> {
    if volume.preload.is_some() {
        return Err(ApiError::invalid("preload", "only the config file may name an image to preload"));
    }
    let path = volume.ceph_config.clone();
    change.call(move |appliance| files::require_trusted(appliance, path.as_deref())).await
}

/// Makes a file volume's path absolute, and says whether its file exists.
async fn locate(change: &Change, volume: &mut Volume) -> ApiResult<bool> {
    let Some(path) = volume.path.clone().filter(|_| volume.backend == Backend::File) else {
        return Ok(false);
    };
    let place = change.call(move |appliance| DataPath::new(&appliance.config, &path)).await?;
    let exists = place.examine(&change.appliance).await?;
    if !exists && volume.size.is_none() {
        let cause = format!("{:?} does not exist; give a size to have it made", place.path);
        return Err(ApiError::invalid("size", cause));
    }
    volume.path = Some(place.path);
    Ok(exists)
}

fn add(appliance: &mut Appliance, volume: Volume, has_file: bool) -> ApiResult<Unfinished> {
    change::require_new(appliance, &volume)?;
    if appliance.holds(&volume.name) {
        let cause =
            "the content of an earlier volume of that name is still held; `rocewell reload --force` frees it";
        return Err(ApiError::refused(Code::Clash, cause).at("name"));
    }
    if appliance.state.unfinished.iter().any(|task| task.deletes_data_of(&volume.name)) {
        let cause = "a volume of that name is being deleted; try again when it is gone";
        return Err(ApiError::refused(Code::Busy, cause).at("name"));
    }
    if appliance.state.unfinished.iter().any(|task| task.deletes_file(volume.path.as_ref())) {
        let cause = "that file is being deleted; try again when it is gone";
        return Err(ApiError::invalid("path", cause).coded(Code::Busy));
    }
    identity::refuse_taken(&appliance.config, &volume, &appliance.state)
        .map_err(|cause| ApiError::refused(Code::Clash, cause).at("uuid"))?;
    if let Some(path) = volume.path.as_ref().filter(|_| has_file && volume.size.is_some()) {
        change::dry_run(appliance, volume.clone())?;
        let cause =
            format!("{path:?} exists already; choose another path, or leave the size out to serve its data");
        return Err(ApiError::refused(Code::Clash, cause).at("path"));
    }
    let exists = pool_volumes::is_held(appliance, &volume)? || has_file;
    if appliance.rollback_of(&volume.name).is_some() && !exists {
        let cause = "a volume of that name is still to be rolled back; declare it again";
        return Err(ApiError::refused(Code::Clash, cause).at("name"));
    }
    let mut next = appliance.state.clone();
    let forgotten = if exists { None } else { next.volumes.remove(&volume.name) };
    let task = Unfinished::Creation { volume: volume.name.clone(), forgotten };
    next.unfinished.push(task.clone());
    change::put(appliance, volume, next).map(|()| task)
}

async fn edit(change: &Change, old: Volume, mut volume: Volume, wish: &Wish) -> ApiResult<bool> {
    let is_patched = |field| wish.verb == Verb::Patch && wish.has(field);
    let (sets_path, sets_size) = (is_patched("path"), is_patched("size") || volume.size != old.size);
    for (field, differs) in [
        ("from_snapshot", old.from_snapshot != volume.from_snapshot),
        ("from_volume", old.from_volume != volume.from_volume),
    ] {
        if differs {
            return Err(ApiError::refused(Code::Clash, "what a volume was made from cannot change").at(field));
        }
    }
    refuse_untrusted_files(change, &volume).await?;
    if sets_path {
        locate(change, &mut volume).await?;
    }
    let new_size = volume.size.filter(|_| sets_size);
    if let Some(size) = new_size {
        // An image keeps its size itself.
        volume.size.take_if(|_| volume.backend == Backend::Rbd);
        grow(change, volume.clone(), size).await?;
    }
    let name = volume.name.clone();
    let outcome = change.call(|appliance| change::put(appliance, volume, appliance.state.clone())).await;
    outcome.map_err(|error| match new_size {
        Some(size) => error.despite(format_args!("the volume now has {size}")),
        None => error,
    })?;
    Ok(unfinished::await_opening(change, &name).await)
}

/// The store grows before the new size is saved, as only the saving could be undone.
async fn grow(change: &Change, volume: Volume, size: Size) -> ApiResult<()> {
    let name = volume.id();
    let check = move |appliance: &mut Appliance| {
        change::dry_run(appliance, volume.clone())?;
        match appliance.open_size(&volume).filter(|_| appliance.is_serving(&volume)) {
            None => Err(ApiError::refused(Code::Offline, "only a volume that is online can grow").at("size")),
            Some(now) if size.0 < now => Err(ApiError::invalid("size", never_shrinks(Size(now)))),
            Some(_) => Ok(Volume {
                size: Some(size),
                overcommit: volume.overcommit,
                ..change::own(appliance, &volume.id())?
            }),
        }
    };
    let grown = change.call(check).await?;
    let late = || ApiError::unavailable("the volume may yet grow; ask again").at("size");
    if grown.placed_in.is_some() {
        unfinished::await_ledger(change, &grown).await?;
        operations::provide(&change.appliance, grown.clone())
            .await
            .map_err(|error| ApiError::from(error).at("size"))?;
        let has_followed = move |appliance: &mut Appliance| appliance.open_size(&grown) >= Some(size.0);
        return change.until(has_followed).await.then_some(()).ok_or_else(late);
    }
    let _charge = admit_file(change, grown.clone()).await?;
    match change.ask(Request::Grow { volume: name, size: size.0, overcommit: grown.overcommit }).await {
        Some(Ok(_)) => Ok(()),
        Some(Err(cause)) => {
            Err(ApiError::invalid("size", format!("the volume cannot grow: {cause}")).or_no_space())
        }
        None => Err(late()),
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Deletion {
    /// Delete its file too.
    #[serde(default)]
    delete_file: bool,
    /// Of a pool's volume: only stop serving it, and leave its data in the pool.
    #[serde(default)]
    keep_data: bool,
}

/// Delete a volume that is in no export. A pool's volume loses its data. Any other's file stays, unless asked
#[utoipa::path(delete, path = "/api/v1/volumes/{name}", params(("name" = Name, Path), Deletion),
    responses((status = NO_CONTENT)))]
pub async fn delete_volume(
    change: Change,
    Path(name): Path<String>,
    Query(asked): Query<Deletion>,
) -> ApiResult<StatusCode> {
    if asked.delete_file && asked.keep_data {
        return Err(ApiError::invalid("keep_data", "that contradicts delete_file"));
    }
    let work =
        async move { change.in_steps(Volume::subject(&name), delete(&change, name.clone(), asked)).await };
    Ok(change::status(change::at_length(work).await?.unwrap_or(false), StatusCode::NO_CONTENT))
}

async fn delete(change: &Change, name: String, asked: Deletion) -> ApiResult<bool> {
    let file = if asked.delete_file { file_to_delete(change, name.clone()).await? } else { None };
    let id = name.clone();
    if let Volume { name, placed_in: Some(pool), .. } = change.call(move |it| deletable(it, &id)).await?
        && !asked.keep_data
    {
        operations::check_deletion(&change.appliance, pool, name).await.map_err(|error| match error {
            PoolError::Offline(_) => ApiError::refused(
                Code::Offline,
                format!("{error}; or use `keep_data`, to only stop serving the volume"),
            ),
            error => error.into(),
        })?;
    }
    let remove = move |appliance: &mut Appliance| {
        let (mut next, found) = (appliance.state.clone(), deletable(appliance, &name)?);
        if asked.keep_data && !found.backend.is_persistent() {
            return Err(ApiError::invalid(
                "keep_data",
                format!("a {} volume's data cannot be kept", found.backend),
            ));
        }
        let (volume, pool) = (found.name, found.placed_in.filter(|_| !asked.keep_data));
        let deletes_data = asked.delete_file || pool.is_some();
        if !deletes_data && appliance.deleted_file(&name).is_some() {
            let cause = "its deleted file could then not be rescued; add --delete-file to let that go";
            return Err(conflict(cause).at("delete_file"));
        } else if !deletes_data && appliance.is_withheld(&volume) {
            return Err(ApiError::refused(
                Code::Busy,
                "its data is half rolled back; let that finish, or delete the data too",
            ));
        }
        // Its snapshots know it by its identity.
        if !asked.keep_data {
            next.volumes.remove(&volume);
        }
        next.unfinished
            .retain(|task| *task.volume() != volume || matches!(task, Unfinished::Deletion { .. }));
        let id = pool.as_ref().and_then(|pool| appliance.pools.held(pool, &volume)).map(|held| held.id);
        let task = Unfinished::Deletion { volume, file, pool, id };
        next.unfinished.push(task.clone());
        appliance.remove::<Volume>(&name, next)?;
        Ok(task)
    };
    unfinished::finish(change, change.call(remove).await?).await
}

fn deletable(appliance: &Appliance, name: &str) -> ApiResult<Volume> {
    let volume: Volume = change::own(appliance, name)?;
    let mut exports = appliance.config.exports.iter();
    match exports.find(|export| export.volumes.iter().any(|each| each.name == volume.name)) {
        Some(export) => {
            let cause = format!("the volume is in export \"{}\"; take it out of that first", export.name);
            Err(ApiError::refused(Code::InUse, cause))
        }
        None => Ok(volume),
    }
}

/// The volume's file and its fingerprint, if it has one. Any other file in its place is refused.
async fn file_to_delete(change: &Change, name: String) -> ApiResult<Option<(PathBuf, String)>> {
    let id = name.clone();
    let is_deleted = change.call(move |appliance| appliance.deleted_file(&id).is_some()).await;
    let look = move |appliance: &mut Appliance| {
        let volume = deletable(appliance, &name)?;
        let place = volume.stated().path.map(|path| DataPath::new(&appliance.config, &path)).transpose()?;
        let fingerprint = appliance.state.volumes.get(&volume.name).map(|saved| saved.fingerprint.clone());
        Ok::<_, ApiError>(place.map(|place| (place, fingerprint.unwrap_or_default())))
    };
    let Some((place, fingerprint)) = change.call(look).await? else { return Ok(None) };
    let expected = fingerprint.clone();
    match place.with_place(move |place| place.verify(&expected)).await? {
        Ok(()) => Ok(Some((place.path, fingerprint))),
        Err(error) if files::is_absent(&error) => Ok(None),
        // Its own file is the deleted one, which goes with it.
        Err(_) if is_deleted => Ok(None),
        Err(error) => Err(ApiError::refused(Code::Clash, error).at("delete_file")),
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Acceptance {
    /// Its file or device is a true copy of the last one, so hosts may go on as they were.
    #[serde(default)]
    keep_identity: bool,
}

/// Serve an offline volume as it is now, under a new identity unless its `uuid`, `nguid` or RBD image fixes one
#[utoipa::path(post, path = "/api/v1/volumes/{name}/accept", params(("name" = Name, Path), Acceptance),
    responses((status = OK, body = VolumeStatus)))]
pub async fn accept_volume(
    Unbegun(change): Unbegun,
    Path(name): Path<String>,
    Query(asked): Query<Acceptance>,
) -> ApiResult<Shown<Volume>> {
    // An unknown name is refused even while there is no dataplane.
    let id = name.clone();
    if change.call(move |appliance| Volume::find(&appliance.config, &id).is_none()).await {
        return Err(ApiError::not_found(AcceptError::Unknown(name)));
    }
    let change = change.begun().await?;
    change.in_steps(Volume::subject(&name), accept(&change, name.clone(), asked.keep_identity)).await
}

async fn accept(change: &Change, name: String, keeps_identity: bool) -> ApiResult<Shown<Volume>> {
    let id = name.clone();
    let offline_file = move |appliance: &mut Appliance| {
        let volume: &Volume = change::find(appliance, &id)?;
        let is_offline_file = volume.backend == Backend::File && appliance.offline.contains_key(&volume.name);
        Ok::<_, ApiError>(is_offline_file.then(|| volume.clone()))
    };
    // The operator means the file that is there now, which may not be the one that is open.
    if let Some(volume) = change.call(offline_file).await? {
        let (reopened, opened) = (name.clone(), volume.clone());
        let is_fresh = change.ask(Request::Reopen { volume: reopened }).await.is_some()
            && change.until(move |appliance| *appliance.volume_state(&volume) != VolumeState::Opening).await;
        if !is_fresh {
            return Err(ApiError::unavailable("its store is still opening; ask again"));
        }
        change.until_at_most(FAILURE_GRACE, move |appliance| appliance.open_size(&opened).is_some()).await;
    }
    let accept = move |appliance: &mut Appliance| {
        appliance.accept(&name, keeps_identity).map_err(|cause| match cause {
            AcceptError::Unknown(_) => ApiError::not_found(cause),
            AcceptError::State(_) => ApiError::internal(cause),
            AcceptError::NotOpen(_) => ApiError::refused(Code::Offline, cause),
            AcceptError::Identity(_) => ApiError::refused(Code::Clash, cause),
            AcceptError::NotOffline => conflict(cause),
        })?;
        Shown::of(appliance, &name, Audience::Operator)
    };
    change.call(accept).await
}
