//! ETags and S3's checksums, of bodies and of objects made from parts.

use base64_simd::STANDARD as BASE64;
use crc_fast::CrcAlgorithm;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::Sha256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Crc32,
    Crc32c,
    Crc64nvme,
    Sha1,
    Sha256,
}

impl Algorithm {
    pub const ALL: [Self; 5] = [Self::Crc32, Self::Crc32c, Self::Crc64nvme, Self::Sha1, Self::Sha256];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|each| each.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        ["CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256"][self as usize]
    }

    pub fn header(self) -> &'static str {
        match self {
            Self::Crc32 => "x-amz-checksum-crc32",
            Self::Crc32c => "x-amz-checksum-crc32c",
            Self::Crc64nvme => "x-amz-checksum-crc64nvme",
            Self::Sha1 => "x-amz-checksum-sha1",
            Self::Sha256 => "x-amz-checksum-sha256",
        }
    }

    /// With its width in bytes. Only a CRC of a whole can be had from those of its parts.
    pub fn crc(self) -> Option<(CrcAlgorithm, usize)> {
        match self {
            Self::Crc32 => Some((CrcAlgorithm::Crc32IsoHdlc, 4)),
            Self::Crc32c => Some((CrcAlgorithm::Crc32Iscsi, 4)),
            Self::Crc64nvme => Some((CrcAlgorithm::Crc64Nvme, 8)),
            Self::Sha1 | Self::Sha256 => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub algorithm: Algorithm,
    /// In base64. A checksum of its parts' checksums ends in `-` and their number.
    pub value: String,
}

impl Checksum {
    pub fn of(algorithm: Algorithm, bytes: &[u8]) -> Self {
        let mut hasher = Hasher::new(algorithm);
        hasher.update(bytes);
        hasher.finish()
    }

    pub fn is_composite(&self) -> bool {
        self.value.contains('-')
    }

    /// Of parts, each with its size and a checksum of this algorithm.
    pub fn of_parts(algorithm: Algorithm, is_composite: bool, parts: &[(u64, &Checksum)]) -> Self {
        let digests =
            parts.iter().map(|(size, part)| (*size, BASE64.decode_to_vec(&part.value).unwrap_or_default()));
        let Some((crc, width)) = algorithm.crc().filter(|_| !is_composite) else {
            let mut hasher = Hasher::new(algorithm);
            digests.for_each(|(_, digest)| hasher.update(&digest));
            return Self { algorithm, value: format!("{}-{}", hasher.finish().value, parts.len()) };
        };
        let whole = digests.fold(0, |whole, (size, digest)| {
            let part = digest.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
            crc_fast::checksum_combine(crc, whole, part, size)
        });
        Self { algorithm, value: BASE64.encode_to_string(&whole.to_be_bytes()[8 - width..]) }
    }
}

enum State {
    Crc(Box<crc_fast::Digest>, usize),
    Sha1(Sha1),
    Sha256(Sha256),
}

pub struct Hasher(Algorithm, State);

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        let state = match algorithm.crc() {
            Some((crc, width)) => State::Crc(crc_fast::Digest::new(crc).into(), width),
            None if algorithm == Algorithm::Sha1 => State::Sha1(Sha1::new()),
            None => State::Sha256(Sha256::new()),
        };
        Self(algorithm, state)
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.1 {
            State::Crc(digest, _) => digest.update(bytes),
            State::Sha1(digest) => digest.update(bytes),
            State::Sha256(digest) => digest.update(bytes),
        }
    }

    pub fn finish(self) -> Checksum {
        let value = match self.1 {
            State::Crc(digest, width) => {
                BASE64.encode_to_string(&digest.finalize().to_be_bytes()[8 - width..])
            }
            State::Sha1(digest) => BASE64.encode_to_string(digest.finalize()),
            State::Sha256(digest) => BASE64.encode_to_string(digest.finalize()),
        };
        Checksum { algorithm: self.0, value }
    }
}

/// All that is stored of one body's content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digests {
    pub etag: String,
    pub checksum: Checksum,
}

pub struct Digester(Md5, Hasher);

impl Digester {
    pub fn new(algorithm: Algorithm) -> Self {
        Self(Md5::new(), Hasher::new(algorithm))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
        self.1.update(bytes);
    }

    pub fn finish(self) -> Digests {
        Digests { etag: etag(&self.0.finalize()), checksum: self.1.finish() }
    }
}

pub fn etag(md5: &[u8]) -> String {
    hex_simd::encode_to_string(md5, hex_simd::AsciiCase::Lower)
}

/// The MD5 of the parts' MD5s, and their number.
pub fn etag_of_parts<'a>(etags: impl ExactSizeIterator<Item = &'a str>) -> String {
    let (count, mut md5) = (etags.len(), Md5::new());
    etags.for_each(|part| md5.update(hex_simd::decode_to_vec(part).unwrap_or_default()));
    format!("{}-{count}", etag(&md5.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crcs_have_their_check_values_whole_or_in_parts() {
        for (algorithm, check) in [
            (Algorithm::Crc32, "cbf43926"),
            (Algorithm::Crc32c, "e3069283"),
            (Algorithm::Crc64nvme, "ae8b14860a799888"),
        ] {
            let whole = Checksum::of(algorithm, b"123456789");
            assert_eq!(etag(&BASE64.decode_to_vec(&whole.value).unwrap()), check);
            let [first, second, empty] =
                [&b"1234"[..], b"56789", b""].map(|part| Checksum::of(algorithm, part));
            assert_eq!(
                Checksum::of_parts(algorithm, false, &[(4, &first), (5, &second), (0, &empty)]),
                whole
            );
        }
    }
}
