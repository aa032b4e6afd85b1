//! The rules that keep a volume's UUID and NGUID with its data.

use rocewell_boundary::{Diagnosis, StoreTraits, Truncation, VolumeState};
use rocewell_config::{Backend, Config, Name, Nguid, Volume};
use rocewell_volume::StoreFacts;
use sha2::{Digest, Sha256};
use uuid::{Builder, Uuid};

use crate::model::shared::Shared;
use crate::model::state::{SavedVolume, State};

/// What is behind a volume.
#[derive(Clone, Copy, PartialEq)]
pub struct Store<'a> {
    fingerprint: &'a str,
    /// Of a file, device or image only: nothing else can lose its end.
    size: Option<u64>,
}

impl<'a> Store<'a> {
    /// `None` unless the volume is open. A size in other blocks is from before the volume was redefined.
    pub fn of(volume: &Volume, state: &'a VolumeState) -> Option<Self> {
        let VolumeState::Open { fingerprint, size, block_size, .. } = state else { return None };
        let size = volume.backend.is_persistent().then_some(*size);
        (u64::from(*block_size) == volume.block_size.0).then_some(Self { fingerprint, size })
    }

    /// Of a file or device.
    pub fn found(volume: &Volume, facts: &'a StoreFacts) -> Self {
        let size = facts.length - facts.length % volume.block_size.0;
        Self { fingerprint: &facts.fingerprint, size: Some(size) }
    }

    fn saved(saved: &'a SavedVolume) -> Self {
        Self { fingerprint: &saved.fingerprint, size: saved.size }
    }
}

/// Why an open volume may not be served.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum IdentityError {
    #[error("its backing store has changed from {was} to {is}")]
    OtherStore { was: String, is: String },
    #[error("its block size has changed from {was} to {is}")]
    BlockSize { was: u64, is: u64 },
    #[error("its file or device was cut from {was} down to {to} bytes")]
    CutShort { was: u64, to: u64 },
    #[error("its file was cut short, and has been lengthened again")]
    Lengthened,
    #[error("it is new and has a size, but its file exists already and holds data")]
    NotNew,
    #[error("its device has no serial number and no place on a bus, so another could take its name")]
    Nameless,
    #[error(
        "its store is smaller than it was, or of another kind or block size, so it cannot be the same data"
    )]
    NotTheSame,
    #[error("its content was lost when the appliance stopped")]
    ContentLost,
    #[error("its uuid or nguid belonged to the other data of volume \"{0}\"")]
    Inherited(Name),
    /// Accepting does not overrule this.
    #[error("its uuid or nguid belongs to volume \"{0}\"; change it, or take that volume out of the config")]
    Taken(Name),
}

impl IdentityError {
    /// The objection, and what accepting the volume would do.
    pub fn explain(&self, volume: &Volume) -> Diagnosis {
        let identity = match volume.backend {
            _ if is_fixed(volume) => "the identity in the config",
            Backend::Rbd => "its image's identity",
            _ => "a new identity",
        };
        let accept =
            format!("`rocewell volume accept {}` serves it as it is now, under {identity}", volume.name);
        let cure = match self {
            Self::Taken(_) => "no two volumes may have one identity".into(),
            Self::NotNew => {
                format!("choose another path, or leave the size out to serve that data; {accept}")
            }
            Self::Nameless => {
                format!("name it by a link that stays with it, as in /dev/disk/by-id; {accept}")
            }
            Self::OtherStore { .. } if volume.backend == Backend::File => {
                format!("put the right one back, or {accept}; add --keep-identity if it is a true copy")
            }
            Self::CutShort { .. } | Self::Lengthened if volume.backend == Backend::File => {
                format!(
                    "{accept}; restore it first if you can, and add --keep-identity if it is then as it was"
                )
            }
            _ => accept,
        };
        Diagnosis::new(self, cure)
    }
}

pub fn is_fixed(volume: &Volume) -> bool {
    volume.fixed_nguid().is_some()
}

/// Whether this volume's name, or the identity that the config gives it, has ever stood for a file.
pub fn had_file(volume: &Volume, state: &State) -> bool {
    let claimed = claimed_identities(volume, state).map(|(_, saved)| saved);
    claimed.chain(saved_of(volume, state)).any(|saved| saved.backend == Backend::File)
}

fn saved_of<'a>(volume: &Volume, state: &'a State) -> Option<&'a SavedVolume> {
    Some(state.volumes.get(&volume.name)?)
}

/// The saved identity, if the config still agrees with it. It holds for the saved store only.
pub fn current<'a>(volume: &Volume, state: &'a State) -> Option<&'a SavedVolume> {
    let saved = saved_of(volume, state)?;
    (*saved == identify(volume, Store::saved(saved), Some(saved))).then_some(saved)
}

/// Gives a volume that has opened on `store` its identity in `state`, if that needs no operator.
pub fn settle(
    config: &Config,
    volume: &Volume,
    store: Store,
    origin: &StoreTraits,
    state: &mut State,
) -> Result<(), IdentityError> {
    if let Some(former) = &origin.former_fingerprint {
        let known = state.volumes.values_mut().filter(|saved| saved.fingerprint == *former);
        known.for_each(|saved| saved.fingerprint = store.fingerprint.to_owned());
    }
    if current(volume, state).is_none_or(|saved| Store::saved(saved) != store) {
        decide(config, volume, store, origin, state)?;
    }
    let saved = &state.volumes[&volume.name];
    let declared = volume.size.zip(store.size).map(|(declared, size)| declared.0.min(size));
    let declared_size = declared.and(declared.max(saved.declared_size));
    if declared_size != saved.declared_size {
        state.volumes.get_mut(&volume.name).expect("it has an identity now").declared_size = declared_size;
    }
    Ok(())
}

/// Lengthening a store again does not bring its data back, so this is remembered.
pub fn record_truncation(truncation: &Truncation, state: &mut State) {
    let hit = state.volumes.values_mut().filter(|saved| saved.fingerprint == truncation.fingerprint);
    hit.for_each(|saved| _ = saved.cut_to.get_or_insert(truncation.to));
}

fn decide(
    config: &Config,
    volume: &Volume,
    store: Store,
    origin: &StoreTraits,
    state: &mut State,
) -> Result<(), IdentityError> {
    for saved in state.volumes.values_mut().filter(|saved| saved.fingerprint == store.fingerprint) {
        if let Some(IdentityError::CutShort { to, .. }) = change(volume, store, saved) {
            saved.cut_to = Some(to);
        }
    }
    refuse_taken(config, volume, state)?;
    if let Some((name, _)) =
        claimed_identities(volume, state).find(|(_, saved)| change(volume, store, saved).is_some())
    {
        return Err(IdentityError::Inherited(name.clone()));
    }
    if let Some(saved) = state.volumes.get(&volume.name)
        && let Some(error) = change(volume, store, saved)
        && (saved.backend.is_persistent() || claims(volume, saved))
    {
        return Err(error);
    }
    match had_file(volume, state) {
        false
            if origin.has_data
                && volume.size.is_some()
                && !volume.read_only
                && volume.placed_in.is_none() =>
        {
            Err(IdentityError::NotNew)
        }
        false if origin.is_nameless => Err(IdentityError::Nameless),
        _ => accept(config, volume, store, state),
    }
}

/// The operator's word that the store is a true copy of the volume's last. [`accept`] then keeps its identity.
pub fn take_for_copy(volume: &Volume, store: Store, state: &mut State) -> Result<(), IdentityError> {
    let is_alike = |saved: &&mut Shared<SavedVolume>| {
        (saved.backend, volume.backend, saved.block_size)
            == (Backend::File, Backend::File, volume.block_size.0)
            && store.size >= saved.size
    };
    let saved = state.volumes.get_mut(&volume.name).filter(is_alike).ok_or(IdentityError::NotTheSame)?;
    (saved.fingerprint, saved.cut_to) = (store.fingerprint.to_owned(), None);
    Ok(())
}

/// Takes the store as it is. Other data than before gets a new identity, except as the config fixes it.
pub fn accept(
    config: &Config,
    volume: &Volume,
    store: Store,
    state: &mut State,
) -> Result<(), IdentityError> {
    refuse_taken(config, volume, state)?;
    let kept = saved_of(volume, state).filter(|saved| change(volume, store, saved).is_none());
    let identity = identify(volume, store, kept);
    if is_fixed(volume) {
        state.volumes.retain(|_, saved| !claims(volume, saved));
    }
    state.volumes.set(&volume.name, Some(identity));
    Ok(())
}

/// A name-based UUID, of version 8 (RFC 9562). Hosts keep it, so this can never change.
pub fn derive(name: &str) -> Uuid {
    let digest = Sha256::digest(format!("rocewell:1:{name}"));
    Builder::from_custom_bytes(*digest.first_chunk().expect("a digest has 32 bytes")).into_uuid()
}

fn identify(volume: &Volume, store: Store, kept: Option<&SavedVolume>) -> SavedVolume {
    // With the block size, so that a host never joins gateways that disagree on it.
    let of_image = (volume.backend == Backend::Rbd)
        .then(|| derive(&format!("{}:{}", store.fingerprint, volume.block_size.0)));
    let uuid = volume.uuid.or(of_image).or(kept.map(|saved| saved.uuid)).unwrap_or_else(Uuid::new_v4);
    let kept_nguid = kept.filter(|saved| saved.uuid == uuid).map(|saved| saved.nguid);
    SavedVolume {
        uuid,
        nguid: volume.nguid.or(kept_nguid).unwrap_or(Nguid(uuid.into_bytes())),
        backend: volume.backend,
        fingerprint: store.fingerprint.to_owned(),
        block_size: volume.block_size.0,
        size: store.size,
        cut_to: None,
        declared_size: kept.and_then(|saved| saved.declared_size),
    }
}

/// How the open volume's data differs from what `saved` was made for.
fn change(volume: &Volume, store: Store, saved: &SavedVolume) -> Option<IdentityError> {
    if (saved.backend, saved.fingerprint.as_str()) != (volume.backend, store.fingerprint) {
        let (was, is) = (saved.fingerprint.clone(), store.fingerprint.to_owned());
        return Some(match saved.backend {
            Backend::Ram => IdentityError::ContentLost,
            _ => IdentityError::OtherStore { was, is },
        });
    }
    let (was, is) = (saved.block_size, volume.block_size.0);
    if was != is {
        return Some(IdentityError::BlockSize { was, is });
    }
    let (was, to) = (saved.size?, saved.cut_to.or(store.size)?);
    (to < was)
        .then_some(IdentityError::CutShort { was, to })
        .or(saved.cut_to.map(|_| IdentityError::Lengthened))
}

/// Whether the config gives `volume` any part of this identity.
fn claims(volume: &Volume, saved: &SavedVolume) -> bool {
    volume.uuid == Some(saved.uuid) || volume.fixed_nguid() == Some(saved.nguid)
}

/// The identities saved under other names that `volume` claims.
fn claimed_identities<'a>(
    volume: &'a Volume,
    state: &'a State,
) -> impl Iterator<Item = (&'a Name, &'a SavedVolume)> {
    let candidates = is_fixed(volume)
        .then_some(&*state.volumes)
        .into_iter()
        .flatten()
        .map(|(name, saved)| (name, &**saved));
    candidates.filter(|(name, saved)| **name != volume.name && claims(volume, saved))
}

pub fn refuse_taken(config: &Config, volume: &Volume, state: &State) -> Result<(), IdentityError> {
    let holder = claimed_identities(volume, state)
        .find(|(name, _)| config.volumes.iter().any(|other| other.name == **name));
    holder.map_or(Ok(()), |(name, _)| Err(IdentityError::Taken(name.clone())))
}
