use std::fmt;
use std::str::FromStr;

use ureq::http::uri::Authority;

use crate::Error;
use crate::url::{self, Parts};

const FORMS: &str = "use s3+rdma://HOST:PORT/BUCKET, or the same with s3+http, s3+https or s3+rdma+https";
const SCHEMES: [(&str, Scheme); 4] = [
    ("s3+http", Scheme { wants_rdma: false, is_https: false }),
    ("s3+https", Scheme { wants_rdma: false, is_https: true }),
    ("s3+rdma", Scheme { wants_rdma: true, is_https: false }),
    ("s3+rdma+https", Scheme { wants_rdma: true, is_https: true }),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Scheme {
    wants_rdma: bool,
    is_https: bool,
}

/// A bucket's URL, for a program that wants to check one before it connects.
///
/// | Scheme | Requests | Data |
/// |---|---|---|
/// | `s3+http` | HTTP | HTTP |
/// | `s3+https` | HTTPS | HTTPS |
/// | `s3+rdma` | HTTP | RoCE if it can be, or else HTTP |
/// | `s3+rdma+https` | HTTPS | RoCE, which is not encrypted, if it can be, or else HTTPS |
///
/// The port is 80 or 443 if it is left out, and an IPv6 address goes in brackets.
///
/// ```
/// let url: rocewell::object::Url = "s3+rdma://store.example:9000/models".parse()?;
/// assert_eq!((url.host(), url.port(), url.bucket()), ("store.example", 9000, "models"));
/// assert!(url.wants_rdma());
/// # Ok::<(), rocewell::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    scheme: Scheme,
    pub(super) authority: Authority,
    bucket: String,
}

impl Url {
    /// Whether its scheme is `s3+rdma` or `s3+rdma+https`.
    pub fn wants_rdma(&self) -> bool {
        self.scheme.wants_rdma
    }

    /// Whether its requests are encrypted.
    pub fn is_https(&self) -> bool {
        self.scheme.is_https
    }

    /// A name or an IP address, without brackets.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    /// Of HTTP or HTTPS.
    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.is_https() { 443 } else { 80 })
    }

    /// The bucket's name.
    pub fn bucket(&self) -> &str {
        &self.bucket
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |problem: String| Error::invalid(format!("{problem}; {FORMS}"));
        let Parts { scheme, place, path } = url::split(text, &SCHEMES).map_err(bad)?;
        let is_plain = |found: &Authority| {
            let port = found.port_u16().filter(|port| *port != 0).map(|port| format!(":{port}"));
            !found.host().is_empty() && place == format!("{}{}", found.host(), port.unwrap_or_default())
        };
        // The text is left out, as it may hold a password.
        let authority =
            place.parse().ok().filter(is_plain).ok_or_else(|| bad("the host or port is malformed".into()))?;
        let bucket = path.map_or("", |path| path.strip_suffix('/').unwrap_or(path));
        check_bucket(bucket).map_err(bad)?;
        Ok(Self { scheme, authority, bucket: bucket.to_owned() })
    }
}

pub(super) fn check_bucket(bucket: &str) -> Result<(), String> {
    let is_name = bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
        && bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    if is_name { Ok(()) } else { Err(format!("{bucket:?} is not a bucket's name")) }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _) = SCHEMES.iter().find(|(_, scheme)| *scheme == self.scheme).expect("each has a name");
        write!(formatter, "{name}://{}/{}", self.authority, self.bucket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls() {
        let url: Url = "S3+HTTP://[2001:db8::1]/a.b/".parse().unwrap();
        assert_eq!((url.host(), url.port(), url.wants_rdma()), ("2001:db8::1", 80, false));
        assert_eq!(url.to_string(), "s3+http://[2001:db8::1]/a.b");
        for (text, wants_rdma) in [("s3+https://h/b", false), ("s3+rdma+https://h/b", true)] {
            let url: Url = text.parse().unwrap();
            assert_eq!((url.port(), url.is_https(), url.wants_rdma()), (443, true, wants_rdma));
            assert_eq!(url.to_string(), text);
        }
        for bad in [
            "s3://h/b",
            "s3+rdma://h",
            "s3+rdma://h/b/k",
            "s3+rdma://u@h/b",
            "s3+rdma://h:65536/b",
            "s3+rdma://:1/b",
        ] {
            assert!(bad.parse::<Url>().is_err(), "{bad}");
        }
    }
}
