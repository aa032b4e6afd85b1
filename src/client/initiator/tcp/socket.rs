use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::initiator::{Error, Result};

/// Until it has connected the socket takes no bytes, like any full one.
pub(in crate::initiator) fn start_connecting(target: SocketAddr, source: Option<IpAddr>) -> Result<OwnedFd> {
    let family = if target.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)
            .map_err(Error::system("create a socket"))?;
    net::sockopt::set_tcp_nodelay(&socket, true).map_err(Error::system("set TCP_NODELAY"))?;
    if let Some(source) = source {
        net::bind(&socket, &SocketAddr::new(source, 0)).map_err(Error::system("use the source address"))?;
    }
    match net::connect(&socket, &target) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(Error::Connect { target, source: Arc::new(errno.into()) }),
    }
    Ok(socket)
}
