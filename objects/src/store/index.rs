//! A bucket's keys, in one redb file.

use std::os::fd::OwnedFd;
use std::sync::{PoisonError, RwLock};

use redb::backends::FileBackend;
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use rustix::fs::OFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::directory::open_file;
use super::records::{Body, BodyId};
use super::{StoreError, cannot};

pub const FILE: &str = "index.redb";
const CACHE_BYTES: usize = 16 << 20;

/// Of JSON records.
pub type Definition = TableDefinition<'static, &'static [u8], &'static [u8]>;

/// By key.
pub const SUMMARIES: Definition = TableDefinition::new("summaries");
pub const OBJECTS: Definition = TableDefinition::new("objects");
/// By key, a zero byte, and the upload's id.
pub const UPLOADS: Definition = TableDefinition::new("uploads");
/// By the upload's id, and the part's number as two bytes.
pub const PARTS: Definition = TableDefinition::new("parts");
/// Every body that an object or a part names.
const BODIES: TableDefinition<u128, ()> = TableDefinition::new("bodies");

macro_rules! index_errors {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for StoreError {
            fn from(error: redb::$error) -> Self {
                Self::Index(error.into())
            }
        }
    )*};
}

index_errors!(CommitError, DatabaseError, StorageError, TableError, TransactionError);

pub fn make(directory: &OwnedFd) -> Result<(), StoreError> {
    let file = open_file(directory, FILE, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC);
    let database =
        Database::builder().create_with_backend(FileBackend::new(file.map_err(cannot("make the index"))?))?;
    let transaction = database.begin_write()?;
    for table in [SUMMARIES, OBJECTS, UPLOADS, PARTS] {
        transaction.open_table(table)?;
    }
    transaction.open_table(BODIES)?;
    Ok(transaction.commit()?)
}

pub struct Index {
    /// After a failure of its file, such as a full disk, redb refuses everything until it is opened again.
    database: RwLock<Option<Database>>,
    directory: OwnedFd,
}

impl Index {
    pub fn open(directory: OwnedFd) -> Result<Self, StoreError> {
        let index = Self { database: RwLock::new(None), directory };
        index.names(BodyId::nil()).map(|_| index)
    }

    fn open_database(&self) -> Result<Database, StoreError> {
        let file = open_file(&self.directory, FILE, OFlags::RDWR).map_err(cannot("open index.redb"))?;
        // redb would take an empty file for a new index, by which every body is garbage.
        if file.metadata().map_err(cannot("open index.redb"))?.len() == 0 {
            return Err(StoreError::Damaged(FILE));
        }
        Ok(Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(FileBackend::new(file))?)
    }

    fn with<T>(&self, work: impl FnOnce(&Database) -> Result<T, StoreError>) -> Result<T, StoreError> {
        let exclusive = || self.database.write().unwrap_or_else(PoisonError::into_inner);
        let outcome = loop {
            if let Some(database) = &*self.database.read().unwrap_or_else(PoisonError::into_inner) {
                break work(database);
            }
            let mut database = exclusive();
            if database.is_none() {
                *database = Some(self.open_database()?);
            }
        };
        if matches!(outcome, Err(StoreError::Index(_))) {
            *exclusive() = None;
        }
        outcome
    }

    pub fn read<T>(
        &self,
        work: impl FnOnce(&ReadTransaction) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.with(|database| work(&database.begin_read()?))
    }

    /// One at a time. What `work` did is durable if it gives `Ok(Ok(_))`, and is undone otherwise.
    pub fn write<T, E>(
        &self,
        work: impl FnOnce(&Change) -> Result<Result<T, E>, StoreError>,
    ) -> Result<Result<T, E>, StoreError> {
        self.with(|database| {
            let mut transaction = database.begin_write()?;
            // Clients choose what is written, and with one phase a crash relies on a checksum that they could match.
            transaction.set_two_phase_commit(true);
            let change = Change(transaction);
            let verdict = work(&change)?;
            if verdict.is_ok() {
                change.0.commit()?;
            }
            Ok(verdict)
        })
    }

    pub fn names(&self, body: BodyId) -> Result<bool, StoreError> {
        self.read(|transaction| Ok(transaction.open_table(BODIES)?.get(body.as_u128())?.is_some()))
    }
}

pub fn decode<T: DeserializeOwned>(record: &[u8]) -> Result<T, StoreError> {
    serde_json::from_slice(record).map_err(|_| StoreError::Damaged("a record of the index"))
}

pub fn get<T: DeserializeOwned>(
    table: &impl ReadableTable<&'static [u8], &'static [u8]>,
    key: &[u8],
) -> Result<Option<T>, StoreError> {
    table.get(key)?.map(|record| decode(record.value())).transpose()
}

pub struct Change(pub WriteTransaction);

impl Change {
    pub fn get<T: DeserializeOwned>(&self, table: Definition, key: &[u8]) -> Result<Option<T>, StoreError> {
        get(&self.0.open_table(table)?, key)
    }

    /// Returns the record that was there.
    pub fn set<T: Serialize + DeserializeOwned>(
        &self,
        table: Definition,
        key: &[u8],
        record: Option<&T>,
    ) -> Result<Option<T>, StoreError> {
        let mut table = self.0.open_table(table)?;
        let old = match record {
            Some(record) => {
                table.insert(key, &serde_json::to_vec(record).expect("a record is plain data")[..])?
            }
            None => table.remove(key)?,
        };
        old.map(|old| decode(old.value())).transpose()
    }

    pub fn rename_bodies(&self, named: &[Body], unnamed: &[Body]) -> Result<(), StoreError> {
        let mut table = self.0.open_table(BODIES)?;
        unnamed.iter().try_for_each(|body| table.remove(body.id.as_u128()).map(drop))?;
        Ok(named.iter().try_for_each(|body| table.insert(body.id.as_u128(), ()).map(drop))?)
    }
}
