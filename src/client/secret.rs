use std::str::FromStr;

use rocewell_auth::{Key, Keys};

use crate::Error;

/// A key for DH-HMAC-CHAP, parsed from the text that `nvme gen-dhchap-key` prints. Its `Debug` shows nothing.
///
/// ```
/// let secret = "DHHC-1:00:Rit4qiHOTSTUofp7pfFl9RdJuRSSyXTzhcAAMnolOlOAlAGU:".parse()?;
/// let options = rocewell::block::Options::new().host("nqn.2026-12.com.example:app1").secret(secret);
/// # Ok::<(), rocewell::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Secret(Key);

impl FromStr for Secret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self).map_err(Error::invalid)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Secrets {
    pub host: Option<Secret>,
    pub controller: Option<Secret>,
}

impl Secrets {
    pub fn keys(&self) -> Result<Option<Keys>, Error> {
        match (self.host.clone(), self.controller.clone().map(|secret| secret.0)) {
            (None, Some(_)) => Err(Error::invalid("a controller's secret needs the host's secret too")),
            (host, controller) => Ok(host.map(|Secret(host)| Keys { host, controller })),
        }
    }
}

/// For options that have `secrets`.
macro_rules! secret_setters {
    () => {
        /// The key to prove if the target asks for one.
        pub fn secret(mut self, secret: $crate::Secret) -> Self {
            self.secrets.host = Some(secret);
            self
        }

        /// The key that the target must prove in return. With it, a target that asks for no key is refused.
        pub fn controller_secret(mut self, secret: $crate::Secret) -> Self {
            self.secrets.controller = Some(secret);
            self
        }
    };
}
pub(super) use secret_setters;
