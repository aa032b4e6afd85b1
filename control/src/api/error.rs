//! How every failure is told: JSON that names the cause, and the field if one is at fault.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use rocewell_boundary::Diagnosis;
use rocewell_config::without_keys;
use rocewell_pools::PoolError;
use rocewell_volume::Shortfall;
use serde::Serialize;
use utoipa::ToSchema;

pub type ApiResult<T> = Result<T, ApiError>;

/// What a program can go by. The wording of a cause may change, and these do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ErrorCode)]
pub enum Code {
    Invalid,
    Unauthorized,
    Forbidden,
    /// The monitor's token changes nothing.
    ReadOnly,
    NotFound,
    /// The same resource is there already.
    Exists,
    /// Something else has the name.
    Clash,
    /// The config file owns it.
    Declared,
    InUse,
    /// Another change to it is under way.
    Busy,
    NoSpace,
    Unsupported,
    Offline,
    Conflict,
    PreconditionFailed,
    Internal,
    Unavailable,
}

#[derive(Clone, Debug, Serialize, ToSchema, thiserror::Error)]
#[error("{error}")]
#[schema(as = Error)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    #[schema(inline)]
    code: Code,
    /// The cause.
    error: String,
    /// The field of the request that is at fault, such as `volumes[1].nsid`.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, cause: impl Display) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => Code::Unauthorized,
            StatusCode::FORBIDDEN => Code::Forbidden,
            StatusCode::NOT_FOUND => Code::NotFound,
            StatusCode::CONFLICT => Code::Conflict,
            StatusCode::PRECONDITION_FAILED => Code::PreconditionFailed,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            _ if status.is_client_error() => Code::Invalid,
            _ => Code::Internal,
        };
        Self { status, code, error: without_keys(&cause.to_string()), field: None }
    }

    /// A request that is well formed, and cannot be met as things are.
    pub fn refused(code: Code, cause: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, cause).coded(code)
    }

    pub fn coded(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// For a volume that cannot be made or grown. Of the dataplane's diagnosis, the cure tells if it lacks space.
    pub fn or_no_space(self) -> Self {
        let lacks_space =
            [Shortfall::CURE, Diagnosis::MEMORY_CURE].iter().any(|cure| self.error.contains(cure));
        if lacks_space { self.coded(Code::NoSpace) } else { self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn code(&self) -> Code {
        self.code
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    pub fn not_found(cause: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, cause)
    }

    pub fn invalid(field: impl Display, cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause).at(field)
    }

    /// For a failure after a step that cannot be undone.
    pub fn despite(self, done: impl Display) -> Self {
        Self { error: format!("{done}, but: {}", self.error), ..self }
    }

    pub fn at(self, field: impl Display) -> Self {
        Self { field: Some(without_keys(&field.to_string())).filter(|field| !field.is_empty()), ..self }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // The extension is for the audit record.
        (self.status, Extension(self.clone()), Json(self)).into_response()
    }
}

impl From<PoolError> for ApiError {
    fn from(error: PoolError) -> Self {
        let cause = error.cure().map_or_else(|| error.to_string(), |cure| format!("{error}; {cure}"));
        let code = match &error {
            PoolError::Missing(..) => return Self::not_found(cause),
            PoolError::Ceph(source) if source.is_out_of_space() => Code::NoSpace,
            PoolError::Dataplane(_) | PoolError::Ceph(_) => return Self::unavailable(cause),
            PoolError::File { source, .. } if source.kind() == std::io::ErrorKind::StorageFull => {
                Code::NoSpace
            }
            PoolError::File { .. } => return Self::internal(cause),
            PoolError::NoSpace { .. } => Code::NoSpace,
            PoolError::Exists(..) => Code::Clash,
            PoolError::InUse(_) | PoolError::NotBegun(_) | PoolError::Locked(_) => Code::InUse,
            PoolError::Unsupported { .. } | PoolError::Format { .. } => Code::Unsupported,
            PoolError::Mismatch(_) => Code::Conflict,
            PoolError::Absent(_)
            | PoolError::Unmounted(_)
            | PoolError::Other(_)
            | PoolError::Offline(_)
            | PoolError::Place(_) => Code::Offline,
        };
        Self::refused(code, cause)
    }
}
