//! Passes a client of an `s3` listener to the S3 service, through TLS if the listener has a certificate.

use std::io;
use std::net::{SocketAddr, TcpStream};

use rocewell_config::Listener;
use rocewell_objects::{Origin, Rdma, Server};
use tokio::task::JoinSet;

use crate::certificates::Subject;
use crate::https::Https;
use crate::model::Resource;

pub struct S3 {
    pub server: Server,
    pub https: Https,
}

impl S3 {
    /// For each listener, with those that are in their handshakes.
    pub const CONNECTIONS_MAX: usize = 256;

    /// Until the connection ends, or `clients` is dropped.
    pub fn serve(&self, listener: &Listener, stream: TcpStream, peer: SocketAddr, clients: &mut JoinSet<()>) {
        let rdma = match (listener.rdma_ip(), listener.rdma_address, stream.local_addr()) {
            (Some(_), Some(apart), _) => Rdma::Apart(apart),
            (Some(_), None, Ok(local)) => Rdma::Beside(local.ip()),
            _ => Rdma::Off,
        };
        let origin = Origin { listener: listener.id(), peer, rdma, mtu: listener.rdma_mtu };
        let connection = self.server.connection(origin);
        let tls = listener.tls_files().map(|_| (self.https.clone(), Subject::Listener(listener.name())));
        let serve = async move {
            let stream = Server::adopt(stream)?;
            match tls {
                None => connection.serve(stream).await,
                Some((https, subject)) => {
                    let Some(mut secured) = https.accept(subject, stream, peer).await else { return Ok(()) };
                    connection.serve(&mut secured.stream).await
                }
            }
        };
        let task = async {
            serve.await.unwrap_or_else(|error: io::Error| log::debug!("an S3 connection failed: {error}"));
        };
        clients.spawn_on(task, self.server.runtime());
    }
}
