use std::time::Duration;

use super::{Completion, Options, Request, Session, Volume};
use crate::{Buffer, Error, Memory};

/// The most that is moved at a time. No block is larger.
const STAGING_BYTES: usize = 1 << 20;

/// A volume to read and write with calls that block. The [crate's example](crate) uses one.
///
/// Offsets and lengths are in bytes, and are whole blocks. A long call is several requests, one after another:
/// if it fails, a first part may have been done.
#[derive(Debug)]
pub struct Disk {
    session: Session,
    staging: Buffer,
    completions: Vec<Completion>,
}

impl Disk {
    /// Connects to the volume at a [`Url`](super::Url).
    pub fn open(url: &str) -> Result<Self, Error> {
        Self::open_with(url, &Options::new())
    }

    /// The same, with options. The queues and the depth are always 1.
    pub fn open_with(url: &str, options: &Options) -> Result<Self, Error> {
        let memory = Memory::new(STAGING_BYTES)?;
        let session = Session::connect(url, &memory, &options.clone().queues(1).depth(1))?;
        Ok(Self { session, staging: memory.buffer(STAGING_BYTES)?, completions: Vec::with_capacity(1) })
    }

    /// Its size and block size.
    pub fn volume(&self) -> Volume {
        self.session.volume()
    }

    /// Why every call now fails, if the connection has. Open the disk again.
    pub fn failure(&self) -> Option<&Error> {
        self.session.failure()
    }

    /// Fills all of `into` from this offset.
    pub fn read_at(&mut self, into: &mut [u8], mut offset: u64) -> Result<(), Error> {
        for chunk in into.chunks_mut(self.chunk_bytes(into.len(), offset)?) {
            self.run(|staging| Request::read(offset, staging).length(chunk.len()))?;
            chunk.copy_from_slice(&self.staging[..chunk.len()]);
            offset += chunk.len() as u64;
        }
        Ok(())
    }

    /// Stores all of `from` at this offset.
    pub fn write_at(&mut self, from: &[u8], mut offset: u64) -> Result<(), Error> {
        for chunk in from.chunks(self.chunk_bytes(from.len(), offset)?) {
            self.staging[..chunk.len()].copy_from_slice(chunk);
            self.run(|staging| Request::write(offset, staging).length(chunk.len()))?;
            offset += chunk.len() as u64;
        }
        Ok(())
    }

    /// Makes durable every write that has returned.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.run(|staging| Request { buffer: staging, ..Request::flush() })
    }

    /// Takes leave of the target. It does not flush. Dropping the disk disconnects too, but reports nothing.
    pub fn close(self) -> Result<(), Error> {
        self.session.close()
    }

    /// Checks first that the last chunk too is whole blocks.
    fn chunk_bytes(&self, length: usize, offset: u64) -> Result<usize, Error> {
        let Volume { block_size, transfer_max, .. } = self.volume();
        if !length.is_multiple_of(block_size) || !offset.is_multiple_of(block_size as u64) {
            return Err(Error::invalid(format!(
                "{length} bytes at {offset} are not whole blocks of {block_size}"
            )));
        }
        Ok(transfer_max.min(STAGING_BYTES / block_size * block_size).max(1))
    }

    fn run(&mut self, request: impl FnOnce(Buffer) -> Request) -> Result<(), Error> {
        let (staging, result) = match self.session.submit(request(std::mem::take(&mut self.staging))) {
            Err(refused) => (refused.request.buffer, Err(refused.error)),
            Ok(()) => {
                self.session.poll(&mut self.completions, Duration::MAX);
                self.session.settle();
                let completion = self.completions.pop().expect("an endless wait ends in a completion");
                (completion.buffer, completion.result)
            }
        };
        self.staging = staging;
        result
    }
}
