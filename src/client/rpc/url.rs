use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::Error;
use crate::client::fabric;

/// `rpc://IP:PORT`: the echo service of an appliance's direct listener. The port is 4420 if it is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Url(SocketAddr);

impl Url {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let place = text.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("rpc"));
        let (_, place) = place.ok_or_else(|| Error::invalid(format!("{text:?} is not rpc://IP:PORT")))?;
        fabric::parse_address(place.strip_suffix('/').unwrap_or(place)).map(Self).map_err(Error::invalid)
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rpc://{}", self.0)
    }
}
