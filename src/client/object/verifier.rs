//! Holds an object's bytes against the checksum that was stored with it, of whichever kind its uploader chose.

use std::collections::VecDeque;
use std::fmt;

use rocewell_digest::{Algorithm, Checksum, Hasher};
use ureq::http::Method;

use super::Object;
use super::http::{Call, Http, stated, text};
use super::options::PARTS_MAX;
use crate::Error;

/// Takes all of an object's bytes, in order. [`Bucket::verifier`](super::Bucket::verifier) makes one.
pub struct Verifier {
    stored: Checksum,
    hasher: Hasher,
    /// Of a checksum of parts' checksums: what each part but the last still lacks, and those that are whole.
    lacking: VecDeque<u64>,
    parts: Vec<Checksum>,
}

impl Verifier {
    pub(super) fn fetch(http: &Http, key: &str) -> Result<(Object, Option<Self>), Error> {
        let path = http.path_of(key)?;
        let (object, response) = Object::fetch(http, &path, key)?;
        let head = || Call::new(Method::HEAD, &path).if_match(Some(&object.etag));
        let stated_as = |algorithm: Algorithm| {
            text(&response, algorithm.header()).map(|value| Checksum { algorithm, value: value.to_owned() })
        };
        let Some(stored) = Algorithm::ALL.into_iter().find_map(stated_as) else { return Ok((object, None)) };
        let count = stated(&response, stored.algorithm.header(), |value| match value.split_once('-') {
            Some((_, count)) => count.parse().ok().filter(|count| (1..=PARTS_MAX).contains(count)),
            None => Some(1),
        })?;
        let size_of = |number: u32| {
            stated(&http.send(&head()?.asking("partNumber", number))?, "content-length", |text| {
                text.parse().ok()
            })
        };
        let lacking = (1..count).map(size_of).collect::<Result<_, _>>()?;
        Ok((object, Some(Self { hasher: Hasher::new(stored.algorithm), stored, lacking, parts: Vec::new() })))
    }

    /// Takes the next bytes.
    pub fn update(&mut self, mut bytes: &[u8]) {
        while let Some(lacking) = self.lacking.pop_front_if(|lacking| *lacking <= bytes.len() as u64) {
            self.hasher.update(bytes.split_off(..lacking as usize).expect("it has so many"));
            self.parts.push(std::mem::replace(&mut self.hasher, Hasher::new(self.stored.algorithm)).finish());
        }
        self.hasher.update(bytes);
        self.lacking.iter_mut().take(1).for_each(|lacking| *lacking -= bytes.len() as u64);
    }

    /// Whether they were the bytes that were stored.
    pub fn matches(self) -> bool {
        let Self { stored, hasher, parts, .. } = self;
        let last = hasher.finish();
        if !stored.is_composite() {
            return last == stored;
        }
        // Their sizes do not go into this kind.
        let parts = Vec::from_iter(parts.iter().chain([&last]).map(|part| (0, part)));
        Checksum::of_parts(stored.algorithm, true, &parts) == stored
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Verifier({})", self.stored.algorithm.name())
    }
}
