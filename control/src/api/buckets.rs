//! `/api/v1/buckets`

pub mod by_s3;
mod creation;
pub mod deletion;

use axum::http::StatusCode;
use rocewell_config::{Bucket, BucketName, Labels, Layout, Name};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use utoipa::ToSchema;

use self::creation::Manner;
use super::audience::{Audience, Client};
use super::change::{self, CHANGE_TIMEOUT, Change, conflict};
use super::extract::Path;
use super::kind::{self, Edit, Kind, Wish};
use super::resources::{self, Shown};
use super::selection::Selection;
use super::subject::Subject;
use super::{ApiError, ApiResult, Code, files};
use crate::model::buckets::{BucketAction, BucketState, CommandError, Outcome};
use crate::model::{Appliance, Owner, Resource};

#[derive(Serialize, ToSchema)]
pub struct BucketStatus {
    name: BucketName,
    owner: Owner,
    path: String,
    layout: Layout,
    /// In bytes.
    quota: Option<u64>,
    /// This and the next three are null unless it is online.
    objects: Option<u64>,
    bytes: Option<u64>,
    /// Multipart uploads that are neither completed nor aborted.
    uploads: Option<u64>,
    upload_bytes: Option<u64>,
    /// The access key that made it by S3. Its name is withheld without a token.
    created_by: Option<String>,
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
    let keys = appliance.config.access_keys.iter().filter(|key| key.access_to(&bucket.name).is_some());
    let usage = appliance.objects.catalog.usage(bucket.name.as_str());
    let name_of = |key: &Name| audience.name_of(Client::AccessKey, key.as_str()).to_owned();
    BucketStatus {
        name: bucket.name.clone(),
        owner: bucket.owner(&appliance.file),
        path: bucket.path.display().to_string(),
        layout: bucket.layout,
        quota: bucket.quota.map(|quota| quota.0),
        objects: usage.map(|usage| usage.objects),
        bytes: usage.map(|usage| usage.bytes),
        uploads: usage.map(|usage| usage.uploads),
        upload_bytes: usage.map(|usage| usage.upload_bytes),
        created_by: appliance.state.bucket_creators.get(&bucket.name).map(name_of),
        state: appliance.objects.state(bucket),
        reason: fault.map(|fault| fault.cause.clone()),
        cure: fault.map(|fault| fault.cure.clone()),
        access_keys: keys.map(|key| name_of(&key.id)).collect(),
        labels: bucket.labels.clone(),
    }
}

impl Kind for Bucket {
    type Status = BucketStatus;
    const NOUN: &str = "bucket";
    const CREATION: &str =
        "Make a bucket in a directory that is absent or empty, or serve an existing one or a tree of files";
    const CHANGE: &str = "Set a bucket's quota or its labels";
    const READ_ONLY: &[&str] = &[
        "owner",
        "state",
        "reason",
        "cure",
        "access_keys",
        "objects",
        "bytes",
        "uploads",
        "upload_bytes",
        "created_by",
    ];
    const CHANGEABLE: Option<&[&str]> = Some(&["quota", "labels"]);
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
            let manner = match (wish.existing, wish.is_answer()) {
                (true, _) => Manner::Existing,
                (false, true) => Manner::Either,
                (false, false) => Manner::New,
            };
            creation::create(change, new, manner).await.map_err(|failure| failure.error)?;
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
    if let Err(CommandError::Fault(fault)) = outcome.ok_or_else(unanswered)? {
        return Err(ApiError::refused(Code::Offline, fault));
    }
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
