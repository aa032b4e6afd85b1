//! Grows a volume, or redefines it.

use rocewell_boundary::Request;
use rocewell_config::{Backend, Size, Volume};

use super::creation::{admit_file, locate, refuse_untrusted_files};
use crate::api::change::{self, Change};
use crate::api::kind::{Verb, Wish};
use crate::api::{ApiError, ApiResult, Code, unfinished};
use crate::model::hazards::never_shrinks;
use crate::model::{Appliance, Resource};
use crate::pools::operations;

pub(super) async fn edit(change: &Change, old: Volume, mut volume: Volume, wish: &Wish) -> ApiResult<bool> {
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
