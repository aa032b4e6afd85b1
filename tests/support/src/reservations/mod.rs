//! Hosts that share a disk by reservations, and a model of the answers that they are due. Neither has the target's formats.

mod model;
mod request;

use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::{Command, Status};

pub use self::model::{HostId, Notice, State};
pub use self::request::{IGNORE_EXISTING_KEY, Request, Type, report_command};
use crate::appliance::Site;
use crate::host::{Answer, BLOCK, Controller, Data, Host, Queue, Transport};

/// Without Do Not Retry, Linux would send the command again, and then report a plain I/O error.
pub const CONFLICT: Status = Status::RESERVATION_CONFLICT.do_not_retry();
/// Command Aborted due to Preempt and Abort.
pub const PREEMPTED: Status = Status::new(0, 0x1b);
/// Room for 63 registrants.
pub const REPORT_BYTES: usize = 4096;

/// They differ only beyond 64 bits.
pub fn host_id(number: u16) -> HostId {
    (0x00ff_u128 << 112 | u128::from(number)).to_be_bytes()
}

/// The same host, whatever the path.
pub fn member(site: &Site, number: u16, transport: Transport) -> Host {
    let nqn = format!("nqn.2026-12.com.example:node{number}");
    Host { id: host_id(number), nqn, ..Host::new(site, transport) }
}

/// One path from a cluster's member to one namespace. The member's usual key is its number.
pub struct Node {
    pub queue: Queue,
    pub controller: Controller,
    pub id: HostId,
    pub key: u64,
    pub nsid: u32,
}

impl Node {
    #[track_caller]
    pub fn new(site: &Site, number: u16, transport: Transport, (export, nsid): (&str, u32)) -> Self {
        let mut controller = member(site, number, transport).connect(export);
        Self { queue: controller.io_queue(), controller, id: host_id(number), key: number.into(), nsid }
    }

    /// Returns the command id. The data is in the capsule, so the command needs nothing more of the host.
    pub fn start(&mut self, request: Request) -> u16 {
        let (command, data) = request.encode(self.nsid);
        self.queue.submit(command, Data::InCapsule(&data))
    }

    /// The data travels either way.
    #[track_caller]
    pub fn send(&mut self, request: Request) -> Answer {
        let (command, data) = request.encode(self.nsid);
        self.queue.run(command, if fastrand::bool() { Data::InCapsule(&data) } else { Data::Out(&data) })
    }

    /// With persistence through power loss, as Linux asks.
    #[track_caller]
    pub fn register(&mut self) {
        self.send(Request::Register { key: self.key, persists: Some(true) }).ok();
    }

    /// Registers too.
    #[track_caller]
    pub fn reserve(&mut self, kind: Type) {
        self.register();
        self.send(Request::Acquire { key: self.key, kind }).ok();
    }

    /// Preempt and Abort.
    pub fn fencing(&self, victim: u64, kind: Type) -> Request {
        Request::Preempt { key: self.key, victim, kind, aborts: true }
    }

    #[track_caller]
    pub fn fence(&mut self, victim: u64, kind: Type) {
        self.send(self.fencing(victim, kind)).ok();
    }

    #[track_caller]
    pub fn clear(&mut self) {
        self.send(Request::Clear { key: self.key }).ok();
    }

    #[track_caller]
    pub fn try_report(&mut self, bytes: usize) -> Answer {
        self.queue.run(report_command(self.nsid, bytes), Data::In(bytes))
    }

    #[track_caller]
    pub fn report(&mut self) -> State {
        State::parse(&self.try_report(REPORT_BYTES).ok().data)
    }

    /// Fills the first block with the key's low byte.
    #[track_caller]
    pub fn try_write(&mut self) -> Status {
        self.queue.write(self.nsid, 0, &[self.key as u8; BLOCK]).status
    }

    #[track_caller]
    pub fn try_read(&mut self) -> Status {
        self.queue.run(Command::io(nvm::READ, self.nsid, 0, 1), Data::In(BLOCK)).status
    }

    /// Whether it may read, and whether it may write.
    #[track_caller]
    pub fn access(&mut self) -> [bool; 2] {
        let statuses = [self.try_read(), self.try_write()];
        assert!(statuses.iter().all(|it| [Status::SUCCESS, CONFLICT].contains(it)), "{statuses:?}");
        statuses.map(Status::is_success)
    }

    /// Takes the oldest page of the notification log.
    #[track_caller]
    pub fn next_notification(&mut self) -> Option<Notification> {
        let page: [u8; 64] = self.controller.log(0x80, 0, 0);
        let notices =
            [Notice::RegistrationPreempted, Notice::ReservationReleased, Notice::ReservationPreempted];
        (page != [0; 64]).then(|| Notification {
            count: u64::from_le_bytes(*page.first_chunk().unwrap()),
            notice: notices[usize::from(page[8]) - 1],
            more: page[9],
            nsid: u32::from_le_bytes(page[12..16].try_into().unwrap()),
        })
    }

    /// Empties the log.
    #[track_caller]
    pub fn notices(&mut self) -> Vec<Notice> {
        std::iter::from_fn(|| self.next_notification()).map(|page| page.notice).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification {
    pub count: u64,
    pub notice: Notice,
    /// Pages that are still unread.
    pub more: u8,
    pub nsid: u32,
}
