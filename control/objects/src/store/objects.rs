//! Reading, replacing and deleting objects. A condition is judged in the same transaction as its change.

use std::sync::Arc;

use redb::ReadableTable;

use super::change::Change;
use super::index::OBJECTS;
use super::{Bucket, Headers, NewObject, Object, Pending, Reader, Result, Sealed, Summary, Tags, Verdict};

impl Bucket {
    /// It does not block. `None` says only that [`Self::get`] is needed.
    pub(crate) fn get_cached(&self, key: &str) -> Option<Reader> {
        self.index.require_kept().ok()?;
        self.queue.committer().cache.get(key, |object| Reader::stored(key, object, &self.leases))
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<Reader>> {
        if let Some(reader) = self.get_cached(key) {
            return Ok(Some(reader));
        }
        let _looking_up = self.leases.looking_up();
        let found = self.index.read(|transaction| {
            let table = transaction.open_table(OBJECTS)?;
            let record = table.get(key.as_bytes())?;
            record.map(|record| Ok((Object::decode(record.value())?, record.value().len()))).transpose()
        })?;
        Ok(found.map(|(object, record_bytes)| {
            let object = Arc::new(object);
            self.queue.committer().cache.add(key, &object, record_bytes);
            Reader::stored(key, object, &self.leases)
        }))
    }

    /// `condition` is given the object that is there.
    pub(crate) fn store<E: Send + 'static>(
        &self,
        key: &str,
        new: NewObject,
        condition: impl Fn(Option<&Summary>) -> Result<(), E> + Send + 'static,
    ) -> Pending<Result<(), E>> {
        self.store_if(key, new, move |change, key| Ok(condition(change.summary(key)?.as_ref())))
    }

    /// The same, for a condition that needs all of the object.
    pub(crate) fn store_over<E: Send + 'static>(
        &self,
        key: &str,
        new: NewObject,
        condition: impl Fn(Option<&Object>) -> Result<(), E> + Send + 'static,
    ) -> Pending<Result<(), E>> {
        self.store_if(key, new, move |change, key| Ok(condition(change.object(key)?.as_ref())))
    }

    fn store_if<E: Send + 'static>(
        &self,
        key: &str,
        NewObject { object, claim }: NewObject,
        judge: impl Fn(&Change<'_>, &str) -> Verdict<(), E> + Send + 'static,
    ) -> Pending<Result<(), E>> {
        let (key, bodies) = (key.to_owned(), self.bodies.clone());
        self.submit(claim, move |change| {
            if let Err(refusal) = judge(change, &key)? {
                return Ok(Err(refusal));
            }
            if let Some(content) = &object.content {
                bodies.require_room(content.len() as u64)?;
            }
            change.set_object(&key, Some(&object)).map(Ok)
        })
    }

    /// Stores a body without tags, and waits.
    pub(crate) fn put<E: Send + 'static>(
        &self,
        key: &str,
        body: Sealed,
        headers: Headers,
        condition: impl Fn(Option<&Summary>) -> Result<(), E> + Send + 'static,
    ) -> Verdict<Object, E> {
        let new = body.into_object(headers, Tags::new());
        let object = new.object.clone();
        Ok(self.store(key, new, condition).wait()?.map(|()| object))
    }

    /// False if there is no such key. The object's ETag and time stay.
    pub(crate) fn set_tags(&self, key: &str, tags: Tags) -> Pending<bool> {
        let (key, bodies) = (key.to_owned(), self.bodies.clone());
        self.submit(self.claim(), move |change| {
            let Some(object) = change.object(&key)? else { return Ok(false) };
            if !tags.is_empty() {
                bodies.require_room(0)?;
            }
            change.set_object(&key, Some(&Object { tags: tags.clone(), ..object })).map(|()| true)
        })
    }

    /// Deletes each of the keys that `condition` allows, given its position in the list. Tells of each whether it
    /// existed.
    pub(crate) fn delete<E: Send + 'static>(
        &self,
        keys: Vec<String>,
        condition: impl Fn(usize, &Object) -> Result<(), E> + Send + 'static,
    ) -> Pending<Vec<Result<bool, E>>> {
        self.submit(self.claim(), move |change| {
            let delete = |(position, key): (usize, &String)| match change
                .object(key)?
                .map(|found| condition(position, &found))
            {
                None => Ok(Ok(false)),
                Some(Ok(())) => change.set_object(key, None).map(|()| Ok(true)),
                Some(Err(refusal)) => Ok(Err(refusal)),
            };
            keys.iter().enumerate().map(delete).collect()
        })
    }
}
