//! Checksums of spans.
#![allow(unsafe_code)]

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
        if !self.is_empty()
            && self.length.is_multiple_of(folding::STRIDE)
            && std::is_x86_feature_detected!("avx2")
            && std::is_x86_feature_detected!("vpclmulqdq")
        {
            let upcoming = if upcoming.length < self.length { source } else { upcoming };
            // SAFETY: the processor has both features, and the spans are equally long, of one or more whole strides.
            return unsafe { folding::copy(self, source, upcoming, crc) };
        }
        self.copy_prefetching(source, upcoming);
        self.crc32(crc)
    }
}

/// The method of Gopal and others, "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ Instruction":
/// each stride is multiplied forward into the next, which leaves one stride with the same remainder as the whole.
#[cfg(target_arch = "x86_64")]
mod folding {
    use std::arch::x86_64::{__m256i, _mm256_clmulepi64_epi128, _mm256_setr_epi64x, _mm256_xor_si256};

    use crate::span::{CACHE_LINE, Span, prefetch};

    type Stride = [__m256i; 4];
    pub const STRIDE: usize = size_of::<Stride>();
    /// x to the powers 1,024 + 32 and 1,024 - 32, modulo the polynomial, reflected in 33 bits.
    const FACTORS: [i64; 2] = [0x1_e88e_f372, 0x1_4a7f_e880];

    /// # Safety
    /// `target` must be one or more whole strides, and `source` as long.
    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub unsafe fn copy(target: Span, source: Span, upcoming: Span, crc: u32) -> u32 {
        let copy_stride = |offset: usize| {
            prefetch(upcoming.as_ptr().wrapping_add(offset));
            prefetch(upcoming.as_ptr().wrapping_add(offset + CACHE_LINE));
            // SAFETY: every offset below starts a stride of both spans.
            unsafe {
                let stride = source.as_ptr().add(offset).cast::<Stride>().read_unaligned();
                target.as_ptr().add(offset).cast::<Stride>().write_unaligned(stride);
                stride
            }
        };
        let factors = _mm256_setr_epi64x(FACTORS[0], FACTORS[1], FACTORS[0], FACTORS[1]);
        let mut residue = copy_stride(0);
        // A CRC's register holds its complement.
        residue[0] = _mm256_xor_si256(residue[0], _mm256_setr_epi64x((!crc).into(), 0, 0, 0));
        for offset in (STRIDE..target.len()).step_by(STRIDE) {
            for (sum, next) in residue.iter_mut().zip(copy_stride(offset)) {
                let low = _mm256_clmulepi64_epi128::<0x00>(*sum, factors);
                let high = _mm256_clmulepi64_epi128::<0x11>(*sum, factors);
                *sum = _mm256_xor_si256(_mm256_xor_si256(low, next), high);
            }
        }
        let mut hasher = crc32fast::Hasher::new_with_initial(!0);
        // SAFETY: any vector is valid as bytes.
        hasher.update(&unsafe { std::mem::transmute::<Stride, [u8; STRIDE]>(residue) });
        hasher.finalize()
    }
}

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
