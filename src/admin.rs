//! A client of a running appliance's admin API.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rocewell_config::default_state_dir;
use rocewell_control::{TOKEN_FILE, names_loopback};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Request, StatusCode, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::Failure;
use crate::manage::cell;

/// The appliance's own limit.
const TIMEOUT: Duration = Duration::from_secs(60);
const ANSWER_BYTES_MAX: u64 = 256 << 20;

#[derive(Args)]
pub struct Api {
    /// The appliance's admin API
    #[arg(long, global = true, value_name = "URL", default_value = "http://127.0.0.1:9420")]
    admin: String,
    /// The file that holds its token [default, on loopback only: admin.token in the default state directory]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// For https: trust the certificates in this PEM file, and no others
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Print the API's answer as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Api {
    /// `route` follows `/api/v1/`. An answer without a body is null.
    pub fn send(&self, method: &str, route: &str, body: Option<&Value>) -> Result<Value, Failure> {
        let scheme = if self.admin.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}/api/v1/{route}", self.admin.trim_end_matches('/'));
        let mut request =
            Request::builder().method(method).uri(&url).header("Content-Type", "application/json");
        let token = self.token();
        match &token {
            Ok(token) => request = request.header("Authorization", format!("Bearer {token}")),
            // A read on loopback needs none.
            Err(_) if method == "GET" && self.token_file.is_none() => {}
            Err(cause) => return Err(cause.as_str().into()),
        }
        let unreachable = |error: ureq::Error| format!("cannot reach {}: {error}; see --admin", self.admin);
        let request = request
            .body(body.map(Value::to_string).unwrap_or_default())
            .map_err(|error| unreachable(error.into()))?;
        let mut response = self.agent()?.run(request).map_err(unreachable)?;
        let status = response.status();
        let bytes =
            response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec().map_err(unreachable)?;
        let answer = match serde_json::from_slice(&bytes) {
            Ok(answer) => answer,
            Err(_) if matches!(status, StatusCode::NO_CONTENT | StatusCode::ACCEPTED) => Value::Null,
            Err(_) => {
                return Err(
                    format!("{url} answered {status}, but not as an appliance does; see --admin").into()
                );
            }
        };
        match (status, token) {
            (StatusCode::ACCEPTED, _) => {
                Err("the change is saved, but not yet in effect; see `rocewell status`".into())
            }
            _ if status.is_success() => Ok(answer),
            (StatusCode::UNAUTHORIZED, Err(cause)) => Err(cause.into()),
            (StatusCode::UNAUTHORIZED, Ok(_)) => {
                Err(format!("{status}: that is not its token; see --token-file").into())
            }
            _ => Err(refusal(status, &answer).into()),
        }
    }

    fn token(&self) -> Result<String, String> {
        let path = self.token_path().ok_or("an appliance that is not on loopback needs --token-file")?;
        let token = fs::read_to_string(&path).map_err(|error| {
            format!("cannot read the token in {}: {error}; see --token-file", path.display())
        })?;
        Ok(token.trim().to_owned())
    }

    /// This machine's token is not for another machine to see.
    fn token_path(&self) -> Option<PathBuf> {
        let is_local = |uri: Uri| uri.authority().is_some_and(|it| names_loopback(it.as_str().as_bytes()));
        let default = || self.admin.parse().is_ok_and(is_local).then(|| default_state_dir().join(TOKEN_FILE));
        self.token_file.clone().or_else(default)
    }

    /// The token goes to the appliance alone: through no proxy, and after no redirect.
    fn agent(&self) -> Result<Agent, Failure> {
        let mut tls =
            TlsConfig::builder().unversioned_rustls_crypto_provider(rocewell_control::crypto_provider());
        if let Some(path) = &self.ca_file {
            let pem = fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            let certificates = parse_pem(&pem).filter_map(|item| match item {
                Ok(PemItem::Certificate(certificate)) => Some(certificate),
                _ => None,
            });
            let certificates: Vec<_> = certificates.collect();
            if certificates.is_empty() {
                return Err(format!("{} holds no certificate in PEM", path.display()).into());
            }
            tls = tls.root_certs(RootCerts::new_with_certs(&certificates));
        }
        let settings = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        Ok(settings.tls_config(tls.build()).timeout_global(Some(TIMEOUT)).build().new_agent())
    }
}

fn refusal(status: StatusCode, answer: &Value) -> String {
    let field = answer.get("field").map(|field| format!("{}: ", cell(field))).unwrap_or_default();
    let lines = answer["error"].as_str().unwrap_or("no cause was given").lines();
    format!("{status}: {field}{}", lines.map(|line| cell(&line.into())).collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_token_stays_on_this_machine() {
        for (admin, is_sent) in [
            ("http://127.0.0.1:9420", true),
            ("https://[::1]:9420/", true),
            ("localhost:9420", true),
            ("http://192.0.2.1:9420", false),
            ("http://localhost@example.com", false),
        ] {
            let api = Api { admin: admin.into(), token_file: None, ca_file: None, json: false };
            assert_eq!(api.token_path().is_some(), is_sent, "{admin}");
        }
    }
}
