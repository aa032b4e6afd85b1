//! Passes a client of an `s3` listener to the S3 service, through TLS if the listener has a certificate.

use std::io;
use std::net::{SocketAddr, TcpStream};

use rocewell_config::Listener;
use rocewell_objects::{Connection, Origin, Rdma, Server};
use tokio::task::JoinSet;

use crate::certificates::Subject;
use crate::https::Https;
use crate::model::Resource;

pub struct S3 {
    pub server: Server,
    pub https: Https,
}

impl S3 {
    /// Makes room for the connection, and has it served until it ends, is evicted, or `clients` is dropped.
    pub async fn serve(
        &self,
        listener: &Listener,
        stream: TcpStream,
        peer: SocketAddr,
        clients: &mut JoinSet<()>,
    ) {
        let rdma = match (listener.rdma_ip(), listener.rdma_address, stream.local_addr()) {
            (Some(_), Some(apart), _) => Rdma::Apart(apart),
            (Some(_), None, Ok(local)) => Rdma::Beside(local.ip()),
            _ => Rdma::Off,
        };
        let origin = Origin { listener: listener.id(), peer, rdma, mtu: listener.rdma_mtu };
        let domains = listener.domains.iter().map(|domain| domain.to_ascii_lowercase()).collect();
        let connection = self.server.connection(listener.name().as_str().into(), origin, domains).await;
        let tls = listener.tls_files().map(|_| (self.https.clone(), Subject::Listener(listener.name())));
        let task = async move {
            tokio::select! {
                biased;
                () = connection.evicted() => {}
                outcome = talk(&connection, stream, peer, tls) => {
                    outcome.unwrap_or_else(|error| log::debug!("an S3 connection failed: {error}"));
                }
            }
        };
        clients.spawn_on(task, self.server.runtime());
    }
}

async fn talk(
    connection: &Connection,
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<(Https, Subject)>,
) -> io::Result<()> {
    let socket = connection.adopt(stream)?;
    let Some((https, subject)) = tls else { return connection.serve_plain(socket).await };
    // Boxed, or a plain connection would be as large.
    let secured = async {
        let sender = socket.sender();
        let Some(mut secured) = https.accept(subject, socket, peer).await else { return Ok(()) };
        connection.serve_secured(&mut secured.stream, sender).await
    };
    Box::pin(secured).await
}
