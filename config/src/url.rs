//! The address of an HTTP server.

use std::fmt;
use std::str::FromStr;

use http::Uri;

use crate::values::textual;

/// With `http` or `https`, a host, and no password. A wrong one is not quoted, since it may have one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url(Uri);

impl Url {
    /// Some services take a key in the query.
    pub fn with_query(text: &str) -> Result<Self, String> {
        let uri = text.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.filter(|uri| uri.host().is_some_and(|host| !host.is_empty()) && text.len() <= 2048);
        let uri = uri.ok_or("a URL is like \"http://192.0.2.9:4318\", with http or https")?;
        match uri.authority().map_or("", |authority| authority.as_str()) {
            authority if authority.contains('@') => {
                Err("a URL may have no user or password; put them in OTEL_EXPORTER_OTLP_HEADERS".into())
            }
            authority if uri.port_u16().is_none_or(|port| port == 0) && uri.host() != Some(authority) => {
                Err("a URL's port must be from 1 to 65535".into())
            }
            _ => Ok(Self(uri)),
        }
    }

    pub fn uri(&self) -> &Uri {
        &self.0
    }

    /// With `path`, which must be fit for a URL, after its own.
    pub fn join(&self, path: &str) -> Uri {
        let query = self.0.query().map(|query| format!("?{query}")).unwrap_or_default();
        let joined = format!("{}/{path}{query}", self.0.path().trim_end_matches('/'));
        let joined = http::uri::Builder::from(self.0.clone()).path_and_query(joined).build();
        joined.expect("its parts come from a URL that is far from the longest")
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl FromStr for Url {
    type Err = String;

    /// For the config, which the audit record and the support bundle show.
    fn from_str(text: &str) -> Result<Self, String> {
        let url = Self::with_query(text)?;
        if url.0.query().is_some() {
            return Err(
                "a URL here may have no query, which may hold a key; use OTEL_EXPORTER_OTLP_ENDPOINT".into(),
            );
        }
        Ok(url)
    }
}

textual!(Url, "a URL");
