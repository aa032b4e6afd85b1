use std::fmt;
use std::io::{self, Write};
use std::time::{Duration, Instant, SystemTime};

use rocewell_wire::arrow::{self, WANT_ADDRESSES, WANT_DATA, handler};
use rocewell_wire::direct::ConnectRequest;
use rocewell_wire::sigv4;

use super::Selection;
use super::window::Window;
use crate::messaging::{self, Role, Worker};
use crate::url::{self, Parts};
use crate::{Buffer, Error, ErrorKind, Memory, interrupt, object};

/// How a stream's bodies travel. Either way they are READ straight into the program's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bodies {
    /// Each is a tagged message.
    #[default]
    Inline,
    /// Each is a list of addresses that the appliance lends, and that are given back once they have been read.
    Lent,
}

/// One message of an IPC stream: the schema, a dictionary or a record batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Message {
    /// Its FlatBuffers header, with its padding.
    pub header: Vec<u8>,
    /// Its memory is free for a later one once this is dropped.
    pub body: Buffer,
}

/// The messages of one stored table, in order. A few are fetched ahead.
pub struct Stream {
    worker: Worker,
    window: Window,
}

impl Stream {
    /// `url` is `arrow://IP:PORT/BUCKET/KEY`, with a direct listener's address and the key as it is, without escapes.
    /// It returns once the schema has come. The memory must hold the longest body, beside those that the program
    /// keeps, and the appliance can read all of it.
    pub fn open(
        url: &str,
        memory: &Memory,
        options: &object::Options,
        bodies: Bodies,
    ) -> Result<Self, Error> {
        Self::open_selected(url, memory, options, bodies, &Selection::default())
    }

    /// The same for some of the table's columns or rows. The appliance sends only those.
    pub fn open_selected(
        url: &str,
        memory: &Memory,
        options: &object::Options,
        bodies: Bodies,
        selection: &Selection,
    ) -> Result<Self, Error> {
        let bad = |problem: String| Error::invalid(format!("{problem}; use arrow://IP:PORT/BUCKET/KEY"));
        let Parts { place, path, .. } = url::split(url, &[("arrow", ())]).map_err(bad)?;
        let target = url::parse_address(place).map_err(bad)?;
        let ticket = selection.ticket(path.ok_or_else(|| bad(format!("{url:?} names no table")))?)?;
        let mut settings = messaging::Options::new().timeout(options.timeout).endpoints_max(1);
        settings.fabric = options.fabric;
        let mut worker = Worker::open_as(Role::Stream, target.ip(), memory, &settings)?;
        [handler::METADATA, handler::REMOTE_HANDLE, handler::ERROR]
            .into_iter()
            .for_each(|number| worker.admit(number));
        let time = sigv4::format_time(SystemTime::now());
        let request = ConnectRequest { service: ConnectRequest::ARROW.into(), time, ..Default::default() };
        let sign = |signed: &sigv4::Request<'_>| signed.authorization(&options.access_key, &options.secret);
        let endpoint = worker.connect_service(target, request, |request| {
            request.authorization = request.as_signed(&options.region, sign);
        })?;
        let tag = if bodies == Bodies::Lent { WANT_ADDRESSES } else { WANT_DATA };
        worker.send(endpoint, messaging::Message::tagged(tag, ticket));
        let mut stream = Self { worker, window: Window::new(endpoint, memory.clone()) };
        stream.await_next().map(|()| stream)
    }

    /// `None` at the end. An error is final, unless its kind is [`ErrorKind::OutOfMemory`]: then drop some bodies,
    /// and call it again. After an [interruption](crate::interruptible) it can be called again too.
    pub fn next_message(&mut self) -> Result<Option<Message>, Error> {
        self.await_next()?;
        Ok(self.window.take())
    }

    fn await_next(&mut self) -> Result<(), Error> {
        // One pass at least, so that later messages move while the program works on this one.
        while !self.window.advance(&mut self.worker)? {
            // A body shows nothing until it is whole.
            let transfer = Duration::from_secs(self.window.next_length() >> 20);
            let (began, timeout) = (Instant::now(), self.worker.options.timeout.saturating_add(transfer));
            while !self.worker.wait(interrupt::check()?.min(timeout.saturating_sub(began.elapsed()))) {
                if began.elapsed() >= timeout {
                    let error =
                        Error::new(ErrorKind::TimedOut, "the appliance has sent nothing for too long");
                    return Err(self.window.fail(error));
                }
            }
        }
        Ok(())
    }

    /// Writes the rest as an ordinary IPC stream, and returns how many bytes that was. After an error the stream
    /// lacks its end marker.
    pub fn write_to(&mut self, mut output: impl Write) -> io::Result<u64> {
        let mut bytes = arrow::PREFIX_BYTES;
        while let Some(message) = self.next_message()? {
            let start = message.start();
            output.write_all(&start).and_then(|()| output.write_all(&message.body))?;
            bytes += start.len() + message.body.len();
        }
        output.write_all(&arrow::prefix(0)).and_then(|()| output.flush()).map(|()| bytes as u64)
    }

    /// For people: the provider and its device.
    pub fn transport(&self) -> String {
        self.worker.transport()
    }
}

impl Message {
    /// All that comes before its body in an IPC stream.
    pub(super) fn start(&self) -> Vec<u8> {
        let length = self.header.len().next_multiple_of(8);
        [&arrow::prefix(length)[..], &self.header, &[0; 8][..length - self.header.len()]].concat()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Stream({:?})", self.worker)
    }
}
