//! The four ways to list a bucket. Each shows only what its caller may read.

use rocewell_wire::sigv4;
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};

use super::access::{Caller, id_of};
use super::admission::LISTING_BYTES;
use super::buckets::owner;
use super::headers::{etag, timestamp};
use super::{Answer, visible};
use crate::store::{Page, Query, Summary};
use crate::{Catalog, Served};

const PAGE_MAX: usize = 1000;
/// Of XML for an entry, beside its key.
const ENTRY_BYTES: usize = 256;

pub fn page_length(asked: Option<i32>) -> S3Result<usize> {
    let length = asked.map_or(Ok(PAGE_MAX), usize::try_from);
    Ok(length.map_err(|_| s3_error!(InvalidArgument, "a page's length cannot be negative"))?.min(PAGE_MAX))
}

/// How keys are written in an answer. XML cannot carry every character, so clients ask for escapes.
#[derive(Clone, Copy)]
struct Encoding(bool);

impl Encoding {
    fn asked(encoding: Option<&EncodingType>) -> S3Result<Self> {
        match encoding.map(EncodingType::as_str) {
            None | Some(EncodingType::URL) => Ok(Self(encoding.is_some())),
            Some(_) => Err(s3_error!(InvalidArgument, "the only encoding type is url")),
        }
    }

    fn text(self, text: &str) -> Option<String> {
        Some(if self.0 { sigv4::encode_path(text) } else { text.to_owned() })
    }

    /// Left out if it is empty.
    fn given(self, text: &str) -> Option<String> {
        self.text(text).filter(|text| !text.is_empty())
    }

    fn prefixes(self, prefixes: &[String]) -> Option<Vec<CommonPrefix>> {
        Some(prefixes.iter().map(|prefix| CommonPrefix { prefix: self.text(prefix) }).collect())
    }

    fn objects(self, entries: &[(String, Summary)], has_owner: bool) -> impl Iterator<Item = Object> {
        entries.iter().map(move |(key, summary)| Object {
            key: self.text(key),
            size: Some(summary.size as i64),
            e_tag: etag(&summary.etag),
            last_modified: Some(timestamp(summary.modified)),
            storage_class: Some(ObjectStorageClass::from_static(ObjectStorageClass::STANDARD)),
            owner: owner().filter(|_| has_owner),
            ..Default::default()
        })
    }
}

fn query<'a>([prefix, delimiter, after]: [&'a Option<String>; 3], most: Option<i32>) -> S3Result<Query<'a>> {
    let [prefix, delimiter, after] =
        [prefix, delimiter, after].map(|text| text.as_deref().unwrap_or_default());
    Ok(Query { prefix, delimiter, after, most: page_length(most)? })
}

/// Ends a page of long keys early, so that it takes no more memory than its request was charged.
fn fit<T>(mut page: Page<T>) -> Page<T> {
    // A byte is written as it is, as an entity, or percent-encoded.
    let written = |byte: u8| match byte {
        b'&' | b'<' | b'>' | b'"' | b'\'' | b'\r' => 6,
        _ if byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte) => 1,
        _ => 3,
    };
    let (mut entries, mut prefixes, mut bytes, mut last) = (0, 0, 0, None);
    loop {
        let (entry, prefix) = (page.entries.get(entries).map(|(key, _)| key), page.prefixes.get(prefixes));
        let Some(name) = entry.into_iter().chain(prefix).min() else { return page };
        bytes += ENTRY_BYTES + name.bytes().map(written).sum::<usize>();
        if bytes > LISTING_BYTES {
            break;
        }
        *(if Some(name) == entry { &mut entries } else { &mut prefixes }) += 1;
        last = Some(name);
    }
    page.next = last.cloned();
    page.entries.truncate(entries);
    page.prefixes.truncate(prefixes);
    page
}

fn list(
    catalog: &Catalog,
    caller: Caller,
    name: &str,
    bucket: &Served,
    query: Query<'_>,
) -> S3Result<Page<Summary>> {
    visible::page(&catalog.rights(id_of(caller)).readable(name, query.prefix), query, |query| {
        bucket.list(query)
    })
    .map(fit)
}

pub fn objects(
    catalog: &Catalog,
    bucket: &Served,
    S3Request { input, credentials, .. }: S3Request<ListObjectsInput>,
) -> Answer<ListObjectsOutput> {
    let query = query([&input.prefix, &input.delimiter, &input.marker], input.max_keys)?;
    let encoding = Encoding::asked(input.encoding_type.as_ref())?;
    let page = list(catalog, credentials.as_ref(), &input.bucket, bucket, query)?;
    Ok(S3Response::new(ListObjectsOutput {
        // Alone among these, clients take it as it is.
        prefix: Some(query.prefix.to_owned()),
        marker: encoding.text(query.after),
        delimiter: encoding.given(query.delimiter),
        max_keys: Some(query.most as i32),
        is_truncated: Some(page.next.is_some()),
        next_marker: page.next.and_then(|next| encoding.text(&next)),
        contents: Some(encoding.objects(&page.entries, true).collect()),
        common_prefixes: encoding.prefixes(&page.prefixes),
        name: Some(input.bucket),
        encoding_type: input.encoding_type,
        ..Default::default()
    }))
}

pub fn objects_v2(
    catalog: &Catalog,
    bucket: &Served,
    S3Request { input, credentials, .. }: S3Request<ListObjectsV2Input>,
) -> Answer<ListObjectsV2Output> {
    let tokens = base64_simd::URL_SAFE_NO_PAD;
    let resumed = input.continuation_token.as_ref().filter(|token| !token.is_empty()).map(|token| {
        let after = tokens.decode_to_vec(token).ok().and_then(|after| String::from_utf8(after).ok());
        after.ok_or_else(|| s3_error!(InvalidArgument, "the continuation token is not one of ours"))
    });
    let after = resumed.transpose()?.or_else(|| input.start_after.clone());
    let query = query([&input.prefix, &input.delimiter, &after], input.max_keys)?;
    let encoding = Encoding::asked(input.encoding_type.as_ref())?;
    let page = list(catalog, credentials.as_ref(), &input.bucket, bucket, query)?;
    Ok(S3Response::new(ListObjectsV2Output {
        prefix: encoding.text(query.prefix),
        delimiter: encoding.given(query.delimiter),
        start_after: input.start_after.and_then(|after| encoding.text(&after)),
        max_keys: Some(query.most as i32),
        key_count: Some((page.entries.len() + page.prefixes.len()) as i32),
        is_truncated: Some(page.next.is_some()),
        next_continuation_token: page.next.map(|next| tokens.encode_to_string(next)),
        contents: Some(encoding.objects(&page.entries, input.fetch_owner == Some(true)).collect()),
        common_prefixes: encoding.prefixes(&page.prefixes),
        name: Some(input.bucket),
        continuation_token: input.continuation_token,
        encoding_type: input.encoding_type,
        ..Default::default()
    }))
}

/// As in any bucket without versioning, each object is its one version, `null`.
pub fn versions(
    catalog: &Catalog,
    bucket: &Served,
    S3Request { input, credentials, .. }: S3Request<ListObjectVersionsInput>,
) -> Answer<ListObjectVersionsOutput> {
    let query = query([&input.prefix, &input.delimiter, &input.key_marker], input.max_keys)?;
    let encoding = Encoding::asked(input.encoding_type.as_ref())?;
    let page = list(catalog, credentials.as_ref(), &input.bucket, bucket, query)?;
    let version = |Object { key, size, e_tag, last_modified, owner, .. }| {
        let (is_latest, version_id) = (Some(true), Some("null".to_owned()));
        ObjectVersion { key, size, e_tag, last_modified, owner, is_latest, version_id, ..Default::default() }
    };
    Ok(S3Response::new(ListObjectVersionsOutput {
        prefix: encoding.text(query.prefix),
        key_marker: encoding.text(query.after),
        delimiter: encoding.given(query.delimiter),
        max_keys: Some(query.most as i32),
        is_truncated: Some(page.next.is_some()),
        next_version_id_marker: page.next.as_ref().map(|_| "null".to_owned()),
        next_key_marker: page.next.and_then(|next| encoding.text(&next)),
        versions: Some(encoding.objects(&page.entries, true).map(version).collect()),
        common_prefixes: encoding.prefixes(&page.prefixes),
        name: Some(input.bucket),
        encoding_type: input.encoding_type,
        ..Default::default()
    }))
}

pub fn uploads(
    catalog: &Catalog,
    bucket: &Served,
    S3Request { input, credentials, .. }: S3Request<ListMultipartUploadsInput>,
) -> Answer<ListMultipartUploadsOutput> {
    let query = query([&input.prefix, &input.delimiter, &input.key_marker], input.max_uploads)?;
    let encoding = Encoding::asked(input.encoding_type.as_ref())?;
    let list = |query: Query<'_>| match bucket.store() {
        Some(bucket) => bucket.list_uploads(query, input.upload_id_marker.as_deref().unwrap_or_default()),
        None => Ok(Page { entries: Vec::new(), prefixes: Vec::new(), next: None }),
    };
    let rights = catalog.rights(id_of(credentials.as_ref()));
    let page = visible::page(&rights.readable(&input.bucket, query.prefix), query, list).map(fit)?;
    let last = page.entries.last().filter(|(key, _)| Some(key) == page.next.as_ref());
    let uploads = page.entries.iter().map(|(key, (id, upload))| MultipartUpload {
        key: encoding.text(key),
        upload_id: Some(id.clone()),
        initiated: Some(timestamp(upload.initiated)),
        owner: owner(),
        ..Default::default()
    });
    Ok(S3Response::new(ListMultipartUploadsOutput {
        prefix: encoding.text(query.prefix),
        key_marker: encoding.text(query.after),
        delimiter: encoding.given(query.delimiter),
        max_uploads: Some(query.most as i32),
        is_truncated: Some(page.next.is_some()),
        next_upload_id_marker: last.map(|(_, (id, _))| id.clone()),
        next_key_marker: page.next.as_ref().and_then(|next| encoding.text(next)),
        uploads: Some(uploads.collect()),
        common_prefixes: encoding.prefixes(&page.prefixes),
        bucket: Some(input.bucket),
        upload_id_marker: input.upload_id_marker,
        encoding_type: input.encoding_type,
        ..Default::default()
    }))
}
