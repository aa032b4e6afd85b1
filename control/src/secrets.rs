//! The secrets of access keys, and the keys of hosts. The config file's are in files that it names. Of the admin
//! API's, an access key's is in a file in the state directory, and a host's is in the saved state.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rocewell_auth::{KeyError, Keys};
use rocewell_config::{AccessKey, Config, Host, Key, Problem};
use uuid::Uuid;

use crate::state::{self, StateError};

const LENGTHS: std::ops::RangeInclusive<usize> = 16..=128;
const FILE_BYTES_MAX: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("{0}: cannot read it: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0}: a secret is {least} to {most} printable ASCII characters", least = LENGTHS.start(), most = LENGTHS.end())]
    Malformed(PathBuf),
    #[error("{0}: {1}")]
    HostKey(PathBuf, KeyError),
    #[error("the controller's key must differ from the host's")]
    Same,
}

/// Of those that the admin API makes.
pub fn directory(config: &Config) -> PathBuf {
    config.state_dir.join("keys")
}

/// The extension keeps one key's draft from being another's file.
fn path(config: &Config, key: &AccessKey) -> PathBuf {
    key.secret_file.clone().unwrap_or_else(|| directory(config).join(format!("{}.secret", key.id)))
}

/// Empty unless it is a small file. It looks first, as opening a FIFO would hang.
fn read_small(path: &Path) -> Result<Vec<u8>, SecretError> {
    let content =
        fs::metadata(path).and_then(|found| match found.is_file() && found.len() <= FILE_BYTES_MAX {
            true => fs::read(path),
            false => Ok(Vec::new()),
        });
    content.map_err(|error| SecretError::Read(path.into(), error))
}

pub fn read(config: &Config, key: &AccessKey) -> Result<String, SecretError> {
    let path = path(config, key);
    let content = read_small(&path)?;
    let secret = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).trim_ascii();
    if !LENGTHS.contains(&secret.len()) || !secret.iter().all(u8::is_ascii_graphic) {
        return Err(SecretError::Malformed(path));
    }
    Ok(String::from_utf8_lossy(secret).into_owned())
}

/// With the secrets that the config `file` names.
pub fn problems(file: &Config) -> Vec<Problem> {
    let problem = |(index, key)| {
        Some(Key::new("access_key").index(index).field("secret_file").problem(read(file, key).err()?))
    };
    let of_host = |(index, host)| Some(Key::new("host").index(index).problem(read_host(host).err()?));
    let of_hosts = file.hosts.iter().enumerate().filter_map(of_host);
    file.access_keys.iter().enumerate().filter_map(problem).chain(of_hosts).collect()
}

fn read_host(host: &Host) -> Result<Option<Keys>, SecretError> {
    let read = |path: &PathBuf| {
        String::from_utf8_lossy(&read_small(path)?)
            .parse()
            .map_err(|error| SecretError::HostKey(path.clone(), error))
    };
    let Some(key) = host.secret_file.as_ref().map(read).transpose()? else { return Ok(None) };
    let controller = host.controller_secret_file.as_ref().map(read).transpose()?;
    if controller.as_ref() == Some(&key) {
        Err(SecretError::Same)
    } else {
        Ok(Some(Keys { host: key, controller }))
    }
}

/// The keys of the config file's hosts, by NQN. One that cannot be read shuts its host out.
pub fn read_hosts(file: &Config) -> BTreeMap<String, Keys> {
    let keys = |host: &Host| {
        let keys = read_host(host).unwrap_or_else(|error| {
            log::error!("host {} cannot connect until a reload finds its key: {error}", host.nqn);
            Some(Keys { host: rocewell_auth::Key::random(), controller: None })
        });
        Some((host.nqn.to_string(), keys?))
    };
    file.hosts.iter().filter_map(keys).collect()
}

/// For an access key, or the admin token.
pub fn random() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

/// Durably gives a key of the admin API's a new secret.
pub fn make(config: &Config, key: &AccessKey) -> Result<String, StateError> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory(config));
    made.and_then(|()| File::open(&config.state_dir)?.sync_all())
        .map_err(|source| StateError::Save { path: directory(config), source })?;
    let secret = random();
    state::replace_file(&path(config, key), &secret)?;
    Ok(secret)
}

/// One that stays behind opens nothing, as its key is gone.
pub fn discard(config: &Config, key: &AccessKey) {
    let _ = fs::remove_file(path(config, key));
}
