//! Opens what is beneath a directory. No path leads out, however the tree changes meanwhile.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Dir, DirEntry, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::version::Status;
use crate::Loss;

/// As the kernel has it.
const LINKS_MAX: usize = 40;
/// That of the deepest key.
const DEPTH_MAX: usize = 512;

pub struct Root {
    directory: OwnedFd,
    /// As it was given, and without links. An absolute link may start with either.
    paths: [PathBuf; 2],
    pub own: Status,
    /// Containers and systemd's `RestrictSUIDSGID` forbid it.
    pub has_openat2: bool,
}

/// Whether a path failed because it names nothing that is served.
pub fn is_absent(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::NAMETOOLONG)
}

impl Root {
    pub fn new(directory: OwnedFd, path: &Path) -> std::io::Result<Self> {
        let (own, has_openat2) = (Status::of(&directory)?, beneath(&directory, "", OFlags::PATH).is_ok());
        Ok(Self { directory, paths: [std::path::absolute(path)?, path.canonicalize()?], own, has_openat2 })
    }

    /// Whether the path still leads to this directory, and it can be read.
    pub fn verify(&self) -> std::result::Result<(), Loss> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match fs::open(self.paths[0].join("."), flags, Mode::empty()).and_then(Status::of) {
            Ok(found) if found.id == self.own.id => Ok(()),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => Err(Loss::Directory),
            Err(errno) => Err(Loss::Unreachable(errno)),
        }
    }

    /// Of what `path` leads to. That is not opened, which a device would notice and a FIFO wait for.
    pub fn status(&self, path: &str) -> Result<Status> {
        Status::of(self.open(path, OFlags::PATH)?)
    }

    /// Whatever is not a regular file is absent.
    pub fn file(&self, path: &str) -> Result<File> {
        let require_file =
            |status: Status| if status.kind == FileType::RegularFile { Ok(()) } else { Err(Errno::NOENT) };
        require_file(self.status(path)?)?;
        // It may have been replaced since.
        let file = self.open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        require_file(Status::of(&file)?)?;
        // With that flag, io_uring would fail a read that has to wait for the disk.
        fs::fcntl_setfl(&file, OFlags::empty())?;
        Ok(file.into())
    }

    pub fn entries(&self, path: &str) -> Result<Entries> {
        let directory = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        Ok(Entries { status: Status::of(&directory)?, directory: Dir::new(directory)? })
    }

    fn open(&self, path: &str, flags: OFlags) -> Result<OwnedFd> {
        match self.has_openat2.then(|| beneath(&self.directory, path, flags)) {
            // The kernel refuses every absolute link, and any `..` that meets a rename anywhere on the machine.
            None | Some(Err(Errno::XDEV | Errno::AGAIN)) => self.walk(Path::new(path), flags),
            Some(outcome) => outcome,
        }
    }

    /// The kernel is given one name at a time, never `..`, and follows no link.
    fn walk(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let (mut entered, mut rest, mut links) = (Vec::<OwnedFd>::new(), path.to_owned(), 0);
        loop {
            let (mut names, within) = (rest.iter(), entered.last().unwrap_or(&self.directory));
            let (name, mut next) = (names.next().unwrap_or(".".as_ref()), names.as_path().to_owned());
            let open =
                |flags| fs::openat(within, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
            if name == ".." {
                entered.pop().ok_or(Errno::XDEV)?;
            } else if rest.has_root() {
                next =
                    self.paths.iter().find_map(|own| rest.strip_prefix(own).ok()).ok_or(Errno::XDEV)?.into();
                entered.clear();
            } else {
                let entry = open(OFlags::PATH)?;
                match Status::of(&entry)?.kind {
                    FileType::Symlink if links == LINKS_MAX => return Err(Errno::LOOP),
                    FileType::Symlink => {
                        let target = fs::readlinkat(&entry, "", Vec::new())?;
                        (next, links) =
                            (Path::new(OsStr::from_bytes(target.as_bytes())).join(next), links + 1);
                    }
                    _ if next.as_os_str().is_empty() => return open(flags),
                    FileType::Directory if entered.len() == DEPTH_MAX => return Err(Errno::NAMETOOLONG),
                    FileType::Directory => entered.extend((name != ".").then_some(entry)),
                    _ => return Err(Errno::NOTDIR),
                }
            }
            rest = next;
        }
    }
}

fn beneath(directory: &OwnedFd, path: &str, flags: OFlags) -> Result<OwnedFd> {
    let (path, how) =
        (if path.is_empty() { "." } else { path }, ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
    fs::openat2(directory, path, flags | OFlags::CLOEXEC, Mode::empty(), how)
}

/// In no order, and without `.` and `..`.
pub struct Entries {
    /// The directory's, from before any was read.
    pub status: Status,
    directory: Dir,
}

impl Iterator for Entries {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        self.directory.find(|entry| !entry.as_ref().is_ok_and(|it| [c".", c".."].contains(&it.file_name())))
    }
}
