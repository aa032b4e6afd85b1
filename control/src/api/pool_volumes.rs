//! What a request for a volume in a pool may leave out, and what refuses it before anything is saved.

use rocewell_config::{Backend, Volume};

use super::kind::Wish;
use super::snapshots::named_in;
use super::{ApiError, ApiResult, Code};
use crate::model::pools::StoreId;
use crate::model::{Appliance, Resource};
use crate::pools::operations;

/// With what the request has left out. A repeat has what the first request was given, even if its source has gone.
pub fn completed(appliance: &Appliance, mut volume: Volume, wish: &Wish) -> ApiResult<Volume> {
    let has_block_size = wish.fields.get("block_size").is_some_and(|given| !given.is_null());
    if volume.backend != Backend::Pool || volume.path.is_some() || volume.image.is_some() {
        return Ok(volume);
    }
    // An answer describes the data that its pool holds, if it holds any of that size.
    let held =
        appliance.config.pool_of(&volume).and_then(|pool| appliance.pools.held(&pool.name, &volume.name));
    if wish.is_answer() && held.is_some_and(|held| volume.size.is_none_or(|size| size.0 == held.size)) {
        return Ok(Volume { size: None, ..volume });
    }
    let field = if volume.from_snapshot.is_some() { "from_snapshot" } else { "from_volume" };
    let (pool, size, block_size) = match Volume::find(&appliance.config, volume.name.as_str()) {
        Some(same) => (same.placed_in.clone(), same.size, Some(same.block_size)),
        None => match operations::parent(appliance, &volume).map_err(|error| named_in(field, error))? {
            Some(parent) => (parent.store.pool().cloned(), Some(parent.size), Some(parent.block_size)),
            None => (None, None, None),
        },
    };
    let pool = match (&volume.pool, pool, &appliance.config.pools[..]) {
        (Some(asked), ..) => asked.clone(),
        (None, Some(pool), _) => (&pool).into(),
        (None, None, [only]) => (&only.name).into(),
        (None, None, []) => {
            let cause = "there is no pool; create one for the volume, or give it a backend";
            return Err(ApiError::invalid("backend", cause));
        }
        (None, None, _) => return Err(ApiError::invalid("pool", "there are several pools; name one")),
    };
    let held = pool.as_str().parse().ok().and_then(|pool| appliance.pools.held(&pool, &volume.name));
    if !has_block_size {
        let held = held.map(|held| rocewell_config::Size(held.block_size));
        volume.block_size = block_size.or(held).unwrap_or(volume.block_size);
    }
    if volume.from_snapshot.is_some() || volume.from_volume.is_some() {
        volume.size = volume.size.or(size);
    }
    Ok(Volume { pool: Some(pool), ..volume })
}

/// Whether its pool holds it already. With a size it must be new, and without one it must not be.
pub fn is_held(appliance: &Appliance, volume: &Volume) -> ApiResult<bool> {
    let Some(pool) = appliance.config.pool_of(volume) else { return Ok(false) };
    appliance
        .pools
        .store(&StoreId::Pool(pool.name.clone()))
        .map_err(|error| ApiError::from(error).at("pool"))?;
    match (appliance.pools.held(&pool.name, &volume.name), volume.size) {
        (None, Some(_)) => Ok(false),
        (None, None) => Err(ApiError::invalid("size", "give a size to have the volume made")),
        (Some(held), None) if held.block_size == volume.block_size.0 => Ok(true),
        (Some(held), None) => {
            let cause = format!("the pool holds it with blocks of {} bytes", held.block_size);
            Err(ApiError::refused(Code::Clash, cause).at("block_size"))
        }
        (Some(_), Some(_)) => {
            let cause = format!(
                "pool \"{}\" holds a volume of that name already; choose another, or leave the size out to serve it",
                pool.name
            );
            Err(ApiError::refused(Code::Clash, cause).at("name"))
        }
    }
}
