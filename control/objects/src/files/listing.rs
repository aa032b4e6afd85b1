//! Pages of a tree's keys, in the order of their bytes.

use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::names::Name;
use super::root::is_absent;
use super::version::{Id, Status};
use super::{KEY_BYTES_MAX, Result, Tree, is_path};
use crate::store::{Page, Query, Summary, cannot};

/// After this long a page ends with what it has, which may be nothing, and says where to go on.
const PAGE_TIME: Duration = Duration::from_secs(5);
/// No UTF-8 text has this byte, so it sorts after all that can follow a prefix.
const BEYOND: u8 = 0xff;

/// A directory that the walk is in.
struct Level {
    /// Empty, or ending in `/`.
    path: String,
    id: Id,
    names: std::vec::IntoIter<Name>,
    is_last: bool,
}

struct Walk<'a> {
    tree: &'a Tree,
    start: Instant,
    /// The directories above the first level.
    above: Vec<Id>,
    levels: Vec<Level>,
    /// No key before this is wanted.
    from: Vec<u8>,
}

/// What is not there, or may not be read, is left out. After any other failure the listing could lack keys that exist.
fn unless_hidden<T>(outcome: Result<T, Errno>) -> Result<Option<T>> {
    match outcome {
        Err(errno) if is_absent(errno) || matches!(errno, Errno::ACCESS | Errno::PERM) => Ok(None),
        outcome => outcome.map(Some).map_err(cannot("list a directory")),
    }
}

impl Tree {
    pub(crate) fn list(&self, query: Query<'_>) -> Result<Page<Summary>> {
        self.list_within(query, PAGE_TIME)
    }

    pub(super) fn list_within(&self, query: Query<'_>, time: Duration) -> Result<Page<Summary>> {
        let past = |text: &str, byte: u8| [text.as_bytes(), &[byte]].concat();
        let from = query.common_prefix(query.after).map_or(past(query.after, 0), |it| past(it, BEYOND));
        let mut walk = Walk::new(self, query.prefix, from.max(query.prefix.into()))?;
        let (mut page, mut last) = (Page { entries: Vec::new(), prefixes: Vec::new(), next: None }, None);
        while let Some(key) = walk.next_name()?.filter(|key| key.starts_with(query.prefix)) {
            let (common, is_new) = (query.common_prefix(&key), key.as_bytes() >= &walk.from[..]);
            match walk.examine(&key)?.filter(|_| is_new || common.is_none()) {
                Some(status) if common.is_none() && status.kind == FileType::Directory => {
                    walk.enter(key.clone(), status.id);
                }
                Some(_) if page.entries.len() + page.prefixes.len() == query.most => {
                    page.next = last;
                    break;
                }
                Some(status) => {
                    last = Some(common.unwrap_or(&key).to_owned());
                    if let Some(common) = common {
                        page.prefixes.push(common.to_owned());
                        walk.skip_to(past(common, BEYOND));
                    } else {
                        page.entries.push((key.clone(), status.summary()));
                        walk.skip_to(past(&key, 0));
                    }
                }
                None => walk.skip_to(past(&key, if key.ends_with('/') { BEYOND } else { 0 })),
            }
            // Going on after a name in a common prefix passes over all of that, so it must have been told.
            let can_stop = is_new && common.is_none_or(|common| last.as_deref() == Some(common));
            if can_stop && walk.start.elapsed() >= time {
                page.next = Some(common.unwrap_or(&key).to_owned());
                break;
            }
        }
        // A client that synchronises would take a tree that has gone for one whose files were deleted.
        self.root.verify()?;
        Ok(page)
    }
}

impl<'a> Walk<'a> {
    /// It starts in the deepest directory that `prefix` names.
    fn new(tree: &'a Tree, prefix: &str, from: Vec<u8>) -> Result<Self> {
        let mut walk = Self { tree, start: Instant::now(), above: Vec::new(), levels: Vec::new(), from };
        let (mut path, mut id) = ("", tree.root.own.id);
        for (slash, _) in prefix.match_indices('/') {
            walk.above.push(id);
            path = &prefix[..=slash];
            match is_path(&prefix[..slash]).then(|| walk.examine(path)).transpose()?.flatten() {
                Some(status) => id = status.id,
                None => return Ok(walk),
            }
        }
        if walk.from.starts_with(prefix.as_bytes()) {
            walk.enter(path.to_owned(), id);
        }
        Ok(walk)
    }

    fn enter(&mut self, path: String, id: Id) {
        self.skip_to(path.as_bytes().into());
        self.levels.push(Level { path, id, names: Vec::new().into_iter(), is_last: false });
    }

    fn skip_to(&mut self, key: Vec<u8>) {
        if key > self.from {
            self.from = key;
        }
    }

    /// With its path. It is `from` or later, or else a directory that `from` lies in.
    fn next_name(&mut self) -> Result<Option<String>> {
        while let Some(level) = self.levels.last_mut() {
            let rest = self.from.strip_prefix(level.path.as_bytes()).filter(|rest| *rest != [BEYOND]);
            let least = rest.map(|rest| match rest.iter().position(|byte| *byte == b'/') {
                Some(slash) if rest[slash + 1..] != [BEYOND] => &rest[..=slash],
                _ => rest,
            });
            if let Some(least) = least {
                if let Some(name) = level.names.find(|name| name.as_bytes() >= least) {
                    return Ok(Some([&level.path[..], &name].concat()));
                }
                let Tree { root, names, .. } = self.tree;
                let read = || root.entries(&level.path).and_then(|it| names.batch(it, least, self.start));
                if !level.is_last
                    && let Some(batch) = unless_hidden(read())?
                {
                    (level.names, level.is_last) = (batch.names.into_iter(), batch.is_last);
                    continue;
                }
            }
            let past = [level.path.as_bytes(), &[BEYOND]].concat();
            self.levels.pop();
            self.skip_to(past);
        }
        Ok(None)
    }

    /// If it is a file, or ends in `/` and is a directory. A link to a directory that holds it would have no end.
    fn examine(&self, key: &str) -> Result<Option<Status>> {
        if key.len() > KEY_BYTES_MAX {
            return Ok(None);
        }
        let mut holders = self.above.iter().chain(self.levels.iter().map(|level| &level.id));
        Ok(unless_hidden(self.tree.root.status(key))?.filter(|status| match status.kind {
            FileType::Directory => key.ends_with('/') && holders.all(|id| *id != status.id),
            kind => kind == FileType::RegularFile && !key.ends_with('/'),
        }))
    }
}
