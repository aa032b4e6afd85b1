//! A packet that has arrived, before and after its ICRC is checked.

use std::net::SocketAddr;

use rocewell_engine::Span;
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, ICRC_BYTES, ParseError};

use super::counters::Counter;

/// What is known of a packet's IP header.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub source: SocketAddr,
    pub ip_id: u16,
    /// Whether a switch has marked it for congestion.
    pub is_marked: bool,
}

/// Where a payload belongs, in memory whose content counts for nothing until a sound packet has filled it.
#[derive(Clone, Copy)]
pub struct Landing {
    pub place: Span,
    /// Likely to be next.
    pub upcoming: Span,
}

/// Its headers are well formed, but nothing in it may be believed before [`Self::check`].
pub struct Incoming<'a> {
    pub header: Header,
    pub payload: &'a [u8],
    /// Its IP id is a guess, below 256, unless `flow` is `None`.
    pub envelope: Envelope,
    bytes: &'a [u8],
    /// `None` if another thread has checked it.
    flow: Option<Flow>,
}

impl<'a> Incoming<'a> {
    /// An error says what to count the packet as.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], envelope: Envelope, flow: Option<Flow>) -> Result<Self, Counter> {
        let (header, payload) = Header::parse(bytes).map_err(|error| match error {
            ParseError::Truncated | ParseError::Length(_) => Counter::Malformed,
            ParseError::Version(_) | ParseError::Partition(_) | ParseError::Opcode(_) => Counter::Unsupported,
        })?;
        Ok(Self { header, payload, envelope, bytes, flow })
    }

    /// Finds the IP id that fits the ICRC. With a landing it copies the payload there in the same pass, sound or not.
    #[inline(always)]
    pub fn check(&mut self, landing: Option<Landing>) -> Result<(), Counter> {
        let (bytes, likely_id) = (self.bytes, self.envelope.ip_id as u8);
        let id = match (self.flow, landing) {
            (Some(flow), Some(Landing { place, upcoming })) if self.is_unpadded() => {
                let headers = &bytes[..bytes.len() - ICRC_BYTES - self.payload.len()];
                let begun = flow.begin(headers, bytes.len(), likely_id);
                flow.fit_id(bytes, likely_id, place.write_checksumming(self.payload, upcoming, begun))
            }
            (flow, _) => {
                landing.inspect(|landing| landing.place.write(0, self.payload));
                flow.map_or(Some(self.envelope.ip_id), |flow| flow.recover_id(bytes, likely_id))
            }
        };
        self.envelope.ip_id = id.ok_or(Counter::BadIcrc)?;
        Ok(())
    }

    #[inline]
    fn is_unpadded(&self) -> bool {
        self.payload.len().is_multiple_of(4)
    }
}
