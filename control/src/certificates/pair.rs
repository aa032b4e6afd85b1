//! A certificate chain and its key, as read from their two files.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use humantime::format_rfc3339_seconds as timestamp;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{InconsistentKeys, ServerConfig};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// Shorter than the 30 days at which certbot renews, so that a renewal that works is never warned of.
const EXPIRY_WARNING: Duration = Duration::from_secs(14 * 24 * 3600);
const FILE_BYTES_MAX: u64 = 1 << 20;

/// None has a parser's own words for a key, which may quote it.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("cannot read {path}: {source}")]
    Read { field: &'static str, path: PathBuf, source: io::Error },
    #[error("{0} does not hold a certificate in PEM")]
    NoCertificate(PathBuf),
    #[error("the first certificate in {0} is damaged, or is not of X.509 version 3")]
    Malformed(PathBuf),
    #[error(
        "a certificate of the chain in {0} is damaged, or its BEGIN or END line is; join the files again"
    )]
    BrokenChain(PathBuf),
    #[error("{0} does not hold an unencrypted private key in PEM")]
    NoKey(PathBuf),
    #[error("the key in {0} is damaged, or is not RSA of 2048 bits or more, ECDSA or Ed25519")]
    Unsupported(PathBuf),
    #[error("the first certificate in {chain} does not match the key in {key}; the server's own comes first")]
    Mismatch { chain: PathBuf, key: PathBuf },
    /// A key that is pasted in place of its file's name must not be quoted.
    #[error("{0} takes the name of a file, not what it holds")]
    Pasted(&'static str),
}

impl CertificateError {
    /// The setting at fault.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Read { field, .. } | Self::Pasted(field) => field,
            Self::NoCertificate(_) | Self::Malformed(_) | Self::Mismatch { .. } => "tls_cert_file",
            Self::BrokenChain(_) => "tls_cert_file",
            Self::NoKey(_) | Self::Unsupported(_) => "tls_key_file",
        }
    }
}

/// Why clients refuse a certificate, or soon will.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Lapse {
    #[error("is not valid until {}", timestamp(*.0))]
    NotYetValid(SystemTime),
    #[error("expires soon, at {}", timestamp(*.0))]
    Expiring(SystemTime),
    #[error("expired at {}", timestamp(*.0))]
    Expired(SystemTime),
}

impl Lapse {
    pub fn cure(self) -> &'static str {
        match self {
            Self::NotYetValid(_) => "see whether this machine's clock is right",
            Self::Expiring(_) | Self::Expired(_) => "renew it, and run `rocewell reload`",
        }
    }
}

pub struct Certificate {
    key: Arc<CertifiedKey>,
    pub(super) not_before: SystemTime,
    pub not_after: SystemTime,
    /// The host names and addresses that it is for.
    pub names: Vec<String>,
}

impl Certificate {
    /// It blocks. The dates are not judged.
    pub fn read(chain_file: &Path, key_file: &Path) -> Result<Self, CertificateError> {
        let text = read_pem(chain_file, "tls_cert_file")?;
        let chain = Vec::from_iter(CertificateDer::pem_slice_iter(text.as_bytes()).map_while(Result::ok));
        let first = chain.first().ok_or_else(|| CertificateError::NoCertificate(chain_file.into()))?;
        let malformed = || CertificateError::Malformed(chain_file.into());
        // The strict profile refuses some that clients take, such as those with a long serial number.
        let parsed = CertificateInner::<Raw>::from_der(first).map_err(|_| malformed())?;
        // The parser takes a section whose first line it does not know for a comment.
        let is_whole = text.matches("CERTIFICATE-").count() == 2 * chain.len();
        if !is_whole || chain[1..].iter().any(|other| CertificateInner::<Raw>::from_der(other).is_err()) {
            return Err(CertificateError::BrokenChain(chain_file.into()));
        }
        let key = PrivateKeyDer::from_pem_slice(read_pem(key_file, "tls_key_file")?.as_bytes())
            .map_err(|_| CertificateError::NoKey(key_file.into()))?;
        let key = CertifiedKey::from_der(chain, key, &default_provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
                CertificateError::Mismatch { chain: chain_file.into(), key: key_file.into() }
            }
            rustls::Error::InvalidCertificate(_) => malformed(),
            _ => CertificateError::Unsupported(key_file.into()),
        })?;
        let fields = parsed.tbs_certificate();
        let names = fields.get_extension::<SubjectAltName>().map_err(|_| malformed())?;
        Ok(Self {
            key: Arc::new(key),
            not_before: fields.validity().not_before.to_system_time(),
            not_after: fields.validity().not_after.to_system_time(),
            names: names.iter().flat_map(|(_, names)| &names.0).filter_map(name).collect(),
        })
    }

    pub fn lapse(&self, now: SystemTime) -> Option<Lapse> {
        if now < self.not_before {
            Some(Lapse::NotYetValid(self.not_before))
        } else if now > self.not_after {
            Some(Lapse::Expired(self.not_after))
        } else {
            (now + EXPIRY_WARNING > self.not_after).then_some(Lapse::Expiring(self.not_after))
        }
    }

    pub fn is_valid(&self, now: SystemTime) -> bool {
        (self.not_before..=self.not_after).contains(&now)
    }

    /// TLS 1.2 and 1.3. It has sessions of its own, so none that began with another certificate is resumed.
    pub(super) fn server_config(&self) -> ServerConfig {
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("the default provider has the default versions")
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.key.clone())));
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config
    }
}

fn name(name: &GeneralName) -> Option<String> {
    match name {
        GeneralName::DnsName(name) => Some(name.as_str().escape_debug().to_string()),
        GeneralName::IpAddress(octets) => {
            let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    }
}

/// Without the byte order marks and blanks that editors add, also in the middle of files that were joined. Empty
/// unless it is a small file: it looks first, as opening a FIFO would hang.
fn read_pem(path: &Path, field: &'static str) -> Result<String, CertificateError> {
    if path.to_string_lossy().contains("-----BEGIN") {
        return Err(CertificateError::Pasted(field));
    }
    let is_small = fs::metadata(path).map(|found| found.is_file() && found.len() <= FILE_BYTES_MAX);
    let content = is_small.and_then(|is_small| if is_small { fs::read(path) } else { Ok(Vec::new()) });
    let content = content.map_err(|source| CertificateError::Read { field, path: path.into(), source })?;
    let text = String::from_utf8_lossy(&content).replace('\u{feff}', "");
    let lines =
        text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    // `cat` puts two files on one line if the first has no final newline.
    Ok(Vec::from_iter(lines).join("\n").replace("-----BEGIN", "\n-----BEGIN"))
}
