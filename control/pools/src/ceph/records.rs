//! What a Ceph pool's catalog says. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use rocewell_config::{IMAGE_PREFIX, Name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Contents, PoolError, SnapshotRecord, StoredSnapshot, StoredVolume};

pub const IMAGE: &str = "image/";
pub const SNAPSHOT: &str = "snapshot/";
pub const JOB: &str = "job/";
const SNAPSHOT_PREFIX: &str = "rocewell.";

/// An image that we made, or are making. Its key is ours, and is chosen before Ceph gives it an id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// Of the volume that it is, was or will be.
    pub name: Name,
    pub state: State,
    pub id: Option<String>,
    pub size: u64,
    pub block_size: u64,
    pub parent: Option<ImageAt>,
    /// How many ancestors it reads from.
    pub depth: u32,
    pub space: Space,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It has the volume's name.
    Volume,
    /// It is no volume, and may have either name.
    Unlisted,
    /// It has its hidden name, and lasts as long as a snapshot or a clone needs it.
    Hidden,
}

/// In whole objects, as last measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Space {
    /// All that has data, whoever shares it.
    pub allocated: u64,
    /// What has been written since its last snapshot.
    pub in_head: u64,
    /// What its snapshots can come to hold between them.
    pub in_snapshots: u64,
    /// How many snapshots that counts, and the id of the last.
    pub counted: (usize, u64),
}

/// An RBD snapshot of one of our images.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImageAt {
    pub image: Uuid,
    pub snapshot: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub data: ImageAt,
    pub size: u64,
    pub allocated: u64,
    pub record: SnapshotRecord,
}

/// Work that is under way on some gateway, and what it keeps from others meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The address of the Ceph client that does it.
    pub worker: String,
    /// What it makes.
    pub volume: Option<Name>,
    pub snapshot: Option<Name>,
    /// The images that it may change.
    pub changes: Vec<Uuid>,
    /// An image that it only clones.
    pub reads: Option<Uuid>,
    /// The bytes that it has been admitted for.
    pub reserved: u64,
}

impl Job {
    pub fn changing(image: Uuid) -> Self {
        Self { changes: vec![image], ..Self::default() }
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        let disturbs = |one: &Self, two: &Self| {
            two.changes.iter().chain(&two.reads).any(|image| one.changes.contains(image))
        };
        (self.volume.is_some() && self.volume == other.volume)
            || (self.snapshot.is_some() && self.snapshot == other.snapshot)
            || disturbs(self, other)
            || disturbs(other, self)
    }
}

/// A key, and its new value in JSON. `None` removes it.
pub type Edit = (String, Option<String>);

pub fn put(prefix: &str, key: impl std::fmt::Display, value: &impl Serialize) -> Edit {
    (format!("{prefix}{key}"), Some(serde_json::to_string(value).expect("a record is plain data")))
}

pub fn remove(prefix: &str, key: impl std::fmt::Display) -> Edit {
    (format!("{prefix}{key}"), None)
}

pub fn volume_image_name(name: &Name) -> String {
    format!("{IMAGE_PREFIX}{name}")
}

pub fn hidden_image_name(key: Uuid) -> String {
    format!("rocewell.hidden.{}", key.simple())
}

/// No two are alike, so one that is made late is never taken for another.
pub fn new_snapshot_name(name: &Name) -> String {
    format!("{SNAPSHOT_PREFIX}{name}.{}", Uuid::new_v4().simple())
}

/// What [`new_snapshot_name`] was given, if it made this.
pub fn purpose_of(snapshot: &str) -> Option<&str> {
    let (name, id) = snapshot.strip_prefix(SNAPSHOT_PREFIX)?.rsplit_once('.')?;
    Uuid::try_parse(id).ok().map(|_| name)
}

#[derive(Default)]
pub struct Records {
    pub images: BTreeMap<Uuid, Image>,
    pub snapshots: BTreeMap<Name, Snapshot>,
    pub jobs: BTreeMap<Uuid, Job>,
    volumes: BTreeMap<Name, Uuid>,
    /// Each RBD snapshot that is needed, with the key of each record that needs it.
    needs: BTreeSet<(ImageAt, String)>,
    /// Why each of these keys cannot be read.
    damaged: BTreeMap<String, String>,
}

impl Records {
    pub fn set(&mut self, key: &str, value: Option<&str>) {
        self.damaged.remove(key);
        if let Err(cause) = self.try_set(key, value) {
            self.damaged.insert(key.into(), cause);
        }
    }

    fn try_set(&mut self, key: &str, value: Option<&str>) -> Result<(), String> {
        let mut needs = (None, None);
        if let Some(id) = key.strip_prefix(IMAGE) {
            let (id, new) = (parse_id(id)?, parse::<Image>(value)?);
            let old = replace(&mut self.images, id, new.clone());
            if let Some(old) = old.as_ref().filter(|old| old.state == State::Volume) {
                self.volumes.remove(&old.name);
            }
            self.volumes.extend(
                new.iter().filter(|new| new.state == State::Volume).map(|new| (new.name.clone(), id)),
            );
            needs = (old.and_then(|old| old.parent), new.and_then(|new| new.parent));
        } else if let Some(name) = key.strip_prefix(SNAPSHOT) {
            let new = parse::<Snapshot>(value)?;
            let data = new.as_ref().map(|new| new.data.clone());
            needs = (replace(&mut self.snapshots, name.parse()?, new).map(|old| old.data), data);
        } else if let Some(id) = key.strip_prefix(JOB) {
            replace(&mut self.jobs, parse_id(id)?, parse(value)?);
        }
        if let Some(old) = needs.0 {
            self.needs.remove(&(old, key.into()));
        }
        self.needs.extend(needs.1.map(|new| (new, key.into())));
        Ok(())
    }

    pub fn volume(&self, name: &Name) -> Result<(Uuid, &Image), PoolError> {
        let key = *self.volumes.get(name).ok_or_else(|| PoolError::Missing("volume", name.to_string()))?;
        Ok((key, self.image(key)?))
    }

    pub fn image(&self, key: Uuid) -> Result<&Image, PoolError> {
        self.images.get(&key).ok_or_else(|| PoolError::Missing("record of the image", hidden_image_name(key)))
    }

    pub fn snapshot(&self, name: &Name) -> Result<&Snapshot, PoolError> {
        self.snapshots.get(name).ok_or_else(|| PoolError::Missing("snapshot", name.to_string()))
    }

    pub fn has_snapshot(&self, name: &Name) -> bool {
        self.snapshots.contains_key(name) || self.damaged.contains_key(&format!("{SNAPSHOT}{name}"))
    }

    /// Whether a snapshot or a clone needs any RBD snapshot of it.
    pub fn is_needed(&self, image: Uuid) -> bool {
        self.first_need(image, "").is_some_and(|need| need.image == image)
    }

    /// Whether we made this RBD snapshot, and nothing needs it. One that a job is taking passes for such.
    pub fn is_unneeded(&self, image: Uuid, snapshot: &str) -> bool {
        let is_needed = self
            .first_need(image, snapshot)
            .is_some_and(|need| need.image == image && need.snapshot == snapshot);
        let is_intact = |name| !self.damaged.contains_key(&format!("{SNAPSHOT}{name}"));
        !is_needed && purpose_of(snapshot).is_some_and(is_intact)
    }

    fn first_need(&self, image: Uuid, from: &str) -> Option<&ImageAt> {
        let first = (ImageAt { image, snapshot: from.into() }, String::new());
        self.needs.range(first..).next().map(|(need, _)| need)
    }

    pub fn contents(&self) -> Contents {
        let volume = |(name, key): (&Name, &Uuid)| (name.clone(), self.images[key].stored());
        let snapshot = |(name, snapshot): (&Name, &Snapshot)| (name.clone(), snapshot.stored());
        let damage = |(key, cause)| format!("its record {key:?} cannot be read: {cause}");
        Contents {
            volumes: self.volumes.iter().map(volume).collect(),
            snapshots: self.snapshots.iter().map(snapshot).collect(),
            damaged: self.damaged.iter().map(damage).collect(),
        }
    }
}

impl Image {
    pub fn stored(&self) -> StoredVolume {
        let size = self.size - self.size.checked_rem(self.block_size).unwrap_or(0);
        let id = self.id.as_deref().and_then(|id| u128::from_str_radix(id, 16).ok()).unwrap_or_default();
        StoredVolume {
            id: Uuid::from_u128(id),
            size,
            block_size: self.block_size,
            allocated: Some(self.space.allocated.min(size)),
        }
    }
}

impl Snapshot {
    pub fn stored(&self) -> StoredSnapshot {
        StoredSnapshot { record: self.record.clone(), size: self.size, allocated: self.allocated }
    }
}

fn parse<T: DeserializeOwned>(value: Option<&str>) -> Result<Option<T>, String> {
    value.map(serde_json::from_str).transpose().map_err(|error| error.to_string())
}

fn parse_id(text: &str) -> Result<Uuid, String> {
    Uuid::try_parse(text).map_err(|error| error.to_string())
}

fn replace<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn image(name: &str, state: State) -> Image {
        let (name, space) = (name.parse().unwrap(), Space::default());
        Image { name, state, id: None, size: 100, block_size: 1, parent: None, depth: 0, space }
    }

    pub fn apply(records: &mut Records, (key, value): Edit) {
        records.set(&key, value.as_deref());
    }

    #[test]
    fn an_rbd_snapshot_is_needed_until_its_last_clone_has_gone() {
        let (mut records, [source, one, two]) = (Records::default(), [(); 3].map(|()| Uuid::new_v4()));
        let snapshot = new_snapshot_name(&"s".parse().unwrap());
        let parent = Some(ImageAt { image: source, snapshot: snapshot.clone() });
        for key in [one, two] {
            apply(
                &mut records,
                put(IMAGE, key, &Image { parent: parent.clone(), ..image("c", State::Hidden) }),
            );
        }
        assert!(records.is_unneeded(one, &snapshot) && !records.is_needed(one));
        for key in [one, two] {
            assert!(!records.is_unneeded(source, &snapshot) && records.is_needed(source));
            apply(&mut records, remove(IMAGE, key));
        }
        assert!(records.is_unneeded(source, &snapshot) && !records.is_needed(source));
    }

    #[test]
    fn a_foreign_snapshot_and_that_of_a_damaged_record_are_left_alone() {
        let (mut records, name) = (Records::default(), "s.1".parse().unwrap());
        records.set("snapshot/s.1", Some("{"));
        for snapshot in [&new_snapshot_name(&name), "rocewell.backup.1", "nightly"] {
            assert!(!records.is_unneeded(Uuid::nil(), snapshot), "{snapshot}");
        }
        assert!(records.has_snapshot(&name));
        assert_eq!((records.contents().snapshots.len(), records.contents().damaged.len()), (0, 1));
    }

    #[test]
    fn clones_of_one_image_are_made_side_by_side_but_not_while_it_changes() {
        let source = Uuid::new_v4();
        let clone = |name: &str| Job {
            volume: name.parse().ok(),
            reads: Some(source),
            ..Job::changing(Uuid::new_v4())
        };
        let others = [clone("b"), clone("a"), Job::changing(source), Job::changing(Uuid::new_v4())];
        assert_eq!(
            others.each_ref().map(|other| clone("a").conflicts_with(other)),
            [false, true, true, false]
        );
        assert_eq!(
            others.each_ref().map(|other| other.conflicts_with(&clone("a"))),
            [false, true, true, false]
        );
    }
}
