//! What a queue on a core and the admin plane say to each other.

use std::sync::Arc;
use std::time::Duration;

use rocewell_engine::Span;
use rocewell_volume::VolumeId;
use rocewell_volume::reservation::Access;
use rocewell_wire::nvme::log::ErrorEntry;
use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::{Command, Status};

use crate::limiter::Share;

/// What a core needs to know of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub volume: VolumeId,
    pub block_shift: u8,
    pub writes: Writes,
    pub blocks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    Allowed,
    /// It is read-only.
    Protected,
    /// By another host.
    Reserved,
}

impl Writes {
    pub fn unless(read_only: bool) -> Self {
        if read_only { Self::Protected } else { Self::Allowed }
    }
}

impl Namespace {
    /// A reservation counts Flush as a write.
    #[inline(always)]
    pub fn permits(&self, opcode: u8) -> Result<(), Status> {
        match (self.writes, opcode) {
            (_, nvm::READ | nvm::COMPARE | nvm::VERIFY) | (Writes::Allowed, _) => Ok(()),
            (Writes::Protected, nvm::FLUSH) => Ok(()),
            (Writes::Protected, _) => Err(Status::WRITE_PROTECTED),
            (Writes::Reserved, _) => Err(Status::RESERVATION_CONFLICT),
        }
    }

    /// As it is for a host to which a reservation leaves this much.
    pub fn restricted(self, access: Access) -> Result<Self, Status> {
        match (access, self.writes) {
            (Access::None, _) => Err(Status::RESERVATION_CONFLICT),
            (Access::Read, Writes::Allowed) => Ok(Self { writes: Writes::Reserved, ..self }),
            _ => Ok(self),
        }
    }
}

/// By NSID, from 1: a namespace, or what a command for it is answered with.
pub type NamespaceTable = Arc<[Result<Namespace, Status>]>;

/// What an I/O queue may reach.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    pub namespaces: NamespaceTable,
    /// The host has turned the write cache off.
    pub write_through: bool,
}

impl Attachment {
    #[inline]
    pub fn namespace(&self, nsid: u32) -> Result<&Namespace, Status> {
        let entry = self.namespaces.get(nsid.wrapping_sub(1) as usize).ok_or(Status::INVALID_NAMESPACE)?;
        entry.as_ref().map_err(|status| *status)
    }

    /// Why a command that was planned for `volume` under an earlier attachment must go no further, if it must not.
    /// One that the volume has whole takes effect though its host has lost the right, and is answered truly.
    pub(crate) fn stops(&self, command: &Command, volume: VolumeId, is_with_volume: bool) -> Option<Status> {
        let status = match self.namespace(command.nsid.get()) {
            Ok(namespace) if namespace.volume == volume => namespace.permits(command.opcode).err()?,
            Ok(_) => Status::INVALID_NAMESPACE,
            Err(status) => status,
        };
        let is_denial = matches!(
            status,
            Status::RESERVATION_CONFLICT | Status::ABORTED_BY_PREEMPT | Status::WRITE_PROTECTED
        );
        let has_ranges = matches!(command.opcode, nvm::DATASET_MANAGEMENT | nvm::COPY);
        (!is_denial || !is_with_volume || has_ranges).then_some(status)
    }
}

/// What a Connect has made of a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueParameters {
    pub queue_id: u16,
    pub entries: u16,
    pub flow_control: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueueCommand {
    /// Completes a [`QueueEvent::Command`]. On success, its data goes to the host if the opcode says so.
    Answer { slot: u32, status: Status, result: u64 },
    /// Until [`QueueCommand::Authenticated`] it takes only authentication, and its time for connecting runs on.
    Connect(QueueParameters),
    /// It takes commands from now on.
    Authenticated,
    /// Replaces what an I/O queue may reach.
    Attach(Attachment),
    /// The same, where a volume has rate limits.
    AttachLimited(Box<LimitedAttachment>),
    /// Asks for [`QueueEvent::Confirmed`] with this number, even if the connection has closed.
    Confirm(u64),
    /// Restarts the keep-alive timer with this time-out. Zero stops it.
    KeepAlive(Duration),
}

/// An attachment of which some volumes have rate limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitedAttachment {
    pub(crate) whole: Attachment,
    /// Without those volumes. The short way for commands looks here, and so needs no check of its own.
    pub(crate) plain: Attachment,
    pub(crate) shares: Shares,
}

/// By NSID, from 1.
pub(crate) type Shares = Arc<[Option<Share>]>;

pub enum QueueEvent {
    /// `data` is the admin plane's to read and write until it answers, or the connection closes.
    Command { slot: u32, command: Command, data: Span },
    /// Every command before this [`QueueCommand::Confirm`] has been carried out. The index may be stale.
    Confirmed(u64),
    /// For the error log.
    Failed(ErrorEntry),
}
