//! Multipart uploads.

use std::sync::Arc;

use hyper::header::HeaderMap;
use s3s::dto::*;
use s3s::{S3Error, S3Request, S3Response, S3Result, s3_error};

use super::access::id_of;
use super::conditions::WriteConditions;
use super::headers::{self, checksum_type, etag, text, timestamp, with_checksum};
use super::listing::page_length;
use super::threads::Turn;
use super::{Answer, ingest, lifecycle, reading, tags};
use crate::digest::{self, Algorithm, Digests};
use crate::store::{self, Parts, Sealed, Summary, Upload};
use crate::{Bucket, Catalog};

const PART_NUMBER_MAX: u16 = 10_000;
/// Of all but the last.
const PART_BYTES_MIN: u64 = 5 << 20;

/// A key, an upload's id and a part's number.
type PartName<'a> = (&'a str, &'a str, i32);

fn no_upload() -> S3Error {
    s3_error!(NoSuchUpload, "there is no such upload; it may have been completed or aborted")
}

pub fn create(
    bucket: &Bucket,
    request: S3Request<CreateMultipartUploadInput>,
) -> Answer<CreateMultipartUploadOutput> {
    let algorithm = ingest::algorithm(&request.headers)?;
    let is_composite = match (algorithm, text(&request.headers, "x-amz-checksum-type")) {
        (None, None) | (Some(Algorithm::Crc64nvme), None) => false,
        (Some(algorithm), None | Some(ChecksumType::COMPOSITE)) if algorithm != Algorithm::Crc64nvme => true,
        (Some(algorithm), Some(ChecksumType::FULL_OBJECT)) if algorithm.crc().is_some() => false,
        _ => return Err(s3_error!(InvalidRequest, "that checksum type does not go with the algorithm")),
    };
    let headers = headers::to_store(&request.headers)?;
    let (tags, now) = (tags::to_store(&request.headers)?, store::now());
    let upload = Upload { initiated: now, active: now, headers, tags, algorithm, is_composite };
    Ok(S3Response::new(CreateMultipartUploadOutput {
        upload_id: Some(bucket.begin_upload(&request.input.key, upload)?),
        bucket: Some(request.input.bucket),
        key: Some(request.input.key),
        checksum_algorithm: algorithm.map(|each| ChecksumAlgorithm::from_static(each.name())),
        checksum_type: algorithm.map(|_| ChecksumType::from_static(checksum_type(is_composite))),
        ..Default::default()
    }))
}

/// Gives the part's number, and the upload's algorithm.
pub fn check_part(bucket: &Bucket, (key, id, number): PartName) -> S3Result<(u16, Option<Algorithm>)> {
    let number = u16::try_from(number).ok().filter(|number| (1..=PART_NUMBER_MAX).contains(number));
    let number =
        number.ok_or_else(|| s3_error!(InvalidArgument, "a part's number is from 1 to {PART_NUMBER_MAX}"))?;
    Ok((number, bucket.upload(key, id)?.ok_or_else(no_upload)?.algorithm))
}

/// `make` is given the upload's algorithm.
pub fn store_part(
    bucket: &Bucket,
    (key, id, number): PartName,
    make: impl FnOnce(Option<Algorithm>) -> S3Result<Sealed>,
) -> S3Result<store::Part> {
    let (number, algorithm) = check_part(bucket, (key, id, number))?;
    name_part(bucket, key, id, number, make(algorithm)?)
}

fn name_part(bucket: &Bucket, key: &str, id: &str, number: u16, body: Sealed) -> S3Result<store::Part> {
    let part = body.part.clone();
    if bucket.put_part(key, id, number, body)? { Ok(part) } else { Err(no_upload()) }
}

pub async fn put_part(
    bucket: Arc<Bucket>,
    mut request: S3Request<UploadPartInput>,
) -> Answer<UploadPartOutput> {
    let (body, input) = (request.input.body.take(), &request.input);
    let (own, key, id, number) =
        (bucket.clone(), input.key.clone(), input.upload_id.clone(), input.part_number);
    let caller = id_of(request.credentials.as_ref());
    let turn = Turn::take(caller, &input.bucket).await?;
    let (number, algorithm) = turn.run(move || check_part(&own, (&key, &id, number))).await?;
    let body = ingest::receive(&bucket, &request, body, algorithm).await?;
    let turn = Turn::take(caller, &input.bucket).await?;
    let UploadPartInput { key, upload_id, .. } = request.input;
    let part = turn.run(move || name_part(&bucket, &key, &upload_id, number, body)).await?;
    // A client repeats in its completion whatever it is told here, and older ones cannot repeat every kind.
    let checksum = ingest::algorithm(&request.headers)?.map(|_| part.checksum);
    let output = UploadPartOutput { e_tag: etag(&part.etag), ..Default::default() };
    Ok(S3Response::new(with_checksum!(checksum, output)))
}

pub fn copy_part(
    catalog: &Catalog,
    bucket: &Bucket,
    request: S3Request<UploadPartCopyInput>,
) -> Answer<UploadPartCopyOutput> {
    let input = &request.input;
    let mut source = reading::copy_source(catalog, &request, &input.copy_source)?;
    let size = source.object().summary.size;
    let range = match input.copy_source_range.as_deref().map(Range::parse) {
        None => 0..size,
        Some(Ok(Range::Int { first, last: Some(last) })) if last < size => first..last + 1,
        Some(Ok(Range::Int { last: Some(_), .. })) => {
            return Err(s3_error!(InvalidRange, "the source has {size} bytes"));
        }
        Some(_) => return Err(s3_error!(InvalidArgument, "the source's range must be bytes=FIRST-LAST")),
    };
    let mut is_checksummed = false;
    let part = store_part(bucket, (&input.key, &input.upload_id, input.part_number), |algorithm| {
        is_checksummed = algorithm.is_some();
        ingest::copy(bucket, &mut source, range, algorithm)
    })?;
    let (e_tag, last_modified) = (etag(&part.etag), Some(timestamp(part.modified)));
    let result = CopyPartResult { e_tag, last_modified, ..Default::default() };
    let copy_part_result = Some(with_checksum!(is_checksummed.then_some(part.checksum), result));
    Ok(S3Response::new(UploadPartCopyOutput { copy_part_result, ..Default::default() }))
}

pub fn complete(
    bucket: &Bucket,
    request: S3Request<CompleteMultipartUploadInput>,
) -> Answer<CompleteMultipartUploadOutput> {
    let CompleteMultipartUploadInput { key, upload_id, multipart_upload, bucket: name, .. } = request.input;
    let listed = multipart_upload.and_then(|upload| upload.parts).unwrap_or_default();
    let etags = listed.iter().map(|part| part.e_tag.as_ref().map_or("", ETag::value));
    let (listed_etag, id) = (digest::etag_of_parts(etags), upload_id.clone());
    let conditions = WriteConditions::new(request.headers, &request.extensions);
    let completed = bucket.complete_upload(&key, &upload_id, move |upload, parts, old| {
        let object = assemble(&id, upload, &choose(&listed, parts)?);
        check_whole(&conditions.headers, &object)?;
        conditions.check(old).map(|()| object)
    });
    let object = match completed.wait()? {
        Some(verdict) => verdict?,
        // A client whose answer was lost asks again.
        None => {
            let is_its = |object: &store::Object| {
                object.upload.as_ref() == Some(&upload_id) && object.summary.etag == listed_etag
            };
            bucket.get(&key)?.map(|reader| reader.object().clone()).filter(is_its).ok_or_else(no_upload)?
        }
    };
    let expiration = lifecycle::expiration(bucket, &key, &object);
    let output = CompleteMultipartUploadOutput {
        location: Some(request.uri.path().to_owned()),
        e_tag: etag(&object.summary.etag),
        checksum_type: type_of(&object).map(ChecksumType::from_static),
        bucket: Some(name),
        key: Some(key),
        ..Default::default()
    };
    Ok(S3Response::with_headers(with_checksum!(object.checksum, output), expiration))
}

fn choose<'a>(listed: &[CompletedPart], parts: &'a Parts) -> S3Result<Vec<&'a store::Part>> {
    if listed.is_empty() {
        return Err(s3_error!(MalformedXML, "an upload needs at least one part"));
    }
    if !listed.is_sorted_by(|earlier, later| earlier.part_number < later.part_number) {
        return Err(s3_error!(InvalidPartOrder, "the parts must be in ascending order, each once"));
    }
    let find = |wanted: &CompletedPart| {
        let number = wanted.part_number.unwrap_or(0);
        let stated = [
            &wanted.checksum_crc32,
            &wanted.checksum_crc32c,
            &wanted.checksum_crc64nvme,
            &wanted.checksum_sha1,
            &wanted.checksum_sha256,
        ];
        let is_it = |part: &&store::Part| {
            wanted.e_tag.as_ref().is_some_and(|etag| etag.value() == part.etag)
                && stated.iter().copied().flatten().all(|value| *value == part.checksum.value)
        };
        let part = number.try_into().ok().and_then(|number| parts.get(&number)).filter(is_it);
        part.ok_or_else(|| {
            s3_error!(InvalidPart, "part {number} is missing, or has another ETag or checksum")
        })
    };
    let chosen: Vec<_> = listed.iter().map(find).collect::<S3Result<_>>()?;
    if chosen.iter().rev().skip(1).any(|part| part.body.size < PART_BYTES_MIN) {
        return Err(s3_error!(EntityTooSmall, "every part but the last needs 5 MiB"));
    }
    Ok(chosen)
}

fn assemble(id: &str, upload: Upload, parts: &[&store::Part]) -> store::Object {
    let checksums = Vec::from_iter(parts.iter().map(|part| (part.body.size, &part.checksum)));
    // Without an algorithm of the upload's, the parts may all have the same CRC anyway.
    let first = parts[0].checksum.algorithm;
    let shared = Some(first)
        .filter(|first| first.crc().is_some() && parts.iter().all(|part| part.checksum.algorithm == *first));
    let combine = |algorithm| digest::Checksum::of_parts(algorithm, upload.is_composite, &checksums);
    let digests = |part: &&store::Part| Digests { etag: part.etag.clone(), checksum: part.checksum.clone() };
    store::Object {
        summary: Summary {
            size: parts.iter().map(|part| part.body.size).sum(),
            etag: digest::etag_of_parts(parts.iter().map(|part| part.etag.as_str())),
            modified: store::now(),
        },
        checksum: upload.algorithm.or(shared).map(combine),
        headers: upload.headers,
        tags: upload.tags,
        upload: Some(id.to_owned()),
        bodies: parts.iter().map(|part| part.body).collect(),
        part_digests: parts.iter().map(digests).collect(),
        content: None,
    }
}

fn type_of(object: &store::Object) -> Option<&'static str> {
    object.checksum.as_ref().map(|checksum| checksum_type(checksum.is_composite()))
}

fn check_whole(headers: &HeaderMap, object: &store::Object) -> S3Result<()> {
    if text(headers, "x-amz-mp-object-size").is_some_and(|size| size.parse() != Ok(object.summary.size)) {
        return Err(s3_error!(InvalidRequest, "the parts have {} bytes together", object.summary.size));
    }
    if text(headers, "x-amz-checksum-type").is_some_and(|stated| Some(stated) != type_of(object)) {
        return Err(s3_error!(BadDigest, "the upload has another type of checksum"));
    }
    for algorithm in Algorithm::ALL {
        let Some(stated) = text(headers, algorithm.header()) else { continue };
        let found = object.checksum.as_ref().filter(|checksum| checksum.algorithm == algorithm);
        // The number of parts may be left off.
        if found.is_none_or(|found| found.value != stated && found.value.split('-').next() != Some(stated)) {
            return Err(s3_error!(BadDigest, "the parts do not come to that {} checksum", algorithm.name()));
        }
    }
    Ok(())
}

pub fn abort(
    bucket: &Bucket,
    request: S3Request<AbortMultipartUploadInput>,
) -> Answer<AbortMultipartUploadOutput> {
    let AbortMultipartUploadInput { key, upload_id, .. } = &request.input;
    let is_aborted = bucket.abort_upload(key, upload_id, |_| true).wait()?;
    if is_aborted { Ok(S3Response::new(AbortMultipartUploadOutput::default())) } else { Err(no_upload()) }
}

pub fn list_parts(bucket: &Bucket, request: S3Request<ListPartsInput>) -> Answer<ListPartsOutput> {
    let ListPartsInput { bucket: name, key, upload_id, max_parts, part_number_marker, .. } = request.input;
    let (upload, most) = (bucket.upload(&key, &upload_id)?.ok_or_else(no_upload)?, page_length(max_parts)?);
    let parts = bucket.parts(&upload_id)?;
    let mut later = parts.into_iter().filter(|(number, _)| Some(i32::from(*number)) > part_number_marker);
    let parts = Vec::from_iter(later.by_ref().take(most).map(|(number, part)| {
        let (part_number, e_tag) = (Some(number.into()), etag(&part.etag));
        let (size, last_modified) = (Some(part.body.size as i64), Some(timestamp(part.modified)));
        let listed = Part { part_number, e_tag, size, last_modified, ..Default::default() };
        with_checksum!(upload.algorithm.map(|_| part.checksum), listed)
    }));
    Ok(S3Response::new(ListPartsOutput {
        is_truncated: Some(later.next().is_some()),
        next_part_number_marker: parts.last().and_then(|part| part.part_number),
        checksum_algorithm: upload.algorithm.map(|each| ChecksumAlgorithm::from_static(each.name())),
        bucket: Some(name),
        key: Some(key),
        upload_id: Some(upload_id),
        max_parts: Some(most as i32),
        parts: Some(parts),
        part_number_marker,
        ..Default::default()
    }))
}
