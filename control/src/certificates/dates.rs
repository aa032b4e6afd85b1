//! The dates of each certificate in service. They are saved for the check before a restart, which is another process.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use rocewell_config::Config;
use serde::{Deserialize, Serialize};

use super::{Certificate, Subject};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Dates {
    format: u32,
    not_before: SystemTime,
    not_after: SystemTime,
}

pub fn directory(config: &Config) -> PathBuf {
    config.state_dir.join("certificates")
}

pub fn path(config: &Config, subject: &Subject) -> PathBuf {
    directory(config).join(format!("{subject}.json").replace(' ', "-"))
}

/// It need not be durable, as each start saves them again.
pub fn save(path: &Path, certificate: &Certificate) -> io::Result<()> {
    let dates =
        Dates { format: FORMAT, not_before: certificate.not_before, not_after: certificate.not_after };
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, serde_json::to_vec(&dates)?)
}

/// Dates that are there, and cannot be read, are taken to be valid.
pub fn are_valid(path: &Path, now: SystemTime) -> bool {
    let dates = fs::read(path).ok().and_then(|bytes| serde_json::from_slice::<Dates>(&bytes).ok());
    match dates.filter(|dates| dates.format == FORMAT) {
        Some(dates) => (dates.not_before..=dates.not_after).contains(&now),
        None => path.exists(),
    }
}
