//! `/api/v1/events` and `/api/v1/disconnects`

use std::collections::HashSet;
use std::time::SystemTime;

use axum::Json;
use rocewell_boundary::{Caller, ConnectionView, Refusal, RefusalCode};
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::audience::{Audience, Client, Reader};
use super::extract::Query;
use crate::model::Appliance;
use crate::model::events::{Ended, Kind, Occurrence, Refused, cure};

/// What a peer said of itself, where it got so far.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = PeerNames)]
struct Names {
    /// Withheld without the admin token.
    host: Option<String>,
    /// So is this, unless it is an export's.
    subsystem: Option<String>,
    /// Withheld without a token.
    access_key: Option<String>,
    bucket: Option<String>,
}

impl Names {
    fn of(caller: Caller, audience: Audience) -> Self {
        let told = |client, name: Option<String>| name.map(|name| audience.name_of(client, &name).to_owned());
        match caller {
            Caller::Host { host, subsystem, .. } => {
                Self { host: told(Client::Host, host), subsystem, ..Self::default() }
            }
            Caller::Client { access_key, bucket, .. } => {
                Self { access_key: told(Client::AccessKey, access_key), bucket, ..Self::default() }
            }
            Caller::Admin => Self::default(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Event {
    /// The latest time that it happened.
    time: String,
    first_time: String,
    /// The same refusal from the same address is one event.
    count: u64,
    kind: Kind,
    /// As in a problem; or `control` or `appliance`.
    resource: String,
    cause: String,
    cure: Option<String>,
    /// A refusal's kind, such as `host-not-listed`.
    #[schema(value_type = Option<String>)]
    code: Option<RefusalCode>,
    /// Who was refused, or who asked for a change.
    peer: Option<String>,
    #[serde(flatten)]
    names: Names,
}

/// A connection that has ended, or a refusal.
#[derive(Serialize, ToSchema)]
pub struct Disconnect {
    time: String,
    /// Empty for the admin API, and for a port that has no listener.
    listener: String,
    peer: String,
    queue: Option<u16>,
    #[serde(flatten)]
    names: Names,
    reason: String,
    /// This and the cure are null unless it is a refusal.
    #[schema(value_type = Option<String>)]
    code: Option<RefusalCode>,
    cure: Option<&'static str>,
    /// The same refusal from the same address is one entry.
    count: u64,
}

fn text(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Like the audit record, the admin API's own need a token.
fn refusals_for(
    appliance: &Appliance,
    all: impl IntoIterator<Item = Refused>,
    audience: Audience,
) -> impl Iterator<Item = Refused> {
    let exports =
        HashSet::<String>::from_iter(appliance.config.exports.iter().map(|it| it.nqn().to_string()));
    let told =
        all.into_iter().filter(move |it| it.refusal.caller != Caller::Admin || audience != Audience::Anybody);
    told.map(move |mut refused| {
        refused.refusal.cause = audience.message(&refused.refusal.cause);
        // Any other may be a host's name in the wrong place.
        if let Caller::Host { subsystem: Some(name), .. } = &mut refused.refusal.caller
            && !exports.contains(name)
            && name != DISCOVERY_NQN
        {
            *name = audience.name(name).to_owned();
        }
        refused
    })
}

fn newest_first<T>(timed: impl Iterator<Item = (SystemTime, T)>) -> impl Iterator<Item = T> {
    let mut all = Vec::from_iter(timed);
    all.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    all.into_iter().map(|(_, each)| each)
}

impl Event {
    fn of_refusal(Refused { first_time, time, refusal }: Refused, audience: Audience) -> Self {
        let Refusal { code, cause, peer, caller, listener, count } = refusal;
        let resource = match caller {
            Caller::Admin => "admin".to_owned(),
            _ if listener.is_empty() => "listeners".to_owned(),
            _ => format!("listener {listener}"),
        };
        Self {
            time: text(time),
            first_time: text(first_time),
            count,
            kind: Kind::Refusal,
            resource,
            cause,
            cure: Some(cure(code).to_owned()),
            code: Some(code),
            peer: Some(peer.to_string()),
            names: Names::of(caller, audience),
        }
    }

    fn of(
        Occurrence { time, kind, mut resource, mut cause, cure, from }: Occurrence,
        audience: Audience,
    ) -> Self {
        if kind == Kind::Problem {
            audience.withhold_in_problem(&mut resource, &mut cause);
        } else if let Some(host) = resource.strip_prefix("host ") {
            let told = format!("host {}", audience.name(host));
            (cause, resource) = (cause.replace(&resource, &told), told);
        }
        let (time, first_time, names) = (text(time), text(time), Names::default());
        Self { time, first_time, count: 1, kind, resource, cause, cure, code: None, peer: from, names }
    }
}

impl Disconnect {
    fn of_refusal(Refused { time, refusal, .. }: Refused, audience: Audience) -> Self {
        let Refusal { code, cause, peer, caller, listener, count } = refusal;
        Self {
            time: text(time),
            listener,
            peer: peer.to_string(),
            queue: if let Caller::Host { queue, .. } = caller { queue } else { None },
            names: Names::of(caller, audience),
            reason: cause,
            code: Some(code),
            cure: Some(cure(code)),
            count,
        }
    }

    fn of(Ended { time, connection, reason }: Ended, audience: Audience) -> Self {
        let ConnectionView { protocol, listener, peer, queue, host, subsystem, .. } = connection;
        let host = host.map(|host| audience.name_of(protocol.into(), &host).to_owned());
        let access_key = host.clone().filter(|_| Client::from(protocol) == Client::AccessKey);
        Self {
            time: text(time),
            listener,
            peer: peer.to_string(),
            queue,
            names: Names { host, subsystem, access_key, bucket: None },
            reason: audience.message(&reason),
            code: None,
            cure: None,
            count: 1,
        }
    }
}

pub fn disconnects(appliance: &Appliance, audience: Audience) -> Vec<Disconnect> {
    let recent = appliance.events.recent();
    let ends = recent.ends.into_iter().map(|it| (it.time, Disconnect::of(it, audience)));
    let refusals = refusals_for(appliance, recent.refusals, audience)
        .map(|it| (it.time, Disconnect::of_refusal(it, audience)));
    newest_first(ends.chain(refusals)).collect()
}

/// List the latest refusals and disconnects, with their reasons, newest first
#[utoipa::path(get, path = "/api/v1/disconnects", tag = "connections", responses((status = OK, body = [Disconnect])))]
pub async fn list_disconnects(reader: Reader) -> Json<Vec<Disconnect>> {
    Json(reader.call(disconnects).await)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    #[param(inline)]
    kind: Option<Kind>,
    /// The most events to give. There are at most 64 of each kind.
    limit: Option<usize>,
}

/// List the latest refusals, restarts, changes and new problems, newest first. Changes need a token
#[utoipa::path(get, path = "/api/v1/events", tag = "appliance", params(Choice), responses((status = OK, body = [Event])))]
pub async fn list_events(reader: Reader, Query(choice): Query<Choice>) -> Json<Vec<Event>> {
    Json(reader.call(move |appliance, audience| events(appliance, audience, choice)).await)
}

fn events(appliance: &Appliance, audience: Audience, choice: Choice) -> Vec<Event> {
    let recent = appliance.events.recent();
    let refusals = refusals_for(appliance, recent.refusals, audience)
        .map(|it| (it.time, Event::of_refusal(it, audience)));
    let others =
        recent.occurrences.into_iter().filter(|it| it.kind != Kind::Change || audience != Audience::Anybody);
    let all = newest_first(refusals.chain(others.map(|it| (it.time, Event::of(it, audience)))));
    let chosen = all.filter(|event| choice.kind.is_none_or(|kind| kind == event.kind));
    chosen.take(choice.limit.unwrap_or(usize::MAX)).collect()
}
