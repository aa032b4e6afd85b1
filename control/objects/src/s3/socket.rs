//! A client's TCP connection, beneath any TLS. What a peer without a key sends is charged here, so that neither a
//! handshake nor a head can hold memory that the budget does not know of.

use std::borrow::Borrow;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, sockopt};
use s3s::{S3Result, s3_error};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::STALL_TIME_MAX;
use super::budget::Account;

/// What the kernel takes beyond the client's window. It would take megabytes for each stalled client, out of the
/// memory that all of the machine's TCP shares.
const UNSENT_BYTES_MAX: u32 = 32 << 10;
/// The same, for a download that has large buffers.
const LARGE_UNSENT_BYTES_MAX: u32 = 2 << 20;

/// The sending half, for a download. It can go to another thread.
#[derive(Clone)]
pub struct Sender(Arc<OwnedWriteHalf>);

impl Sender {
    pub(super) fn stream(&self) -> &TcpStream {
        (*self.0).as_ref()
    }

    pub(super) fn presence(&self) -> Presence {
        Presence(Arc::downgrade(&self.0))
    }

    pub(super) fn lengthen_queue(&self) -> io::Result<()> {
        SockRef::from(self.stream()).set_tcp_notsent_lowat(LARGE_UNSENT_BYTES_MAX)
    }

    /// Waits until the queue is that short.
    pub(super) async fn shorten_queue(&self) -> io::Result<()> {
        SockRef::from(self.stream()).set_tcp_notsent_lowat(UNSENT_BYTES_MAX)?;
        let has_room =
            || match poll(&mut [PollFd::new(self.stream(), PollFlags::OUT)], Some(&Timespec::default())) {
                Ok(0) => Err(io::ErrorKind::WouldBlock.into()),
                polled => Ok(polled.map(drop)?),
            };
        self.stream().async_io(Interest::WRITABLE, has_room).await
    }
}

/// Whether a client still waits for its answer.
#[derive(Clone)]
pub struct Presence(Weak<OwnedWriteHalf>);

impl Presence {
    /// For a change's condition, which is judged in the order of the commits. A client that has given a request up
    /// goes on to others, and the first must not then undo those.
    pub fn require(&self) -> S3Result<()> {
        let has_gone = self.0.upgrade().is_none_or(|half| {
            let stream: &TcpStream = (*half).as_ref();
            poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
        });
        if has_gone {
            return Err(s3_error!(
                OperationAborted,
                "the client closed its side of the connection before the answer, so nothing was changed"
            ));
        }
        Ok(())
    }
}

pub struct Socket {
    receiver: OwnedReadHalf,
    sender: Sender,
    account: Arc<Account>,
}

impl Socket {
    pub(super) fn new(stream: std::net::TcpStream, account: Arc<Account>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // This is what bounds every wait to send.
        sockopt::set_tcp_user_timeout(&stream, STALL_TIME_MAX.as_millis() as u32)?;
        SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES_MAX)?;
        let (receiver, sender) = TcpStream::from_std(stream)?.into_split();
        Ok(Self { receiver, sender: Sender(Arc::new(sender)), account })
    }

    pub fn sender(&self) -> Sender {
        self.sender.clone()
    }
}

/// Where answers go.
pub struct Output<'a, S> {
    pub stream: &'a mut S,
    /// Of the socket that is the stream, or is beneath it.
    pub sender: Sender,
    pub is_plain: bool,
}

impl Borrow<TcpStream> for Socket {
    fn borrow(&self) -> &TcpStream {
        self.receiver.as_ref()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.receiver).poll_read(context, buffer))?;
        // Buffers grow by doubling.
        self.account.charge_unsigned(2 * (buffer.filled().len() - before));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let stream = self.receiver.as_ref();
        loop {
            ready!(stream.poll_write_ready(context))?;
            match stream.try_write_vectored(slices) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(self.receiver.as_ref(), Shutdown::Write)?))
    }
}
