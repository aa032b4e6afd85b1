#![allow(unsafe_code)]

use rocewell_engine::Span;

use super::{Completion, Options, Request, Session, Volume};
use crate::fork::ProcessBound;
use crate::initiator::Operation;
use crate::memory::read_only_span;
use crate::{Buffer, Error, Memory, interrupt};

/// No block is larger.
const STAGING_BYTES: usize = 1 << 20;
const DEPTH: usize = 4;
/// Up to this length a copy costs less than a remote key.
const COPIED_BYTES_MAX: usize = 32 << 10;

/// A volume to read and write with calls that block. The [crate's example](crate) uses one.
///
/// Offsets and lengths are in bytes, and are whole blocks. A long call is several requests: if it fails, any of
/// them may have been done. Its data moves straight to or from the slice, except on an RDMA device, where it is copied.
///
/// [Interrupting](crate::interruptible) a call ends the connection, so the disk goes on only if it
/// [reconnects](Options::reconnect). In a forked child every call fails, and a drop leaves the parent's connection alone.
pub struct Disk(ProcessBound<Inner>);

struct Inner {
    // It goes before the staging memory.
    session: Session,
    staging: Buffer,
    completions: Vec<Completion>,
}

/// However a call ends, even by unwinding, no request outlives it.
struct Call<'a>(&'a mut Session);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if self.0.in_flight() > 0 {
            self.0.abandon();
        }
        self.0.settle();
    }
}

impl Disk {
    /// Connects to the volume at a [`Url`](super::Url).
    pub fn open(url: &str) -> Result<Self, Error> {
        Self::open_with(url, &Options::new())
    }

    /// The same, with options. It chooses the queues and the depth itself.
    pub fn open_with(url: &str, options: &Options) -> Result<Self, Error> {
        let (memory, options) = (Memory::new(STAGING_BYTES)?, Options { borrows: true, ..options.clone() });
        let session = Session::connect(url, &memory, &options.queues(1).depth(DEPTH))?;
        let (staging, completions) = (memory.buffer(STAGING_BYTES)?, Vec::with_capacity(DEPTH));
        Ok(Self(ProcessBound::new(Inner { session, staging, completions })))
    }

    /// Its size and block size.
    pub fn volume(&self) -> Volume {
        self.0.session.volume()
    }

    /// For people: what carries it, such as the provider, the device and the MTU.
    pub fn transport(&self) -> String {
        self.0.session.transport()
    }

    /// How often it has [reconnected](Options::reconnect).
    pub fn reconnections(&self) -> u64 {
        self.0.session.reconnections()
    }

    /// Why every call now fails, if the connection has. Open the disk again.
    pub fn failure(&self) -> Option<&Error> {
        self.0.session.failure()
    }

    /// Fills all of `into` from this offset.
    pub fn read_at(&mut self, into: &mut [u8], offset: u64) -> Result<(), Error> {
        // SAFETY: no request outlives the call, and nothing else reaches the slice meanwhile.
        self.0.own_mut()?.run(Operation::Read, unsafe { Span::borrowed(into) }, offset)
    }

    /// Stores all of `from` at this offset.
    pub fn write_at(&mut self, from: &[u8], offset: u64) -> Result<(), Error> {
        // SAFETY: no request outlives the call. A write's data is only read, and its remote key allows no more.
        self.0.own_mut()?.run(Operation::Write, unsafe { read_only_span(from) }, offset)
    }

    /// Makes durable every write that has returned.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.0.own_mut()?.run(Operation::Flush, Span::EMPTY, 0)
    }

    /// Takes leave of the target. It does not flush. Dropping the disk disconnects too, but reports nothing.
    pub fn close(self) -> Result<(), Error> {
        self.0.into_own()?.session.close()
    }
}

impl Inner {
    fn run(&mut self, operation: Operation, data: Span, offset: u64) -> Result<(), Error> {
        let (Volume { block_size, transfer_max, .. }, length) = (self.session.volume(), data.len());
        if !length.is_multiple_of(block_size) || !offset.is_multiple_of(block_size as u64) {
            return Err(Error::invalid(format!(
                "{length} bytes at {offset} are not whole blocks of {block_size}"
            )));
        } else if offset.checked_add(length as u64).is_none() {
            return Err(Error::invalid(format!("{length} bytes at {offset} reach outside the volume")));
        }
        self.session.failure().cloned().map_or(Ok(()), Err)?;
        // Pinning a slice would be slower than copying it, and not all memory can be pinned.
        let is_staged = length <= COPIED_BYTES_MAX || self.session.description().pins_memory;
        let wanted = if is_staged { STAGING_BYTES / DEPTH } else { STAGING_BYTES };
        let step = (wanted.min(transfer_max) / block_size).max(1) * block_size;
        let depth = if is_staged { DEPTH.min(STAGING_BYTES / step) } else { DEPTH };
        let count = if operation == Operation::Flush { 1 } else { length.div_ceil(step) };
        let staged = |slot: usize, part: Span| self.staging.span().slice(slot * step, part.len());

        let (call, mut starts, mut result) =
            (Call(&mut self.session), (0..count).map(|index| index * step), Ok(()));
        // The part of the data that each tag's request has.
        let mut parts = [None; DEPTH];
        self.completions.clear();
        loop {
            while result.is_ok()
                && let Some(slot) = parts[..depth].iter().position(Option::is_none)
                && let Some(start) = starts.next()
            {
                let part = *parts[slot].insert(data.slice(start, step.min(length - start)));
                if is_staged && operation == Operation::Write {
                    staged(slot, part).copy_from(part);
                }
                let request = Request { operation, offset: offset + start as u64, ..Request::flush() };
                call.0.enqueue(request.tag(slot as u64), if is_staged { staged(slot, part) } else { part });
            }
            if call.0.in_flight() == 0 {
                return result;
            }
            call.0.poll(&mut self.completions, interrupt::check()?);
            for Completion { tag, result: outcome, .. } in self.completions.drain(..) {
                let part = parts[tag as usize].take().expect("it was in flight");
                if is_staged && operation == Operation::Read && outcome.is_ok() {
                    part.copy_from(staged(tag as usize, part));
                }
                result = result.and(outcome);
            }
            // The last requests may have succeeded just before the connection failed.
            if let Some(failure) = call.0.failure().filter(|_| starts.len() > 0) {
                return result.and(Err(failure.clone()));
            }
        }
    }
}

impl std::fmt::Debug for Disk {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Disk").field(&self.0.session).finish()
    }
}
