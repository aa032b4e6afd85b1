//! A pool's files. Each entry is built under `drafts`, and takes its name with one rename. It leaves the same way.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use rocewell_config::{DATA_FILE, Name, VOLUMES_DIRECTORY};
use rocewell_volume::{OpenError, Place, reflink};
use rustix::fs::{OFlags, RenameFlags, renameat_with};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::PoolError;

/// Of the tree, and of each record in it.
const FORMAT: u32 = 1;
const MARK: &str = "pool.json";
const RECORD: &str = "record.json";
/// A mark or a record, until it is whole.
const UNFINISHED: &str = "unfinished.json";
const DRAFTS: &str = "drafts";
const DIRECTORIES: [&str; 3] = [Kind::Volume.directory(), Kind::Snapshot.directory(), DRAFTS];

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Volume,
    Snapshot,
}

impl Kind {
    pub const fn directory(self) -> &'static str {
        match self {
            Self::Volume => VOLUMES_DIRECTORY,
            Self::Snapshot => "snapshots",
        }
    }

    fn word(self) -> &'static str {
        self.directory().trim_end_matches('s')
    }

    fn entry(self, name: &Name) -> PathBuf {
        Path::new(self.directory()).join(name.as_str())
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Serialize, Deserialize)]
struct Mark {
    id: Uuid,
}

pub(super) struct Tree {
    /// Locked. Every path starts from it, so none leads to the disk beneath once its own is unmounted.
    pub directory: File,
    pub path: PathBuf,
    pub id: String,
    pub filesystem: u64,
    /// When the entries last changed, as far as whoever was given them knows.
    known: Mutex<Option<[SystemTime; 2]>>,
}

impl Tree {
    pub fn open(
        path: &Path,
        root: Option<&Path>,
        expected: Option<&str>,
        must_exist: bool,
    ) -> Result<Self, PoolError> {
        let mut tree = Self::find(path, root, expected, must_exist)?;
        tree.directory.try_lock().map_err(|_| PoolError::Locked(format!("{path:?}")))?;
        if expected.is_none() {
            let mark = if tree.has(MARK)? { tree.read_json(MARK.as_ref())? } else { tree.make()? };
            tree.id = mark.id.to_string();
        }
        // A copy may have left empty ones out.
        tree.make_directories().map(|()| tree)
    }

    /// Not locked, and without its id unless one is `expected`.
    pub fn find(
        path: &Path,
        root: Option<&Path>,
        expected: Option<&str>,
        must_exist: bool,
    ) -> Result<Self, PoolError> {
        let may_be_made = expected.is_none() && !must_exist;
        let place = format!("{:?}", path.parent().unwrap_or(path));
        let directory = match open_directory(path, root, may_be_made) {
            Err(error) if error.is_absent() && !may_be_made => return Err(PoolError::Absent(place)),
            opened => opened?,
        };
        let filesystem = reflink::space_id(&directory).map_err(PoolError::file("examine", path))?;
        let id = expected.unwrap_or_default().to_owned();
        let tree = Self { directory, path: path.into(), id, filesystem, known: None.into() };
        match expected {
            Some(_) if !tree.has(MARK)? => Err(PoolError::Absent(place)),
            Some(id) if tree.read_json::<Mark>(MARK.as_ref())?.id.to_string() != id => {
                Err(PoolError::Other(place))
            }
            _ => Ok(tree),
        }
    }

    fn make(&self) -> Result<Mark, PoolError> {
        self.require_only("".as_ref(), &[&DIRECTORIES[..], &[UNFINISHED]].concat())?;
        let mark = Mark { id: Uuid::new_v4() };
        self.write_json(MARK.as_ref(), &mark).map(|()| mark)
    }

    fn make_directories(&self) -> Result<(), PoolError> {
        for name in DIRECTORIES.into_iter().filter(|name| !self.at(name).exists()) {
            DirBuilder::new().mode(0o700).create(self.at(name)).map_err(self.failed("make", name))?;
            self.sync("")?;
        }
        Ok(())
    }

    fn at(&self, inner: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.directory.as_raw_fd())).join(inner)
    }

    fn failed<E: Into<io::Error>, P: AsRef<Path>>(
        &self,
        action: &'static str,
        inner: P,
    ) -> impl FnOnce(E) -> PoolError + use<E, P> {
        let path = self.path.join(inner);
        move |source| PoolError::File { action, path, source: source.into() }
    }

    fn has(&self, inner: impl AsRef<Path>) -> Result<bool, PoolError> {
        match self.at(&inner).try_exists() {
            Err(error) if error.kind() == ErrorKind::NotADirectory => Ok(false),
            found => found.map_err(self.failed("examine", inner)),
        }
    }

    fn sync(&self, inner: impl AsRef<Path>) -> Result<(), PoolError> {
        File::open(self.at(&inner)).and_then(|it| it.sync_all()).map_err(self.failed("sync", inner))
    }

    fn list(&self, inner: &Path) -> Result<Vec<String>, PoolError> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        fs::read_dir(self.at(inner))
            .and_then(|all| all.map(name).collect())
            .map_err(self.failed("list", inner))
    }

    fn require_only(&self, inner: &Path, ours: &[&str]) -> Result<(), PoolError> {
        let foreign = self.list(inner)?.into_iter().find(|name| !ours.contains(&name.as_str()));
        let Some(path) = foreign.map(|name| self.path.join(inner).join(name)) else { return Ok(()) };
        Err(PoolError::InUse(format!("Rocewell did not make {path:?}; move that away first")))
    }

    fn read_json<T: DeserializeOwned>(&self, inner: &Path) -> Result<T, PoolError> {
        #[derive(Deserialize)]
        struct Anything {}

        let bytes = fs::read(self.at(inner)).map_err(self.failed("read", inner))?;
        match serde_json::from_slice::<Versioned<Anything>>(&bytes)
            .map_err(self.failed("read", inner))?
            .format
        {
            FORMAT => Ok(serde_json::from_slice::<Versioned<T>>(&bytes)
                .map_err(self.failed("read", inner))?
                .content),
            found => Err(PoolError::Format { place: format!("{:?}", self.path.join(inner)), found }),
        }
    }

    fn write_json(&self, inner: &Path, content: &impl Serialize) -> Result<(), PoolError> {
        let write = || {
            let unfinished = self.at(inner.with_file_name(UNFINISHED));
            let mut file = options().write(true).create(true).truncate(true).open(&unfinished)?;
            file.write_all(&serde_json::to_vec_pretty(&Versioned { format: FORMAT, content })?)?;
            file.sync_all()?;
            fs::rename(unfinished, self.at(inner))
        };
        write().map_err(self.failed("write", inner))?;
        self.sync(inner.parent().unwrap_or(inner))
    }

    /// Fails once its disk has been unmounted or covered, or it has been moved.
    pub fn require_in_place(&self) -> Result<(), PoolError> {
        let inode = |path: PathBuf| match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => {
                found.map(|found| Some((found.dev(), found.ino()))).map_err(self.failed("examine", MARK))
            }
        };
        let (own, named) = (inode(self.at(MARK))?, inode(self.path.join(MARK))?);
        let is_there = own.is_some() && own == named;
        let place = self.path.parent().unwrap_or(&self.path);
        is_there.then_some(()).ok_or_else(|| PoolError::Absent(format!("{place:?}")))
    }

    fn changed_at(&self) -> Result<[SystemTime; 2], PoolError> {
        let time = |kind: Kind| {
            let inner = kind.directory();
            self.at(inner).metadata().and_then(|it| it.modified()).map_err(self.failed("examine", inner))
        };
        Ok([time(Kind::Volume)?, time(Kind::Snapshot)?])
    }

    /// Whether something else has added or removed an entry since the last call, as a restore does.
    pub fn take_foreign_change(&self) -> Result<bool, PoolError> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.changed_at()?;
        Ok(known.replace(now) != Some(now))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let was_current = self.changed_at().ok() == *known;
        match renameat_with(&self.directory, from, &self.directory, to, RenameFlags::NOREPLACE) {
            // NFS and ZFS have no flags. Even so, a directory replaces only an empty one.
            Err(rustix::io::Errno::INVAL) => rustix::fs::renameat(&self.directory, from, &self.directory, to),
            renamed => renamed,
        }?;
        *known = self.changed_at().ok().filter(|_| was_current);
        Ok(())
    }

    pub fn names(&self, kind: Kind) -> Result<Vec<Name>, PoolError> {
        Ok(self.list(kind.directory().as_ref())?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Its record, and what its data is like. Without a record it is not ours.
    pub fn read<T: DeserializeOwned>(&self, kind: Kind, name: &Name) -> Result<(T, Metadata), PoolError> {
        let entry = kind.entry(name);
        if !self.has(entry.join(RECORD))? {
            return Err(PoolError::Missing(kind.word(), name.to_string()));
        }
        let (record, data) = (self.read_json(&entry.join(RECORD))?, entry.join(DATA_FILE));
        Ok((record, self.at(&data).symlink_metadata().map_err(self.failed("examine", data))?))
    }

    pub fn rewrite(&self, kind: Kind, name: &Name, record: &impl Serialize) -> Result<(), PoolError> {
        self.write_json(&kind.entry(name).join(RECORD), record)
    }

    /// Zero if it has gone.
    pub fn length(&self, kind: Kind, name: &Name) -> u64 {
        self.at(kind.entry(name).join(DATA_FILE)).symlink_metadata().map_or(0, |found| found.len())
    }

    pub fn data_path(&self, kind: Kind, name: &Name) -> PathBuf {
        self.path.join(kind.entry(name)).join(DATA_FILE)
    }

    pub fn data(&self, kind: Kind, name: &Name, is_written: bool) -> Result<File, PoolError> {
        let inner = kind.entry(name).join(DATA_FILE);
        options().read(true).write(is_written).open(self.at(&inner)).map_err(self.failed("open", inner))
    }

    /// An entry with empty data, and no name yet.
    pub fn draft(&self, kind: Kind, name: &Name) -> Result<Draft<'_>, PoolError> {
        self.require_in_place()?;
        if self.at(kind.entry(name)).symlink_metadata().is_ok() {
            return Err(PoolError::Exists(kind.word(), name.to_string()));
        }
        let inner = Path::new(DRAFTS).join(Uuid::new_v4().to_string());
        let make = || {
            DirBuilder::new().mode(0o700).create(self.at(&inner))?;
            options().read(true).write(true).create_new(true).open(self.at(inner.join(DATA_FILE)))
        };
        let data = make()
            .inspect_err(|_| _ = self.discard(&inner))
            .map_err(self.failed("make", kind.entry(name)))?;
        Ok(Draft { tree: self, inner, kind, name: name.clone(), data })
    }

    /// Whether there is anything to delete.
    pub fn check_deletion(&self, kind: Kind, name: &Name) -> Result<bool, PoolError> {
        let entry = kind.entry(name);
        if !self.has(entry.join(RECORD))? {
            return Ok(false);
        }
        self.require_only(&entry, &[DATA_FILE, RECORD, UNFINISHED]).map(|()| true)
    }

    pub fn delete(&self, kind: Kind, name: &Name) -> Result<(), PoolError> {
        let (entry, draft) = (kind.entry(name), Path::new(DRAFTS).join(Uuid::new_v4().to_string()));
        if !self.check_deletion(kind, name)? {
            return Ok(());
        }
        self.rename(&entry, &draft).map_err(self.failed("delete", &entry))?;
        self.sync(kind.directory()).inspect_err(|_| _ = self.rename(&draft, &entry))?;
        // It has gone. What cannot be freed now is freed when the pool next opens.
        self.discard(&draft).unwrap_or_else(|error| log::warn!("{}", self.failed("free", &draft)(error)));
        Ok(())
    }

    fn discard(&self, draft: &Path) -> io::Result<()> {
        for name in [DATA_FILE, RECORD, UNFINISHED] {
            unless_absent(fs::remove_file(self.at(draft.join(name))))?;
        }
        unless_absent(fs::remove_dir(self.at(draft)))
    }

    pub fn clear_drafts(&self) -> Result<(), PoolError> {
        for name in self.list(DRAFTS.as_ref())?.iter().filter(|name| Uuid::try_parse(name).is_ok()) {
            let draft = Path::new(DRAFTS).join(name);
            self.discard(&draft).unwrap_or_else(|error| log::warn!("{}", self.failed("free", &draft)(error)));
        }
        Ok(())
    }

    pub fn dissolve(&self) -> Result<(), PoolError> {
        self.require_in_place()?;
        self.require_only("".as_ref(), &[&DIRECTORIES[..], &[MARK, UNFINISHED]].concat())?;
        DIRECTORIES.into_iter().try_for_each(|name| self.require_only(name.as_ref(), &[]))?;
        let remove = || {
            DIRECTORIES.into_iter().try_for_each(|name| fs::remove_dir(self.at(name)))?;
            [UNFINISHED, MARK]
                .into_iter()
                .try_for_each(|name| unless_absent(fs::remove_file(self.at(name))))?;
            let above = File::open(self.at(".."))?;
            let name = self.path.file_name().unwrap_or_default();
            rustix::fs::unlinkat(&above, name, rustix::fs::AtFlags::REMOVEDIR)?;
            above.sync_all()
        };
        remove().map_err(self.failed("remove", ""))
    }
}

/// Dropping it leaves nothing behind.
pub(super) struct Draft<'a> {
    tree: &'a Tree,
    inner: PathBuf,
    kind: Kind,
    name: Name,
    pub data: File,
}

impl Draft<'_> {
    pub fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> PoolError + use<> {
        self.tree.failed(action, self.kind.entry(&self.name).join(DATA_FILE))
    }

    pub fn commit(self, record: &impl Serialize) -> Result<(), PoolError> {
        let entry = self.kind.entry(&self.name);
        self.data.sync_all().map_err(self.failed("sync"))?;
        self.tree.write_json(&self.inner.join(RECORD), record)?;
        self.tree.rename(&self.inner, &entry).map_err(self.tree.failed("make", &entry))?;
        // A failure must mean that it does not exist.
        self.tree.sync(self.kind.directory()).inspect_err(|_| _ = self.tree.rename(&entry, &self.inner))
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        _ = self.tree.discard(&self.inner);
    }
}

fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.mode(0o600).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}

fn open_directory(path: &Path, root: Option<&Path>, may_be_made: bool) -> Result<File, OpenError> {
    let open = |path: &Path| {
        root.map_or_else(|| Place::anywhere(path), |root| Place::beneath(root, path))?.directory(may_be_made)
    };
    match (open(path), path.parent()) {
        (Err(error), Some(parent)) if may_be_made && error.is_absent() => {
            open(parent).and_then(|_| open(path))
        }
        (opened, _) => opened,
    }
    .map(File::from)
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
