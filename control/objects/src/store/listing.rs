//! Pages of keys. A common prefix costs one seek however many keys share it, so a page's cost is its length.

use redb::ReadableTable;
use serde::de::DeserializeOwned;

use super::index::{Definition, SUMMARIES, UPLOADS};
use super::records::decode;
use super::uploads::{ID_BYTES, upload_key};
use super::{Bucket, Result, StoreError, Summary, Upload};

/// No UTF-8 text has this byte, so it sorts after all that can follow a prefix.
const BEYOND: u8 = 0xff;

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub prefix: &'a str,
    /// Empty for none.
    pub delimiter: &'a str,
    /// The key or the common prefix after which the page starts. Empty for the first page.
    pub after: &'a str,
    pub most: usize,
}

#[derive(Debug, PartialEq)]
pub struct Page<T> {
    pub entries: Vec<(String, T)>,
    pub prefixes: Vec<String>,
    /// If there is more: the last key or common prefix of this page.
    pub next: Option<String>,
}

impl Query<'_> {
    pub fn common_prefix<'k>(&self, key: &'k str) -> Option<&'k str> {
        let position =
            key.strip_prefix(self.prefix).filter(|_| !self.delimiter.is_empty())?.find(self.delimiter)?;
        Some(&key[..self.prefix.len() + position + self.delimiter.len()])
    }
}

impl Bucket {
    pub(crate) fn list(&self, query: Query<'_>) -> Result<Page<Summary>> {
        self.page(SUMMARIES, 0, query, query.after.into(), |_, summary| summary)
    }

    /// With `after_id`, the page starts among the uploads of the key `query.after`. Entries have their ids.
    pub(crate) fn list_uploads(&self, query: Query<'_>, after_id: &str) -> Result<Page<(String, Upload)>> {
        let after = upload_key(query.after, after_id);
        self.page(UPLOADS, 1 + ID_BYTES, query, after, |suffix, upload| (suffix[1..].to_owned(), upload))
    }

    /// The table's keys are an object's key and `suffix_bytes` more. `after` stands for `query.after` among them.
    fn page<R: DeserializeOwned, T>(
        &self,
        table: Definition,
        suffix_bytes: usize,
        query: Query<'_>,
        after: Vec<u8>,
        entry: impl Fn(&str, R) -> T,
    ) -> Result<Page<T>> {
        let beyond = |prefix: &str| [prefix.as_bytes(), &[BEYOND]].concat();
        let start = if query.after.is_empty() { Vec::new() } else { [after, vec![0]].concat() };
        let mut start = query.common_prefix(query.after).map_or(start, beyond).max(query.prefix.into());
        self.index.read(|transaction| {
            let table = transaction.open_table(table)?;
            let (mut page, mut last) = (Page { entries: Vec::new(), prefixes: Vec::new(), next: None }, None);
            'seek: loop {
                for found in table.range(&start.clone()[..]..)? {
                    let (whole, record) = found?;
                    let text = str::from_utf8(whole.value()).ok();
                    let split =
                        text.and_then(|text| text.split_at_checked(text.len().checked_sub(suffix_bytes)?));
                    let (key, suffix) = split.ok_or(StoreError::Damaged("a key of the index"))?;
                    if !key.starts_with(query.prefix) {
                        break;
                    }
                    if page.entries.len() + page.prefixes.len() == query.most {
                        page.next = last;
                        break;
                    }
                    let common = query.common_prefix(key);
                    last = Some(common.unwrap_or(key).to_owned());
                    if let Some(common) = common {
                        page.prefixes.push(common.to_owned());
                        start = beyond(common);
                        continue 'seek;
                    }
                    page.entries.push((key.to_owned(), entry(suffix, decode(record.value())?)));
                }
                return Ok(page);
            }
        })
    }
}
