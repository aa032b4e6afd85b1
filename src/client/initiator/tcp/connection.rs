//! The host's end of one NVMe/TCP connection.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rocewell_auth::Psk;
use rocewell_engine::{Span, stream};
use rocewell_pdu::{Event, Payload, PduReader};
use rocewell_tls::{Ciphertext, Handshake, HandshakeError, RecordError};
use rocewell_wire::nvme::opcode::{self, Direction};
use rocewell_wire::nvme::tcp::{
    Digests, Framing, Header, IcParameters, IcReq, Side, TermReq, Transfer, Violation, field, flag,
};
use rocewell_wire::nvme::{Completion, Sgl, Status};

use super::output::Output;
use super::tls::Secured;
use crate::initiator::queues::Slot;
use crate::initiator::{Answer, Error, QueueSetup, Queues, Result};

/// From this length, a system call for each payload costs less than copying it out of the shared buffer.
const IN_PLACE_BYTES: u32 = 32 << 10;
/// What is read beyond such a payload: its digest, a response, and the header of the next.
const LOOKAHEAD_BYTES: usize = 256;
/// With TLS, this much of the shared buffer takes what the records in the rest of it hold.
const OPENED_BYTES: usize = 64 << 10;

enum Security {
    Clear,
    Handshake(Box<Handshake>),
    Tls(Box<Secured>),
}

/// Data that an R2T asked for.
struct Solicited {
    cid: u16,
    tag: u16,
    offset: u32,
    data: Span,
}

pub(super) struct Connection {
    socket: TcpStream,
    security: Security,
    index: u32,
    reader: PduReader,
    /// The C2HData whose payload is arriving.
    incoming: Transfer,
    expects_long_payloads: bool,
    output: Output,
    solicited: VecDeque<Solicited>,
    /// With the digests that we ask for, until the target has answered.
    framing: Framing,
    /// `None` until the target has answered.
    h2c_data_max: Option<u32>,
    target: SocketAddr,
    /// Whether it is in the transport's list.
    pub is_active: bool,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Security::Tls(secured) = &mut self.security {
            secured.close(&self.socket);
        }
    }
}

impl Connection {
    /// It uses TLS if there are `psks` to offer.
    pub fn new(
        socket: OwnedFd,
        setup: QueueSetup,
        target: SocketAddr,
        digests: Digests,
        psks: &[Psk],
    ) -> Result<Self> {
        let security = match psks {
            [] => Security::Clear,
            _ => Security::Handshake(Box::new(Handshake::host(psks).map_err(HandshakeError::from)?)),
        };
        let mut output = Output::new()?;
        output.stage(&IcReq::new(digests));
        Ok(Self {
            socket: socket.into(),
            security,
            index: setup.index,
            reader: PduReader::new(Side::Host),
            incoming: Transfer::default(),
            expects_long_payloads: false,
            output,
            solicited: VecDeque::with_capacity(setup.entries.into()),
            framing: Framing { digests, alignment: 0 },
            h2c_data_max: None,
            target,
            is_active: false,
        })
    }

    pub fn has_output(&self) -> bool {
        match &self.security {
            Security::Clear => !self.output.is_empty(),
            Security::Handshake(handshake) => handshake.has_output(),
            Security::Tls(secured) => !self.output.is_empty() || secured.has_output(),
        }
    }

    /// Sends one batch, if there is anything to send. Says whether any bytes went.
    #[inline]
    pub fn send(&mut self, queues: &mut Queues) -> Result<bool> {
        if self.output.is_empty() {
            self.batch_solicited();
            self.batch_commands(queues);
            if !self.has_output() {
                return Ok(false);
            }
        }
        self.send_output()
    }

    #[inline]
    fn send_output(&mut self) -> Result<bool> {
        let sent = match &mut self.security {
            Security::Clear => self.output.send(|parts| stream::send(self.socket.as_fd(), parts)),
            Security::Handshake(_) => return self.shake_hands(),
            Security::Tls(secured) => {
                if !secured.has_output() {
                    self.output.send(|parts| secured.seal(parts))?;
                }
                secured.send(&self.socket)
            }
        };
        sent.map_err(|error| self.explain(error))
    }

    /// Says whether it has ended.
    #[cold]
    fn shake_hands(&mut self) -> Result<bool> {
        let Security::Handshake(handshake) = &mut self.security else { return Ok(true) };
        match handshake.advance(&self.socket) {
            Ok(None) => return Ok(false),
            Ok(Some(session)) => self.security = Security::Tls(Box::new(Secured::new(session)?)),
            Err(HandshakeError::Socket(kind)) => return Err(self.explain(kind.into())),
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }

    #[inline]
    fn batch_commands(&mut self, queues: &mut Queues) {
        let queue = queues.get(self.index);
        let in_capsule_max = queue.in_capsule_max;
        while self.output.has_room()
            && let Some(slot) = queue.take_unsent()
        {
            let (mut command, length) = (slot.command, slot.data.len() as u32);
            // A fabrics command may always carry its data.
            let fits = length <= in_capsule_max || command.opcode == opcode::FABRICS;
            if fits && length != 0 && command.direction() == Direction::ToController {
                command.set_sgl(Sgl::InCapsule { offset: 0, length });
                slot.moved = length;
            } else {
                command.set_sgl(Sgl::Transport { length });
            }
            let pdu = self.framing.command(command, slot.moved);
            self.output.push(&pdu, pdu.common, slot.data.first(slot.moved as usize));
        }
    }

    #[inline]
    fn batch_solicited(&mut self) {
        while let (Some(next), Some(limit)) = (self.solicited.front_mut(), self.h2c_data_max)
            && self.output.has_room()
        {
            let data = next.data.take(next.data.len().min(limit as usize));
            let flags = if next.data.is_empty() { flag::LAST } else { 0 };
            let pdu = self.framing.h2c_data(next.cid, next.tag, next.offset, data.len() as u32, flags);
            self.output.push(&pdu, pdu.common, data);
            next.offset += data.len() as u32;
            if next.data.is_empty() {
                self.solicited.pop_front();
            }
        }
    }

    /// Receives once, and handles all that came. Says whether anything did.
    #[inline]
    pub fn receive(&mut self, queues: &mut Queues, buffer: Span) -> Result<bool> {
        let result = match self.security {
            Security::Clear => self.receive_clear(queues, buffer),
            // It goes on with the next send.
            Security::Handshake(_) => Ok(false),
            Security::Tls(_) => self.receive_records(queues, buffer),
        };
        if let Err(Error::Violation(violation)) = result {
            self.terminate(violation);
        }
        result
    }

    #[inline]
    fn receive_clear(&mut self, queues: &mut Queues, buffer: Span) -> Result<bool> {
        let buffer = if self.expects_long_payloads { buffer.first(LOOKAHEAD_BYTES) } else { buffer };
        let place = self.reader.destination().filter(|_| self.expects_long_payloads);
        let received = match place {
            Some(place) => stream::receive(self.socket.as_fd(), [place, buffer]),
            None => stream::receive(self.socket.as_fd(), [buffer]),
        };
        let length = received.map_err(|error| self.explain(error))?;
        if length == 0 {
            return Ok(false);
        }
        let in_place = length.min(place.map_or(0, Span::len));
        self.reader.advance(in_place);
        self.handle_input(queues, buffer.first(length - in_place)).map(|()| true)
    }

    fn receive_records(&mut self, queues: &mut Queues, mut sealed: Span) -> Result<bool> {
        let buffer = sealed.take(OPENED_BYTES);
        let received = stream::receive(self.socket.as_fd(), [sealed]).map_err(|error| self.explain(error))?;
        let mut input = Ciphertext::new(sealed.first(received));
        while received > 0
            && let Security::Tls(secured) = &mut self.security
        {
            let place = self.reader.destination().filter(|_| self.expects_long_payloads);
            let buffer = if self.expects_long_payloads { buffer.first(LOOKAHEAD_BYTES) } else { buffer };
            let opened = match secured.records.open(&mut input, place.unwrap_or(buffer)) {
                Ok(0) => break,
                Err(RecordError::Closed) => return Err(Error::Closed),
                other => other?,
            };
            let in_place = if place.is_some() { opened } else { 0 };
            self.reader.advance(in_place);
            self.handle_input(queues, buffer.first(opened - in_place))?;
        }
        Ok(received > 0)
    }

    #[inline]
    fn handle_input(&mut self, queues: &mut Queues, mut input: Span) -> Result<()> {
        while let Some(event) = self.reader.next(&mut input)? {
            match event {
                Event::PayloadEnd { intact } => self.end_data(queues, self.incoming, intact)?,
                Event::Pdu { header, payload } => match header {
                    Header::C2hData(header) => self.start_data(queues, header, payload)?,
                    Header::Response(completion) => self.complete(queues, completion)?,
                    Header::R2t(header) => self.solicit(queues, header)?,
                    Header::IcResp(parameters) if self.h2c_data_max.is_none() => {
                        self.agree(parameters)?;
                        queues.get(self.index).is_open = true;
                    }
                    Header::TermReq(violation) => return Err(Error::Terminated(violation)),
                    _ => return Err(Violation::SEQUENCE.into()),
                },
            }
        }
        Ok(())
    }

    fn agree(&mut self, parameters: IcParameters) -> Result<()> {
        let (asked, granted) = (self.framing.digests, parameters.framing.digests);
        if granted.bits() & !asked.bits() != 0 {
            return Err(Violation::invalid(field::IC_DIGESTS).into());
        } else if granted != asked {
            return Err(Error::DigestRefused(if granted.header == asked.header { "data" } else { "header" }));
        }
        self.reader.set_digests(granted);
        (self.framing, self.h2c_data_max) = (parameters.framing, Some(parameters.limit));
        Ok(())
    }

    /// The part of a command's data that `header` names, which must be the next.
    #[inline]
    fn next_data(
        &self,
        queues: &mut Queues,
        header: &Transfer,
        direction: Direction,
    ) -> Result<Span, Violation> {
        let slot =
            queues.get(self.index).sent(header.cid.get()).ok_or(Violation::invalid(field::DATA_CID))?;
        let (offset, length) = (header.offset.get(), header.length.get());
        if slot.command.direction() != direction {
            return Err(Violation::SEQUENCE);
        }
        let data =
            slot.data.get(offset as usize, length as usize).filter(|_| offset == slot.moved && length != 0);
        let data = data.ok_or(Violation::DATA_OUT_OF_RANGE)?;
        slot.moved += length;
        Ok(data)
    }

    #[inline]
    fn start_data(&mut self, queues: &mut Queues, header: Transfer, payload: Payload) -> Result<()> {
        let place = self.next_data(queues, &header, Direction::ToHost)?;
        self.expects_long_payloads = header.length.get() >= IN_PLACE_BYTES;
        if let Payload::Whole { data, intact } = payload {
            place.copy_from(data);
            return self.end_data(queues, header, intact);
        }
        self.reader.direct(Some(place));
        self.incoming = header;
        Ok(())
    }

    #[inline]
    fn end_data(&mut self, queues: &mut Queues, header: Transfer, intact: bool) -> Result<()> {
        if !intact {
            Err(Error::DataDigest)
        } else if header.is_success() {
            self.complete(queues, Completion::new(header.cid.get(), Status::SUCCESS, 0, 0, 0))
        } else {
            Ok(())
        }
    }

    #[inline]
    fn solicit(&mut self, queues: &mut Queues, header: Transfer) -> Result<(), Violation> {
        let data = self.next_data(queues, &header, Direction::ToController)?;
        // We allow one R2T at a time for each command.
        if self.solicited.len() == self.solicited.capacity() {
            return Err(Violation::DATA_LIMIT_EXCEEDED);
        }
        let (cid, tag, offset) = (header.cid.get(), header.tag.get(), header.offset.get());
        self.solicited.push_back(Solicited { cid, tag, offset, data });
        Ok(())
    }

    #[inline]
    fn complete(&mut self, queues: &mut Queues, completion: Completion) -> Result<()> {
        if let Some(&mut Slot { data, moved, .. }) = queues.get(self.index).sent(completion.cid.get()) {
            if completion.status().is_success() && moved as usize != data.len() {
                return Err(Error::Protocol("it reported success before it had moved the data"));
            }
            // The buffer is about to be its owner's again.
            if self.solicited.iter().any(|each| each.cid == completion.cid.get()) || self.output.needs(data) {
                return Err(Error::Protocol(
                    "it completed a write whose data it had asked for, and not yet got",
                ));
            }
        }
        queues.complete(self.index, completion.cid.get(), Answer::Nvme(completion))
    }

    /// Tells the target what it did wrong, unless a PDU is half sent.
    #[cold]
    fn terminate(&mut self, violation: Violation) {
        if !self.has_output() {
            let quoted = self.reader.offending_header();
            self.output.stage(&TermReq::new(Side::Host, violation, quoted.len()));
            self.output.stage(quoted);
            // The violation is the error to report, whether or not this gets through.
            let _ = self.send_output();
        }
    }

    fn explain(&self, error: io::Error) -> Error {
        Error::of_socket(error, self.target, self.h2c_data_max.is_some())
    }
}
