//! HTTPS for the library and the commands: whom they trust, and TLS beneath ureq.
//!
//! ureq's own takes no verifier, and checks the certificate against the host that it connects to.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, InvalidMessage, RootCertStore,
    SignatureScheme, StreamOwned,
};
use ureq::Agent;
use ureq::config::Config;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, TcpConnector, Transport,
    TransportAdapter,
};

use crate::{Error, ErrorKind};

/// An agent that speaks only TLS, to a server that proves to be `host`, whatever address a request names. It trusts
/// the certificates in `ca_file`, or else the system's.
pub fn agent(config: Config, host: &str, ca_file: Option<&Path>) -> Result<Agent, Error> {
    agent_over(TcpConnector::default(), config, host, ca_file)
}

/// The same, on the connections that `tcp` makes.
pub(crate) fn agent_over(
    tcp: impl Connector,
    config: Config,
    host: &str,
    ca_file: Option<&Path>,
) -> Result<Agent, Error> {
    let name = ServerName::try_from(host.to_owned())
        .map_err(|_| Error::invalid(format!("no certificate can be for the host {host:?}")))?;
    let tls = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the default provider has the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(ca_file)?))
        .with_no_client_auth();
    let connector = tcp.chain(TlsConnector { config: tls.into(), name });
    Ok(Agent::with_parts(config, connector, DefaultResolver::default()))
}

/// The web's rules, and one more that OpenSSL and Go have: a server may present a trusted certificate itself, even
/// one that is marked as a CA's, as `openssl req -x509` marks them.
#[derive(Debug)]
struct Verifier {
    web: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl Verifier {
    fn new(ca_file: Option<&Path>) -> Result<Self, Error> {
        let trusted =
            ca_file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), read_bundle)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let web =
            WebPkiServerVerifier::builder_with_provider(roots.into(), default_provider().into()).build();
        let web = web.map_err(|_| match ca_file {
            Some(path) => Error::invalid(format!("{} holds no certificate in PEM", path.display())),
            None => Error::invalid("this machine trusts no CA; install ca-certificates, or name a CA's file"),
        })?;
        Ok(Self { web, trusted })
    }
}

/// Whatever byte order marks and blanks an editor has added.
fn read_bundle(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let content = fs::read(path)
        .map_err(|error| Error::invalid(format!("cannot read the CA's file {}: {error}", path.display())))?;
    let text = String::from_utf8_lossy(&content).replace('\u{feff}', "");
    let pem = Vec::from_iter(text.lines().map(str::trim)).join("\n").replace("-----BEGIN", "\n-----BEGIN");
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>();
    all.map_err(|_| Error::invalid(format!("{} has a damaged certificate", path.display())))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.web.verify_server_cert(own, intermediates, name, ocsp, now) {
            // Its dates have been checked by then.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                if !self.trusted.iter().any(|trusted| trusted[..] == own[..]) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.web.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.web.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.web.supported_verify_schemes()
    }
}

#[derive(Debug)]
struct TlsConnector {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl<Socket: Transport> Connector<Socket> for TlsConnector {
    type Out = TlsTransport<Socket>;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        socket: Option<Socket>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        let Some(socket) = socket else { return Ok(None) };
        let mut socket = TransportAdapter::new(socket, details.current_time.clone());
        socket.set_timeout(details.timeout);
        let mut tls =
            ClientConnection::new(self.config.clone(), self.name.clone()).map_err(io::Error::other)?;
        if let Err(error) = tls.complete_io(&mut socket) {
            // The alert tells the server why, and rustls has written only the record before it.
            while tls.wants_write() && tls.write_tls(&mut socket).is_ok_and(|written| written > 0) {}
            return Err(explain(error).into());
        }
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(TlsTransport { stream: StreamOwned::new(tls, socket), buffers }))
    }
}

/// Puts an [`Error`] in place of TLS's own reason for a failed handshake.
fn explain(error: io::Error) -> io::Error {
    use CertificateError::{BadSignature, UnknownIssuer};
    let (kind, cause) = match error.downcast() {
        Ok(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)) => (
            ErrorKind::PermissionDenied,
            "the server's certificate is from no CA that is trusted; name the file of the CA that signed it"
                .into(),
        ),
        Ok(error @ rustls::Error::InvalidCertificate(_)) => (ErrorKind::PermissionDenied, error.to_string()),
        Ok(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => {
            (ErrorKind::Protocol, "the server does not speak HTTPS on this port".into())
        }
        Ok(error) => (ErrorKind::Protocol, format!("the TLS handshake failed: {error}")),
        Err(error) => return error,
    };
    io::Error::other(Error::new(kind, cause))
}

struct TlsTransport<Socket: Transport> {
    stream: StreamOwned<ClientConnection, TransportAdapter<Socket>>,
    buffers: LazyBuffers,
}

impl<Socket: Transport> Transport for TlsTransport<Socket> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl<Socket: Transport> fmt::Debug for TlsTransport<Socket> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("TlsTransport").field(&self.stream.sock.inner()).finish()
    }
}
