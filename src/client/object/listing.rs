//! What is known of objects, one at a time or page by page.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rocewell_digest::Algorithm;
use serde::Deserialize;
use ureq::Body;
use ureq::http::{Method, Response};

use super::http::{Call, Http, etag, stated, text};
use super::transfer::Connection;
use crate::fork::ProcessBound;
use crate::{Error, ErrorKind};

const PAGE_KEYS_MAX: usize = 1000;

/// What is known of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Object {
    /// The whole of it, with any prefix.
    pub key: String,
    /// In bytes.
    pub size: u64,
    /// When it was stored.
    pub modified: SystemTime,
    /// Without quotes.
    pub etag: String,
    /// The CRC-64/NVME of all its bytes, if the server has one. A listing does not tell it.
    pub crc64nvme: Option<u64>,
}

impl Object {
    pub(super) fn fetch(http: &Http, path: &str, key: &str) -> Result<(Self, Response<Body>), Error> {
        let response = http.send(&Call::new(Method::HEAD, path).with("x-amz-checksum-mode", "ENABLED"));
        let response = response.map_err(|failure| match failure.error.kind() {
            ErrorKind::NotFound => Error::new(ErrorKind::NotFound, format!("there is no object {key:?}")),
            _ => failure.error,
        })?;
        let decode = |text: &str| base64_simd::STANDARD.decode_to_vec(text).ok()?.try_into().ok();
        let object = Self {
            key: key.to_owned(),
            size: stated(&response, "content-length", |text| text.parse().ok())?,
            modified: stated(&response, "last-modified", |text| httpdate::parse_http_date(text).ok())?,
            etag: etag(&response),
            crc64nvme: text(&response, Algorithm::Crc64nvme.header())
                .and_then(decode)
                .map(u64::from_be_bytes),
        };
        Ok((object, response))
    }
}

/// One item of a [`Listing`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// An object.
    Object(Object),
    /// It stands for all the keys that begin with it, and ends with the [delimiter](Listing::delimiter).
    Prefix(String),
}

impl Entry {
    /// The object's key, or the prefix.
    pub fn key(&self) -> &str {
        match self {
            Self::Object(Object { key, .. }) | Self::Prefix(key) => key,
        }
    }
}

/// Entries in the order of their keys' bytes. It fetches each page when it is needed, and ends after an error.
#[must_use]
pub struct Listing {
    connection: ProcessBound<Arc<Connection>>,
    prefix: String,
    delimiter: String,
    start_after: String,
    page_size: usize,
    /// It is empty for the first page, and `None` after the last.
    token: Option<String>,
    page: std::vec::IntoIter<Entry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    is_truncated: bool,
    next_continuation_token: Option<String>,
    #[serde(default)]
    contents: Vec<Listed>,
    #[serde(default)]
    common_prefixes: Vec<Common>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    size: u64,
    last_modified: String,
    #[serde(default)]
    e_tag: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Common {
    prefix: String,
}

impl Listing {
    pub(super) fn new(connection: ProcessBound<Arc<Connection>>, prefix: &str) -> Self {
        Self {
            connection,
            prefix: prefix.to_owned(),
            delimiter: String::new(),
            start_after: String::new(),
            page_size: PAGE_KEYS_MAX,
            token: Some(String::new()),
            page: Default::default(),
        }
    }

    /// Keys that have this after the prefix come as one [`Entry::Prefix`] for each text up to it. With `/`, the
    /// listing is that of one directory.
    pub fn delimiter(self, delimiter: &str) -> Self {
        Self { delimiter: delimiter.to_owned(), ..self }
    }

    /// Leaves out this key and all before it.
    pub fn start_after(self, key: &str) -> Self {
        Self { start_after: key.to_owned(), ..self }
    }

    /// How many entries to fetch at a time. The default is the most, 1,000.
    pub fn page_size(self, entries: usize) -> Self {
        Self { page_size: entries.clamp(1, PAGE_KEYS_MAX), ..self }
    }

    fn fetch(&mut self, token: &str) -> Result<(), Error> {
        let http = &self.connection.own()?.http;
        let path = http.bucket_path();
        // XML cannot carry every key as it is.
        let mut call = Call::new(Method::GET, &path).asking("list-type", 2).asking("encoding-type", "url");
        let given = [
            ("max-keys", &*self.page_size.to_string()),
            ("prefix", &self.prefix),
            ("delimiter", &self.delimiter),
            ("start-after", &self.start_after),
            ("continuation-token", token),
        ];
        call.query.extend(
            given.iter().filter(|(_, value)| !value.is_empty()).map(|&(name, value)| (name, value.into())),
        );
        let page: Page = http.document(&call)?;
        let objects = page.contents.into_iter().map(|listed| {
            Some(Entry::Object(Object {
                key: decode(&listed.key)?,
                size: listed.size,
                modified: humantime::parse_rfc3339(&listed.last_modified).ok()?,
                etag: listed.e_tag.trim_matches('"').to_owned(),
                crc64nvme: None,
            }))
        });
        let prefixes = page.common_prefixes.iter().map(|common| decode(&common.prefix).map(Entry::Prefix));
        let wrong = |what| Error::new(ErrorKind::Protocol, format!("the server's listing has {what}"));
        let entries: Option<Vec<_>> = objects.chain(prefixes).collect();
        let mut entries = entries.ok_or_else(|| wrong("a malformed key or time"))?;
        entries.sort_by(|one, other| one.key().cmp(other.key()));
        if page.is_truncated {
            let next = page.next_continuation_token.filter(|next| !next.is_empty() && next != token);
            self.token = Some(next.ok_or_else(|| wrong("no token for its next page"))?);
        }
        self.page = entries.into_iter();
        Ok(())
    }
}

/// AWS writes a space as `+`.
fn decode(text: &str) -> Option<String> {
    Some(percent_encoding::percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned())
}

impl Iterator for Listing {
    type Item = Result<Entry, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(entry) = self.page.next() {
                return Some(Ok(entry));
            }
            let token = self.token.take()?;
            if let Err(error) = self.fetch(&token) {
                return Some(Err(error));
            }
        }
    }
}

impl fmt::Debug for Listing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Listing({:?})", self.prefix)
    }
}
