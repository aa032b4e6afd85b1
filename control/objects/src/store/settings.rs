//! A bucket's own settings, such as its lifecycle rules: named texts, kept in the index and read from memory.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError};

use redb::ReadableTable;

use super::{Bucket, Pending, Result, StoreError};

pub type Settings = BTreeMap<String, Arc<str>>;

pub fn read(table: &impl ReadableTable<&'static [u8], &'static [u8]>) -> Result<Settings> {
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).map_err(|_| StoreError::Damaged("a setting"));
    let mut settings = Settings::new();
    for entry in table.iter()? {
        let (name, value) = entry?;
        settings.insert(text(name.value())?, text(value.value())?.into());
    }
    Ok(settings)
}

impl Bucket {
    /// It does not block, and gives the same `Arc` for as long as the text stays the same.
    pub(crate) fn setting(&self, name: &str) -> Option<Arc<str>> {
        self.queue.committer().settings.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned()
    }

    pub(crate) fn set_setting(&self, name: &str, value: Option<String>) -> Pending<()> {
        let name = name.to_owned();
        self.submit_last(move |change| change.set_setting(&name, value.as_deref()))
    }
}
