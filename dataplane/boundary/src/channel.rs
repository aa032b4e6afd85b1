//! Typed messages and descriptors over a Unix stream socket.
//!
//! A frame is a little-endian `u32` length and that much JSON. Descriptors travel with a frame's first
//! bytes, and the receiver never reads past the end of a frame, so each arrives with its own message.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_BYTES: usize = size_of::<u32>();
/// At every limit, with the longest names and paths, what control desires takes about 40 MiB.
const MESSAGE_BYTES_MAX: usize = 48 << 20;
const BACKLOG_BYTES_MAX: usize = MESSAGE_BYTES_MAX + (16 << 20);
const BACKLOG_MESSAGES_MAX: usize = 1 << 16;
/// The most descriptors that one message carries: the kernel's `SCM_MAX_FD`.
pub const DESCRIPTORS_MAX: usize = 253;

/// Why a channel could not send or receive. `TooLarge`, `TooManyDescriptors` and `Backlog` from `send`
/// refuse that one message; after any other error the channel is of no more use.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("the other process closed the channel")]
    Closed,
    #[error("a message of {0} bytes is over the limit of {MESSAGE_BYTES_MAX}")]
    TooLarge(usize),
    #[error("a message with {0} descriptors is over the limit of {DESCRIPTORS_MAX}")]
    TooManyDescriptors(usize),
    #[error("the other process has stopped reading, and the backlog is full")]
    Backlog,
    #[error("the other process did not answer in time")]
    TimedOut,
    #[error("malformed message: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("channel I/O failed: {0}")]
    Io(#[from] io::Error),
}

impl From<Errno> for ChannelError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Closed,
            other => Self::Io(other.into()),
        }
    }
}

/// A frame that is partly sent or partly received.
#[derive(Default)]
struct Frame {
    bytes: Vec<u8>,
    done: usize,
    descriptors: Vec<OwnedFd>,
}

/// One end of a channel that sends `Out` and receives `In`.
///
/// In a poll loop, wait for input always and for output while [`wants_write`](Self::wants_write); then call
/// [`flush`](Self::flush), and [`receive`](Self::receive) until it gives `None`. Both stop only when the
/// socket would block, so edge-triggered polling, such as tokio's, works too.
pub struct Channel<Out, In> {
    socket: UnixStream,
    backlog: VecDeque<Frame>,
    backlog_bytes: usize,
    incoming: Frame,
    incoming_lost_descriptors: bool,
    types: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    /// Takes a `UnixStream`, or the descriptor of one. It need not be in non-blocking mode.
    pub fn new(socket: impl Into<UnixStream>) -> Self {
        Self {
            socket: socket.into(),
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            incoming: Frame::default(),
            incoming_lost_descriptors: false,
            types: PhantomData,
        }
    }

    /// Queues a message, and writes as much as the socket takes.
    pub fn send(&mut self, message: &Out, descriptors: Vec<OwnedFd>) -> Result<(), ChannelError> {
        if descriptors.len() > DESCRIPTORS_MAX {
            return Err(ChannelError::TooManyDescriptors(descriptors.len()));
        }
        let mut bytes = vec![0; HEADER_BYTES];
        serde_json::to_writer(&mut bytes, message)?;
        let length = bytes.len() - HEADER_BYTES;
        if length > MESSAGE_BYTES_MAX {
            return Err(ChannelError::TooLarge(length));
        }
        if self.backlog_bytes + bytes.len() > BACKLOG_BYTES_MAX || self.backlog.len() == BACKLOG_MESSAGES_MAX
        {
            return Err(ChannelError::Backlog);
        }
        bytes[..HEADER_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
        self.backlog_bytes += bytes.len();
        self.backlog.push_back(Frame { bytes, done: 0, descriptors });
        self.flush()
    }

    /// Writes as much of the backlog as the socket takes.
    pub fn flush(&mut self) -> Result<(), ChannelError> {
        while let Some(frame) = self.backlog.front_mut() {
            match write_part(&self.socket, frame) {
                Ok(()) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
            if frame.done == frame.bytes.len() {
                self.backlog_bytes -= frame.bytes.len();
                self.backlog.pop_front();
            }
        }
        Ok(())
    }

    /// Whether there is a backlog that waits for the socket to become writable.
    pub fn wants_write(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The next whole message, or `None` if there is none yet.
    ///
    /// If this process has no room for all of a message's descriptors, the message arrives with none.
    pub fn receive(&mut self) -> Result<Option<(In, Vec<OwnedFd>)>, ChannelError> {
        loop {
            let wanted = self.incoming_length()?;
            if self.incoming.done == wanted {
                let mut frame = mem::take(&mut self.incoming);
                if mem::take(&mut self.incoming_lost_descriptors) {
                    frame.descriptors.clear();
                }
                return Ok(Some((serde_json::from_slice(&frame.bytes[HEADER_BYTES..])?, frame.descriptors)));
            }
            self.incoming.bytes.resize(wanted, 0);
            match self.read_part() {
                Ok(0) => return Err(ChannelError::Closed),
                Ok(count) => self.incoming.done += count,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Blocks until the next message, flushing meanwhile. For a process that is starting up.
    pub fn receive_within(&mut self, timeout: Duration) -> Result<(In, Vec<OwnedFd>), ChannelError> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(received) = self.receive()? {
                return Ok(received);
            }
            self.flush()?;
            let left = deadline.checked_duration_since(Instant::now()).ok_or(ChannelError::TimedOut)?;
            match poll(&mut [self.poll_fd()], Timespec::try_from(left).ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// The entry for this channel in a `poll` set.
    pub fn poll_fd(&self) -> PollFd<'_> {
        let output = if self.wants_write() { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::new(&self.socket, PollFlags::IN | output)
    }

    /// How long the incoming frame is, as far as is known.
    fn incoming_length(&self) -> Result<usize, ChannelError> {
        let header = self.incoming.bytes[..self.incoming.done].first_chunk();
        match header.map_or(0, |header| u32::from_le_bytes(*header) as usize) {
            length if length > MESSAGE_BYTES_MAX => Err(ChannelError::TooLarge(length)),
            length => Ok(HEADER_BYTES + length),
        }
    }

    fn read_part(&mut self) -> Result<usize, Errno> {
        let frame = &mut self.incoming;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_MAX))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let rest = &mut [IoSliceMut::new(&mut frame.bytes[frame.done..])];
        let read =
            recvmsg(&self.socket, rest, &mut ancillary, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC)?;
        self.incoming_lost_descriptors |= read.flags.contains(ReturnFlags::CTRUNC);
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                frame.descriptors.extend(descriptors);
            }
        }
        Ok(read.bytes)
    }
}

fn write_part(socket: &UnixStream, frame: &mut Frame) -> Result<(), Errno> {
    let descriptors: Vec<_> = frame.descriptors.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_MAX))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    let rest = &[IoSlice::new(&frame.bytes[frame.done..])];
    frame.done += sendmsg(socket, rest, &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    frame.descriptors.clear();
    Ok(())
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<Out, In> AsRawFd for Channel<Out, In> {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
