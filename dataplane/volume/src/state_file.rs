//! Small private files that are replaced whole. A crash leaves the old content or the new.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

/// It survives a power cut after [`sync_parent`].
pub fn put_in_place(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let draft = draft_of(path);
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let mut file = BufWriter::new(file);
    write(&mut file)?;
    file.into_inner()?.sync_all()?;
    fs::rename(&draft, path)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
