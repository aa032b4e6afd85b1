//! What an access key's right is in: `models`, `run-*`, `data/team-a/*` or `run-*/logs/*`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::BucketName;
use crate::values::textual;

/// As for a whole key.
const PREFIX_BYTES_MAX: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    buckets: Buckets,
    /// Of keys, if one was written.
    prefix: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Buckets {
    Named(BucketName),
    StartingWith(Arc<str>),
}

impl Target {
    /// `None` for a pattern.
    pub fn bucket(&self) -> Option<&BucketName> {
        match &self.buckets {
            Buckets::Named(name) => Some(name),
            Buckets::StartingWith(_) => None,
        }
    }

    pub fn matches(&self, bucket: &str) -> bool {
        match &self.buckets {
            Buckets::Named(name) => name.as_str() == bucket,
            Buckets::StartingWith(start) => bucket.starts_with(&**start),
        }
    }

    /// Empty for a whole bucket.
    pub fn prefix(&self) -> &str {
        self.prefix.as_deref().unwrap_or_default()
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (buckets, keys) = text.split_once('/').map_or((text, None), |(it, keys)| (it, Some(keys)));
        let buckets = match buckets.strip_suffix('*') {
            None if !buckets.contains('*') => Buckets::Named(buckets.parse()?),
            Some(start) if can_begin_a_name(start) => Buckets::StartingWith(start.into()),
            _ => {
                return Err(format!(
                    "{buckets:?} is not a pattern of buckets: write how their names start and then one '*', as in \"run-*\""
                ));
            }
        };
        let prefix = keys.map(|keys| match keys.strip_suffix('*') {
            Some(prefix) if prefix.len() > PREFIX_BYTES_MAX || prefix.contains(char::is_control) => {
                Err(format!("a prefix of keys has at most {PREFIX_BYTES_MAX} bytes, and no control characters"))
            }
            Some(prefix) if !prefix.contains('*') => Ok(prefix.into()),
            _ => Err(format!(
                "{keys:?} is not a prefix of keys: write how they start and then one '*', as in \"data/team-a/*\""
            )),
        });
        Ok(Self { buckets, prefix: prefix.transpose()? })
    }
}

fn can_begin_a_name(start: &str) -> bool {
    ["", "a", "aa", "aaa"].iter().any(|rest| format!("{start}{rest}").parse::<BucketName>().is_ok())
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.buckets {
            Buckets::Named(name) => write!(f, "{name}")?,
            Buckets::StartingWith(start) => write!(f, "{start}*")?,
        }
        self.prefix.iter().try_for_each(|prefix| write!(f, "/{prefix}*"))
    }
}

textual!(Target, "a bucket's name, a pattern such as \"run-*\" or a prefix such as \"data/team-a/*\"");
