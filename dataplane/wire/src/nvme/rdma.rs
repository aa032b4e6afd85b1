//! The private data of RDMA CM messages. CM pads it, so read each with `read_from_prefix`.

use std::fmt;

use zerocopy::little_endian::U16;

layout! {
    /// In the host's connection request.
    pub struct Request[32] {
        /// Always 0 so far.
        pub format: U16,
        pub queue_id: U16,
        /// Entries of the host's receive queue.
        pub host_receive_size: U16,
        /// One less than the entries of the host's send queue.
        pub host_send_size: U16,
        /// The controller of an I/O queue; older hosts leave it 0.
        pub controller_id: U16,
        pub reserved10: [u8; 22],
    }
}

layout! {
    /// In the target's reply.
    pub struct Accept[32] {
        pub format: U16,
        /// Entries of the controller's receive queue.
        pub receive_size: U16,
        pub reserved4: [u8; 28],
    }
}

impl Accept {
    pub fn new(receive_size: u16) -> Self {
        Self { receive_size: receive_size.into(), ..Self::default() }
    }
}

layout! {
    /// In the target's rejection.
    pub struct Reject[4] {
        pub format: U16,
        pub status: U16,
    }
}

impl Reject {
    pub const INVALID_LENGTH: Self = Self::new(1);
    pub const INVALID_FORMAT: Self = Self::new(2);
    pub const INVALID_QUEUE_ID: Self = Self::new(3);
    pub const INVALID_HOST_SEND_SIZE: Self = Self::new(4);
    pub const INVALID_HOST_RECEIVE_SIZE: Self = Self::new(5);
    pub const NO_RESOURCES: Self = Self::new(6);
    pub const INVALID_IRD: Self = Self::new(7);
    pub const INVALID_ORD: Self = Self::new(8);
    pub const INVALID_CONTROLLER_ID: Self = Self::new(9);

    const fn new(status: u16) -> Self {
        Self { format: U16::ZERO, status: U16::new(status) }
    }
}

impl fmt::Display for Reject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::INVALID_LENGTH => "invalid private data length",
            Self::INVALID_FORMAT => "invalid record format",
            Self::INVALID_QUEUE_ID => "invalid queue identifier",
            Self::INVALID_HOST_SEND_SIZE => "invalid host send queue size",
            Self::INVALID_HOST_RECEIVE_SIZE => "invalid host receive queue size",
            Self::NO_RESOURCES => "no resources",
            Self::INVALID_IRD => "invalid inbound RDMA READ depth",
            Self::INVALID_ORD => "invalid outbound RDMA READ depth",
            Self::INVALID_CONTROLLER_ID => "invalid controller identifier",
            _ => return write!(f, "status {}", self.status),
        })
    }
}
