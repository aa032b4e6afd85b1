//! HTTP connections, and the limits that keep them from using up what hosts' connections need.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rocewell_boundary::{Caller, Refusal, RefusalCode};
use rocewell_objects::slots::{Slot, Slots};
use rocewell_tls::is_handshake;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::certificates::Subject;
use crate::https::Https;
use crate::model::events::Events;
use crate::tcp;

const CLIENTS_MAX: usize = 128;
const HEAD_BYTES_MAX: usize = 16 << 10;
pub const BODY_BYTES_MAX: usize = 1 << 20;
/// For each of the head and the body.
pub const READ_TIME_MAX: Duration = Duration::from_secs(10);
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Peer(SocketAddr);

impl Peer {
    pub fn of(request: &Request) -> SocketAddr {
        request.extensions().get::<Self>().expect("the server gives each request its peer").0
    }
}

pub async fn serve(socket: TcpListener, router: Router, https: Option<Https>, events: Arc<Events>) {
    let slots = Slots::new(CLIENTS_MAX);
    loop {
        let (stream, peer) = tcp::accept(&socket).await;
        let peer = Peer(SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let slot = slots.take(peer.0.ip()).await;
        let (router, https, events) = (router.clone(), https.clone(), events.clone());
        tokio::spawn(async move {
            let talk = async {
                match https {
                    None => answer(stream, peer, router, &slot).await,
                    Some(https) => {
                        let mut secured = https.accept(Subject::Admin, stream, peer.0).await?;
                        answer(&mut secured.stream, peer, router, &slot).await
                    }
                }
            };
            let (code, cause) = tokio::select! {
                unparsed = talk => unparsed?,
                () = slot.evicted() => (RefusalCode::NoRoom, format!("it was idle, and the limit is {CLIENTS_MAX} clients")),
            };
            events.refuse(Refusal::new(code, cause, Caller::Admin, "", peer.0));
            Some(())
        });
    }
}

/// A client's slot is safe only while its request is handled: not before its head is whole, nor if it then
/// leaves the answer unread. Returns why its request could not be parsed, if that is so.
async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
    slot: &Slot,
) -> Option<(RefusalCode, String)> {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        let response = router.call(request);
        async move {
            slot.pin();
            let response = response.await;
            slot.unpin();
            response
        }
    });
    let mut connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(HEAD_BYTES_MAX)
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIME_MAX)
        .serve_connection(TokioIo::new(stream), service);
    let error =
        timeout(CONNECTION_TIME_MAX, &mut connection).await.ok()?.err().filter(hyper::Error::is_parse)?;
    Some(match connection.into_parts().read_buf.first() {
        Some(first) if is_handshake(*first) => {
            (RefusalCode::HttpsOff, "the client began a TLS handshake, and this port has TLS off".to_owned())
        }
        _ => (RefusalCode::Malformed, format!("the request is not HTTP 1.1: {error}")),
    })
}
