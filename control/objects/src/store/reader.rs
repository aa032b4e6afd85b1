//! Reads one version of an object, whatever replaces it meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::bodies::{memory_file, path_of};
use super::leases::{Hold, Leases};
use super::records::{Body, Object};
use super::{Result, StoreError, cannot};

pub struct Reader {
    key: String,
    object: Arc<Object>,
    /// The extent that was read last. It is closed before its file can be deleted.
    open: Option<Extent>,
    source: Source,
}

enum Source {
    Store(Hold),
    /// Of somebody else's, who may change it.
    File(File, Box<Verify>),
}

type Verify = dyn Fn(&File) -> io::Result<()> + Send + Sync;

struct Extent {
    file: File,
    /// Where it starts in the file.
    offset: u64,
    /// Its place in the object.
    place: Range<u64>,
}

impl Extent {
    /// What it has of `range`, which starts in it, as a range of the file.
    fn front_of(&self, range: &Range<u64>) -> Range<u64> {
        let in_file = |position: u64| self.offset + (position - self.place.start);
        in_file(range.start)..in_file(range.end.min(self.place.end))
    }
}

impl Reader {
    /// While the object is being looked up.
    pub(super) fn stored(key: &str, object: Arc<Object>, leases: &Arc<Leases>) -> Self {
        let source = Source::Store(leases.hold(object.bodies.iter().map(|body| body.id)));
        Self { key: key.to_owned(), object, open: None, source }
    }

    /// `verify` fails if the file is no longer as `object` describes it.
    pub fn of_file(
        key: &str,
        object: Object,
        file: File,
        verify: impl Fn(&File) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let source = Source::File(file, Box::new(verify));
        Self { key: key.to_owned(), object: Arc::new(object), open: None, source }
    }

    pub fn object(&self) -> &Object {
        &self.object
    }

    pub(super) fn key(&self) -> &str {
        &self.key
    }

    /// Of the bucket that holds the object's bodies.
    pub(super) fn leases(&self) -> Option<&Arc<Leases>> {
        match &self.source {
            Source::Store(hold) => Some(&hold.leases),
            Source::File(..) => None,
        }
    }

    /// All of an object that is in memory.
    pub fn inline(&self) -> Option<&Bytes> {
        self.object.content.as_ref()
    }

    /// Whether its bytes can change while they are read.
    pub fn is_mutable(&self) -> bool {
        self.leases().is_none()
    }

    /// Whether all that has been read from its extents so far is of one version.
    pub fn verify(&self) -> Result<()> {
        match &self.source {
            Source::Store(_) => Ok(()),
            Source::File(file, verify) => verify(file).map_err(cannot("read the file")),
        }
    }

    /// Closes the file that [`Self::read`] keeps open.
    pub fn close(&mut self) {
        self.open = None;
    }

    /// For a use of its extents, so that the bucket's status shows a disk that does not answer.
    pub fn timed<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.leases() {
            Some(leases) => leases.bodies.failures.timed(work),
            None => work(),
        }
    }

    /// Each part's place in the object.
    pub fn body_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.object.parts().scan(0, |end, (size, _)| Some(std::mem::replace(end, *end + size)..*end))
    }

    /// The body that has this byte, with its position in the list and its place in the object.
    pub(super) fn locate(&self, offset: u64) -> Option<(usize, Body, Range<u64>)> {
        let (position, place) = self.body_ranges().enumerate().find(|(_, place)| place.contains(&offset))?;
        Some((position, *self.object.bodies.get(position)?, place))
    }

    fn extent_at(&self, offset: u64) -> Result<Extent> {
        let whole = |file| Extent { file, offset: 0, place: 0..self.object.summary.size };
        match (&self.source, self.inline()) {
            (Source::File(file, _), _) => file.try_clone().map(whole).map_err(cannot("lend the file")),
            (Source::Store(_), Some(content)) => memory_file(content).map(whole),
            (Source::Store(hold), None) => {
                let (_, body, place) =
                    self.locate(offset).ok_or(StoreError::Damaged("an object's list of bodies"))?;
                let file = hold.leases.bodies.read(body).inspect_err(|error| self.note(offset, error))?;
                Ok(Extent { file, offset: body.offset(), place })
            }
        }
    }

    /// For a failure to read the object at `offset`, which the bucket's status is to show.
    pub fn note(&self, offset: u64, error: &StoreError) {
        if let (Some(leases), Some((_, body, place))) = (self.leases(), self.locate(offset)) {
            log::error!(key = self.key.as_str(), file = path_of(body.id).as_str(); "an object cannot be read: {error}");
            leases.bodies.failures.note_unreadable(body, body.offset() + (offset - place.start));
        }
    }

    /// Takes off the front of `range` all that one file holds, and gives that file and the place in it.
    pub fn next_extent(&self, range: &mut Range<u64>) -> Result<Option<(File, Range<u64>)>> {
        if range.is_empty() {
            return Ok(None);
        }
        let extent = self.extent_at(range.start)?;
        let front = extent.front_of(range);
        range.start += front.end - front.start;
        Ok(Some((extent.file, front)))
    }

    /// Takes up to `most` bytes off the front of `range`, which lies in the object. `None` once it is empty.
    pub fn next_chunk(&mut self, range: &mut Range<u64>, most: usize) -> Result<Option<Vec<u8>>> {
        if range.is_empty() {
            return Ok(None);
        }
        let mut chunk = vec![0; (range.end - range.start).min(most as u64) as usize];
        let length = self.read(range, &mut chunk)?;
        chunk.truncate(length);
        Ok(Some(chunk))
    }

    /// The same, into `buffer`, of a range that is not empty. Returns how many bytes it took.
    pub fn read(&mut self, range: &mut Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let most = (range.end - range.start).min(buffer.len() as u64) as usize;
        let length = match self.inline() {
            Some(content) => {
                buffer[..most].copy_from_slice(&content[range.start as usize..][..most]);
                most
            }
            None => self.read_extent(range, &mut buffer[..most])?,
        };
        range.start += length as u64;
        Ok(length)
    }

    fn read_extent(&mut self, range: &Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let extent = match self.open.take().filter(|extent| extent.place.contains(&range.start)) {
            Some(open) => open,
            None => self.extent_at(range.start)?,
        };
        let front = extent.front_of(range);
        let length = (front.end - front.start).min(buffer.len() as u64) as usize;
        let outcome = self.timed(|| extent.file.read_exact_at(&mut buffer[..length], front.start));
        self.verify()?;
        outcome.map_err(cannot("read a body")).inspect_err(|error| self.note(range.start, error))?;
        self.open = Some(extent);
        Ok(length)
    }
}
