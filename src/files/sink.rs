//! Writing a file, an object or a volume from its start to its end. The first two get their names last.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rocewell::block::Disk;
use rocewell::object::{Bucket, Writer};
use tempfile::NamedTempFile;

use super::error::{Error, Result, refused};
use super::progress::Progress;
use super::source::{Source, forget_cached};
use super::stop;

/// The shortest hole.
const PAGE_BYTES: usize = 4096;

/// Dropping a file or an object removes what was written.
pub enum Sink {
    File(NamedTempFile, PathBuf),
    Object(Bucket, String, Box<Writer>),
    Volume {
        disk: Box<Disk>,
        /// It is known to read as zeroes.
        is_blank: bool,
    },
}

impl Sink {
    /// A file that it replaces passes on its owner and its mode.
    pub fn file(path: &Path, mode: u32) -> Result<Self> {
        let replaced = match fs::symlink_metadata(path) {
            Ok(found) if found.is_file() => Some(found),
            Ok(_) => return refused("it is there already, and is not a regular file"),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let mut builder = tempfile::Builder::new();
        let first_mode = Permissions::from_mode(if replaced.is_some() { 0o600 } else { mode });
        let partial = builder
            .prefix(".rocewell-")
            .suffix(".partial")
            .permissions(first_mode)
            .tempfile_in(parent_of(path))
            // Its own error names the partial file.
            .or_else(|error| match (error.kind(), parent_of(path).display()) {
                (ErrorKind::NotFound, directory) => refused(format!("there is no directory {directory}")),
                (kind, directory) => refused(format!("cannot make a file in {directory}: {kind}")),
            })?;
        if let Some(replaced) = replaced {
            let is_given = fchown(&partial, Some(replaced.uid()), Some(replaced.gid())).is_ok();
            // The group's rights must not pass to another group.
            let kept = if is_given { 0o777 } else { 0o707 };
            partial.as_file().set_permissions(Permissions::from_mode(replaced.mode() & kept))?;
        }
        Ok(Self::File(partial, path.to_owned()))
    }

    pub fn object(bucket: &Bucket, key: &str, size: u64) -> Result<Self> {
        Ok(Self::Object(bucket.clone(), key.to_owned(), bucket.writer(key)?.expecting(size)?.into()))
    }

    pub fn block_size(&self) -> usize {
        if let Self::Volume { disk, .. } = self { disk.volume().block_size } else { 1 }
    }

    /// An empty chunk stands for `length` zeroes.
    pub fn write(&mut self, chunk: &mut Vec<u8>, length: usize, offset: u64) -> Result<()> {
        if chunk.is_empty() && matches!(self, Self::Object(..) | Self::Volume { is_blank: false, .. }) {
            *chunk = vec![0; length];
        }
        match self {
            Self::Object(.., writer) => writer.append(chunk)?,
            Self::File(partial, _) => {
                for run in runs(chunk.len(), PAGE_BYTES, |part| !is_zero(&chunk[part])) {
                    partial.as_file().write_all_at(&chunk[run.clone()], offset + run.start as u64)?;
                }
            }
            Self::Volume { disk, is_blank } => {
                let block_size = disk.volume().block_size;
                let unit = PAGE_BYTES.next_multiple_of(block_size);
                chunk.resize(chunk.len().next_multiple_of(block_size), 0);
                // Zeroes are written only over data, so a thin volume stays thin.
                let mut old = Vec::new();
                if !*is_blank && chunk.chunks(unit).any(is_zero) {
                    old = vec![0; chunk.len()];
                    disk.read_at(&mut old, offset)?;
                }
                let is_needed =
                    |part: Range<usize>| !is_zero(&chunk[part.clone()]) || !old.get(part).is_none_or(is_zero);
                for run in runs(chunk.len(), unit, is_needed) {
                    disk.write_at(&chunk[run.clone()], offset + run.start as u64)?;
                }
            }
        }
        Ok(())
    }

    /// Makes it durable, and checks it against the CRC of its `size` bytes. Returns a volume's transport.
    pub fn finish(self, size: u64, crc: u64, shows_progress: bool) -> Result<Option<String>> {
        let verify = |stored: &mut Source| {
            let found = stored.scan(&Progress::new("verifying", size, shows_progress), |_| Ok(()))?;
            (found == crc && stored.size() == size).then_some(()).ok_or(Error::Mismatch)
        };
        if stop::is_asked() {
            return Err(Error::Interrupted);
        }
        match self {
            Self::File(partial, path) => {
                partial.as_file().set_len(size)?;
                partial.as_file().sync_all()?;
                forget_cached(partial.as_file());
                verify(&mut Source::of_file(partial.as_file().try_clone()?)?)?;
                partial.persist(&path).map_err(|failure| failure.error)?;
                sync_name(&path)?;
            }
            // The server has checked each part before it took it.
            Self::Object(bucket, key, writer) => {
                let (etag, stored) = (writer.finish()?.etag, bucket.stat(&key)?);
                match stored.crc64nvme {
                    _ if stored.etag != etag => {
                        return refused("something else replaced it before it could be verified");
                    }
                    Some(found) => (found == crc).then_some(()).ok_or(Error::Mismatch)?,
                    None => verify(&mut Source::Object(bucket, stored, None))?,
                }
            }
            Self::Volume { mut disk, .. } => {
                disk.flush()?;
                let transport = disk.transport();
                return verify(&mut Source::Volume(disk, size)).map(|()| Some(transport));
            }
        }
        Ok(None)
    }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes its entry in its directory durable.
pub fn sync_name(path: &Path) -> std::io::Result<()> {
    File::open(parent_of(path))?.sync_all()
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE_BYTES).all(|page| *page == [0; PAGE_BYTES][..page.len()])
}

/// The longest ranges whose every unit is wanted.
fn runs(length: usize, unit: usize, is_wanted: impl Fn(Range<usize>) -> bool) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for part in (0..length)
        .step_by(unit)
        .map(|start| start..length.min(start + unit))
        .filter(|part| is_wanted(part.clone()))
    {
        match runs.last_mut() {
            Some(last) if last.end == part.start => last.end = part.end,
            _ => runs.push(part),
        }
    }
    runs
}
