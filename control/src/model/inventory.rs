//! The one rule for state: a resource belongs to the config file or to the admin API, never to both.

use std::borrow::Borrow;
use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rocewell_config::{
    Access, AccessKey, Backend, Bucket, Config, Export, Host, Key, Listener, Name, Pool, Problem, Volume,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::scope::Scope;
use crate::model::shared::{List, Shared};
use crate::model::state::State;
use crate::model::{bindings, exports, rights};

/// What the API has made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ApiResources {
    pub listeners: List<Listener>,
    pub pools: List<Pool>,
    pub volumes: List<Volume>,
    pub exports: List<Export>,
    pub hosts: List<Host>,
    pub buckets: List<Bucket>,
    pub access_keys: List<AccessKey>,
}

/// Whose a resource is. The API changes only its own.
#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    File,
    Api,
}

/// A table of the config file that the API can make too.
pub trait Resource: Clone + Serialize + DeserializeOwned + Send + 'static {
    const TABLE: &'static str;
    /// The field that holds [`Self::id`].
    const ID: &'static str;

    fn id(&self) -> String;
    fn all(config: &Config) -> &[Self];
    fn made(made: &mut ApiResources) -> &mut List<Self>;
    fn position(among: &[impl Borrow<Self>], id: &str) -> Option<usize>;

    fn find<'a>(config: &'a Config, id: &str) -> Option<&'a Self> {
        let all = Self::all(config);
        Self::position(all, id).map(|index| &all[index])
    }

    fn owner(&self, file: &Config) -> Owner {
        if Self::find(file, &self.id()).is_some() { Owner::File } else { Owner::Api }
    }
}

macro_rules! resource {
    ($type:ty, $table:literal, $list:ident, $field:ident $($call:tt)*) => {
        impl Resource for $type {
            const TABLE: &'static str = $table;
            const ID: &'static str = stringify!($field);

            fn id(&self) -> String {
                self.$field $($call)*.to_string()
            }

            fn all(config: &Config) -> &[Self] {
                &config.$list
            }

            fn made(made: &mut ApiResources) -> &mut List<Self> {
                &mut made.$list
            }

            fn position(among: &[impl Borrow<Self>], id: &str) -> Option<usize> {
                among.iter().position(|each| Borrow::<Self>::borrow(each).$field $($call)*.as_str() == id)
            }
        }
    };
}

resource!(Listener, "listener", listeners, name());
resource!(Pool, "pool", pools, name);
resource!(Volume, "volume", volumes, name);
resource!(Export, "export", exports, name);
resource!(Host, "host", hosts, nqn);
resource!(Bucket, "bucket", buckets, name);
resource!(AccessKey, "access_key", access_keys, id);

/// All that is to be served: the file's resources, then the API's. Serials, NSIDs and rights are added to `state`.
pub fn resolve(file: &Config, state: &mut State) -> Result<Config, Vec<Problem>> {
    resolve_within(file, state, &Scope::all(), &[])
}

/// The same, for a state that resolved to `old` before it had changes within `scope`.
pub fn resolve_change(
    file: &Config,
    state: &mut State,
    scope: &Scope,
    old: &Config,
) -> Result<Config, Vec<Problem>> {
    let before = (cfg!(debug_assertions) && !scope.is_all).then(|| state.clone());
    let outcome = resolve_within(file, state, scope, &old.exports);
    if let Some(before) = before {
        // Serials and times are new each time, so a success is checked by resolving its result in full.
        let mut whole = if outcome.is_ok() { state.clone() } else { before };
        assert_eq!(resolve(file, &mut whole), outcome, "{scope:?}");
        assert!(outcome.is_err() || whole == *state, "{scope:?} left out: {whole:?}");
    }
    outcome
}

fn resolve_within(
    file: &Config,
    state: &mut State,
    scope: &Scope,
    old: &[Export],
) -> Result<Config, Vec<Problem>> {
    state.rights = rights::bind(file, state, scope);
    let made = &state.made;
    let mut problems = [
        taken(file, made.listeners.each()),
        taken(file, made.pools.each()),
        taken(file, scope.volumes_of(&made.volumes)),
        taken(file, scope.exports_of(&made.exports).map(|(_, export)| export)),
        taken(file, made.hosts.each()),
        taken(file, made.buckets.each()),
        taken(file, made.access_keys.each()),
        outside_data_dirs(file, scope.volumes_of(&made.volumes), |volume| {
            volume.path.as_ref().filter(|_| volume.backend == Backend::File)
        }),
        outside_data_dirs(file, made.pools.each(), |pool| pool.path.as_ref()),
        outside_data_dirs(file, made.buckets.each(), |bucket| Some(&bucket.path)),
        unknown_buckets(file, made),
    ]
    .concat();
    let config = stated_within(file, state, scope, old);
    if problems.is_empty() {
        let (has_volume, has_export) =
            (|name: &Name| scope.has_volume(name.as_str()), |name: &Name| scope.has_export(name.as_str()));
        problems = rocewell_config::problems_among(&config, has_volume, has_export);
    }
    let config = config.placed();
    if problems.is_empty() {
        if state.upgrade() {
            bindings::follow(&config, state, scope);
        }
        problems = exports::assign(&config, state, scope);
        bindings::follow(&config, state, scope);
        state.buckets.retain(|path, _| config.buckets.iter().any(|bucket| bucket.path == *path));
        state.filled_trees.retain(|path| config.buckets.iter().any(|bucket| bucket.path == *path));
        state.bucket_creators.retain(|name, _| state.made.buckets.each().any(|bucket| bucket.name == *name));
    }
    if problems.is_empty() { Ok(config) } else { Err(problems) }
}

/// With each pool's volumes in their places.
pub fn merge(file: &Config, state: &State) -> Config {
    stated(file, state).placed()
}

/// An export or access key of the API's does without what the file no longer declares, until that data returns.
pub fn stated(file: &Config, state: &State) -> Config {
    stated_within(file, state, &Scope::all(), &[])
}

/// The exports outside `scope` are as in `old`.
fn stated_within(file: &Config, State { made, rights, .. }: &State, scope: &Scope, old: &[Export]) -> Config {
    let mut config = file.clone();
    config.listeners.extend(made.listeners.each().cloned());
    config.pools.extend(made.pools.each().cloned());
    config.volumes.extend(made.volumes.each().cloned());
    config.hosts.extend(made.hosts.each().cloned());
    let volumes = LazyCell::new(|| HashSet::<_>::from_iter(config.volumes.iter().map(|volume| &volume.name)));
    let (listeners, mut old) = (config.export_listeners(), old.iter());
    config.exports.reserve(made.exports.len());
    for stated in made.exports.each() {
        if !scope.has_export(stated.name.as_str())
            && let Some(export) = old.find(|export| export.name == stated.name)
        {
            config.exports.push(export.clone());
            continue;
        }
        let mut export = stated.clone();
        let suspended = HashSet::<_>::from_iter(rights.suspended_volumes(stated.name.as_str()));
        export.volumes.retain(|each| volumes.contains(&each.name) && !suspended.contains(each.name.as_str()));
        export.listeners.iter_mut().for_each(|names| names.retain(|name| listeners.contains(name)));
        config.exports.push(export);
    }
    drop(volumes);
    config.buckets.extend(made.buckets.each().cloned());
    let buckets: HashSet<_> = config.buckets.iter().map(|bucket| &bucket.name).collect();
    for stated in made.access_keys.each() {
        let mut key = stated.clone();
        key.buckets.retain(|target, access| match target.bucket() {
            Some(name) if buckets.contains(name) => rights.lets_key(stated, name),
            Some(_) => *access == Access::Manage,
            None => true,
        });
        config.access_keys.push(key);
    }
    config
}

fn taken<'a, R: Resource>(file: &Config, made: impl Iterator<Item = &'a R>) -> Vec<Problem> {
    if R::all(file).is_empty() {
        return Vec::new();
    }
    let made: HashSet<_> = made.map(R::id).collect();
    let problem = |(index, id): (usize, String)| {
        let cure = "declare it as `rocewell config show` prints it, delete that first, or choose another";
        let cause = format_args!("the admin API has made a {} {id:?}; {cure}", R::TABLE);
        made.contains(&id).then(|| Key::new(R::TABLE).index(index).field(R::ID).problem(cause))
    };
    R::all(file).iter().map(R::id).enumerate().filter_map(problem).collect()
}

/// A key of the file's may name a bucket of the API's.
fn unknown_buckets(file: &Config, made: &ApiResources) -> Vec<Problem> {
    let known: HashSet<_> = file.buckets.iter().chain(made.buckets.each()).map(|it| &it.name).collect();
    let problem = |(index, key): (usize, &AccessKey)| {
        let name = key.needed_buckets().find(|name| !known.contains(name))?;
        let cause =
            format!("there is no bucket named \"{name}\", in this file or from the admin API; make it first");
        Some(Key::new(AccessKey::TABLE).index(index).field("buckets").problem(cause))
    };
    file.access_keys.iter().enumerate().filter_map(problem).collect()
}

fn outside_data_dirs<'a, R: Resource>(
    file: &Config,
    made: impl Iterator<Item = &'a R>,
    path: impl Fn(&R) -> Option<&PathBuf>,
) -> Vec<Problem> {
    let problem = |resource: &R| {
        let path = path(resource).filter(|path| data_dir_of(file, path).is_none())?;
        let (table, id) = (R::TABLE, resource.id());
        let cause = format!("the admin API's {table} {id:?} is at {path:?}, which data_dirs must cover");
        Some(Key::new("data_dirs").problem(cause))
    };
    made.filter_map(problem).collect()
}

/// The innermost of `data_dirs` that `path` starts with.
pub fn data_dir_of<'a>(config: &'a Config, path: &Path) -> Option<&'a PathBuf> {
    config.data_dirs.iter().filter(|root| path.starts_with(root)).max_by_key(|root| root.components().count())
}

/// The directory that a path of the API's may not lead out of. No path is beneath the empty one.
pub fn confinement(config: &Config, path: &Path) -> PathBuf {
    data_dir_of(config, path).cloned().unwrap_or_default()
}

/// Makes problems of the merged config fit the file alone, which has no line for the API's resources.
pub fn blame_file(file: &Config, merged: Vec<Problem>, made: &ApiResources) -> Vec<Problem> {
    fn blame<R: Resource>(file: &Config, made: &[Shared<R>], problem: &Problem) -> Option<Problem> {
        let is_it = |(index, _): &(usize, _)| problem.key.within(&Key::new(R::TABLE).index(*index)).is_some();
        let (_, resource) = (R::all(file).len()..).zip(made).find(is_it)?;
        let cause = format!("with the admin API's {} {:?}: {}", R::TABLE, resource.id(), problem.cause);
        Some(Key::default().problem(cause))
    }

    let refit = |problem: Problem| {
        blame(file, &made.listeners, &problem)
            .or_else(|| blame(file, &made.pools, &problem))
            .or_else(|| blame(file, &made.volumes, &problem))
            .or_else(|| blame(file, &made.exports, &problem))
            .or_else(|| blame(file, &made.hosts, &problem))
            .or_else(|| blame(file, &made.buckets, &problem))
            .or_else(|| blame(file, &made.access_keys, &problem))
            .unwrap_or(problem)
    };
    merged.into_iter().map(refit).collect()
}
