//! Sends an object's bytes. The disk is read on the pool, which never waits for the client; and while the client is
//! waited for, no file of the store is open.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use rustix::io::Errno;
use s3s::S3Result;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use super::budget::Resource;
use super::exchange::{Exchange, SMALL_PIECE_BYTES};
use super::receiving::Stream;
use super::socket::Output;
use super::spare::{self, CHUNK_BYTES};
use crate::StoreError;
use crate::store::Reader;

/// Of one turn on a thread of the pool.
const BURST_BYTES_MAX: u64 = 16 << 20;
/// What a reader holds for each part of its object.
const PART_BYTES: usize = 160;

pub struct Download {
    reader: Reader,
    /// What is yet to be read.
    range: Range<u64>,
}

impl Download {
    /// Blocks. It reads the first piece, so that a failure can still be told, and leaves that and the rest with the
    /// exchange. A later failure cuts the connection.
    pub fn begin(reader: Reader, range: Range<u64>, exchange: &Exchange) -> S3Result<()> {
        let mut download = Self { reader, range };
        let fits_large = (SMALL_PIECE_BYTES as u64 + 1..=CHUNK_BYTES as u64).contains(&download.length());
        let first = download.read(fits_large && exchange.ask_for_large_buffers())?;
        let rest = Some(download).filter(|download| !download.range.is_empty());
        if let Some(download) = &rest {
            exchange.charge(Resource::Bytes, PART_BYTES * download.reader.object().parts().len())?;
            if download.reader.is_mutable() {
                exchange.charge(Resource::Files, 1)?;
            }
        }
        exchange.set_content(first, rest);
        Ok(())
    }

    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Blocks. The last piece is given only if the object has not changed.
    fn read(&mut self, is_large: bool) -> Result<Bytes, StoreError> {
        let Self { reader, range } = self;
        let piece = if is_large {
            spare::filled(|buffer| reader.read(range, buffer))?
        } else {
            reader.next_chunk(range, SMALL_PIECE_BYTES)?.unwrap_or_default().into()
        };
        if range.is_empty() {
            reader.verify()?;
        }
        reader.close();
        Ok(piece)
    }

    pub async fn send(self, output: &mut Output<'_, impl Stream>, exchange: &Exchange) -> io::Result<()> {
        self.transfer(output, exchange).await.inspect_err(|error| {
            // The client's own failures are no news.
            if let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref::<StoreError>()) {
                exchange.note(|record| record.log_failure(error));
            }
        })
    }

    async fn transfer(mut self, output: &mut Output<'_, impl Stream>, exchange: &Exchange) -> io::Result<()> {
        let is_large = exchange.ask_for_large_buffers();
        if is_large {
            output.sender.lengthen_queue()?;
        }
        // The socket refers to a file's pages until the client has them, so a later write would still change them.
        let mut sends_files = output.is_plain && !self.reader.is_mutable();
        while sends_files && !self.range.is_empty() {
            output.sender.stream().writable().await?;
            let (sender, before) = (output.sender.clone(), self.range.start);
            let burst = move || (self.send_file(sender.stream()), self);
            let (outcome, rest) = start(exchange, burst).await?.await?;
            self = rest;
            exchange.note(|record| record.sent += self.range.start - before);
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // The filesystem cannot do it.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => sends_files = false,
                outcome => outcome?,
            }
        }
        if !self.range.is_empty() {
            self.copy(output.stream, exchange).await?;
        }
        if is_large { output.sender.shorten_queue().await } else { Ok(()) }
    }

    /// Blocks for the disk, but not for the socket.
    fn send_file(&mut self, socket: &TcpStream) -> io::Result<()> {
        let mut burst = self.range.start..self.range.end.min(self.range.start + BURST_BYTES_MAX);
        while let Some((file, mut place)) = self.reader.next_extent(&mut burst).map_err(io::Error::other)? {
            while !place.is_empty() {
                let (length, offset) = ((place.end - place.start) as usize, &mut place.start);
                let send = || Ok(rustix::fs::sendfile(socket, &file, Some(offset), length)?);
                let source = match self.reader.timed(|| socket.try_io(Interest::WRITABLE, send)) {
                    Ok(0) => io::ErrorKind::UnexpectedEof.into(),
                    Ok(sent) => {
                        self.range.start += sent as u64;
                        continue;
                    }
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => error,
                    Err(error) => return Err(error),
                };
                let error = StoreError::Io { action: "read a body", source };
                self.reader.note(self.range.start, &error);
                return Err(io::Error::other(error));
            }
        }
        Ok(())
    }

    /// Reads each piece while the one before is sent.
    async fn copy(self, stream: &mut impl Stream, exchange: &Exchange) -> io::Result<()> {
        let read = |mut download: Self| {
            let is_large = exchange.ask_for_large_buffers();
            start(exchange, move || download.read(is_large).map(|piece| (download, piece)))
        };
        let mut next = Some(read(self).await?);
        while let Some(reading) = next {
            let (download, piece) = reading.await?.map_err(io::Error::other)?;
            next = if download.range.is_empty() { None } else { Some(read(download).await?) };
            stream.write_all(&piece).await?;
            stream.flush().await?;
            exchange.note(|record| record.sent += piece.len() as u64);
        }
        Ok(())
    }
}

/// Starts work on the pool, in the request's turn.
async fn start<T: Send + 'static>(
    exchange: &Exchange,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Ok(exchange.turn().await.map_err(io::Error::other)?.spawn(work))
}
