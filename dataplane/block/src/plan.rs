//! Checks a command, and says what it takes.

use rocewell_auth::MESSAGE_BYTES_MAX;
use rocewell_volume::VolumeId;
use rocewell_wire::nvme::fabrics::{Authentication, ConnectData};
use rocewell_wire::nvme::opcode::{self, Direction, nvm};
use rocewell_wire::nvme::{Command, CopyRange, DsmRange, Fuse, Sgl, Status};

use crate::limits::TRANSFER_MAX;
use crate::{Attachment, Namespace};

/// Linux describes a list of the most ranges, however few it uses.
const RANGE_LIST_MAX: u32 = 256 * DsmRange::SIZE as u32;
/// As many as the smallest buffer holds.
pub(super) const COPY_RANGES_MAX: usize = 4096 / CopyRange::SIZE;
/// In all of a Copy's ranges. A host waits for a whole queue of them within one time-out.
pub(super) const COPY_BYTES_MAX: u32 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// The command is over.
    Nothing,
    /// For the admin plane.
    Forward,
    Read,
    Write,
    Compare,
    Flush,
    Zero,
    Deallocate,
    Verify,
    Copy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub action: Action,
    pub volume: VolumeId,
    /// Bytes that move between host and controller.
    pub transfer: u32,
    /// The range of the volume, in bytes.
    pub offset: u64,
    pub length: u64,
}

impl Plan {
    pub const NOTHING: Self =
        Self { action: Action::Nothing, volume: VolumeId(0), transfer: 0, offset: 0, length: 0 };
}

/// What a transport's data descriptors look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SglType {
    Keyed,
    Transport,
}

/// The rules for one queue's data, and how much came in this command's capsule.
#[derive(Clone, Copy, Debug)]
pub(super) struct SglLimits {
    pub sgl_type: SglType,
    pub in_capsule: u32,
}

/// Every refusal is final, unless another path may serve the command.
pub(super) fn refusal(status: Status) -> Status {
    if status.is_path_related() { status } else { status.do_not_retry() }
}

/// The bytes of `blocks` blocks from `lba`, if they lie in the namespace.
#[inline]
pub(super) fn byte_range(namespace: &Namespace, lba: u64, blocks: u32) -> Result<(u64, u64), Status> {
    if lba > namespace.blocks || u64::from(blocks) > namespace.blocks - lba {
        return Err(Status::LBA_OUT_OF_RANGE);
    }
    Ok((lba << namespace.block_shift, u64::from(blocks) << namespace.block_shift))
}

/// The plan of a command on an I/O queue.
#[inline(always)]
pub(super) fn io(command: &Command, attachment: &Attachment, limits: SglLimits) -> Result<Plan, Status> {
    let action = match command.opcode {
        nvm::READ => Action::Read,
        nvm::WRITE => Action::Write,
        nvm::COMPARE => Action::Compare,
        nvm::FLUSH => Action::Flush,
        nvm::WRITE_ZEROES => Action::Zero,
        nvm::DATASET_MANAGEMENT => Action::Deallocate,
        nvm::VERIFY => Action::Verify,
        nvm::COPY => Action::Copy,
        _ => return for_admin_plane(command, limits),
    };
    let namespace = attachment.namespace(command.nsid.get())?;
    if command.flags != Command::FLAGS_SGL {
        check_flags(command)?;
    }
    namespace.permits(command.opcode)?;
    let plan = Plan { action, volume: namespace.volume, ..Plan::NOTHING };
    match action {
        Action::Flush => Ok(plan),
        Action::Deallocate => {
            let transfer = described_length(command, Direction::ToController, limits)?;
            let fits = ((command.dsm_ranges() * DsmRange::SIZE) as u32..=RANGE_LIST_MAX).contains(&transfer);
            if fits { Ok(Plan { transfer, ..plan }) } else { Err(Status::SGL_LENGTH_INVALID) }
        }
        Action::Copy => Ok(Plan { transfer: copy_list_length(command, limits)?, ..plan }),
        _ => {
            let (offset, length) = byte_range(namespace, command.lba(), command.blocks())?;
            if length > TRANSFER_MAX.into() && action != Action::Zero {
                return Err(Status::INVALID_FIELD);
            }
            if matches!(action, Action::Zero | Action::Verify) {
                return Ok(Plan { offset, length, ..plan });
            }
            let transfer = described_length(command, Direction::of(command.opcode), limits)?;
            if u64::from(transfer) != length {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            Ok(Plan { transfer, offset, length, ..plan })
        }
    }
}

/// The ranges themselves are checked once they have come.
#[cold]
fn copy_list_length(command: &Command, limits: SglLimits) -> Result<u32, Status> {
    if command.copy_format() != 0 {
        return Err(Status::INVALID_FIELD);
    }
    if command.copy_ranges() > COPY_RANGES_MAX {
        return Err(Status::COMMAND_SIZE_LIMIT_EXCEEDED);
    }
    let transfer = described_length(command, Direction::ToController, limits)?;
    let lengths = command.copy_ranges() * CopyRange::SIZE..=COPY_RANGES_MAX * CopyRange::SIZE;
    if lengths.contains(&(transfer as usize)) { Ok(transfer) } else { Err(Status::SGL_LENGTH_INVALID) }
}

/// Checks all of a Copy's `ranges` and its destination, and returns how many bytes it copies.
pub(super) fn copy_length(
    command: &Command,
    namespace: &Namespace,
    ranges: impl Iterator<Item = CopyRange> + Clone,
) -> Result<u64, Status> {
    let blocks = ranges.clone().map(|range| range.blocks()).sum();
    if blocks > COPY_BYTES_MAX >> namespace.block_shift {
        return Err(Status::COMMAND_SIZE_LIMIT_EXCEEDED);
    }
    for range in ranges {
        byte_range(namespace, range.lba.get(), range.blocks())?;
    }
    byte_range(namespace, command.lba(), blocks).map(|(_, length)| length)
}

/// Whether it is a Keep Alive that [`admin`] would not refuse.
pub(super) fn is_keep_alive(command: &Command) -> bool {
    command.opcode == opcode::admin::KEEP_ALIVE && command.fuse() == Fuse::None && command.nsid == 0
}

/// The plan of a command for the admin plane, which checks all but how the data travels.
pub(super) fn admin(command: &Command, limits: SglLimits) -> Result<Plan, Status> {
    if command.fuse() != Fuse::None || command.nsid != 0 && !command.admin_takes_nsid() {
        return Err(Status::INVALID_FIELD);
    }
    let transfer = match command.direction() {
        Direction::None => 0,
        _ if command.sgl().length() == 0 => 0,
        Direction::Both => return Err(Status::INVALID_OPCODE),
        direction => described_length(command, direction, limits)?,
    };
    if transfer > TRANSFER_MAX {
        return Err(Status::INVALID_FIELD);
    }
    Ok(Plan { action: Action::Forward, transfer, ..Plan::NOTHING })
}

/// Checked here, so that an unauthenticated queue cannot hold one of the few large admin buffers.
pub(super) fn connect(command: &Command, limits: SglLimits) -> Result<Plan, Status> {
    let plan = admin(command, limits)?;
    if plan.transfer as usize == ConnectData::SIZE { Ok(plan) } else { Err(Status::SGL_LENGTH_INVALID) }
}

/// `None` for any other command. Its size is checked here for the same reason.
pub(super) fn authentication(command: &Command, limits: SglLimits) -> Option<Result<Plan, Status>> {
    Authentication::parse(command)?;
    let fits = |plan: Plan| {
        (plan.transfer as usize <= MESSAGE_BYTES_MAX).then_some(plan).ok_or(Status::INVALID_FIELD)
    };
    Some(admin(command, limits).and_then(fits))
}

/// The plan of a command on an I/O queue that reaches no volume.
#[cold]
#[inline(never)]
fn for_admin_plane(command: &Command, limits: SglLimits) -> Result<Plan, Status> {
    match command.opcode {
        opcode::FABRICS => fabrics_on_io_queue(command, limits),
        nvm::RESERVATION_REGISTER
        | nvm::RESERVATION_REPORT
        | nvm::RESERVATION_ACQUIRE
        | nvm::RESERVATION_RELEASE => check_flags(command).and_then(|()| admin(command, limits)),
        _ => Err(Status::INVALID_OPCODE),
    }
}

fn fabrics_on_io_queue(command: &Command, limits: SglLimits) -> Result<Plan, Status> {
    authentication(command, limits).unwrap_or(Err(match command.fabrics_type() {
        Some(opcode::fabrics::CONNECT) => Status::COMMAND_SEQUENCE_ERROR,
        _ => Status::INVALID_OPCODE,
    }))
}

/// Only Compare then Write can be fused, and for one block, the atomic unit that Identify states.
#[cold]
fn check_flags(command: &Command) -> Result<(), Status> {
    match (command.fuse(), command.opcode) {
        _ if !matches!(command.psdt(), 1 | 2) => Err(Status::INVALID_FIELD),
        (Fuse::None, _) => Ok(()),
        (Fuse::First, nvm::COMPARE) | (Fuse::Second, nvm::WRITE) if command.blocks() == 1 => Ok(()),
        (Fuse::First, nvm::COMPARE) | (Fuse::Second, nvm::WRITE) => Err(Status::ATOMIC_WRITE_UNIT_EXCEEDED),
        _ => Err(Status::INVALID_FIELD),
    }
}

#[inline(always)]
fn described_length(command: &Command, direction: Direction, limits: SglLimits) -> Result<u32, Status> {
    match (command.sgl(), limits.sgl_type) {
        (Sgl::Keyed { length, .. }, SglType::Keyed) | (Sgl::Transport { length }, SglType::Transport) => {
            Ok(length)
        }
        (Sgl::InCapsule { offset, length }, _) if direction == Direction::ToController => {
            match u64::from(limits.in_capsule).checked_sub(offset) {
                None => Err(Status::SGL_OFFSET_INVALID),
                Some(present) if present < length.into() => Err(Status::SGL_LENGTH_INVALID),
                Some(_) => Ok(length),
            }
        }
        _ => Err(Status::SGL_TYPE_INVALID),
    }
}
