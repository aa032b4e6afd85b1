//! Listening TCP sockets: the admin API's, and those of NVMe/TCP, direct and S3 listeners.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rocewell_config::Listener;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// A host may be silent for ever, so the kernel asks whether its machine is still there.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const VANISHED_AFTER: Duration = Duration::from_secs(30);
/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// The admin API's socket. An address that comes late must not keep the storage down, so it is bound anyway.
pub fn bind_admin(address: SocketAddr) -> io::Result<OwnedFd> {
    let absent = is_absent(address);
    let socket = listen(address, |socket| sockopt::set_ip_freebind(socket, absent))?;
    if absent {
        log::warn!("the admin API is out of reach until this machine has the address {}", address.ip());
    }
    Ok(socket)
}

pub fn bind_listener(listener: &Listener) -> io::Result<OwnedFd> {
    listen(listener.address.0, |socket| set_traffic_class(socket, listener))
}

/// Accepted sockets inherit it.
pub fn set_traffic_class(socket: &OwnedFd, listener: &Listener) -> Result<(), Errno> {
    let traffic_class = listener.traffic_class().unwrap_or(0);
    match listener.address.0 {
        SocketAddr::V4(_) => sockopt::set_ip_tos(socket, traffic_class),
        SocketAddr::V6(_) => sockopt::set_ipv6_tclass(socket, traffic_class.into()),
    }
}

fn listen(address: SocketAddr, prepare: impl FnOnce(&OwnedFd) -> Result<(), Errno>) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    prepare(&socket)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Has the connection fail if its peer vanishes without a word.
pub fn watch_peer(socket: &OwnedFd) -> Result<(), Errno> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_user_timeout(socket, VANISHED_AFTER.as_millis() as u32)
}

pub fn is_absent(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// Outlasts every error. While descriptors or memory are short, peers wait in the kernel's queue.
pub async fn accept(socket: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match socket.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                log::debug!("cannot accept a connection: {error}");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}
