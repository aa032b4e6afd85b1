//! `/api/v1/exports`

use std::collections::{BTreeSet, HashMap, HashSet};

use axum::http::StatusCode;
use rocewell_config::{Export, Hosts, Labels, Listener, Model, Name, Namespace, Nqn, Serial};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::audience::Audience;
use super::change::{self, Change, conflict};
use super::chosen::Chosen;
use super::extract::{Path, Query};
use super::kind::{self, Edit, Kind, Wish};
use super::resources::{self, Shown};
use super::selection::Selection;
use super::{ApiError, ApiResult, plan};
use crate::model::{Appliance, Owner, Resource};

type Answer = ApiResult<Shown<Export>>;

#[derive(Serialize, ToSchema)]
pub struct ExportStatus {
    name: Name,
    owner: Owner,
    nqn: Nqn,
    serial: Serial,
    /// Present if hosts see another than `Rocewell`.
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<Model>,
    /// Each with its NSID.
    volumes: Vec<Namespace>,
    listeners: Vec<Name>,
    /// `"any"`, or a list of names, which are withheld without the admin token.
    hosts: Value,
    labels: Labels,
    chosen: Chosen,
}

pub fn all(appliance: &Appliance, audience: Audience) -> Vec<ExportStatus> {
    appliance.config.exports.iter().map(|export| describe(appliance, export, audience)).collect()
}

fn describe(appliance: &Appliance, export: &Export, audience: Audience) -> ExportStatus {
    let saved = &appliance.state.exports[&export.name];
    let namespace = |each: &Namespace| Namespace { nsid: Some(saved.nsids[&each.name]), ..each.clone() };
    let listeners = appliance.listeners.iter().filter(|entry| export.is_on(&entry.config));
    let listeners = Vec::from_iter(listeners.map(|entry| entry.name.clone()));
    ExportStatus {
        chosen: Chosen::default()
            .with("nqn", export.nqn(), export.stated_nqn())
            .with("serial", &saved.serial, &export.serial)
            .with("listeners", &listeners, &export.listeners),
        labels: export.labels.clone(),
        name: export.name.clone(),
        owner: export.owner(&appliance.file),
        nqn: export.nqn(),
        serial: saved.serial.clone(),
        model: export.model.clone(),
        volumes: export.volumes.iter().map(namespace).collect(),
        listeners,
        hosts: match &export.hosts {
            Hosts::Only(hosts) => hosts.iter().map(|host| audience.name(host.as_str())).collect(),
            Hosts::Any => json!(Hosts::Any),
        },
    }
}

impl Kind for Export {
    type Status = ExportStatus;
    const NOUN: &str = "export";
    const CREATION: &str = "Create an export";
    const CHANGE: &str = "Change an export. Hosts that lose access are cut off before the reply";
    const READ_ONLY: &[&str] = &["owner"];
    const KEPT: &[&str] = &["model"];
    const NAMES_HOSTS: bool = true;

    fn stated(appliance: &Appliance, name: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config(appliance, name)
    }

    fn has_suspended_rights(&self, appliance: &Appliance) -> bool {
        appliance.state.made.exports.each().any(|saved| saved.name == self.name && saved != self)
    }

    fn identity(&self, appliance: &Appliance) -> Value {
        json!({ "serial": appliance.state.exports.get(&self.name).map(|saved| &saved.serial) })
    }

    fn show(appliance: &Appliance, name: &str, audience: Audience) -> ApiResult<ExportStatus> {
        Ok(describe(appliance, change::find(appliance, name)?, audience))
    }

    fn list(appliance: &Appliance, audience: Audience, selection: &Selection) -> Vec<ExportStatus> {
        selection.among(all(appliance, audience), |export| &export.labels)
    }

    /// Hosts know it by its NQN, its serial and its NSIDs, so those stay unless others are given.
    fn complete(mut self, appliance: &Appliance, old: Option<&Self>, _: &Wish) -> ApiResult<Self> {
        let Some((old, saved)) = old.zip(appliance.state.exports.get(&self.name)) else { return Ok(self) };
        if self.stated_nqn().is_none_or(|nqn| *nqn == old.nqn()) {
            self.state_nqn(old.stated_nqn().cloned());
        }
        self.serial = self.serial.filter(|serial| *serial != saved.serial).or(old.serial.clone());
        let earlier = HashMap::<_, _>::from_iter(old.volumes.iter().map(|each| (&each.name, each)));
        for Namespace { name, nsid, .. } in &mut self.volumes {
            let before = earlier.get(&*name);
            if let Some(before) =
                before.filter(|_| nsid.is_none() || nsid.as_ref() == saved.nsids.get(&*name))
            {
                *nsid = before.nsid;
            }
        }
        if are_alike(&self.volumes, &old.volumes, |each| (each.name.clone(), each.nsid, each.read_only)) {
            self.volumes.clone_from(&old.volumes);
        }
        if let (Hosts::Only(new), Hosts::Only(old)) = (&mut self.hosts, &old.hosts)
            && are_alike(new, old, Nqn::clone)
        {
            new.clone_from(old);
        }
        if let (Some(new), Some(old)) = (&mut self.listeners, &old.listeners)
            && are_alike(new, old, Name::clone)
        {
            new.clone_from(old);
        }
        Ok(self)
    }

    fn save(appliance: &mut Appliance, Edit { new, .. }: &Edit<Self>) -> ApiResult<()> {
        let listeners = Vec::from_iter(appliance.config.listeners.iter().map(Listener::name));
        let serving = appliance.config.export_listeners();
        let is_idle = |name: &Name| listeners.contains(name) && !serving.contains(name);
        if let Some(index) = new.listeners.iter().flatten().position(is_idle) {
            let cause = "that listener serves no export: it is discovery_only, or for s3";
            return Err(ApiError::invalid(format!("listeners[{index}]"), cause));
        }
        let volumes = new.volumes.iter().map(|each| &each.name);
        require_existing("volume", &appliance.config.volume_names(|_| true), volumes)?;
        require_existing("listener", &listeners.iter().collect(), new.listeners.iter().flatten())?;
        change::put(appliance, new.clone(), appliance.state.clone())
    }

    fn key(&self) -> String {
        self.id()
    }
}

/// Whether two lists differ only in their order.
fn are_alike<T, K: Ord>(one: &[T], other: &[T], key: impl Fn(&T) -> K) -> bool {
    one.len() == other.len()
        && BTreeSet::from_iter(one.iter().map(&key)) == BTreeSet::from_iter(other.iter().map(&key))
}

async fn edit(
    change: Change,
    name: String,
    edit: impl Fn(&mut Export) -> ApiResult<()> + Send + Sync + 'static,
) -> Answer {
    resources::carry_out(change, name, move |appliance, name| plan::part(appliance, name, &edit)).await
}

fn require_existing<'a>(
    kind: &str,
    existing: &HashSet<&Name>,
    names: impl Iterator<Item = &'a Name>,
) -> ApiResult<()> {
    let missing = names.enumerate().find(|(_, name)| !existing.contains(*name));
    let Some((index, name)) = missing else { return Ok(()) };
    Err(ApiError::invalid(format!("{kind}s[{index}]"), format!("there is no {kind} named \"{name}\"")))
}

/// Delete an export, and cut its hosts off. Its volumes stay
#[utoipa::path(delete, path = "/api/v1/exports/{name}", params(("name" = Name, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_export(change: Change, Path(name): Path<String>) -> ApiResult<StatusCode> {
    let subject = Export::subject(&name);
    let remove = move |appliance: &mut Appliance| {
        let mut next = appliance.state.clone();
        next.exports.remove(&change::own::<Export>(appliance, &name)?.name);
        appliance.remove::<Export>(&name, next).map_err(ApiError::from)
    };
    change.decide(subject, remove).await?;
    Ok(change::status(change.settle().await, StatusCode::NO_CONTENT))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    /// By default the NSID that it had before, or else the lowest free one.
    nsid: Option<u32>,
    /// Whether this export's hosts are kept from writing to it. By default as it is, and false for a new one.
    read_only: Option<bool>,
}

/// Add a volume to an export
#[utoipa::path(put, path = "/api/v1/exports/{name}/volumes/{volume}",
    params(("name" = Name, Path), ("volume" = Name, Path), Placement), responses((status = OK, body = ExportStatus)))]
pub async fn add_export_volume(
    change: Change,
    Path((name, volume)): Path<(String, Name)>,
    Query(Placement { nsid, read_only }): Query<Placement>,
) -> Answer {
    edit(change, name, move |export| {
        match export.volumes.iter_mut().find(|each| each.name == volume) {
            Some(present) => {
                present.nsid = nsid.or(present.nsid);
                present.read_only = read_only.unwrap_or(present.read_only);
            }
            None => {
                let read_only = read_only.unwrap_or_default();
                export.volumes.push(Namespace { name: volume.clone(), nsid, read_only });
            }
        }
        Ok(())
    })
    .await
}

/// Take a volume out of an export
#[utoipa::path(delete, path = "/api/v1/exports/{name}/volumes/{volume}",
    params(("name" = Name, Path), ("volume" = Name, Path)), responses((status = OK, body = ExportStatus)))]
pub async fn remove_export_volume(change: Change, Path((name, volume)): Path<(String, String)>) -> Answer {
    edit(change, name, move |export| take_out(&mut export.volumes, "volume", &volume, |it| it.name.as_str()))
        .await
}

/// Admit a host to an export
#[utoipa::path(put, path = "/api/v1/exports/{name}/hosts/{nqn}",
    params(("name" = Name, Path), ("nqn" = Nqn, Path)), responses((status = OK, body = ExportStatus)))]
pub async fn add_export_host(change: Change, Path((name, nqn)): Path<(String, Nqn)>) -> Answer {
    edit(change, name, move |export| {
        let hosts = host_list(export)?;
        if !hosts.contains(&nqn) {
            hosts.push(nqn.clone());
        }
        Ok(())
    })
    .await
}

/// Take a host out of an export. It is cut off before the reply
#[utoipa::path(delete, path = "/api/v1/exports/{name}/hosts/{nqn}",
    params(("name" = Name, Path), ("nqn" = Nqn, Path)), responses((status = OK, body = ExportStatus)))]
pub async fn remove_export_host(change: Change, Path((name, nqn)): Path<(String, String)>) -> Answer {
    edit(change, name, move |export| take_out(host_list(export)?, "host", &nqn, Nqn::as_str)).await
}

fn host_list(export: &mut Export) -> ApiResult<&mut Vec<Nqn>> {
    match &mut export.hosts {
        Hosts::Only(hosts) => Ok(hosts),
        Hosts::Any => Err(conflict("the export admits any host; set its hosts to a list first").at("hosts")),
    }
}

fn take_out<T>(list: &mut Vec<T>, kind: &str, id: &str, id_of: impl Fn(&T) -> &str) -> ApiResult<()> {
    match list.extract_if(.., |each| id_of(each) == id).count() {
        0 => Err(ApiError::not_found(format!("the export has no {kind} {id:?}"))),
        _ => Ok(()),
    }
}
