//! Each change to a pool: decided on from the model, made on a thread that may block, and entered in the model.
//!
//! The caller has claimed the names that it concerns.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use rocewell_boundary::{Reply, Request, RequestError, Requester};
use rocewell_config::{Labels, Name, Size, Volume};
use rocewell_objects::blocking;
use rocewell_pools::{Charge, Cut, NewVolume, PoolError, SnapshotRecord, Source, Store, Target};
use uuid::Uuid;

use crate::handle::Handle;
use crate::model::Appliance;
use crate::model::pools::StoreId;

pub async fn off_thread<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, PoolError> + Send + 'static,
) -> Result<T, PoolError> {
    let answer = blocking::spawn(job)
        .map_err(|error| PoolError::Offline(format!("cannot start a thread: {error}")))?;
    answer.await.expect("a job that panics ends the process")
}

async fn store(appliance: &Handle, id: &StoreId) -> Result<Arc<dyn Store>, PoolError> {
    let id = id.clone();
    appliance.call(move |appliance| appliance.pools.store(&id)).await
}

fn parts(target: Target) -> (String, Vec<OwnedFd>) {
    match target {
        Target::File(file) => (String::new(), vec![file]),
        Target::Image(name) => (name, Vec::new()),
    }
}

fn restarted() -> PoolError {
    PoolError::Dataplane("the dataplane has been restarted; try again".into())
}

/// A volume that is served, as the source of a snapshot or a clone.
struct Served {
    name: Name,
    file: Option<PathBuf>,
    requester: Arc<Requester>,
}

impl Served {
    fn new(appliance: &Appliance, volume: &Volume) -> Self {
        Self { name: volume.name.clone(), file: volume.path.clone(), requester: appliance.requester.clone() }
    }

    fn take(&self, target: Target) -> Result<Cut, PoolError> {
        let (name, descriptors) = parts(target);
        match self
            .requester
            .submit(Request::Snapshot { volume: self.name.to_string(), name }, descriptors)
            .recv()
        {
            Ok(Ok(Reply::Snapshot { size, pause })) => Ok(Cut { size, pause }),
            Ok(Err(cause)) => {
                Err(PoolError::Dataplane(format!("cannot take a snapshot of \"{}\": {cause}", self.name)))
            }
            _ => Err(restarted()),
        }
    }
}

enum Origin {
    Snapshot(Name, Arc<dyn Store>),
    Volume(Served),
}

/// What a clone is made from.
pub struct Parent {
    pub store: StoreId,
    pub size: Size,
    pub block_size: Size,
}

pub fn parent(appliance: &Appliance, volume: &Volume) -> Result<Option<Parent>, PoolError> {
    if let Some(name) = &volume.from_snapshot {
        let (store, it) = appliance.pools.snapshot(name)?;
        return Ok(Some(Parent {
            store: store.clone(),
            size: Size(it.size),
            block_size: Size(it.record.block_size),
        }));
    }
    let Some(name) = &volume.from_volume else { return Ok(None) };
    let source = appliance.source(name)?;
    let found = StoreId::of(source).zip(appliance.open_size(source));
    Ok(found.map(|(store, size)| Parent { store, size: Size(size), block_size: source.block_size }))
}

/// The size to make it with, and what from.
fn plan(appliance: &Appliance, volume: &Volume) -> Result<(u64, Option<Origin>), PoolError> {
    let Some(parent) = parent(appliance, volume)? else {
        let cause = "its pool holds no volume of that name; give a size to have one made";
        return volume.size.map(|size| (size.0, None)).ok_or(PoolError::Mismatch(cause.into()));
    };
    if parent.block_size != volume.block_size {
        return Err(PoolError::Mismatch(format!(
            "a clone has its source's block_size, {}",
            parent.block_size.0
        )));
    }
    if volume.size.is_some_and(|size| size < parent.size) {
        return Err(PoolError::Mismatch(format!("a clone has at least its source's size, {}", parent.size)));
    }
    if volume.image.is_some() && StoreId::of(volume).as_ref() != Some(&parent.store) {
        let cause = format!("a clone shares its source's blocks, and those are in {}", parent.store);
        return Err(PoolError::Unsupported { cause, cure: "make it in the source's pool" });
    }
    let origin = match (&volume.from_snapshot, &volume.from_volume) {
        (Some(name), _) => Origin::Snapshot(name.clone(), appliance.pools.store(&parent.store)?),
        (_, name) => {
            Origin::Volume(Served::new(appliance, appliance.source(name.as_ref().expect("it has a parent"))?))
        }
    };
    Ok((volume.size.unwrap_or(parent.size).0, Some(origin)))
}

/// Makes a pool's volume, or grows it, unless its pool holds it with its size.
pub async fn provide(appliance: &Handle, volume: Volume) -> Result<(), PoolError> {
    let (Some(pool), name, block_size) = (volume.placed_in.clone(), volume.name.clone(), volume.block_size.0)
    else {
        return Ok(());
    };
    let (store, wanted) =
        (store(appliance, &StoreId::Pool(pool.clone())).await?, volume.size.map(|size| size.0));
    let decide = move |appliance: &mut Appliance| {
        let present = appliance.pools.stored(&volume).map(|stored| stored.size);
        if present.is_none() && appliance.is_established(&volume) {
            return Err(PoolError::Missing("data in the pool for volume", volume.name.to_string()));
        }
        let plan = present.is_none().then(|| plan(appliance, &volume)).transpose()?;
        Ok::<_, PoolError>((present, plan, appliance.overcommits(&volume)))
    };
    let (present, plan, overcommit) = appliance.call(decide).await?;
    if plan.is_none() && wanted <= present {
        return Ok(());
    }
    let made = name.clone();
    let stored = off_thread(move || {
        let Some((size, origin)) = plan else {
            return store.grow_volume(&made, wanted.unwrap_or(0), overcommit);
        };
        let take;
        let source = match &origin {
            None => None,
            Some(Origin::Snapshot(name, home)) => Some(Source::Snapshot(name, home.open_snapshot(name)?)),
            Some(Origin::Volume(source)) => {
                take = move |target| source.take(target);
                Some(Source::Volume(&source.name, source.file.as_deref(), &take))
            }
        };
        store.create_volume(NewVolume { name: &made, size, block_size, source }, overcommit)
    });
    let stored = stored.await?;
    let enter = move |appliance: &mut Appliance| {
        appliance.pools.set_volume(&pool, &name, Some(stored));
        appliance.review_volume(&name);
    };
    appliance.call(enter).await;
    Ok(())
}

/// Sets space aside for a plain file that is to have `size`, until the ledger has the file itself.
pub async fn admit_file(appliance: &Handle, volume: Volume) -> Result<Option<Charge>, PoolError> {
    let Volume { path: Some(path), size: Some(size), overcommit: false, placed_in: None, .. } =
        volume.clone()
    else {
        return Ok(None);
    };
    let look = move |it: &mut Appliance| {
        let more = size.0.saturating_sub(it.open_size(&volume).unwrap_or(0));
        (more > 0 && !it.config.pools.is_empty()).then(|| (it.pools.ledger.clone(), more))
    };
    let Some((ledger, more)) = appliance.call(look).await else { return Ok(None) };
    off_thread(move || ledger.admit_file(&path, more)).await
}

pub async fn check_deletion(appliance: &Handle, pool: Name, name: Name) -> Result<(), PoolError> {
    let store = store(appliance, &StoreId::Pool(pool)).await?;
    off_thread(move || store.check_deletion(&name)).await
}

/// Unless another volume than `id` has that name by now.
pub async fn delete_volume(
    appliance: &Handle,
    pool: Name,
    name: Name,
    id: Option<Uuid>,
) -> Result<(), PoolError> {
    let (store, deleted) = (store(appliance, &StoreId::Pool(pool.clone())).await?, name.clone());
    let asked = (pool.clone(), name.clone());
    if appliance
        .call(move |it| it.pools.held(&asked.0, &asked.1).is_some_and(|held| Some(held.id) != id))
        .await
    {
        return Ok(());
    }
    off_thread(move || store.delete_volume(&deleted)).await?;
    appliance.call(move |appliance| appliance.pools.set_volume(&pool, &name, None)).await;
    Ok(())
}

pub async fn create_snapshot(
    appliance: &Handle,
    id: StoreId,
    name: Name,
    record: SnapshotRecord,
) -> Result<(), PoolError> {
    let (store, volume, made) = (store(appliance, &id).await?, record.volume.clone(), name.clone());
    let (source, overcommit) = appliance
        .call(move |it| it.source(&volume).map(|volume| (Served::new(it, volume), it.overcommits(volume))))
        .await?;
    let create = move || {
        store.create_snapshot(
            &made,
            record,
            source.file.as_deref(),
            &|target| source.take(target),
            overcommit,
        )
    };
    let snapshot = off_thread(create).await?;
    appliance.call(move |appliance| appliance.pools.set_snapshot(&id, &name, Some(snapshot))).await;
    Ok(())
}

pub async fn label_snapshot(appliance: &Handle, name: Name, labels: Labels) -> Result<(), PoolError> {
    let asked = name.clone();
    let (id, mut snapshot) =
        appliance.call(move |it| it.pools.snapshot(&asked).map(|(id, it)| (id.clone(), it.clone()))).await?;
    if snapshot.record.labels != labels {
        let (store, labelled) = (store(appliance, &id).await?, name.clone());
        snapshot.record.labels = labels.clone();
        off_thread(move || store.label_snapshot(&labelled, labels)).await?;
        appliance.call(move |appliance| appliance.pools.set_snapshot(&id, &name, Some(snapshot))).await;
    }
    Ok(())
}

pub async fn delete_snapshot(appliance: &Handle, id: StoreId, name: Name) -> Result<(), PoolError> {
    let (store, deleted) = (store(appliance, &id).await?, name.clone());
    off_thread(move || store.delete_snapshot(&deleted)).await?;
    let enter = move |appliance: &mut Appliance| {
        appliance.pools.set_snapshot(&id, &name, None);
        let entry = appliance.pools.entries.get(&id).filter(|entry| entry.is_empty());
        entry.into_iter().for_each(|entry| (entry.wake)());
    };
    appliance.call(enter).await;
    Ok(())
}

/// Whether a rollback can begin, as far as the store knows.
pub async fn check_rollback(
    appliance: &Handle,
    id: &StoreId,
    volume: Name,
    snapshot: Name,
) -> Result<(), PoolError> {
    let store = store(appliance, id).await?;
    off_thread(move || store.open_snapshot(&snapshot).and_then(|_| store.check_rollback(&volume))).await
}

/// `rollback` is the same for every attempt.
///
/// Only the first may begin that of an image: since then, another gateway may have taken writes.
pub async fn roll_back(
    appliance: &Handle,
    volume: &Volume,
    snapshot: Name,
    rollback: Uuid,
    is_first: bool,
) -> Result<(), PoolError> {
    let id =
        StoreId::of(volume).ok_or(PoolError::Mismatch("the volume has been given another backend".into()))?;
    let store = store(appliance, &id).await?;
    let (snapshot, descriptors) = match is_first || volume.image.is_none() {
        true => match off_thread(move || store.open_snapshot(&snapshot)).await? {
            Target::File(file) => (None, vec![file]),
            Target::Image(name) => (Some(name), Vec::new()),
        },
        false => (None, Vec::new()),
    };
    let request = Request::Rollback { volume: volume.name.to_string(), snapshot, id: rollback };
    match appliance.call(|appliance| appliance.requester.submit(request, descriptors)).await.await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(RequestError::NotBegun(cause))) => Err(PoolError::NotBegun(cause)),
        Ok(Err(cause)) => Err(PoolError::Dataplane(cause.to_string())),
        Err(_) => Err(restarted()),
    }
}
