//! Binds what the API's exports and access keys may reach to the data that it was given for.
//!
//! They name volumes and buckets that the config file may drop, and later declare again for other data.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use rocewell_config::{Access, AccessKey, Bucket, BucketName, Config, Export, Layout, Name, Target};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::model::inventory::Resource;
use crate::model::scope::Scope;
use crate::model::shared;
use crate::model::state::State;

/// By the holder's name, and then the volume's or bucket's.
type Table = shared::Table<String, BTreeMap<String, Right>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rights {
    exports: Table,
    access_keys: Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Right {
    /// A volume's UUID, or a bucket's id.
    id: Uuid,
    /// Its name has stood for nothing, or for other data, and the data has not been seen since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_suspended: bool,
}

/// The identity of each volume or bucket that is declared, if it has one yet.
type Declared<'a> = HashMap<&'a str, Option<Uuid>>;

impl Rights {
    /// Those that the export may not reach for now.
    pub fn suspended_volumes(&self, export: &str) -> impl Iterator<Item = &str> {
        let rights = self.exports.get(export).into_iter().flat_map(|rights| rights.iter());
        rights.filter(|(_, right)| right.is_suspended).map(|(name, _)| name.as_str())
    }

    pub fn has_suspended_keys(&self) -> bool {
        self.access_keys.values().any(|rights| rights.values().any(|right| right.is_suspended))
    }

    pub fn lets_key(&self, key: &AccessKey, bucket: &BucketName) -> bool {
        let right = self.access_keys.get(key.id.as_str()).and_then(|rights| rights.get(bucket.as_str()));
        right.is_none_or(|right| !right.is_suspended)
    }

    pub fn differing_exports<'a>(&'a self, other: &'a Self) -> Vec<&'a String> {
        self.exports.differences(&other.exports)
    }

    /// For a resource that the operator has just stated in full: its names mean what they mean now.
    pub fn renew<R: Resource>(&mut self, id: &str) {
        for (kind, table) in [(Export::TABLE, &mut self.exports), (AccessKey::TABLE, &mut self.access_keys)] {
            if kind == R::TABLE {
                table.set(&id.to_owned(), None);
            }
        }
    }
}

fn declared_volumes<'a>(file: &'a Config, state: &'a State) -> Declared<'a> {
    let volumes = file.volumes.iter().chain(state.made.volumes.each());
    volumes.map(|it| (it.name.as_str(), state.volumes.get(&it.name).map(|saved| saved.uuid))).collect()
}

fn declared_buckets<'a>(file: &'a Config, state: &'a State) -> Declared<'a> {
    let buckets = file.buckets.iter().chain(state.made.buckets.each());
    buckets.map(|it| (it.name.as_str(), bucket_id(it, state))).collect()
}

/// A tree of files has no label, so its path stands for it.
pub fn bucket_id(bucket: &Bucket, state: &State) -> Option<Uuid> {
    match bucket.layout {
        Layout::Store => state.buckets.get(&bucket.path).copied(),
        Layout::Files => {
            let path: PathBuf = bucket.path.components().collect();
            Uuid::from_slice(&Sha256::digest(path.as_os_str().as_encoded_bytes())[..16]).ok()
        }
    }
}

/// Binds new rights, and suspends those whose data is not there.
pub fn bind(file: &Config, state: &State, scope: &Scope) -> Rights {
    let bind = |held: Option<&shared::Shared<BTreeMap<String, Right>>>,
                name: &str,
                present: Option<Option<Uuid>>,
                last: Option<Uuid>| {
        let right = match held.and_then(|rights| rights.get(name)) {
            Some(right) => *right,
            None => Right { id: present.unwrap_or(Some(last.unwrap_or_default()))?, is_suspended: false },
        };
        let is_suspended = right.is_suspended || present.flatten() != Some(right.id);
        Some((name.to_owned(), Right { is_suspended, ..right }))
    };
    let volumes: LazyCell<HashSet<&Name>, _> = LazyCell::new(|| {
        file.volumes.iter().chain(state.made.volumes.each()).map(|volume| &volume.name).collect()
    });
    let mut rights = Rights { exports: state.rights.exports.clone(), access_keys: Table::default() };
    let mut deleted: HashSet<&String> =
        state.rights.exports.keys().filter(|it| scope.has_export(it)).collect();
    for (_, export) in scope.exports_of(&state.made.exports) {
        let holder = export.id();
        let held = state.rights.exports.get(&holder);
        let bound = export.volumes.iter().filter_map(|each| {
            let last = state.volumes.get(&each.name).map(|saved| saved.uuid);
            bind(held, each.name.as_str(), volumes.contains(&each.name).then_some(last), last)
        });
        rights.exports.set(&holder, Some(bound.collect()));
        deleted.remove(&holder);
    }
    deleted.into_iter().for_each(|holder| rights.exports.set(holder, None));
    let buckets = declared_buckets(file, state);
    for key in state.made.access_keys.each() {
        let (held, names) =
            (state.rights.access_keys.get(key.id.as_str()), key.buckets.keys().filter_map(Target::bucket));
        let names = names.map(BucketName::as_str);
        let bound = names.filter_map(|name| bind(held, name, buckets.get(name).copied(), None));
        rights.access_keys.set(&key.id(), Some(bound.collect()));
    }
    rights
}

/// For a state in which something has got a new identity without leaving: it was accepted, or is a RAM volume that
/// starts afresh. Rights that are in force go with it. Suspended ones return if their data `has_opened`.
pub fn follow(file: &Config, state: &State, has_opened: impl Fn(Uuid) -> bool) -> Rights {
    let (volumes, buckets) = (declared_volumes(file, state), declared_buckets(file, state));
    let mut rights = state.rights.clone();
    for (table, declared) in [(&mut rights.exports, volumes), (&mut rights.access_keys, buckets)] {
        let followed = |name: &str, right: Right| match declared.get(name) {
            Some(&Some(id)) if !right.is_suspended || right.id == id && has_opened(id) => {
                Right { id, is_suspended: false }
            }
            _ => right,
        };
        for (holder, held) in table.clone().iter() {
            if held.iter().any(|(name, right)| followed(name, *right) != *right) {
                let held = held.iter().map(|(name, right)| (name.clone(), followed(name, *right)));
                table.set(holder, Some(held.collect()));
            }
        }
    }
    rights
}

/// For a bucket that is made or deleted: takes away every right that names it, but its creator's right to manage it.
pub fn revoke(state: &mut State, bucket: &BucketName) {
    let State { made, rights, bucket_creators, .. } = state;
    let names_it = |target: &Target| target.bucket() == Some(bucket);
    for key in made.access_keys.iter_mut().filter(|key| key.buckets.keys().any(names_it)) {
        let is_creator = bucket_creators.get(bucket) == Some(&key.id);
        key.buckets.retain(|target, access| !names_it(target) || is_creator && *access == Access::Manage);
        rights.access_keys.get_mut(key.id.as_str()).map(|held| held.remove(bucket.as_str()));
    }
}
