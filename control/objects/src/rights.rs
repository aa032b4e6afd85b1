//! What an access key may do. Its rights add up: none takes away what another gives.

use std::collections::BTreeMap;

use rocewell_config::{Access, Target};

/// What a request needs in a bucket.
#[derive(Clone, Copy)]
pub(crate) enum Need<'a> {
    /// A right in any part of it. What is then told of its keys must keep to [`Rights::readable`].
    Part,
    /// The same, to write. Each key is then checked.
    WritablePart,
    Read(&'a str),
    Write(&'a str),
    /// To read all of it, or its settings.
    Whole,
    /// To change its settings, make it or delete it.
    Manage,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Denial {
    #[error("there is no such bucket")]
    NoBucket,
    #[error("the access key has no rights in this bucket")]
    NoRights,
    #[error("the access key's rights are for other prefixes of this bucket")]
    OtherPrefix,
    /// Clients ask whether `a` is an object before they take `a/` for a directory, and give up if that is denied.
    /// The answer is the same whether it exists or not.
    #[error("there is no such key, or it is outside the access key's prefixes")]
    ParentOfPrefix,
    #[error("the access key may only read here")]
    ReadOnly,
    #[error("that takes the right manage, which the access key lacks for this bucket")]
    Unmanaged,
    #[error("the bucket serves a tree of files, and is read-only")]
    Files,
    #[error("the bucket is offline; see the appliance's status")]
    Offline,
}

#[derive(Clone, Default)]
pub struct Rights(std::sync::Arc<BTreeMap<Target, Access>>);

impl From<BTreeMap<Target, Access>> for Rights {
    fn from(rights: BTreeMap<Target, Access>) -> Self {
        Self(rights.into())
    }
}

impl Rights {
    /// Each with its prefix.
    fn within<'a>(&'a self, bucket: &str) -> impl Iterator<Item = (&'a str, Access)> {
        self.0.iter().filter(|(target, _)| target.matches(bucket)).map(|(it, access)| (it.prefix(), *access))
    }

    pub(crate) fn check(&self, bucket: &str, need: Need<'_>) -> Result<(), Denial> {
        let (key, least) = match need {
            Need::Part => (None, Access::Read),
            Need::WritablePart => (None, Access::ReadWrite),
            Need::Read(key) => (Some(key), Access::Read),
            Need::Write(key) => (Some(key), Access::ReadWrite),
            Need::Whole => (Some(""), Access::Read),
            Need::Manage => (Some(""), Access::Manage),
        };
        let covering =
            self.within(bucket).filter(|(prefix, _)| key.is_none_or(|key| key.starts_with(prefix)));
        let is_parent = |key: &str| {
            let rests = self.within(bucket).filter_map(|(prefix, _)| prefix.strip_prefix(key));
            rests.into_iter().any(|rest| key.ends_with('/') || rest.starts_with('/'))
        };
        Err(match (covering.map(|(_, access)| access).max(), need) {
            (Some(access), _) if access >= least => return Ok(()),
            _ if self.within(bucket).next().is_none() => Denial::NoRights,
            (_, Need::Manage) => Denial::Unmanaged,
            (Some(_), _) => Denial::ReadOnly,
            (None, Need::Read(key)) if is_parent(key) => Denial::ParentOfPrefix,
            (None, _) => Denial::OtherPrefix,
        })
    }

    /// The prefixes of those keys that start with `asked` and may be read. They are in order, and none holds another.
    pub(crate) fn readable<'a>(&'a self, bucket: &str, asked: &'a str) -> Vec<&'a str> {
        let overlap = |(prefix, _): (&'a str, _)| match asked.starts_with(prefix) {
            true => Some(asked),
            false => prefix.starts_with(asked).then_some(prefix),
        };
        let mut prefixes = Vec::from_iter(self.within(bucket).filter_map(overlap));
        prefixes.sort_unstable();
        prefixes.dedup_by(|later, earlier| later.starts_with(*earlier));
        prefixes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rights(list: &[(&str, Access)]) -> Rights {
        BTreeMap::from_iter(list.iter().map(|(target, access)| (target.parse().unwrap(), *access))).into()
    }

    #[test]
    fn the_greatest_right_that_covers_a_key_holds() {
        let rights = rights(&[
            ("data/a/b/*", Access::Read),
            ("dat*/a/b/out/*", Access::ReadWrite),
            ("run-*", Access::Manage),
            ("run-1", Access::Read),
        ]);
        for (bucket, need, verdict) in [
            ("data", Need::Read("a/b/x"), Ok(())),
            ("data", Need::Write("a/b/out/x"), Ok(())),
            ("data", Need::Write("a/b/x"), Err(Denial::ReadOnly)),
            ("data", Need::Read("a/bx"), Err(Denial::OtherPrefix)),
            ("data", Need::Read("A/b/x"), Err(Denial::OtherPrefix)),
            ("data", Need::Read("a/b"), Err(Denial::ParentOfPrefix)),
            ("data", Need::Read("a/"), Err(Denial::ParentOfPrefix)),
            ("data", Need::Write("a/b"), Err(Denial::OtherPrefix)),
            ("data", Need::Whole, Err(Denial::OtherPrefix)),
            ("data", Need::Manage, Err(Denial::Unmanaged)),
            ("data", Need::WritablePart, Ok(())),
            ("data2", Need::Read("a/b/x"), Err(Denial::OtherPrefix)),
            ("run-1", Need::Manage, Ok(())),
            ("run", Need::Part, Err(Denial::NoRights)),
        ] {
            assert_eq!(rights.check(bucket, need), verdict);
        }
    }
}
