use std::fmt;
use std::sync::Arc;

use ureq::http::Method;

use super::channel::Channels;
use super::http::{Call, Http};
use super::transfer::Connection;
use super::{
    Listing, Multipart, Object, Options, Queue, ReadOnly, Registered, Transfer, Url, Writer, multipart,
};
use crate::fork::ProcessBound;
use crate::{Buffer, Error, ErrorKind, Memory};

/// One bucket of an S3 server. Each call blocks, but a [queue](Self::queue) does not. Threads may share it or its
/// clones, and up to 64 transfers then share its channel.
///
/// ```
/// # let (_appliance, url, access_key, secret) = support::example::start_with_bucket();
/// use rocewell::object::{Bucket, Options};
///
/// let bucket = Bucket::connect(&url, &Options::new(access_key, secret))?;
/// bucket.put_from("greeting", b"hello world")?;
///
/// let mut buffer = [0; 100];
/// let got = bucket.get_into("greeting", 6, &mut buffer)?;
/// assert_eq!(&buffer[..got.bytes], b"world");
/// assert!(got.by_rdma);
/// # Ok::<(), rocewell::Error>(())
/// ```
#[derive(Clone)]
pub struct Bucket {
    connection: ProcessBound<Arc<Connection>>,
    memory: Option<Memory>,
}

impl Bucket {
    /// Checks that the bucket is there and may be read. If the [URL](Url) asks for RDMA, it also opens a channel,
    /// if it can.
    pub fn connect(url: &str, options: &Options) -> Result<Self, Error> {
        Self::new(url.parse()?, None, options)
    }

    /// As [`connect`](Self::connect), and registers a memory for [`get`](Self::get) and [`put`](Self::put).
    ///
    /// ```
    /// # let (_appliance, url, access_key, secret) = support::example::start_with_bucket();
    /// use rocewell::Memory;
    /// use rocewell::object::{Bucket, Options};
    ///
    /// let memory = Memory::new(1 << 20)?;
    /// let bucket = Bucket::open(&url, &memory, &Options::new(access_key, secret))?;
    /// let mut buffer = memory.buffer(4096)?;
    /// buffer[..11].copy_from_slice(b"hello world");
    /// bucket.put("greeting", &buffer, 11)?;
    ///
    /// let got = bucket.get("greeting", 6, &mut buffer)?;
    /// assert_eq!(&buffer[..got.bytes], b"world");
    /// assert!(got.by_rdma);
    /// # Ok::<(), rocewell::Error>(())
    /// ```
    pub fn open(url: &str, memory: &Memory, options: &Options) -> Result<Self, Error> {
        Self::new(url.parse()?, Some(memory.clone()), options)
    }

    fn new(url: Url, memory: Option<Memory>, options: &Options) -> Result<Self, Error> {
        if options.requires_rdma && !url.wants_rdma() {
            return Err(Error::invalid(
                "RDMA is required, so the URL must begin with s3+rdma:// or s3+rdma+https://",
            ));
        }
        options.check_parts()?;
        let channels = url.wants_rdma().then(|| Channels::new(memory.clone()));
        let connection =
            Connection { http: Http::new(url, options.clone())?, channels, registry: Arc::default() };
        let http = &connection.http;
        memory.iter().try_for_each(|memory| memory.admit(Some(http.address), options.timeout))?;
        let path = http.bucket_path();
        // The refusal of a HEAD has no body to name its cause.
        http.send(&Call::new(Method::HEAD, &path)).or_else(|failure| match failure.answer {
            Some(_) => http.send(&Call::new(Method::GET, &path)),
            None => Err(failure),
        })?;
        if let Some(Err(obstacle)) = connection.channels.as_ref().map(|channels| channels.get(http)) {
            connection.tolerate(obstacle)?;
        }
        Ok(Self { connection: ProcessBound::new(Arc::new(connection)), memory })
    }

    /// Whether this process is a fork of the one that opened it. Its calls then fail. Dropping it, or anything that
    /// it made, leaves the parent's connections and uploads alone.
    pub fn is_inherited(&self) -> bool {
        self.connection.is_inherited()
    }

    /// [Connects](Self::connect) anew with the same URL and options. It shares nothing with this one.
    pub fn reconnect(&self) -> Result<Self, Error> {
        Self::new(self.url().clone(), None, &self.connection.http.options)
    }

    pub(super) fn connection(&self) -> Result<&Arc<Connection>, Error> {
        self.connection.own()
    }

    /// Fills the buffer with an object's bytes from `offset` on, or as many as there are. After an error, the
    /// buffer may hold some of them.
    ///
    /// Unless the buffer is [registered](Self::register), the server reaches it only during the call.
    pub fn get_into(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<Transfer, Error> {
        self.connection()?.get(key, None, offset, buffer)
    }

    /// As [`get_into`](Self::get_into), but fails as [`Changed`](ErrorKind::Changed) if the object has another ETag.
    pub fn get_if_match(
        &self,
        key: &str,
        etag: &str,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<Transfer, Error> {
        self.connection()?.get(key, Some(etag), offset, buffer)
    }

    /// Stores the bytes as an object, in parts if they are [too many](Options::multipart_threshold) for one request.
    /// The server checks them against a CRC, and has made them durable when this returns. After an error, the key
    /// has its old object or the new.
    pub fn put_from(&self, key: &str, bytes: &[u8]) -> Result<Transfer, Error> {
        let connection = self.connection()?;
        let Connection { http, .. } = &**connection;
        if bytes.len() as u64 <= http.options.multipart_threshold {
            return Ok(connection.put(Call::new(Method::PUT, &http.path_of(key)?), bytes)?.0);
        }
        let upload = self.multipart(key)?;
        for (number, part) in (1..).zip(bytes.chunks(http.options.part_size_for(bytes.len() as u64))) {
            upload.put_part(number, part)?;
        }
        upload.complete()
    }

    /// As [`get_into`](Self::get_into), with a buffer of the memory that it was [opened](Self::open) with.
    pub fn get(&self, key: &str, offset: u64, buffer: &mut Buffer) -> Result<Transfer, Error> {
        self.check_own(buffer)?;
        self.get_into(key, offset, buffer)
    }

    /// As [`put_from`](Self::put_from), with the first `length` bytes of such a buffer.
    pub fn put(&self, key: &str, buffer: &Buffer, length: usize) -> Result<Transfer, Error> {
        self.check_own(buffer)?;
        let too_short = || Error::invalid(format!("the buffer has fewer than {length} bytes"));
        self.put_from(key, buffer.get(..length).ok_or_else(too_short)?)
    }

    fn check_own(&self, buffer: &Buffer) -> Result<(), Error> {
        let is_own = buffer.is_empty() || self.memory.as_ref().is_some_and(|memory| memory.has(buffer));
        is_own.then_some(()).ok_or_else(|| Error::invalid("the buffer is not from the bucket's memory"))
    }

    /// Registers a buffer once, for each transfer to or from any part of it. On an RDMA device, that saves each a
    /// registration of its own. The server can read and write all of the buffer until the result is dropped.
    pub fn register<T: AsMut<[u8]> + Send + 'static>(&self, buffer: T) -> Result<Registered, Error> {
        self.with_key(self.connection()?.registry.add_writable(buffer))
    }

    /// The same for puts alone. The memory need not be writable, and the server can only read it.
    pub fn register_read_only<T: AsRef<[u8]> + Send + 'static>(
        &self,
        buffer: T,
    ) -> Result<Registered<ReadOnly>, Error> {
        self.with_key(self.connection()?.registry.add_read_only(buffer))
    }

    /// Without a channel, the first transfer on one makes the key.
    fn with_key<Use>(&self, registered: Registered<Use>) -> Result<Registered<Use>, Error> {
        if let Some(channel) = self.connection.channels.as_ref().and_then(Channels::current) {
            channel.key_of(registered.registration())?;
        }
        Ok(registered)
    }

    /// For requests that do not block. It holds up to `depth` of them, from 1 to 65,536.
    pub fn queue<B: Send + 'static>(&self, depth: usize) -> Result<Queue<B>, Error> {
        self.connection().and_then(|_| Queue::new(self.clone(), depth))
    }

    /// As [`stat`](Self::stat), with what checks all of the object's bytes against its stored checksum, if it has
    /// one. A get does not check them.
    pub fn verifier(&self, key: &str) -> Result<(Object, Option<super::Verifier>), Error> {
        super::Verifier::fetch(&self.connection()?.http, key)
    }

    /// For an object whose bytes come piece by piece.
    pub fn writer(&self, key: &str) -> Result<Writer, Error> {
        Writer::new(self.clone(), key)
    }

    /// Begins an upload in parts, which several threads can send.
    pub fn multipart(&self, key: &str) -> Result<Multipart, Error> {
        Multipart::begin(self.connection()?, key, Vec::new())
    }

    /// The objects whose keys begin with `prefix`.
    pub fn list(&self, prefix: &str) -> Listing {
        Listing::new(self.connection.clone(), prefix)
    }

    /// What is known of an object.
    pub fn stat(&self, key: &str) -> Result<Object, Error> {
        let http = &self.connection()?.http;
        Ok(Object::fetch(http, &http.path_of(key)?, key)?.0)
    }

    /// Whether there is such an object.
    pub fn exists(&self, key: &str) -> Result<bool, Error> {
        match self.stat(key) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Of an object, in bytes.
    pub fn size(&self, key: &str) -> Result<u64, Error> {
        Ok(self.stat(key)?.size)
    }

    /// Has the server copy an object of any size, with its metadata. A copy in parts loses its tags.
    pub fn copy(&self, from: &str, to: &str) -> Result<Object, Error> {
        self.copy_from(self.url().bucket(), from, to)
    }

    /// The same, from another bucket of this server.
    pub fn copy_from(&self, bucket: &str, from: &str, to: &str) -> Result<Object, Error> {
        multipart::copy(self.connection()?, bucket, from, to)?;
        self.stat(to)
    }

    /// It is no error if there is no such object.
    pub fn delete(&self, key: &str) -> Result<(), Error> {
        let http = &self.connection()?.http;
        Ok(http.send(&Call::new(Method::DELETE, &http.path_of(key)?)).map(drop)?)
    }

    /// The one that it was opened with.
    pub fn url(&self) -> &Url {
        &self.connection.http.url
    }

    /// Whether RDMA moves the data just now.
    pub fn uses_rdma(&self) -> bool {
        self.channels().is_some_and(Channels::is_working)
    }

    /// For people: what moves the data just now, and why that is not RDMA if it was to be.
    pub fn transport(&self) -> String {
        let http = &self.connection.http;
        self.channels().map_or_else(|| http.protocol().to_owned(), |channels| channels.transport(http))
    }

    fn channels(&self) -> Option<&Channels> {
        self.connection().ok()?.channels.as_ref()
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let http = &self.connection.http;
        write!(formatter, "Bucket({}{})", http.address, http.bucket_path())
    }
}
