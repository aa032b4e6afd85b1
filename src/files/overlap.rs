//! Refusing a copy that would write where it reads.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};

use rocewell::object::{Bucket, Entry};

use super::error::{At, Result, refused};
use super::place::{Place, prefix_of};

pub fn check_one(from: &Place, to: &Place) -> Result<()> {
    let is_same = match (from, to) {
        (Place::Path(from), Place::Path(to)) => resolve(from)? == resolve(to)?,
        (Place::Object(source, from), Place::Object(target, to)) => from == to && is_at(source, target),
        _ => false,
    };
    if is_same { refused("it is both the source and the destination").at(to) } else { Ok(()) }
}

pub fn check_trees(from: &Place, to: &Place) -> Result<()> {
    let overlaps = match (from, to) {
        (Place::Path(from), Place::Path(to)) => {
            let (from, to) = (resolve(from)?, resolve(to)?);
            holds(&from, &to) || holds(&to, &from)
        }
        (Place::Object(source, from), Place::Object(target, to)) => {
            let (from, to) = (prefix_of(from), prefix_of(to));
            // Equal prefixes at two addresses are a mirror, at worst of each object onto itself.
            (from.starts_with(&to) || to.starts_with(&from))
                && (is_at(source, target) || (from != to && is_alias(source, target, &from)?))
        }
        _ => false,
    };
    match overlaps {
        true => refused(format!("it overlaps the source, {from}; copy to a place apart from that")).at(to),
        false => Ok(()),
    }
}

/// A link in the source can lead to a file that the copy replaces.
pub fn check_links(pairs: &[(Place, Place)]) -> Result<()> {
    let paths = || {
        pairs.iter().filter_map(|pair| match pair {
            (Place::Path(from), Place::Path(to)) => Some((from, to)),
            _ => None,
        })
    };
    let links = paths().filter(|(from, _)| from.is_symlink());
    let read: HashSet<_> = links.filter_map(|(from, _)| fs::canonicalize(from).ok()).collect();
    let is_read = |to: &Path| !read.is_empty() && fs::canonicalize(to).is_ok_and(|to| read.contains(&to));
    match paths().find(|(_, to)| is_read(to)) {
        Some((_, to)) => refused("the copy overlaps its source, which has a link to it").at(to.display()),
        None => Ok(()),
    }
}

/// As `canonicalize`, for a path of which a part is yet to be made.
fn resolve(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in path::absolute(path)?.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(component),
        }
        resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
    }
    Ok(resolved)
}

/// By inode, as a directory may be mounted twice.
fn holds(outer: &Path, inner: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    identity(outer).is_some_and(|outer| inner.ancestors().any(|each| identity(each) == Some(outer)))
}

fn is_at(one: &Bucket, other: &Bucket) -> bool {
    let (one, other) = (one.url(), other.url());
    (one.host(), one.port(), one.bucket()) == (other.host(), other.port(), other.bucket())
}

/// A server has many names and ports. It is taken to be the same if it has the very same object.
fn is_alias(source: &Bucket, target: &Bucket, prefix: &str) -> Result<bool> {
    if source.url().bucket() != target.url().bucket() {
        return Ok(false);
    }
    let first = |bucket: &Bucket| match bucket.list(prefix).page_size(1).next().transpose() {
        Ok(Some(Entry::Object(object))) => Ok(Some((object.key, object.etag, object.modified))),
        Err(error) if error.kind() != rocewell::ErrorKind::PermissionDenied => Err(error).at(bucket.url()),
        _ => Ok(None),
    };
    let found = first(source)?;
    Ok(found.is_some() && found == first(target)?)
}
