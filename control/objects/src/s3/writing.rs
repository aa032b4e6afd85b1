//! PutObject, CopyObject, and deleting.

use std::sync::Arc;

use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};

use super::conditions::WriteConditions;
use super::exchange::Exchange;
use super::headers::{self, etag, timestamp, with_checksum};
use super::{Answer, ingest, lifecycle, reading, tags};
use crate::store::{Object, Summary};
use crate::{Bucket, Catalog};

const DELETIONS_MAX: usize = 1000;

pub async fn put_object(
    bucket: Arc<Bucket>,
    mut request: S3Request<PutObjectInput>,
) -> Answer<PutObjectOutput> {
    let (stored, body) = (headers::to_store(&request.headers)?, request.input.body.take());
    let tags = tags::to_store(&request.headers)?;
    let new = ingest::receive(&bucket, &request, body, None).await?.into_object(stored, tags);
    let output = PutObjectOutput { e_tag: etag(&new.object.summary.etag), ..Default::default() };
    let mut headers = headers::of_checksum(new.object.checksum.as_ref());
    headers.extend(lifecycle::expiration(&bucket, &request.input.key, &new.object));
    let conditions = WriteConditions::new(request.headers, &request.extensions);
    bucket.store(&request.input.key, new, move |old| conditions.check(old)).done().await??;
    Ok(S3Response::with_headers(output, headers))
}

pub fn copy(
    catalog: &Catalog,
    bucket: &Bucket,
    request: S3Request<CopyObjectInput>,
) -> Answer<CopyObjectOutput> {
    let CopyObjectInput { copy_source, key, metadata_directive, tagging_directive, .. } = &request.input;
    let mut source = reading::copy_source(catalog, &request, copy_source)?;
    let (original, algorithm) = (source.object().clone(), ingest::algorithm(&request.headers)?);
    let is_itself = matches!(copy_source, CopySource::Bucket { bucket, key: from, .. } if **bucket == request.input.bucket && **from == *key);
    let directive = metadata_directive.as_ref().map_or(MetadataDirective::COPY, MetadataDirective::as_str);
    let stored = match directive {
        MetadataDirective::REPLACE => headers::to_store(&request.headers)?,
        MetadataDirective::COPY if is_itself && algorithm.is_none() => {
            return Err(s3_error!(
                InvalidRequest,
                "a copy onto itself must replace the metadata or the checksum"
            ));
        }
        MetadataDirective::COPY => original.headers.clone(),
        _ => return Err(s3_error!(InvalidArgument, "the metadata directive is COPY or REPLACE")),
    };
    let tags = match tagging_directive.as_ref().map_or(TaggingDirective::COPY, TaggingDirective::as_str) {
        TaggingDirective::REPLACE => tags::to_store(&request.headers)?,
        TaggingDirective::COPY => original.tags,
        _ => return Err(s3_error!(InvalidArgument, "the tagging directive is COPY or REPLACE")),
    };
    let size = ingest::check_length(original.summary.size)?;
    let keeps_checksum = algorithm.is_none_or(|asked| {
        original.checksum.as_ref().is_some_and(|found| found.algorithm == asked && !found.is_composite())
    });
    let shared = if keeps_checksum { bucket.share_object(&source, key)? } else { None };
    let new = match shared {
        Some(mut new) => {
            (new.object.headers, new.object.tags) = (stored, tags);
            new
        }
        None => {
            let algorithm = algorithm.or(original.checksum.map(|checksum| checksum.algorithm));
            ingest::copy(bucket, &mut source, 0..size, algorithm)?.into_object(stored, tags)
        }
    };
    let replaced = is_itself.then(|| source.object().clone());
    drop(source);
    let Object { summary, checksum, .. } = &new.object;
    let (e_tag, last_modified) = (etag(&summary.etag), Some(timestamp(summary.modified)));
    let result =
        with_checksum!(checksum.clone(), CopyObjectResult { e_tag, last_modified, ..Default::default() });
    let expiration = lifecycle::expiration(bucket, key, &new.object);
    let conditions = WriteConditions::new(request.headers, &request.extensions);
    let condition = move |old: Option<&Object>| {
        conditions.check(old.map(|old| &old.summary))?;
        require_unchanged(replaced.as_ref(), old)
    };
    bucket.store_over(key, new, condition).wait()??;
    let output = CopyObjectOutput { copy_object_result: Some(result), ..Default::default() };
    Ok(S3Response::with_headers(output, expiration))
}

/// A copy onto itself must not undo a change that was acknowledged after it read the object. SDKs retry a 503.
fn require_unchanged(read: Option<&Object>, found: Option<&Object>) -> S3Result<()> {
    if read.is_some() && read != found {
        return Err(s3_error!(
            ServiceUnavailable,
            "the object changed while it was copied onto itself; try again"
        ));
    }
    Ok(())
}

pub fn delete(bucket: &Bucket, request: S3Request<DeleteObjectInput>) -> Answer<DeleteObjectOutput> {
    let conditions = WriteConditions::new(request.headers, &request.extensions);
    let condition = move |_, old: &Object| conditions.check(Some(&old.summary));
    for verdict in bucket.delete(vec![request.input.key], condition).wait()? {
        verdict?;
    }
    Ok(S3Response::new(DeleteObjectOutput::default()))
}

pub fn delete_many(bucket: &Bucket, request: S3Request<DeleteObjectsInput>) -> Answer<DeleteObjectsOutput> {
    ingest::check_posted(&request)?;
    let Delete { objects, quiet } = request.input.delete;
    if objects.len() > DELETIONS_MAX {
        return Err(s3_error!(MalformedXML, "one request may delete {DELETIONS_MAX} keys"));
    }
    if objects.iter().any(|object| object.version_id.as_deref().is_some_and(|version| version != "null")) {
        return Err(s3_error!(NotImplemented, "versions are not implemented"));
    }
    let (keys, wanted) = (objects.iter().map(|object| object.key.clone()).collect(), objects.clone());
    let presence = Exchange::of(&request.extensions).presence();
    let condition = move |index: usize, old: &Object| {
        presence.require()?;
        let differs = || s3_error!(PreconditionFailed, "the object is not as described");
        describes(&wanted[index], &old.summary).then_some(()).ok_or_else(differs)
    };
    let verdicts = bucket.delete(keys, condition).wait()?;
    let (mut deleted, mut errors) = (Vec::new(), Vec::new());
    for (ObjectIdentifier { key, version_id, .. }, verdict) in objects.into_iter().zip(verdicts) {
        if let Err(refusal) = verdict {
            let (code, message) = (Some(refusal.code().as_str().into()), refusal.message().map(Into::into));
            errors.push(Error { code, key: Some(key), message, version_id });
        } else if quiet != Some(true) {
            deleted.push(DeletedObject { key: Some(key), version_id, ..Default::default() });
        }
    }
    let output = DeleteObjectsOutput { deleted: Some(deleted), errors: Some(errors), ..Default::default() };
    Ok(S3Response::new(output))
}

fn describes(wanted: &ObjectIdentifier, found: &Summary) -> bool {
    wanted.e_tag.as_ref().is_none_or(|etag| ["*", &found.etag].contains(&etag.value()))
        && wanted.size.is_none_or(|size| size as u64 == found.size)
        && wanted.last_modified_time.as_ref().is_none_or(|time| *time == timestamp(found.modified))
}
