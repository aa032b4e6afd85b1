//! The commands that are outstanding: what the initiator and its transport share.

use std::collections::VecDeque;
use std::fmt;

use rocewell_engine::{Slab, Span};
use rocewell_fabric::Region;
use rocewell_fabric::sharing::WholeKey;
use rocewell_wire::direct::{Cause, Code};
use rocewell_wire::nvme::{Command, Completion, Status};

use super::{Error, Result, TAG_KEEP_ALIVE};

/// A command that has completed, well or badly.
#[derive(Clone, Copy, Debug)]
pub struct Done {
    pub tag: u32,
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Nvme(Completion),
    Direct(Code, Option<Cause>),
}

impl Answer {
    #[inline]
    pub fn is_success(&self) -> bool {
        match self {
            Self::Nvme(completion) => completion.status().is_success(),
            Self::Direct(code, _) => *code == Code::SUCCESS,
        }
    }

    /// Whether the volume is not served by this connection, and might be by another.
    #[inline]
    pub fn is_path_error(&self) -> bool {
        match self {
            Self::Nvme(completion) => completion.status().is_path_related(),
            Self::Direct(_, cause) => *cause == Some(Cause::NotStarted),
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvme(completion) if completion.status().cause() == Status::ANA_INACCESSIBLE => write!(
                formatter,
                "the volume is offline, or another gateway serves it; `rocewell status` on the appliance says \
                 why: {}",
                completion.status()
            ),
            Self::Nvme(completion) => completion.status().fmt(formatter),
            Self::Direct(_, Some(cause)) => cause.fmt(formatter),
            Self::Direct(Code(code), None) => write!(formatter, "result code {code}"),
        }
    }
}

/// How an RDMA target reaches a command's data.
pub(super) enum RemoteKey {
    None,
    WholeKey,
    OwnKey { _region: Box<dyn Region> },
}

/// An outstanding command. Its key in the queue is its command identifier.
pub(super) struct Slot {
    pub command: Command,
    pub data: Span,
    /// How much of the data is accounted for, on a transport that sees it move.
    pub moved: u32,
    pub remote_key: RemoteKey,
    tag: u32,
    submitted_tick: u32,
    sent: bool,
}

pub(super) struct Queue {
    slots: Slab<Slot>,
    unsent: VecDeque<u16>,
    /// The longest write that goes in its command's capsule.
    pub in_capsule_max: u32,
    /// Whether the transport has connected it, and it has not been given up for a shutdown.
    pub is_open: bool,
    /// Whether it is in `Queues::ready`.
    is_ready: bool,
}

impl Queue {
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// The oldest command that the transport has not taken, which from now on counts as sent.
    #[inline]
    pub fn take_unsent(&mut self) -> Option<&mut Slot> {
        let slot = &mut self.slots[self.unsent.pop_front()?.into()];
        slot.sent = true;
        Some(slot)
    }

    /// The command that the target names, if the target can know of it.
    #[inline]
    pub fn sent(&mut self, cid: u16) -> Option<&mut Slot> {
        self.slots.get_mut(cid.into()).filter(|slot| slot.sent)
    }
}

/// What a transport is told of a new queue.
#[derive(Clone, Copy)]
pub(super) struct QueueSetup {
    /// In [`Queues`]: one more than the last.
    pub index: u32,
    pub queue_id: u16,
    pub controller_id: u16,
    pub entries: u16,
}

#[derive(Default)]
pub(super) struct Queues {
    queues: Vec<Queue>,
    /// Queues with commands that the transport has not taken. No other queue costs it any time.
    ready: VecDeque<u32>,
    pub done: Vec<Done>,
    pub failure: Option<Error>,
    pub whole_key: Option<WholeKey>,
    /// All that the whole key reaches, if data may lie elsewhere.
    pub memory: Option<Span>,
    pub ticks: u32,
    /// A queue has opened or a session has ended, so the engine must not go to sleep on it.
    pub has_changed: bool,
    /// A queue that the transport is to connect, and then mark open.
    pub to_connect: Option<QueueSetup>,
    /// A direct session is to stop and shut down, and has.
    pub wants_shutdown: bool,
    pub has_shut_down: bool,
}

impl Queues {
    pub fn add(&mut self, depth: u16, in_capsule_max: u32) -> u32 {
        let (slots, unsent) = (Slab::new(depth.into()), VecDeque::with_capacity(depth.into()));
        self.queues.push(Queue { slots, unsent, in_capsule_max, is_open: false, is_ready: false });
        self.ready.reserve(self.queues.len());
        self.queues.len() as u32 - 1
    }

    #[inline]
    pub fn get(&mut self, index: u32) -> &mut Queue {
        &mut self.queues[index as usize]
    }

    #[inline]
    pub fn is_idle(&self, index: u32) -> bool {
        self.queues[index as usize].slots.is_empty()
    }

    #[inline]
    pub fn submit(&mut self, index: u32, mut command: Command, data: Span, tag: u32) {
        let submitted_tick = self.ticks;
        let queue = self.get(index);
        let cid = queue.slots.next_key().expect("callers keep within the queue's depth") as u16;
        command.cid = cid.into();
        let remote_key = RemoteKey::None;
        let slot = Slot { command, data, moved: 0, remote_key, tag, submitted_tick, sent: false };
        let inserted = queue.slots.insert(slot);
        debug_assert!(inserted.is_ok());
        queue.unsent.push_back(cid);
        self.make_ready(index);
    }

    #[inline]
    pub fn make_ready(&mut self, index: u32) {
        if !std::mem::replace(&mut self.get(index).is_ready, true) {
            self.ready.push_back(index);
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty() || self.to_connect.is_some() || self.wants_shutdown
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<u32> {
        let index = self.ready.pop_front()?;
        self.get(index).is_ready = false;
        Some(index)
    }

    #[inline]
    pub fn complete(&mut self, index: u32, cid: u16, answer: Answer) -> Result<()> {
        let queue = self.get(index);
        let Some(&mut Slot { tag, .. }) = queue.sent(cid) else {
            return Err(Error::Protocol("it completed a command that is not outstanding"));
        };
        queue.slots.remove(cid.into());
        if tag != TAG_KEEP_ALIVE {
            self.done.push(Done { tag, answer });
        } else if !answer.is_success() {
            return Err(Error::Command { what: "Keep Alive", answer });
        }
        Ok(())
    }

    /// The opcode of the oldest outstanding command, and its age in ticks.
    pub fn oldest(&self) -> Option<(u8, u32)> {
        let busy = self.queues.iter().filter(|queue| !queue.slots.is_empty());
        let (_, slot) =
            busy.flat_map(|queue| queue.slots.iter()).min_by_key(|(_, slot)| slot.submitted_tick)?;
        Some((slot.command.opcode, self.ticks - slot.submitted_tick))
    }

    /// Drops the key to all of the memory, if it has been revoked and no command uses it.
    pub fn retire_whole_key(&mut self) {
        let mut slots = self.queues.iter().flat_map(|queue| queue.slots.iter());
        self.whole_key.take_if(|key| {
            key.is_revoked() && !slots.any(|(_, slot)| matches!(slot.remote_key, RemoteKey::WholeKey))
        });
    }

    /// Keeps the first failure. It counts as one operation, so that the engine does not go to sleep on it.
    #[cold]
    pub fn fail(&mut self, error: Error) -> usize {
        self.failure.get_or_insert(error);
        self.whole_key = None;
        1
    }
}
