//! Uploads in parts, and the server's copies, which may need them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use quick_xml::escape::escape;
use rocewell_wire::s3::{METADATA, STORED};
use serde::Deserialize;
use ureq::http::Method;

use super::http::{Call, Http};
use super::options::PARTS_MAX;
use super::transfer::Connection;
use super::{Object, Transfer};
use crate::Error;
use crate::fork::ProcessBound;
use crate::interrupt;
use crate::lock::lock;

/// An upload in numbered parts, which may be sent in any order and from several threads. Nothing shows under its
/// key until it is [completed](Self::complete). Dropping it aborts it.
pub struct Multipart(ProcessBound<Upload>);

struct Upload {
    connection: Arc<Connection>,
    path: String,
    id: String,
    /// `None` while a part is being sent, and after that has failed.
    parts: Mutex<BTreeMap<u32, Option<Part>>>,
    is_over: AtomicBool,
}

struct Part {
    transfer: Transfer,
    crc: Option<String>,
}

#[derive(Deserialize)]
struct Begun {
    #[serde(rename = "UploadId")]
    id: String,
}

/// The result of a completion, or of a copy.
#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "ETag")]
    etag: String,
    #[serde(rename = "ChecksumCRC64NVME")]
    crc: Option<String>,
}

impl Stored {
    fn transfer(&self, bytes: usize, by_rdma: bool) -> Transfer {
        Transfer { bytes, object_size: bytes as u64, etag: self.etag.trim_matches('"').to_owned(), by_rdma }
    }
}

impl Multipart {
    pub(super) fn begin(
        connection: &Arc<Connection>,
        key: &str,
        headers: Vec<(&str, String)>,
    ) -> Result<Self, Error> {
        let path = connection.http.path_of(key)?;
        let call = Call { headers, ..Call::new(Method::POST, &path) }.asking("uploads", "");
        let Begun { id } = connection.http.document(&call.with("x-amz-checksum-algorithm", "CRC64NVME"))?;
        let (connection, parts) = (connection.clone(), Mutex::default());
        Ok(Self(ProcessBound::new(Upload { connection, path, id, parts, is_over: false.into() })))
    }

    /// Parts are numbered from 1 to 10,000. Each has at most 5 GiB, and each but the last at least 5 MiB. A part
    /// may be sent again.
    pub fn put_part(&self, number: u32, bytes: &[u8]) -> Result<Transfer, Error> {
        let upload = self.0.own()?;
        upload.make_part(number, |call| {
            upload.connection.put(call, bytes).map(|(transfer, crc)| Part { transfer, crc: Some(crc) })
        })
    }

    /// Makes the object of all the parts, durably. If one of them is missing or has failed, it aborts instead.
    pub fn complete(self) -> Result<Transfer, Error> {
        let upload = self.0.own()?;
        if lock(&upload.parts).is_empty() {
            self.put_part(1, &[])?;
        }
        let (mut list, mut size, mut by_rdma) = (String::new(), 0, true);
        for (expected, (&number, part)) in (1..).zip(&*lock(&upload.parts)) {
            let Some(Part { transfer, crc }) = part.as_ref().filter(|_| number == expected) else {
                return Err(Error::invalid(format!("part {expected} of the upload has not been stored")));
            };
            let (etag, crc) = (escape(&transfer.etag), crc.as_deref().map(escape));
            let crc =
                crc.map(|crc| format!("<ChecksumCRC64NVME>{crc}</ChecksumCRC64NVME>")).unwrap_or_default();
            list += &format!("<Part><PartNumber>{number}</PartNumber><ETag>\"{etag}\"</ETag>{crc}</Part>");
            (size, by_rdma) = (size + transfer.bytes, by_rdma && transfer.by_rdma);
        }
        let body = format!("<CompleteMultipartUpload>{list}</CompleteMultipartUpload>");
        let call =
            Call { body: body.as_bytes(), ..upload.call(Method::POST) }.with("x-amz-mp-object-size", size);
        let stored: Stored = upload.connection.http.document(&call)?;
        upload.is_over.store(true, Ordering::Relaxed);
        Ok(stored.transfer(size, by_rdma))
    }

    /// Deletes its parts. If that fails, the server deletes them after some days.
    pub fn abort(self) -> Result<(), Error> {
        self.0.own()?.abort()
    }
}

impl Upload {
    fn call(&self, method: Method) -> Call<'_> {
        Call::new(method, &self.path).asking("uploadId", &self.id)
    }

    fn make_part(
        &self,
        number: u32,
        send: impl FnOnce(Call<'_>) -> Result<Part, Error>,
    ) -> Result<Transfer, Error> {
        if !(1..=PARTS_MAX).contains(&number) {
            return Err(Error::invalid(format!("a part's number is from 1 to {PARTS_MAX}, not {number}")));
        }
        lock(&self.parts).insert(number, None);
        let part = send(self.call(Method::PUT).asking("partNumber", number))?;
        let transfer = part.transfer.clone();
        lock(&self.parts).insert(number, Some(part));
        Ok(transfer)
    }

    fn abort(&self) -> Result<(), Error> {
        if !self.is_over.swap(true, Ordering::Relaxed) {
            interrupt::clean_up(|| self.connection.http.send(&self.call(Method::DELETE)))?;
        }
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        _ = self.abort();
    }
}

impl fmt::Debug for Multipart {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Multipart({})", self.0.path)
    }
}

pub(super) fn copy(connection: &Arc<Connection>, bucket: &str, from: &str, to: &str) -> Result<(), Error> {
    let (http, source) = (&connection.http, Http::path_in(bucket, from)?);
    let (Object { size, etag, .. }, response) = Object::fetch(http, &source, from)?;
    if size <= http.options.multipart_threshold {
        let path = http.path_of(to)?;
        let call = Call { load: size as usize, ..Call::new(Method::PUT, &path) };
        return http.document::<Stored>(&call.with("x-amz-copy-source", source)).map(drop);
    }
    let headers = response.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let stored = headers.filter(|(name, _)| name.starts_with(METADATA) || STORED.contains(name));
    let stored = stored.map(|(name, value)| (name, String::from_utf8_lossy(value).into_owned()));
    let (upload, part_size) =
        (Multipart::begin(connection, to, stored.collect())?, http.options.part_size_for(size));
    for (number, start) in (1..).zip((0..size).step_by(part_size)) {
        let load = (size - start).min(part_size as u64) as usize;
        upload.0.make_part(number, |call| {
            let call = Call { load, ..call }
                .with("x-amz-copy-source", &source)
                .with("x-amz-copy-source-if-match", format_args!("\"{etag}\""))
                .with("x-amz-copy-source-range", format_args!("bytes={start}-{}", start + load as u64 - 1));
            let stored: Stored = http.document(&call)?;
            Ok(Part { transfer: stored.transfer(load, false), crc: stored.crc })
        })?;
    }
    upload.complete().map(drop)
}
