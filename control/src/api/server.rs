//! HTTP connections, and the limits that keep them from using up what hosts' connections need.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rocewell_objects::slots::{Slot, Slots};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::certificates::Subject;
use crate::https::Https;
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

pub async fn serve(socket: TcpListener, router: Router, https: Option<Https>) {
    let slots = Slots::new(CLIENTS_MAX);
    loop {
        let (stream, peer) = tcp::accept(&socket).await;
        let peer = Peer(SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let slot = slots.take(peer.0.ip()).await;
        let (router, https) = (router.clone(), https.clone());
        tokio::spawn(async move {
            let talk = async {
                match https {
                    None => answer(stream, peer, router, &slot).await,
                    Some(https) => {
                        if let Some(mut secured) = https.accept(Subject::Admin, stream, peer.0).await {
                            answer(&mut secured.stream, peer, router, &slot).await;
                        }
                    }
                }
            };
            tokio::select! {
                () = talk => {}
                () = slot.evicted() => {}
            }
        });
    }
}

/// A client's slot is safe only while its request is handled: not before its head is whole, nor if it then
/// leaves the answer unread.
async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, router: Router, slot: &Slot) {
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
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(HEAD_BYTES_MAX)
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIME_MAX)
        .serve_connection(TokioIo::new(stream), service);
    let _ = timeout(CONNECTION_TIME_MAX, connection).await;
}
