//! `/api/v1/listeners`

use axum::http::StatusCode;
use rocewell_boundary::ListenerState;
use rocewell_config::{Labels, Listener, Name, Protocol, Tls};
use serde::Serialize;
use utoipa::ToSchema;

use super::audience::Audience;
use super::change::{self, Change};
use super::chosen::Chosen;
use super::extract::{Fields, Path, from_fields};
use super::kind::{self, Edit, Kind, Wish};
use super::selection::Selection;
use super::{ApiError, ApiResult, Code, files};
use crate::certificates::Certificate;
use crate::model::{Appliance, Owner, Resource};

/// It also has the other fields of a `Listener`, as they were set.
#[derive(Serialize, ToSchema)]
pub struct ListenerStatus {
    name: Name,
    owner: Owner,
    protocol: Protocol,
    address: String,
    discovery_only: bool,
    tls: Tls,
    /// Those in use.
    cores: Vec<usize>,
    /// `opening`, `pending` or `listening`.
    state: &'static str,
    /// The one in use.
    provider: Option<String>,
    /// Why it is pending, or why it has this provider.
    reason: Option<String>,
    labels: Labels,
    chosen: Chosen,
    #[serde(flatten)]
    #[schema(value_type = std::collections::BTreeMap<String, Value>)]
    settings: Fields,
}

pub fn all(appliance: &Appliance) -> Vec<ListenerStatus> {
    appliance.config.listeners.iter().map(|listener| describe(appliance, listener)).collect()
}

fn describe(appliance: &Appliance, listener: &Listener) -> ListenerStatus {
    let name = listener.name();
    let entry =
        appliance.listeners.iter().find(|entry| entry.name == name).expect("each listener has an entry");
    let (state, provider, reason) = match entry.state.clone() {
        ListenerState::Opening => ("opening", None, None),
        ListenerState::Pending { reason } => ("pending", None, Some(reason)),
        ListenerState::Listening { provider, reason, .. } => ("listening", Some(provider), Some(reason)),
    };
    let cores = match listener.protocol {
        Protocol::S3 if listener.rdma_ip().is_none() => Vec::new(),
        _ => entry.cores.clone(),
    };
    let mut settings = change::fields_of(listener);
    let chosen = Chosen::default().with("cores", &cores, settings.remove("cores")).with(
        "provider",
        &provider,
        settings.remove("provider"),
    );
    let shown = ["name", "protocol", "address", "discovery_only", "tls", "labels"];
    settings.retain(|field, _| !shown.contains(&field.as_str()));
    ListenerStatus {
        name,
        owner: listener.owner(&appliance.file),
        protocol: listener.protocol,
        address: listener.address.to_string(),
        discovery_only: listener.discovery_only,
        tls: listener.tls,
        cores,
        state,
        provider,
        reason,
        labels: listener.labels.clone(),
        chosen,
        settings,
    }
}

impl Kind for Listener {
    type Status = ListenerStatus;
    const NOUN: &str = "listener";
    const CREATION: &str = "Create a listener. It is pending until the machine has its address";
    const CHANGE: &str = "Change a listener";
    const READ_ONLY: &[&str] = &["owner", "state", "reason"];

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config::<Self>(appliance, name).map(|(listener, owner)| (listener.named(), owner))
    }

    fn show(appliance: &Appliance, name: &str, _: Audience) -> ApiResult<ListenerStatus> {
        Ok(describe(appliance, change::find(appliance, name)?))
    }

    fn list(appliance: &Appliance, _: Audience, selection: &Selection) -> Vec<ListenerStatus> {
        selection.among(all(appliance), |listener| &listener.labels)
    }

    fn parse(fields: Fields) -> ApiResult<Self> {
        from_fields(fields).map(Self::named)
    }

    /// To spell out a default must not reopen it.
    fn complete(self, _: &Appliance, old: Option<&Self>, _: &Wish) -> ApiResult<Self> {
        let Some(old) = old else { return Ok(self) };
        let (mut fields, before) = (change::fields_of(&self), change::fields_of(old));
        for (field, is_same) in [
            ("provider", self.provider() == old.provider()),
            ("rdma", self.rdma_ip() == old.rdma_ip()),
            ("relaxed_ordering", self.relaxed_ordering() == old.relaxed_ordering()),
            ("shared_receives", self.shared_receives() == old.shared_receives()),
            ("send_with_invalidate", self.send_with_invalidate() == old.send_with_invalidate()),
        ] {
            if is_same && self.protocol == old.protocol {
                fields[field] = before[field].clone();
            }
        }
        from_fields(fields)
    }

    fn key(&self) -> String {
        self.id()
    }

    fn save(appliance: &mut Appliance, Edit { old, new, .. }: &Edit<Self>) -> ApiResult<()> {
        if let Some((chain, key)) = new.tls_files()
            && old.as_ref().and_then(Self::tls_files) != Some((chain, key))
        {
            change::dry_run(appliance, new.clone().named())?;
            files::require_tls_file(appliance, "tls_cert_file", chain)?;
            files::require_tls_file(appliance, "tls_key_file", key)?;
            Certificate::read(chain, key).map_err(|error| ApiError::invalid(error.field(), &error))?;
        }
        change::put(appliance, new.clone().named(), appliance.state.clone())
    }

    /// Until it is listening or pending.
    async fn settle(change: &Change, name: &str) -> bool {
        let name = name.to_owned();
        let has_opened = move |it: &mut Appliance| {
            !it.listeners
                .iter()
                .any(|entry| entry.name.as_str() == name && entry.state == ListenerState::Opening)
        };
        change.settle().await && change.until(has_opened).await
    }
}

/// Delete a listener that no export names. Its connections are cut before the reply
#[utoipa::path(delete, path = "/api/v1/listeners/{name}", params(("name" = Name, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_listener(change: Change, Path(name): Path<String>) -> ApiResult<StatusCode> {
    let subject = Listener::subject(&name);
    let remove = move |appliance: &mut Appliance| {
        let listener: Listener = change::own(appliance, &name)?;
        let mut exports = appliance.config.exports.iter();
        if let Some(export) = exports.find(|export| export.listeners.is_some() && export.is_on(&listener)) {
            let cause = format!("export \"{}\" names the listener; take it out of that first", export.name);
            return Err(ApiError::refused(Code::InUse, cause));
        }
        appliance.remove::<Listener>(&name, appliance.state.clone()).map_err(ApiError::from)
    };
    change.decide(subject, remove).await?;
    Ok(change::status(change.settle().await, StatusCode::NO_CONTENT))
}
