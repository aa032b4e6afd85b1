//! The client's end of a direct session's TCP channel.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use rocewell_auth::{AuthError, Keys, Names, prove};
use rocewell_engine::Time;
use rocewell_wire::direct::{self as wire, FrameIds, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::initiator::tcp::start_connecting;
use crate::initiator::{Error, Patience, Result, TICK};

pub struct ControlChannel {
    stream: TcpStream,
    target: SocketAddr,
    timeout: Duration,
    pub patience: Patience,
    /// Less than two frames.
    input: Vec<u8>,
    sent: u32,
    has_received: bool,
    has_frame: bool,
}

impl ControlChannel {
    pub fn open(target: SocketAddr, source: IpAddr, timeout: Duration) -> Result<Self> {
        let stream = start_connecting(target, Some(source))?.into();
        let patience = Patience::endless();
        Ok(Self {
            stream,
            target,
            timeout,
            patience,
            input: Vec::new(),
            sent: 0,
            has_received: false,
            has_frame: false,
        })
    }

    /// All at once, so that the target need not wait for us between them.
    pub fn send(&mut self, requests: &[Request]) -> Result<()> {
        let mut output = Vec::new();
        for request in requests {
            self.sent += 1;
            output.extend(request.encode(FrameIds { message_id: self.sent, correlation_id: 0 }));
        }
        let (mut left, deadline) = (&output[..], Time::now() + self.timeout);
        while !left.is_empty() {
            // A write would raise SIGPIPE in a program that does not ignore it.
            match rustix::net::send(&self.stream, left, rustix::net::SendFlags::NOSIGNAL) {
                Ok(sent) => left = &left[sent..],
                Err(errno) => {
                    self.check_error(errno.into()).and_then(|()| self.wait(PollFlags::OUT, deadline))?
                }
            }
        }
        Ok(())
    }

    /// Before any other request. A target that knows no key for the host asks for none.
    pub fn authenticate(&mut self, host: &str, keys: Option<&Keys>) -> Result<()> {
        let Some(keys) = keys else { return Ok(()) };
        let mut is_demanded = true;
        let outcome = prove(keys, Names::direct(host), |message, is_reply_due| {
            self.send(&[Request::Authenticate { host: host.to_owned(), message: message.to_vec() }])?;
            let Reply::Authenticate { message } = self.receive()? else { return Err(super::OUT_OF_TURN) };
            is_demanded &= !(is_reply_due && message.is_empty());
            Ok(message)
        });
        match keys.controller {
            _ if is_demanded => outcome,
            Some(_) => Err(AuthError::ControllerUnauthenticated.into()),
            None => Ok(()),
        }
    }

    pub fn receive(&mut self) -> Result<Reply> {
        let deadline = Time::now() + self.timeout;
        loop {
            match self.try_receive()? {
                Some(reply) => return Ok(reply),
                None => self.wait(PollFlags::IN, deadline)?,
            }
        }
    }

    /// An error reply is an error.
    pub fn try_receive(&mut self) -> Result<Option<Reply>> {
        loop {
            if let Some((prefix, rest)) = self.input.split_first_chunk()
                && let Some(frame) = rest.get(..self.frame_length(*prefix)?)
            {
                let (length, reply) = (prefix.len() + frame.len(), Reply::decode(frame).1?);
                self.input.drain(..length);
                self.has_frame = true;
                return match reply {
                    Reply::Error { code, text } => {
                        Err(Error::Refused { code, text: text.replace(char::is_control, " ") })
                    }
                    reply => Ok(Some(reply)),
                };
            }
            let mut piece = [0; wire::FRAME_MAX];
            match self.stream.read(&mut piece) {
                Ok(0) => return Err(Error::Closed),
                Ok(length) => {
                    self.has_received = true;
                    self.input.extend(&piece[..length]);
                }
                Err(error) => return self.check_error(error).map(|()| None),
            }
        }
    }

    fn frame_length(&self, prefix: [u8; wire::LENGTH_BYTES]) -> Result<usize> {
        wire::frame_length(prefix).map_err(|error| match self.has_frame {
            true => error.into(),
            false if prefix == *b"HTTP" => Error::NotDirect(self.target, "HTTP"),
            false => Error::NotDirect(self.target, "another protocol"),
        })
    }

    pub fn close(&mut self) {
        // It fails only if the target has closed it already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Succeeds if the error only means "not yet".
    fn check_error(&self, error: std::io::Error) -> Result<()> {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(()),
            _ => Err(Error::of_socket(error, self.target, self.has_received)),
        }
    }

    fn wait(&self, events: PollFlags, deadline: Time) -> Result<()> {
        let left = (deadline - Time::now()).min(TICK);
        if self.patience.is_over() {
            return Err(Error::Interrupted);
        } else if left.is_zero() {
            return Err(Error::ConnectTimeout { target: self.target, timeout: self.timeout });
        }
        // A signal only ends the wait early.
        let _ = poll(&mut [PollFd::new(&self.stream, events)], Timespec::try_from(left).ok().as_ref());
        Ok(())
    }
}
