//! GetObjectAttributes.

use s3s::dto::*;
use s3s::{HttpResponse, S3Request, S3Response, S3Result, s3_error};

use super::conditions::{self, OWN};
use super::headers::{checksum_type, etag, timestamp, with_checksum};
use super::{Answer, listing, reading};
use crate::{Served, digest, store};

/// Marks a response for [`unquote_etag`].
#[derive(Clone)]
struct BareEtag;

pub fn get(
    bucket: &Served,
    request: S3Request<GetObjectAttributesInput>,
) -> Answer<GetObjectAttributesOutput> {
    let (input, reader) = (&request.input, reading::open(bucket, &request.input.key)?);
    let (object, summary) = (reader.object(), &reader.object().summary);
    conditions::check_read(&request.headers, OWN, summary)?;
    let mut output =
        GetObjectAttributesOutput { last_modified: Some(timestamp(summary.modified)), ..Default::default() };
    let names = input.object_attributes.iter().flat_map(|list| list.as_str().split(',')).map(str::trim);
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    names.dedup();
    for name in names {
        match name {
            ObjectAttributes::CHECKSUM => output.checksum = object.checksum.as_ref().map(checksum),
            ObjectAttributes::ETAG => output.e_tag = etag(&summary.etag),
            ObjectAttributes::OBJECT_PARTS => output.object_parts = parts(object, input)?,
            ObjectAttributes::OBJECT_SIZE => output.object_size = Some(summary.size as i64),
            ObjectAttributes::STORAGE_CLASS => {
                output.storage_class = Some(StorageClass::from_static(StorageClass::STANDARD));
            }
            _ => {
                return Err(s3_error!(
                    InvalidArgument,
                    "the attributes are Checksum, ETag, ObjectParts, ObjectSize and StorageClass"
                ));
            }
        }
    }
    let mut response = S3Response::new(output);
    response.extensions.insert(BareEtag);
    Ok(response)
}

/// Here alone, AWS leaves the number of parts off a composite checksum.
fn checksum(whole: &digest::Checksum) -> Checksum {
    let value = whole.value.split('-').next().unwrap_or_default().to_owned();
    let checksum_type = Some(ChecksumType::from_static(checksum_type(whole.is_composite())));
    with_checksum!(
        Some(digest::Checksum { algorithm: whole.algorithm, value }),
        Checksum { checksum_type, ..Default::default() }
    )
}

fn parts(
    object: &store::Object,
    input: &GetObjectAttributesInput,
) -> S3Result<Option<GetObjectAttributesParts>> {
    let (most, after) = (listing::page_length(input.max_parts)?, input.part_number_marker.unwrap_or(0));
    if after < 0 {
        return Err(s3_error!(InvalidArgument, "a part number cannot be negative"));
    } else if !object.summary.etag.contains('-') {
        return Ok(None);
    }
    let wanted = object.parts().zip(1..).skip(after as usize).take(most);
    let parts = Vec::from_iter(wanted.map(|((size, checksum), number)| {
        let part = ObjectPart { part_number: Some(number), size: Some(size as i64), ..Default::default() };
        with_checksum!(checksum.cloned(), part)
    }));
    let (last, total) = (after + parts.len() as i32, object.parts().len() as i32);
    Ok(Some(GetObjectAttributesParts {
        is_truncated: Some(last < total),
        max_parts: Some(most as i32),
        next_part_number_marker: Some(last),
        part_number_marker: Some(after),
        parts: Some(parts),
        total_parts_count: Some(total),
    }))
}

/// s3s quotes every ETag, and AWS does not quote this one.
pub fn unquote_etag(response: &mut HttpResponse) {
    if let Some(xml) = response.extensions().get::<BareEtag>().and_then(|_| response.body().bytes()) {
        let xml = String::from_utf8_lossy(&xml).replace("<ETag>\"", "<ETag>").replace("\"</ETag>", "</ETag>");
        *response.body_mut() = xml.into();
    }
}
