//! The block size that hosts saw, where the old target took it from the device and did not save it. With another,
//! their partition tables and filesystems would be unreadable, so it is never guessed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rocewell_config::Size;

use super::error::ImportError;
use super::target::{Backend, Store, Target};

/// nvmet shows a file in its filesystem's blocks, up to this.
const FILE_BLOCK_MAX: u64 = 4096;

/// One `--block-size`.
#[derive(Clone)]
pub struct Stated {
    path: Option<PathBuf>,
    bytes: u64,
}

impl FromStr for Stated {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (path, size) =
            text.rsplit_once('=').map_or((None, text), |(path, size)| (Some(path.into()), size));
        match size.parse()? {
            Size(bytes @ (512 | 4096)) => Ok(Self { path, bytes }),
            _ => Err("use 512 or 4096".into()),
        }
    }
}

pub struct BlockSizes<'a>(pub &'a [Stated]);

impl BlockSizes<'_> {
    /// Gives every store its block size.
    pub fn complete(&self, target: &mut Target) -> Result<(), ImportError> {
        let (mut unsaved, mut unknown) = (Vec::new(), Vec::new());
        let namespaces = target.subsystems.iter_mut().flat_map(|subsystem| &mut subsystem.namespaces);
        for store in namespaces.filter_map(|namespace| namespace.store.as_mut().ok()) {
            let Store { backend: Backend::File { path, is_buffered }, block_size: size @ None, .. } = store
            else {
                continue;
            };
            let found = self.stated(Some(path)).map_or_else(|| examine(path, *is_buffered), Ok);
            match found.or_else(|error| self.stated(None).ok_or(error)) {
                Ok(bytes) => *size = Some(bytes),
                Err(error) => unknown.push(format!("{} ({error})", path.display())),
            }
            unsaved.push(path.clone());
        }
        if let Some(path) = self.0.iter().flat_map(|each| &each.path).find(|path| !unsaved.contains(path)) {
            return Err(ImportError::StrayBlockSize(path.clone()));
        }
        if unknown.is_empty() { Ok(()) } else { Err(ImportError::UnknownBlockSize(unknown.join(", "))) }
    }

    fn stated(&self, path: Option<&Path>) -> Option<u64> {
        self.0.iter().rfind(|each| each.path.as_deref() == path).map(|each| each.bytes)
    }
}

fn examine(path: &Path, is_buffered: bool) -> io::Result<u64> {
    let kind = fs::metadata(path)?.file_type();
    if kind.is_block_device() && !is_buffered {
        Ok(rustix::fs::ioctl_blksszget(File::open(path)?)?.into())
    } else if kind.is_block_device() || kind.is_file() {
        Ok(rustix::fs::statvfs(path)?.f_bsize.min(FILE_BLOCK_MAX))
    } else {
        Err(io::Error::other("neither a file nor a block device"))
    }
}
