//! One pass over a bucket, a page at a time. What a page shows to be due is judged again in the commit.

use std::sync::{Arc, Weak};
use std::time::Instant;

use super::rules::{Rules, rules_of};
use crate::store::{Object, Query, Summary, Tags, Upload};
use crate::{Bucket, StoreError};

const PAGE: usize = 256;

/// It holds the bucket for a page at a time, and ends once that is closed or has other rules.
#[derive(Clone)]
pub struct Pass {
    pub bucket: Weak<Bucket>,
    pub rules: Arc<Rules>,
    pub now: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Removed {
    pub objects: usize,
    pub uploads: usize,
}

impl Pass {
    pub fn run(&self, removed: &mut Removed) -> Result<(), StoreError> {
        self.pages(|bucket, (key, id): (String, String)| {
            let page =
                bucket.list_uploads(Query { prefix: "", delimiter: "", after: &key, most: PAGE }, &id)?;
            for (key, (id, _)) in page.entries.iter().filter(|(key, (_, it))| self.is_abandoned(key, it)) {
                removed.uploads += usize::from(self.abort(bucket, key, id)?);
            }
            Ok(page.next.zip(page.entries.last().map(|(_, (id, _))| id.clone())))
        })?;
        for prefix in self.rules.prefixes() {
            self.pages(|bucket, after: String| {
                let page = bucket.list(Query { prefix, delimiter: "", after: &after, most: PAGE })?;
                let mut due = Vec::new();
                for (key, summary) in page.entries {
                    // A listing has no tags, so they are read where they decide.
                    if self.is_due(self.rules.expiry(&key, &summary, &Tags::new()).map(|(time, _)| time))
                        || (self.is_due(self.rules.earliest_expiry(&key, &summary))
                            && bucket.get(&key)?.is_some_and(|found| self.is_expired(&key, found.object())))
                    {
                        due.push((key, summary));
                    }
                }
                removed.objects += self.delete(bucket, due)?;
                Ok(page.next)
            })?;
        }
        Ok(())
    }

    /// It rests as long as each page took, to leave the bucket's commits to its clients.
    fn pages<P: Default>(
        &self,
        mut page: impl FnMut(&Bucket, P) -> Result<Option<P>, StoreError>,
    ) -> Result<(), StoreError> {
        let mut next = Some(P::default());
        while let Some((position, bucket)) = next.zip(self.current_bucket()) {
            let start = Instant::now();
            next = page(&bucket, position)?;
            drop(bucket);
            std::thread::sleep(start.elapsed());
        }
        Ok(())
    }

    /// Of the objects that were seen, those that are still the same and still due.
    pub fn delete(&self, bucket: &Bucket, seen: Vec<(String, Summary)>) -> Result<usize, StoreError> {
        if seen.is_empty() {
            return Ok(0);
        }
        let (keys, pass) = (seen.iter().map(|(key, _)| key.clone()).collect(), self.clone());
        let verdicts = bucket.delete(keys, move |position, object| {
            let (key, summary) = &seen[position];
            let holds = object.summary == *summary && pass.is_expired(key, object);
            (holds && pass.current_bucket().is_some()).then_some(()).ok_or(())
        });
        Ok(verdicts.wait()?.into_iter().filter(|verdict| *verdict == Ok(true)).count())
    }

    pub fn abort(&self, bucket: &Bucket, key: &str, id: &str) -> Result<bool, StoreError> {
        let (pass, own_key) = (self.clone(), key.to_owned());
        let holds =
            move |upload: &Upload| pass.is_abandoned(&own_key, upload) && pass.current_bucket().is_some();
        bucket.abort_upload(key, id, holds).wait()
    }

    fn current_bucket(&self) -> Option<Arc<Bucket>> {
        self.bucket.upgrade().filter(|bucket| rules_of(bucket) == self.rules)
    }

    fn is_expired(&self, key: &str, object: &Object) -> bool {
        self.is_due(self.rules.expiry(key, &object.summary, &object.tags).map(|(time, _)| time))
    }

    fn is_abandoned(&self, key: &str, upload: &Upload) -> bool {
        self.is_due(self.rules.abort(key, upload))
    }

    fn is_due(&self, time: Option<u64>) -> bool {
        time.is_some_and(|time| time <= self.now)
    }
}
