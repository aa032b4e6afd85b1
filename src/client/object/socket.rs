//! TCP beneath ureq, with waits that can be [interrupted](crate::interruptible).

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

use crate::interrupt;

/// Connects to one address, whatever a request names.
#[derive(Debug)]
pub(super) struct Dialer(pub SocketAddr);

#[derive(Debug)]
pub(super) struct Socket {
    stream: TcpStream,
    buffers: LazyBuffers,
}

/// The appliance drops a change whose client has gone. Closing alone would not say so while a forked child has a copy.
impl Drop for Socket {
    fn drop(&mut self) {
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl Dialer {
    pub fn dial(&self, timeout: NextTimeout) -> Result<TcpStream, ureq::Error> {
        let family = if self.0.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None);
        let stream = TcpStream::from(socket.map_err(io::Error::from)?);
        stream.set_nodelay(true)?;
        match rustix::net::connect(&stream, &self.0) {
            Ok(()) | Err(Errno::INPROGRESS) => wait(&stream, PollFlags::OUT, Instant::now(), timeout)?,
            Err(error) => return Err(io::Error::from(error).into()),
        }
        stream.take_error()?.map_or(Ok(stream), |error| Err(error.into()))
    }
}

impl Connector for Dialer {
    type Out = Socket;

    fn connect(&self, details: &ConnectionDetails<'_>, _: Option<()>) -> Result<Option<Socket>, ureq::Error> {
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Socket { stream: self.dial(details.timeout)?, buffers }))
    }
}

fn wait(
    stream: &TcpStream,
    event: PollFlags,
    began: Instant,
    timeout: NextTimeout,
) -> Result<(), ureq::Error> {
    loop {
        // Not of `io`'s kind `Interrupted`, after which readers and writers try again.
        let pause = interrupt::check().map_err(io::Error::other)?;
        let left = Duration::saturating_sub(*timeout.after, began.elapsed());
        if left.is_zero() {
            return Err(ureq::Error::Timeout(timeout.reason));
        }
        match poll(&mut [PollFd::new(stream, event)], Timespec::try_from(pause.min(left)).ok().as_ref()) {
            Ok(0) | Err(Errno::INTR) => {}
            Ok(_) => return Ok(()),
            Err(error) => return Err(io::Error::from(error).into()),
        }
    }
}

fn would_block<T>(outcome: &io::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        interrupt::check().map_err(io::Error::other)?;
        let (began, mut left) = (Instant::now(), &self.buffers.output()[..amount]);
        while !left.is_empty() {
            match self.stream.write(left) {
                outcome if would_block(&outcome) => wait(&self.stream, PollFlags::OUT, began, timeout)?,
                outcome => left = &left[outcome?..],
            }
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        let began = Instant::now();
        loop {
            wait(&self.stream, PollFlags::IN, began, timeout)?;
            let outcome = self.stream.read(self.buffers.input_append_buf());
            if !would_block(&outcome) {
                let amount = outcome?;
                self.buffers.input_appended(amount);
                return Ok(amount > 0);
            }
        }
    }

    /// An idle connection has nothing to read.
    fn is_open(&mut self) -> bool {
        would_block(&self.stream.read(&mut [0]))
    }
}
