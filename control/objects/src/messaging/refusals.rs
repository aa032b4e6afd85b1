//! Records a client of the services that is turned away.

use rocewell_boundary::{Caller, Refusal, RefusalCode};
use rocewell_wire::direct::{Code, ConnectRequest};
use rocewell_wire::sigv4::Authorization;

use super::ServiceError;
use crate::catalog::Denial;
use crate::{Catalog, Origin};

pub struct Refusals<'a> {
    pub catalog: &'a Catalog,
    pub origin: &'a Origin,
    pub request: &'a ConnectRequest,
}

impl Refusals<'_> {
    pub fn record(&self, code: RefusalCode, cause: &str, bucket: Option<String>) {
        let Self { catalog, origin, request } = self;
        let caller = if request.service == ConnectRequest::ARROW {
            let claim = Authorization::parse(&request.authorization);
            let access_key = claim.and_then(|claim| catalog.known_key(claim.key));
            Caller::Client { access_key, bucket, request_id: None }
        } else {
            Caller::Host { host: Some(request.host.clone()), subsystem: None, queue: None }
        };
        catalog.refuse(Refusal::new(code, cause, caller, &origin.listener, origin.peer));
    }

    pub fn record_denial(&self, denial: Denial, bucket: &str) -> ServiceError {
        let (is_absent, bucket) = (matches!(denial, Denial::NoBucket), Some(bucket.to_owned()));
        let error = ServiceError::from(denial);
        match is_absent {
            true => self.record(RefusalCode::NoSuchBucket, &error.cause, bucket),
            false => self.record_error(&error, bucket),
        }
        error
    }

    /// As on S3, a key that is absent and a disk that fails are no refusals.
    pub fn record_error(&self, ServiceError { code, cause }: &ServiceError, bucket: Option<String>) {
        let code = match *code {
            Code::NOT_FOUND | Code::IO_FAILED => return,
            Code::NOT_PERMITTED => RefusalCode::AccessDenied,
            Code::AGAIN => RefusalCode::NotReady,
            Code::FULL => RefusalCode::NoRoom,
            Code::NOT_SUPPORTED => RefusalCode::Unsupported,
            Code::CONNECTION_ABORTED => RefusalCode::RdmaFailed,
            _ => RefusalCode::Malformed,
        };
        self.record(code, cause, bucket);
    }
}
