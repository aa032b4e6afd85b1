//! What every change through the API has in common: its preconditions, its audit record, the rule for
//! state, and the wait until it is in effect.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use rocewell_boundary::{self as boundary, ConnectionId, Reply, RequestError};
use rocewell_config::Key;
use serde::Serialize;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::audit::Record;
use super::extract::Fields;
use super::subject::{Preconditions, Subject};
use super::{ApiError, ApiResult, Code};
use crate::handle::Handle;
use crate::model::Resource;
use crate::model::appliance::{Appliance, ChangeError};
use crate::model::state::State;

/// How long a change waits for the dataplane, a disk and departing hosts, in all.
pub const CHANGE_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_MIN: Duration = Duration::from_millis(1);
const POLL_MAX: Duration = Duration::from_millis(50);

pub type Answer<T> = ApiResult<(StatusCode, Json<T>)>;

/// For work that may outlast a request. `None` if it does: it then goes on, and a failure is logged.
pub async fn at_length<T: Send + 'static>(
    work: impl Future<Output = ApiResult<T>> + Send + 'static,
) -> ApiResult<Option<T>> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        if let Err(Err(error)) = sender.send(work.await) {
            log::error!("a change that was accepted has failed: {error}");
        }
    });
    // A refusal that has waited for the deadline is still an answer.
    let outcome = tokio::time::timeout(CHANGE_TIMEOUT + Duration::from_secs(2), outcome).await.ok();
    outcome.map(|outcome| outcome.map_err(ApiError::internal)?).transpose()
}

/// One change, begun once the dataplane has said what exists.
pub struct Change {
    pub appliance: Handle,
    pub record: Record,
    preconditions: Preconditions,
    deadline: Instant,
    /// Connections that earlier changes revoked. A stalled one must not hold up this change too.
    closing: HashSet<ConnectionId>,
}

/// For a route that may answer while there is no dataplane.
pub struct Unbegun(pub Change);

impl FromRequestParts<Handle> for Unbegun {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, appliance: &Handle) -> ApiResult<Self> {
        let (record, preconditions) =
            (parts.extensions.get().cloned(), Preconditions::parse(&parts.headers)?);
        Ok(Self(Change { preconditions, ..Change::new(appliance, record.unwrap_or_default()) }))
    }
}

impl FromRequestParts<Handle> for Change {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, appliance: &Handle) -> ApiResult<Self> {
        Unbegun::from_request_parts(parts, appliance).await?.0.begun().await
    }
}

impl Change {
    pub fn new(appliance: &Handle, record: Record) -> Self {
        let (appliance, deadline) = (appliance.clone(), Instant::now() + CHANGE_TIMEOUT);
        Self { appliance, record, preconditions: Preconditions::default(), deadline, closing: HashSet::new() }
    }

    /// For a step that has no request of its own.
    pub async fn begin(appliance: &Handle) -> ApiResult<Self> {
        Self::new(appliance, Record::default()).begun().await
    }

    /// Its time starts now.
    pub async fn begun(self) -> ApiResult<Self> {
        let closing = self.appliance.call(|appliance| appliance.revoked_connections()).await;
        let change = Self { deadline: Instant::now() + CHANGE_TIMEOUT, closing, ..self };
        if !change.until(|appliance| appliance.has_report()).await {
            return Err(ApiError::unavailable("the dataplane is starting; try again"));
        }
        Ok(change)
    }

    /// Calls `call` if the request's preconditions hold for `subject`. Nothing can come between the two.
    pub async fn check<T: Send + 'static>(
        &self,
        subject: Subject,
        call: impl FnOnce(&mut Appliance) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let preconditions = self.preconditions.clone();
        self.call(move |appliance| preconditions.check(appliance, &subject).and_then(|()| call(appliance)))
            .await
    }

    /// The same, for the call that changes `subject`, or begins to. Every request's change goes through here.
    pub async fn decide<T: Send + 'static>(
        &self,
        subject: Subject,
        call: impl FnOnce(&mut Appliance) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        self.record.begin().await;
        let (record, watched) = (self.record.clone(), subject.clone());
        let recorded = move |appliance: &mut Appliance| {
            record.watch(appliance, watched);
            let outcome = call(appliance);
            record.observe(appliance);
            outcome
        };
        self.check(subject, recorded).await
    }

    /// For a change that takes more than one call.
    pub async fn in_steps<T>(
        &self,
        subject: Subject,
        work: impl Future<Output = ApiResult<T>>,
    ) -> ApiResult<T> {
        let decided = async {
            self.decide(subject.clone(), |_| Ok(())).await?;
            work.await
        };
        self.holding(&subject, decided).await
    }

    /// Keeps other changes from `subject` until the outcome of `work` has been recorded.
    pub async fn holding<T>(
        &self,
        subject: &Subject,
        work: impl Future<Output = ApiResult<T>>,
    ) -> ApiResult<T> {
        let recorded = async {
            let outcome = work.await;
            let error = outcome.as_ref().err().cloned();
            self.observe().await;
            self.record.finish(error.as_ref()).await;
            outcome
        };
        self.alone(&subject.claim(), recorded).await
    }

    /// Has the audit record take its new values.
    pub async fn observe(&self) {
        let record = self.record.clone();
        self.call(move |appliance| record.observe(appliance)).await
    }

    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Appliance) -> T + Send + 'static,
    ) -> T {
        self.appliance.call(call).await
    }

    /// No other work with the same [claim](Subject::claim) comes between the steps of this.
    pub async fn alone<T>(&self, claim: &str, work: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
        let (claimed, released) = (claim.to_owned(), claim.to_owned());
        if !self.until(move |appliance| appliance.changing.insert(claimed.clone())).await {
            return Err(ApiError::refused(Code::Busy, "another change to it is under way; try again"));
        }
        let outcome = work.await;
        self.appliance.call(move |appliance| appliance.changing.remove(&released)).await;
        outcome
    }

    /// Whether its request may have been answered with 202 by now.
    pub fn is_overdue(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// False if the time ran out first.
    pub async fn until(&self, holds: impl Fn(&mut Appliance) -> bool + Send + Sync + 'static) -> bool {
        self.until_at_most(CHANGE_TIMEOUT, holds).await
    }

    pub async fn until_at_most(
        &self,
        limit: Duration,
        holds: impl Fn(&mut Appliance) -> bool + Send + Sync + 'static,
    ) -> bool {
        let (holds, start) = (Arc::new(holds), Instant::now());
        loop {
            let holds = holds.clone();
            if self.appliance.call(move |appliance| holds(appliance)).await {
                return true;
            }
            if Instant::now() >= self.deadline.min(start + limit) {
                return false;
            }
            sleep((start.elapsed() / 4).clamp(POLL_MIN, POLL_MAX)).await;
        }
    }

    /// The dataplane's answer, unless the time runs out or the dataplane ends first.
    pub async fn ask(&self, request: boundary::Request) -> Option<Result<Reply, RequestError>> {
        let reply = self.appliance.call(|appliance| appliance.requester.submit(request, Vec::new())).await;
        timeout_at(self.deadline, reply).await.ok()?.ok()
    }

    /// Waits until every core serves what has been decided, and hosts that have lost access are gone.
    pub async fn settle(&self) -> bool {
        let closing = self.closing.clone();
        self.ask(boundary::Request::Sync).await.is_some()
            && self.until(move |appliance| appliance.revoked_connections().is_subset(&closing)).await
    }
}

/// 202 says that a change is saved, and not yet in effect.
pub fn status(is_settled: bool, settled: StatusCode) -> StatusCode {
    if is_settled { settled } else { StatusCode::ACCEPTED }
}

pub fn conflict(cause: impl Display) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, cause)
}

pub fn find<'a, R: Resource>(appliance: &'a Appliance, id: &str) -> ApiResult<&'a R> {
    R::find(&appliance.config, id)
        .ok_or_else(|| ApiError::not_found(format!("there is no {} {id:?}", R::TABLE)))
}

/// The resource, if it is the API's to change.
pub fn own<R: Resource>(appliance: &Appliance, id: &str) -> ApiResult<R> {
    let resource: &R = find(appliance, id)?;
    appliance.require_undeclared::<R>(id)?;
    Ok(resource.clone())
}

pub fn require_new<R: Resource>(appliance: &Appliance, resource: &R) -> ApiResult<()> {
    let id = resource.id();
    if R::find(&appliance.config, &id).is_none() {
        return Ok(());
    }
    let clash = || ApiError::refused(Code::Clash, format!("{} {id:?} exists already", R::TABLE));
    Err(own::<R>(appliance, &id).err().unwrap_or_else(clash).at(R::ID))
}

pub fn fields_of(resource: &impl Serialize) -> Fields {
    match serde_json::to_value(resource) {
        Ok(Value::Object(fields)) => fields,
        _ => unreachable!("a resource is a table, and its paths came from text"),
    }
}

/// Saves `next` with `resource` added, or in place of the one with its id.
pub fn put<R: Resource>(appliance: &mut Appliance, resource: R, mut next: State) -> ApiResult<()> {
    let (id, key) = (resource.id(), insert(appliance, resource, &mut next));
    appliance.reconfigure(appliance.file.clone(), next).map_err(|error| explain(&error, &key))?;
    log::info!("the admin API saved {} {id}", R::TABLE);
    Ok(())
}

/// Refuses what [`put`] would, and changes nothing.
pub fn dry_run<R: Resource>(appliance: &Appliance, resource: R) -> ApiResult<()> {
    let mut next = appliance.state.clone();
    let key = insert(appliance, resource, &mut next);
    appliance.validate(&appliance.file, &mut next).map(drop).map_err(|error| explain(&error, &key))
}

/// Returns the resource's key in the merged config.
fn insert<R: Resource>(appliance: &Appliance, resource: R, next: &mut State) -> Key {
    let (id, made) = (resource.id(), R::made(&mut next.made));
    next.rights.renew::<R>(&id);
    let index = R::position(made, &id).unwrap_or(made.len());
    let replaced = index..made.len().min(index + 1);
    made.splice(replaced, [resource.into()]);
    Key::new(R::TABLE).index(R::all(&appliance.file).len() + index)
}

fn explain(error: &ChangeError, subject: &Key) -> ApiError {
    match error {
        ChangeError::Refused(problems) => {
            ApiError::invalid(problems[0].key.within(subject).unwrap_or_default(), error)
        }
        ChangeError::Declared(..) => ApiError::refused(Code::Declared, error),
        ChangeError::State(_) => ApiError::internal(error),
    }
}

impl From<ChangeError> for ApiError {
    fn from(error: ChangeError) -> Self {
        explain(&error, &Key::default())
    }
}
