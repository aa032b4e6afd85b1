//! A RoCE peer that asks for connections, and completes none.

use std::net::{SocketAddr, UdpSocket};

use rocewell_wire::cm::{Body, Message, Request, Side};
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, MANAGEMENT_KEY, MANAGEMENT_QPN, Opcode, Psn, UDP_PORT};
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};

use crate::appliance::{ADMIN_QUEUE_REQUEST, TIMEOUT, loopback_address};

/// RoCE's port on an address of its own.
pub fn roce_socket() -> UdpSocket {
    let bind = |_| UdpSocket::bind((loopback_address(), UDP_PORT)).ok();
    let socket = (0..100).find_map(bind).expect("a free address");
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    // The ICRC takes the packet to be one that may not be fragmented.
    set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO).unwrap();
    socket
}

/// Asks for an admin queue. Each `number`, from 1, is another connection.
pub fn ask_to_connect(socket: &UdpSocket, destination: SocketAddr, number: u32) {
    ask_with_mtu(socket, destination, number, 1024);
}

pub fn ask_with_mtu(socket: &UdpSocket, destination: SocketAddr, number: u32, mtu: u16) {
    let source = socket.local_addr().unwrap();
    let side = Side { qpn: 16 + number, responder_resources: 16, ..Side::default() };
    let request = Request {
        side,
        source,
        destination,
        mtu,
        response_timeout: 20,
        ack_timeout: 17,
        retries: 0,
        private: &ADMIN_QUEUE_REQUEST,
    };
    let mad = Message { transaction: 1, sender: number, receiver: 0, body: Body::Request(request) }.emit();
    let header =
        Header { word: MANAGEMENT_KEY, ..Header::new(Opcode::DATAGRAM, MANAGEMENT_QPN, Psn::new(1)) };
    let mut packet = vec![0; header.opcode.packet_bytes(mad.len())];
    header.emit(&mut packet, mad.len()).copy_from_slice(&mad);
    Flow::new(source, destination.ip()).seal(&mut packet, 0);
    socket.send_to(&packet, (destination.ip(), UDP_PORT)).unwrap();
}
