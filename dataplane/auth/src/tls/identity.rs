//! PSK identities, and the derivation of the key that goes with each (NVMe over TCP specification, TLS PSK and PSK
//! identity derivation).

use base64_simd::STANDARD;
use hkdf::Hkdf;
use sha2::{Sha256, Sha384};
use subtle::ConstantTimeEq;

use super::key::{Derivation, HostTlsKey, TlsKey};
use crate::Names;
use crate::hash::Hash;

/// Of an NQN.
const NAME_BYTES_MAX: usize = 223;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdentityError {
    #[error(
        "its PSK identity is not of the form `NVMe0R01 HOST SUBSYSTEM` or `NVMe1R01 HOST SUBSYSTEM DIGEST`"
    )]
    Form,
    #[error("it offers a generated PSK, and secure channel concatenation is not supported")]
    Generated,
    #[error("its key is for another hash than the host's key here")]
    OtherHash,
    #[error("its key is not the host's key here")]
    OtherKey,
    #[error("the two NQNs are too long for a PSK identity of version 0; use version 1")]
    TooLong,
}

/// What a handshake is made with.
#[derive(Clone)]
pub struct Psk {
    pub identity: String,
    /// 32 bytes for SHA-256, or 48 for SHA-384.
    pub secret: Vec<u8>,
}

/// As a host offers it.
#[derive(Clone, Copy, Debug)]
pub struct PskIdentity<'a> {
    pub host: &'a str,
    pub subsystem: &'a str,
    hash: Hash,
    /// Version 1 has one.
    digest: Option<&'a str>,
}

impl<'a> PskIdentity<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, IdentityError> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains(char::is_control));
        let fields = Vec::from_iter(text.ok_or(IdentityError::Form)?.splitn(5, ' '));
        let (tag, host, subsystem, digest) = match fields[..] {
            [tag, host, subsystem] if tag.starts_with("NVMe0") => (tag, host, subsystem, None),
            [tag, host, subsystem, digest] if tag.starts_with("NVMe1") => {
                (tag, host, subsystem, Some(digest))
            }
            _ => return Err(IdentityError::Form),
        };
        let hash = match &tag["NVMe0".len()..] {
            "R01" => Hash::Sha256,
            "R02" => Hash::Sha384,
            "G01" | "G02" => return Err(IdentityError::Generated),
            _ => return Err(IdentityError::Form),
        };
        let are_names = [host, subsystem].iter().all(|name| (1..=NAME_BYTES_MAX).contains(&name.len()));
        are_names.then_some(Self { host, subsystem, hash, digest }).ok_or(IdentityError::Form)
    }

    pub fn version(&self) -> u8 {
        self.digest.is_some().into()
    }
}

impl HostTlsKey {
    /// The controller's side: what the host has, if it has this key.
    pub fn psk_for(&self, offered: &PskIdentity<'_>) -> Result<Psk, IdentityError> {
        let names = Names { host: offered.host, subsystem: offered.subsystem };
        if offered.hash != self.key.hash() {
            return Err(IdentityError::OtherHash);
        }
        let Some(digest) = offered.digest else { return self.key.psk_of_version_0(names, self.derivation) };
        // The host's own comes first: a key that is retained as it is has the same digest by both.
        for derivation in [self.derivation, Derivation::Standard, Derivation::Compat] {
            let retained = self.key.retained(names.host, derivation)?;
            if bool::from(self.key.digest(&retained, names).as_bytes().ct_eq(digest.as_bytes())) {
                return self.key.psk_of_version_1(names, derivation);
            }
        }
        Err(IdentityError::OtherKey)
    }
}

impl TlsKey {
    pub fn psk_of_version_0(&self, names: Names<'_>, derivation: Derivation) -> Result<Psk, IdentityError> {
        let identity = format!("NVMe0R{:02} {} {}", self.hash() as u8, names.host, names.subsystem);
        let secret =
            self.derive(&self.retained(names.host, derivation)?, "nvme-tls-psk", &identity, derivation)?;
        Ok(Psk { identity, secret })
    }

    pub fn psk_of_version_1(&self, names: Names<'_>, derivation: Derivation) -> Result<Psk, IdentityError> {
        let retained = self.retained(names.host, derivation)?;
        let (hash, digest) = (self.hash() as u8, self.digest(&retained, names));
        let secret = self.derive(&retained, "nvme-tls-psk", &format!("{hash:02} {digest}"), derivation)?;
        Ok(Psk { identity: format!("NVMe1R{hash:02} {} {} {digest}", names.host, names.subsystem), secret })
    }

    fn retained(&self, host: &str, derivation: Derivation) -> Result<Vec<u8>, IdentityError> {
        match self.0.transform {
            None => Ok(self.0.secret.clone()),
            Some(_) => self.derive(&self.0.secret, "HostNQN", host, derivation),
        }
    }

    fn digest(&self, retained: &[u8], Names { host, subsystem }: Names<'_>) -> String {
        let text = format!("{host} {subsystem} NVMe-over-Fabrics");
        STANDARD.encode_to_string(self.hash().hmac(retained, &[text.as_bytes()]))
    }

    /// HKDF-Extract with no salt, and HKDF-Expand-Label to the length of `input`.
    fn derive(
        &self,
        input: &[u8],
        label: &str,
        context: &str,
        by: Derivation,
    ) -> Result<Vec<u8>, IdentityError> {
        let (label, length) = (format!("tls13 {label}"), input.len() as u16);
        let (label, context) = (label.as_bytes(), context.as_bytes());
        let info = match by {
            Derivation::Standard => {
                let context_length = u8::try_from(context.len()).map_err(|_| IdentityError::TooLong)?;
                [&length.to_be_bytes()[..], &[label.len() as u8], label, &[context_length], context].concat()
            }
            Derivation::Compat => [&length.to_le_bytes()[..], label, context].concat(),
        };
        let mut output = vec![0; input.len()];
        match self.hash() {
            Hash::Sha256 => Hkdf::<Sha256>::new(None, input).expand(&info, &mut output),
            _ => Hkdf::<Sha384>::new(None, input).expand(&info, &mut output),
        }
        .expect("it is as long as one hash");
        Ok(output)
    }
}
