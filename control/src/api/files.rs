//! Which files the API may use. These checks give early and clear answers; what confines a volume is that the
//! dataplane opens it through [`Place::beneath`] too.

use std::path::{Component, Path, PathBuf};

use rocewell_config::{Config, Pool};
use rocewell_objects::blocking;
use rocewell_volume::{OpenError, Place, reservation, state_file};

use super::{ApiError, ApiResult, MONITOR_TOKEN_FILE, TOKEN_FILE, audit};
use crate::handle::Handle;
use crate::model::buckets::marks;
use crate::model::{Appliance, inventory, secrets, state};

const PATH_BYTES_MAX: usize = 1024;
const CEPH_DIRECTORY: &str = "/etc/ceph";

/// A Ceph config can name code to load.
pub fn require_trusted(appliance: &Appliance, ceph_config: Option<&Path>) -> ApiResult<()> {
    let Some(path) = ceph_config else { return Ok(()) };
    let Config { volumes, pools, .. } = &appliance.file;
    let mut named = volumes.iter().map(|it| &it.ceph_config).chain(pools.iter().map(|it| &it.ceph_config));
    if path.parent() == Some(CEPH_DIRECTORY.as_ref()) || named.any(|named| named.as_deref() == Some(path)) {
        return Ok(());
    }
    let cause = format!("it must be in {CEPH_DIRECTORY}, or be one that the config file names");
    Err(ApiError::invalid("ceph_config", cause))
}

/// So that the API cannot serve with, or learn of, just any file of this machine.
pub fn require_tls_file(appliance: &Appliance, field: &str, path: &Path) -> ApiResult<()> {
    let file = &appliance.file;
    let mut roots =
        file.data_dirs.iter().map(PathBuf::as_path).chain(file.origin.as_deref().and_then(Path::parent));
    let climbs = path.components().any(|step| step == Component::ParentDir);
    if !climbs && roots.any(|root| path.starts_with(root)) || tls_files(file).any(|named| named == path) {
        return Ok(());
    }
    let cause = "it must be the absolute path of a file in the config file's directory or in data_dirs, \
                 or of one that the config file names";
    Err(ApiError::invalid(field, cause))
}

/// Whether a path is among a pool's own files, or the appliance's, going by its text.
pub fn is_own(appliance: &Appliance, path: &Path) -> bool {
    own_files(appliance).iter().any(|own| path.starts_with(own))
}

/// Whether a path in a request is one that has been saved, going by its text.
pub fn is_same(config: &Config, asked: Option<&Path>, saved: Option<&Path>) -> bool {
    let start = config.data_dirs.first().cloned().unwrap_or_default();
    asked.map(|asked| start.join(asked)).as_deref() == saved
}

/// A path inside one of `data_dirs`, going by its text.
#[derive(Clone)]
pub struct DataPath {
    root: PathBuf,
    pub path: PathBuf,
}

impl DataPath {
    /// A relative path starts at the first of `data_dirs`.
    pub fn new(config: &Config, path: &Path) -> ApiResult<Self> {
        let text = path.to_string_lossy();
        if text.is_empty() || text.len() > PATH_BYTES_MAX || text.contains(char::is_control) {
            let cause = format!("a path has 1 to {PATH_BYTES_MAX} bytes, and no control characters");
            return Err(ApiError::invalid("path", cause));
        }
        let Some(first) = config.data_dirs.first() else {
            return Err(ApiError::invalid("path", "the API may use no file, as the config has no data_dirs"));
        };
        let climbs = path.components().any(|step| step == Component::ParentDir);
        let path: PathBuf = first.join(path).components().collect();
        let Some(root) = inventory::data_dir_of(config, &path).filter(|_| !climbs) else {
            let cause =
                format!("{text:?} must be inside data_dirs, {:?}, and have no \"..\"", config.data_dirs);
            return Err(ApiError::invalid("path", cause));
        };
        Ok(Self { root: root.clone(), path })
    }

    /// Whether the file exists. The appliance's own files are refused, should `data_dirs` cover them.
    pub async fn examine(&self, appliance: &Handle) -> ApiResult<bool> {
        let own = appliance.call(|appliance| own_files(appliance)).await;
        let path = self.path.clone();
        let look = self.with_place(move |place| {
            let real = resolve(&path);
            Ok((place.is_occupied()?, own.iter().any(|own| real.starts_with(resolve(own)))))
        });
        match look.await? {
            Ok((exists, false)) => Ok(exists),
            Ok((_, true)) => Err(ApiError::invalid("path", "that is one of the appliance's own files")),
            Err(error) => Err(ApiError::invalid("path", error)),
        }
    }

    /// For a directory whose files are all to be served.
    pub async fn require_apart(&self, appliance: &Handle) -> ApiResult<()> {
        let (own, path) = (appliance.call(|appliance| own_files(appliance)).await, self.path.clone());
        let look = self.with_place(move |_| {
            let real = resolve(&path);
            Ok(own.iter().map(|own| resolve(own)).any(|own| own.starts_with(&real) || real.starts_with(own)))
        });
        match look.await?.map_err(|error| ApiError::invalid("path", error))? {
            true => Err(ApiError::invalid("path", "that would serve some of the appliance's own files")),
            false => Ok(()),
        }
    }

    /// Runs `job` on a thread that may block.
    pub async fn with_place<T: Send + 'static>(
        &self,
        job: impl FnOnce(Place) -> Result<T, OpenError> + Send + 'static,
    ) -> ApiResult<Result<T, OpenError>> {
        let Self { root, path } = self.clone();
        let unavailable = |cause: String| ApiError::unavailable(cause).at("path");
        let answer = blocking::spawn(move || Place::beneath(&root, &path).and_then(job))
            .map_err(|error| unavailable(format!("cannot start a thread: {error}")))?;
        let answer = tokio::time::timeout(super::server::READ_TIME_MAX, answer).await;
        answer.ok().and_then(Result::ok).ok_or_else(|| unavailable("its filesystem does not answer".into()))
    }
}

fn tls_files(Config { admin, listeners, .. }: &Config) -> impl Iterator<Item = &PathBuf> {
    let of_listeners = listeners.iter().flat_map(|it| [&it.tls_cert_file, &it.tls_key_file]);
    of_listeners.chain([&admin.tls_cert_file, &admin.tls_key_file]).flatten()
}

fn own_files(appliance: &Appliance) -> Vec<PathBuf> {
    let config = &appliance.config;
    let saved = [state::FILE, state::FORMAT_1_COPY, TOKEN_FILE, MONITOR_TOKEN_FILE, audit::DIRECTORY];
    let saved = saved.map(|name| config.state_dir.join(name));
    let drafts = saved.iter().map(|path| state_file::draft_of(path));
    let secrets = config.access_keys.iter().map(|key| &key.secret_file);
    let host_keys =
        config.hosts.iter().flat_map(|it| [&it.secret_file, &it.controller_secret_file, &it.tls_key_file]);
    let named = secrets.chain(host_keys).chain([&config.origin]).flatten().chain(tls_files(config)).cloned();
    drafts
        .chain(saved.clone())
        .chain(named)
        .chain([crate::certificates::directory(config)])
        .chain([
            secrets::directory(config),
            marks::directory(config),
            config.state_dir.join(reservation::DIRECTORY),
        ])
        .chain(config.pools.iter().filter_map(Pool::directory))
        .chain(appliance.state.pools.directories.keys().cloned())
        .collect()
}

/// Without symbolic links, though the file may not exist yet.
fn resolve(path: &Path) -> PathBuf {
    let by_parent = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(by_parent).unwrap_or_else(|| path.to_owned())
}
