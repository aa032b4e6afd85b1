//! When an object expires, and when an upload is aborted. Times are in milliseconds since 1970; none is read here.

use std::collections::HashSet;
use std::sync::Arc;

use s3s::dto::{self, BucketLifecycleConfiguration, ExpirationStatus, Timestamp, TimestampFormat};
use s3s::{S3Result, s3_error};

use crate::Bucket;
use crate::settings::Setting;
use crate::store::{Summary, Tags, Upload};

pub const DAY: u64 = 24 * 60 * 60 * 1000;
/// For an upload that no rule is for.
const IDLE_DAYS: u64 = 7;
/// The start of 2025. An earlier time is that of a clock that was not set, and tells no age.
const EARLIEST: u64 = 20_089 * DAY;
const RULES_MAX: usize = 1000;
const ID_MAX: usize = 255;

pub static RULES: Setting<BucketLifecycleConfiguration, Rules> =
    Setting::new("lifecycle", 1 << 20, Rules::new);

pub fn rules_of(bucket: &Bucket) -> Arc<Rules> {
    RULES.get(bucket).unwrap_or_default()
}

/// Those that are enabled.
#[derive(Default, PartialEq, Eq)]
pub struct Rules(Vec<Rule>);

#[derive(PartialEq, Eq)]
struct Rule {
    id: String,
    filter: Filter,
    expiry: Option<Expiry>,
    abort_days: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expiry {
    Days(u64),
    Date(u64),
}

#[derive(PartialEq, Eq)]
struct Filter {
    prefix: String,
    tags: Tags,
    larger_than: Option<u64>,
    smaller_than: Option<u64>,
}

impl Rules {
    pub fn new(BucketLifecycleConfiguration { rules }: &BucketLifecycleConfiguration) -> S3Result<Self> {
        if !(1..=RULES_MAX).contains(&rules.len()) {
            return Err(s3_error!(MalformedXML, "a bucket has 1 to {RULES_MAX} lifecycle rules"));
        }
        let (mut enabled, mut ids) = (Vec::new(), HashSet::new());
        for given in rules {
            let rule = Rule::new(given)?;
            if !ids.insert(rule.id.clone()) {
                return Err(s3_error!(InvalidArgument, "two rules have the ID {:?}", rule.id));
            }
            match given.status.as_str() {
                ExpirationStatus::ENABLED => enabled.push(rule),
                ExpirationStatus::DISABLED => {}
                _ => return Err(s3_error!(MalformedXML, "a rule's Status is Enabled or Disabled")),
            }
        }
        Ok(Self(enabled))
    }

    /// The earliest, and its rule's ID.
    pub fn expiry(&self, key: &str, object: &Summary, tags: &Tags) -> Option<(u64, &str)> {
        let has_tags = |rule: &Rule| rule.filter.tags.iter().all(|tag| tags.contains(tag));
        let applying = self.expiries(key, object).filter(|(_, rule)| has_tags(rule));
        applying.map(|(time, rule)| (time, rule.id.as_str())).min()
    }

    /// The earliest that it could be with any tags.
    pub fn earliest_expiry(&self, key: &str, object: &Summary) -> Option<u64> {
        self.expiries(key, object).map(|(time, _)| time).min()
    }

    fn expiries(&self, key: &str, object: &Summary) -> impl Iterator<Item = (u64, &Rule)> {
        self.0.iter().filter_map(move |rule| {
            let Filter { prefix, larger_than, smaller_than, .. } = &rule.filter;
            let applies = key.starts_with(prefix)
                && larger_than.is_none_or(|size| object.size > size)
                && smaller_than.is_none_or(|size| object.size < size);
            match rule.expiry.filter(|_| applies)? {
                Expiry::Days(days) => Some((midnight_after(object.modified, days)?, rule)),
                Expiry::Date(time) => Some((time, rule)),
            }
        })
    }

    /// When the upload is to be aborted. A rule for its key takes the place of the default.
    pub fn abort(&self, key: &str, upload: &Upload) -> Option<u64> {
        let applying = self.0.iter().filter(|rule| key.starts_with(&rule.filter.prefix));
        match applying.filter_map(|rule| rule.abort_days).min() {
            Some(days) => midnight_after(upload.initiated, days),
            None => midnight_after(upload.active.max(upload.initiated), IDLE_DAYS),
        }
    }

    /// Those under which an object can expire. None holds another.
    pub fn prefixes(&self) -> Vec<&str> {
        let expiring = self.0.iter().filter(|rule| rule.expiry.is_some());
        let mut prefixes = Vec::from_iter(expiring.map(|rule| rule.filter.prefix.as_str()));
        prefixes.sort_unstable();
        prefixes.dedup_by(|later, earlier| later.starts_with(*earlier));
        prefixes
    }
}

/// AWS adds the days, and rounds up to midnight UTC.
fn midnight_after(time: u64, days: u64) -> Option<u64> {
    (time >= EARLIEST).then(|| (time.div_ceil(DAY) + days).saturating_mul(DAY))
}

impl Rule {
    /// What it says of delete markers and of noncurrent versions holds as it is: no bucket has any.
    fn new(rule: &dto::LifecycleRule) -> S3Result<Self> {
        let id = rule.id.clone().unwrap_or_default();
        let (abort, noncurrent) =
            (&rule.abort_incomplete_multipart_upload, &rule.noncurrent_version_expiration);
        if id.chars().count() > ID_MAX {
            return Err(s3_error!(InvalidArgument, "a rule's ID may have {ID_MAX} characters"));
        } else if rule.transitions.is_some() || rule.noncurrent_version_transitions.is_some() {
            return Err(s3_error!(
                NotImplemented,
                "there is one storage class, so a rule can have no transition"
            ));
        } else if rule.expiration.is_none() && abort.is_none() && noncurrent.is_none() {
            return Err(s3_error!(
                InvalidRequest,
                "a rule needs Expiration or AbortIncompleteMultipartUpload"
            ));
        }
        let filter = Filter::new(rule)?;
        let is_by_key = filter.tags.is_empty() && filter.larger_than.or(filter.smaller_than).is_none();
        if abort.is_some() && !is_by_key {
            return Err(s3_error!(InvalidRequest, "a rule that aborts uploads can filter only by prefix"));
        }
        noncurrent.as_ref().map(|it| days("NoncurrentDays", it.noncurrent_days)).transpose()?;
        let abort_days = abort.as_ref().map(|it| days("DaysAfterInitiation", it.days_after_initiation));
        let expiry = rule.expiration.as_ref().map(Expiry::new).transpose()?.flatten();
        Ok(Self { id, filter, expiry, abort_days: abort_days.transpose()? })
    }
}

fn days(name: &str, given: Option<i32>) -> S3Result<u64> {
    let days = given.and_then(|days| u64::try_from(days).ok()).filter(|days| *days > 0);
    days.ok_or_else(|| s3_error!(InvalidArgument, "{name} must be 1 or more"))
}

impl Expiry {
    fn new(given: &dto::LifecycleExpiration) -> S3Result<Option<Self>> {
        match (given.days, &given.date, given.expired_object_delete_marker) {
            (Some(_), None, None | Some(false)) => Ok(Some(Self::Days(days("Days", given.days)?))),
            (None, Some(date), None | Some(false)) => match midnight(date) {
                Some(time) => Ok(Some(Self::Date(time))),
                None => Err(s3_error!(
                    InvalidArgument,
                    "Date must be a midnight after 1970, in UTC and ending in Z"
                )),
            },
            (None, None, Some(_)) => Ok(None),
            _ => {
                Err(s3_error!(MalformedXML, "Expiration has one of Days, Date and ExpiredObjectDeleteMarker"))
            }
        }
    }
}

/// s3s writes any time as if its offset were zero, so no other could be stored. And 1970 is what a client sends for
/// a date that was never set, which would delete every object.
fn midnight(date: &Timestamp) -> Option<u64> {
    let text = |format| {
        let mut bytes = Vec::new();
        date.format(format, &mut bytes).ok().and_then(|()| String::from_utf8(bytes).ok())
    };
    let time = text(TimestampFormat::EpochSeconds)?.parse::<u64>().ok()?.checked_mul(1000)?;
    (time > 0 && time % DAY == 0 && text(TimestampFormat::DateTime)?.ends_with("T00:00:00.000Z"))
        .then_some(time)
}

impl Filter {
    fn new(rule: &dto::LifecycleRule) -> S3Result<Self> {
        let all = match (&rule.filter, &rule.prefix) {
            (Some(filter), None) => conditions(filter.clone())?,
            (None, Some(_)) => {
                dto::LifecycleRuleAndOperator { prefix: rule.prefix.clone(), ..Default::default() }
            }
            _ => {
                return Err(s3_error!(
                    MalformedXML,
                    "a rule has either a Filter or a Prefix; an empty Filter is for every object"
                ));
            }
        };
        let mut keys = HashSet::new();
        let tag = |dto::Tag { key, value }| {
            key.filter(|key| !key.is_empty() && keys.insert(key.clone())).zip(value)
        };
        let tags: Option<Tags> = all.tags.into_iter().flatten().map(tag).collect();
        let tags =
            tags.ok_or_else(|| s3_error!(InvalidRequest, "each Tag needs a Key of its own, and a Value"))?;
        let sizes = [all.object_size_greater_than, all.object_size_less_than];
        if sizes.iter().flatten().any(|size| *size < 0)
            || matches!(sizes, [Some(low), Some(high)] if low >= high)
        {
            return Err(s3_error!(
                InvalidArgument,
                "sizes cannot be negative, and the lower bound must be the less"
            ));
        }
        let [larger_than, smaller_than] = sizes.map(|size| size.map(i64::unsigned_abs));
        Ok(Self { prefix: all.prefix.unwrap_or_default(), tags, larger_than, smaller_than })
    }
}

fn conditions(filter: dto::LifecycleRuleFilter) -> S3Result<dto::LifecycleRuleAndOperator> {
    let dto::LifecycleRuleFilter { and, object_size_greater_than, object_size_less_than, prefix, tag } =
        filter;
    let (prefix, tags) = (prefix.filter(|prefix| !prefix.is_empty()), tag.map(|tag| vec![tag]));
    let sizes = [object_size_greater_than, object_size_less_than].map(|size| size.is_some());
    if [and.is_some(), prefix.is_some(), tags.is_some()].iter().chain(&sizes).filter(|is| **is).count() > 1 {
        return Err(s3_error!(MalformedXML, "a Filter has one condition; put several inside And"));
    }
    if and.as_ref().is_some_and(|and| *and == dto::LifecycleRuleAndOperator::default()) {
        return Err(s3_error!(MalformedXML, "And has no condition; an empty Filter is for every object"));
    }
    Ok(and.unwrap_or(dto::LifecycleRuleAndOperator {
        object_size_greater_than,
        object_size_less_than,
        prefix,
        tags,
    }))
}
