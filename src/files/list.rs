//! What is beneath a directory or a prefix.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rocewell::object::{self, Object};

use super::error::{At, Result, refused};
use super::place::{Place, prefix_of};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Or a link to one.
    File,
    Object,
    /// Or a prefix.
    Directory,
    /// Such as a socket, or a link to a directory or to nothing.
    Other,
}

pub struct Entry {
    /// From the place that was listed.
    pub name: OsString,
    pub kind: Kind,
    pub size: u64,
    pub modified: Option<SystemTime>,
}

impl Entry {
    pub fn of_object(name: &str, object: &Object) -> Self {
        Self { name: name.into(), kind: Kind::Object, size: object.size, modified: Some(object.modified) }
    }

    /// A link to a directory is not followed, as it could lead in a circle.
    pub fn of_path(name: OsString, path: &Path) -> Result<Self> {
        let own = fs::symlink_metadata(path)?;
        let (kind, size, metadata) = match fs::metadata(path).ok().filter(Metadata::is_file) {
            Some(file) => (Kind::File, file.len(), file),
            None => (if own.is_dir() { Kind::Directory } else { Kind::Other }, 0, own),
        };
        Ok(Self { name, kind, size, modified: metadata.modified().ok() })
    }
}

/// A prefix is one only while something is beneath it.
pub fn is_tree(place: &Place) -> Result<bool> {
    Ok(match place {
        Place::Path(path) => path.is_dir(),
        Place::Object(_, key) if key.is_empty() => true,
        Place::Object(bucket, key) => {
            bucket.list(&prefix_of(key)).page_size(1).next().transpose().at(place)?.is_some()
        }
        Place::Volume(_) => false,
    })
}

/// In the order of their names, and a directory before what it holds.
pub fn visit(place: &Place, is_recursive: bool, each: &mut dyn FnMut(Entry) -> Result<()>) -> Result<()> {
    match place {
        Place::Path(root) => visit_directory(root, PathBuf::new(), is_recursive, each),
        Place::Object(bucket, key) => {
            let prefix = prefix_of(key);
            let listing =
                if is_recursive { bucket.list(&prefix) } else { bucket.list(&prefix).delimiter("/") };
            for entry in listing {
                let entry = entry.at(place)?;
                let Some(name) = entry.key().strip_prefix(&prefix) else {
                    return refused("the server listed a key that was not asked for").at(place);
                };
                each(match &entry {
                    object::Entry::Object(object) => Entry::of_object(name, object),
                    object::Entry::Prefix(_) => Entry {
                        name: name.strip_suffix('/').unwrap_or(name).into(),
                        kind: Kind::Directory,
                        size: 0,
                        modified: None,
                    },
                })?;
            }
            Ok(())
        }
        Place::Volume(_) => refused("a volume is not a tree").at(place),
    }
}

fn visit_directory(
    root: &Path,
    within: PathBuf,
    is_recursive: bool,
    each: &mut dyn FnMut(Entry) -> Result<()>,
) -> Result<()> {
    let directory = root.join(&within);
    let names =
        fs::read_dir(&directory).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<OsString> = names.at(directory.display())?;
    names.sort();
    for name in names.into_iter().map(|name| within.join(name)) {
        let path = root.join(&name);
        let entry = Entry::of_path(name.clone().into(), &path).at(path.display())?;
        let descends = is_recursive && entry.kind == Kind::Directory;
        each(entry)?;
        if descends {
            visit_directory(root, name, true, each)?;
        }
    }
    Ok(())
}
