//! Writes a body. A small one stays in memory, and goes into the index with its key. Any other is a file.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::bodies::memory_file;
use super::commits::Claim;
use super::index::Index;
use super::records::{Body, BodyId, Headers, Object, Part, Summary, Tags, now};
use super::{Bucket, Result, StoreError, cannot};
use crate::digest::{Algorithm, Digester, Digests};

pub const INLINE_BYTES_MAX: u64 = 16 << 10;
/// Of a bucket. After a crash the whole index is read, and a rescue copies it.
const INLINE_TOTAL_MAX: u64 = 1 << 30;

/// A body that is being written. Dropping it deletes it.
pub struct Draft {
    /// It does not keep the index open.
    index: Weak<Index>,
    may_be_inline: bool,
    content: Vec<u8>,
    file: Option<(File, BodyId)>,
    size: u64,
    digester: Digester,
    claim: Claim,
}

/// A body that is whole, and durable if it is a file. Nothing names it yet, and dropping it deletes it.
pub struct Sealed {
    pub part: Part,
    /// In place of a file.
    pub(super) content: Option<Bytes>,
    pub(super) claim: Claim,
}

/// An object whose bodies are ready for its commit.
pub struct NewObject {
    pub object: Object,
    pub(super) claim: Claim,
}

impl Bucket {
    /// It does not block.
    pub(crate) fn draft(&self) -> Result<Draft> {
        self.index.require_kept()?;
        Ok(Draft {
            index: Arc::downgrade(&self.index),
            may_be_inline: self.bodies.is_roomy() && self.ledger.totals().inline_bytes < INLINE_TOTAL_MAX,
            content: Vec::new(),
            file: None,
            size: 0,
            digester: Digester::new(Algorithm::Crc64nvme),
            claim: self.claim(),
        })
    }

    /// Gives a file to a body that has none.
    pub(super) fn file(&self, mut sealed: Sealed) -> Result<Sealed> {
        let Some(content) = sealed.content.take() else { return Ok(sealed) };
        let mut draft = Draft { may_be_inline: false, claim: sealed.claim, ..self.draft()? };
        draft.append(&content)?;
        draft.finish(Digests { etag: sealed.part.etag, checksum: sealed.part.checksum })
    }

    /// All that a PUT does with a file, for no key and whatever the quota.
    pub(super) fn try_file(&self, content: &[u8]) -> Result<()> {
        let mut draft = Draft { may_be_inline: false, ..self.draft()? };
        draft.append(content)?;
        draft.seal().map(Sealed::discard)
    }
}

impl Draft {
    /// Before the first write. The default is CRC64NVME.
    pub fn checksummed(self, algorithm: Algorithm) -> Self {
        Self { digester: Digester::new(algorithm), ..self }
    }

    /// Takes its share of the quota at once. It does not block.
    pub fn expect(&mut self, size: u64) -> Result<()> {
        self.may_be_inline &= size <= INLINE_BYTES_MAX;
        self.claim.reservation.grow_to(size)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether so many more bytes can be written, and the draft sealed, without blocking.
    pub fn stays_in_memory(&self, more: usize) -> bool {
        self.may_be_inline && self.size + more as u64 <= INLINE_BYTES_MAX
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.expect(self.size + bytes.len() as u64)?;
        self.digester.update(bytes);
        self.append(bytes)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.size += bytes.len() as u64;
        if self.may_be_inline {
            self.content.extend_from_slice(bytes);
            return Ok(());
        }
        let (bodies, earlier) = (self.claim.hold.leases.bodies.clone(), std::mem::take(&mut self.content));
        bodies.require_room(bytes.len() as u64)?;
        let mut file = &self.open()?.0;
        bodies.attempt("write a body", || file.write_all(&earlier).and_then(|()| file.write_all(bytes)))
    }

    fn open(&mut self) -> Result<&(File, BodyId)> {
        let open = match self.file.take() {
            Some(open) => open,
            None => {
                self.index.upgrade().ok_or(StoreError::Closed)?.record_run()?;
                let (file, id) = self.claim.hold.leases.bodies.create()?;
                self.claim.hold.add_unnamed(id);
                (file, id)
            }
        };
        Ok(self.file.insert(open))
    }

    pub fn seal(mut self) -> Result<Sealed> {
        let digester = std::mem::replace(&mut self.digester, Digester::new(Algorithm::Crc64nvme));
        self.finish(digester.finish())
    }

    /// In place of writing: `fill` is given an empty file, writes `size` bytes to it, and returns their digests.
    pub fn seal_filled<E: From<StoreError>>(
        mut self,
        size: u64,
        fill: impl FnOnce(File) -> Result<Digests, E>,
    ) -> Result<Sealed, E> {
        self.expect(size)?;
        self.size = size;
        let lend = |file: &File| file.try_clone().map_err(cannot("lend a body's file"));
        if self.may_be_inline {
            let file = memory_file(&[])?;
            let digests = fill(lend(&file)?)?;
            self.content.resize(size as usize, 0);
            file.read_exact_at(&mut self.content, 0).map_err(cannot("read a body"))?;
            return Ok(self.finish(digests)?);
        }
        let file = lend(&self.open()?.0)?;
        let filled = self.claim.hold.leases.bodies.promise(size, || fill(file));
        let digests = filled.inspect_err(|_| self.claim.hold.release_now())?;
        Ok(self.finish(digests)?)
    }

    fn finish(mut self, Digests { etag, checksum }: Digests) -> Result<Sealed> {
        let (id, content) = if self.may_be_inline {
            (BodyId::nil(), Some(std::mem::take(&mut self.content).into()))
        } else {
            // What was written before the draft outgrew the index may still be in memory.
            if self.file.is_none() {
                self.append(&[])?;
            }
            let bodies = self.claim.hold.leases.bodies.clone();
            let (file, id) = self.open()?;
            bodies.attempt("sync a body", || file.sync_data())?;
            bodies.sync_shard_of(*id)?;
            (*id, None)
        };
        let part = Part { body: Body { id, size: self.size, slice: None }, etag, checksum, modified: now() };
        Ok(Sealed { part, content, claim: self.claim })
    }
}

impl Sealed {
    pub fn into_object(self, headers: Headers, tags: Tags) -> NewObject {
        let Self { part: Part { body, etag, checksum, modified }, content, claim } = self;
        let object = Object {
            checksum: Some(checksum),
            tags,
            bodies: Vec::from_iter(content.is_none().then_some(body)),
            content,
            ..Object::described(Summary { size: body.size, etag, modified }, headers)
        };
        NewObject { object, claim }
    }

    /// Deletes it before it returns.
    pub fn discard(mut self) {
        self.claim.hold.release_now();
    }
}
