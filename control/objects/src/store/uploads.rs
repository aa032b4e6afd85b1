//! Multipart uploads. Completing one copies nothing: its parts' bodies become the object's.

use std::collections::BTreeMap;

use redb::ReadableTable;
use uuid::Uuid;

use super::change::Change;
use super::index::{self, PARTS, UPLOADS};
use super::records::decode;
use super::{Bucket, Object, Part, Pending, Result, Sealed, StoreError, Summary, Upload};

pub(super) const ID_BYTES: usize = 32;

/// By number.
pub type Parts = BTreeMap<u16, Part>;

pub(super) fn upload_key(key: &str, id: &str) -> Vec<u8> {
    // A key may hold a zero byte too, so an id of another length could name another key's upload.
    [key.as_bytes(), &[0], if id.len() == ID_BYTES { id.as_bytes() } else { &[0xff] }].concat()
}

pub(super) fn part_key(id: &str, number: u16) -> Vec<u8> {
    [id.as_bytes(), &number.to_be_bytes()].concat()
}

fn parts_in(table: &impl ReadableTable<&'static [u8], &'static [u8]>, id: &str) -> Result<Parts> {
    let mut parts = Parts::new();
    for entry in table.range(&part_key(id, 0)[..]..=&part_key(id, u16::MAX)[..])? {
        let (key, record) = entry?;
        let number = key.value().last_chunk().ok_or(StoreError::Damaged("a part's key"))?;
        parts.insert(u16::from_be_bytes(*number), decode(record.value())?);
    }
    Ok(parts)
}

fn end(change: &mut Change<'_>, key: &str, id: &str, parts: &Parts) -> Result<()> {
    parts.keys().try_for_each(|number| change.set_part(&part_key(id, *number), None))?;
    change.set_upload(&upload_key(key, id), None)
}

impl Bucket {
    /// Returns its id. Ids sort by when they were made.
    pub(crate) fn begin_upload(&self, key: &str, upload: Upload) -> Result<String> {
        self.bodies.require_room(0)?;
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let id = format!("{:016x}{:016x}", upload.initiated, high ^ low);
        let key = upload_key(key, &id);
        self.submit(self.claim(), move |change| change.set_upload(&key, Some(&upload))).wait().map(|()| id)
    }

    pub(crate) fn upload(&self, key: &str, id: &str) -> Result<Option<Upload>> {
        self.index.read(|transaction| index::get(&transaction.open_table(UPLOADS)?, &upload_key(key, id)))
    }

    pub(crate) fn parts(&self, id: &str) -> Result<Parts> {
        self.index.read(|transaction| parts_in(&transaction.open_table(PARTS)?, id))
    }

    /// False if the upload has ended.
    pub(crate) fn put_part(&self, key: &str, id: &str, number: u16, body: Sealed) -> Result<bool> {
        let Sealed { part, claim, .. } = self.file(body)?;
        let (upload_key, part_key) = (upload_key(key, id), part_key(id, number));
        let stored = self.submit(claim, move |change| {
            let Some(upload) = change.upload(&upload_key)? else { return Ok(false) };
            change.set_upload(&upload_key, Some(&Upload { active: part.modified, ..upload }))?;
            change.set_part(&part_key, Some(&part)).map(|()| true)
        });
        stored.wait()
    }

    /// `decide` is given the upload, its parts, and the object that has the key. It gives the object to make of some
    /// of those parts. The answer is `None` if there is no such upload.
    pub(crate) fn complete_upload<E: Send + 'static>(
        &self,
        key: &str,
        id: &str,
        decide: impl Fn(Upload, &Parts, Option<&Summary>) -> Result<Object, E> + Send + 'static,
    ) -> Pending<Option<Result<Object, E>>> {
        let (key, id) = (key.to_owned(), id.to_owned());
        self.submit(self.claim(), move |change| {
            let Some(upload) = change.upload(&upload_key(&key, &id))? else { return Ok(None) };
            let parts = parts_in(change.parts(), &id)?;
            let decided = decide(upload, &parts, change.summary(&key)?.as_ref());
            if let Ok(object) = &decided {
                change.set_object(&key, Some(object))?;
                end(change, &key, &id, &parts)?;
            }
            Ok(Some(decided))
        })
    }

    /// False if there is no such upload, or `condition` does not allow it.
    pub(crate) fn abort_upload(
        &self,
        key: &str,
        id: &str,
        condition: impl Fn(&Upload) -> bool + Send + 'static,
    ) -> Pending<bool> {
        let (key, id) = (key.to_owned(), id.to_owned());
        self.submit(self.claim(), move |change| {
            if !change.upload(&upload_key(&key, &id))?.is_some_and(|upload| condition(&upload)) {
                return Ok(false);
            }
            let parts = parts_in(change.parts(), &id)?;
            end(change, &key, &id, &parts).map(|()| true)
        })
    }
}
