//! What all that handle one request share: its record, and its part of the budget.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use hyper::http::Extensions;
use s3s::{S3Error, S3Result};

use super::budget::{Account, Grant, Resource};
use super::download::Download;
use super::socket::Presence;
use super::threads::Turn;
use crate::record::Record;
use crate::trace::TransferRecord;

/// A body moves in pieces of this size, unless its request has large buffers.
pub const SMALL_PIECE_BYTES: usize = 16 << 10;
/// For a request's own state, hyper's buffers and the small pieces that are on their way.
const REQUEST_BYTES: usize = 80 << 10;
/// A head is held as it came, decoded, and in s3s's structures.
const HEAD_COPIES: usize = 4;

/// Every request has one among its extensions.
#[derive(Clone)]
pub struct Exchange(Arc<Mutex<State>>);

struct State {
    account: Arc<Account>,
    presence: Presence,
    record: Record,
    head_bytes: usize,
    grant: Option<Grant>,
    is_body_read: bool,
    body_failure: Option<S3Error>,
    content: Option<(Bytes, Option<Download>)>,
}

impl Exchange {
    pub fn new(account: Arc<Account>, presence: Presence, record: Record) -> Self {
        let (head_bytes, grant, is_body_read, body_failure, content) = Default::default();
        let state =
            State { account, presence, record, head_bytes, grant, is_body_read, body_failure, content };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn of(extensions: &Extensions) -> &Self {
        extensions.get().expect("the filter gives each request its exchange")
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn presence(&self) -> Presence {
        self.state().presence.clone()
    }

    pub fn note<T>(&self, note: impl FnOnce(&mut Record) -> T) -> T {
        note(&mut self.state().record)
    }

    /// Notes when `work` moved the body by RDMA.
    pub fn transfer<T, E>(
        &self,
        is_put: bool,
        bytes: u64,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let (time, began) = (SystemTime::now(), Instant::now());
        let outcome = work();
        let (duration, has_failed) = (began.elapsed(), outcome.is_err());
        self.note(|record| {
            record.transfer = Some(TransferRecord { is_put, bytes, time, duration, has_failed })
        });
        outcome
    }

    pub fn set_head_bytes(&self, bytes: usize) {
        self.state().head_bytes = bytes;
    }

    /// Once the request's signature has been accepted.
    pub fn admit(&self, access_key: &str) -> S3Result<()> {
        let state = &mut *self.state();
        (state.record.access_key, state.record.is_authenticated) = (Some(access_key.to_owned()), true);
        let bytes = REQUEST_BYTES + HEAD_COPIES * state.head_bytes;
        state.grant = Some(state.account.begin_request(access_key, bytes)?);
        Ok(())
    }

    /// Until the request ends. One that has not been admitted pays through its socket instead.
    pub fn charge(&self, resource: Resource, amount: usize) -> S3Result<()> {
        self.state().grant.as_mut().map_or(Ok(()), |grant| grant.take(resource, amount))
    }

    /// Waits for a thread out of the shares of the request's key and bucket.
    pub async fn turn(&self) -> S3Result<Turn> {
        let (key, bucket) = self.note(|record| (record.access_key.clone(), record.bucket.clone()));
        Turn::take(&key.unwrap_or_default(), &bucket.unwrap_or_default()).await
    }

    /// Whether it has them now.
    pub fn ask_for_large_buffers(&self) -> bool {
        let large = Resource::LargeBuffers;
        self.state().grant.as_mut().is_some_and(|grant| grant.holds(large) > 0 || grant.try_take(large, 1))
    }

    pub fn has_large_buffers(&self) -> bool {
        self.state().grant.as_ref().is_some_and(|grant| grant.holds(Resource::LargeBuffers) > 0)
    }

    pub fn set_body_read(&self) {
        self.state().is_body_read = true;
    }

    /// Whether it is known where the connection's next request begins.
    pub fn is_body_read(&self) -> bool {
        self.state().is_body_read
    }

    /// It takes the place of whatever error s3s or the handler makes of a body that has failed.
    pub fn set_body_failure(&self, error: S3Error) {
        self.state().body_failure.get_or_insert(error);
    }

    pub fn take_body_failure(&self) -> Option<S3Error> {
        self.state().body_failure.take()
    }

    /// An object's bytes, which s3s never sees: those that are in memory, and the rest.
    pub fn set_content(&self, first: Bytes, rest: Option<Download>) {
        self.state().content = Some((first, rest));
    }

    pub fn take_content(&self) -> Option<(Bytes, Option<Download>)> {
        self.state().content.take()
    }
}
