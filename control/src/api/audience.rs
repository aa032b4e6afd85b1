//! Who reads. For a host that has no key, its name is all that it needs to get in, so only the operator is told
//! hosts' names. Without any token, those of access keys are withheld too.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use rocewell_boundary::Protocol;
use serde::Serialize;
use utoipa::ToSchema;

use super::{ApiError, ApiResult, TOKEN_FILE, auth};
use crate::handle::Handle;
use crate::model::Appliance;

pub const REDACTED: &str = "(withheld)";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
pub enum Audience {
    /// Has the admin token.
    #[serde(rename = "admin")]
    Operator,
    /// Has the read-only token.
    #[serde(rename = "monitor")]
    Monitor,
    #[serde(rename = "none")]
    Anybody,
}

/// What a name is of. Its text does not tell, as a host's need not start with `nqn.`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    Host,
    AccessKey,
}

impl From<Protocol> for Client {
    fn from(protocol: Protocol) -> Self {
        if matches!(protocol, Protocol::S3 | Protocol::Arrow) { Self::AccessKey } else { Self::Host }
    }
}

/// One request that changes nothing.
pub struct Reader {
    pub appliance: Handle,
    pub audience: Audience,
}

impl FromRequestParts<Handle> for Reader {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, appliance: &Handle) -> Result<Self, Infallible> {
        let audience = parts.extensions.get().copied().unwrap_or(Audience::Anybody);
        Ok(Self { appliance: appliance.clone(), audience })
    }
}

impl Reader {
    pub async fn call<T: Send + 'static>(
        self,
        read: impl FnOnce(&Appliance, Audience) -> T + Send + 'static,
    ) -> T {
        self.appliance.call(move |appliance| read(appliance, self.audience)).await
    }
}

impl Audience {
    /// Of a host.
    pub fn name(self, name: &str) -> &str {
        self.name_of(Client::Host, name)
    }

    pub fn name_of(self, client: Client, name: &str) -> &str {
        if self.is_told(client) { name } else { REDACTED }
    }

    fn is_told(self, client: Client) -> bool {
        self == Self::Operator || self == Self::Monitor && client == Client::AccessKey
    }

    /// For a message that may quote such a name, or give the path of a key's file. Each line loses all from its
    /// first quotation or path to its last, except a leading `FILE:LINE:`.
    pub fn message(self, message: &str) -> String {
        if self == Self::Operator {
            return message.to_owned();
        }
        let is_location = |word: &str| {
            let line = word.strip_suffix(':').and_then(|rest| rest.rsplit_once(':'));
            line.is_some_and(|(_, line)| line.parse::<u32>().is_ok())
        };
        let redact = |line: &str| {
            let mut words = Vec::from_iter(line.split(' '));
            let start = usize::from(is_location(words[0]));
            let mut sensitive = (start..words.len())
                .filter(|&index| words[index].contains(['"', '`', '/']) || words[index].contains("nqn."));
            if let Some(first) = sensitive.next() {
                let last = sensitive.next_back().unwrap_or(first);
                words.splice(first..=last, [REDACTED]);
            }
            words.join(" ")
        };
        Vec::from_iter(message.lines().map(redact)).join("\n")
    }

    pub fn withhold_in_problem(self, resource: &mut String, cause: &mut String) {
        // Only these can name a host or a key.
        if resource == "config" || resource.starts_with("access key") || resource.starts_with("host ") {
            (*resource, *cause) = (self.message(resource), self.message(cause));
        }
    }

    /// Before such a name is looked up, as the answer would confirm a guess.
    pub fn may_look_up(self, client: Client) -> ApiResult<()> {
        if self.is_told(client) {
            return Ok(());
        }
        let cause = format!("that is looked up by name only with the token in {TOKEN_FILE}");
        Err(ApiError::new(StatusCode::FORBIDDEN, cause))
    }

    /// For a read that needs one even on loopback.
    pub fn require_token(self) -> ApiResult<()> {
        if self == Self::Anybody { Err(auth::unauthorized()) } else { Ok(()) }
    }
}
