//! Settings that a bucket keeps as S3's own XML. Each version of one is parsed once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use s3s::xml::{self, Deserializer, Serializer};
use s3s::{S3Error, S3Result, s3_error};

use crate::Bucket;

/// `D` is the document, and `T` what it comes to.
pub struct Setting<D, T> {
    name: &'static str,
    bytes_max: usize,
    check: fn(&D) -> S3Result<T>,
    /// By the text's address, which stays taken for as long as its entry does.
    parsed: Mutex<BTreeMap<usize, Parsed<T>>>,
}

type Parsed<T> = (Weak<str>, Option<Arc<T>>);

impl<D: xml::Serialize + for<'xml> xml::Deserialize<'xml>, T> Setting<D, T> {
    pub const fn new(name: &'static str, bytes_max: usize, check: fn(&D) -> S3Result<T>) -> Self {
        Self { name, bytes_max, check, parsed: Mutex::new(BTreeMap::new()) }
    }

    /// It does not block. A setting that cannot be understood has no effect.
    pub fn get(&self, bucket: &Bucket) -> Option<Arc<T>> {
        let text = bucket.setting(self.name)?;
        let mut parsed = self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        let address = text.as_ptr().addr();
        if let Some((_, value)) = parsed.get(&address) {
            return value.clone();
        }
        let value = parse(&text).and_then(|document| (self.check)(&document));
        let complain = |error: &S3Error| log::error!("a bucket's {} setting is unusable: {error}", self.name);
        let value = value.inspect_err(complain).ok().map(Arc::new);
        parsed.retain(|_, (text, _)| text.strong_count() > 0);
        parsed.insert(address, (Arc::downgrade(&text), value.clone()));
        value
    }

    pub fn document(&self, bucket: &Bucket) -> S3Result<Option<D>> {
        bucket.setting(self.name).map(|text| parse(&text)).transpose()
    }

    /// Checks the document, and waits until it is durable.
    pub fn put(&self, bucket: &Bucket, document: &D) -> S3Result<()> {
        (self.check)(document)?;
        let mut bytes = Vec::new();
        document.serialize(&mut Serializer::new(&mut bytes)).map_err(S3Error::internal_error)?;
        // A parser reads a bare one as a line feed (XML 1.0, 2.11).
        let text = String::from_utf8_lossy(&bytes).replace('\r', "&#13;");
        if text.len() > self.bytes_max {
            let (name, most) = (self.name, self.bytes_max >> 10);
            return Err(s3_error!(InvalidRequest, "a bucket's {name} rules may have {most} KiB"));
        }
        Ok(bucket.set_setting(self.name, Some(text)).wait()?)
    }

    pub fn delete(&self, bucket: &Bucket) -> S3Result<()> {
        Ok(bucket.set_setting(self.name, None).wait()?)
    }
}

pub fn parse<D: for<'xml> xml::Deserialize<'xml>>(text: &str) -> S3Result<D> {
    D::deserialize(&mut Deserializer::new(text.as_bytes())).map_err(S3Error::internal_error)
}
