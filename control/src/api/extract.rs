//! Reads the parts of a request. Unlike axum's own extractors, these fail with an [`ApiError`].

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::audit::Record;
use super::server::{BODY_BYTES_MAX, READ_TIME_MAX};
use super::wording::plainly;
use super::{ApiError, ApiResult};

pub type Fields = Map<String, Value>;

/// A JSON object, whatever the Content-Type says: `curl -d` calls it a form.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> ApiResult<Self> {
        let record: Record = request.extensions().get().cloned().unwrap_or_default();
        let bytes = tokio::time::timeout(READ_TIME_MAX, Bytes::from_request(request, state))
            .await
            .map_err(|_| {
                ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {READ_TIME_MAX:?}"))
            })?
            .map_err(|rejection| match rejection.status() {
                status @ StatusCode::PAYLOAD_TOO_LARGE => {
                    ApiError::new(status, format!("the body is over {BODY_BYTES_MAX} bytes"))
                }
                status => ApiError::new(status, rejection.body_text()),
            })?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let fields = match serde_json::from_slice(text) {
            Ok(Value::Object(fields)) => fields,
            other => {
                let why = other.err().map(|error| format!(": {error}")).unwrap_or_default();
                return Err(ApiError::new(
                    StatusCode::BAD_REQUEST,
                    format!("the body is not a JSON object{why}"),
                ));
            }
        };
        record.set_body(&fields);
        from_fields(fields).map(Self)
    }
}

pub fn from_fields<T: DeserializeOwned>(fields: Fields) -> ApiResult<T> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        let missing = cause.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
        let field = [&path, missing.unwrap_or_default()].join(".");
        ApiError::invalid(field.trim_matches('.'), plainly(&cause))
    })
}

pub struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path(value)) => Ok(Self(value)),
            Err(rejection) => Err(ApiError::new(rejection.status(), plainly(&rejection.body_text()))),
        }
    }
}

pub struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Self::of(&parts.uri).map(Self)
    }
}

impl<T: DeserializeOwned> Query<T> {
    pub fn of(uri: &Uri) -> ApiResult<T> {
        match axum::extract::Query::try_from_uri(uri) {
            Ok(axum::extract::Query(value)) => Ok(value),
            Err(rejection) => Err(ApiError::new(rejection.status(), plainly(&rejection.body_text()))),
        }
    }
}
