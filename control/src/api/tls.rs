//! The admin API's certificate.

use std::path::Path;
use std::sync::Arc;

use rocewell_config::Admin;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ServerConfig};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {0}: {1}")]
    Read(String, std::io::Error),
    /// Without the parser's own words, which may quote the key.
    #[error("{0} does not hold {1} in PEM")]
    Content(String, &'static str),
    #[error("tls_cert_file and tls_key_file cannot be used together: {0}")]
    Pair(#[from] rustls::Error),
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far longer build")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// `None` if the config asks for no TLS.
pub fn acceptor(admin: &Admin) -> Result<Option<TlsAcceptor>, TlsError> {
    let (Some(cert_file), Some(key_file)) = (&admin.tls_cert_file, &admin.tls_key_file) else {
        return Ok(None);
    };
    let chain = CertificateDer::pem_file_iter(cert_file)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
        .map_err(unusable(cert_file, "a certificate"))?;
    let key =
        PrivateKeyDer::from_pem_file(key_file).map_err(unusable(key_file, "an unencrypted private key"))?;
    let config = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(Some(Arc::new(config).into()))
}

fn unusable(path: &Path, wanted: &'static str) -> impl FnOnce(pem::Error) -> TlsError {
    let path = path.display().to_string();
    move |error| match error {
        pem::Error::Io(error) => TlsError::Read(path, error),
        _ => TlsError::Content(path, wanted),
    }
}
