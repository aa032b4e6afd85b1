//! Who may ask: a change always needs the token, and a read needs it unless the API is on loopback.

use std::path::Path;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use rocewell_config::Config;
use subtle::ConstantTimeEq;
use uuid::Uuid;

use crate::state::{self, StateError};

/// The token's file in the state directory.
pub const TOKEN_FILE: &str = "admin.token";
const TOKEN_BYTES_MIN: usize = 16;

pub struct Gate {
    token: Vec<u8>,
    open_to_reads: bool,
}

impl Gate {
    pub fn new(config: &Config) -> Result<Self, StateError> {
        let token = read_or_make_token(&config.state_dir.join(TOKEN_FILE))?;
        Ok(Self { token, open_to_reads: config.admin.listen.0.ip().is_loopback() })
    }

    fn is_token(&self, header: &HeaderValue) -> bool {
        header.as_bytes().split_at_checked("Bearer ".len()).is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && token.trim_ascii().ct_eq(&self.token).into()
        })
    }
}

fn read_or_make_token(path: &Path) -> Result<Vec<u8>, StateError> {
    let Some(content) = state::read_if_present(path)? else {
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        state::replace_file(path, &token)?;
        return Ok(token.into_bytes());
    };
    let token = content.trim_ascii();
    if token.len() < TOKEN_BYTES_MIN || !token.iter().all(u8::is_ascii_graphic) {
        let cause = format!("a token is {TOKEN_BYTES_MIN} or more printable ASCII characters");
        return Err(StateError::Damaged { path: path.into(), cause });
    }
    Ok(token.to_vec())
}

pub async fn check(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let has_token = request.headers().get(AUTHORIZATION).is_some_and(|header| gate.is_token(header));
    if has_token || (gate.open_to_reads && request.method().is_safe()) {
        return next.run(request).await;
    }
    let cause =
        format!("send \"Authorization: Bearer\" with the content of {TOKEN_FILE} in the state directory");
    ([(WWW_AUTHENTICATE, "Bearer")], super::ApiError::new(StatusCode::UNAUTHORIZED, cause)).into_response()
}
