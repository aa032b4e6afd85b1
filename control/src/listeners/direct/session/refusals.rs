//! What the operator is told of a session that is refused. It is more than its client is told.

use rocewell_auth::is_http;
use rocewell_boundary::{Caller, Refusal, RefusalCode, RequestError};
use rocewell_config::Export;
use rocewell_wire::direct::FrameError;

use super::{Session, SessionError};
use crate::model::{Appliance, Resource};

/// What the client has said of itself.
#[derive(Default)]
pub(super) struct Claims {
    pub host: Option<String>,
    /// A name or an NQN; empty for the listener's default.
    pub export: Option<String>,
    /// Its refusal has been recorded, and what follows from that is no news.
    pub is_refused: bool,
    /// Its latest request was to authenticate, and there is no key for it.
    pub is_unchallenged: bool,
}

fn code_of(error: &RequestError) -> RefusalCode {
    match error {
        RequestError::NoDefaultExport | RequestError::NoExport(_) => RefusalCode::NoSuchExport,
        RequestError::HostNotAllowed(_) => RefusalCode::HostNotListed,
        RequestError::Unauthenticated(_) => RefusalCode::NoKey,
        RequestError::TlsRequired(_) => RefusalCode::TlsRequired,
        RequestError::NoVolume => RefusalCode::NoSuchVolume,
        RequestError::Full(_) => RefusalCode::NoRoom,
        RequestError::Invalid(_) => RefusalCode::Malformed,
        RequestError::Setup(_) => RefusalCode::RdmaFailed,
        _ => RefusalCode::NotReady,
    }
}

/// The NQN of the export that a client means, if there is one.
fn find_export(appliance: &Appliance, listener: &str, asked: &str) -> Option<String> {
    let default =
        || appliance.config.listeners.iter().find(|it| it.id() == listener)?.default_export.as_ref();
    let asked = if asked.is_empty() { default()?.as_str() } else { asked };
    let is_meant = |export: &&Export| export.name.as_str() == asked || export.nqn().as_str() == asked;
    Some(appliance.config.exports.iter().find(is_meant)?.nqn().to_string())
}

impl Session {
    pub(super) fn refuse(&self, code: RefusalCode, cause: impl ToString) {
        let Claims { host, export, is_refused, .. } = &self.claims;
        let subsystem = export.clone().filter(|export| !export.is_empty());
        let caller = Caller::Host { host: host.clone(), subsystem, queue: None };
        if !is_refused {
            self.appliance.events.refuse(Refusal::new(code, cause, caller, &self.listener, self.peer));
        }
    }

    /// A client goes on unchallenged, unless it wants the appliance to prove itself.
    pub(super) fn explain_departure(&self) {
        if self.claims.is_unchallenged {
            self.refuse(
                RefusalCode::NoControllerKey,
                "the host wants proof of a controller key, and it has no controller key here",
            );
        }
    }

    pub(super) async fn record(&mut self, error: &SessionError) {
        let mut nqn = None;
        if let Some(asked) = self.claims.export.clone() {
            let listener = self.listener.clone();
            nqn = self.appliance.call(move |appliance| find_export(appliance, &listener, &asked)).await;
        }
        let exists = nqn.is_some();
        self.claims.export = nqn.or(self.claims.export.take());
        let code = match error {
            SessionError::Refused(RequestError::NoExport(_)) if exists => {
                return self.refuse(RefusalCode::OtherListener, "the export is not offered on this listener");
            }
            SessionError::Refused(error) => code_of(error),
            SessionError::Frame(FrameError::Oversized(length)) if is_http(&length.to_be_bytes()) => {
                return self.refuse(
                    RefusalCode::WrongProtocol,
                    "the peer speaks HTTP, and this port is for direct sessions",
                );
            }
            SessionError::Frame(_) | SessionError::Lifecycle(_) => RefusalCode::Malformed,
            SessionError::TimedOut(_) => RefusalCode::TimedOut,
            SessionError::Stalled => RefusalCode::NotReady,
            SessionError::TooMany | SessionError::Evicted => RefusalCode::NoRoom,
            // It was recorded where its cause was known.
            SessionError::Messaging(_) => return,
        };
        self.refuse(code, error);
    }
}
