//! One batch of PDUs on its way into a socket: headers side by side, and data gathered from where it is.

use rocewell_engine::{Mapping, MemoryError, Span};
use rocewell_wire::nvme::tcp::{Common, DIGEST_SIZE, Digests};
use zerocopy::{Immutable, IntoBytes};

const STAGING_BYTES: usize = 16 << 10;
/// The most that one PDU stages: a header padded to the largest offset, and the data's digest.
const STAGED_PDU_MAX: usize = u8::MAX as usize + DIGEST_SIZE;
const PARTS_MAX: usize = 256;
/// A batch ends once it is this long, so that completions are read between one send and the next.
const BATCH_BYTES: usize = 1 << 20;

pub(super) struct Output {
    staging: Mapping,
    staged: usize,
    /// Staged bytes before this offset are in `parts`.
    listed: usize,
    parts: Vec<Span>,
    /// Parts before this one have been sent.
    first: usize,
    data_bytes: usize,
}

impl Output {
    pub fn new() -> Result<Self, MemoryError> {
        let (staging, parts) = (Mapping::anonymous(STAGING_BYTES)?, Vec::with_capacity(PARTS_MAX));
        Ok(Self { staging, staged: 0, listed: 0, parts, first: 0, data_bytes: 0 })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.staged == 0
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.staged + STAGED_PDU_MAX <= STAGING_BYTES
            && self.parts.len() + 3 <= PARTS_MAX
            && self.data_bytes < BATCH_BYTES
    }

    /// Whether any of `data` has yet to be sent.
    #[inline]
    pub fn needs(&self, data: Span) -> bool {
        self.parts[self.first..].iter().any(|part| data.contains(*part))
    }

    /// Adds a PDU, with the digests and padding that its header calls for. `data` must stay unchanged
    /// until it has been sent.
    #[inline]
    pub fn push<H: IntoBytes + Immutable>(&mut self, header: &H, common: Common, data: Span) {
        let (digests, start) = (Digests::from_bits(common.flags), self.staged);
        self.stage(header);
        if digests.header {
            self.stage(&self.staging.span().slice(start, size_of::<H>()).crc32c().to_le_bytes());
        }
        if data.is_empty() {
            return;
        }
        let padding = (start + usize::from(common.pdo)).saturating_sub(self.staged);
        if padding != 0 {
            self.staging.span().slice(self.staged, padding).fill(0);
            self.staged += padding;
        }
        self.list_staged();
        self.parts.push(data);
        self.data_bytes += data.len();
        if digests.data {
            self.stage(&data.crc32c().to_le_bytes());
        }
    }

    /// Offers all that is left to `take`, which returns how much it took. Says whether that was anything.
    #[inline]
    pub fn send<E>(&mut self, take: impl FnOnce(&[Span]) -> Result<usize, E>) -> Result<bool, E> {
        self.list_staged();
        let sent = take(&self.parts[self.first..])?;
        let mut left = sent;
        while let Some(part) = self.parts.get_mut(self.first) {
            if left < part.len() {
                *part = part.after(left);
                return Ok(sent != 0);
            }
            left -= part.len();
            self.first += 1;
        }
        self.parts.clear();
        (self.staged, self.listed, self.first, self.data_bytes) = (0, 0, 0, 0);
        Ok(true)
    }

    #[inline]
    pub fn stage<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) {
        self.staging.span().write(self.staged, value);
        self.staged += size_of_val(value);
    }

    #[inline]
    fn list_staged(&mut self) {
        if self.listed < self.staged {
            self.parts.push(self.staging.span().slice(self.listed, self.staged - self.listed));
            self.listed = self.staged;
        }
    }
}
