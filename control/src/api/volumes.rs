//! `/api/v1/volumes`

pub mod acceptance;
mod creation;
pub mod deletion;
mod editing;

use std::path::PathBuf;

use rocewell_config::{Backend, CephName, Labels, Name, Nguid, Size, Volume};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use uuid::Uuid;

use self::creation::create;
use self::editing::edit;
use crate::api::audience::Audience;
use crate::api::change::{self, Change};
use crate::api::chosen::Chosen;
use crate::api::extract::{Fields, from_fields};
use crate::api::kind::{self, Edit, Kind, Verb, Wish};
use crate::api::selection::Selection;
use crate::api::{ApiError, ApiResult, Code, files, pool_volumes, unfinished};
use crate::model::appliance::ownership::unavailability;
use crate::model::hazards::never_shrinks;
use crate::model::{Appliance, Owner, Resource};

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
    /// Null for no limit.
    max_iops: Option<u64>,
    /// In bytes a second. Null for no limit.
    max_bandwidth: Option<u64>,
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
        max_iops: volume.max_iops,
        max_bandwidth: volume.max_bandwidth.map(|size| size.0),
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
    const CHANGE: &str =
        "Grow a volume, set its write cache, limits or labels, or redefine one that is offline";
    const READ_ONLY: &[&str] =
        &["owner", "stored_at", "holder", "allocated", "state", "reason", "rollback_error"];
    const KEPT: &[&str] = &["pool", "block_size", "from_snapshot", "from_volume"];
    const CHANGEABLE: Option<&[&str]> =
        Some(&["size", "write_cache", "overcommit", "max_iops", "max_bandwidth", "labels"]);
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
