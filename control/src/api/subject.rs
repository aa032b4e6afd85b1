//! What a change is to. Its facts give both its ETag and the audit record's old and new values.

use axum::http::header::{IF_MATCH, IF_NONE_MATCH};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use hex_simd::AsciiCase;
use sha2::{Digest, Sha256};

use super::extract::Fields;
use super::{ApiError, ApiResult};
use crate::model::Appliance;

const TAG_BYTES: usize = 16;

type Read = fn(&Appliance, &str) -> Option<Fields>;

#[derive(Clone)]
pub struct Subject {
    pub kind: &'static str,
    /// Empty for one of a kind, such as the gateway.
    pub name: String,
    read: Read,
}

impl Subject {
    pub fn new(kind: &'static str, name: &str, read: Read) -> Self {
        Self { kind, name: name.to_owned(), read }
    }

    /// What was stated of it, and which one it is. `None` if it does not exist.
    pub fn facts(&self, appliance: &Appliance) -> Option<Fields> {
        (self.read)(appliance, &self.name)
    }

    /// With its quotation marks.
    pub fn tag(&self, appliance: &Appliance) -> Option<String> {
        let digest = Sha256::digest(serde_json::Value::Object(self.facts(appliance)?).to_string());
        Some(format!("\"{}\"", hex_simd::encode_to_string(&digest[..TAG_BYTES], AsciiCase::Lower)))
    }

    /// Its entry in `Appliance::changing`, where the model enters a volume by its bare name.
    pub fn claim(&self) -> String {
        if self.kind == "volume" { self.name.clone() } else { format!("{} {}", self.kind, self.name) }
    }
}

/// RFC 9110, sections 13.1.1 and 13.1.2.
#[derive(Clone, Default)]
pub struct Preconditions {
    if_match: Option<Vec<String>>,
    if_none_match: Option<Vec<String>>,
}

impl Preconditions {
    pub fn parse(headers: &HeaderMap) -> ApiResult<Self> {
        Ok(Self { if_match: tags(headers, IF_MATCH)?, if_none_match: tags(headers, IF_NONE_MATCH)? })
    }

    pub fn check(&self, appliance: &Appliance, subject: &Subject) -> ApiResult<()> {
        if self.if_match.is_none() && self.if_none_match.is_none() {
            return Ok(());
        }
        let Some(objection) = self.objection(subject.tag(appliance).as_deref()) else { return Ok(()) };
        Err(ApiError::new(StatusCode::PRECONDITION_FAILED, format!("the {} {objection}", subject.kind)))
    }

    fn objection(&self, tag: Option<&str>) -> Option<&'static str> {
        let is_it = |each: &str| tag.is_some_and(|tag| each == "*" || each == tag);
        if self.if_match.as_ref().is_some_and(|tags| !tags.iter().any(|each| is_it(each))) {
            return Some(match tag {
                Some(_) => "is not as If-Match says; read it again",
                None => "does not exist, and If-Match says that it must",
            });
        }
        let mut unwanted = self.if_none_match.iter().flatten();
        unwanted
            .any(|each| is_it(each.trim_start_matches("W/")))
            .then_some("exists, and If-None-Match says that it may not")
    }
}

/// `None` without the header. No tag of ours has a comma, so one that is cut at a comma need only not match.
fn tags(headers: &HeaderMap, name: HeaderName) -> ApiResult<Option<Vec<String>>> {
    let mut tags = None::<Vec<String>>;
    for value in headers.get_all(&name) {
        let text = String::from_utf8_lossy(value.as_bytes());
        let text = text.trim();
        if text != "*"
            && !(text.trim_start_matches("W/").starts_with('"')
                && text.trim_end_matches([',', ' ']).ends_with('"'))
        {
            let cause = format!("the {name} header must be *, or ETags with their quotation marks");
            return Err(ApiError::new(StatusCode::BAD_REQUEST, cause));
        }
        let listed = text.split(',').map(str::trim).filter(|tag| text == "*" || tag.ends_with('"'));
        tags.get_or_insert_default().extend(listed.map(str::to_owned));
    }
    Ok(tags)
}
