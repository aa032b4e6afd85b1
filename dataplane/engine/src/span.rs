//! A range of mapped memory that a NIC, the kernel or another core may also be using.
//!
//! Rust references cannot describe such memory, so a [`Span`] hands out none that outlive a call:
//! bytes are copied in and out. Every span but a [borrowed](Span::borrowed) one comes from a
//! [`Mapping`](crate::Mapping), whose addresses stay mapped for the life of the process. Using it after its
//! owner has moved on is therefore a logic error, which gives wrong bytes, and never touches the heap or a stack.
#![allow(unsafe_code)]

mod checksum;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const CACHE_LINE: usize = 64;

/// Laid out like `struct iovec`, so that a slice of spans is a gather list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the memory is plain bytes that stay mapped for ever, and belongs to no thread.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Default for Span {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Span {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), length: 0 };

    /// # Safety
    /// The range must stay mapped, readable and writable, and hold no Rust object, for ever.
    pub(crate) unsafe fn new(start: NonNull<u8>, length: usize) -> Self {
        Self { start, length }
    }

    /// For memory that a program brings.
    ///
    /// # Safety
    /// The caller must see to it that the bytes outlive every use of the span and of its parts, and that no
    /// part is used while there is a reference to it.
    pub unsafe fn borrowed(bytes: &mut [u8]) -> Self {
        Self { length: bytes.len(), start: NonNull::from(bytes).cast() }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.length
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The virtual address, as RDMA names memory.
    #[inline]
    pub fn address(self) -> u64 {
        self.as_ptr() as u64
    }

    /// A part of this span, or `None` if it reaches outside. For ranges that a peer chose.
    #[inline]
    pub fn get(self, offset: usize, length: usize) -> Option<Self> {
        if offset > self.length || length > self.length - offset {
            return None;
        }
        // SAFETY: `offset` is within the span, or one past its end.
        Some(Self { start: unsafe { self.start.add(offset) }, length })
    }

    /// A part of this span. Panics if it reaches outside.
    #[inline]
    #[track_caller]
    pub fn slice(self, offset: usize, length: usize) -> Self {
        self.get(offset, length).expect("the range lies within the span")
    }

    /// The first `length` bytes.
    #[inline]
    #[track_caller]
    pub fn first(self, length: usize) -> Self {
        self.slice(0, length)
    }

    /// All but the first `offset` bytes.
    #[inline]
    #[track_caller]
    pub fn after(self, offset: usize) -> Self {
        self.slice(offset, self.length.wrapping_sub(offset))
    }

    /// Splits off the first `length` bytes and returns them.
    #[inline]
    #[track_caller]
    pub fn take(&mut self, length: usize) -> Self {
        let front = self.first(length);
        *self = self.after(length);
        front
    }

    #[inline]
    pub fn contains(self, other: Self) -> bool {
        other.address() >= self.address()
            && other.address() + other.length as u64 <= self.address() + self.length as u64
    }

    /// Copies a value out. Panics if it reaches outside.
    #[inline]
    #[track_caller]
    pub fn read<T: FromBytes>(self, offset: usize) -> T {
        let source = self.slice(offset, size_of::<T>());
        // SAFETY: the bytes are mapped, and any bytes make a valid `T`.
        unsafe { source.as_ptr().cast::<T>().read_unaligned() }
    }

    /// Copies a value, or a slice of bytes, in. Panics if it reaches outside.
    #[inline]
    #[track_caller]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        let target = self.slice(offset, bytes.len());
        // SAFETY: the target is mapped, and holds no Rust object that `value` could be.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target.as_ptr(), bytes.len()) }
    }

    /// Copies the whole span out. The lengths must match.
    #[inline]
    #[track_caller]
    pub fn copy_to_slice(self, target: &mut [u8]) {
        assert!(self.length == target.len());
        // SAFETY: the span is mapped, and holds no Rust object that `target` could be.
        unsafe { ptr::copy_nonoverlapping(self.as_ptr(), target.as_mut_ptr(), self.length) }
    }

    /// Fills the span from a file. It can block.
    pub fn read_from(self, file: &File, offset: u64) -> io::Result<()> {
        // SAFETY: the range is mapped, and only the kernel looks through the reference. The caller owns the span.
        file.read_exact_at(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.length) }, offset)
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        self.copy_to_slice(&mut bytes);
        bytes
    }

    /// The lengths must match. The spans may overlap.
    #[inline]
    #[track_caller]
    pub fn copy_from(self, source: Self) {
        assert!(self.length == source.length);
        // SAFETY: both ranges are mapped.
        unsafe { ptr::copy(source.as_ptr(), self.as_ptr(), self.length) }
    }

    /// Copies a source that is not in the cache, and meanwhile fetches the start of `upcoming`, a
    /// line for each line copied: that keeps memory busy without overrunning the miss queue.
    /// The lengths must match, and the spans must not overlap.
    #[inline]
    #[track_caller]
    pub fn copy_prefetching(self, source: Self, upcoming: Self) {
        assert!(self.length == source.length);
        // With nothing to come, the loop still beats `memcpy`, whose string instruction is slow on misses.
        let upcoming = if upcoming.is_empty() { source } else { upcoming };
        let lines = self.length.min(upcoming.length) / CACHE_LINE;
        #[cfg(target_arch = "x86_64")]
        if std::is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            unsafe { copy_lines_avx2(self, source, upcoming, lines) };
        } else {
            copy_lines(self, source, upcoming, lines);
        }
        #[cfg(not(target_arch = "x86_64"))]
        copy_lines(self, source, upcoming, lines);
        let done = lines * CACHE_LINE;
        if done < self.length {
            self.after(done).copy_from(source.after(done));
        }
    }

    /// Copies to a place that is not in the cache, without first reading it from memory. The lengths
    /// must match, and the spans must not overlap.
    #[inline]
    #[track_caller]
    pub fn copy_streaming(self, source: Self) {
        assert!(self.length == source.length);
        #[cfg(target_arch = "x86_64")]
        if (self.address() as usize | self.length).is_multiple_of(CACHE_LINE)
            && std::is_x86_feature_detected!("avx2")
        {
            // SAFETY: the processor has AVX2, the spans are equally long, and the target is whole lines.
            return unsafe { stream_lines_avx2(self, source) };
        }
        self.copy_from(source);
    }

    /// Asks for the first cache line, and with it the page's address translation. Translations overlap only
    /// when they are asked for close together.
    #[inline]
    pub fn prefetch(self) {
        prefetch(self.as_ptr());
    }

    #[inline]
    pub fn fill(self, byte: u8) {
        // SAFETY: the range is mapped.
        unsafe { ptr::write_bytes(self.as_ptr(), byte, self.length) }
    }

    /// As `fill(0)`, and quicker for a page or so, where `memset`'s string instruction is slow to start.
    #[inline]
    pub fn zero(self) {
        #[cfg(target_arch = "x86_64")]
        if self.length.is_multiple_of(CACHE_LINE) && std::is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { zero_lines_avx2(self) };
        }
        self.fill(0);
    }

    pub fn same_bytes(self, other: Self) -> bool {
        self.inspect(|ours| other.inspect(|theirs| ours == theirs))
    }

    /// Only for pure functions of the bytes, whose control flow is safe whatever they hold.
    #[inline]
    fn inspect<T>(self, pure: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: the range is mapped. Callers own it or hold its guard, so nothing writes meanwhile.
        pure(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.length) })
    }

    /// The span as words shared between threads or processes. It must be aligned, and must be
    /// reached in no other way.
    pub fn atomics(self) -> &'static [AtomicU64] {
        assert!(self.address().is_multiple_of(8));
        // SAFETY: the range is aligned and mapped for ever, and any bytes make a valid atomic.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.length / 8) }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_lines_avx2(target: Span, source: Span, upcoming: Span, lines: usize) {
    copy_lines(target, source, upcoming, lines);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn zero_lines_avx2(target: Span) {
    use std::arch::x86_64::{__m256i, _mm256_set1_epi64x};

    // The compiler would turn a loop of known zeroes back into `memset`.
    let zeroes = [_mm256_set1_epi64x(std::hint::black_box(0)); 2];
    for line in 0..target.length / CACHE_LINE {
        // SAFETY: the line is within the span.
        unsafe { target.as_ptr().cast::<[__m256i; 2]>().add(line).write_unaligned(zeroes) }
    }
}

/// # Safety
/// `target` must be whole cache lines, and `source` as long.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_lines_avx2(target: Span, source: Span) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    for line in 0..target.length / CACHE_LINE {
        // SAFETY: the line is within both spans, and aligned in the target.
        unsafe {
            let halves = source.as_ptr().cast::<[__m256i; 2]>().add(line).read_unaligned();
            let place = target.as_ptr().cast::<__m256i>().add(2 * line);
            _mm256_stream_si256(place, halves[0]);
            _mm256_stream_si256(place.add(1), halves[1]);
        }
    }
    // Streaming stores are not ordered with those that follow.
    _mm_sfence();
}

#[inline(always)]
fn copy_lines(target: Span, source: Span, upcoming: Span, lines: usize) {
    assert!(lines * CACHE_LINE <= target.length.min(source.length));
    for line in 0..lines {
        let offset = line * CACHE_LINE;
        prefetch(upcoming.as_ptr().wrapping_add(offset));
        // SAFETY: the assertion keeps the line within both spans.
        unsafe {
            let bytes = source.as_ptr().add(offset).cast::<[u8; CACHE_LINE]>().read();
            target.as_ptr().add(offset).cast::<[u8; CACHE_LINE]>().write(bytes);
        }
    }
}

/// Into the second-level cache, which keeps more misses in flight than the first.
#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use crate::Mapping;

    #[test]
    fn ranges_outside_are_refused() {
        let mapping = Mapping::anonymous(100).unwrap();
        let span = mapping.span();
        assert_eq!(span.get(100, 0).unwrap().len(), 0);
        for (offset, length) in [(101, 0), (0, 101), (1, usize::MAX), (usize::MAX, 2)] {
            assert_eq!(span.get(offset, length), None);
        }
    }

    #[test]
    fn a_streaming_copy_moves_exactly_its_bytes_however_aligned() {
        let mapping = Mapping::anonymous(8192).unwrap();
        let (source, room) = (mapping.span().slice(3, 1024), mapping.span().after(4096));
        source.write(0, &(0..1024).map(|n| (n % 251 + 1) as u8).collect::<Vec<_>>()[..]);
        for (offset, length) in [(64, 1024), (64, 1000), (65, 1024), (64, 0)] {
            room.fill(0);
            room.slice(offset, length).copy_streaming(source.first(length));
            assert!(room.slice(offset, length).same_bytes(source.first(length)));
            assert_eq!(room.to_vec().iter().filter(|byte| **byte != 0).count(), length);
        }
    }

    #[test]
    fn zeroing_reaches_exactly_its_bytes_however_aligned() {
        let mapping = Mapping::anonymous(4096).unwrap();
        for (offset, length) in [(64, 1024), (64, 1000), (65, 1024), (64, 0)] {
            mapping.span().fill(1);
            mapping.span().slice(offset, length).zero();
            let zeroed = (0..4096).filter(|&at| mapping.span().read::<u8>(at) == 0);
            assert!(zeroed.eq(offset..offset + length));
        }
    }

    #[test]
    fn a_prefetching_copy_moves_exactly_its_bytes() {
        let mapping = Mapping::anonymous(4096).unwrap();
        let (source, target) = (mapping.span().first(1000), mapping.span().slice(2001, 1001));
        source.write(0, &(0..1000).map(|n| (n % 251 + 1) as u8).collect::<Vec<_>>()[..]);
        for upcoming in [0, 130, 4096] {
            target.fill(0);
            target.first(1000).copy_prefetching(source, mapping.span().first(upcoming));
            assert!(target.first(1000).same_bytes(source));
            assert_eq!(target.read::<u8>(1000), 0);
        }
    }
}
