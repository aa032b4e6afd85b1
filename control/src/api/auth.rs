//! Who may ask: a change needs the admin token, and a read needs that or the monitor's, unless the API is on loopback.

use std::fs::{self, Permissions};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use rocewell_config::Config;
use subtle::ConstantTimeEq;

use super::audience::Audience;
use super::audit::{self, Audit, Token};
use super::proof::{self, CHALLENGE_HEADER, PROOF_HEADER};
use super::server::Peer;
use super::{ApiError, ApiResult, Code};
use crate::model::secrets;
use crate::model::state::{self, StateError};

/// The tokens' files in the state directory.
pub const TOKEN_FILE: &str = "admin.token";
pub const MONITOR_TOKEN_FILE: &str = "monitor.token";
const TOKEN_BYTES_MIN: usize = 16;

pub struct Credentials {
    /// With what each counts as, and the name of its file.
    tokens: Vec<(Token, &'static str, String)>,
}

impl Credentials {
    pub fn load(config: &Config) -> Result<Self, StateError> {
        check_tokens(&config.state_dir)?;
        let mut tokens =
            vec![(Token::Admin, TOKEN_FILE, read_or_make_token(&config.state_dir.join(TOKEN_FILE))?)];
        match read_or_make_token(&config.state_dir.join(MONITOR_TOKEN_FILE)) {
            Ok(token) => tokens.push((Token::Monitor, MONITOR_TOKEN_FILE, token)),
            // The appliance can serve without it, as after an upgrade on a full disk.
            Err(error @ StateError::Save { .. }) => {
                log::warn!("there is no read-only token until a reload: {error}")
            }
            Err(error) => return Err(error),
        }
        Ok(Self { tokens })
    }

    pub fn tokens(&self) -> Vec<String> {
        self.tokens.iter().map(|(_, _, token)| token.clone()).collect()
    }

    /// The files of the tokens that `old` does not have.
    pub fn replaced(&self, old: &Self) -> Vec<&'static str> {
        self.tokens.iter().filter(|token| !old.tokens.contains(token)).map(|(_, file, _)| *file).collect()
    }

    /// Which token the header has, itself or as its ticket for this run.
    fn identify(&self, header: &HeaderValue, run: &str) -> Token {
        let bearer = header.as_bytes().split_at_checked("Bearer ".len());
        let Some((_, found)) = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")) else {
            return Token::Wrong;
        };
        let is = |wanted: &str| bool::from(found.trim_ascii().ct_eq(wanted.as_bytes()));
        let known =
            self.tokens.iter().find(|(_, _, token)| is(token) || is(&proof::ticket(token.as_bytes(), run)));
        known.map_or(Token::Wrong, |(which, ..)| *which)
    }
}

pub struct AdminAuthenticator {
    credentials: RwLock<Arc<Credentials>>,
    address: SocketAddr,
    /// Tells this process from every other that has had the token.
    run: String,
}

impl AdminAuthenticator {
    pub fn new(config: &Config) -> Result<Self, StateError> {
        let credentials = RwLock::new(Arc::new(Credentials::load(config)?));
        Ok(Self { credentials, address: config.admin.listen.0, run: secrets::random() })
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        self.credentials.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn replace(&self, credentials: Credentials) {
        *self.credentials.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(credentials);
    }
}

/// Nothing is written.
pub fn check_tokens(state_dir: &Path) -> Result<(), StateError> {
    let path = state_dir.join(MONITOR_TOKEN_FILE);
    let (admin, monitor) = (read_token(&state_dir.join(TOKEN_FILE))?, read_token(&path)?);
    if admin.is_some() && admin == monitor {
        return Err(StateError::Damaged { path, cause: format!("it is the same as {TOKEN_FILE}") });
    }
    Ok(())
}

/// `None` if it has yet to be made.
fn read_token(path: &Path) -> Result<Option<String>, StateError> {
    let Some(content) = state::read_if_present(path)? else { return Ok(None) };
    let token = content.trim_ascii();
    if token.len() < TOKEN_BYTES_MIN || !token.iter().all(u8::is_ascii_graphic) {
        let cause = format!("a token is {TOKEN_BYTES_MIN} or more printable ASCII characters");
        return Err(StateError::Damaged { path: path.into(), cause });
    }
    Ok(Some(String::from_utf8_lossy(token).into_owned()))
}

fn read_or_make_token(path: &Path) -> Result<String, StateError> {
    let Some(token) = read_token(path)? else {
        let token = secrets::random();
        state::replace_file(path, &token)?;
        return Ok(token);
    };
    if fs::metadata(path).is_ok_and(|found| found.permissions().mode() & 0o077 != 0) {
        match fs::set_permissions(path, Permissions::from_mode(0o600)) {
            Ok(()) => log::warn!("{} was open to other users, and now has mode 0600", path.display()),
            Err(error) => log::warn!("{} is open to other users, and stays so: {error}", path.display()),
        }
    }
    Ok(token)
}

/// Whether `HOST[:PORT]` is loopback whatever DNS says.
pub fn names_loopback(authority: &[u8]) -> bool {
    Authority::try_from(authority).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

pub async fn check(
    State((authenticator, audit)): State<(Arc<AdminAuthenticator>, Audit)>,
    mut request: Request,
    next: Next,
) -> Response {
    let (credentials, AdminAuthenticator { address, run, .. }) =
        (authenticator.credentials(), &*authenticator);
    let challenge = request.headers().get(CHALLENGE_HEADER).and_then(|header| header.to_str().ok());
    let proof = challenge.and_then(|challenge| {
        credentials
            .tokens
            .iter()
            .find_map(|(_, _, token)| proof::answer(token.as_bytes(), challenge, *address, run))
    });
    let token = match request.headers().get(AUTHORIZATION) {
        _ if is_signed_for_s3(&request) => Token::AccessKey,
        Some(header) => credentials.identify(header, run),
        None if challenge.is_some() && proof.is_none() => Token::Wrong,
        None => Token::None,
    };
    // A command asks for the proof before it presents anything.
    let is_greeting = token == Token::None && proof.is_some() && request.method().is_safe();
    let (peer, line) = (Peer::of(&request), audit::request_line(&request, false));
    let verdict = admit(&request, token, address.ip().is_loopback());
    let is_admitted = verdict.is_ok();
    let mut response = match verdict {
        Ok(audience) => {
            request.extensions_mut().insert(audience);
            next.run(request).await
        }
        Err(error) => error.into_response(),
    };
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    if (token == Token::Wrong || !is_admitted || is_unauthorized) && !is_greeting {
        let (status, error) = (response.status(), response.extensions().get::<ApiError>().cloned());
        audit.refuse(peer, token, line, status, error).await;
    }
    if is_unauthorized {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if let Some(proof) = proof.and_then(|proof| proof.parse().ok()) {
        response.headers_mut().insert(PROOF_HEADER, proof);
    }
    response
}

/// For the console's files, which need no token. ListBuckets asks for `/` too.
pub async fn turn_s3_away(
    state: State<(Arc<AdminAuthenticator>, Audit)>,
    request: Request,
    next: Next,
) -> Response {
    if is_signed_for_s3(&request) { check(state, request, next).await } else { next.run(request).await }
}

/// By its header, or as a presigned URL.
fn is_signed_for_s3(request: &Request) -> bool {
    match request.headers().get(AUTHORIZATION) {
        Some(header) => {
            ["AWS4-", "AWS "].iter().any(|scheme| header.as_bytes().starts_with(scheme.as_bytes()))
        }
        None => request.uri().query().is_some_and(|query| {
            query
                .split('&')
                .any(|part| part.starts_with("X-Amz-Signature=") || part.starts_with("AWSAccessKeyId="))
        }),
    }
}

fn admit(request: &Request, token: Token, is_on_loopback: bool) -> ApiResult<Audience> {
    if token == Token::AccessKey {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "this is the admin API, not an S3 listener"));
    }
    // A web page can have its own name resolve to 127.0.0.1, but the browser then sends that name.
    if is_on_loopback && !request.headers().get_all(HOST).iter().all(|host| names_loopback(host.as_bytes())) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "the Host header must be localhost or a loopback address",
        ));
    }
    match (token, request.method().is_safe()) {
        (Token::Admin, _) => Ok(Audience::Operator),
        (Token::Monitor, true) => Ok(Audience::Monitor),
        (Token::Monitor, false) => {
            let cause = format!("that token is read-only; a change needs the one in {TOKEN_FILE}");
            Err(ApiError::new(StatusCode::FORBIDDEN, cause).coded(Code::ReadOnly))
        }
        (_, true) if is_on_loopback => Ok(Audience::Anybody),
        _ => Err(unauthorized()),
    }
}

pub fn unauthorized() -> ApiError {
    let cause =
        format!("send \"Authorization: Bearer\" with the content of {TOKEN_FILE} in the state directory");
    ApiError::new(StatusCode::UNAUTHORIZED, cause)
}
