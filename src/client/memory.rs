//! Memory that transfers use, and the buffers that own its parts.
//!
//! No two buffers overlap, and each keeps the memory alive. A transfer takes its buffer by value, and a session
//! gives it back only when its transfer is over or its transport is gone. So a reference made here is never written
//! under, provided that an RDMA target keeps to the ranges that it is asked for. A late copy of its READ can still
//! read a buffer that is back, as it would with a NIC; the target drops the answer. A bucket only borrows its
//! buffer, but returns on the same terms, even if it unwinds.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::io::IoSlice;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rocewell_engine::span::CACHE_LINE;
use rocewell_engine::{Hugepages, Mapping, Span};
use rocewell_fabric::sharing::Sharing;

use super::lock::lock;
use super::{Error, ErrorKind};

/// Marks memory that this process can read and write. Other kinds, such as a GPU's, would have markers of their
/// own, and buffers that are not slices.
#[derive(Clone, Copy, Debug)]
pub enum HostMemory {}

/// One range of memory, for sessions to register and for [`Buffer`]s to be taken from. Clones are handles to the
/// same memory, which lives as long as any handle, buffer or session does.
///
/// While it has served only one target, an RDMA session has a key to all of it, so keep in it only what that target
/// may see. From its first use with a second address or a [messaging worker](crate::messaging::Worker), each key
/// reaches only one buffer, during its transfer. On an RDMA device that costs a registration for each transfer.
///
/// ```
/// use rocewell::Memory;
///
/// let memory = Memory::adopt(vec![0u8; 8192]);
/// let mut second = memory.buffer_at(4096..8192)?;
/// second.fill(7);
/// assert!(memory.buffer_at(4000..5000).is_err(), "buffers never overlap");
///
/// drop(second);
/// let bytes: Vec<u8> = memory.into_inner().unwrap();
/// assert_eq!(bytes[4095..4097], [0, 7]);
/// # Ok::<(), rocewell::Error>(())
/// ```
pub struct Memory<Place = HostMemory>(Arc<Shared>, PhantomData<Place>);

struct Shared {
    span: Span,
    sharing: Arc<Sharing>,
    state: Mutex<State>,
}

struct State {
    /// The ends of the ranges that no buffer has, by their starts. No two touch.
    free: BTreeMap<usize, usize>,
    owner: Box<dyn Any + Send>,
}

/// The sole owner of a part of some [`Memory`], to which that part returns when it is dropped. It is a slice of
/// bytes, except during a transfer, when the session has it:
///
/// ```compile_fail,E0382
/// # fn example(session: &mut rocewell::block::Session, buffer: rocewell::Buffer) {
/// let _ = session.submit(rocewell::block::Request::read(0, buffer));
/// println!("{}", buffer[0]);
/// # }
/// ```
///
/// The default is an empty one.
pub struct Buffer<Place = HostMemory> {
    span: Span,
    memory: Option<Arc<Shared>>,
    place: PhantomData<Place>,
}

impl Memory {
    /// Zeroed memory that starts on a page. It takes huge pages, if it fills one and some are free.
    pub fn new(length: usize) -> Result<Self, Error> {
        let mapping = match length {
            ..0x20_0000 => Mapping::anonymous(length),
            _ if length > isize::MAX as usize => {
                return Err(Error::new(ErrorKind::OutOfMemory, "no memory is that long"));
            }
            _ => Mapping::arena(length, Hugepages::Auto),
        };
        let mapping = mapping.map_err(Error::of_memory)?;
        Ok(Self::owned_by(mapping.span(), Box::new(mapping)))
    }

    /// The caller's memory, such as a `Vec<u8>` or a mapped file. Its content stays as it is.
    pub fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        // Unlike a box, a vector makes no claim on its content when it is moved.
        let mut owner = vec![owner];
        // SAFETY: the owner stays where it is, untouched, until the last handle, buffer and session has gone.
        // References are made only by buffers, which no transfer is using.
        let span = unsafe { Span::borrowed(owner[0].as_mut()) };
        Self::owned_by(span, Box::new(owner))
    }

    fn owned_by(span: Span, owner: Box<dyn Any + Send>) -> Self {
        let state = Mutex::new(State { free: [(0, span.len())].into(), owner });
        Self(Arc::new(Shared { span, sharing: Sharing::new(span), state }), PhantomData)
    }

    /// Gives back what was [adopted](Self::adopt). It fails if that is not a `T`, or while any other handle, or
    /// any buffer or session, remains.
    pub fn into_inner<T: 'static>(self) -> Result<T, Self> {
        if !lock(&self.0.state).owner.is::<Vec<T>>() {
            return Err(self);
        }
        let shared = Arc::try_unwrap(self.0).map_err(|shared| Self(shared, PhantomData))?;
        let owner = shared.state.into_inner().unwrap_or_else(PoisonError::into_inner).owner;
        Ok(owner.downcast::<Vec<T>>().ok().and_then(|mut owner| owner.pop()).expect("its type was checked"))
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.0.span.len()
    }

    /// The first free part of this length that starts at a multiple of 64 bytes.
    pub fn buffer(&self, length: usize) -> Result<Buffer, Error> {
        let mut state = lock(&self.0.state);
        let mut starts = state.free.iter().map(|(start, end)| (start.next_multiple_of(CACHE_LINE), *end));
        let found = starts.find(|(start, end)| end.checked_sub(*start).is_some_and(|room| room >= length));
        let taken = found.and_then(|(start, _)| self.take(&mut state, start..start + length));
        taken
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format!("no {length} bytes together are free")))
    }

    /// Exactly this part, none of which another buffer may have.
    pub fn buffer_at(&self, range: Range<usize>) -> Result<Buffer, Error> {
        let taken = self.take(&mut lock(&self.0.state), range.clone());
        taken.ok_or_else(|| {
            Error::invalid(format!("bytes {range:?} are not all free, or not all in the memory"))
        })
    }

    fn take(&self, state: &mut State, Range { start, end }: Range<usize>) -> Option<Buffer> {
        let span = self.0.span.get(start, end.checked_sub(start)?)?;
        if span.is_empty() {
            return Some(Buffer::default());
        }
        let (&before, &after) = state.free.range(..=start).next_back().filter(|(_, after)| end <= **after)?;
        state.free.remove(&before);
        state.free.extend([(before, start), (end, after)].into_iter().filter(|(start, end)| start < end));
        Some(Buffer { span, memory: Some(self.0.clone()), place: PhantomData })
    }

    pub(super) fn span(&self) -> Span {
        self.0.span
    }

    pub(super) fn sharing(&self) -> &Arc<Sharing> {
        &self.0.sharing
    }

    /// Returns once no other peer can reach what this one will be sent. `None` is for the peers of a worker.
    pub(super) fn admit(&self, peer: Option<SocketAddr>, timeout: Duration) -> Result<(), Error> {
        let cause =
            "another target keeps its key to all of this memory, as a request to it is still in flight";
        self.sharing()
            .admit(peer, timeout)
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, cause))
    }

    #[inline]
    pub(super) fn has(&self, buffer: &Buffer) -> bool {
        buffer.memory.as_ref().is_some_and(|memory| Arc::ptr_eq(memory, &self.0))
    }
}

/// # Safety
/// The bytes must outlive every use of the span, and nothing may write through it.
pub(crate) unsafe fn read_only_span(bytes: &[u8]) -> Span {
    // SAFETY: both types are laid out as `struct iovec`.
    unsafe { std::mem::transmute::<IoSlice<'_>, Span>(IoSlice::new(bytes)) }
}

impl Shared {
    fn offset_of(&self, part: Span) -> usize {
        (part.address() - self.span.address()) as usize
    }

    #[inline(never)]
    fn give_back(&self, part: Span) {
        let (start, free) = (self.offset_of(part), &mut lock(&self.state).free);
        let end = free.remove(&(start + part.len())).unwrap_or(start + part.len());
        let adjoining = free.range(..start).next_back().filter(|(_, before_end)| **before_end == start);
        free.insert(adjoining.map_or(start, |(before, _)| *before), end);
    }
}

impl<Place> Buffer<Place> {
    /// Where it starts in its memory.
    pub fn offset(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.offset_of(self.span))
    }

    #[inline]
    pub(super) fn span(&self) -> Span {
        self.span
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, this keeps them alive, and only this may reach them.
        unsafe { std::slice::from_raw_parts(self.span.as_ptr(), self.span.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.span.as_ptr(), self.span.len()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<Place> Drop for Buffer<Place> {
    #[inline]
    fn drop(&mut self) {
        if let Some(memory) = &self.memory {
            memory.give_back(self.span);
        }
    }
}

impl<Place> Default for Buffer<Place> {
    #[inline]
    fn default() -> Self {
        Self { span: Span::EMPTY, memory: None, place: PhantomData }
    }
}

impl<Place> Clone for Memory<Place> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<Place> fmt::Debug for Memory<Place> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Memory({} bytes)", self.0.span.len())
    }
}

impl<Place> fmt::Debug for Buffer<Place> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({:?})", self.offset()..self.offset() + self.span.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_never_overlap_and_all_of_the_memory_comes_back() {
        const SIZE: usize = 1000;
        let (memory, mut rng) = (Memory::adopt([0u8; SIZE]), fastrand::Rng::with_seed(1));
        let (mut held, mut is_taken) = (Vec::<Buffer>::new(), [false; SIZE]);
        for _ in 0..20_000 {
            let (start, length) = (rng.usize(..SIZE + 10), rng.usize(1..200));
            let is_free =
                |start: usize| is_taken.get(start..start + length).is_some_and(|part| !part.contains(&true));
            let (taken, expected) = match rng.u8(..3) {
                0 => (memory.buffer(length).ok(), (0..SIZE).step_by(64).find(|start| is_free(*start))),
                1 => (
                    memory.buffer_at(start..start + length).ok(),
                    Some(start).filter(|start| is_free(*start)),
                ),
                _ if held.is_empty() => continue,
                _ => {
                    let buffer = held.swap_remove(rng.usize(..held.len()));
                    is_taken[buffer.offset()..][..buffer.len()].fill(false);
                    continue;
                }
            };
            assert_eq!(taken.as_ref().map(Buffer::offset), expected);
            held.extend(taken.inspect(|buffer| is_taken[buffer.offset()..][..length].fill(true)));
        }
        let memory = memory.into_inner::<[u8; SIZE]>().unwrap_err();
        held.clear();
        assert_eq!(memory.buffer(SIZE).unwrap().len(), SIZE);
        assert!(memory.buffer(usize::MAX).is_err());
        assert!(memory.into_inner::<Vec<u8>>().unwrap_err().into_inner::<[u8; SIZE]>().is_ok());
    }
}
