//! The index's tables within one commit. Each change goes through here, so that the totals, the bodies' names and
//! the cache stay true.

use redb::{ReadableTable, Table, WriteTransaction};

use super::Result;
use super::cache::Cache;
use super::index::{self, FILES, OBJECTS, PARTS, SETTINGS, SHARES, SUMMARIES, TOTALS, UPLOADS};
use super::records::{Body, BodyId, Object, Part, Summary, Upload, decode, encode};
use super::settings::{self, Settings};
use super::usage::Totals;

type Records<'t> = Table<'t, &'static [u8], &'static [u8]>;

#[derive(Clone, Copy)]
pub enum Naming {
    /// It has gained its first name.
    Named(BodyId),
    /// It has lost its last.
    Unnamed(BodyId),
}

pub struct Change<'t> {
    transaction: &'t WriteTransaction,
    cache: &'t Cache,
    summaries: Records<'t>,
    objects: Records<'t>,
    uploads: Records<'t>,
    parts: Records<'t>,
    files: Table<'t, u128, ()>,
    shares: Table<'t, u128, u64>,
    pub totals: Totals,
    /// In order, since they were last taken.
    pub namings: Vec<Naming>,
    /// All of them, if one has changed.
    settings: Option<Settings>,
    is_written: bool,
}

/// What is to be known in memory once a commit is durable.
pub struct Outcome {
    pub totals: Totals,
    pub settings: Option<Settings>,
}

/// Replaces the old amount by the new in a total.
fn adjust(total: &mut u64, old: Option<u64>, new: Option<u64>) {
    *total = total.saturating_sub(old.unwrap_or(0)) + new.unwrap_or(0);
}

/// Returns the record that was there, as `read` gives it.
fn replace<T>(
    table: &mut Records<'_>,
    key: &[u8],
    record: Option<Vec<u8>>,
    read: impl FnOnce(&[u8]) -> Result<T>,
) -> Result<Option<T>> {
    let old = match record {
        Some(record) => table.insert(key, &record[..])?,
        None => table.remove(key)?,
    };
    old.map(|old| read(old.value())).transpose()
}

impl<'t> Change<'t> {
    pub fn open(transaction: &'t WriteTransaction, cache: &'t Cache) -> Result<Self> {
        Ok(Self {
            transaction,
            cache,
            summaries: transaction.open_table(SUMMARIES)?,
            objects: transaction.open_table(OBJECTS)?,
            uploads: transaction.open_table(UPLOADS)?,
            parts: transaction.open_table(PARTS)?,
            files: transaction.open_table(FILES)?,
            shares: transaction.open_table(SHARES)?,
            totals: index::get(&transaction.open_table(TOTALS)?, &[])?.unwrap_or_default(),
            namings: Vec::new(),
            settings: None,
            is_written: false,
        })
    }

    /// `None` if there is nothing to commit.
    pub fn close(self) -> Result<Option<Outcome>> {
        if !self.is_written {
            return Ok(None);
        }
        self.transaction.open_table(TOTALS)?.insert(&[][..], &encode(&self.totals)[..])?;
        Ok(Some(Outcome { totals: self.totals, settings: self.settings }))
    }

    pub fn summary(&self, key: &str) -> Result<Option<Summary>> {
        index::get(&self.summaries, key.as_bytes())
    }

    pub fn object(&self, key: &str) -> Result<Option<Object>> {
        self.objects.get(key.as_bytes())?.map(|record| Object::decode(record.value())).transpose()
    }

    pub fn upload(&self, key: &[u8]) -> Result<Option<Upload>> {
        index::get(&self.uploads, key)
    }

    pub fn parts(&self) -> &impl ReadableTable<&'static [u8], &'static [u8]> {
        &self.parts
    }

    pub fn set_object(&mut self, key: &str, new: Option<&Object>) -> Result<()> {
        self.is_written = true;
        self.cache.begin_change(key);
        replace(&mut self.summaries, key.as_bytes(), new.map(|new| encode(&new.summary)), |_| Ok(()))?;
        let old = replace(&mut self.objects, key.as_bytes(), new.map(Object::encode), Object::decode)?;
        let (old, totals) = (old.as_ref(), &mut self.totals);
        let size = |object: &Object| object.summary.size;
        let inline = |object: &Object| object.content.as_ref().map(|_| object.summary.size);
        adjust(&mut totals.usage.objects, old.map(|_| 1), new.map(|_| 1));
        adjust(&mut totals.usage.bytes, old.map(size), new.map(size));
        adjust(&mut totals.inline_bytes, old.and_then(inline), new.and_then(inline));
        self.rename(new.map_or(&[], |new| &new.bodies), old.map_or(&[], |old| &old.bodies))
    }

    pub fn set_upload(&mut self, key: &[u8], new: Option<&Upload>) -> Result<()> {
        self.is_written = true;
        let old = replace(&mut self.uploads, key, new.map(encode), |_| Ok(1))?;
        adjust(&mut self.totals.usage.uploads, old, new.map(|_| 1));
        Ok(())
    }

    pub fn set_part(&mut self, key: &[u8], new: Option<&Part>) -> Result<()> {
        self.is_written = true;
        let old = replace(&mut self.parts, key, new.map(encode), decode::<Part>)?.map(|old| old.body);
        let new = new.map(|new| new.body);
        adjust(&mut self.totals.usage.upload_bytes, old.map(|old| old.size), new.map(|new| new.size));
        self.rename(new.as_slice(), old.as_slice())
    }

    pub fn set_setting(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        self.is_written = true;
        let mut table = self.transaction.open_table(SETTINGS)?;
        replace(&mut table, name.as_bytes(), value.map(Vec::from), |_| Ok(()))?;
        self.settings = Some(settings::read(&table)?);
        Ok(())
    }

    /// Names are added first, so that a body in both lists never loses its last.
    fn rename(&mut self, named: &[Body], unnamed: &[Body]) -> Result<()> {
        for body in named {
            let id = body.id.as_u128();
            if self.files.insert(id, ())?.is_some() {
                let shares = self.shares.get(id)?.map_or(0, |shares| shares.value());
                self.shares.insert(id, shares + 1)?;
            } else {
                self.totals.file_bytes += body.file_size();
                self.namings.push(Naming::Named(body.id));
            }
        }
        for body in unnamed {
            let id = body.id.as_u128();
            let shares = self.shares.remove(id)?.map_or(0, |shares| shares.value());
            if shares > 1 {
                self.shares.insert(id, shares - 1)?;
            } else if shares == 0 {
                self.files.remove(id)?;
                adjust(&mut self.totals.file_bytes, Some(body.file_size()), None);
                self.namings.push(Naming::Unnamed(body.id));
            }
        }
        Ok(())
    }
}
