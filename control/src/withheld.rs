//! An export or key of the API's may be waiting for a volume or bucket to return to the config file, and must not
//! get a new one of that name instead. What it loses to a creation is kept here, in case that is refused.

use rocewell_config::{Access, AccessKey, Bucket, BucketName, Export, Namespace, Volume};

use crate::inventory::{Made, Resource};

/// A resource's table and id.
type Label = (&'static str, String);

fn label<R: Resource>(id: &str) -> Label {
    (R::TABLE, id.to_owned())
}

enum Content {
    Namespace { position: usize, namespace: Namespace },
    Right(BucketName, Access),
}

struct Reference {
    from: Label,
    to: Label,
    content: Content,
}

#[derive(Default)]
pub struct Withheld(Vec<Reference>);

impl Withheld {
    /// Takes the volume out of every export.
    pub fn take_namespaces(made: &mut Made, volume: &Volume) -> Self {
        let take = |export: &mut Export| {
            let position = export.volumes.iter().position(|each| each.name == volume.name)?;
            let content = Content::Namespace { position, namespace: export.volumes.remove(position) };
            Some(Reference {
                from: label::<Export>(&export.id()),
                to: label::<Volume>(&volume.id()),
                content,
            })
        };
        Self(made.exports.iter_mut().filter_map(take).collect())
    }

    /// Takes away every key's right in the bucket.
    pub fn take_rights(made: &mut Made, bucket: &Bucket) -> Self {
        let take = |key: &mut AccessKey| {
            let content = Content::Right(bucket.name.clone(), key.buckets.remove(&bucket.name)?);
            Some(Reference {
                from: label::<AccessKey>(&key.id()),
                to: label::<Bucket>(&bucket.id()),
                content,
            })
        };
        Self(made.access_keys.iter_mut().filter_map(take).collect())
    }

    pub fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// For a resource that has been changed or removed: that is the operator's later word.
    pub fn forget<R: Resource>(&mut self, id: &str) {
        let changed = label::<R>(id);
        self.0.retain(|reference| reference.from != changed && reference.to != changed);
    }

    /// What one creation took.
    pub fn split_off<R: Resource>(&mut self, id: &str) -> Self {
        let created = label::<R>(id);
        Self(self.0.extract_if(.., |reference| reference.to == created).collect())
    }

    pub fn restore(self, made: &mut Made) {
        for Reference { from: (_, holder), content, .. } in self.0 {
            match content {
                Content::Namespace { position, namespace } => {
                    if let Some(export) = made.exports.iter_mut().find(|export| export.id() == holder) {
                        export.volumes.insert(position.min(export.volumes.len()), namespace);
                    }
                }
                Content::Right(bucket, access) => {
                    if let Some(key) = made.access_keys.iter_mut().find(|key| key.id() == holder) {
                        key.buckets.insert(bucket, access);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn overlapping_creations_give_back_all_but_what_the_operator_has_changed_meanwhile() {
        let key = |id| json!({ "id": id, "buckets": { "aaa": "read", "bbb": "read-write" } });
        let before: Made = from_value(json!({ "access_keys": [key("kept"), key("revoked")] })).unwrap();
        let (mut made, mut withheld) = (before.clone(), Withheld::default());
        for name in ["aaa", "bbb"] {
            let bucket = from_value(json!({ "name": name, "path": name })).unwrap();
            withheld.add(Withheld::take_rights(&mut made, &bucket));
        }
        assert!(made.access_keys.iter().all(|key| key.buckets.is_empty()));
        withheld.forget::<AccessKey>("revoked");
        withheld.split_off::<Bucket>("aaa").restore(&mut made);
        assert_eq!(made.access_keys[0].buckets.len(), 1);
        withheld.split_off::<Bucket>("bbb").restore(&mut made);
        assert_eq!(made.access_keys[0], before.access_keys[0]);
        assert!(made.access_keys[1].buckets.is_empty());
    }
}
