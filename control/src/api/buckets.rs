//! `/api/v1/buckets`

use axum::http::StatusCode;
use rocewell_boundary::Diagnosis;
use rocewell_config::{AccessKey, Bucket, BucketName, Labels};
use rocewell_objects::{self as store, Purge, StoreError};
use rocewell_volume::Place;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::audience::{Audience, Client};
use super::change::{self, CHANGE_TIMEOUT, Change, conflict};
use super::extract::{Path, Query};
use super::files::{self, DataPath};
use super::kind::{self, Edit, Kind, Wish};
use super::resources::{self, Shown};
use super::selection::Selection;
use super::subject::Subject;
use super::{ApiError, ApiResult, Code};
use crate::buckets::{is_declared, with_directory};
use crate::model::buckets::{BucketAction, BucketError, BucketState, Outcome, diagnose};
use crate::model::{Appliance, Owner, Resource, rights};

/// Claimed from before a creation touches its directory until it is saved, so that no two share one.
const CREATION_CLAIM: &str = "the creation of a bucket";

#[derive(Serialize, ToSchema)]
pub struct BucketStatus {
    name: BucketName,
    owner: Owner,
    path: String,
    /// `opening`, `online`, `offline` or `deleting`.
    #[schema(value_type = String)]
    state: BucketState,
    /// Why it is offline, or what is wrong although it is online.
    reason: Option<String>,
    /// What to do about that.
    cure: Option<String>,
    /// Those that have rights in it. Their names are withheld without a token.
    access_keys: Vec<String>,
    labels: Labels,
}

pub fn all(appliance: &Appliance, audience: Audience) -> Vec<BucketStatus> {
    appliance.config.buckets.iter().map(|bucket| describe(appliance, bucket, audience)).collect()
}

fn describe(appliance: &Appliance, bucket: &Bucket, audience: Audience) -> BucketStatus {
    let fault = appliance.objects.bucket_fault(bucket);
    let keys = appliance.config.access_keys.iter().filter(|key| key.buckets.contains_key(&bucket.name));
    BucketStatus {
        name: bucket.name.clone(),
        owner: bucket.owner(&appliance.file),
        path: bucket.path.display().to_string(),
        state: appliance.objects.state(bucket),
        reason: fault.map(|fault| fault.cause.clone()),
        cure: fault.map(|fault| fault.cure.clone()),
        access_keys: keys.map(|key| audience.name_of(Client::AccessKey, key.id.as_str()).to_owned()).collect(),
        labels: bucket.labels.clone(),
    }
}

/// `None` once it has left the config.
fn state(appliance: &Appliance, bucket: &Bucket) -> Option<BucketState> {
    is_declared(&appliance.config, bucket).then(|| appliance.objects.state(bucket))
}

impl Kind for Bucket {
    type Status = BucketStatus;
    const NOUN: &str = "bucket";
    const CREATION: &str = "Make a bucket in a directory that is absent or empty, or serve an existing one";
    const CHANGE: &str = "Set a bucket's labels";
    const READ_ONLY: &[&str] = &["owner", "state", "reason", "cure", "access_keys"];
    const CHANGEABLE: Option<&[&str]> = Some(&["labels"]);
    const HAS_STEPS: bool = true;
    const TAKES_EXISTING: bool = true;

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config(appliance, name)
    }

    fn identity(&self, appliance: &Appliance) -> Value {
        json!({ "identity": appliance.state.buckets.get(&self.path) })
    }

    fn show(appliance: &Appliance, name: &str, audience: Audience) -> ApiResult<BucketStatus> {
        change::find(appliance, name).map(|bucket| describe(appliance, bucket, audience))
    }

    fn list(appliance: &Appliance, audience: Audience, selection: &Selection) -> Vec<BucketStatus> {
        selection.among(all(appliance, audience), |bucket| &bucket.labels)
    }

    fn complete(self, appliance: &Appliance, old: Option<&Self>, _: &Wish) -> ApiResult<Self> {
        let same = old.filter(|old| files::is_same(&appliance.config, Some(&self.path), Some(&old.path)));
        Ok(Self { path: same.map_or(self.path, |old| old.path.clone()), ..self })
    }

    fn save(appliance: &mut Appliance, Edit { old, new, .. }: &Edit<Self>) -> ApiResult<()> {
        match old {
            Some(_) => change::put(appliance, new.clone(), appliance.state.clone()),
            None => Ok(()),
        }
    }

    async fn finish(change: &Change, Edit { old, new, wish }: Edit<Self>) -> ApiResult<bool> {
        let name = new.id();
        if old.is_none() {
            change.alone(CREATION_CLAIM, create(change, new, &wish)).await?;
        }
        Ok(Self::settle(change, &name).await)
    }

    async fn settle(change: &Change, name: &str) -> bool {
        let name = name.to_owned();
        let has_opened = move |it: &mut Appliance| {
            Self::find(&it.config, &name)
                .is_none_or(|bucket| it.objects.state(bucket) != BucketState::Opening)
        };
        change.until(has_opened).await
    }
}

/// The directory is made ready first, and counts as empty until the one save that decides the creation.
async fn create(change: &Change, mut bucket: Bucket, wish: &Wish) -> ApiResult<()> {
    let (is_existing, is_answer) = (wish.existing, wish.is_answer());
    let validate = move |appliance: &mut Appliance| {
        change::require_new(appliance, &bucket)?;
        let place = DataPath::new(&appliance.config, &bucket.path)?;
        bucket.path = place.path.clone();
        if files::is_own(appliance, &bucket.path) {
            return Err(ApiError::invalid("path", "that is the appliance's own directory"));
        }
        change::dry_run(appliance, bucket.clone()).map(|()| (bucket, place))
    };
    let (bucket, place) = change.call(validate).await?;
    let (asked, saved) = (bucket.clone(), bucket.clone());
    let ready = move |place: Place| match prepare(&place, &asked, is_existing) {
        // An answer describes the bucket that is there.
        Err(error) if is_answer && error.code() == Code::Clash => Ok(prepare(&place, &asked, true)),
        outcome => Ok(outcome),
    };
    let prepared = place.with_place(ready).await?;
    let (id, purge) = prepared.map_err(|error| ApiError::invalid("path", error))??;
    let save = move |appliance: &mut Appliance| {
        change::require_new(appliance, &saved)?;
        let mut next = appliance.state.clone();
        rights::revoke(&mut next.made, &saved.name);
        next.buckets.insert(saved.path.clone(), id);
        change::put(appliance, saved, next)
    };
    let outcome = change.call(save).await;
    if let (Err(_), Some(purge)) = (&outcome, purge) {
        let name = bucket.path.file_name().unwrap_or_default().to_owned();
        _ = place.with_place(move |_| Ok(purge.erase().and_then(|()| purge.remove(&name)))).await;
    }
    outcome
}

fn prepare(place: &Place, bucket: &Bucket, is_existing: bool) -> ApiResult<(Uuid, Option<Purge>)> {
    let prepared = with_directory(place, !is_existing, |directory| match is_existing {
        true => store::Bucket::identify(directory, &bucket.path).map(|id| (id, None)),
        false => store::Bucket::prepare(directory).map(|(id, purge)| (id, Some(purge))),
    });
    prepared.map_err(|error| match error {
        BucketError::Store(StoreError::Exists) => {
            ApiError::refused(Code::Clash, diagnose(&error, bucket)).at("path")
        }
        BucketError::Store(StoreError::Absent) => ApiError::invalid("path", diagnose(&error, bucket)),
        // The other cures are for a bucket that is served.
        error => ApiError::invalid("path", error),
    })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Deletion {
    /// Delete its objects and its directory too.
    #[serde(default)]
    delete_objects: bool,
}

/// Stop serving a bucket. Its directory and objects stay, unless asked
#[utoipa::path(delete, path = "/api/v1/buckets/{name}", params(("name" = BucketName, Path), Deletion),
    responses((status = NO_CONTENT)))]
pub async fn delete_bucket(
    change: Change,
    Path(name): Path<String>,
    Query(asked): Query<Deletion>,
) -> ApiResult<StatusCode> {
    let (subject, record) = (Bucket::subject(&name), change.record.clone());
    let own = move |appliance: &Appliance| {
        let bucket: Bucket = change::own(appliance, &name)?;
        let keys = appliance.config.access_keys.iter().filter(|key| key.buckets.contains_key(&bucket.name));
        keys.for_each(|key| record.watch(appliance, AccessKey::subject(key.id.as_str())));
        Ok::<_, ApiError>(bucket)
    };
    if !asked.delete_objects {
        let delete = move |appliance: &mut Appliance| {
            let bucket = own(appliance)?;
            if appliance.objects.state(&bucket) == BucketState::Deleting
                && appliance.objects.bucket_fault(&bucket).is_none()
            {
                return Err(ApiError::refused(Code::Busy, "the bucket is being deleted, with its objects"));
            }
            Ok(appliance.remove_bucket(&bucket.name)?)
        };
        return change.decide(subject, delete).await.map(|()| StatusCode::NO_CONTENT);
    }
    let (bucket, outcome) = command(&change, subject, BucketAction::Purge, own).await?;
    match (outcome, change.call(move |appliance| state(appliance, &bucket)).await) {
        (Some(Ok(())), _) => Ok(StatusCode::NO_CONTENT),
        (None, None | Some(BucketState::Deleting)) => Ok(StatusCode::ACCEPTED),
        (None, _) => Err(unanswered()),
        (Some(Err(fault)), None | Some(BucketState::Deleting)) => {
            Err(ApiError::internal(fault).despite("the deletion has begun"))
        }
        (Some(Err(Diagnosis { cause, .. })), _) => {
            let cause =
                format!("nothing is deleted: {cause}; without --delete-objects the bucket can be dropped");
            Err(ApiError::refused(Code::Offline, cause).at("delete_objects"))
        }
    }
}

/// Serve an offline bucket's directory as it is now: with an older index, another bucket, or none
#[utoipa::path(post, path = "/api/v1/buckets/{name}/accept", params(("name" = BucketName, Path)),
    responses((status = OK, body = BucketStatus)))]
pub async fn accept_bucket(change: Change, Path(name): Path<String>) -> ApiResult<Shown<Bucket>> {
    let subject = Bucket::subject(&name);
    let find_offline = move |appliance: &Appliance| {
        let bucket: &Bucket = change::find(appliance, &name)?;
        let is_offline = appliance.objects.state(bucket) == BucketState::Offline;
        is_offline.then(|| bucket.clone()).ok_or_else(|| conflict("the bucket is not offline"))
    };
    let (bucket, outcome) = command(&change, subject, BucketAction::Accept, find_offline).await?;
    outcome.ok_or_else(unanswered)?.map_err(|fault| ApiError::refused(Code::Offline, fault))?;
    resources::answer(&change.appliance, bucket.id(), StatusCode::OK).await
}

/// For the bucket that `find` gives. There is no outcome if the time ran out first.
async fn command(
    change: &Change,
    subject: Subject,
    action: BucketAction,
    find: impl FnOnce(&Appliance) -> ApiResult<Bucket> + Send + 'static,
) -> ApiResult<(Bucket, Option<Outcome>)> {
    let submit = move |appliance: &mut Appliance| {
        let bucket = find(appliance)?;
        let busy = || ApiError::refused(Code::Busy, "another change to this bucket is under way");
        Ok((appliance.objects.command(&bucket, action).ok_or_else(busy)?, bucket))
    };
    let (answer, bucket) = change.decide(subject, submit).await?;
    let outcome = timeout(CHANGE_TIMEOUT, answer).await.ok().and_then(Result::ok);
    change.observe().await;
    Ok((bucket, outcome))
}

fn unanswered() -> ApiError {
    ApiError::unavailable("the bucket's disk has not answered; see its status")
}
