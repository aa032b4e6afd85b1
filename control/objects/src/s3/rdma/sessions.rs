//! hipobj-rc-v2: one queue pair for one transfer, set up by PREPARE and used by READY.

use std::ops::Range;
use std::sync::Arc;

use hyper::StatusCode;
use percent_encoding::percent_decode_str;
use rocewell_boundary::{Direction, Remote};
use rocewell_wire::blob::ConnectionBlob;
use rocewell_wire::s3rdma::{HIPOBJ, Token, header, hex_number};
use s3s::{HttpResponse, S3Result};

use super::call::{Call, Reply, decimal, endpoint_headers, respond, short_number};
use super::invalid;
use crate::Bucket;
use crate::catalog::Need;
use crate::digest::{Algorithm, Checksum};
use crate::s3::{multipart, reading};
use crate::store::{Headers, Reader};
use crate::transfers::{Kind, Plan, RdmaChannel};

const SIZE_MAX: u32 = i32::MAX as u32;
const KEY_BYTES_MAX: usize = 1024;

pub fn prepare(call: &Call<'_>) -> S3Result<HttpResponse> {
    check_protocol(call)?;
    let plan = plan(call)?;
    note_target(call, &plan);
    match &plan.part {
        Some((id, number)) => {
            multipart::check_part(&*destination(call, &plan)?, (&plan.key, id, *number))?;
        }
        None if plan.is_put => drop(destination(call, &plan)?),
        None => drop(source(call, &plan)?),
    }
    let peer =
        plan.connects_early.then(|| call.blob_of_token(plan.address, plan.queue_pair_number, plan.psn));
    let peer = peer.transpose()?;
    let (session, own) = call.open(plan.psn, Some(plan))?;
    if let Some(peer) = peer {
        session.connect(&peer).inspect_err(|_| session.close())?;
    }
    let mut reply = endpoint_headers(&session, &own.blob);
    if let Some(Remote { address, key }) = own.put_buffer {
        reply.extend([(header::ADDRESS, format!("{address:x}")), (header::KEY, format!("{key:x}"))]);
    }
    Ok(succeed(reply))
}

pub fn ready(call: &Call<'_>) -> S3Result<HttpResponse> {
    check_protocol(call)?;
    let session = call.find(Kind::Session)?;
    let mut plan = session.plan(Some(call.required(header::COOKIE, hex_number)?))?;
    note_target(call, &plan);
    let operation = if plan.part.is_some() {
        "UploadPart"
    } else if plan.is_put {
        "PutObject"
    } else {
        "GetObject"
    };
    call.exchange.note(|record| (record.operation, record.rdma_bytes) = (Some(operation.into()), Some(0)));
    let number = call.optional(header::QPN, short_number)?.filter(|number| *number != 0);
    if plan.connects_early && number.is_some_and(|number| number != plan.queue_pair_number) {
        return Err(invalid(format_args!("{} is not the queue pair in PREPARE's token", header::QPN)));
    }
    let peer = call.blob_of_token(plan.address, number.unwrap_or(plan.queue_pair_number), plan.psn)?;
    plan.buffer = buffer(call)?.or(plan.buffer);
    session.spend()?;
    let outcome = transfer(call, &session, &plan, &peer);
    session.close();
    let (etag, checksum) = outcome?;
    call.exchange.note(|record| record.rdma_bytes = Some(plan.size.into()));
    let mut reply = vec![
        (header::COOKIE, format!("{:08x}", plan.cookie)),
        (header::BYTES, plan.size.to_string()),
        (header::ETAG, format!("\"{etag}\"")),
    ];
    let checksum = checksum.filter(|checksum| checksum.algorithm == Algorithm::Crc64nvme);
    reply.extend(checksum.map(|checksum| (header::CHECKSUM, format!("CRC64NVME {}", checksum.value))));
    Ok(succeed(reply))
}

pub fn cancel(call: &Call<'_>) -> S3Result<HttpResponse> {
    check_protocol(call)?;
    let session = call.find(Kind::Session)?;
    session.plan(call.optional(header::COOKIE, hex_number)?)?;
    session.close();
    Ok(succeed(Vec::new()))
}

fn note_target(call: &Call<'_>, Plan { bucket, key, .. }: &Plan) {
    call.exchange.note(|record| (record.bucket, record.key) = (Some(bucket.clone()), Some(key.clone())));
}

fn check_protocol(call: &Call<'_>) -> S3Result<()> {
    match call.required(header::PROTOCOL, |protocol| Some(protocol == HIPOBJ))? {
        true => Ok(()),
        false => Err(call.decline("the only protocol on this route is hipobj-rc-v2")),
    }
}

fn succeed(mut reply: Reply) -> HttpResponse {
    reply.extend([(header::PROTOCOL, HIPOBJ.to_owned()), (header::CAPABILITIES, "mp".to_owned())]);
    respond(StatusCode::OK, reply)
}

fn plan(call: &Call<'_>) -> S3Result<Plan> {
    let token = call.token()?;
    let is_put = call.required(header::OP, |op| ["GET", "PUT"].contains(&op).then_some(op == "PUT"))?;
    let Target { bucket, key, part } = call.required(header::TARGET, Target::parse)?;
    let offset = call.optional(header::OFFSET, decimal)?.unwrap_or(0);
    if is_put && offset != 0 {
        return Err(invalid("a PUT stores a whole object or part, so it has no offset"));
    } else if !is_put && part.is_some() {
        return Err(invalid("only a PUT's target may name a part"));
    }
    // Numbers below 2 are reserved, and clients that have no queue pair yet send such a one, or no GID.
    let is_complete = |token: Token| token.address().is_some() && token.queue_pair_number.get() >= 2;
    Ok(Plan {
        connects_early: is_put && token.is_some_and(is_complete),
        is_put,
        bucket,
        key,
        part,
        offset,
        size: call
            .required(header::SIZE, |text| decimal(text).filter(|size| (1..=SIZE_MAX).contains(size)))?,
        cookie: call.required(header::COOKIE, hex_number)?,
        address: call.peer_address(token.and_then(|token| token.address()))?,
        psn: call.psn()?,
        queue_pair_number: token.map_or(0, |token| token.queue_pair_number.get()),
        buffer: buffer(call)?,
    })
}

fn buffer(call: &Call<'_>) -> S3Result<Option<Remote>> {
    let (address, key) =
        (call.optional(header::ADDRESS, hex_number)?, call.optional(header::KEY, hex_number)?);
    Ok(address.zip(key).map(|(address, key)| Remote { address, key }))
}

/// Both requests ask, since rights can change in between.
fn destination(call: &Call<'_>, plan: &Plan) -> S3Result<Arc<Bucket>> {
    Ok(call.client.catalog.store(&call.caller.access_key, &plan.bucket, Need::Write(&plan.key))?)
}

/// The protocol has no short reads.
fn source(call: &Call<'_>, plan: &Plan) -> S3Result<(Reader, Range<u64>)> {
    let bucket = call.client.catalog.served(&call.caller.access_key, &plan.bucket, Need::Read(&plan.key))?;
    let reader = reading::open(&bucket, &plan.key)?;
    let size = reader.object().summary.size;
    match plan.offset.checked_add(plan.size.into()).filter(|end| *end <= size) {
        Some(end) => Ok((reader, plan.offset..end)),
        None => Err(invalid(format_args!("the range runs past the object's {size} bytes"))),
    }
}

/// Gives the ETag, and the checksum of what has moved if that is known.
fn transfer(
    call: &Call<'_>,
    session: &RdmaChannel<'_>,
    plan: &Plan,
    peer: &ConnectionBlob,
) -> S3Result<(String, Option<Checksum>)> {
    if !plan.is_put {
        let (reader, range) = source(call, plan)?;
        session.connect(peer)?;
        let to = plan.buffer.filter(|buffer| buffer.address.checked_add(plan.size.into()).is_some());
        let to = to.ok_or_else(|| invalid("a GET needs the address and the key of a buffer"))?;
        call.exchange
            .transfer(false, plan.size.into(), || session.send(&reader, range, to, Some(plan.cookie)))?;
        let object = reader.object();
        let is_whole = object.summary.size == u64::from(plan.size);
        return Ok((object.summary.etag.clone(), object.checksum.clone().filter(|_| is_whole)));
    }
    let bucket = destination(call, plan)?;
    if !plan.connects_early {
        session.connect(peer)?;
    }
    let receive = |algorithm: Option<Algorithm>| {
        let (direction, algorithm) =
            (Direction::FromPutBuffer { immediate: plan.cookie }, algorithm.unwrap_or(Algorithm::Crc64nvme));
        let receive = || session.receive(&bucket, plan.size.into(), direction, algorithm);
        S3Result::Ok(call.exchange.transfer(true, plan.size.into(), receive)?)
    };
    if let Some((id, number)) = &plan.part {
        let part = multipart::store_part(&bucket, (&plan.key, id, *number), receive)?;
        return Ok((part.etag, Some(part.checksum)));
    }
    let presence = call.exchange.presence();
    let object = bucket.put(&plan.key, receive(None)?, Headers::new(), move |_| presence.require())??;
    Ok((object.summary.etag, object.checksum))
}

#[derive(Debug, PartialEq)]
struct Target {
    bucket: String,
    key: String,
    part: Option<(String, i32)>,
}

impl Target {
    fn parse(text: &str) -> Option<Self> {
        let decode = |text| percent_decode_str(text).decode_utf8().ok().map(String::from);
        let (path, query) = text.split_once('?').unwrap_or((text, ""));
        let (bucket, key) = path.strip_prefix('/')?.split_once('/')?;
        let mut parameters = Vec::from_iter(query.split_terminator('&').map(|pair| pair.split_once('=')));
        parameters.sort_unstable();
        let part = match parameters[..] {
            [] => None,
            [Some(("partNumber", number)), Some(("uploadId", id))] => Some((decode(id)?, decimal(number)?)),
            _ => return None,
        };
        let key = decode(key).filter(|key| (1..=KEY_BYTES_MAX).contains(&key.len()))?;
        Some(Self { bucket: decode(bucket)?, key, part })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_names_a_key_and_at_most_a_part() {
        let target = Target { bucket: "b".into(), key: "a/../é+?".into(), part: Some(("x".into(), 7)) };
        assert_eq!(Target::parse("/b/a/../%C3%A9+%3F?uploadId=x&partNumber=7"), Some(target));
        let too_long = format!("/b/{}", "k".repeat(1025));
        for bad in
            ["b/k", "/b", "/b/", "/b/%ff", "/b/k?acl", "/b/k?partNumber=1", "/b/k?versionId=1", &too_long]
        {
            assert_eq!(Target::parse(bad), None, "{bad}");
        }
    }
}
