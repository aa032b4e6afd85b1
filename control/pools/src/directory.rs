//! Volumes and snapshots as files in a directory. Snapshots and clones are reflinks.

mod ledger;
mod mounts;
mod tree;

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rocewell_config::{Labels, Name};
use rocewell_volume::reflink;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::ledger::Account;
pub use self::ledger::{Charge, Ledger, PlainFile};
use self::tree::{Draft, Kind, Tree};
use crate::{
    Contents, Cut, NewVolume, PoolError, SnapshotRecord, Source, Store, StoredSnapshot, StoredVolume, Survey,
    Take, Target,
};

const NO_REFLINK_CURE: &str = "keep the volume on XFS (made with reflink=1) or btrfs, or in a Ceph pool";

#[derive(Serialize, Deserialize)]
struct VolumeRecord {
    block_size: u64,
}

pub struct Directory {
    tree: Arc<Tree>,
    account: Arc<Account>,
}

impl Directory {
    /// Where each snapshot has its directory.
    pub const SNAPSHOTS: &str = Kind::Snapshot.directory();

    /// `path` may not lead out of `root`. It is made, with its parent, unless an id is `expected` or it `must_exist`.
    pub fn open(
        path: &Path,
        root: Option<&Path>,
        expected: Option<&str>,
        must_exist: bool,
        ledger: &Ledger,
    ) -> Result<Self, PoolError> {
        if expected.is_none() {
            mounts::require_mounted(path)?;
        }
        let tree = Arc::new(Tree::open(path, root, expected, must_exist)?);
        tree.clear_drafts()?;
        Ok(Self { account: ledger.enter(&tree), tree })
    }

    /// Fails if [`Self::open`] would, as far as can be told without writing or locking.
    pub fn examine(path: &Path, expected: Option<&str>) -> Result<(), PoolError> {
        if expected.is_some() {
            return Tree::find(path, None, expected, true).map(drop);
        }
        mounts::require_mounted(path)?;
        let above = path.ancestors().nth(2).unwrap_or(path);
        std::fs::read_dir(above).map(drop).map_err(PoolError::file("reach", above))
    }

    /// Whether a file can have snapshots beside it.
    pub fn require_reflinks(file: &Path) -> Result<(), PoolError> {
        open_source(file).map(drop)
    }

    fn require_near(&self, source: &File) -> Result<(), PoolError> {
        match reflink::space_id(source).map_err(PoolError::file("examine the source for", &self.tree.path))? {
            filesystem if filesystem == self.tree.filesystem => Ok(()),
            _ => Err(PoolError::Unsupported {
                cause: "a clone shares its source's blocks, and the source is on another filesystem".into(),
                cure: "make it in the source's pool, or in a pool on the source's filesystem",
            }),
        }
    }

    /// Has the dataplane fill a draft from a volume, all of whose blocks may then need a second copy.
    /// `own` is what the draft can take besides.
    fn capture(
        &self,
        draft: &Draft<'_>,
        (file, take): (Option<&Path>, Take<'_>),
        own: u64,
        overcommit: bool,
    ) -> Result<(Cut, Charge), PoolError> {
        let path = file.ok_or(PoolError::Unsupported {
            cause: "the source is not a file".into(),
            cure: "make the clone in the source's pool",
        })?;
        let source = open_source(path)?;
        self.require_near(&source)?;
        let unshared = || reflink::exclusive_bytes(&source).map_err(PoolError::file("examine", path));
        let most = own.saturating_add(allocated(&source, path)?);
        let early = self.account.admit(most, || Ok(own.saturating_add(unshared()?)), overcommit)?;
        reflink::match_cow(&draft.data, &source).map_err(draft.failed("prepare"))?;
        let cut = take(Target::File(draft.data.try_clone().map_err(draft.failed("open"))?.into()))?;
        drop(early);
        // Hosts have written since. A new count sees what the source now shares with the draft.
        let most = own.saturating_add(allocated(&draft.data, path)?);
        Ok((cut, self.account.admit(most, || Ok(own), overcommit)?))
    }

    fn volume(&self, name: &Name) -> Result<StoredVolume, PoolError> {
        let (VolumeRecord { block_size }, data) = self.tree.read(Kind::Volume, name)?;
        let size = data.len() - data.len().checked_rem(block_size).unwrap_or(0);
        let born = data.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let id = Uuid::from_u64_pair(data.ino(), born.unwrap_or_default().as_nanos() as u64);
        Ok(StoredVolume { id, size, block_size, allocated: Some((data.blocks() * 512).min(size)) })
    }

    fn snapshot(&self, name: &Name) -> Result<StoredSnapshot, PoolError> {
        let (SnapshotFile { size, record }, data) = self.tree.read(Kind::Snapshot, name)?;
        if data.len() < size {
            return Err(PoolError::Mismatch(format!("the data of snapshot \"{name}\" has been cut short")));
        }
        Ok(StoredSnapshot { record, size, allocated: (data.blocks() * 512).min(size) })
    }

    fn contents(&self) -> Result<Contents, PoolError> {
        let mut contents = Contents::default();
        for name in self.tree.names(Kind::Volume)? {
            match self.volume(&name) {
                Ok(volume) => _ = contents.volumes.insert(name, volume),
                Err(PoolError::Missing(..)) => {}
                Err(error) => contents.damaged.push(error.to_string()),
            }
        }
        for name in self.tree.names(Kind::Snapshot)? {
            match self.snapshot(&name) {
                Ok(snapshot) => _ = contents.snapshots.insert(name, snapshot),
                Err(PoolError::Missing(..)) => {}
                Err(error) => contents.damaged.push(error.to_string()),
            }
        }
        Ok(contents)
    }
}

#[derive(Serialize, Deserialize)]
struct SnapshotFile {
    size: u64,
    #[serde(flatten)]
    record: SnapshotRecord,
}

impl Store for Directory {
    fn id(&self) -> String {
        self.tree.id.clone()
    }

    fn survey(&self) -> Result<Survey, PoolError> {
        self.tree.require_in_place()?;
        let contents = self.tree.take_foreign_change()?.then(|| self.contents()).transpose()?;
        Ok(Survey { usage: self.account.usage()?, contents })
    }

    fn create_volume(&self, volume: NewVolume<'_>, overcommit: bool) -> Result<StoredVolume, PoolError> {
        let NewVolume { name, size, block_size, source } = volume;
        let draft = self.tree.draft(Kind::Volume, name)?;
        let charge = match source {
            None => {
                reflink::disable_cow(&draft.data).map_err(draft.failed("prepare"))?;
                self.account.admit(size, || Ok(size), overcommit)?
            }
            Some(Source::Volume(_, file, take)) => self.capture(&draft, (file, take), size, overcommit)?.1,
            Some(Source::Snapshot(_, Target::File(source))) => {
                let source = File::from(source);
                self.require_near(&source)?;
                let charge = self.account.admit(size, || Ok(size), overcommit)?;
                reflink::match_cow(&draft.data, &source).map_err(draft.failed("prepare"))?;
                reflink::clone_file(&draft.data, &source).map_err(draft.failed("clone the snapshot into"))?;
                charge
            }
            Some(Source::Snapshot(_, Target::Image(_))) => {
                let cause = "the snapshot is in a Ceph pool".into();
                return Err(PoolError::Unsupported { cause, cure: "make the clone in that pool" });
            }
        };
        if draft.data.metadata().map_err(draft.failed("examine"))?.len() < size {
            draft.data.set_len(size).map_err(draft.failed("lengthen"))?;
        }
        charge.keep_if(draft.commit(&VolumeRecord { block_size }))?;
        self.volume(name)
    }

    fn grow_volume(&self, name: &Name, size: u64, overcommit: bool) -> Result<StoredVolume, PoolError> {
        let (data, path) =
            (self.tree.data(Kind::Volume, name, true)?, self.tree.data_path(Kind::Volume, name));
        let length = data.metadata().map_err(PoolError::file("examine", &path))?.len();
        if let more @ 1.. = size.saturating_sub(length) {
            let charge = self.account.admit(more, || Ok(more), overcommit)?;
            charge.keep_if(data.set_len(size).map_err(PoolError::file("lengthen", &path)))?;
        }
        // An earlier attempt may have lengthened it, and failed here.
        data.sync_all().map_err(PoolError::file("sync", &path))?;
        self.volume(name)
    }

    fn check_deletion(&self, volume: &Name) -> Result<(), PoolError> {
        self.tree.check_deletion(Kind::Volume, volume).map(drop)
    }

    fn delete_volume(&self, name: &Name) -> Result<(), PoolError> {
        self.tree.delete(Kind::Volume, name).inspect(|()| self.account.note_deletion())
    }

    fn create_snapshot(
        &self,
        name: &Name,
        record: SnapshotRecord,
        file: Option<&Path>,
        take: Take<'_>,
        overcommit: bool,
    ) -> Result<StoredSnapshot, PoolError> {
        let draft = self.tree.draft(Kind::Snapshot, name)?;
        let (Cut { size, pause }, charge) = self.capture(&draft, (file, take), 0, overcommit)?;
        draft.data.set_permissions(Permissions::from_mode(0o400)).map_err(draft.failed("protect"))?;
        let record = SnapshotRecord { pause_microseconds: pause.as_micros() as u64, ..record };
        charge.keep_if(draft.commit(&SnapshotFile { size, record }))?;
        self.snapshot(name)
    }

    fn label_snapshot(&self, name: &Name, labels: Labels) -> Result<(), PoolError> {
        let StoredSnapshot { record, size, .. } = self.snapshot(name)?;
        self.tree.rewrite(
            Kind::Snapshot,
            name,
            &SnapshotFile { size, record: SnapshotRecord { labels, ..record } },
        )
    }

    fn delete_snapshot(&self, name: &Name) -> Result<(), PoolError> {
        self.tree.delete(Kind::Snapshot, name).inspect(|()| self.account.note_deletion())
    }

    fn open_snapshot(&self, name: &Name) -> Result<Target, PoolError> {
        self.snapshot(name)?;
        Ok(Target::File(self.tree.data(Kind::Snapshot, name, false)?.into()))
    }

    fn check_rollback(&self, _: &Name) -> Result<(), PoolError> {
        // The dataplane has the file's lock, so nothing else serves it.
        Ok(())
    }

    fn dissolve(&self) -> Result<(), PoolError> {
        self.tree.dissolve()
    }
}

fn open_source(path: &Path) -> Result<File, PoolError> {
    if !path.metadata().map_err(PoolError::file("examine", path))?.is_file() {
        let cause = "a block device has no snapshots".into();
        let cure = "make a pool on XFS or btrfs, and keep the volume in that; or use LVM's snapshots";
        return Err(PoolError::Unsupported { cause, cure });
    }
    let file = File::open(path).map_err(PoolError::file("open", path))?;
    if !reflink::support(&file).map_err(PoolError::file("examine", path))? {
        let cause = "the volume's filesystem has no reflinks, which snapshots and clones need".into();
        return Err(PoolError::Unsupported { cause, cure: NO_REFLINK_CURE });
    }
    Ok(file)
}

fn allocated(file: &File, path: &Path) -> Result<u64, PoolError> {
    let found = file.metadata().map_err(PoolError::file("examine", path))?;
    Ok((found.blocks() * 512).min(found.len()))
}
