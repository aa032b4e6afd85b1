//! The routes that every kind of resource has, but for DELETE.

use std::sync::Arc;

use axum::http::header::ETAG;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;

use super::audience::{Audience, Reader};
use super::change::{self, Change};
use super::extract::{Body, Fields, Path, Query};
use super::kind::{Kind, Verb, Wish};
use super::plan::{self, Plan};
use super::selection::Selection;
use super::{ApiResult, Code};
use crate::handle::Handle;
use crate::model::Appliance;

/// Of the list, and of one of its members.
pub fn paths<K: Kind>() -> [String; 2] {
    let list = format!("/api/v1/{}s", K::NOUN.replace('_', "-"));
    [list.clone(), format!("{list}/{{{}}}", K::KEY)]
}

pub fn routes<K: Kind>(router: Router<Handle>) -> Router<Handle> {
    let [all, one] = paths::<K>();
    router
        .route(&all, get(list::<K>).post(post::<K>))
        .route(&one, get(show::<K>).put(put::<K>).patch(patch::<K>))
}

/// One resource, with the ETag that it had at the same moment.
pub struct Shown<K: Kind> {
    status: StatusCode,
    tag: Option<String>,
    body: K::Status,
}

impl<K: Kind> Shown<K> {
    pub fn of(appliance: &Appliance, name: &str, audience: Audience) -> ApiResult<Self> {
        let body = K::show(appliance, name, audience)?;
        // Guesses at a name that is withheld could be tried against the tag.
        let is_told = audience == Audience::Operator || !K::NAMES_HOSTS;
        Ok(Self { status: StatusCode::OK, tag: K::subject(name).tag(appliance).filter(|_| is_told), body })
    }

    fn after_change(appliance: &Appliance, name: &str, is_new: bool) -> ApiResult<Self> {
        let tag = K::subject(name).tag(appliance);
        Ok(match is_new {
            true => Self { status: StatusCode::CREATED, tag, body: K::show_new(appliance, name)? },
            false => {
                Self { status: StatusCode::OK, tag, body: K::show(appliance, name, Audience::Operator)? }
            }
        })
    }

    pub fn with(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }
}

impl<K: Kind> IntoResponse for Shown<K> {
    fn into_response(self) -> Response {
        (self.status, self.tag.map(|tag| [(ETAG, tag)]), Json(self.body)).into_response()
    }
}

/// The resource as it is now, for the operator.
pub async fn answer<K: Kind>(appliance: &Handle, name: String, status: StatusCode) -> ApiResult<Shown<K>> {
    let shown = appliance.call(move |appliance| Shown::<K>::of(appliance, &name, Audience::Operator)).await;
    Ok(shown?.with(status))
}

async fn list<K: Kind>(
    reader: Reader,
    Query(query): Query<Vec<(String, String)>>,
) -> ApiResult<Json<Vec<K::Status>>> {
    let selection = Selection::parse(query, K::FILTERS)?;
    K::refresh(&reader.appliance, None).await?;
    let list = move |appliance: &Appliance, audience| {
        K::require_known(appliance, &selection).map(|()| Json(K::list(appliance, audience, &selection)))
    };
    reader.call(list).await
}

async fn show<K: Kind>(reader: Reader, Path(name): Path<String>) -> ApiResult<Shown<K>> {
    K::refresh(&reader.appliance, Some(&name)).await?;
    reader.call(move |appliance, audience| Shown::of(appliance, &name, audience)).await
}

fn asks_for_existing<K: Kind>(uri: &Uri) -> ApiResult<bool> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Creation {
        #[serde(default)]
        existing: bool,
    }

    Ok(K::TAKES_EXISTING && Query::<Creation>::of(uri)?.existing)
}

async fn post<K: Kind>(change: Change, uri: Uri, Body(fields): Body<Fields>) -> ApiResult<Shown<K>> {
    let wish = Arc::new(plan::wish::<K>(Verb::Post, fields, asks_for_existing::<K>(&uri)?)?);
    let name = K::parse(wish.fields.clone())?.key();
    carry_out(change, name, move |appliance, name| plan::post(appliance, name, &wish)).await
}

async fn put<K: Kind>(
    change: Change,
    uri: Uri,
    Path(name): Path<String>,
    Body(fields): Body<Fields>,
) -> ApiResult<Shown<K>> {
    let wish = Arc::new(plan::wish::<K>(Verb::Put, fields, asks_for_existing::<K>(&uri)?)?);
    carry_out(change, name, move |appliance, name| plan::put(appliance, name, &wish)).await
}

async fn patch<K: Kind>(
    change: Change,
    Path(name): Path<String>,
    Body(fields): Body<Fields>,
) -> ApiResult<Shown<K>> {
    let wish = Arc::new(Wish::new(Verb::Patch, fields));
    carry_out(change, name, move |appliance, name| plan::patch(appliance, name, &wish)).await
}

type Planner<K> = Arc<dyn Fn(&Appliance, &str) -> Plan<K> + Send + Sync>;

/// Makes the change that `plan` gives, and answers once it is in effect.
pub async fn carry_out<K: Kind>(
    change: Change,
    name: String,
    plan: impl Fn(&Appliance, &str) -> Plan<K> + Send + Sync + 'static,
) -> ApiResult<Shown<K>> {
    K::refresh(&change.appliance, Some(&name)).await?;
    let (appliance, id, plan): (_, _, Planner<K>) = (change.appliance.clone(), name.clone(), Arc::new(plan));
    let work = async move {
        if !K::HAS_STEPS {
            return follow(&change, id, plan).await;
        }
        let outcome = change.holding(&K::subject(&id), follow(&change, id.clone(), plan.clone())).await;
        // The request that this one repeats is still at work.
        if outcome.as_ref().is_err_and(|error| error.code() == Code::Busy)
            && let Ok(Some(shown)) = as_repeat(&change, id, plan).await
        {
            return Ok(shown.with(StatusCode::ACCEPTED));
        }
        outcome
    };
    match change::at_length(work).await? {
        Some(shown) => Ok(shown),
        None => answer(&appliance, name, StatusCode::ACCEPTED).await,
    }
}

/// The resource, if it is so already.
async fn as_repeat<K: Kind>(change: &Change, name: String, plan: Planner<K>) -> ApiResult<Option<Shown<K>>> {
    let subject = K::subject(&name);
    let look = move |appliance: &mut Appliance| match plan(appliance, &name)? {
        Some(_) => Ok(None),
        None => Shown::after_change(appliance, &name, false).map(Some),
    };
    let shown = change.check(subject, look).await?;
    if shown.is_some() {
        change.record.forget();
    }
    Ok(shown)
}

/// It plans twice, as the audit record of a change is written before the change, and only if there is to be one.
async fn follow<K: Kind>(change: &Change, name: String, plan: Planner<K>) -> ApiResult<Shown<K>> {
    let id = name.clone();
    let (edit, first) = if let Some(shown) = as_repeat(change, name.clone(), plan.clone()).await? {
        (None, Some(shown).filter(|_| !K::HAS_STEPS))
    } else {
        let decide = move |appliance: &mut Appliance| {
            let edit = plan(appliance, &id)?;
            edit.iter().try_for_each(|edit| K::save(appliance, edit))?;
            let is_new = edit.as_ref().is_some_and(|edit| edit.old.is_none());
            let first =
                (!K::HAS_STEPS).then(|| Shown::<K>::after_change(appliance, &id, is_new)).transpose()?;
            Ok((edit, first))
        };
        change.decide(K::subject(&name), decide).await?
    };
    let is_new = edit.as_ref().is_some_and(|edit| edit.old.is_none());
    let is_settled = match edit {
        Some(edit) => K::finish(change, edit).await?,
        None => K::settle(change, &name).await,
    };
    let last = change.call(move |appliance| Shown::<K>::after_change(appliance, &name, is_new)).await;
    // With a later change's tag, this client could overwrite that change unawares.
    let shown = match first {
        Some(first) if last.as_ref().map_or(true, |last| last.tag != first.tag) => first,
        _ => last?,
    };
    let status = change::status(is_settled, shown.status);
    Ok(shown.with(status))
}
