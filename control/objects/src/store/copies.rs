//! Copies that share their source's files. Within a bucket, the index counts a file's names. Between buckets, each
//! has a hard link of its own. Whatever cannot be shared gives `None`, and is to be read and written.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::commits::Claim;
use super::leases::{Hold, Leases};
use super::records::{Body, BodyId, Object, Part, Slice, now};
use super::{Bucket, NewObject, Reader, Result, Sealed};
use crate::digest::{Algorithm, Digester, Digests};

/// A shorter range is not worth keeping the rest of its file for.
const SLICE_BYTES_MIN: u64 = 1 << 20;
const HASHED_BYTES: usize = 256 << 10;
const LINKS_MAX: usize = 256;

/// The latest links that were made for ranges, each after the id of its source. So the parts of one upload share one
/// link, and the quota counts their file once.
#[derive(Default)]
pub struct Links(Mutex<VecDeque<(BodyId, BodyId)>>);

impl Bucket {
    /// A copy for `key`, which has its source's ETag, checksum, parts, headers and tags.
    pub(crate) fn share_object(&self, source: &Reader, key: &str) -> Result<Option<NewObject>> {
        let Some(owner) = source.leases().filter(|_| source.inline().is_none()) else { return Ok(None) };
        let (mut object, mut claim) = (Object { upload: None, ..source.object().clone() }, self.claim());
        if !(Arc::ptr_eq(owner, &self.leases) && source.key() == key) {
            claim.reservation.add_shared(object.summary.size)?;
        }
        for place in source.body_ranges() {
            require_readable(source, place)?;
        }
        let Some(hold) = self.adopt(owner, &mut object.bodies)? else { return Ok(None) };
        object.summary.modified = now();
        Ok(Some(NewObject { object, claim: Claim { hold, ..claim } }))
    }

    /// Of a range that lies in one file. It is read for its digests, unless it is a whole part that has them.
    pub(crate) fn share_range(
        &self,
        source: &mut Reader,
        range: Range<u64>,
        algorithm: Option<Algorithm>,
    ) -> Result<Option<Sealed>> {
        let (Some(owner), Some((position, mut body, place))) = (source.leases(), source.locate(range.start))
        else {
            return Ok(None);
        };
        let (size, mut claim) = (range.end - range.start, self.claim());
        if range != place {
            if range.end > place.end || size < SLICE_BYTES_MIN {
                return Ok(None);
            }
            let offset = body.offset() + (range.start - place.start);
            body = Body { id: body.id, size, slice: Some(Slice { offset, file_size: body.file_size() }) };
        }
        claim.reservation.add_shared(size)?;
        require_readable(source, range.clone())?;
        let hold = match body.slice {
            Some(_) if !Arc::ptr_eq(owner, &self.leases) => self.adopt_slice(owner, &mut body)?,
            _ => self.adopt(owner, std::slice::from_mut(&mut body))?,
        };
        let Some(hold) = hold else { return Ok(None) };
        let suits =
            |known: &Digests| range == place && algorithm.is_none_or(|it| it == known.checksum.algorithm);
        let Digests { etag, checksum } = match source.object().digests_of_part(position).filter(suits) {
            Some(known) => known,
            None => digest(source, range, algorithm.unwrap_or(Algorithm::Crc64nvme))?,
        };
        let part = Part { body, etag, checksum, modified: now() };
        Ok(Some(Sealed { part, content: None, claim: Claim { hold, ..claim } }))
    }

    /// Makes bodies that are held in `owner` this bucket's, durably, and changes their ids to suit.
    fn adopt(&self, owner: &Arc<Leases>, bodies: &mut [Body]) -> Result<Option<Hold>> {
        self.bodies.require_room(0)?;
        if Arc::ptr_eq(owner, &self.leases) {
            return Ok(Some(self.leases.hold(bodies.iter().map(|body| body.id))));
        }
        let files = BTreeMap::from_iter(bodies.iter().map(|body| (body.id, body.file_size())));
        // Whole files count against the quota. Where they do not fit, the ranges that are used of them still may.
        if !self.has_quota_for_files(files.values().sum()) {
            return Ok(None);
        }
        self.index.record_run()?;
        let links = BTreeMap::from_iter(files.keys().copied().zip(self.bodies.ids_in_one_shard(files.len())));
        let mut hold = self.leases.hold([]);
        for (from, to) in &links {
            // Such as on another filesystem, on one without links, or for a file that has too many.
            if self.bodies.link(&owner.bodies, *from, *to).is_err() {
                return Ok(None);
            }
            hold.add_unnamed(*to);
        }
        links.values().take(1).try_for_each(|id| self.bodies.sync_shard_of(*id))?;
        bodies.iter_mut().for_each(|body| body.id = links[&body.id]);
        Ok(Some(hold))
    }

    /// The same for a range of another bucket's file, with a link that is there already if possible.
    fn adopt_slice(&self, owner: &Arc<Leases>, body: &mut Body) -> Result<Option<Hold>> {
        let (mut links, from) = (self.links.0.lock().unwrap_or_else(PoisonError::into_inner), body.id);
        if let Some(&(_, id)) = links.iter().find(|(source, _)| *source == from) {
            let _looking_up = self.leases.looking_up();
            let hold = match self.leases.hold_if_held(id) {
                None => self.index.names(id)?.then(|| self.leases.hold([id])),
                held => held,
            };
            if hold.is_some() {
                body.id = id;
                return Ok(hold);
            }
        }
        let hold = self.adopt(owner, std::slice::from_mut(body))?;
        if hold.is_some() {
            links.truncate(LINKS_MAX - 1);
            links.push_front((from, body.id));
        }
        Ok(hold)
    }
}

/// A copy of an object whose file is missing or cut short must fail, as reading it would.
fn require_readable(source: &Reader, mut range: Range<u64>) -> Result<()> {
    source.next_extent(&mut range).map(drop)
}

fn digest(source: &mut Reader, mut range: Range<u64>, algorithm: Algorithm) -> Result<Digests> {
    let (mut digester, mut buffer) = (Digester::new(algorithm), vec![0; HASHED_BYTES]);
    while !range.is_empty() {
        let length = source.read(&mut range, &mut buffer)?;
        digester.update(&buffer[..length]);
    }
    Ok(digester.finish())
}
