//! The closed loop: each task submits its next operation as soon as its last has completed.

use std::time::Duration;

use rocewell_block::initiator::{Done, Initiator};
use rocewell_engine::{Span, Time};
use rocewell_wire::nvme::{Command, opcode};

use super::plan::{Layout, Operation, Plan};
use super::report::{self, Progress, Tally};
use super::verify::Verifier;
use super::{Arguments, Error};

struct Task {
    queue: usize,
    buffer: Span,
    /// The part of the buffer that the operation uses.
    length: usize,
    operation: Operation,
    started: Time,
}

pub struct Load<'a> {
    initiator: &'a mut Initiator,
    layout: Layout,
    verifier: Option<Verifier>,
    tasks: Vec<Task>,
    in_flight: usize,
    errors: u64,
    first_error: Option<Error>,
}

impl<'a> Load<'a> {
    pub fn new(
        initiator: &'a mut Initiator,
        arguments: &Arguments,
        layout: Layout,
        verifier: Option<Verifier>,
    ) -> Self {
        let mut count = arguments.in_flight();
        if verifier.is_some() && layout.units() < count as u64 {
            count = layout.units() as usize;
            report::note(format_args!("only {count} operations fit in flight without overlapping"));
        }
        let mut content = vec![0; arguments.size.0 as usize];
        let task = |index| {
            let buffer = initiator.buffer(index);
            // Neither compressible nor sparse, and every page is there before the clock starts.
            fastrand::fill(&mut content);
            buffer.write(0, &content[..]);
            let queue = index % arguments.queues();
            Task { queue, buffer, length: 0, operation: Operation::default(), started: Time::default() }
        };
        let tasks = (0..count).map(task).collect();
        Self { initiator, layout, verifier, tasks, in_flight: 0, errors: 0, first_error: None }
    }

    /// Operations that failed or did not verify.
    pub fn errors(&self) -> u64 {
        self.errors
    }

    pub fn verifier(&self) -> Option<&Verifier> {
        self.verifier.as_ref()
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        Ok(self.initiator.flush()?)
    }

    /// Runs until the plan or the time is used up or an operation fails, and then until none is in flight.
    pub fn run(
        &mut self,
        phase: &'static str,
        mut plan: Plan,
        limit: Duration,
        tally: &mut Tally,
    ) -> Result<(), Error> {
        let mut done = Vec::with_capacity(self.tasks.len());
        let start = Time::now();
        let (end, mut progress) = (start + limit, Progress::new(phase, start));
        (0..self.tasks.len() as u32).for_each(|tag| self.submit(tag, &mut plan, start));
        while self.in_flight > 0 {
            if let Err(error) = self.initiator.poll(&mut done, Time::NEVER) {
                self.errors += self.in_flight as u64;
                self.first_error.get_or_insert(error.into());
                break;
            }
            if done.is_empty() {
                continue;
            }
            // One reading of the clock ends a batch of operations, and starts those that replace them.
            let now = Time::now();
            for finished in &done {
                self.finish(finished, now, tally);
                if now < end && self.errors == 0 {
                    self.submit(finished.tag, &mut plan, now);
                }
            }
            tally.elapsed = now - start;
            progress.update(now, tally);
        }
        self.first_error.take().map_or(Ok(()), Err)
    }

    #[inline]
    fn submit(&mut self, tag: u32, plan: &mut Plan, now: Time) {
        let Some(operation) = plan.next(self.verifier.as_ref()) else { return };
        let (task, blocks) = (&mut self.tasks[tag as usize], self.layout.blocks_in(operation.unit));
        (task.operation, task.length, task.started) =
            (operation, blocks as usize * self.layout.block_size, now);
        let data = task.buffer.first(task.length);
        if let Some(verifier) = &mut self.verifier {
            verifier.start(operation, data);
        }
        let opcode = if operation.writes { opcode::nvm::WRITE } else { opcode::nvm::READ };
        let command =
            Command::io(opcode, self.initiator.namespace().nsid, self.layout.lba(operation.unit), blocks);
        self.initiator.submit(task.queue, command, data, tag);
        self.in_flight += 1;
    }

    #[inline]
    fn finish(&mut self, done: &Done, now: Time, tally: &mut Tally) {
        self.in_flight -= 1;
        let Task { queue, buffer, length, operation, started } = self.tasks[done.tag as usize];
        let status = done.completion.status();
        if !status.is_success() {
            let lba = self.layout.lba(operation.unit);
            return self.fail(Error::Io {
                operation: if operation.writes { "write" } else { "read" },
                lba,
                status,
            });
        }
        if let Some(verifier) = &mut self.verifier
            && let Err(mismatch) = verifier.finish(operation, buffer.first(length))
        {
            return self.fail(mismatch.into());
        }
        tally.record(queue, length, now.nanos_since(started));
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.errors += 1;
        self.first_error.get_or_insert(error);
    }
}
