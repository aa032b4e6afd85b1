//! One queue pair's jobs, and the chunks that they move in.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use rocewell_core::limits::STALL_SWEEPS;
use rocewell_core::rdma::{RdmaConnection, RdmaDevice};
use rocewell_core::{CloseReason, Connection, ConnectionIndex, Context, Next, Resources, TeardownResources};
use rocewell_engine::io_stats::{IoCounts, IoKind, IoStats, Latency};
use rocewell_engine::{Slab, Span};
use rocewell_fabric::{
    Completion, Fabric, Handle, Kind, Operation, Payload, PostError, QueuePairShape, Receives, Remote, Work,
    Worker,
};
use rocewell_volume::{Action, FileCompletion, FileRequest, Owner};

use crate::{Direction, JOBS_MAX, Job, JobError, Staging};

/// The longest that the core copies for at a time, which block I/O must wait out.
const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS: u32 = 8;
/// A file call's tag names a connection and a chunk.
pub const CONNECTIONS_MAX: usize = (1 << u16::BITS) / CHUNKS as usize;
/// The staging memory of an RDMA channel without a put buffer.
pub const CHUNKED_BYTES: usize = CHUNKS as usize * CHUNK_BYTES;
/// After so much, a job lets the others go first. Shorter turns would make them all end at once.
const TURN_BYTES: u64 = 32 * CHUNK_BYTES as u64;
/// Each call to a stalled disk holds a kernel thread.
const FILE_CALLS_MAX: u32 = 2;

struct Chunk {
    job: u32,
    /// From the job's start.
    at: u64,
    span: Span,
    /// How much the disk has done.
    filed: usize,
    /// Whether its last call was for cached bytes only.
    was_cached_only: bool,
}

pub struct Channel<F: Fabric> {
    index: ConnectionIndex,
    handle: Handle,
    /// Here until it is attached, and again once it has drained.
    queue_pair: Option<F::QueuePair>,
    staging: Staging,
    jobs: Slab<Box<Job>>,
    /// The jobs that have unissued bytes, in turn.
    backlog: VecDeque<u32>,
    chunks: Slab<Chunk>,
    /// The chunks that wait for a call, and how many have one.
    for_disk: VecDeque<u32>,
    file_calls: u32,
    /// The immediate of the WRITE that filled the put buffer.
    immediate_received: Option<u32>,
    sweeps_without_progress: u32,
    io_stats: Option<IoStats>,
    is_draining: bool,
    is_closing: bool,
}

impl<F: Fabric> Channel<F> {
    pub fn shape(staging: &Staging, worker: usize) -> QueuePairShape {
        let receives = Receives::Own(staging.put_buffer().is_some().into());
        QueuePairShape { worker, send_depth: CHUNKS, receives }
    }

    /// The queue pair is connected, and is in the staging's domain, with its [shape](Self::shape).
    pub fn new(index: ConnectionIndex, queue_pair: F::QueuePair, staging: Staging) -> Box<Self> {
        Box::new(Self {
            index,
            handle: Handle(0),
            queue_pair: Some(queue_pair),
            staging,
            jobs: Slab::new(JOBS_MAX),
            backlog: VecDeque::with_capacity(JOBS_MAX),
            chunks: Slab::new(CHUNKS as usize),
            for_disk: VecDeque::with_capacity(CHUNKS as usize),
            file_calls: 0,
            immediate_received: None,
            sweeps_without_progress: 0,
            io_stats: None,
            is_draining: false,
            is_closing: false,
        })
    }

    /// Starts all that can start.
    fn advance(&mut self, context: Context<'_, Self>) -> Result<Next, CloseReason> {
        let owner = context.protocol.owner;
        while let (Some(&job), Some(index)) = (self.backlog.front(), self.chunks.next_key())
            && self.issue(job, index, &mut context.device.worker)?
        {}
        while let Some(&index) = self.for_disk.front().filter(|_| self.file_calls < FILE_CALLS_MAX) {
            let chunk = &mut self.chunks[index];
            let (job, rest) = (&self.jobs[chunk.job], chunk.span.after(chunk.filed));
            let action = match job.direction {
                Direction::Send { is_cached: true, .. } => Action::ReadCached(rest),
                Direction::Send { .. } => Action::Read(rest),
                Direction::Fetch { .. } | Direction::FromPutBuffer { .. } => Action::Write(rest),
            };
            chunk.was_cached_only = matches!(action, Action::ReadCached(_));
            let (offset, tag) =
                (job.offset + chunk.at + chunk.filed as u64, (self.index.0 * CHUNKS + index) as u16);
            let request = FileRequest {
                file: job.file.as_fd(),
                filesystem: job.filesystem,
                offset,
                action,
                owner,
                tag,
            };
            if !context.resources.volumes.submit_file_io(request) {
                return Ok(Next::Retry);
            }
            self.for_disk.pop_front();
            self.file_calls += 1;
        }
        Ok(Next::Never)
    }

    /// Gives a job's next bytes the free chunk `index`. False if they have not come yet.
    fn issue(&mut self, key: u32, index: u32, worker: &mut F::Worker) -> Result<bool, CloseReason> {
        let job = &mut self.jobs[key];
        let (at, length) = (job.length - job.unissued, job.unissued.min(CHUNK_BYTES as u64) as usize);
        let start = match (job.direction, self.immediate_received) {
            (Direction::FromPutBuffer { .. }, None) => return Ok(false),
            (Direction::FromPutBuffer { immediate }, Some(received)) if received != immediate => {
                return Err(CloseReason::Unannounced);
            }
            (Direction::FromPutBuffer { .. }, _) => at as usize,
            _ => index as usize * CHUNK_BYTES,
        };
        let span = self.staging.span().slice(start, length);
        _ = self.chunks.insert(Chunk { job: key, at, span, filed: 0, was_cached_only: false });
        (job.unissued, job.chunks) = (job.unissued - length as u64, job.chunks + 1);
        if job.unissued == 0 {
            self.backlog.pop_front();
        } else if (job.length - job.unissued).is_multiple_of(TURN_BYTES) {
            self.backlog.rotate_left(1);
        }
        match job.direction {
            Direction::Fetch { from } => {
                let read = Operation::Read { into: self.staging.local(span), from: past(from, at) };
                self.post(worker, index, read)?;
            }
            _ => self.for_disk.push_back(index),
        }
        Ok(true)
    }

    fn post(&self, worker: &mut F::Worker, id: u32, operation: Operation<'_>) -> Result<(), CloseReason> {
        posted(worker.post(self.handle, Work { id, operation, signalled: true }))
    }

    fn handle_put_buffer(&mut self, length: u32, immediate: u32) -> Result<(), CloseReason> {
        (self.immediate_received, self.sweeps_without_progress) = (Some(immediate), 0);
        if length as usize == self.staging.span().len() { Ok(()) } else { Err(CloseReason::Unannounced) }
    }

    /// A chunk's WRITE or READ has completed.
    fn handle_work(&mut self, index: u32, context: Context<'_, Self>) {
        self.sweeps_without_progress = 0;
        match self.jobs[self.chunks[index].job].direction {
            Direction::Fetch { .. } => self.for_disk.push_back(index),
            _ => self.release(index, context),
        }
    }

    fn handle_file_answer(
        &mut self,
        index: u32,
        answer: Result<u32, i32>,
        context: Context<'_, Self>,
    ) -> Result<(), CloseReason> {
        self.sweeps_without_progress = 0;
        let chunk = &mut self.chunks[index];
        let job = &mut self.jobs[chunk.job];
        match (answer, &mut job.direction) {
            (Ok(moved @ 1..), _) => chunk.filed += moved as usize,
            (_, Direction::Send { is_cached, .. }) if chunk.was_cached_only => *is_cached = false,
            (Err(libc::EINTR), _) => {}
            // With nothing moved, the file is shorter than its index says.
            (answer, _) => {
                (job.outcome, job.unissued) = (Err(JobError::Disk(answer.err().unwrap_or(libc::EIO))), 0);
                self.backlog.retain(|waiting| *waiting != chunk.job);
            }
        }
        match job.direction {
            _ if job.outcome.is_err() => self.release(index, context),
            _ if chunk.filed < chunk.span.len() => self.for_disk.push_front(index),
            Direction::Send { to, immediate, .. } => {
                job.unsent -= chunk.span.len() as u64;
                let (payload, to) = (Payload::Registered(self.staging.local(chunk.span)), past(to, chunk.at));
                let immediate = immediate.filter(|_| job.unsent == 0);
                self.post(&mut context.device.worker, index, Operation::Write { payload, to, immediate })?;
            }
            _ => self.release(index, context),
        }
        Ok(())
    }

    /// Frees a chunk, and returns its job if that was the last.
    fn release(&mut self, index: u32, context: Context<'_, Self>) {
        let key = self.chunks.remove(index).expect("it was in use").job;
        self.jobs[key].chunks -= 1;
        if self.jobs[key].chunks > 0 || self.jobs[key].unissued > 0 {
            return;
        }
        let job = self.jobs.remove(key).expect("it was there");
        if let Some(io_stats) = self.io_stats {
            let kind =
                if matches!(job.direction, Direction::Send { .. }) { IoKind::Read } else { IoKind::Write };
            let (errors, bytes) = if job.outcome.is_ok() { (0, job.length) } else { (1, 0) };
            let latency = Latency::new(context.resources.now.nanos_since(job.began));
            io_stats.record(kind, IoCounts { operations: 1, errors, bytes }, latency);
        }
        context.protocol.report(self.index, job);
    }
}

impl<F: Fabric> Connection for Channel<F> {
    type Device = RdmaDevice<F>;
    type Shared = ();
    type Command = Box<Job>;
    type Event = Box<Job>;
    type VolumeCompletion = FileCompletion;

    fn attach(&mut self, Context { device, protocol, .. }: Context<'_, Self>) -> Result<(), CloseReason> {
        let queue_pair = self.queue_pair.take().expect("it is attached once");
        self.handle = device.worker.attach(queue_pair, protocol.tag(self.index));
        let Some(_) = self.staging.put_buffer() else { return Ok(()) };
        posted(device.worker.post_receive(self.handle, 0, self.staging.local(self.staging.span().first(1))))
    }

    fn handle_command(&mut self, mut job: Box<Job>, context: Context<'_, Self>) {
        job.began = context.resources.now;
        let (job, error) = match self.is_draining {
            true => (job, JobError::Closed),
            false => match self.jobs.insert(job) {
                Ok(key) => return self.backlog.push_back(key),
                Err(job) => (job, JobError::Crowded),
            },
        };
        context.protocol.report(self.index, job.failed(error));
    }

    fn refuse(job: Box<Job>) -> Option<Box<Job>> {
        Some(job.failed(JobError::Closed))
    }

    fn count_in(&mut self, io_stats: IoStats) {
        self.io_stats = Some(io_stats);
    }

    fn drain(&mut self) {
        self.is_draining = true;
    }

    #[inline]
    fn has_volume_completions(owner: Owner, resources: &Resources) -> bool {
        resources.volumes.has_file_completions(owner)
    }

    fn next_volume_completion(
        owner: Owner,
        resources: &mut Resources,
    ) -> Option<(ConnectionIndex, FileCompletion)> {
        let answer = resources.volumes.next_file_completion(owner)?;
        Some((ConnectionIndex(u32::from(answer.tag) / CHUNKS), answer))
    }

    fn handle_volume_completion(
        &mut self,
        answer: FileCompletion,
        context: Context<'_, Self>,
    ) -> Result<(), CloseReason> {
        self.file_calls -= 1;
        if self.is_closing {
            return Ok(());
        }
        self.handle_file_answer(u32::from(answer.tag) % CHUNKS, answer.result, context)
    }

    fn serve(&mut self, context: Context<'_, Self>) -> Result<(usize, Next), CloseReason> {
        if self.is_draining && self.jobs.is_empty() {
            return Err(CloseReason::Stopping);
        }
        Ok((0, self.advance(context)?))
    }

    fn sweep(&mut self, _: Context<'_, Self>) -> Result<(), CloseReason> {
        // One long WRITE shows nothing until its end. Control limits that by its length.
        let is_filling = self.staging.put_buffer().is_some() && self.immediate_received.is_none();
        self.sweeps_without_progress =
            if self.jobs.is_empty() || is_filling { 0 } else { self.sweeps_without_progress + 1 };
        match (self.sweeps_without_progress < STALL_SWEEPS, self.file_calls) {
            (true, _) => Ok(()),
            (false, 0) => Err(CloseReason::Stalled),
            (false, _) => Err(CloseReason::DiskStalled),
        }
    }

    fn close(&mut self, _: CloseReason, context: Context<'_, Self>) {
        self.is_closing = true;
        context.device.worker.close(self.handle, context.resources.now);
    }

    fn is_disconnected(&self) -> bool {
        self.queue_pair.is_some()
    }

    fn has_requests(&self) -> bool {
        self.file_calls > 0
    }

    fn take_resources(&mut self) -> TeardownResources {
        TeardownResources::default().with_queue_pair(self.queue_pair.take())
    }
}

impl<F: Fabric> RdmaConnection<F> for Channel<F> {
    fn handle_completion(
        &mut self,
        completion: &Completion,
        _: &mut &[Completion],
        context: Context<'_, Self>,
    ) -> Result<(), CloseReason> {
        match completion.kind {
            Kind::Done => self.handle_work(completion.id, context),
            Kind::Written { length, immediate } => self.handle_put_buffer(length, immediate)?,
            _ => return Err(CloseReason::Unannounced),
        }
        Ok(())
    }

    fn handle_drained(&mut self, _: u32, worker: &mut F::Worker) {
        self.queue_pair = Some(worker.detach(self.handle));
    }
}

fn past(start: Remote, bytes: u64) -> Remote {
    Remote { address: start.address.wrapping_add(bytes), ..start }
}

/// A queue pair that has failed reports why by itself.
fn posted(outcome: Result<(), PostError>) -> Result<(), CloseReason> {
    outcome.or_else(|error| if error == PostError::Closed { Ok(()) } else { Err(CloseReason::Post(error)) })
}
