//! Lets the config file take over what the admin API has made, by declaring the same thing.
//!
//! "The same" allows for what `rocewell config show` adds: the identities that the saved state has.

use std::collections::HashMap;

use rocewell_config::{AccessKey, Backend, Config, Export, Host, Listener, Volume};

use crate::model::shared::List;
use crate::model::state::{State, StateError};
use crate::model::{Resource, inventory, secrets};

/// The saved state, as it will be once `file` is in effect.
pub fn load(file: &Config) -> Result<State, StateError> {
    let mut state = State::load(&file.state_dir)?;
    apply(file, &mut state);
    Ok(state)
}

/// For a file that has just been read. Whatever else it shares a name with is left for [`inventory::resolve`] to refuse.
pub fn apply(file: &Config, state: &mut State) {
    let (mut made, stated) = (state.made.clone(), inventory::stated(file, state));
    let is_same_volume = |declared: &Volume, made: &Volume| {
        declared.size.is_none_or(|size| made.size == Some(size))
            && pinned_volume(declared.clone(), state) == pinned_volume(made.clone(), state)
    };
    let is_same_key = |declared: &AccessKey, made: &AccessKey| {
        let secret = |key| secrets::read(file, key).ok();
        AccessKey { secret_file: None, ..declared.clone() } == *made && secret(declared) == secret(made)
    };
    let is_same_host = |declared: &Host, made: &Host| {
        let mut declared = declared.clone();
        let is_read = declared.secret.is_some() || declared.tls_key.is_some();
        let has_keys = is_read || secrets::read_host(&mut declared).is_ok();
        has_keys
            && Host { secret_file: None, controller_secret_file: None, tls_key_file: None, ..declared }
                == *made
    };
    let both = (file, &stated);
    cede(both, &mut made.listeners, |declared: &Listener, made| declared.clone().named() == *made);
    cede(both, &mut made.pools, PartialEq::eq);
    cede(both, &mut made.volumes, is_same_volume);
    cede(both, &mut made.exports, |declared, made| {
        pinned_export(declared.clone(), state) == pinned_export(made.clone(), state)
    });
    cede(both, &mut made.hosts, is_same_host);
    cede(both, &mut made.buckets, PartialEq::eq);
    cede(both, &mut made.access_keys, is_same_key);
    state.made = made;
}

/// `stated` has the API's resources after the file's, as they are served.
fn cede<R: Resource>(
    (file, stated): (&Config, &Config),
    made: &mut List<R>,
    is_same: impl Fn(&R, &R) -> bool,
) {
    let declared: HashMap<_, _> = R::all(file).iter().map(|each| (each.id(), each)).collect();
    let mut served = R::all(stated)[R::all(file).len()..].iter();
    made.retain(|_| {
        let served = served.next().expect("each is there");
        !declared.get(&served.id()).is_some_and(|declared| is_same(declared, served))
    });
}

/// A volume that has data, stated so that only that data is served, under the identity that hosts know. A RAM
/// volume's data ends with the appliance, and an image gives its own identity.
pub fn pinned_volume(mut volume: Volume, state: &State) -> Volume {
    let saved = state.volumes.get(&volume.name).filter(|saved| saved.backend.is_persistent());
    let Some(saved) = saved.filter(|_| volume.backend.is_persistent()) else { return volume };
    if saved.backend == Backend::File {
        volume.uuid = volume.uuid.or(Some(saved.uuid));
        volume.nguid = volume.nguid.or(Some(saved.nguid).filter(|nguid| nguid.0 != saved.uuid.into_bytes()));
    }
    Volume { size: None, from_snapshot: None, from_volume: None, ..volume }
}

/// With the serial and the NSIDs that hosts know.
pub fn pinned_export(mut export: Export, state: &State) -> Export {
    if let Some(saved) = state.exports.get(&export.name) {
        export.serial.get_or_insert_with(|| saved.serial.clone());
        export
            .volumes
            .iter_mut()
            .for_each(|each| each.nsid = each.nsid.or(saved.nsids.get(&each.name).copied()));
    }
    export
}
