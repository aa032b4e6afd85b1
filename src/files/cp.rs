//! `rocewell cp`: from the operands to the copies that they ask for.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{fs, thread};

use clap::{Args, value_parser};
use rocewell::block;

use super::access::Access;
use super::copy::copy;
use super::error::{At, Error, Result, refused};
use super::list::{self, Entry, Kind, is_tree};
use super::place::{Operand, Place, operand};
use super::progress::Progress;
use super::sink::{Sink, is_zero, sync_name};
use super::source::Source;
use super::{overlap, stop};
use crate::CommandError;
use crate::manage::{Consent, amount};

/// How many of a tree's files are copied at once.
const JOBS: usize = 4;

#[derive(Args)]
pub struct Arguments {
    /// A path; s3+rdma://HOST:PORT/BUCKET/KEY (or s3+http, s3+https, s3+rdma+https), which takes AWS_ACCESS_KEY_ID
    /// and AWS_SECRET_ACCESS_KEY from the environment; or a volume: direct://IP:PORT/EXPORT, nvme+rdma://IP:PORT/NQN
    /// or nvme+tcp://IP:PORT/NQN
    #[arg(value_parser = operand())]
    from: Operand,
    /// The same. A directory, a bucket or a name that ends in / gets the copy under the source's name
    #[arg(value_parser = operand())]
    to: Operand,
    /// Copy all that is beneath FROM to the same names beneath TO
    #[arg(short, long)]
    recursive: bool,
    /// Print only errors
    #[arg(short, long)]
    quiet: bool,
    /// The namespace to write [default: --nsid]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..0xffff_ffff))]
    to_nsid: Option<u32>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    access: Access,
}

#[derive(Default)]
struct Copied {
    count: usize,
    bytes: u64,
    /// Entries of a tree that cannot be copied.
    left_out: usize,
    transports: BTreeSet<String>,
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let began = Instant::now();
    let outcome = rocewell::interruptible(stop::is_asked, || arguments.copy());
    if stop::is_asked() {
        let said =
            outcome.as_ref().map_or_else(Error::to_string, |_| "the copy had ended before the signal".into());
        _ = writeln!(io::stderr(), "{said}");
        stop::obey();
    }
    let Copied { count, bytes, left_out, transports } = outcome?;
    if !arguments.quiet {
        let what = if arguments.recursive {
            format!("{count} {}, ", if count == 1 { "file" } else { "files" })
        } else {
            String::new()
        };
        let how = if transports.is_empty() {
            "on this machine".to_owned()
        } else {
            format!("by {}", Vec::from_iter(transports).join(" and "))
        };
        writeln!(
            io::stdout(),
            "copied and verified {what}{} in {:.1} s, {how}",
            amount(bytes),
            began.elapsed().as_secs_f64()
        )?;
    }
    if left_out > 0 { Err(format!("the copy lacks {left_out} of the tree's entries").into()) } else { Ok(()) }
}

impl Arguments {
    fn copy(&self) -> Result<Copied> {
        if matches!((&self.from, &self.to), (Place::Volume(_), Place::Volume(_)))
            && !self.access.gateways.is_empty()
        {
            return refused("--gateway could be either volume's; leave it out, or copy by way of a file");
        }
        let (from, to) = (self.access.open(&self.from)?, self.access.open(&self.to)?);
        // A bucket can change from RDMA to HTTP and back.
        let transports = || {
            [&from, &to].into_iter().filter_map(|place| match place {
                Place::Object(bucket, _) => Some(bucket.transport()),
                _ => None,
            })
        };
        let at_first = Vec::from_iter(transports());
        let mut copied = if self.recursive && is_tree(&from)? {
            self.copy_tree(&from, &to)
        } else {
            self.copy_one(&from, &to)
        }?;
        copied.transports.extend(transports().chain(at_first));
        Ok(copied)
    }

    fn copy_one(&self, from: &Place, to: &Place) -> Result<Copied> {
        let mut source = self.open_source(from).at(from)?;
        let to = match from.last_name() {
            _ if !to.is_directory() => to.clone(),
            Some(name) => to.join(name).at(from)?,
            None => return refused("give the copy a name of its own").at(to),
        };
        // As cp does, it follows a link that the user names.
        let to = match to {
            Place::Path(path) if path.is_symlink() => {
                Place::Path(fs::canonicalize(&path).at(path.display())?)
            }
            to => to,
        };
        overlap::check_one(from, &to)?;
        let (sink, bytes) = (self.open_sink(&to, &source).at(&to)?, source.size());
        let written = copy(
            (from, &mut source),
            (&to, sink),
            &Progress::new("copying", bytes, !self.quiet),
            !self.quiet,
        );
        let written = written.map_err(|error| {
            if let Place::Volume(_) = to { Error::Unfinished(error.into()) } else { error }
        })?;
        let read = if let Source::Volume(disk, _) = source { Some(disk.transport()) } else { None };
        Ok(Copied { count: 1, bytes, left_out: 0, transports: read.into_iter().chain(written).collect() })
    }

    fn copy_tree(&self, from: &Place, to: &Place) -> Result<Copied> {
        overlap::check_trees(from, to)?;
        // `rm -r` removes both, so a copy of only the tree would be no backup.
        if is_object_too(from).at(from)? {
            return refused(
                "it is both an object and a tree; copy the object without -r, and the tree with a / after its name",
            )
            .at(from);
        }
        let mut entries = Vec::new();
        list::visit(from, true, &mut |entry| {
            entries.push(entry);
            Ok(())
        })?;
        if matches!((from, to), (Place::Object(..), Place::Path(_)))
            && let Some(name) = object_and_tree(&entries)
        {
            return refused("it is both an object and a tree, which no directory can hold; copy them apart")
                .at(from.join(name)?);
        }
        match to {
            Place::Path(root) => make_root(root, directory_mode(from)).at(to)?,
            Place::Object(..) => {}
            Place::Volume(_) => return refused("a volume cannot hold a tree").at(to),
        }
        let (mut copied, mut pairs) = (Copied::default(), Vec::new());
        for entry in entries {
            let source = from.join(&entry.name)?;
            match prepare(&entry, &source, to).at(&source) {
                Ok(None) => {}
                Ok(Some(destination)) => {
                    pairs.push((source, destination));
                    copied.bytes += entry.size;
                }
                Err(error) => {
                    eprintln!("left out {error}");
                    copied.left_out += 1;
                }
            }
        }
        overlap::check_links(&pairs)?;
        let (progress, next) = (Progress::new("copying", copied.bytes, !self.quiet), AtomicUsize::new(0));
        let work = || {
            std::iter::from_fn(|| pairs.get(next.fetch_add(1, Ordering::Relaxed)))
                .try_for_each(|(from, to)| {
                    let mut source = self.open_source(from).at(from)?;
                    let sink = self.open_sink(to, &source).at(to)?;
                    copy((from, &mut source), (to, sink), &progress, false).map(drop)
                })
                .inspect_err(|_| next.store(pairs.len(), Ordering::Relaxed))
        };
        thread::scope(|scope| {
            let jobs = [(); JOBS].map(|()| scope.spawn(|| rocewell::interruptible(stop::is_asked, work)));
            jobs.into_iter()
                .try_for_each(|job| job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        Ok(Copied { count: pairs.len(), ..copied })
    }

    fn open_source(&self, from: &Place) -> Result<Source> {
        match from {
            Place::Path(path) => Source::open_file(path),
            Place::Object(_, key) if key.is_empty() => refused("it is a bucket; copy a tree with -r"),
            Place::Object(bucket, key) => match Source::open_object(bucket, key) {
                Err(Error::Library(error))
                    if error.kind() == rocewell::ErrorKind::NotFound && is_tree(from).unwrap_or(false) =>
                {
                    refused("it is a prefix of other objects; copy a tree with -r")
                }
                opened => opened,
            },
            Place::Volume(url) => {
                let disk = self.access.disk(url, None)?;
                let size = disk.volume().size;
                Ok(Source::Volume(disk.into(), size))
            }
        }
    }

    fn open_sink(&self, to: &Place, source: &Source) -> Result<Sink> {
        // Until a volume's question has been answered, a signal may just end the process.
        if !matches!(to, Place::Volume(_)) {
            stop::catch_signals();
        }
        match to {
            Place::Path(path) => Sink::file(path, source.mode()),
            Place::Object(bucket, key) => Sink::object(bucket, key, source.size()),
            Place::Volume(url) => self.open_volume(url, source.size()).inspect(|_| stop::catch_signals()),
        }
    }

    fn open_volume(&self, url: &block::Url, needed: u64) -> Result<Sink> {
        let disk = self.access.disk(url, self.to_nsid)?;
        let block::Volume { size, nsid, block_size, read_only, .. } = disk.volume();
        if read_only {
            return refused("the volume is read-only");
        } else if size < needed {
            return refused(format!("the volume has {size} bytes, and the source has {needed}"));
        }
        let (mut volume, progress) =
            (Source::Volume(disk.into(), size), Progress::new("checking for data in", size, !self.quiet));
        let is_blank =
            match volume.scan(&progress, |chunk| is_zero(chunk).then_some(()).ok_or(Error::Mismatch)) {
                Err(Error::Mismatch) => false,
                scanned => scanned.map(|_| true)?,
            };
        drop(progress);
        if !is_blank {
            let loss = format!(
                "Namespace {nsid} holds data, and the copy overwrites its first {}.",
                amount(needed.next_multiple_of(block_size as u64))
            );
            self.consent
                .require(&loss, "Add --yes to overwrite it.")
                .or_else(|refusal| refused(refusal.to_string()))?;
        }
        let Source::Volume(disk, _) = volume else { unreachable!("it was made so") };
        Ok(Sink::Volume { disk, is_blank })
    }
}

fn is_object_too(tree: &Place) -> Result<bool> {
    match tree {
        Place::Object(bucket, key) if !tree.is_directory() => match bucket.exists(key) {
            // An access key may have a right to `run/`, and none to `run`.
            Err(error) if error.kind() == rocewell::ErrorKind::PermissionDenied => Ok(false),
            found => Ok(found?),
        },
        _ => Ok(false),
    }
}

/// A name that another of these keys continues with a slash.
fn object_and_tree(entries: &[Entry]) -> Option<&OsStr> {
    let names = BTreeSet::from_iter(entries.iter().map(|entry| entry.name.as_bytes()));
    let is_tree = |name: &&[u8]| {
        let prefix = [name, &b"/"[..]].concat();
        !name.is_empty() && names.range(&prefix[..]..).next().is_some_and(|next| next.starts_with(&prefix))
    };
    names.iter().copied().filter(|name| !name.ends_with(b"/")).find(is_tree).map(OsStr::from_bytes)
}

/// Makes an entry's directories, and returns where its bytes go, if it has any.
fn prepare(entry: &Entry, source: &Place, to: &Place) -> Result<Option<Place>> {
    let name = entry.name.as_bytes();
    // S3's tools mark a directory with an empty object whose key ends in a slash.
    let is_marker = entry.size == 0 && (name.is_empty() || name.ends_with(b"/"));
    match (entry.kind, to) {
        (Kind::Other, _) => refused("it is neither a file, a link to a file, nor a directory"),
        (Kind::Directory, Place::Object(..)) => Ok(None),
        (_, Place::Object(_, key)) if is_marker && name.is_empty() && key.is_empty() => Ok(None),
        (_, Place::Path(_)) if is_marker && name.is_empty() => Ok(None),
        (_, Place::Path(root)) => {
            let name = OsStr::from_bytes(&name[..name.len() - usize::from(is_marker)]);
            let (destination, name) = (to.join(name)?, Path::new(name));
            let is_directory = is_marker || entry.kind == Kind::Directory;
            let within = if is_directory { name } else { name.parent().unwrap_or(Path::new("")) };
            make_directories(root, within, directory_mode(source))?;
            Ok((!is_directory).then_some(destination))
        }
        _ => to.join(&entry.name).map(Some),
    }
}

/// For a new directory that is a copy of `source`, or holds one. Those of a local tree come before what they hold.
fn directory_mode(source: &Place) -> u32 {
    match source {
        Place::Path(path) => path.metadata().map_or(0, |found| found.mode() & 0o777) | 0o700,
        _ => 0o777,
    }
}

fn make_root(root: &Path, mode: u32) -> io::Result<()> {
    root.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::DirBuilder::new().recursive(true).mode(mode).create(root)?;
    sync_name(root)
}

/// It follows no link, which could lead out of the tree.
fn make_directories(root: &Path, within: &Path, mode: u32) -> Result<()> {
    let mut path = root.to_owned();
    for name in within {
        path.push(name);
        match fs::DirBuilder::new().mode(mode).create(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error).at(path.display()),
            Err(_) if !fs::symlink_metadata(&path)?.is_dir() => {
                return refused("it is not a directory").at(path.display());
            }
            Err(_) => {}
            Ok(()) => sync_name(&path)?,
        }
    }
    Ok(())
}
