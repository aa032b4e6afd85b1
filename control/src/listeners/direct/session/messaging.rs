//! A connection that has asked for messages. From then on it only shows that its client is there.

use std::convert::Infallible;

use rocewell_auth::AccessDenied;
use rocewell_boundary::{RefusalCode, RequestError};
use rocewell_objects::{Origin, Rdma, ServiceError, blocking, serve_messages};
use rocewell_wire::direct::{Code, ConnectRequest, Reply};
use tokio::io::AsyncReadExt;

use super::{NoReply, Session, fatal};
use crate::listeners::direct::lifecycle::Lifecycle;
use crate::model::Appliance;

/// The echo is often tried first, before there is any export.
const ECHO_CURE: &str = "add it to one with `rocewell export add-host`, or make one without volumes: `rocewell export create nettest --hosts NQN`";

impl Session {
    pub(super) async fn serve_messaging(&mut self, request: ConnectRequest) -> Result<Infallible, NoReply> {
        let echo_host = (request.service == ConnectRequest::RPC).then(|| request.host.clone());
        self.admit_to_echo(&echo_host).await?;
        let rdma = Rdma::Beside(self.stream.local_addr()?.ip().to_canonical());
        let origin = Origin { listener: self.listener.clone(), peer: self.peer, rdma, mtu: None };
        let services =
            |it: &mut Appliance| (it.objects.catalog.clone(), it.objects.transfers.clone(), it.cores.clone());
        let (catalog, transfers, cores) = self.appliance.call(services).await;
        let (connected, connection) = oneshot::channel();
        let on_connect = |connection| drop(connected.send(connection));
        let serve = move || serve_messages(&catalog, &transfers, &origin, &request, &cores, on_connect);
        let ended = blocking::spawn(serve).map_err(|error| fatal(RequestError::Setup(error.to_string())))?;
        let ended = async { ended.await.map_or(NoReply::ClientGone, fatal) };
        let Ok(mut connection) = connection.await else { return Err(ended.await) };
        // A change of the config finds the connection from now on.
        self.admit_to_echo(&echo_host).await?;
        self.lifecycle = Lifecycle::Over;
        self.slot.pin();
        self.send(&Reply::Messaging { offer: std::mem::take(&mut connection.offer) }).await?;
        tokio::select! {
            failure = ended => Err(failure),
            _ = self.stream.read_u8() => Err(NoReply::ClientGone),
        }
    }

    async fn admit_to_echo(&mut self, host: &Option<String>) -> Result<(), NoReply> {
        let (Some(host), listener) = (host.clone(), self.listener.clone()) else { return Ok(()) };
        self.claims.host = Some(host.clone());
        let is_proven = self.credentials.prove(&host);
        let admit = move |appliance: &mut Appliance| {
            if appliance.tls_keys.contains_key(&host) {
                return Err((RefusalCode::TlsRequired, RequestError::TlsRequired(host).to_string()));
            }
            let lacks_proof = !is_proven && appliance.keys.contains_key(&host);
            appliance.check_echo(&listener, &host, lacks_proof).map_err(|denied| match denied {
                AccessDenied::Unauthenticated => {
                    (RefusalCode::NoKey, RequestError::Unauthenticated(host).to_string())
                }
                _ => (
                    RefusalCode::HostNotListed,
                    format!("no export on this listener allows the host {host:?}; {ECHO_CURE}"),
                ),
            })
        };
        self.appliance.call(admit).await.map_err(|(code, cause)| {
            self.refuse(code, &cause);
            fatal(ServiceError::new(Code::NOT_PERMITTED, cause))
        })
    }
}
