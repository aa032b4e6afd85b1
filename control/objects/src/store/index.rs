//! A bucket's keys, in one redb file.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use redb::backends::FileBackend;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction,
};
use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::Errno;
use serde::de::DeserializeOwned;

use super::bodies::{self, Bodies};
use super::directory::{self, Label, open_file};
use super::index_file::{Backend, IndexFile};
use super::location::{Location, RESCUED};
use super::marks::{Mark, Marker, StateMarker};
use super::records::{BodyId, decode};
use super::{Expected, Loss, Result, StoreError, Verdict, cannot, migration, sweep};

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
/// One record, with an empty key.
pub const TOTALS: Definition = TableDefinition::new("totals");
/// Texts, by name.
pub const SETTINGS: Definition = TableDefinition::new("settings");
/// Every file that an object or a part names.
pub const FILES: TableDefinition<u128, ()> = TableDefinition::new("files");
/// For each that has more than one name, how many more.
pub const SHARES: TableDefinition<u128, u64> = TableDefinition::new("shares");
/// How many commits each opening has made. The first commit makes the table.
const RUNS: TableDefinition<u64, u64> = TableDefinition::new("runs");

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

pub fn make(directory: &OwnedFd) -> Result<()> {
    let file = open_file(directory, FILE, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC);
    let database =
        Database::builder().create_with_backend(FileBackend::new(file.map_err(cannot("make the index"))?))?;
    let transaction = database.begin_write()?;
    make_tables(&transaction)?;
    Ok(transaction.commit()?)
}

pub fn make_tables(transaction: &WriteTransaction) -> Result<()> {
    for table in [SUMMARIES, OBJECTS, UPLOADS, PARTS, TOTALS, SETTINGS] {
        transaction.open_table(table)?;
    }
    transaction.open_table(FILES)?;
    transaction.open_table(SHARES)?;
    Ok(())
}

pub struct Index {
    /// After a failure of its file, such as a full disk, redb refuses everything until it is opened again.
    database: RwLock<Option<Database>>,
    pub file: Arc<IndexFile>,
    location: Location,
    bodies: Arc<Bodies>,
    /// Among the bodies.
    marker: Option<Marker>,
    state_marker: Option<StateMarker>,
    is_run_recorded: AtomicBool,
}

impl Index {
    pub fn open(
        directory: OwnedFd,
        label: &Label,
        bodies: Arc<Bodies>,
        expected: Expected<'_>,
    ) -> Result<Self> {
        let file = match open_file(&directory, FILE, OFlags::RDWR) {
            Err(Errno::NOENT) => return Err(StoreError::Damaged(FILE)),
            file => file.map_err(cannot("open index.redb"))?,
        };
        // redb would take an empty file for a new index.
        if file.metadata().map_err(cannot("open index.redb"))?.len() == 0 {
            return Err(StoreError::Damaged(FILE));
        }
        let mut index = Self {
            database: RwLock::new(None),
            location: Location::new(directory, expected.path, &file, &bodies.directory)
                .map_err(cannot("examine the directory"))?,
            file: Arc::new(IndexFile::new(file).map_err(cannot("read index.redb"))?),
            bodies,
            marker: None,
            state_marker: None,
            is_run_recorded: AtomicBool::new(false),
        };
        index.follow_marks(expected)?;
        // The label goes first, and only for a bucket that is fit to be served.
        if !label.is_current() {
            if !index.bodies.has_free(migration::ROOM_BYTES) {
                return Err(StoreError::NoRoomToMigrate);
            }
            directory::upgrade(index.directory(), label)?;
            index.location.adopt_label().map_err(cannot("examine bucket.json"))?;
        }
        migration::migrate(&index)?;
        // A full disk may refuse it, and the bucket must open so that it can be emptied.
        _ = index.record_run();
        index.names(BodyId::nil())?;
        // It has no acknowledged change that this index lacks.
        _ = fs::unlinkat(index.directory(), RESCUED, AtFlags::empty());
        Ok(index)
    }

    fn follow_marks(&mut self, expected: Expected<'_>) -> Result<()> {
        let data = self.bodies.directory.try_clone().map_err(cannot("hold the data directory"))?;
        if expected.is_accepted {
            sweep::set_aside(self.directory(), self.directory(), RESCUED)?;
            // From now on no sweep deletes a body of those runs, which a later index may name.
            let Ok(_) =
                self.commit(|transaction| Ok(Ok::<_, Infallible>(transaction.delete_table(RUNS)?)))?;
        } else {
            let mut marks = Mark::all_in(&data).map_err(cannot("read the data directory"))?;
            if marks.is_empty() && self.read(|transaction| Ok(runs(transaction)?.is_some()))? {
                return Err(StoreError::Unmarked);
            }
            if let (Some(state_marker), Some(_)) = (expected.state_marker, expected.id) {
                marks.extend(StateMarker::marks_in(state_marker));
            }
            for mark in marks {
                if self.commits_of(mark.run)? < mark.commits {
                    return Err(StoreError::Stale);
                }
            }
        }
        self.marker =
            Some(Marker::new(data, expected.is_accepted).map_err(cannot("mark the data directory"))?);
        let afresh = expected.is_accepted || expected.id.is_none();
        self.state_marker = expected.state_marker.map(|path| StateMarker::new(path, afresh));
        Ok(())
    }

    pub fn directory(&self) -> &OwnedFd {
        &self.location.directory
    }

    /// Records this opening, before it writes a body.
    pub fn record_run(&self) -> Result<()> {
        if !self.is_run_recorded.load(Ordering::Acquire) {
            self.write(|_| Ok(Ok::<_, Infallible>(())))?;
            self.is_run_recorded.store(true, Ordering::Release);
        }
        self.require_kept()
    }

    pub fn commits_of(&self, run: u64) -> Result<u64> {
        self.read(|transaction| match runs(transaction)? {
            Some(runs) => Ok(runs.get(run)?.map_or(0, |commits| commits.value())),
            None => Ok(0),
        })
    }

    /// Of this opening.
    pub fn commits(&self) -> Result<u64> {
        self.commits_of(self.bodies.run)
    }

    /// It does not block.
    pub fn require_kept(&self) -> Result<()> {
        self.file.loss().map_or(Ok(()), |loss| Err(loss.into()))
    }

    pub fn lose(&self, loss: Loss) {
        self.file.lose(loss);
    }

    /// Whether the next opening would find this index. If not, it serves nothing more.
    pub fn verify(&self) -> Result<()> {
        self.location.verify().map_err(|loss| self.file.lose(loss))?;
        let content = self.file.verify().map_err(cannot("read index.redb"));
        self.require_kept().and(content)
    }

    /// Also makes the marks durable.
    pub fn check(&self) -> Result<()> {
        self.verify()?;
        self.mark(|marker| marker.verify().and_then(|()| marker.sync()))?;
        if let (Some(state_marker), Some(own)) = (&self.state_marker, &self.marker) {
            state_marker.check(own);
        }
        Ok(())
    }

    /// Fails if the index is lost, after saving it if nothing else has it.
    pub fn rescue(&self) -> Result<()> {
        if !matches!(self.file.loss(), None | Some(Loss::Purged | Loss::Overwritten)) {
            self.location.rescue(|copy| self.file.copy_to(copy)).map_err(StoreError::Unrescued)?;
        }
        self.require_kept()
    }

    fn mark(&self, work: impl Fn(&Marker) -> Result<(), Errno>) -> Result<()> {
        match self.marker.as_ref().map_or(Ok(()), work) {
            Err(Errno::NOENT) => Err(self.file.lose(Loss::Entry(bodies::DIRECTORY)).into()),
            outcome => outcome.map_err(cannot("mark the data directory")),
        }
    }

    fn with<T>(&self, work: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        self.require_kept()?;
        let exclusive = || self.database.write().unwrap_or_else(PoisonError::into_inner);
        let outcome = loop {
            if let Some(database) = &*self.database.read().unwrap_or_else(PoisonError::into_inner) {
                break self.bodies.failures.timed(|| work(database));
            }
            let mut database = exclusive();
            if database.is_none() {
                let backend = Backend(self.file.clone());
                match Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(backend) {
                    Ok(opened) => *database = Some(opened),
                    Err(error) => break Err(error.into()),
                }
            }
        };
        if let Err(error) = &outcome {
            if matches!(error, StoreError::Index(_)) {
                *exclusive() = None;
            }
            self.require_kept()?;
            self.bodies.failures.note(error);
        }
        outcome
    }

    pub fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        self.with(|database| work(&database.begin_read()?))
    }

    /// One at a time. What `work` did is durable if it gives `Ok(Ok(_))`, and is undone otherwise.
    pub fn write<T, E>(&self, work: impl FnOnce(&WriteTransaction) -> Verdict<T, E>) -> Verdict<T, E> {
        self.verify()?;
        let mut mark = Mark { run: self.bodies.run, commits: 0 };
        let verdict = self.commit(|transaction| {
            let mut runs = transaction.open_table(RUNS)?;
            mark.commits = runs.get(mark.run)?.map_or(0, |commits| commits.value()) + 1;
            runs.insert(mark.run, mark.commits)?;
            drop(runs);
            work(transaction)
        })?;
        if verdict.is_ok() {
            self.verify()?;
            self.mark(|marker| marker.advance(mark)).inspect_err(|error| self.bodies.failures.note(error))?;
            self.state_marker.iter().for_each(|state_marker| state_marker.advance(mark));
        }
        Ok(verdict)
    }

    fn commit<T, E>(&self, work: impl FnOnce(&WriteTransaction) -> Verdict<T, E>) -> Verdict<T, E> {
        self.with(|database| {
            let mut transaction = database.begin_write()?;
            // Clients choose what is written, and with one phase a crash relies on a checksum that they could match.
            transaction.set_two_phase_commit(true);
            let verdict = work(&transaction)?;
            if verdict.is_ok() {
                transaction.commit()?;
            }
            Ok(verdict)
        })
    }

    pub fn names(&self, body: BodyId) -> Result<bool> {
        self.read(|transaction| Ok(transaction.open_table(FILES)?.get(body.as_u128())?.is_some()))
    }
}

fn runs(transaction: &ReadTransaction) -> Result<Option<redb::ReadOnlyTable<u64, u64>>> {
    match transaction.open_table(RUNS) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => Ok(Some(table?)),
    }
}

pub fn get<T: DeserializeOwned>(
    table: &impl ReadableTable<&'static [u8], &'static [u8]>,
    key: &[u8],
) -> Result<Option<T>> {
    table.get(key)?.map(|record| decode(record.value())).transpose()
}
