//! How a reservation is stored: with an RBD volume's image, or else in the state directory, by the volume's UUID.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rocewell_volume::reservation::{DIRECTORY, Reservation};
use rocewell_volume::state_file;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const FORMAT: u32 = 1;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    /// Its name when this was saved.
    pub volume: String,
    /// Of the data that it guards.
    pub fingerprint: String,
    /// Of the machine's boot in which it was saved.
    boot_id: String,
    pub reservation: Reservation,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RecordError {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("it is damaged: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("it is damaged: its holders and its type do not agree")]
    Inconsistent,
    #[error("it has format {0}, which is a later version's")]
    Format(u32),
}

impl Record {
    pub fn parse(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let record: Self = match serde_json::from_str(text)? {
            Versioned { format: FORMAT } => serde_json::from_str(text)?,
            Versioned { format } => return Err(RecordError::Format(format)),
        };
        if record.reservation.is_consistent() { Ok(record) } else { Err(RecordError::Inconsistent) }
    }

    pub fn text(&self) -> String {
        serde_json::to_string(self).expect("it has no maps") + "\n"
    }
}

#[derive(Clone)]
pub(super) struct Records {
    directory: PathBuf,
    boot_id: String,
}

impl Records {
    pub fn new(state_dir: &Path) -> io::Result<Self> {
        Ok(Self { directory: state_dir.join(DIRECTORY), boot_id: fs::read_to_string(BOOT_ID)?.trim().into() })
    }

    pub fn record(&self, volume: String, fingerprint: String, reservation: Reservation) -> Record {
        Record { format: FORMAT, volume, fingerprint, boot_id: self.boot_id.clone(), reservation }
    }

    pub fn path(&self, uuid: Uuid) -> PathBuf {
        self.directory.join(format!("{uuid}.json"))
    }

    /// One that is not to persist through a power loss is blank after a reboot.
    pub fn read_all(&self) -> io::Result<Vec<(Uuid, Result<Record, RecordError>)>> {
        let files = match fs::read_dir(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?.collect::<io::Result<Vec<_>>>()?,
        };
        let read = |uuid| {
            let mut record = Record::parse(&fs::read_to_string(self.path(uuid))?)?;
            if !record.reservation.persists && record.boot_id != self.boot_id {
                record.reservation = Reservation::default();
            }
            Ok(record)
        };
        let uuids =
            files.iter().filter_map(|file| file.file_name().to_str()?.strip_suffix(".json")?.parse().ok());
        Ok(uuids.map(|uuid| (uuid, read(uuid))).collect())
    }

    pub fn write(&self, uuid: Uuid, record: &Record) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        state_file::sync_parent(&self.directory)?;
        let path = self.path(uuid);
        state_file::put_in_place(&path, |file| file.write_all(record.text().as_bytes()))?;
        state_file::sync_parent(&path)
    }

    pub fn remove(&self, uuid: Uuid) -> io::Result<()> {
        let path = self.path(uuid);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| state_file::sync_parent(&path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rocewell_volume::reservation::Access;

    use super::*;

    const FORMAT_1: &str = r#"{"format":1,"volume":"db","fingerprint":"null","boot_id":"earlier","reservation":{"kind":"write-exclusive-registrants-only","generation":3,"persists":true,"registrants":[{"host_id":"01010101-0101-0101-0101-010101010101","host_nqn":"a","key":18446744073709551615,"is_holder":true}]}}"#;

    #[test]
    fn format_1_opens_and_nothing_else_passes_for_it() {
        let record = Record::parse(FORMAT_1).unwrap();
        assert_eq!(record.text().trim(), FORMAT_1);
        assert_eq!([1, 2].map(|id| record.reservation.access(Some([id; 16]))), [Access::Full, Access::Read]);
        assert!(matches!(Record::parse(r#"{"format":2}"#), Err(RecordError::Format(2))));
        assert!(matches!(Record::parse(&FORMAT_1[..100]), Err(RecordError::Syntax(_))));
        let without_holder = FORMAT_1.replace(r#""is_holder":true"#, r#""is_holder":false"#);
        assert!(matches!(Record::parse(&without_holder), Err(RecordError::Inconsistent)));
    }

    #[test]
    fn a_reboot_ends_only_what_is_not_to_persist() {
        let state_dir = tempfile::tempdir().unwrap();
        let records = Records::new(state_dir.path()).unwrap();
        for (persists, is_same_boot) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut record = Record::parse(FORMAT_1).unwrap();
            record.reservation.persists = persists;
            if is_same_boot {
                record = records.record(record.volume, record.fingerprint, record.reservation);
            }
            records.write(Uuid::nil(), &record).unwrap();
            let [(_, Ok(found))] = &records.read_all().unwrap()[..] else { panic!() };
            assert_eq!(found.reservation.kind.is_some(), persists || is_same_boot);
        }
    }
}
