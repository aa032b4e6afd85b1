//! Takes the host's PDUs to the command layer.

use std::os::fd::AsFd;

use rocewell_core::CloseReason;
use rocewell_engine::{Span, stream};
use rocewell_pdu::{Event, Payload};
use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::tcp::{Common, Digests, Header, IcParameters, IcResp, Transfer, Violation, field};
use zerocopy::IntoBytes;

use super::Tcp;
use crate::io::{QueueContext, Transport};
use crate::limits::TRANSFER_MAX;
use crate::queue::Step;

/// The rest of a payload is received in place when it is at least this long. What comes behind it is
/// then kept short, so that the next large payload is received in place too.
const IN_PLACE_MIN: usize = 16 << 10;
pub(super) const BEHIND_BYTES: usize = 1024;
/// While large payloads are waiting, their replies share a send. After this much, other connections have a turn.
const TURN_BYTES: usize = 1 << 20;

/// Whose payload is arriving.
#[derive(Clone, Copy, Debug)]
pub enum Incoming {
    Unwanted,
    Capsule { slot: u32 },
    Data { slot: u32, length: u32 },
}

impl QueueContext<'_, Tcp> {
    /// One turn at receiving. Returns whether it got anything.
    #[inline]
    pub(super) fn read_socket(&mut self) -> Result<bool, CloseReason> {
        let (socket, buffer) = (self.link.socket.as_fd(), self.transport.input);
        if self.destination().is_none() {
            let received = stream::receive(socket, [buffer])?;
            return self.take_input(buffer.first(received)).map(|()| received > 0);
        }
        let mut total = 0;
        while let Some(place) = self.destination().filter(|_| total < TURN_BYTES) {
            let received = stream::receive(self.link.socket.as_fd(), [place, buffer.first(BEHIND_BYTES)])?;
            let in_place = received.min(place.len());
            self.link.reader.advance(in_place);
            self.take_input(buffer.first(received - in_place))?;
            total += received;
            if received < place.len() + BEHIND_BYTES {
                break;
            }
        }
        Ok(total > 0)
    }

    #[inline]
    pub(super) fn destination(&self) -> Option<Span> {
        self.link.reader.destination().filter(|place| place.len() >= IN_PLACE_MIN)
    }

    pub(super) fn take_input(&mut self, mut input: Span) -> Result<(), CloseReason> {
        let mut before = input.len();
        while let Some(event) = self.link.reader.next(&mut input)? {
            if let Event::Pdu { payload: Payload::Whole { .. }, .. } = event {
                // A guess, that the PDUs to come are as long as this one.
                let stride = before - input.len();
                self.prefetch_writes(|_, ahead| input.get(ahead * stride + Common::SIZE, Command::SIZE));
            }
            before = input.len();
            match event {
                Event::Pdu { header, payload } => self.take_pdu(&header, payload)?,
                Event::PayloadEnd { intact } => self.payload_arrived(intact),
            }
            if self.transport.batch.is_full() {
                Tcp::flush(self)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn take_pdu(&mut self, header: &Header, payload: Payload) -> Result<(), CloseReason> {
        match (header, self.link.framing.is_some()) {
            (Header::Command(command), true) => self.take_command(command, payload),
            (Header::H2cData(transfer), true) => self.take_data(transfer, payload),
            (Header::IcReq(greeting), false) => {
                self.greet(*greeting);
                Ok(())
            }
            (Header::TermReq(violation), _) => Err(CloseReason::Terminated(*violation)),
            _ => Err(Violation::SEQUENCE.into()),
        }
    }

    #[cold]
    fn greet(&mut self, IcParameters { framing, .. }: IcParameters) {
        self.link.framing = Some(framing);
        self.link.reader.set_digests(framing.digests);
        let response = IcResp::new(framing.digests, TRANSFER_MAX);
        self.transport.batch.push_header(response.as_bytes(), Digests::default());
    }

    #[inline(always)]
    fn take_command(&mut self, command: &Command, payload: Payload) -> Result<(), CloseReason> {
        let length = match payload {
            Payload::None => 0,
            Payload::Whole { data, .. } => data.len() as u32,
            Payload::Follows { length } => length,
        };
        if length > self.link.in_capsule_max {
            return Err(Violation::DATA_LIMIT_EXCEEDED.into());
        }
        let capsule = match payload {
            Payload::None => Span::EMPTY,
            Payload::Whole { data, intact: true } => data,
            _ => {
                let begun = self.begin(command, length)?;
                let incoming = begun.map_or(Incoming::Unwanted, |(slot, _)| Incoming::Capsule { slot });
                self.take_payload(incoming, begun.and_then(|(_, destination)| destination), payload);
                return Ok(());
            }
        };
        self.receive(command, capsule)
    }

    /// Data must answer an R2T, and come in order.
    fn take_data(&mut self, transfer: &Transfer, payload: Payload) -> Result<(), CloseReason> {
        let key = u32::from(transfer.tag.get());
        let slot = self.queue.slots.get(key).filter(|slot| slot.step == Step::Receiving);
        let slot = slot.ok_or(Violation::invalid(field::DATA_TAG))?;
        if slot.command.cid != transfer.cid {
            return Err(Violation::invalid(field::DATA_CID).into());
        }
        let (offset, length) = (transfer.offset.get(), transfer.length.get());
        let place = slot.data.get(offset as usize, length as usize).ok_or(Violation::DATA_OUT_OF_RANGE)?;
        if offset != slot.progress {
            return Err(Violation::invalid(field::DATA_OFFSET).into());
        }
        self.take_payload(Incoming::Data { slot: key, length }, Some(place), payload);
        Ok(())
    }

    fn take_payload(&mut self, incoming: Incoming, place: Option<Span>, payload: Payload) {
        self.link.incoming = incoming;
        if let Payload::Whole { data, intact } = payload {
            place.inspect(|place| place.copy_from(data));
            self.payload_arrived(intact);
        } else {
            self.link.reader.direct(place);
        }
    }

    fn payload_arrived(&mut self, intact: bool) {
        match std::mem::replace(&mut self.link.incoming, Incoming::Unwanted) {
            Incoming::Unwanted => {}
            Incoming::Capsule { slot } => self.capsule_arrived(slot, intact),
            Incoming::Data { slot: key, length } => {
                if !intact {
                    self.note_bad_digest(key);
                }
                let slot = &mut self.queue.slots[key];
                slot.progress += length;
                if slot.progress == slot.plan.transfer {
                    slot.progress = 0;
                    self.proceed(key, Step::Execute);
                }
            }
        }
    }
}
