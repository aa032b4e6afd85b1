//! What an image's header says of its rollbacks. Only the lock's owner writes that.

use std::ffi::CStr;

use crate::backend::rbd::{ImageHandle, RadosClient, RbdError};

const ATTRIBUTE: &CStr = c"rocewell.rollback";
const FORMAT: &str = "1";
/// With ids and names no longer than these, the text fits the 1,024 bytes that are read.
const IDS_MAX: usize = 20;
const ID_BYTES_MAX: usize = 36;
const SNAPSHOT_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Stage {
    #[default]
    Idle,
    /// The owner is seeing whether it has the image to itself. Nothing has changed, and a successor drops it.
    Proposed,
    /// To this snapshot. A successor finishes it.
    Begun(String),
}

/// Its text is the format, the stage, the snapshot or a dash, and the ids, with spaces between.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Record {
    pub stage: Stage,
    /// Of those that have begun, the latest first. A gateway that was down may still repeat an earlier one.
    ids: Vec<String>,
}

impl Record {
    pub fn read(client: &RadosClient, image_id: &str) -> Result<Self, RbdError> {
        Self::parse(&client.attribute(image_id, ATTRIBUTE)?).ok_or(RbdError::RollbackFormat)
    }

    pub fn store(&mut self, stage: Stage, image: &ImageHandle) -> Result<(), RbdError> {
        self.stage = stage;
        image.client.set_attribute(&image.id, ATTRIBUTE, &self.text())
    }

    pub fn can_hold(snapshot: &str, id: &str) -> bool {
        let fits = |word: &str, most| (1..=most).contains(&word.len()) && !word.contains(char::is_whitespace);
        fits(snapshot, SNAPSHOT_BYTES_MAX) && fits(id, ID_BYTES_MAX)
    }

    /// It counts once the record is stored as begun.
    pub fn add(&mut self, id: &str) {
        self.ids.truncate(IDS_MAX - 1);
        self.ids.insert(0, id.into());
    }

    pub fn has_begun(&self, id: &str) -> bool {
        self.ids.iter().any(|each| each == id)
    }

    pub fn has_finished(&self, id: &str) -> bool {
        let unfinished = usize::from(matches!(self.stage, Stage::Begun(_)));
        self.ids.iter().skip(unfinished).any(|each| each == id)
    }

    fn parse(text: &str) -> Option<Self> {
        let words = Vec::from_iter(text.split_whitespace());
        let (stage, ids) = match &words[..] {
            [] => return Some(Self::default()),
            [FORMAT, "idle", _, ids @ ..] => (Stage::Idle, ids),
            [FORMAT, "proposed", _, ids @ ..] => (Stage::Proposed, ids),
            [FORMAT, "begun", snapshot, ids @ ..] => (Stage::Begun((*snapshot).into()), ids),
            _ => return None,
        };
        Some(Self { stage, ids: ids.iter().map(|&id| id.into()).collect() })
    }

    fn text(&self) -> String {
        let (stage, snapshot) = match &self.stage {
            Stage::Idle => ("idle", "-"),
            Stage::Proposed => ("proposed", "-"),
            Stage::Begun(snapshot) => ("begun", snapshot.as_str()),
        };
        format!("{FORMAT} {stage} {snapshot} {}", self.ids.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_can_be_unfinished() {
        let facts = |text| {
            let record = Record::parse(text).unwrap();
            ["new", "old", "other"].map(|id| (record.has_begun(id), record.has_finished(id)))
        };
        assert_eq!(facts("1 begun s new old"), [(true, false), (true, true), (false, false)]);
        assert_eq!(facts("1 proposed - new old"), [(true, true), (true, true), (false, false)]);
        assert_eq!(facts(""), [(false, false); 3]);
        assert_eq!(["2 idle -", "1 begun", "1 later -"].map(Record::parse), [const { None }; 3]);
    }

    #[test]
    fn the_longest_record_can_be_read_back() {
        let mut record = Record { stage: Stage::Begun("s".repeat(SNAPSHOT_BYTES_MAX)), ids: Vec::new() };
        (0..2 * IDS_MAX).for_each(|number| record.add(&format!("{number:0ID_BYTES_MAX$}")));
        assert!(record.text().len() <= 1024);
        assert_eq!(Record::parse(&record.text()), Some(record));
    }
}
