//! The I/O commands that a host makes up, and what their answers mean for the history.

use rocewell_engine::Span;
use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::{Command, Status};

use super::Scene;
use crate::history::{BLOCK, BLOCKS, Extent, FILE, History, Moment, Owner, RAM, WriteId};
use crate::tally::{Happening, note};

pub enum Work {
    Random,
    /// Only what needs the largest buffers, so that those run out.
    Large,
    Read(Vec<Extent>),
    Nothing,
}

#[derive(Debug)]
enum Kind {
    Read { began: Moment },
    Write(WriteId),
    Flush { began: Moment },
}

#[derive(Debug)]
pub struct Io {
    kind: Kind,
    extent: Extent,
}

impl Work {
    pub fn read_everything() -> Self {
        Self::Read([RAM, FILE].map(|nsid| Extent { nsid, blocks: 0..BLOCKS }).into())
    }

    pub fn is_done(&self) -> bool {
        matches!(self, Self::Nothing) || matches!(self, Self::Read(extents) if extents.is_empty())
    }

    /// A command, and the part of `room` that is its data.
    pub fn next(&mut self, room: Span, history: &mut History) -> (Command, Span, Io) {
        let (extent, choice) = if let Self::Read(extents) = self {
            (extents.pop().unwrap(), 0)
        } else {
            let most = fastrand::choice([1, 1, 1, 1, 2, 2, 8, 8, 8, 48]).unwrap();
            let count = if let Self::Large = self { 33 } else { fastrand::usize(1..=most) };
            let first = fastrand::usize(..=BLOCKS - count);
            (Extent { nsid: fastrand::u32(RAM..=FILE), blocks: first..first + count }, fastrand::u8(0..16))
        };
        let io =
            |opcode| Command::io(opcode, extent.nsid, extent.blocks.start as u64, extent.blocks.len() as u32);
        let data = room.first(extent.blocks.len() * BLOCK);
        let (command, data, kind) = match choice {
            0..7 => {
                data.fill(0xa5);
                (io(nvm::READ), data, Kind::Read { began: history.tick() })
            }
            7 => (Command::new(nvm::FLUSH, extent.nsid), Span::EMPTY, Kind::Flush { began: history.tick() }),
            _ => {
                let (mut command, data) =
                    if choice == 8 { (io(nvm::WRITE_ZEROES), Span::EMPTY) } else { (io(nvm::WRITE), data) };
                let is_durable = fastrand::u8(0..5) == 0;
                command.cdw12 |= if is_durable { Command::FORCE_UNIT_ACCESS } else { 0 };
                (command, data, Kind::Write(history.begin_write(extent.clone(), data, is_durable)))
            }
        };
        let io = Io { kind, extent };
        note(Happening::Submitted, &io);
        (command, data, io)
    }
}

impl Io {
    pub fn complete(self, status: Status, data: Span, scene: &mut Scene<'_>) {
        let succeeded = status.is_success();
        note(if succeeded { Happening::Succeeded } else { Happening::Failed }, &self);
        assert!(succeeded || self.extent.nsid == FILE && scene.disk.has_failed, "{self:?} failed: {status}");
        match self.kind {
            Kind::Write(id) => scene.history.end_write(id, succeeded),
            Kind::Read { began } if succeeded => scene.history.check_read(&self.extent, began, data),
            Kind::Flush { began } if succeeded => scene.history.flushed(self.extent.nsid, began),
            Kind::Read { .. } | Kind::Flush { .. } => {}
        }
    }

    pub fn abandon(self, owner: Owner, work: &mut Work, history: &mut History) {
        note(Happening::Abandoned, &self);
        match (self.kind, work) {
            (Kind::Write(id), _) => history.abandon(owner, id),
            (Kind::Read { .. }, Work::Read(extents)) => extents.push(self.extent),
            _ => {}
        }
    }
}
