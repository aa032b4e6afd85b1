//! The object that holds a Ceph pool's records, and this gateway's copy of them.
//!
//! Each change is made on condition that the generation is still the one that it was decided at. It is also logged
//! under its generation, so that the other gateways read only what is new.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rocewell_volume::{RadosClient, RbdError};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::locked;
use super::records::{Edit, IMAGE, JOB, Records, SNAPSHOT, put, remove};
use crate::{Contents, PoolError};

pub const OBJECT: &str = "rocewell.pool";
const FORMAT: u32 = 1;
const MARK: &str = "pool";
const GENERATION: &str = "generation";
const CHANGE: &str = "change/";
/// A gateway that is further behind reads everything again.
const CHANGES_KEPT: u64 = 256;
const ATTEMPTS_MAX: u32 = 200;

#[derive(Serialize, Deserialize)]
struct Mark {
    format: u32,
    #[serde(default)]
    id: String,
}

#[derive(Serialize, Deserialize)]
struct Change {
    /// The address of the client that made it.
    by: String,
    edits: Vec<Edit>,
}

/// The catalog as a client with time-outs reads it.
pub struct Reader {
    pub client: Arc<RadosClient>,
    pub id: String,
    place: String,
    mark: String,
}

#[derive(Default)]
struct Cache {
    generation: u64,
    records: Records,
    /// The contents may have changed in a way that no call of the store's has told of.
    has_news: bool,
}

pub struct Catalog {
    pub reader: Reader,
    /// It has no time-outs, so that nothing of it lands after it has been given up.
    pub writer: Arc<RadosClient>,
    pub address: String,
    cache: Mutex<Cache>,
    one_change_at_a_time: Mutex<()>,
    is_fenced: AtomicBool,
}

impl Reader {
    /// `None` if the pool is not marked.
    pub fn find(client: &Arc<RadosClient>, place: &str) -> Result<Option<Self>, PoolError> {
        let Some(entries) = client.read_omap(OBJECT, None, MARK, "")? else { return Ok(None) };
        let mark = entries.into_iter().find(|(key, _)| key == MARK).unwrap_or_default().1;
        match serde_json::from_str(&mark) {
            Ok(Mark { format: FORMAT, id }) => {
                Ok(Some(Self { client: client.clone(), id, place: place.into(), mark }))
            }
            Ok(Mark { format, .. }) => Err(PoolError::Format { place: place.into(), found: format }),
            Err(_) => Err(PoolError::Offline(format!(
                "the object {OBJECT:?} in {place} is damaged or is not Rocewell's; restore it, or use another Ceph pool"
            ))),
        }
    }

    /// Another gateway may have been first.
    pub fn mark(client: &Arc<RadosClient>, place: &str) -> Result<Option<Self>, PoolError> {
        let id = Uuid::new_v4().to_string();
        let generation = (GENERATION.into(), Some(format!("{id} 0")));
        client.write_omap(OBJECT, None, &[put(MARK, "", &Mark { format: FORMAT, id }), generation])?;
        Self::find(client, place)
    }

    pub fn read(&self, prefix: &str, after: &str) -> Result<Vec<(String, String)>, PoolError> {
        match self.client.read_omap(OBJECT, Some((MARK, &self.mark)), prefix, after)? {
            Some(entries) => Ok(entries),
            None if Self::find(&self.client, &self.place)?.is_some() => {
                Err(PoolError::Other(self.place.clone()))
            }
            None => Err(PoolError::Absent(self.place.clone())),
        }
    }

    /// `None` if the log does not reach back so far.
    fn changes_after(&self, generation: u64) -> Result<Option<Vec<Change>>, PoolError> {
        let entries = self.read(CHANGE, &change_key(generation))?;
        let parse = |(expected, (key, change)): (u64, (String, String))| {
            serde_json::from_str(&change).ok().filter(|_| key == change_key(expected))
        };
        Ok((generation + 1..).zip(entries).map(parse).collect())
    }

    pub fn records(&self) -> Result<Records, PoolError> {
        Ok(self.load()?.records)
    }

    /// The pages are read one by one, so what has changed meanwhile is applied on top.
    fn load(&self) -> Result<Cache, PoolError> {
        let stated = self.read(GENERATION, "")?.pop().unwrap_or_default().1;
        let generation = stated.strip_prefix(&self.id).and_then(|rest| rest.trim().parse().ok());
        let unreadable = |what| PoolError::Offline(format!("the object {OBJECT:?} in {} {what}", self.place));
        let generation = generation.ok_or_else(|| unreadable("is damaged; restore it"))?;
        let mut cache = Cache { generation, records: Records::default(), has_news: true };
        for prefix in [IMAGE, SNAPSHOT, JOB] {
            self.read(prefix, "")?.iter().for_each(|(key, value)| cache.records.set(key, Some(value)));
        }
        let changes = self.changes_after(generation)?;
        let changes =
            changes.ok_or_else(|| unreadable("changed faster than it was read; it is read again"))?;
        cache.apply(generation, &changes, "");
        Ok(cache)
    }
}

impl Cache {
    /// Another thread may have applied some of them.
    fn apply(&mut self, after: u64, changes: &[Change], own_address: &str) {
        for change in changes.iter().skip((self.generation - after) as usize) {
            change.edits.iter().for_each(|(key, value)| self.records.set(key, value.as_deref()));
            self.generation += 1;
            self.has_news |= change.by != own_address;
        }
    }
}

impl Catalog {
    pub fn open(reader: Reader, writer: Arc<RadosClient>) -> Result<Self, PoolError> {
        let (cache, address) = (reader.load()?.into(), writer.address()?);
        Ok(Self {
            reader,
            writer,
            address,
            cache,
            one_change_at_a_time: Mutex::default(),
            is_fenced: false.into(),
        })
    }

    /// One small read, unless much has changed.
    pub fn refresh(&self) -> Result<(), PoolError> {
        if self.is_fenced.load(SeqCst) {
            return Err(fenced());
        }
        let known = locked(&self.cache).generation;
        if let Some(changes) = self.reader.changes_after(known)? {
            locked(&self.cache).apply(known, &changes, &self.address);
            return Ok(());
        }
        let (loaded, mut cache) = (self.reader.load()?, locked(&self.cache));
        if loaded.generation >= cache.generation {
            *cache = loaded;
        }
        Ok(())
    }

    /// As of the last refresh or change.
    pub fn look<T>(&self, look: impl FnOnce(&Records) -> T) -> T {
        look(&locked(&self.cache).records)
    }

    /// Makes the edits that `decide` gives for the records as they are at that instant. It may be asked again.
    pub fn change<T>(
        &self,
        mut decide: impl FnMut(&Records) -> Result<(Vec<Edit>, T), PoolError>,
    ) -> Result<T, PoolError> {
        let _alone = locked(&self.one_change_at_a_time);
        for _ in 0..ATTEMPTS_MAX {
            self.refresh()?;
            let (generation, (edits, outcome)) = {
                let cache = locked(&self.cache);
                (cache.generation, decide(&cache.records)?)
            };
            if edits.is_empty() || self.write(generation, Change { by: self.address.clone(), edits })? {
                return Ok(outcome);
            }
            // At random, or two gateways could keep meeting.
            thread::sleep(Duration::from_micros(u64::from(Uuid::new_v4().as_bytes()[0]) * 40));
        }
        Err(PoolError::InUse("other gateways keep changing the pool; ask again".into()))
    }

    fn write(&self, after: u64, change: Change) -> Result<bool, PoolError> {
        let [old, new] = [after, after + 1].map(|generation| format!("{} {generation}", self.reader.id));
        let mut entries = change.edits.clone();
        entries.extend([(GENERATION.into(), Some(new)), put(&change_key(after + 1), "", &change)]);
        entries.extend((after + 1).checked_sub(CHANGES_KEPT).map(|oldest| remove(&change_key(oldest), "")));
        let written = self.writer.write_omap(OBJECT, Some((GENERATION, &old)), &entries);
        let is_written = written.map_err(|error| self.note(error.into()))?;
        if is_written {
            locked(&self.cache).apply(after, &[change], &self.address);
        }
        Ok(is_written)
    }

    /// A blocklisted client is of no more use, so the next survey fails.
    pub fn note(&self, error: PoolError) -> PoolError {
        if !matches!(error, PoolError::Ceph(RbdError::Fenced)) {
            return error;
        }
        self.is_fenced.store(true, SeqCst);
        fenced()
    }

    /// For a change of the contents that no caller of the store learns of.
    pub fn announce(&self) {
        locked(&self.cache).has_news = true;
    }

    pub fn take_news(&self) -> Option<Contents> {
        let mut cache = locked(&self.cache);
        std::mem::take(&mut cache.has_news).then(|| cache.records.contents())
    }
}

fn change_key(generation: u64) -> String {
    format!("{CHANGE}{generation:020}")
}

fn fenced() -> PoolError {
    PoolError::Offline(
        "Ceph has blocklisted this gateway's client, which was silent; the pool is opened again".into(),
    )
}
