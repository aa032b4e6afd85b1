//! Checksums of spans.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::Span;

impl Span {
    /// Extends `crc`, the IEEE CRC-32 of the bytes before (0 for none), as RoCE uses it.
    #[inline]
    pub fn crc32(self, crc: u32) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(crc);
        self.inspect(|bytes| hasher.update(bytes));
        hasher.finalize()
    }

    /// The CRC-32C that NVMe/TCP digests use.
    #[inline]
    pub fn crc32c(self) -> u32 {
        self.inspect(crc_fast::crc32_iscsi)
    }

    /// [`Self::copy_prefetching`], which also extends `crc` as [`Self::crc32`] does, by the bytes that it wrote.
    /// A copy waits for memory and a checksum for the multiplier, so together they take as long as the slower.
    #[inline]
    #[track_caller]
    pub fn copy_checksumming(self, source: Self, upcoming: Self, crc: u32) -> u32 {
        assert!(self.length == source.length);
        #[cfg(target_arch = "x86_64")]
        if !self.is_empty() && std::is_x86_feature_detected!("vpclmulqdq") {
            let upcoming = if upcoming.length < self.length { source } else { upcoming };
            if self.length.is_multiple_of(avx512::STRIDE) && std::is_x86_feature_detected!("avx512f") {
                // SAFETY: the processor has both features, and the spans are equally long, of one or more whole strides.
                return unsafe { avx512::copy(self, source, upcoming, crc) };
            }
            if self.length.is_multiple_of(avx2::STRIDE) && std::is_x86_feature_detected!("avx2") {
                // SAFETY: as above.
                return unsafe { avx2::copy(self, source, upcoming, crc) };
            }
        }
        self.copy_prefetching(source, upcoming);
        self.crc32(crc)
    }

    /// As [`Self::copy_checksumming`], from bytes.
    #[inline]
    #[track_caller]
    pub fn write_checksumming(self, bytes: &[u8], upcoming: Self, crc: u32) -> u32 {
        // The span is only read, and only during the call.
        let source = Self { start: NonNull::from(bytes).cast(), length: bytes.len() };
        self.copy_checksumming(source, upcoming, crc)
    }
}

/// The method of Gopal and others, "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ Instruction":
/// each stride is multiplied forward into the next, which leaves one stride with the same remainder as the whole.
///
/// The factors are x to the powers of a stride's bits + 32 and - 32, modulo the polynomial, reflected in 33 bits.
macro_rules! folding {
    ($module:ident, $features:literal, $vector:ident, $multiply:ident, $xor:ident, $factors:expr) => {
        #[cfg(target_arch = "x86_64")]
        mod $module {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, $multiply, $vector, $xor};
            use std::mem::transmute;

            use crate::span::{CACHE_LINE, Span, prefetch};

            type Stride = [$vector; 4];
            pub const STRIDE: usize = size_of::<Stride>();
            /// A store that straddles two lines waits for both, and packets' payloads are not aligned. So the target's
            /// lines are fetched this far ahead.
            const STORE_AHEAD: usize = 512;
            /// A vector, as its lanes of 128 bits.
            type Lanes = [[u64; 2]; size_of::<$vector>() / 16];

            /// # Safety
            /// `target` must be one or more whole strides, and `source` as long.
            #[target_feature(enable = $features)]
            pub unsafe fn copy(target: Span, source: Span, upcoming: Span, crc: u32) -> u32 {
                let copy_stride = |offset: usize| {
                    for line in 0..STRIDE / CACHE_LINE {
                        let at = offset + line * CACHE_LINE;
                        prefetch(upcoming.as_ptr().wrapping_add(at));
                        _mm_prefetch::<_MM_HINT_T0>(target.as_ptr().wrapping_add(at + STORE_AHEAD).cast());
                    }
                    // SAFETY: every offset below starts a stride of both spans.
                    unsafe {
                        let stride = source.as_ptr().add(offset).cast::<Stride>().read_unaligned();
                        target.as_ptr().add(offset).cast::<Stride>().write_unaligned(stride);
                        stride
                    }
                };
                // SAFETY: any words are valid as a vector.
                let vector = |lanes| unsafe { transmute::<Lanes, $vector>(lanes) };
                let (factors, mut register) = (vector([$factors; _]), Lanes::default());
                // A CRC's register holds its complement.
                register[0][0] = (!crc).into();
                let mut residue = copy_stride(0);
                residue[0] = $xor(residue[0], vector(register));
                for offset in (STRIDE..target.len()).step_by(STRIDE) {
                    for (sum, next) in residue.iter_mut().zip(copy_stride(offset)) {
                        let (low, high) =
                            ($multiply::<0x00>(*sum, factors), $multiply::<0x11>(*sum, factors));
                        *sum = $xor($xor(low, next), high);
                    }
                }
                let mut hasher = crc32fast::Hasher::new_with_initial(!0);
                // SAFETY: any vector is valid as bytes.
                hasher.update(&unsafe { transmute::<Stride, [u8; STRIDE]>(residue) });
                hasher.finalize()
            }
        }
    };
}

folding!(
    avx2,
    "avx2,vpclmulqdq",
    __m256i,
    _mm256_clmulepi64_epi128,
    _mm256_xor_si256,
    [0x1_e88e_f372, 0x1_4a7f_e880]
);
folding!(
    avx512,
    "avx512f,vpclmulqdq",
    __m512i,
    _mm512_clmulepi64_epi128,
    _mm512_xor_si512,
    [0x1_1542_778a, 0x1_322d_1430]
);

#[cfg(test)]
mod tests {
    use crate::Mapping;

    #[test]
    fn checksums_match_their_check_values() {
        let mapping = Mapping::anonymous(9).unwrap();
        let span = mapping.span();
        span.write(0, b"123456789");
        assert_eq!(span.crc32c(), 0xe306_9283);
        assert_eq!(span.after(4).crc32(span.first(4).crc32(0)), 0xcbf4_3926);
    }

    #[test]
    fn a_checksumming_copy_moves_exactly_its_bytes_and_agrees_with_the_library() {
        let mapping = Mapping::anonymous(16384).unwrap();
        let (source, room) = (mapping.span().slice(3, 4224), mapping.span().slice(8197, 4225));
        source.write(0, &(0..4224).map(|n| (n * n % 251 + 1) as u8).collect::<Vec<_>>()[..]);
        for length in 0..=source.len() {
            let (source, before) = (source.first(length), (length as u32).wrapping_mul(0x9e37_79b9));
            room.fill(0);
            let crc =
                room.first(length).copy_checksumming(source, mapping.span().first(length / 3 * 4), before);
            assert_eq!(crc, source.crc32(before), "{length}");
            assert!(room.first(length).same_bytes(source));
            assert_eq!(room.read::<u8>(length), 0);
        }
    }
}
