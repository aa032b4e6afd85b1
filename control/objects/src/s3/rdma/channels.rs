//! Lasting channels: one queue pair, over which ordinary S3 requests move their bodies.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use hex_simd::AsciiCase;
use hyper::StatusCode;
use hyper::header::HeaderValue;
use rocewell_boundary::{Direction, Remote};
use rocewell_wire::blob::ConnectionBlob;
use rocewell_wire::s3rdma::{Descriptor, header};
use s3s::{HttpResponse, S3Result};
use zerocopy::IntoBytes;

use super::call::{Call, endpoint_headers, respond};
use super::invalid;
use crate::digest::Algorithm;
use crate::s3::access::Caller;
use crate::s3::exchange::Exchange;
use crate::s3::ingest::check_length;
use crate::store::{Reader, Sealed};
use crate::transfers::{Kind, RdmaChannel};
use crate::{Bucket, Transfers};

pub fn connect(call: &Call<'_>) -> S3Result<HttpResponse> {
    let blob = |text: &str| ConnectionBlob::parse(&hex_simd::decode_to_vec(text).ok()?).ok();
    let peer = match (call.optional(header::BLOB, blob)?, call.token()?) {
        (Some(blob), _) => call.peer_address(Some(blob.address())).map(|_| blob)?,
        (None, Some(token)) => {
            let address = call.peer_address(token.address())?;
            call.blob_of_token(address, token.queue_pair_number.get(), call.psn()?)?
        }
        (None, None) => return Err(invalid(format_args!("{} is missing", header::TOKEN))),
    };
    let (channel, own) = call.open(peer.first_psn.get(), None)?;
    channel.connect(&peer)?;
    let mut reply = endpoint_headers(&channel, &own.blob);
    reply.push((header::BLOB, hex_simd::encode_to_string(own.blob.as_bytes(), AsciiCase::Lower)));
    Ok(respond(StatusCode::OK, reply))
}

pub fn disconnect(call: &Call<'_>) -> S3Result<HttpResponse> {
    call.find(Kind::Channel)?.close();
    Ok(respond(StatusCode::NO_CONTENT, Vec::new()))
}

/// The client's memory, which stands in for the body of a request or of its response.
#[derive(Clone)]
pub struct Buffer {
    transfers: Arc<Transfers>,
    descriptor: Descriptor,
    exchange: Exchange,
    moved: Arc<OnceLock<u64>>,
}

impl Buffer {
    pub(super) fn new(transfers: Arc<Transfers>, descriptor: Descriptor, exchange: Exchange) -> Self {
        Self { transfers, descriptor, exchange, moved: Arc::default() }
    }

    fn channel(&self, caller: Caller) -> S3Result<RdmaChannel<'_>> {
        let owner = caller.map_or("", |caller| &caller.access_key);
        Ok(self.transfers.find(Kind::Channel, self.descriptor.channel, owner)?)
    }

    fn remote(&self) -> Remote {
        Remote { address: self.descriptor.address, key: self.descriptor.key }
    }

    pub fn send(&self, caller: Caller, reader: &Reader, range: Range<u64>) -> S3Result<()> {
        let (channel, length, room) = (self.channel(caller)?, range.end - range.start, self.descriptor.size);
        if length > room {
            return Err(invalid(format!("{length} bytes do not fit a buffer of {room}; ask for a range")));
        }
        self.exchange.transfer(false, length, || channel.send(reader, range, self.remote(), None))?;
        _ = self.moved.set(length);
        Ok(())
    }

    /// All of the buffer.
    pub fn receive(&self, bucket: &Bucket, caller: Caller, algorithm: Algorithm) -> S3Result<Sealed> {
        let channel = self.channel(caller)?;
        let sealed = match check_length(self.descriptor.size)? {
            0 => bucket.draft()?.checksummed(algorithm).seal()?,
            length => self.exchange.transfer(true, length, || {
                channel.receive(bucket, length, Direction::Fetch { from: self.remote() }, algorithm)
            })?,
        };
        _ = self.moved.set(self.descriptor.size);
        Ok(sealed)
    }

    /// Says in a response that the data has moved, if it has.
    pub fn acknowledge(&self, response: &mut HttpResponse) {
        let status = response.status();
        if let Some(&moved) = self.moved.get().filter(|_| status.is_success()) {
            response.headers_mut().insert(header::REPLY, HeaderValue::from(status.as_u16()));
            response.headers_mut().insert(header::BYTES, HeaderValue::from(moved));
        }
    }
}
