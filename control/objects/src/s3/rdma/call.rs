//! A signed request on an RDMA route: reading its headers, and what both protocols do alike.

use std::net::IpAddr;
use std::str::FromStr;

use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderName};
use rocewell_boundary::RdmaChannelKind;
use rocewell_wire::blob::{ConnectionBlob, is_sender};
use rocewell_wire::roce::MTU_MAX;
use rocewell_wire::s3rdma::{Token, header, hex_number};
use s3s::auth::Credentials;
use s3s::{HttpResponse, S3Error, S3Result};

use super::{Client, invalid};
use crate::Rdma;
use crate::s3::exchange::Exchange;
use crate::s3::headers::text;
use crate::transfers::{Kind, Opened, Plan, RdmaChannel, TransferError};

/// Sequence numbers and queue pairs' numbers have 24 bits.
const NUMBER_MAX: u32 = 0xff_ffff;

pub struct Call<'a> {
    pub client: &'a Client,
    pub caller: Credentials,
    pub headers: HeaderMap,
    pub exchange: Exchange,
}

pub type Reply = Vec<(&'static str, String)>;

impl Call<'_> {
    pub fn optional<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> S3Result<Option<T>> {
        let parse =
            |text| parse(text).ok_or_else(|| invalid(format_args!("{name} is malformed or out of range")));
        text(&self.headers, name).map(parse).transpose()
    }

    pub fn required<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> S3Result<T> {
        self.optional(name, parse)?.ok_or_else(|| invalid(format_args!("{name} is missing")))
    }

    pub fn decline(&self, cause: &str) -> S3Error {
        self.client.decline(&self.exchange, (header::PROTOCOL_STATUS, "unsupported"), cause)
    }

    pub fn psn(&self) -> S3Result<u32> {
        self.required(header::PSN, short_number)
    }

    pub fn token(&self) -> S3Result<Option<Token>> {
        match self.optional(header::TOKEN, Token::parse)? {
            Some(token) if token.needs_dc() => Err(self.decline("the DC transport is not implemented")),
            token => Ok(token),
        }
    }

    /// Where the client's queue pair is, given where it says so.
    pub fn peer_address(&self, named: Option<IpAddr>) -> S3Result<IpAddr> {
        let sender = self.client.origin.peer.ip().to_canonical();
        match (named, self.client.origin.rdma) {
            (Some(named), Rdma::Beside(_)) if !is_sender(named, sender) => Err(invalid(format_args!(
                "the GID is that of {named}, but the request came from {sender}; if RDMA has a network of its own, \
                 set the listener's rdma_address"
            ))),
            _ => Ok(named.unwrap_or(sender)),
        }
    }

    /// A token states no MTU and no depth of READs.
    pub fn blob_of_token(&self, address: IpAddr, qpn: u32, psn: u32) -> S3Result<ConnectionBlob> {
        if !(1..=NUMBER_MAX).contains(&qpn) {
            return Err(invalid("the queue pair's number is missing or out of range"));
        }
        let (mut blob, mtu) =
            (ConnectionBlob::new(address), self.client.origin.mtu.unwrap_or(MTU_MAX as u32));
        (blob.queue_pair_number, blob.first_psn, blob.mtu) = (qpn.into(), psn.into(), (mtu as u16).into());
        (blob.initiator_reads, blob.responder_reads) = (1, 1);
        Ok(blob)
    }

    pub fn open(&self, psn: u32, plan: Option<Plan>) -> S3Result<(RdmaChannel<'_>, Opened)> {
        let kind = match &plan {
            Some(plan) if plan.is_put => RdmaChannelKind::PutBuffer(plan.size),
            _ => RdmaChannelKind::Objects,
        };
        match self.client.transfers.open(&self.client.origin, &self.caller.access_key, psn, kind, plan) {
            Err(TransferError::NoFabric(cause)) => Err(self.decline(&cause)),
            opened => Ok(opened?),
        }
    }

    pub fn find(&self, kind: Kind) -> S3Result<RdmaChannel<'_>> {
        let name = self.required(header::SESSION, hex_number)?;
        Ok(self.client.transfers.find(kind, name, &self.caller.access_key)?)
    }
}

pub fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with(['+', '-']))
}

pub fn short_number(text: &str) -> Option<u32> {
    hex_number(text).filter(|number| *number <= NUMBER_MAX)
}

/// What tells a client of our end.
pub fn endpoint_headers(channel: &RdmaChannel<'_>, own: &ConnectionBlob) -> Reply {
    let number = own.queue_pair_number.get();
    vec![
        (header::REPLY, format!("200:{}", Token::new(number, own.address()))),
        (header::SESSION, format!("{:032x}", channel.name())),
        (header::PSN, format!("{:06x}", own.first_psn.get())),
        (header::QPN, format!("{number:x}")),
    ]
}

pub fn respond(status: StatusCode, reply: Reply) -> HttpResponse {
    let mut response = HttpResponse::default();
    *response.status_mut() = status;
    let header = |(name, value): (_, String)| Some((HeaderName::from_static(name), value.parse().ok()?));
    response.headers_mut().extend(reply.into_iter().filter_map(header));
    response
}
