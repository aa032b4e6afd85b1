//! Holds the requests that concern many keys to the caller's prefixes.

use s3s::dto::{DeleteObjectsInput, DeleteObjectsOutput, Error};
use s3s::{S3Request, S3Result};

use super::access::id_of;
use super::{Answer, writing};
use crate::catalog::{Denial, Need};
use crate::store::{Page, Query};
use crate::{Bucket, Catalog, StoreError};

/// The page that a bucket with only these `prefixes` would give. They come from [`crate::Rights::readable`].
pub fn page<T>(
    prefixes: &[&str],
    query: Query<'_>,
    list: impl Fn(Query<'_>) -> Result<Page<T>, StoreError>,
) -> S3Result<Page<T>> {
    match prefixes {
        // An empty page would tell a client that mirrors the prefix to delete its copy.
        [] => return Err(Denial::OtherPrefix.into()),
        [only] if *only == query.prefix => return Ok(list(query)?),
        _ => {}
    }
    let (mut page, mut last) =
        (Page { entries: Vec::new(), prefixes: Vec::new(), next: None }, None::<String>);
    for prefix in prefixes {
        let room = query.most - page.entries.len() - page.prefixes.len();
        let part = match query.common_prefix(prefix) {
            None => list(Query { prefix, most: room.max(1), ..query })?,
            Some(common) if common <= query.after || last.as_deref() == Some(common) => continue,
            // It shows only if it has a key that may be read.
            Some(common) => {
                let first = list(Query { prefix, delimiter: "", after: "", most: 1 })?.entries;
                let prefixes = Vec::from_iter(first.first().map(|_| common.to_owned()));
                Page { entries: Vec::new(), prefixes, next: None }
            }
        };
        let end = part.entries.last().map(|(key, _)| key).max(part.prefixes.last());
        let Some(end) = end.or(part.next.as_ref()).cloned() else { continue };
        if room == 0 {
            return Ok(Page { next: last, ..page });
        }
        page.entries.extend(part.entries);
        page.prefixes.extend(part.prefixes);
        if part.next.is_some() {
            return Ok(Page { next: part.next, ..page });
        }
        last = Some(end);
    }
    Ok(page)
}

/// As on AWS, each key that the caller may not delete gets an error of its own, whether it exists or not.
pub fn delete_many(
    catalog: &Catalog,
    bucket: &Bucket,
    mut request: S3Request<DeleteObjectsInput>,
) -> Answer<DeleteObjectsOutput> {
    let rights = catalog.rights(id_of(request.credentials.as_ref()));
    let (DeleteObjectsInput { bucket: name, delete, .. }, mut denied) = (&mut request.input, Vec::new());
    delete.objects.retain(|object| {
        let Err(denial) = rights.check(name, Need::Write(&object.key)) else { return true };
        let (code, message) = (Some("AccessDenied".to_owned()), Some(denial.to_string()));
        denied.push(Error { code, key: Some(object.key.clone()), message, version_id: None });
        false
    });
    let mut response = writing::delete_many(bucket, request)?;
    response.output.errors.get_or_insert_default().extend(denied);
    Ok(response)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use rocewell_config::Access;

    use super::*;
    use crate::Rights;

    /// A listing as S3 defines it.
    fn list(keys: &BTreeSet<String>, query: Query<'_>) -> Page<()> {
        let matching = keys.iter().filter(|key| key.starts_with(query.prefix));
        let names = matching.map(|key| query.common_prefix(key).map_or((&**key, false), |it| (it, true)));
        let names = Vec::from_iter(BTreeSet::from_iter(names.filter(|(name, _)| *name > query.after)));
        let (shown, rest) = names.split_at(query.most.min(names.len()));
        let those = |wanted| {
            shown.iter().filter(move |(_, is_common)| *is_common == wanted).map(|it| it.0.to_owned())
        };
        Page {
            entries: those(false).map(|key| (key, ())).collect(),
            prefixes: those(true).collect(),
            next: rest.first().and(shown.last()).map(|(name, _)| (*name).to_owned()),
        }
    }

    #[test]
    fn a_page_is_that_of_a_bucket_without_the_other_keys() {
        for seed in 0..5000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (most, delimiter) = (random.usize(0..6), ["", "/"][random.usize(0..2)]);
            let mut text = |lengths: std::ops::Range<usize>| {
                String::from_iter((0..random.usize(lengths)).map(|_| ['a', 'b', '/'][random.usize(0..3)]))
            };
            let keys = BTreeSet::from_iter((0..30).map(|_| text(1..6)));
            let granted = [(); 3].map(|()| text(1..4));
            let (prefix, after) = (text(0..2), text(0..4));
            let rights = granted.iter().map(|it| (format!("data/{it}*").parse().unwrap(), Access::Read));
            let rights = Rights::from(BTreeMap::from_iter(rights));
            let mut readable = keys.clone();
            readable.retain(|key| granted.iter().any(|it| key.starts_with(it)));
            let query = Query { prefix: &prefix, delimiter, after: &after, most };
            match page(&rights.readable("data", &prefix), query, |query| Ok(list(&keys, query))) {
                Ok(page) => assert_eq!(page, list(&readable, query), "seed {seed}"),
                Err(_) => assert!(!readable.iter().any(|key| key.starts_with(&prefix)), "seed {seed}"),
            }
        }
    }
}
