//! Stands in for the C library's clock, entropy and UDP calls, on the threads that simulate.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::slice;
use std::time::Duration;

use libc::{c_int, c_uint, c_void, mmsghdr, msghdr, sockaddr_in, syscall};
use rocewell_engine::Time;
use rocewell_wire::roce::UDP_PORT;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::link;

/// Within every system's limit, since the provider's window follows from it.
const SOCKET_BUFFER_BYTES: c_int = 200 << 10;

thread_local!(static NOW: Cell<Option<Time>> = const { Cell::new(None) });

pub fn begin(seed: u64) {
    fastrand::seed(seed);
    set_clock(Time(1_000_000_000));
}

pub fn set_clock(now: Time) {
    NOW.set(Some(now));
}

pub fn chance(share: f64) -> bool {
    fastrand::f64() < share
}

/// Short delays are as likely as long ones, by order of magnitude.
pub fn within(most: Duration) -> Time {
    let nanos = most.as_nanos() as u64;
    Time::now() + Duration::from_nanos(fastrand::u64(..=nanos >> fastrand::u32(0..12)))
}

pub fn is_readable(descriptor: BorrowedFd<'_>) -> bool {
    link::with(|link| link.has_arrival(descriptor.as_raw_fd())).unwrap_or_else(|| {
        poll(&mut [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    // SAFETY: the caller gives room for one `timespec`.
    unsafe {
        let Some(Time(now)) = NOW.get() else { return syscall(libc::SYS_clock_gettime, clock, time) as _ };
        ((*time).tv_sec, (*time).tv_nsec) = ((now / 1_000_000_000) as _, (now % 1_000_000_000) as _);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize {
    // SAFETY: the caller gives room for `length` bytes.
    unsafe {
        if NOW.get().is_none() {
            return syscall(libc::SYS_getrandom, buffer, length, flags) as _;
        }
        (0..length).for_each(|index| buffer.cast::<u8>().add(index).write(fastrand::u8(..)));
    }
    length as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    socket: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: libc::socklen_t,
) -> c_int {
    let is_buffer = level == libc::SOL_SOCKET && matches!(name, libc::SO_RCVBUF | libc::SO_RCVBUFFORCE);
    let value = if is_buffer { std::ptr::from_ref(&SOCKET_BUFFER_BYTES).cast() } else { value };
    // SAFETY: the caller's arguments, or another `int` in the place of its own.
    unsafe { syscall(libc::SYS_setsockopt, socket, level, name, value, length) as _ }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(socket: c_int, header: *const msghdr, flags: c_int) -> isize {
    // SAFETY: only the soft provider gives an address, which is IPv4. With it come one piece of data, and
    // perhaps a segment size.
    unsafe {
        let header = &*header;
        if header.msg_name.is_null() {
            return syscall(libc::SYS_sendmsg, socket, header, flags) as _;
        }
        let own = rustix::net::getsockname(BorrowedFd::borrow_raw(socket)).unwrap();
        let from = *std::net::SocketAddrV4::try_from(own).unwrap().ip();
        let to = Ipv4Addr::from((*header.msg_name.cast::<sockaddr_in>()).sin_addr.s_addr.to_ne_bytes());
        let bytes = slice::from_raw_parts((*header.msg_iov).iov_base.cast(), (*header.msg_iov).iov_len);
        let segment = match header.msg_controllen {
            0 => bytes.len(),
            _ => libc::CMSG_DATA(header.msg_control.cast()).cast::<u16>().read().into(),
        };
        link::with(|link| bytes.chunks(segment).for_each(|packet| link.send(from, to, packet)));
        bytes.len() as isize
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmmsg(socket: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
    // SAFETY: the caller gives so many messages.
    unsafe {
        for message in slice::from_raw_parts(messages, count as usize) {
            sendmsg(socket, &message.msg_hdr, flags);
        }
    }
    count as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmsg(socket: c_int, header: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: only the soft provider gives room for an address. With it comes room for any packet.
    unsafe {
        let header = &mut *header;
        if header.msg_name.is_null() {
            return syscall(libc::SYS_recvmsg, socket, header, flags) as _;
        }
        let Some((from, packet)) = link::with(|link| link.receive(socket)) else {
            *libc::__errno_location() = libc::EAGAIN;
            return -1;
        };
        let address = &mut *header.msg_name.cast::<sockaddr_in>();
        (address.sin_family, address.sin_port) = (libc::AF_INET as _, UDP_PORT.to_be());
        address.sin_addr.s_addr = u32::from_ne_bytes(from.octets());
        (*header.msg_iov).iov_base.cast::<u8>().copy_from(packet.as_ptr(), packet.len());
        header.msg_controllen = 0;
        packet.len() as isize
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmmsg(
    socket: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    _: *mut libc::timespec,
) -> c_int {
    let mut filled = 0;
    // SAFETY: the caller gives so many messages.
    unsafe {
        for message in slice::from_raw_parts_mut(messages, count as usize) {
            let Ok(length) = recvmsg(socket, &mut message.msg_hdr, flags).try_into() else { break };
            message.msg_len = length;
            filled += 1;
        }
    }
    if filled == 0 { -1 } else { filled }
}
