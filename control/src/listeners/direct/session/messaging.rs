//! A connection that has asked for messages. From then on it only shows that its client is there.

use std::convert::Infallible;

use rocewell_auth::AccessDenied;
use rocewell_boundary::RequestError;
use rocewell_objects::{Origin, Rdma, ServiceError, blocking, serve_messages};
use rocewell_wire::direct::{Code, ConnectRequest, Reply};
use tokio::io::AsyncReadExt;

use super::{NoReply, Session, fatal};
use crate::listeners::direct::lifecycle::Lifecycle;
use crate::model::Appliance;

impl Session {
    pub(super) async fn serve_messaging(&mut self, request: ConnectRequest) -> Result<Infallible, NoReply> {
        let echo_host = (request.service == ConnectRequest::RPC).then(|| request.host.clone());
        self.admit_to_echo(&echo_host).await?;
        let rdma = Rdma::Beside(self.stream.local_addr()?.ip().to_canonical());
        let origin = Origin { listener: self.listener.clone(), peer: self.peer, rdma, mtu: None };
        let services = |it: &mut Appliance| (it.objects.catalog.clone(), it.objects.transfers.clone());
        let (catalog, transfers) = self.appliance.call(services).await;
        let (connected, connection) = oneshot::channel();
        let on_connect = |connection| drop(connected.send(connection));
        let serve = move || serve_messages(&catalog, &transfers, &origin, &request, on_connect);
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
        let is_proven = self.credentials.prove(&host);
        let admit = move |appliance: &mut Appliance| {
            if appliance.tls_keys.contains_key(&host) {
                return Err(RequestError::TlsRequired(host).to_string());
            }
            let lacks_proof = !is_proven && appliance.keys.contains_key(&host);
            appliance.check_echo(&listener, &host, lacks_proof).map_err(|denied| match denied {
                AccessDenied::Unauthenticated => RequestError::Unauthenticated(host).to_string(),
                _ => format!("no export on this listener allows the host {host:?}"),
            })
        };
        self.appliance.call(admit).await.map_err(|cause| fatal(ServiceError::new(Code::NOT_PERMITTED, cause)))
    }
}
