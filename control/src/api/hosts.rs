//! `/api/v1/hosts`: those that are declared, and those that exports list.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use rocewell_config::{Export, Host, Hosts, Labels, Name, Nqn, TlsKeyDerivation};
use serde::Serialize;
use utoipa::ToSchema;

use super::audience::{Audience, Client};
use super::change::{self, Change};
use super::extract::Path;
use super::kind::{self, Edit, Kind, Wish};
use super::selection::Selection;
use super::{ApiError, ApiResult, Code, config, connections};
use crate::model::{Appliance, Owner, Resource};

#[derive(Serialize, ToSchema)]
pub struct HostStatus {
    /// Withheld without the admin token.
    nqn: String,
    /// `file` if the config file declares it, or lists it in an export.
    owner: Owner,
    /// `none`, `one-way` if it has a `secret`, or `two-way` with a `controller_secret` too.
    authentication: &'static str,
    /// Whether it has a `tls_key`, and so must use TLS.
    tls_required: bool,
    tls_key_derivation: TlsKeyDerivation,
    /// The exports that list it.
    exports: Vec<Name>,
    connections: usize,
    labels: Labels,
}

fn authentication(host: &Host) -> &'static str {
    match (&host.secret, &host.controller_secret) {
        (None, _) => "none",
        (Some(_), None) => "one-way",
        (Some(_), Some(_)) => "two-way",
    }
}

/// All of them, or `only` one.
fn all<'a>(appliance: &'a Appliance, only: Option<&str>) -> BTreeMap<&'a str, HostStatus> {
    let Appliance { config, file, .. } = appliance;
    let is_wanted = |nqn: &Nqn| only.is_none_or(|only| only == nqn.as_str());
    let declared = config.hosts.iter().filter(|host| is_wanted(&host.nqn));
    let declared = declared.map(|host| (&host.nqn, host.owner(file), Some(host), None));
    let listed =
        config.exports.iter().filter(|it| it.hosts.listed().iter().any(is_wanted)).flat_map(|export| {
            let (owner, listed) =
                (export.owner(file), export.hosts.listed().iter().filter(|nqn| is_wanted(nqn)));
            listed.map(move |nqn| (nqn, owner, None, Some(export.name.clone())))
        });
    let mut hosts = BTreeMap::new();
    for (nqn, owner, declared, export) in declared.chain(listed) {
        let host = hosts.entry(nqn.as_str()).or_insert_with(|| HostStatus {
            nqn: nqn.to_string(),
            owner,
            authentication: declared.map_or("none", authentication),
            tls_required: declared.is_some_and(|host| host.tls_key.is_some()),
            tls_key_derivation: declared.map(|host| host.tls_key_derivation).unwrap_or_default(),
            exports: Vec::new(),
            connections: 0,
            labels: declared.map(|host| host.labels.clone()).unwrap_or_default(),
        });
        host.exports.extend(export);
        if owner == Owner::File {
            host.owner = owner;
        }
    }
    for nqn in appliance.connections.views().filter_map(|view| view.host.as_deref()) {
        hosts.get_mut(nqn).into_iter().for_each(|host| host.connections += 1);
    }
    hosts
}

fn find(appliance: &Appliance, nqn: &str) -> ApiResult<HostStatus> {
    all(appliance, Some(nqn))
        .remove(nqn)
        .ok_or_else(|| ApiError::not_found(format!("there is no host {nqn:?}")))
}

impl Kind for Host {
    type Status = HostStatus;
    const NOUN: &str = "host";
    const KEY: &str = "nqn";
    const CREATION: &str = "Declare a host. That admits it to no export";
    const CHANGE: &str = "Change a host's keys or its labels. A null removes a key";
    const READ_ONLY: &[&str] = &["owner", "authentication", "tls_required", "exports", "connections"];
    const KEPT: &[&str] = &[
        "secret",
        "controller_secret",
        "tls_key",
        "tls_key_derivation",
        "secret_file",
        "controller_secret_file",
        "tls_key_file",
    ];

    /// One that an export only lists can still be given keys, even if that export is the config file's.
    fn stated(appliance: &Appliance, nqn: &str) -> ApiResult<(Self, Owner)> {
        kind::of_config(appliance, nqn).or_else(|_| {
            let listed = find(appliance, nqn)?.nqn.parse().expect("it is the text of an NQN");
            Ok((Self::new(listed), Owner::Api))
        })
    }

    fn is_implied(appliance: &Appliance, nqn: &str) -> bool {
        Self::find(&appliance.config, nqn).is_none()
    }

    fn show(appliance: &Appliance, nqn: &str, audience: Audience) -> ApiResult<HostStatus> {
        audience.may_look_up(Client::Host)?;
        find(appliance, nqn)
    }

    fn list(appliance: &Appliance, audience: Audience, selection: &Selection) -> Vec<HostStatus> {
        let shown = |(nqn, host): (&str, _)| HostStatus { nqn: audience.name(nqn).to_owned(), ..host };
        selection.among(all(appliance, None).into_iter().map(shown).collect(), |host| &host.labels)
    }

    /// An answer has no keys, and to make a host from it would let anybody in under that host's name.
    fn complete(self, _: &Appliance, _: Option<&Self>, wish: &Wish) -> ApiResult<Self> {
        let shown = wish.answered.get("authentication").and_then(|it| it.as_str()).unwrap_or_default();
        let authentication = format!("authentication is {shown}");
        let has_tls = wish.answered.get("tls_required").is_some_and(|it| *it == true);
        let needs = [
            ("secret", shown.ends_with("-way") && self.secret.is_none(), &*authentication),
            ("controller_secret", shown == "two-way" && self.controller_secret.is_none(), &authentication),
            ("tls_key", has_tls && self.tls_key.is_none(), "tls_required is true"),
        ];
        match needs.iter().find(|(field, is_lacking, _)| *is_lacking && !wish.has(field)) {
            Some((field, _, sign)) => {
                let cause = format!("{sign}, and no answer has the keys; give {field}, or null for none");
                Err(ApiError::invalid(field, cause))
            }
            None => Ok(self),
        }
    }

    fn save(appliance: &mut Appliance, Edit { old, new, .. }: &Edit<Self>) -> ApiResult<()> {
        let files = [
            ("secret_file", &new.secret_file),
            ("controller_secret_file", &new.controller_secret_file),
            ("tls_key_file", &new.tls_key_file),
        ];
        if let Some((field, _)) = files.iter().find(|(_, path)| path.is_some()) {
            return Err(ApiError::invalid(field, "only the config file may name one; give the key itself"));
        }
        change::put(appliance, new.clone(), appliance.state.clone())?;
        let keys = |host: &Self| (host.secret.clone(), host.controller_secret.clone(), host.tls_key.clone());
        if old.as_ref().map(keys) != Some(keys(new)) {
            config::discard_key_files(&appliance.config, new.nqn.as_str());
        }
        Ok(())
    }
}

/// Delete a host, and take it out of every export. All its connections are cut before the reply
#[utoipa::path(delete, path = "/api/v1/hosts/{nqn}", params(("nqn" = Nqn, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_host(change: Change, Path(nqn): Path<String>) -> ApiResult<StatusCode> {
    let (gone, record) = (nqn.clone(), change.record.clone());
    let remove = move |appliance: &mut Appliance| {
        let HostStatus { owner, exports, .. } = find(appliance, &gone)?;
        if owner == Owner::File {
            let cause = format!("the config file names host {gone:?}; edit the file and reload it");
            return Err(ApiError::refused(Code::Declared, cause));
        }
        exports.iter().for_each(|export| record.watch(appliance, Export::subject(export.as_str())));
        let mut next = appliance.state.clone();
        for export in next.made.exports.iter_mut().filter(|export| exports.contains(&export.name)) {
            if let Hosts::Only(hosts) = &mut export.hosts {
                hosts.retain(|host| host.as_str() != gone);
            }
        }
        appliance.remove::<Host>(&gone, next)?;
        config::discard_key_files(&appliance.config, &gone);
        Ok(())
    };
    change.decide(Host::subject(&nqn), remove).await?;
    let is_settled = change.settle().await;
    // Those to discovery, and to exports that admit any host.
    let rest = change.call(move |appliance| {
        let own = appliance.connections.views().filter(|view| view.host.as_ref() == Some(&nqn));
        own.map(|view| view.id).collect()
    });
    let is_cut_off = connections::close(&change, rest.await).await;
    Ok(change::status(is_settled && is_cut_off, StatusCode::NO_CONTENT))
}
