//! The I/O commands that a host makes up, and what their answers mean for the history.

use rocewell_engine::Span;
use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::{Command, Status};
use support::reservations::{CONFLICT, HostId, PREEMPTED, State, report_command};

use super::Scene;
use crate::history::{BLOCK, BLOCKS, Extent, FILE, History, Moment, Owner, RAM, WriteId};
use crate::referee::{Outcome, Period};
use crate::tally::{self, Happening, note};

/// The header, and each host.
const REPORT_BYTES: usize = 4 * 64;

pub enum Work {
    Random,
    /// Only what needs the largest buffers, so that those run out.
    Large,
    /// Random, with reservation commands among it.
    Shared,
    Read(Vec<Extent>),
    Nothing,
}

#[derive(Debug)]
enum Kind {
    Read { began: Moment },
    Write(WriteId),
    Flush { began: Moment },
    Reservation { sent: Moment, is_report: bool },
}

#[derive(Debug)]
pub struct Io {
    kind: Kind,
    extent: Extent,
    host: HostId,
    /// When it was sent.
    period: Period,
}

impl Work {
    pub fn read_everything() -> Self {
        Self::Read([RAM, FILE].map(|nsid| Extent { nsid, blocks: 0..BLOCKS }).into())
    }

    pub fn is_done(&self) -> bool {
        matches!(self, Self::Nothing) || matches!(self, Self::Read(extents) if extents.is_empty())
    }

    /// A command, and the part of `room` that is its data.
    pub fn next(&mut self, host: HostId, room: Span, history: &mut History) -> (Command, Span, Io) {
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
        let reserves =
            matches!(self, Self::Shared) && history.referee(extent.nsid).has_room() && fastrand::bool();
        let (command, data, kind) = match choice {
            _ if reserves => reservation_command(host, extent.nsid, room, history),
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
                (command, data, Kind::Write(history.begin_write(host, extent.clone(), data, is_durable)))
            }
        };
        let io = Io { kind, period: history.referee(extent.nsid).period(), extent, host };
        note(Happening::Submitted, &io);
        (command, data, io)
    }
}

fn reservation_command(host: HostId, nsid: u32, room: Span, history: &mut History) -> (Command, Span, Kind) {
    let (sent, is_report, referee) = (history.tick(), fastrand::u8(0..5) == 0, history.referee(nsid));
    let request = (!is_report).then(|| referee.make_up(host));
    referee.begin(sent, host, request);
    let report = || (report_command(nsid, REPORT_BYTES), vec![0xa5; REPORT_BYTES]);
    let (command, data) = request.map_or_else(report, |request| request.encode(nsid));
    room.write(0, &data[..]);
    (command, room.first(data.len()), Kind::Reservation { sent, is_report })
}

impl Io {
    pub fn complete(self, status: Status, data: Span, scene: &mut Scene<'_>) {
        let succeeded = status.is_success();
        note(if succeeded { Happening::Succeeded } else { Happening::Failed }, &self);
        let referee = scene.history.referee(self.extent.nsid);
        let since = self.period..=referee.period();
        let is_allowed = |state: &State| match self.kind {
            Kind::Read { .. } => state.may_read(self.host),
            _ => state.may_write(self.host),
        };
        if status.cause() == PREEMPTED {
            note(Happening::Preempted, &self);
            let is_victim = referee.ever(since, |state| !state.keys.contains_key(&self.host));
            assert!(is_victim, "{self:?} was aborted, though its host stayed registered");
        } else if let Kind::Reservation { .. } = self.kind {
            let is_explained = status != Status::INTERNAL_ERROR || tally::count(Happening::SaveFailure) > 0;
            assert!(is_explained, "{self:?} failed: {status}");
        } else if status == CONFLICT {
            note(Happening::Conflict, &self);
            assert!(referee.ever(since, |state| !is_allowed(state)), "{self:?} met a conflict without cause");
        } else {
            assert!(referee.ever(since, is_allowed), "{self:?} got past a reservation");
            assert!(
                succeeded || self.extent.nsid == FILE && scene.disk.has_failed,
                "{self:?} failed: {status}"
            );
        }
        match self.kind {
            Kind::Reservation { sent, is_report: true } if succeeded => {
                note(Happening::Reported, sent);
                referee.end(sent, Some(Outcome::Report(State::parse(&data.first(REPORT_BYTES).to_vec()))));
            }
            Kind::Reservation { sent, .. } => {
                let was_dropped = status == Status::INTERNAL_ERROR || status.cause() == PREEMPTED;
                referee.end(sent, (!was_dropped).then_some(Outcome::Status(status.field())));
            }
            Kind::Write(id) if status == CONFLICT => scene.history.refuse_write(id),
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
            (Kind::Reservation { sent, .. }, _) => history.referee(self.extent.nsid).abandon(sent, owner),
            (Kind::Read { .. }, Work::Read(extents)) => extents.push(self.extent),
            _ => {}
        }
    }
}
