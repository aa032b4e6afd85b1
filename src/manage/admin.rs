//! A client of a running appliance's admin API.

mod listeners;

use std::cell::OnceCell;
use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use rocewell_config::Source;
use rocewell_control::proof::{CHALLENGE_HEADER, Challenge, PROOF_HEADER};
use rocewell_control::{TOKEN_FILE, names_loopback};
use serde_json::Value;
use ureq::Agent;
use ureq::http::uri::Scheme;
use ureq::http::{self, StatusCode, Uri};

use super::failure::{Code, Failure};

/// The appliance's own limit.
const TIMEOUT: Duration = Duration::from_secs(60);
const ANSWER_BYTES_MAX: u64 = 256 << 20;
const TOML: &str = "application/toml";

#[derive(Args, Default)]
pub struct Api {
    /// The appliance's config file, which says where its admin API and its token are [default: $ROCEWELL_CONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The appliance's admin API [default: the config's, or else http://127.0.0.1:9420]
    #[arg(long, global = true, value_name = "URL")]
    admin: Option<String>,
    /// The file that holds its token, such as the read-only monitor.token [default, for this machine only: admin.token in the state directory]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// For https: trust the certificates in this PEM file, and no others [default: the system's]
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Print the API's answer, or the error, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to go on waiting for a creation, deletion or rollback that takes over 20 s
    #[arg(long, global = true, value_name = "SECONDS", default_value = "600")]
    pub wait: u64,
    #[arg(skip)]
    place: OnceCell<Place>,
}

/// What the flags and the config come to.
pub struct Place {
    url: String,
    pub is_local: bool,
    pub state_dir: PathBuf,
    /// `None` for an appliance on another machine, which this machine's token is not for.
    pub token_file: Option<PathBuf>,
}

pub struct Request {
    method: &'static str,
    /// It follows `/api/v1/`.
    pub route: String,
    pub body: Option<Value>,
    pub if_match: Option<String>,
}

impl Request {
    pub fn new(method: &'static str, route: impl Into<String>) -> Self {
        Self { method, route: route.into(), body: None, if_match: None }
    }

    /// Whether it reads one resource, as `volume show` does.
    pub fn is_for_one(&self) -> bool {
        self.method == "GET" && self.route.contains('/')
    }
}

pub struct Answer {
    /// Null if there is none, and a string if it is TOML.
    pub body: Value,
    pub etag: Option<String>,
    /// The answer was 202: the work goes on.
    pub is_pending: bool,
}

impl Answer {
    pub fn settled(self) -> Result<Value, Failure> {
        let cause = "the change is under way, and not yet in effect; see `rocewell status`";
        if self.is_pending { Err(Failure::new(Code::Pending, cause)) } else { Ok(self.body) }
    }
}

/// Where to send a request, and what to present there or why there is nothing.
struct Destination {
    base: String,
    bearer: Result<String, String>,
}

impl Api {
    pub fn config_file(&self) -> Option<PathBuf> {
        super::config_file::chosen(self.config.as_deref())
    }

    /// Takes this config file, if it exists and nothing names another appliance.
    pub fn or_config(self, usual: &Path) -> Self {
        let is_usual = self.admin.is_none() && self.config_file().is_none() && usual.exists();
        Self { config: self.config.or(is_usual.then(|| usual.to_owned())), ..self }
    }

    pub fn place(&self) -> Result<&Place, Failure> {
        if let Some(place) = self.place.get() {
            return Ok(place);
        }
        let is_needed = self.admin.is_none() || self.token_file.is_none();
        let source = Source::read(self.config_file().filter(|_| is_needed).as_deref());
        let found = source.and_then(|source| source.whereabouts());
        let (state_dir, mut address, is_https) = found.map_err(|error| Failure::new(Code::Invalid, error))?;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let own = format!("{}://{address}", if is_https { "https" } else { "http" });
        let is_loopback = |uri: Uri| uri.authority().is_some_and(|it| names_loopback(it.as_str().as_bytes()));
        let url = self.admin.clone().unwrap_or_else(|| own.clone());
        let is_local = url == own || url.parse().is_ok_and(is_loopback);
        let token_file = self.token_file.clone().or(is_local.then(|| state_dir.join(TOKEN_FILE)));
        Ok(self.place.get_or_init(|| Place { url, is_local, state_dir, token_file }))
    }

    /// Once [`Self::place`] has succeeded.
    fn url(&self) -> &str {
        self.place.get().map_or("", |place| &place.url)
    }

    pub fn send(&self, method: &'static str, route: &str, body: Option<Value>) -> Result<Value, Failure> {
        self.exchange(&Request { body, ..Request::new(method, route) })?.settled()
    }

    pub fn exchange(&self, Request { method, route, body, if_match }: &Request) -> Result<Answer, Failure> {
        self.place()?;
        let (agent, is_read) = (self.agent()?, *method == "GET");
        let Destination { base, bearer } = self.destination(&agent, is_read)?;
        let url = format!("{base}/api/v1/{route}");
        let mut request =
            http::Request::builder().method(*method).uri(&url).header("Content-Type", "application/json");
        match &bearer {
            Ok(bearer) => request = request.header("Authorization", format!("Bearer {bearer}")),
            // A read on loopback needs none.
            Err(_) if is_read => {}
            Err(cause) => return Err(Failure::new(Code::Unauthorized, cause)),
        }
        if let Some(etag) = if_match {
            request = request.header("If-Match", etag);
        }
        let unreachable = |error: ureq::Error| self.unreachable(error);
        let request =
            request.body(body.as_ref().map(Value::to_string).unwrap_or_default()).map_err(Into::into);
        let mut response = request.and_then(|request| agent.run(request)).map_err(unreachable)?;
        let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        let is_toml = header("Content-Type").is_some_and(|kind| kind.starts_with(TOML));
        let (status, etag) = (response.status(), header("ETag"));
        let bytes =
            response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec().map_err(unreachable)?;
        let body = match serde_json::from_slice(&bytes) {
            _ if is_toml => Value::from(String::from_utf8_lossy(&bytes)),
            Ok(body) => body,
            Err(_) if matches!(status, StatusCode::NO_CONTENT | StatusCode::ACCEPTED) => Value::Null,
            Err(_) => {
                let cause = format!("{url} answered {status}, but not as an appliance does; see --admin");
                return Err(Failure::new(Code::Unreachable, cause));
            }
        };
        match (status, bearer) {
            _ if status.is_success() => Ok(Answer { body, etag, is_pending: status == StatusCode::ACCEPTED }),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Err(cause)) => {
                Err(Failure::new(Code::Unauthorized, cause))
            }
            (StatusCode::UNAUTHORIZED, Ok(_)) => Err(Failure::refusal(status, body)
                .explained("that is not its token, or it has just restarted; see --token-file")),
            _ => Err(Failure::refusal(status, body)),
        }
    }

    fn unreachable(&self, error: impl std::fmt::Display) -> Failure {
        Failure::new(
            Code::Unreachable,
            format_args!("cannot reach {}: {error}; see --admin and --config", self.url()),
        )
    }

    /// With HTTPS the certificate shows who is there. Otherwise the other end must prove that it has the token.
    fn destination(&self, agent: &Agent, is_read: bool) -> Result<Destination, Failure> {
        let scheme = if self.url().contains("://") { "" } else { "http://" };
        let base = format!("{scheme}{}", self.url().trim_end_matches('/'));
        let uri: Uri = base.parse().map_err(|error| self.unreachable(error))?;
        let token = match self.token() {
            Ok(token) if uri.scheme() != Some(&Scheme::HTTPS) => token,
            Err(cause) if !is_read || self.token_file.is_some() => {
                return Err(Failure::new(Code::Unauthorized, cause));
            }
            bearer => return Ok(Destination { base, bearer }),
        };
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let addresses = (host, uri.port_u16().unwrap_or(80)).to_socket_addrs();
        let local = addresses.map_err(|error| self.unreachable(error))?.filter(|it| listeners::is_local(*it));
        // Each address of a name such as localhost may be another user's, so the request goes to the one that is proven.
        let path = uri.path().trim_end_matches('/');
        let mut candidates = Vec::from_iter(local.map(|it| (format!("http://{it}{path}"), Some(it))));
        if candidates.is_empty() {
            candidates.push((base, None));
        }
        let mut outcome = Err(self.unreachable("it has no address"));
        for (base, local) in candidates {
            match self.ticket(agent, &token, &base, local) {
                Ok(bearer @ Ok(_)) => return Ok(Destination { base, bearer }),
                Ok(bearer) => outcome = outcome.or(Ok(Destination { base, bearer })),
                Err(error) => outcome = outcome.map_err(|_| self.unreachable(error)),
            }
        }
        outcome
    }

    /// `local` is the address of `base`, if that is on this machine.
    fn ticket(
        &self,
        agent: &Agent,
        token: &str,
        base: &str,
        local: Option<SocketAddr>,
    ) -> Result<Result<String, String>, ureq::Error> {
        let challenge = Challenge::new(token.as_bytes());
        let mut response = agent
            .get(format!("{base}/api/v1/log-level"))
            .header(CHALLENGE_HEADER, challenge.header())
            .call()?;
        if response.status() == StatusCode::BAD_REQUEST
            && response.body_mut().read_to_string()?.contains("HTTPS")
        {
            return Ok(Err(format!(
                "{base} speaks HTTPS only; give --admin a URL that begins with https://"
            )));
        }
        let proof = response.headers().get(PROOF_HEADER).and_then(|proof| proof.to_str().ok());
        let Some(proven) = proof.and_then(|proof| challenge.verify(proof)) else {
            return Ok(Err(format!(
                "what answers at {base} is not the appliance, or that is not its token, or it is an older version that needs `rocewell restart`; see --admin and --token-file"
            )));
        };
        Ok(match local.filter(|local| !listeners::covers(proven.address, *local) && !self.trusts(*local)) {
            Some(local) => Err(format!(
                "the appliance listens on {}, and another user's program passes {local} on to it; see --admin",
                proven.address
            )),
            None => Ok(proven.ticket),
        })
    }

    /// Whether a tunnel or a proxy belongs to a user who could read the token anyway.
    fn trusts(&self, address: SocketAddr) -> bool {
        let file_owner = self.token_path().and_then(|path| path.metadata().ok()).map(|found| found.uid());
        let trusted = [Some(0), Some(rustix::process::geteuid().as_raw()), file_owner];
        let owners = listeners::owners(address);
        !owners.is_empty() && owners.into_iter().all(|owner| trusted.contains(&Some(owner)))
    }

    fn token(&self) -> Result<String, String> {
        let path = self.token_path().ok_or("an appliance that is not on loopback needs --token-file")?;
        let token = fs::read_to_string(path).map_err(|error| {
            format!("cannot read the token in {}: {error}; see --token-file and --config", path.display())
        })?;
        Ok(token.trim().to_owned())
    }

    fn token_path(&self) -> Option<&PathBuf> {
        self.place.get()?.token_file.as_ref()
    }

    /// The token goes to the appliance alone: through no proxy, and after no redirect.
    fn agent(&self) -> Result<Agent, Failure> {
        let settings = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let settings = settings.timeout_global(Some(TIMEOUT)).build();
        let secure = |host: &str| {
            rocewell_client::https::agent(settings.clone(), host, self.ca_file.as_deref())
                .map_err(|error| Failure::new(Code::Invalid, error))
        };
        match self.url().parse().ok().filter(|uri: &Uri| uri.scheme() == Some(&Scheme::HTTPS)) {
            Some(uri) => secure(uri.host().unwrap_or_default().trim_matches(['[', ']'])),
            // A bad file is refused even where it goes unused.
            None if self.ca_file.is_some() => secure("localhost").map(|_| settings.new_agent()),
            None => Ok(settings.new_agent()),
        }
    }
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
            let api = Api { admin: Some(admin.into()), ..Api::default() };
            assert_eq!(api.place().unwrap().token_file.is_some(), is_sent, "{admin}");
        }
    }
}
