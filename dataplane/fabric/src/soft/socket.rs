//! The system calls: a group of UDP sockets steered by socket index, and batched sends and receives.
//!
//! A batch of one takes the plain call, which is quicker by about 3% of a round trip on loopback.
#![allow(unsafe_code)]

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use libc::{c_int, cmsghdr, iovec, mmsghdr, sockaddr_in, sockaddr_in6};
use rocewell_engine::{Mapping, MemoryError, Span};
use rocewell_wire::roce::{DYNAMIC_PORTS, QPN_OFFSET, UDP_PORT};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use crate::{Tuning, UdpPort, sockaddr};

/// The most datagrams in one send.
pub const DATAGRAMS_MAX: usize = 64;
/// The most datagrams in one receive, and the room for each.
pub const SLOTS: usize = 32;
const SLOT_BYTES: usize = 65_536 + 4096 + 256;
pub const BUFFER_BYTES: c_int = 16 << 20;
const UDP_NO_CHECK6_RX: c_int = 102;
const BIND_TRIES: usize = 256;
/// The ECN bits of a packet that has met congestion (RFC 3168).
const CONGESTION_EXPERIENCED: u8 = 0b11;

/// Packets of `segment` bytes each, but for a shorter last one, at `start` in some buffer.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    pub peer: SocketAddr,
    pub start: usize,
    pub length: usize,
    pub segment: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub datagram: Datagram,
    /// Whether a switch has marked it for congestion.
    pub is_marked: bool,
}

/// Mapped memory that nothing else refers to, so it can be both a slice and the target of a span's copy.
pub struct Scratch(Mapping);

impl Scratch {
    pub fn new(length: usize) -> Result<Self, MemoryError> {
        Mapping::anonymous(length).map(Self)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is ours alone, and no span of it leaves this module.
        unsafe { std::slice::from_raw_parts(self.0.span().as_ptr(), self.0.span().len()) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.span().as_ptr(), self.0.span().len()) }
    }

    #[inline]
    pub fn copy_in(&mut self, at: usize, source: Span, upcoming: Span) {
        self.0.span().slice(at, source.len()).copy_prefetching(source, upcoming);
    }

    #[inline]
    pub fn copy_in_checksumming(&mut self, at: usize, source: Span, upcoming: Span, crc: u32) -> u32 {
        self.0.span().slice(at, source.len()).copy_checksumming(source, upcoming, crc)
    }
}

/// From the kernel each time, as a forked child would repeat the numbers of any generator of ours.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the pointer and the length describe `bytes`.
    while unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) } < 0 {
        assert_eq!(io::Error::last_os_error().kind(), io::ErrorKind::Interrupted, "the kernel has getrandom");
    }
    u64::from_ne_bytes(bytes)
}

/// Binds `count` sockets to one port, and returns that too. A packet goes to the one that its QPN's top byte numbers.
pub fn bind_group(
    address: IpAddr,
    wanted: UdpPort,
    count: usize,
    tuning: &Tuning,
    buffer_bytes: c_int,
) -> io::Result<(Vec<OwnedFd>, u16)> {
    // The first binds exclusively, or we could join another process's group and share its packets.
    let first = new_socket(address, tuning, buffer_bytes)?;
    let port = match (wanted != UdpPort::Dynamic).then(|| bind(&first, &SocketAddr::new(address, UDP_PORT))) {
        Some(Err(Errno::ADDRINUSE)) if wanted == UdpPort::StandardIfFree => bind_dynamic(&first, address)?,
        Some(bound) => bound.map(|()| UDP_PORT)?,
        None => bind_dynamic(&first, address)?,
    };
    sockopt::set_socket_reuseport(&first, true)?;
    let mut sockets = vec![first];
    for _ in 1..count {
        let socket = new_socket(address, tuning, buffer_bytes)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        bind(&socket, &SocketAddr::new(address, port))?;
        sockets.push(socket);
    }
    let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, QPN_OFFSET as u32),
        step(libc::BPF_RET | libc::BPF_A, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    if let [first, _, ..] = &sockets[..] {
        set_option(first, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)?;
    }
    Ok((sockets, port))
}

/// A socket that only sends, and its port, which is random.
pub fn bind_sender(address: IpAddr, tuning: &Tuning) -> io::Result<(OwnedFd, u16)> {
    let socket = new_socket(address, tuning, BUFFER_BYTES)?;
    sockopt::set_socket_recv_buffer_size(&socket, 0)?;
    bind_dynamic(&socket, address).map(|port| (socket, port))
}

fn bind_dynamic(socket: &OwnedFd, address: IpAddr) -> io::Result<u16> {
    let mut rng = fastrand::Rng::with_seed(random());
    for port in std::iter::repeat_with(|| rng.u16(DYNAMIC_PORTS)).take(BIND_TRIES) {
        match bind(socket, &SocketAddr::new(address, port)) {
            Err(Errno::ADDRINUSE) => {}
            bound => return Ok(bound.map(|()| port)?),
        }
    }
    Err(Errno::ADDRINUSE.into())
}

pub fn new_socket(address: IpAddr, tuning: &Tuning, buffer_bytes: c_int) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    let class = c_int::from(tuning.traffic_class.unwrap_or(0));
    // -1 is the route's.
    let hops = tuning.hop_limit.map_or(-1, c_int::from);
    if address.is_ipv4() {
        // On a socket that is not connected, this also makes the IP ids start at zero, as the ICRC assumes.
        set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        set_option(&socket, libc::IPPROTO_IP, libc::IP_TOS, class)?;
        set_option(&socket, libc::IPPROTO_IP, libc::IP_TTL, hops)?;
        set_option(&socket, libc::IPPROTO_IP, libc::IP_RECVTOS, 1)?;
    } else {
        set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
        set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_TCLASS, class)?;
        set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, hops)?;
        set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)?;
        set_option(&socket, libc::SOL_UDP, UDP_NO_CHECK6_RX, 1)?;
    }
    set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
    // Without the privilege to exceed the system's limit, the plain option gives that limit.
    for (forced, plain) in [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        set_option(&socket, libc::SOL_SOCKET, forced, buffer_bytes)
            .or_else(|_| set_option(&socket, libc::SOL_SOCKET, plain, buffer_bytes))?;
    }
    Ok(socket)
}

fn set_option<T>(socket: &OwnedFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size_of::<T>() as _)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[repr(C)]
union Address {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// A control message. Each of ours has at most one number.
#[repr(C)]
struct Control {
    header: cmsghdr,
    number: [u8; 4],
}

const _: () = assert!(size_of::<Control>() == size_of::<cmsghdr>() + size_of::<usize>());

/// What one message's header points to.
#[repr(C)]
struct Parts {
    address: Address,
    data: iovec,
    /// The segment size. On arrival also the traffic class and the socket's drops, in any order.
    controls: [Control; 3],
}

const CONTROL_BYTES: usize = size_of::<[Control; 3]>();

impl Parts {
    #[inline]
    fn new(data: *mut u8, length: usize) -> Self {
        // SAFETY: zeros are valid for these C structures.
        Self { data: iovec { iov_base: data.cast(), iov_len: length }, ..unsafe { zeroed() } }
    }

    #[inline]
    fn header(&mut self) -> mmsghdr {
        // SAFETY: zeros are valid for this C structure.
        let mut header: mmsghdr = unsafe { zeroed() };
        header.msg_hdr.msg_name = (&raw mut self.address).cast();
        header.msg_hdr.msg_namelen = size_of::<Address>() as _;
        header.msg_hdr.msg_iov = &raw mut self.data;
        header.msg_hdr.msg_iovlen = 1;
        header.msg_hdr.msg_control = (&raw mut self.controls).cast();
        header.msg_hdr.msg_controllen = CONTROL_BYTES as _;
        header
    }

    #[inline]
    fn address_to(&mut self, peer: SocketAddr) {
        match peer {
            SocketAddr::V4(peer) => {
                self.address.v4.sin_family = libc::AF_INET as _;
                self.address.v4.sin_port = peer.port().to_be();
                self.address.v4.sin_addr.s_addr = u32::from_ne_bytes(peer.ip().octets());
            }
            SocketAddr::V6(peer) => {
                self.address.v6.sin6_family = libc::AF_INET6 as _;
                self.address.v6.sin6_port = peer.port().to_be();
                self.address.v6.sin6_addr.s6_addr = peer.ip().octets();
                self.address.v6.sin6_scope_id = peer.scope_id();
            }
        }
    }
}

/// Returns how many of the datagrams went, or why the first did not.
pub fn send(socket: BorrowedFd<'_>, datagrams: &[Datagram], bytes: &[u8]) -> io::Result<usize> {
    let mut parts = [const { MaybeUninit::<Parts>::uninit() }; DATAGRAMS_MAX];
    let mut headers = [const { MaybeUninit::<mmsghdr>::uninit() }; DATAGRAMS_MAX];
    for ((datagram, parts), header) in datagrams.iter().zip(&mut parts).zip(&mut headers) {
        let data = &bytes[datagram.start..][..datagram.length];
        let parts = parts.write(Parts::new(data.as_ptr().cast_mut(), data.len()));
        parts.address_to(datagram.peer);
        let [Control { header: control, number }, ..] = &mut parts.controls;
        control.cmsg_len = (size_of::<cmsghdr>() + 2) as _;
        (control.cmsg_level, control.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
        number[..2].copy_from_slice(&(datagram.segment as u16).to_ne_bytes());
        header.write(parts.header()).msg_hdr.msg_controllen =
            if datagram.length > datagram.segment { size_of::<Control>() as _ } else { 0 };
    }
    let count = datagrams.len().min(DATAGRAMS_MAX);
    // SAFETY: the first `count` headers are written, and point to parts and bytes that outlive the call.
    let sent = unsafe {
        match count {
            // It returns the bytes, of which there are some, or -1.
            1 => libc::sendmsg(socket.as_raw_fd(), &headers[0].assume_init_ref().msg_hdr, 0).signum(),
            _ => libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr().cast(), count as _, 0) as isize,
        }
    };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

/// Room for one batch of datagrams. Its headers are built once, so that polling an empty socket is cheap.
pub struct ReceiveBatch {
    memory: Scratch,
    parts: Vec<Parts>,
    headers: Vec<mmsghdr>,
    arrivals: Vec<Arrival>,
    drops: u32,
}

// SAFETY: the pointers lead only to heap and mapped memory that the batch owns.
unsafe impl Send for ReceiveBatch {}

impl ReceiveBatch {
    pub fn new() -> Result<Self, MemoryError> {
        let memory = Scratch::new(SLOTS * SLOT_BYTES)?;
        let slot = |index| Parts::new(memory.0.span().after(index * SLOT_BYTES).as_ptr(), SLOT_BYTES);
        let mut parts: Vec<_> = (0..SLOTS).map(slot).collect();
        let headers = parts.iter_mut().map(Parts::header).collect();
        Ok(Self { memory, parts, headers, arrivals: Vec::with_capacity(SLOTS), drops: 0 })
    }

    /// Replaces the content by up to `most` datagrams.
    #[inline]
    pub fn receive(&mut self, socket: BorrowedFd<'_>, most: usize) -> io::Result<()> {
        self.arrivals.clear();
        let (socket, headers) = (socket.as_raw_fd(), &mut self.headers[..most.min(SLOTS)]);
        // SAFETY: the headers point to the parts and the memory, which `self` owns and nothing borrows.
        let received = unsafe {
            match headers {
                [only] => u32::try_from(libc::recvmsg(socket, &mut only.msg_hdr, 0)).map_or(-1, |length| {
                    only.msg_len = length;
                    1
                }),
                _ => libc::recvmmsg(socket, headers.as_mut_ptr(), headers.len() as _, 0, null_mut()),
            }
        };
        (0..usize::try_from(received).map_err(|_| io::Error::last_os_error())?)
            .for_each(|index| self.take_slot(index));
        Ok(())
    }

    /// Reads what the kernel has left in a slot's header, and makes that ready for the next receive.
    #[inline]
    fn take_slot(&mut self, index: usize) {
        let (mmsghdr { msg_hdr: header, msg_len }, parts) = (&mut self.headers[index], &self.parts[index]);
        let length = *msg_len as usize;
        let (mut segment, mut class) = (length, 0);
        let controls = usize::div_ceil(header.msg_controllen as _, size_of::<Control>());
        for Control { header, number } in parts.controls.iter().take(controls) {
            match (header.cmsg_level, header.cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => segment = u32::from_ne_bytes(*number) as usize,
                (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => self.drops = u32::from_ne_bytes(*number),
                (libc::IPPROTO_IP, libc::IP_TOS) => class = number[0],
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => class = u32::from_ne_bytes(*number) as u8,
                _ => {}
            }
        }
        (header.msg_namelen, header.msg_controllen) = (size_of::<Address>() as _, CONTROL_BYTES as _);
        // SAFETY: the union has room for both families, and all of it is initialised.
        if let Some(peer) = unsafe { sockaddr::read((&raw const parts.address).cast()) } {
            let datagram = Datagram { peer, start: index * SLOT_BYTES, length, segment };
            let is_marked = class & CONGESTION_EXPERIENCED == CONGESTION_EXPERIENCED;
            self.arrivals.push(Arrival { datagram, is_marked });
        }
    }

    #[inline]
    pub fn arrivals(&self) -> &[Arrival] {
        &self.arrivals
    }

    /// How many datagrams the socket had dropped when the last of these came. The count wraps.
    #[inline]
    pub fn drops(&self) -> u32 {
        self.drops
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.memory.bytes()
    }
}
