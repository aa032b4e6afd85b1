//! One queue pair on a core: its numbered work, and what waits for that.

use rocewell_core::{CloseReason, Held, Resources, TeardownResources};
use rocewell_engine::{Fifo, Span};
use rocewell_fabric::{Fabric, Handle, Local, Operation, PostError, Work, Worker};

use crate::queue::StallTimer;

/// What is waiting for a piece of work to complete.
pub(super) enum Awaiting {
    /// The memory of a reply's data.
    Release(Held),
    /// A command whose data is being read from the host.
    Data { slot: u32 },
    /// A direct read's reply, which would overtake its data if it went sooner.
    Reply { cid: u16 },
}

#[inline]
fn is_done(work: u32, completed: u32) -> bool {
    completed.wrapping_sub(work) as i32 >= 0
}

pub(super) struct SendQueue<F: Fabric> {
    pub handle: Handle,
    /// Work is numbered as it is posted, and completes in order.
    posted: u32,
    completed: u32,
    /// What had been posted at the last review.
    reviewed: u32,
    failure: Option<PostError>,
    pending: Fifo<(u32, Awaiting)>,
    /// Here until it is attached, and again once it has drained.
    pub queue_pair: Option<F::QueuePair>,
    stall_timer: StallTimer,
}

impl<F: Fabric> SendQueue<F> {
    pub fn new(queue_pair: F::QueuePair, awaited_max: u32) -> Self {
        Self {
            handle: Handle(0),
            posted: 0,
            completed: 0,
            reviewed: 0,
            failure: None,
            pending: Fifo::new(awaited_max as usize),
            queue_pair: Some(queue_pair),
            stall_timer: StallTimer::default(),
        }
    }

    pub fn attach(&mut self, worker: &mut F::Worker, tag: u32) {
        self.handle = worker.attach(self.queue_pair.take().expect("it is attached once"), tag);
    }

    #[inline(always)]
    pub fn post(&mut self, worker: &mut F::Worker, operation: Operation<'_>, signalled: bool) {
        self.posted = self.posted.wrapping_add(1);
        if let Err(error) = worker.post(self.handle, Work { id: self.posted, operation, signalled }) {
            self.failure.get_or_insert(error);
        }
    }

    #[inline]
    pub fn post_receive(&mut self, worker: &mut F::Worker, id: u32, buffer: Local) {
        if let Err(error) = worker.post_receive(self.handle, id, buffer) {
            self.failure.get_or_insert(error);
        }
    }

    /// It waits for the work that was posted last.
    #[inline(always)]
    pub fn then(&mut self, awaiting: Awaiting) {
        self.pending.push((self.posted, awaiting));
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    /// Notes that all work up to `id` is done, and gives the next thing that waited for any of it.
    #[inline(always)]
    pub fn next_done(&mut self, id: u32) -> Option<Awaiting> {
        self.completed = id;
        let (_, awaiting) = self.pending.pop_if(|(work, _)| is_done(*work, id))?;
        Some(awaiting)
    }

    /// What [`Self::next_done`] has yet to give.
    #[inline]
    pub fn done(&self, id: u32) -> impl Iterator<Item = &Awaiting> {
        self.pending.iter().map_while(move |(work, awaiting)| is_done(*work, id).then_some(awaiting))
    }

    #[inline]
    pub fn check(&self) -> Result<(), CloseReason> {
        match self.failure {
            // The queue pair has failed, and its own report will say why.
            None | Some(PostError::Closed) => Ok(()),
            Some(error) => Err(CloseReason::Post(error)),
        }
    }

    pub fn sweep(&mut self, resources: &Resources) -> Result<(), CloseReason> {
        let is_wanted = |(_, awaiting): &(u32, Awaiting)| matches!(awaiting, Awaiting::Release(Held::Loan(loan)) if resources.volumes.is_wanted(loan));
        let taken = (self.in_flight() > 0).then_some(self.completed);
        self.stall_timer.sweep(taken, || self.pending.iter().any(is_wanted))
    }

    /// Changes whenever the peer is known to have taken or given something.
    pub fn peer_progress(&self, worker: &F::Worker) -> u32 {
        self.completed.wrapping_add(worker.acknowledgements(self.handle))
    }

    /// For a review: the memory of each reply in flight, with its work, and whether the last review saw it too.
    pub fn replies(&mut self) -> impl Iterator<Item = (u32, &mut Held, bool)> {
        let recent = self.posted.wrapping_sub(std::mem::replace(&mut self.reviewed, self.posted));
        let posted = self.posted;
        self.pending.iter_mut().filter_map(move |(work, awaiting)| match awaiting {
            Awaiting::Release(held) => Some((*work, held, posted.wrapping_sub(*work) >= recent)),
            _ => None,
        })
    }

    /// The buffer that a slot's data is being read into has moved.
    pub fn redirect(&self, worker: &mut F::Worker, slot: u32, data: Span) {
        let is_its = |(_, awaiting): &&(u32, Awaiting)| matches!(awaiting, Awaiting::Data { slot: own } if *own == slot);
        if let Some((work, _)) = self.pending.iter().find(is_its) {
            worker.relocate(self.handle, *work, data);
        }
    }

    pub fn take_resources(&mut self, mut resources: TeardownResources) -> TeardownResources {
        while let Some((_, awaiting)) = self.pending.pop_if(|_| true) {
            if let Awaiting::Release(held) = awaiting {
                resources.held.push(held);
            }
        }
        resources.with_queue_pair(self.queue_pair.take())
    }
}
