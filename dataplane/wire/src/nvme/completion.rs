//! The completion queue entry.

use zerocopy::little_endian::{U16, U64};

use super::Status;

layout! {
    /// A completion queue entry.
    pub struct Completion[16] {
        /// Command specific; most commands use only the low half.
        pub result: U64,
        pub sq_head: U16,
        pub sq_id: U16,
        pub cid: U16,
        pub status_field: U16,
    }
}

impl Completion {
    /// `sq_head` on a queue that was connected without flow control.
    pub const SQ_HEAD_DISABLED: u16 = 0xffff;

    #[inline]
    pub fn new(cid: u16, status: Status, result: u64, sq_id: u16, sq_head: u16) -> Self {
        Self {
            result: result.into(),
            sq_head: sq_head.into(),
            sq_id: sq_id.into(),
            cid: cid.into(),
            status_field: status.field().into(),
        }
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status::from_field(self.status_field.get())
    }
}
