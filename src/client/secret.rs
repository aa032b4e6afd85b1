use std::str::FromStr;

use rocewell_auth::{Derivation, Key, Keys, Names, Psk};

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

/// A pre-shared key for NVMe/TCP, parsed from the text that `nvme gen-tls-key` prints. Its `Debug` shows nothing.
///
/// ```
/// let key = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:".parse()?;
/// let options = rocewell::block::Options::new().host("nqn.2026-12.com.example:app1").tls_key(key);
/// # Ok::<(), rocewell::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TlsKey {
    key: rocewell_auth::TlsKey,
    derivation: Derivation,
}

impl TlsKey {
    /// The same key, for a target that derives from it as libnvme did before 1.15. Rocewell never needs this.
    #[must_use]
    pub fn compat(self) -> Self {
        Self { derivation: Derivation::Compat, ..self }
    }

    /// Version 0 goes first, as SPDK knows no other. Long names have only version 1.
    pub(super) fn offers(&self, names: Names<'_>) -> Result<Vec<Psk>, Error> {
        let newer = self.key.psk_of_version_1(names, self.derivation).map_err(Error::invalid)?;
        Ok(self.key.psk_of_version_0(names, self.derivation).into_iter().chain([newer]).collect())
    }
}

impl FromStr for TlsKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self { key: text.parse().map_err(Error::invalid)?, derivation: Derivation::Standard })
    }
}

/// Who a client says that it is, and its keys.
#[derive(Clone, Debug)]
pub(super) struct Host {
    pub nqn: String,
    pub secret: Option<Secret>,
    pub controller_secret: Option<Secret>,
}

impl Host {
    pub fn new() -> Self {
        Self { nqn: "nqn.2026-12.io.rocewell:client".to_owned(), secret: None, controller_secret: None }
    }

    pub fn keys(&self) -> Result<Option<Keys>, Error> {
        match (self.secret.clone(), self.controller_secret.clone().map(|secret| secret.0)) {
            (None, Some(_)) => Err(Error::invalid("a controller's secret needs the host's secret too")),
            (host, controller) => Ok(host.map(|Secret(host)| Keys { host, controller })),
        }
    }
}

/// The builder methods of some options whose field `host` is a [`Host`].
macro_rules! host_setters {
    () => {
        /// The NQN that the target knows this host by. The default is `nqn.2026-12.io.rocewell:client`.
        pub fn host(self, nqn: impl Into<String>) -> Self {
            Self { host: Host { nqn: nqn.into(), ..self.host }, ..self }
        }

        /// The key to prove if the target asks for one.
        pub fn secret(self, secret: $crate::Secret) -> Self {
            Self { host: Host { secret: Some(secret), ..self.host }, ..self }
        }

        /// The key that the target must prove in return. With it, a target that asks for no key is refused.
        pub fn controller_secret(self, secret: $crate::Secret) -> Self {
            Self { host: Host { controller_secret: Some(secret), ..self.host }, ..self }
        }
    };
}
pub(super) use host_setters;
