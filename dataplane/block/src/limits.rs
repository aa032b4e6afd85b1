//! The target's bounds. `docs/reference/nvme.md` lists them for operators.

use std::time::Duration;

use rocewell_core::limits::{BUFFER_BYTES_MAX, RECEIVE_BYTES, sweeps};
use rocewell_wire::nvme::Command;

const KIB: usize = 1024;

/// The largest transfer (MDTS).
pub const TRANSFER_MAX: u32 = BUFFER_BYTES_MAX as u32;
pub const QUEUE_ENTRIES_MAX: u16 = 256;
pub const IO_QUEUES_MAX: u16 = 128;
pub const NAMESPACES_MAX: u32 = 1024;
/// Appliances that serve one subsystem. They share out its controller ids and port ids.
pub const GATEWAYS_MAX: u16 = 32;
pub const PORTS_PER_GATEWAY: u16 = 64;
pub const EVENT_REQUESTS_MAX: usize = 4;
/// The most data in an RDMA capsule: what a shared receive holds beside the command.
pub const RDMA_IN_CAPSULE_MAX: u32 = (RECEIVE_BYTES - Command::SIZE) as u32;

/// An RDMA queue sends nothing more while this much of RAM volumes is unacknowledged. It is twice the soft
/// provider's window, and 80 µs at 400 Gb/s.
pub const LENT_BYTES_MAX: usize = 4 << 20;

/// Anybody may ask a discovery controller for a long page, and not read it. So on each core only so many
/// admin queues on TCP may leave more than [`UNSENT_ADMIN_BYTES`] with us. Beyond that the oldest goes.
pub const SLOW_ADMIN_QUEUES_MAX: usize = 32;
pub const UNSENT_ADMIN_BYTES: usize = 64 * KIB;

/// From accepting a connection to a successful Connect, and authentication if that is demanded.
pub const CONNECT_SWEEPS: u32 = sweeps(Duration::from_secs(15));
/// As `STALL_SWEEPS`, while an unacknowledged read of a RAM volume that could not be spilled keeps somebody's write waiting.
pub const BLOCKING_STALL_SWEEPS: u32 = sweeps(Duration::from_secs(5));
/// How often an RDMA host that sends no Keep Alive is probed.
pub const PROBE_SWEEPS: u32 = sweeps(Duration::from_secs(10));
/// How long a host may be silent while others wait for memory of its that cannot be spilled. It outlasts one of
/// a device's acknowledgement time-outs up to the default, 17, so one lost packet then costs no connection.
pub const SILENT_REVIEWS: u32 = 7;
/// Failed commands that one queue may add to the error log in one sweep.
pub const LOGGED_ERRORS_MAX: u8 = 16;
/// The longest that a command waits for a rate limit. Linux and our client give up on it after 30 s, and the rest is
/// for the volume. The lowest limits that the config allows follow from this.
pub const LIMIT_WAIT_MAX: Duration = Duration::from_secs(20);
/// Reservation commands that may wait for one volume: of each host, and before only registrants' are taken.
pub const RESERVATION_CHANGES_PER_HOST_MAX: usize = 4;
pub const RESERVATION_CHANGES_PER_VOLUME_MAX: usize = 64;
