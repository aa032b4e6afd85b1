//! The secrets of access keys, and the keys of hosts. The config file's are in files that it names. Of the admin
//! API's, an access key's is in a file in the state directory, and a host's is in the saved state.

use std::error::Error;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rocewell_config::{AccessKey, Config, Host, Key, Problem, holds_key};
use uuid::Uuid;

use crate::model::state::{self, StateError};

const LENGTHS: std::ops::RangeInclusive<usize> = 16..=128;
const FILE_BYTES_MAX: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("{0}: cannot read it: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0}: a secret is {least} to {most} printable ASCII characters", least = LENGTHS.start(), most = LENGTHS.end())]
    Malformed(PathBuf),
    #[error("{0}: {1}")]
    HostKey(PathBuf, Box<dyn Error + Send + Sync>),
    #[error("the controller's key must differ from the host's")]
    Same,
    #[error("give the name of a file that holds the key, not the key")]
    Pasted,
}

/// Of those that the admin API makes.
pub fn directory(config: &Config) -> PathBuf {
    config.state_dir.join("keys")
}

/// The extension keeps one key's draft from being another's file.
pub fn path(config: &Config, key: &AccessKey) -> PathBuf {
    key.secret_file.clone().unwrap_or_else(|| directory(config).join(format!("{}.secret", key.id)))
}

/// Empty unless it is a small file. It looks first, as opening a FIFO would hang.
fn read_small(path: &Path) -> Result<Vec<u8>, SecretError> {
    let is_small = fs::metadata(path).map(|found| found.is_file() && found.len() <= FILE_BYTES_MAX);
    let content = is_small.and_then(|is_small| if is_small { fs::read(path) } else { Ok(Vec::new()) });
    content.map_err(|error| SecretError::Read(path.into(), error))
}

pub fn read(config: &Config, key: &AccessKey) -> Result<String, SecretError> {
    read_at(path(config, key))
}

fn read_at(path: PathBuf) -> Result<String, SecretError> {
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
    let of_hosts = with_host_keys(file).err().unwrap_or_default();
    file.access_keys.iter().enumerate().filter_map(problem).chain(of_hosts).collect()
}

/// The hosts and access keys of the config file whose files would now stop a start, each with the cause. It blocks.
pub fn faults(hosts: Vec<Host>, keys: Vec<AccessKey>) -> Vec<(String, SecretError)> {
    let of_host = |mut host: Host| Some((read_host(&mut host).err()?, format!("host \"{}\"", host.nqn)));
    let of_key =
        |key: AccessKey| Some((read_at(key.secret_file?).err()?, format!("access key \"{}\"", key.id)));
    let all = hosts.into_iter().filter_map(of_host).chain(keys.into_iter().filter_map(of_key));
    all.map(|(error, resource)| (resource, error)).collect()
}

/// The same config with its hosts' keys read in, which is how control holds it.
pub fn with_host_keys(file: &Config) -> Result<Config, Vec<Problem>> {
    let mut config = file.clone();
    let problem = |(index, host)| Some(Key::new("host").index(index).problem(read_host(host).err()?));
    let problems: Vec<_> = config.hosts.iter_mut().enumerate().filter_map(problem).collect();
    if problems.is_empty() { Ok(config) } else { Err(problems) }
}

fn read_key<K: FromStr<Err: Error + Send + Sync + 'static>>(path: &Path) -> Result<K, SecretError> {
    // A key that is pasted in place of its file's name must not be quoted.
    if holds_key(&path.to_string_lossy()) {
        return Err(SecretError::Pasted);
    }
    let key = String::from_utf8_lossy(&read_small(path)?).parse();
    key.map_err(|error: K::Err| SecretError::HostKey(path.into(), error.into()))
}

pub fn read_host(host: &mut Host) -> Result<(), SecretError> {
    host.secret = host.secret_file.as_deref().map(read_key).transpose()?;
    host.controller_secret = host.controller_secret_file.as_deref().map(read_key).transpose()?;
    host.tls_key = host.tls_key_file.as_deref().map(read_key).transpose()?;
    let are_same = host.secret.is_some() && host.secret == host.controller_secret;
    if are_same { Err(SecretError::Same) } else { Ok(()) }
}

/// For an access key, or the admin token.
pub fn random() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

/// Durably, unless it is there.
pub fn make_directory(config: &Config) -> Result<(), StateError> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory(config));
    made.and_then(|()| File::open(&config.state_dir)?.sync_all())
        .map_err(|source| StateError::Save { path: directory(config), source })
}

/// Durably gives a key of the admin API's a new secret.
pub fn make(config: &Config, key: &AccessKey) -> Result<String, StateError> {
    make_directory(config)?;
    let secret = random();
    state::replace_file(&path(config, key), &secret)?;
    Ok(secret)
}

/// One that stays behind opens nothing, as its key is gone.
pub fn discard(config: &Config, key: &AccessKey) {
    let _ = fs::remove_file(path(config, key));
}
