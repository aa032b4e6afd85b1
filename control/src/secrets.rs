//! The secrets of access keys. Each is in a file: one that the config names, or one in the state directory.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use rocewell_config::{AccessKey, Config, Key, Problem};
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
}

/// Of those that the admin API makes.
pub fn directory(config: &Config) -> PathBuf {
    config.state_dir.join("keys")
}

/// The extension keeps one key's draft from being another's file.
fn path(config: &Config, key: &AccessKey) -> PathBuf {
    key.secret_file.clone().unwrap_or_else(|| directory(config).join(format!("{}.secret", key.id)))
}

pub fn read(config: &Config, key: &AccessKey) -> Result<String, SecretError> {
    let path = path(config, key);
    // Looks first, as opening a FIFO would hang.
    let content =
        fs::metadata(&path).and_then(|found| match found.is_file() && found.len() <= FILE_BYTES_MAX {
            true => fs::read(&path),
            false => Ok(Vec::new()),
        });
    let content = content.map_err(|error| SecretError::Read(path.clone(), error))?;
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
    file.access_keys.iter().enumerate().filter_map(problem).collect()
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
