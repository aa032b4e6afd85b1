//! All that is unsafe in the use of the library. It gets its input and output for the length of one call.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::task::Poll;

use rocewell_engine::Span;
use s2n_tls::connection::Connection;
use s2n_tls::error::Error;

const APPLICATION_DATA: u8 = 23;

// The Rust interface lacks these, and the first is internal to the library. So the manifest pins its version.
unsafe extern "C" {
    fn s2n_record_writev(
        connection: *mut c_void,
        content_type: u8,
        parts: *const libc::iovec,
        count: c_int,
        offset: usize,
        length: usize,
    ) -> c_int;
    fn s2n_connection_get_key_update_counts(
        connection: *mut c_void,
        sent: *mut u8,
        received: *mut u8,
    ) -> c_int;
}

pub struct Io<'a> {
    /// Returns how much it has filled. Zero leaves the library waiting for more.
    pub read: &'a mut dyn FnMut(Span) -> usize,
    /// Takes all of it.
    pub write: &'a mut dyn FnMut(&[u8]),
}

/// A connection that does all its I/O through an [`Io`].
pub struct Driver(Connection);

impl Driver {
    pub fn new(mut connection: Connection) -> Result<Self, Error> {
        connection.set_receive_callback(Some(read))?.set_send_callback(Some(write))?;
        Ok(Self(connection))
    }

    /// For what needs no I/O.
    pub fn connection(&self) -> &Connection {
        &self.0
    }

    pub fn negotiate(&mut self, io: Io<'_>) -> Poll<Result<(), Error>> {
        self.run(io, |connection| connection.poll_negotiate().map_ok(drop))
    }

    /// Returns at most one record's data, or zero after close_notify.
    #[inline]
    pub fn receive(&mut self, io: Io<'_>, into: Span) -> Poll<Result<usize, Error>> {
        // SAFETY: spans are mapped, and only the library's C code uses the slice, during this call.
        let into = unsafe { std::slice::from_raw_parts_mut(into.as_ptr(), into.len()) };
        self.run(io, |connection| connection.poll_recv(into))
    }

    /// Writes all of `data`, and a KeyUpdate where one is due. Returns whether it could.
    #[inline]
    pub fn send(&mut self, write: &mut dyn FnMut(&[u8]), data: Span) -> bool {
        // SAFETY: as above. The library encrypts a copy, so a change meanwhile cannot spoil a record.
        let data = unsafe { std::slice::from_raw_parts(data.as_ptr(), data.len()) };
        let sent = self.run(Io { read: &mut |_| 0, write }, |connection| connection.poll_send(data));
        matches!(sent, Poll::Ready(Ok(length)) if length == data.len())
    }

    /// The same, but never a KeyUpdate. The connection must not have failed or been closed.
    #[inline]
    pub fn send_with_same_key(&mut self, write: &mut dyn FnMut(&[u8]), data: Span) -> bool {
        self.send_as(APPLICATION_DATA, write, data)
    }

    #[inline]
    pub fn send_as(&mut self, content_type: u8, write: &mut dyn FnMut(&[u8]), mut data: Span) -> bool {
        while !data.is_empty() {
            let part = libc::iovec { iov_base: data.as_ptr().cast(), iov_len: data.len() };
            // SAFETY: the connection is live, and the span is mapped. This is the call that `send` makes for each record.
            let taken = unsafe { s2n_record_writev(self.pointer(), content_type, &part, 1, 0, data.len()) };
            let io = Io { read: &mut |_| 0, write };
            if taken <= 0 || !matches!(self.run(io, |it| it.poll_flush().map_ok(drop)), Poll::Ready(Ok(()))) {
                return false;
            }
            data = data.after(taken as usize);
        }
        true
    }

    #[inline]
    pub fn has_peer_updated_key(&mut self) -> bool {
        let (mut sent, mut received) = (0, 0);
        // SAFETY: the connection is live, and the call only fills the two counts in.
        unsafe { s2n_connection_get_key_update_counts(self.pointer(), &mut sent, &mut received) };
        received > 0
    }

    #[inline]
    fn pointer(&mut self) -> *mut c_void {
        const _: () = assert!(size_of::<Connection>() == size_of::<*mut c_void>());
        // SAFETY: its one field is the library's pointer.
        unsafe { std::mem::transmute_copy(&self.0) }
    }

    /// Writes the alert for the error that has ended the connection, or else close_notify.
    pub fn close(&mut self, write: &mut dyn FnMut(&[u8])) {
        _ = self
            .run(Io { read: &mut |_| 0, write }, |connection| connection.poll_shutdown_send().map_ok(drop));
    }

    #[inline]
    fn run<T>(
        &mut self,
        mut io: Io<'_>,
        call: impl FnOnce(&mut Connection) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        let context = (&raw mut io).cast();
        // SAFETY: `io` outlives `call`. Only here is the connection lent mutably, so no callback runs later with
        // this context.
        unsafe { self.0.set_receive_context(context)?.set_send_context(context)? };
        call(&mut self.0)
    }
}

unsafe extern "C" fn read(context: *mut c_void, buffer: *mut u8, length: u32) -> c_int {
    // SAFETY: the context is the `Io` of the `run` in progress, and the library lends the buffer for this call.
    let (io, room) = unsafe {
        (
            &mut *context.cast::<Io<'_>>(),
            Span::borrowed(std::slice::from_raw_parts_mut(buffer, length as usize)),
        )
    };
    match (io.read)(room) {
        0 => {
            // SAFETY: it is this thread's own errno.
            unsafe { *libc::__errno_location() = libc::EWOULDBLOCK };
            -1
        }
        filled => filled as c_int,
    }
}

unsafe extern "C" fn write(context: *mut c_void, buffer: *const u8, length: u32) -> c_int {
    // SAFETY: as for `read`.
    let (io, bytes) =
        unsafe { (&mut *context.cast::<Io<'_>>(), std::slice::from_raw_parts(buffer, length as usize)) };
    (io.write)(bytes);
    length as c_int
}
