//! Commits together all the changes that are waiting, so that they share the index's syncs.
//!
//! Changes run in the order in which they came, and each sees those before it. None is answered before the commit
//! is durable, since even a refusal may rest on an earlier change of the same commit.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use super::bodies::Bodies;
use super::cache::Cache;
use super::change::{Change, Naming, Outcome};
use super::index::{self, Index, SETTINGS, TOTALS};
use super::leases::{Hold, Leases};
use super::settings::{self, Settings};
use super::usage::{Ledger, Reservation};
use super::{Bucket, Result, StoreError, Verdict, cannot};

/// What a change brings to its commit, and keeps until it is answered.
pub struct Claim {
    pub hold: Hold,
    pub reservation: Reservation,
}

/// The answer to a change. The change goes ahead even if this is dropped.
#[must_use]
pub struct Pending<T>(oneshot::Receiver<(Result<T>, Hold)>);

fn unanswered(_: oneshot::RecvError) -> StoreError {
    cannot("commit")(io::Error::other("no thread could be had"))
}

/// Whoever made a change deletes the files that it left unwanted, so that no other change waits for that.
impl<T> Pending<T> {
    pub fn wait(self) -> Result<T> {
        let (answer, mut hold) = self.0.recv().map_err(unanswered)?;
        hold.release_now();
        answer
    }

    pub async fn done(self) -> Result<T> {
        let (answer, mut hold) = self.0.await.map_err(unanswered)?;
        if let Some(delete) = hold.release() {
            _ = tokio::task::spawn_blocking(delete).await;
        }
        answer
    }
}

trait Work: Send {
    fn run(&mut self, change: &mut Change<'_>) -> Result<()>;
    /// Drops what a run gave, which has been undone.
    fn forget(&mut self);
    fn answer(self: Box<Self>, outcome: Result<()>, hold: Hold);
}

struct Call<F, T> {
    work: F,
    value: Option<T>,
    sender: oneshot::Sender<(Result<T>, Hold)>,
}

impl<F: Fn(&mut Change<'_>) -> Result<T> + Send, T: Send> Work for Call<F, T> {
    fn run(&mut self, change: &mut Change<'_>) -> Result<()> {
        (self.work)(change).map(|value| self.value = Some(value))
    }

    fn forget(&mut self) {
        self.value = None;
    }

    fn answer(self: Box<Self>, outcome: Result<()>, hold: Hold) {
        let Self { value, sender, .. } = *self;
        _ = sender.send((outcome.map(|()| value.expect("it has run")), hold));
    }
}

pub struct Job {
    work: Box<dyn Work>,
    claim: Claim,
    namings: Vec<Naming>,
    /// Whether later changes must wait for the next commit.
    pub ends_batch: bool,
}

impl Job {
    fn answer(self, outcome: Result<()>) {
        drop(self.claim.reservation);
        self.work.answer(outcome, self.claim.hold);
    }
}

impl Bucket {
    pub(super) fn claim(&self) -> Claim {
        Claim { hold: self.leases.hold([]), reservation: Reservation::new(&self.ledger) }
    }

    /// `work` may run more than once, and only its last run counts. If it fails, all that it did is undone.
    pub(super) fn submit<T: Send + 'static>(
        &self,
        claim: Claim,
        work: impl Fn(&mut Change<'_>) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        self.enqueue(claim, false, work)
    }

    /// For a change that later conditions read from memory, which shows it only once it is committed.
    pub(super) fn submit_last(
        &self,
        work: impl Fn(&mut Change<'_>) -> Result<()> + Send + 'static,
    ) -> Pending<()> {
        self.enqueue(self.claim(), true, work)
    }

    fn enqueue<T: Send + 'static>(
        &self,
        claim: Claim,
        ends_batch: bool,
        work: impl Fn(&mut Change<'_>) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (sender, answer) = oneshot::channel();
        let work = Box::new(Call { work, value: None, sender });
        self.queue.push(Job { work, claim, namings: Vec::new(), ends_batch });
        Pending(answer)
    }

    /// `None` if it has an object. Unfinished uploads do not count.
    pub fn close_if_empty(&self) -> Pending<Option<Closure>> {
        let bodies = self.bodies.clone();
        self.submit(self.claim(), move |change| {
            Ok((change.totals.usage.objects == 0).then(|| {
                bodies.is_closed.store(true, Ordering::Release);
                Closure(Some(Arc::downgrade(&bodies)))
            }))
        })
    }
}

/// While it lasts, every change of its bucket fails with [`StoreError::Closed`].
pub struct Closure(Option<Weak<Bodies>>);

impl Closure {
    /// Until the bucket is opened again.
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Closure {
    fn drop(&mut self) {
        if let Some(bodies) = self.0.as_ref().and_then(Weak::upgrade) {
            bodies.is_closed.store(false, Ordering::Release);
        }
    }
}

pub struct Committer {
    pub index: Arc<Index>,
    pub leases: Arc<Leases>,
    pub ledger: Arc<Ledger>,
    pub cache: Cache,
    pub settings: RwLock<Settings>,
}

impl Committer {
    /// Reads what is kept in memory from the index.
    pub fn load(&self) -> Result<()> {
        let outcome = self.index.read(|transaction| {
            let totals = index::get(&transaction.open_table(TOTALS)?, &[])?.unwrap_or_default();
            Ok(Outcome { totals, settings: Some(settings::read(&transaction.open_table(SETTINGS)?)?) })
        })?;
        self.publish(outcome, &mut []);
        Ok(())
    }

    /// `on_outcome` is called after each transaction, before anybody is answered.
    pub fn commit(&self, mut batch: Vec<Job>, on_outcome: &mut impl FnMut()) {
        while !batch.is_empty() {
            let (before, mut running) = (self.index.commits(), None);
            let verdict = self.attempt(&mut batch, &mut running);
            on_outcome();
            batch = match (verdict, running) {
                (Ok(Ok(outcome)), _) => return self.settle(batch, Some(outcome)),
                (Ok(Err(None)), _) => return self.settle(batch, None),
                // A transaction cannot be undone in part, so those before the one that failed run again.
                (Ok(Err(Some(error))) | Err(error), Some(position)) => {
                    batch.iter_mut().for_each(|job| job.work.forget());
                    let later = batch.split_off(position + 1);
                    let failed = batch.pop().expect("it was running");
                    self.commit(batch, on_outcome);
                    self.end_changes();
                    failed.answer(Err(error));
                    later
                }
                // There may be room for some of them, such as those that delete.
                (Err(error), None)
                    if error.is_full()
                        && batch.len() > 1
                        && matches!((before, self.index.commits()), (Ok(before), Ok(now)) if before == now) =>
                {
                    batch.iter_mut().for_each(|job| job.work.forget());
                    return batch.into_iter().for_each(|job| self.commit(vec![job], on_outcome));
                }
                (Ok(Err(Some(error))) | Err(error), None) => return self.fail(batch, error),
            };
        }
    }

    /// Nothing is committed if one job fails, which is then left in `running`, or if none has written.
    fn attempt(
        &self,
        batch: &mut [Job],
        running: &mut Option<usize>,
    ) -> Verdict<Outcome, Option<StoreError>> {
        batch.iter_mut().for_each(|job| job.namings.clear());
        self.index.write(|transaction| {
            let mut change = Change::open(transaction, &self.cache)?;
            for (position, job) in batch.iter_mut().enumerate() {
                *running = Some(position);
                match self.run(job, &mut change) {
                    Ok(()) => job.namings = std::mem::take(&mut change.namings),
                    // The bucket's status is to show these.
                    Err(error @ (StoreError::Index(_) | StoreError::Damaged(_))) => return Err(error),
                    Err(refusal) => return Ok(Err(Some(refusal))),
                }
            }
            *running = None;
            Ok(change.close()?.ok_or(None))
        })
    }

    fn run(&self, job: &mut Job, change: &mut Change<'_>) -> Result<()> {
        self.leases.bodies.require_open()?;
        let before = change.totals;
        job.work.run(change)?;
        self.ledger.allow(&before, &change.totals)
    }

    fn publish(&self, Outcome { totals, settings }: Outcome, batch: &mut [Job]) {
        self.ledger.publish(totals, batch.iter_mut().map(|job| &mut job.claim.reservation));
        if let Some(settings) = settings {
            let mut current = self.settings.write().unwrap_or_else(PoisonError::into_inner);
            current.retain(|name, value| settings.get(name) == Some(value));
            settings.into_iter().for_each(|(name, value)| _ = current.entry(name).or_insert(value));
        }
    }

    fn end_changes(&self) {
        let _settling = self.leases.settling();
        self.cache.end_changes();
    }

    fn settle(&self, mut batch: Vec<Job>, outcome: Option<Outcome>) {
        let settling = self.leases.settling();
        self.cache.end_changes();
        for Job { claim, namings, .. } in &mut batch {
            for naming in namings {
                match *naming {
                    Naming::Named(id) => self.leases.keep(id),
                    Naming::Unnamed(id) => claim.hold.add_unnamed(id),
                }
            }
        }
        drop(settling);
        if let Some(outcome) = outcome {
            self.publish(outcome, &mut batch);
        }
        batch.into_iter().for_each(|job| job.answer(Ok(())));
    }

    /// A commit that failed may have happened even so. What it would have deleted is left to the next sweep, and
    /// what it would have named is deleted only if it surely has not: a full disk must not stay full of that.
    fn fail(&self, batch: Vec<Job>, error: StoreError) {
        for naming in batch.iter().flat_map(|job| &job.namings) {
            if let Naming::Named(id) = *naming
                && !matches!(self.index.names(id), Ok(false))
            {
                self.leases.keep(id);
            }
        }
        self.end_changes();
        _ = self.load();
        batch.into_iter().for_each(|job| job.answer(Err(error.for_another())));
    }
}
