//! `/api/v1/access-keys`

use std::collections::BTreeMap;

use axum::http::StatusCode;
use rocewell_config::{Access, AccessKey, Bucket, Labels, Name, Target};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::audience::{Audience, Client};
use super::change::{self, Change};
use super::extract::{Path, Query};
use super::kind::{self, Edit, Kind, Wish};
use super::resources::{self, Shown};
use super::selection::Selection;
use super::{ApiError, ApiResult, Code, plan};
use crate::model::{Appliance, Owner, Resource, secrets};

#[derive(Serialize, ToSchema)]
pub struct AccessKeyStatus {
    /// Withheld without a token.
    id: String,
    owner: Owner,
    #[schema(value_type = BTreeMap<String, Access>)]
    buckets: BTreeMap<Target, Access>,
    /// As it was set. The default is 100.
    max_buckets: Option<u32>,
    /// In bytes, for each bucket that it makes by S3.
    bucket_quota: Option<u64>,
    /// Why it cannot be used, if that is so.
    reason: Option<String>,
    labels: Labels,
    /// Only in the reply that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

fn describe(appliance: &Appliance, key: &AccessKey, audience: Audience) -> AccessKeyStatus {
    AccessKeyStatus {
        id: audience.name_of(Client::AccessKey, key.id.as_str()).to_owned(),
        owner: key.owner(&appliance.file),
        buckets: key.buckets.clone(),
        max_buckets: key.max_buckets,
        bucket_quota: key.bucket_quota.map(|quota| quota.0),
        reason: appliance.objects.fault(key).map(|fault| audience.message(fault)),
        labels: key.labels.clone(),
        secret: None,
    }
}

/// The rules never see a bucket that does not exist: it is dropped from the API's keys before them.
fn check(appliance: &Appliance, key: &AccessKey) -> ApiResult<()> {
    if key.secret_file.is_some() {
        let cause = "only the config file may name one; the API makes a secret";
        return Err(ApiError::invalid("secret_file", cause));
    }
    match key.needed_buckets().find(|name| Bucket::find(&appliance.config, name.as_str()).is_none()) {
        Some(name) => Err(ApiError::invalid("buckets", format!("there is no bucket named \"{name}\""))),
        None => Ok(()),
    }
}

impl Kind for AccessKey {
    type Status = AccessKeyStatus;
    const NOUN: &str = "access_key";
    const KEY: &str = "id";
    const CREATION: &str = "Create an access key. Only this reply holds its secret";
    const CHANGE: &str =
        "Change a key's rights, its limits or its labels. The rights hold from the next request";
    const READ_ONLY: &[&str] = &["owner", "reason", "secret"];
    const KEPT: &[&str] = &["secret_file"];

    fn stated(appliance: &Appliance, id: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config(appliance, id)
    }

    fn has_suspended_rights(&self, appliance: &Appliance) -> bool {
        appliance.state.made.access_keys.each().any(|saved| saved.id == self.id && saved != self)
    }

    /// Only a secret that the API has made is sure to be too long to be guessed from an ETag.
    fn identity(&self, appliance: &Appliance) -> Value {
        json!({ "secret": self.secret_file.is_none().then(|| appliance.objects.secret(&appliance.config, self)) })
    }

    fn show(appliance: &Appliance, id: &str, audience: Audience) -> ApiResult<AccessKeyStatus> {
        audience.may_look_up(Client::AccessKey)?;
        Ok(describe(appliance, change::find(appliance, id)?, audience))
    }

    fn show_new(appliance: &Appliance, id: &str) -> ApiResult<AccessKeyStatus> {
        let key: &Self = change::find(appliance, id)?;
        let secret = secrets::read(&appliance.config, key).map_err(ApiError::internal)?;
        Ok(AccessKeyStatus { secret: Some(secret), ..describe(appliance, key, Audience::Operator) })
    }

    fn list(appliance: &Appliance, audience: Audience, selection: &Selection) -> Vec<AccessKeyStatus> {
        let wanted = appliance.config.access_keys.iter().filter(|key| selection.admits(&key.labels));
        wanted.map(|key| describe(appliance, key, audience)).collect()
    }

    /// A client that gives a secret counts on the key having it.
    fn complete(self, appliance: &Appliance, old: Option<&Self>, wish: &Wish) -> ApiResult<Self> {
        match (wish.answered.get("secret").filter(|given| !given.is_null()), old) {
            (Some(_), None) => Err(ApiError::invalid("secret", "leave it out; the API makes a secret")),
            (Some(given), Some(old))
                if !secrets::read(&appliance.config, old).is_ok_and(|secret| *given == secret) =>
            {
                Err(ApiError::refused(Code::Clash, "the key has another secret, which cannot change")
                    .at("secret"))
            }
            _ => Ok(self),
        }
    }

    fn save(appliance: &mut Appliance, Edit { old, new, .. }: &Edit<Self>) -> ApiResult<()> {
        check(appliance, new)?;
        if old.is_some() {
            return change::put(appliance, new.clone(), appliance.state.clone());
        }
        secrets::make(&appliance.config, new).map_err(ApiError::internal)?;
        change::put(appliance, new.clone(), appliance.state.clone())
            .inspect_err(|_| secrets::discard(&appliance.config, new))
    }

    /// Control itself checks requests, so the dataplane has no part in it.
    async fn settle(_: &Change, _: &str) -> bool {
        true
    }
}

/// Delete an access key. No later request is accepted with it, a presigned one included
#[utoipa::path(delete, path = "/api/v1/access-keys/{id}", params(("id" = Name, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_access_key(change: Change, Path(id): Path<String>) -> ApiResult<StatusCode> {
    let subject = AccessKey::subject(&id);
    let remove = move |appliance: &mut Appliance| {
        let key: AccessKey = change::own(appliance, &id)?;
        appliance.remove::<AccessKey>(&id, appliance.state.clone())?;
        secrets::discard(&appliance.config, &key);
        Ok(StatusCode::NO_CONTENT)
    };
    change.decide(subject, remove).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    #[param(inline)]
    access: Access,
}

/// Give a key one right, or change it. The target is a bucket, a pattern or a prefix, with its slashes escaped
#[utoipa::path(put, path = "/api/v1/access-keys/{id}/buckets/{target}",
    params(("id" = Name, Path), ("target" = inline(Target), Path), Grant), responses((status = OK, body = AccessKeyStatus)))]
pub async fn add_right(
    change: Change,
    Path((id, target)): Path<(String, Target)>,
    Query(Grant { access }): Query<Grant>,
) -> ApiResult<Shown<AccessKey>> {
    edit(change, id, move |key| {
        key.buckets.insert(target.clone(), access);
        Ok(())
    })
    .await
}

/// Take one right from a key. That holds from the next request
#[utoipa::path(delete, path = "/api/v1/access-keys/{id}/buckets/{target}",
    params(("id" = Name, Path), ("target" = inline(Target), Path)), responses((status = OK, body = AccessKeyStatus)))]
pub async fn remove_right(
    change: Change,
    Path((id, target)): Path<(String, Target)>,
) -> ApiResult<Shown<AccessKey>> {
    let absent = |target: &Target| ApiError::not_found(format!("the key has no right for \"{target}\""));
    resources::carry_out(change, id, move |appliance, id| {
        // One whose bucket has left is not shown, and would hold again if that returned.
        let mut saved = appliance.state.made.access_keys.each();
        let is_saved = saved.any(|key| key.id.as_str() == id && key.buckets.contains_key(&target));
        let remove = |key: &mut AccessKey| {
            (key.buckets.remove(&target).is_some() || is_saved).then_some(()).ok_or_else(|| absent(&target))
        };
        plan::part(appliance, id, remove)
    })
    .await
}

async fn edit(
    change: Change,
    id: String,
    edit: impl Fn(&mut AccessKey) -> ApiResult<()> + Send + Sync + 'static,
) -> ApiResult<Shown<AccessKey>> {
    resources::carry_out(change, id, move |appliance, id| plan::part(appliance, id, &edit)).await
}
