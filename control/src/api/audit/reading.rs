//! `/api/v1/audit`

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use axum::{Extension, Json};
use rocewell_objects::blocking;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};

use super::entry::{self, Entry};
use super::{Audit, with_journal};
use crate::api::audience::{Audience, Reader};
use crate::api::change::CHANGE_TIMEOUT;
use crate::api::extract::Query;
use crate::api::{ApiError, ApiResult};

const LIMIT_DEFAULT: usize = 1000;
const LIMIT_MAX: usize = 10_000;
/// Of one journal's part of an answer, which then has fewer entries than were asked for.
const ANSWER_BYTES_MAX: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Changes,
    Refusals,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Extract {
    /// The first entries after this time, which is in RFC 3339 and UTC. Without it, the latest entries.
    since: Option<String>,
    /// The most entries to give. The default is 1,000.
    #[param(minimum = 1, maximum = 10_000)]
    limit: Option<usize>,
    #[param(inline)]
    only: Option<Part>,
}

/// Read the audit record, oldest first. It needs a token
#[utoipa::path(get, path = "/api/v1/audit", tag = "appliance", params(Extract), responses((status = OK, body = [Entry])))]
pub async fn get_audit(
    Reader { audience, .. }: Reader,
    Extension(audit): Extension<Audit>,
    Query(Extract { since, limit, only }): Query<Extract>,
) -> ApiResult<Json<Vec<Value>>> {
    audience.require_token()?;
    let limit = Some(limit.unwrap_or(LIMIT_DEFAULT)).filter(|limit| (1..=LIMIT_MAX).contains(limit));
    let limit =
        limit.ok_or_else(|| ApiError::invalid("limit", format!("it must be from 1 to {LIMIT_MAX}")))?;
    let since = since.map(|text| humantime::parse_rfc3339(&text).map(entry::time)).transpose();
    let since =
        since.map_err(|_| ApiError::invalid("since", "it must be a time such as 2027-01-31T12:00:00Z"))?;
    audit.write_counts().await;
    let read = async {
        let turn = audit.reading.clone().lock_owned().await;
        let mut journals = Vec::new();
        let Audit { changes, changes_by_s3, refusals, .. } = &audit;
        for (part, journal) in
            [(Part::Changes, changes), (Part::Changes, changes_by_s3), (Part::Refusals, refusals)]
        {
            if only.is_none_or(|only| only == part) {
                journals.push(with_journal(journal, |journal| journal.files()).await?);
            }
        }
        let job = move || {
            let _turn = turn;
            select(journals, since.as_deref(), limit, audience)
        };
        blocking::spawn(job)?.await.map_err(io::Error::other)?
    };
    let entries = timeout(CHANGE_TIMEOUT, read).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    entries.map(Json).map_err(|error| ApiError::unavailable(format!("cannot read the audit record: {error}")))
}

/// A line, after its time.
type Timed = (String, Vec<u8>);

fn select(
    journals: Vec<Vec<File>>,
    since: Option<&str>,
    limit: usize,
    audience: Audience,
) -> io::Result<Vec<Value>> {
    let (mut all, mut end) = (Vec::new(), None::<String>);
    for files in journals {
        match since {
            None => all.extend(latest(files, limit)?),
            Some(since) => {
                let (first, is_all) = first_after(files, since, limit)?;
                // A reader goes on from the last time that it was given, so the other journal must not run ahead.
                end = end
                    .into_iter()
                    .chain(first.last().filter(|_| !is_all).map(|(time, _)| time.clone()))
                    .min();
                all.extend(first);
            }
        }
    }
    all.retain(|(time, _)| end.as_ref().is_none_or(|end| time <= end));
    all.sort_by(|(one, _), (other, _)| one.cmp(other));
    let skipped = if since.is_some() { 0 } else { all.len().saturating_sub(limit) };
    let parsed =
        all.iter().skip(skipped).take(limit).filter_map(|(_, line)| serde_json::from_slice(line).ok());
    let mut entries = Vec::from_iter(parsed);
    if audience != Audience::Operator {
        entries.iter_mut().for_each(|each| entry::withhold(each, audience));
    }
    Ok(entries)
}

/// Half a line, which a power cut can leave, is passed over.
fn lines(file: File) -> impl Iterator<Item = io::Result<Timed>> {
    #[derive(Deserialize)]
    struct Time {
        time: String,
    }

    let timed = |line: Vec<u8>| Some((serde_json::from_slice::<Time>(&line).ok()?.time, line));
    BufReader::new(file).split(b'\n').filter_map(move |line| line.map(timed).transpose())
}

pub(super) fn latest(files: Vec<File>, limit: usize) -> io::Result<VecDeque<Timed>> {
    let (mut found, mut bytes) = (VecDeque::new(), 0);
    for file in files {
        for line in lines(file).collect::<io::Result<Vec<_>>>()?.into_iter().rev() {
            bytes += line.1.len();
            found.push_front(line);
            if found.len() == limit || bytes >= ANSWER_BYTES_MAX {
                return Ok(found);
            }
        }
    }
    Ok(found)
}

/// Also returns whether those are all.
fn first_after(files: Vec<File>, since: &str, limit: usize) -> io::Result<(Vec<Timed>, bool)> {
    let (mut found, mut bytes) = (Vec::new(), 0);
    for file in files.into_iter().rev() {
        // A file's time may lag the clock by a tick.
        let last_written = file.metadata()?.modified()? + std::time::Duration::from_secs(1);
        if last_written > std::time::UNIX_EPOCH && entry::time(last_written).as_str() < since {
            continue;
        }
        for line in lines(file) {
            let line = line?;
            if line.0.as_str() > since {
                bytes += line.1.len();
                found.push(line);
            }
            if found.len() == limit || bytes >= ANSWER_BYTES_MAX {
                return Ok((found, false));
            }
        }
    }
    Ok((found, true))
}
