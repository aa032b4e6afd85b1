//! What the commands' operands name.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use rocewell::block;
use rocewell::object::{self, Bucket};

use super::error::{Result, refused};

/// `B` is a bucket's URL, until it has been [opened](super::access::Access::open).
#[derive(Clone, Debug)]
pub enum Place<B = Bucket> {
    Path(PathBuf),
    /// The key is empty for the whole bucket.
    Object(B, String),
    Volume(block::Url),
}

pub type Operand = Place<object::Url>;

pub fn operand() -> impl TypedValueParser<Value = Operand> {
    OsStringValueParser::new().try_map(parse)
}

fn parse(operand: OsString) -> Result<Operand> {
    let url =
        operand.to_str().and_then(|text| text.split_once("://")).filter(|(scheme, _)| !scheme.contains('/'));
    match url {
        None if operand.is_empty() => refused("it is empty"),
        None if looks_like_url(&operand.to_string_lossy()) => refused(
            "it looks like a mistyped URL; write SCHEME://HOST:PORT/..., such as \
             s3+rdma://192.0.2.1:9000/BUCKET/KEY, or begin a path with ./",
        ),
        None => Ok(Place::Path(operand.into())),
        Some((scheme, rest)) if scheme.to_ascii_lowercase().starts_with("s3") => {
            let mut parts = rest.splitn(3, '/');
            let [host, bucket, key] = [(); 3].map(|()| parts.next().unwrap_or_default());
            Ok(Place::Object(format!("{scheme}://{host}/{bucket}").parse()?, key.to_owned()))
        }
        Some((scheme, rest)) => Ok(Place::Volume(format!("{scheme}://{rest}").parse()?)),
    }
}

/// As a path it would get a copy that never leaves this machine. A time of day in a name is no port.
fn looks_like_url(text: &str) -> bool {
    const SCHEMES: [&str; 8] =
        ["s3", "s3+http", "s3+https", "s3+rdma", "s3+rdma+https", "direct", "nvme+rdma", "nvme+tcp"];
    let is_scheme = |name: &str| SCHEMES.iter().any(|scheme| scheme.eq_ignore_ascii_case(name));
    let is_port = |port: &str| port.len() > 2 && port.parse::<u16>().is_ok();
    text.split_once([':', ';']).is_some_and(|(name, _)| is_scheme(name))
        || text.split_once('/').is_some_and(|(first, rest)| {
            (is_scheme(first) && (first.contains('+') || rest.starts_with('/')))
                || first.parse::<SocketAddr>().is_ok()
                || first.rsplit_once(':').is_some_and(|(_, port)| port.is_empty() || is_port(port))
        })
}

/// What the keys beneath this one begin with. `logs` has `logs/1`, and not `logs-old/1`.
pub fn prefix_of(key: &str) -> String {
    if key.is_empty() || key.ends_with('/') { key.to_owned() } else { format!("{key}/") }
}

impl Place {
    /// Whether a copy goes into it, under the source's name.
    pub fn is_directory(&self) -> bool {
        match self {
            Self::Path(path) => path.is_dir() || path.as_os_str().as_bytes().ends_with(b"/"),
            Self::Object(_, key) => prefix_of(key) == *key,
            Self::Volume(_) => false,
        }
    }

    pub fn last_name(&self) -> Option<&OsStr> {
        match self {
            Self::Path(path) => path.file_name(),
            Self::Object(_, key) => key.rsplit('/').next().map(OsStr::new),
            Self::Volume(_) => None,
        }
    }

    /// A key may be any text, so only a plain relative path is let into a directory.
    pub fn join(&self, name: &OsStr) -> Result<Self> {
        let is_plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
        match (self, name.to_str()) {
            (Self::Path(path), _) if name.as_bytes().split(|byte| *byte == b'/').all(is_plain) => {
                Ok(Self::Path(path.join(name)))
            }
            (Self::Path(_), _) => refused("its name is not a path inside the destination"),
            (Self::Object(bucket, key), Some(name)) => {
                Ok(Self::Object(bucket.clone(), prefix_of(key) + name))
            }
            (Self::Object(..), None) => refused("its name is not UTF-8, as a key must be"),
            (Self::Volume(_), _) => refused("a volume cannot hold a tree"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(formatter),
            Self::Object(bucket, key) => write!(formatter, "{}/{key}", bucket.url()),
            Self::Volume(url) => url.fmt(formatter),
        }
    }
}
