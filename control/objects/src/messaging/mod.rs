//! Control's half of the services by messages. Each client has a thread, for as long as it is connected.

mod refusals;
mod report;
mod scan;
mod stream;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rocewell_boundary::{RdmaChannelKind, RdmaChannelRequest, RefusalCode, SessionId};
use rocewell_wire::blob::is_sender;
use rocewell_wire::direct::{Code, ConnectRequest};
use rocewell_wire::messaging::{EAGER_MAX, Offer, rpc};
use rocewell_wire::sigv4::{self, Authorization};

use self::refusals::Refusals;
use self::report::Report;
use crate::catalog::Denial;
use crate::transfers::TransferError;
use crate::{Catalog, Origin, StoreError, Transfers};

type Result<T, E = ServiceError> = std::result::Result<T, E>;

/// What a client is told of a refusal or of an end.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct ServiceError {
    pub code: Code,
    pub cause: String,
}

impl ServiceError {
    pub fn new(code: Code, cause: impl ToString) -> Self {
        Self { code, cause: cause.to_string() }
    }
}

/// A client that is connected. Dropping this disconnects it.
pub struct ServiceConnection {
    /// The appliance's.
    pub offer: Vec<u8>,
    transfers: Arc<Transfers>,
    channel: SessionId,
}

impl Drop for ServiceConnection {
    fn drop(&mut self) {
        self.transfers.disconnect(self.channel);
    }
}

/// Blocks until the connection ends, and says why it did. An end before `connected` is recorded as a refusal.
/// The caller has admitted a host that wants the echo.
pub fn serve_messages(
    catalog: &Catalog,
    transfers: &Arc<Transfers>,
    origin: &Origin,
    request: &ConnectRequest,
    polling_cpus: &[usize],
    connected: impl FnOnce(ServiceConnection),
) -> ServiceError {
    let mut report = (request.service == ConnectRequest::ARROW).then(|| Report::begin(origin));
    let (refusals, mut is_explained) = (Refusals { catalog, origin, request }, false);
    let serve = || -> Result<()> {
        let invalid = |cause| ServiceError::new(Code::INVALID_VALUE, cause);
        let offer = Offer::parse(&request.offer);
        let peer = offer.map_err(|error| invalid(format!("the offer is unusable: {error}")))?.blob;
        let sender = origin.peer.ip();
        if !is_sender(peer.address(), sender) || peer.responder_reads == 0 {
            return Err(invalid(format!("the offer must name {sender}, and answer one READ at least")));
        }
        let (kind, host, message_max) = match request.service.as_str() {
            ConnectRequest::RPC => (RdmaChannelKind::Echo, request.host.as_str(), rpc::ECHO_MAX),
            ConnectRequest::ARROW => {
                let signer = signer(catalog, request).map_err(|(code, cause)| {
                    refusals.record(code, cause, None);
                    is_explained = true;
                    ServiceError::new(Code::NOT_PERMITTED, cause)
                });
                (RdmaChannelKind::Stream, signer?, EAGER_MAX as u32)
            }
            _ => return Err(ServiceError::new(Code::NOT_SUPPORTED, "the services are rpc and arrow")),
        };
        report.iter_mut().for_each(|report| report.signed_by(host));
        let (channel, own) = transfers.open(origin, host, peer.first_psn.get(), kind, None)?;
        channel.connect(&peer)?;
        let listen = || channel.begin(RdmaChannelRequest::Listen, Vec::new());
        let listening = listen()?;
        let offer = Offer { message_max, blob: own.blob }.encode();
        connected(ServiceConnection { offer, transfers: transfers.clone(), channel: channel.id });
        is_explained = true;
        let Some(of_stream) = &mut report else {
            return Ok(channel.finish(listening, Duration::MAX).map(drop)?);
        };
        let ticket = channel.finish(listening, channel.idle_limit())?;
        let sent = stream::serve(catalog, host, &channel, ticket, polling_cpus, &refusals, of_stream)?;
        report.take().into_iter().for_each(|report| report.finish(catalog, sent));
        // The last messages may still be on their way.
        Ok(channel.finish(listen()?, channel.idle_limit()).map(drop)?)
    };
    let end = serve().expect_err("a second ticket never comes");
    if !is_explained {
        refusals.record_error(&end, None);
    }
    report.into_iter().for_each(|report| report.finish(catalog, Err(end.code)));
    end
}

/// The access key.
fn signer<'a>(
    catalog: &Catalog,
    request: &'a ConnectRequest,
) -> Result<&'a str, (RefusalCode, &'static str)> {
    let claim = Authorization::parse(&request.authorization);
    let claim = claim.ok_or((RefusalCode::AccessDenied, "the request must be signed"))?;
    let secret =
        catalog.secret(claim.key).ok_or((RefusalCode::NoSuchAccessKey, "there is no such access key"))?;
    if !request.as_signed(claim.region, |request| request.has_signature(&claim, &secret)) {
        Err((RefusalCode::WrongSecret, "the signature is not that of this request and key"))
    } else if !sigv4::is_fresh(&request.time, SystemTime::now()) {
        Err((RefusalCode::ClockSkew, "the client's time must be within 15 minutes of the server's"))
    } else {
        Ok(claim.key)
    }
}

impl From<TransferError> for ServiceError {
    fn from(error: TransferError) -> Self {
        let code = match error {
            TransferError::NoFabric(_) | TransferError::Unlinked => Code::AGAIN,
            TransferError::Full(_) => Code::FULL,
            TransferError::Invalid(_) => Code::INVALID_VALUE,
            TransferError::Store(_) => Code::IO_FAILED,
            TransferError::Failed(reason) => return Self::new(Code::CONNECTION_ABORTED, reason),
            _ => return Self::new(Code::CONNECTION_ABORTED, "the connection has closed"),
        };
        Self::new(code, error)
    }
}

impl From<StoreError> for ServiceError {
    fn from(error: StoreError) -> Self {
        log::error!("an Arrow stream failed: {error}");
        Self::new(Code::IO_FAILED, format_args!("the bucket failed: {error}"))
    }
}

impl From<Denial> for ServiceError {
    fn from(denial: Denial) -> Self {
        let code = match denial {
            Denial::NoBucket | Denial::ParentOfPrefix => Code::NOT_FOUND,
            Denial::Offline => Code::AGAIN,
            _ => Code::NOT_PERMITTED,
        };
        Self::new(code, denial)
    }
}
