//! Which volumes and exports a change concerns. The rules skip the others, for which they hold already.

use std::borrow::Borrow;
use std::collections::BTreeSet;

use rocewell_config::{Config, Export, Labels, Name, Volume};

use crate::model::shared::Shared;
use crate::model::state::State;

/// The default has none.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub is_all: bool,
    pub volumes: BTreeSet<String>,
    pub exports: BTreeSet<String>,
    /// The NQNs that those exports had, and may no longer have.
    pub former_nqns: BTreeSet<String>,
}

impl Scope {
    pub fn all() -> Self {
        Self { is_all: true, ..Self::default() }
    }

    /// Of a change from one state to another under the same file. `None` if it may concern anything.
    pub fn between(file: &Config, old: &State, new: &State) -> Option<Self> {
        if old.made.listeners != new.made.listeners
            || old.made.pools != new.made.pools
            || old.bindings != new.bindings
        {
            return None;
        }
        // The volumes whose change can matter to an export.
        let (mut scope, mut redefined) = (Self::default(), BTreeSet::<&Name>::new());
        let (was, is) = only_difference::<Volume>(&old.made.volumes, &new.made.volumes, |it| &it.name)?;
        if let Some(Volume { name, .. }) = was.or(is) {
            scope.volumes.insert(name.to_string());
            redefined.extend((was.map(definition) != is.map(definition)).then_some(name));
        }
        for name in old.volumes.differences(&new.volumes) {
            let uuid = |state: &State| state.volumes.get(name).map(|saved| saved.uuid);
            scope.volumes.insert(name.to_string());
            redefined.extend((uuid(old) != uuid(new)).then_some(name));
        }
        let (was, is) = only_difference::<Export>(&old.made.exports, &new.made.exports, |it| &it.name)?;
        scope.exports.extend(was.or(is).map(|export| export.name.to_string()));
        scope.former_nqns.extend(was.map(|export| export.nqn().to_string()));
        scope.exports.extend(old.exports.differences(&new.exports).into_iter().map(Name::to_string));
        scope.exports.extend(old.rights.differing_exports(&new.rights).into_iter().cloned());
        if !redefined.is_empty() {
            let has_one = |export: &&Export| export.volumes.iter().any(|each| redefined.contains(&each.name));
            let exports = file.exports.iter().chain(new.made.exports.each()).filter(has_one);
            scope.exports.extend(exports.map(|export| export.name.to_string()));
        }
        Some(scope)
    }

    pub fn include(&mut self, other: Self) {
        self.is_all |= other.is_all;
        self.volumes.extend(other.volumes);
        self.exports.extend(other.exports);
        self.former_nqns.extend(other.former_nqns);
    }

    pub fn has_volume(&self, name: &str) -> bool {
        self.is_all || self.volumes.contains(name)
    }

    pub fn has_export(&self, name: &str) -> bool {
        self.is_all || self.exports.contains(name)
    }

    pub fn volumes_of<'a, T: Borrow<Volume>>(&self, all: &'a [T]) -> impl Iterator<Item = &'a Volume> {
        all.iter().map(<T as Borrow<Volume>>::borrow).filter(|volume| self.has_volume(volume.name.as_str()))
    }

    /// Each with its place among all.
    pub fn exports_of<'a, T: Borrow<Export>>(
        &self,
        all: &'a [T],
    ) -> impl Iterator<Item = (usize, &'a Export)> {
        all.iter()
            .map(<T as Borrow<Export>>::borrow)
            .enumerate()
            .filter(|(_, export)| self.has_export(export.name.as_str()))
    }
}

/// Without what no export depends on.
fn definition(volume: &Volume) -> Volume {
    let unlimited = Volume { max_iops: None, max_bandwidth: None, ..volume.clone() };
    Volume { size: None, write_cache: false, labels: Labels::default(), ..unlimited }
}

/// An item before and after it was replaced, removed or appended. `None` if the lists differ by more than that.
fn only_difference<'a, T: PartialEq>(
    old: &'a [Shared<T>],
    new: &'a [Shared<T>],
    name: fn(&T) -> &Name,
) -> Option<(Option<&'a T>, Option<&'a T>)> {
    if std::ptr::eq(old, new) {
        return Some((None, None));
    }
    let alike = old.iter().zip(new).take_while(|(was, is)| was == is).count();
    match (&old[alike..], &new[alike..]) {
        ([], []) => Some((None, None)),
        ([], [is]) => Some((None, Some(&**is))),
        ([was, old @ ..], [is, new @ ..]) if name(was) == name(is) => {
            (old == new).then_some((Some(&**was), Some(&**is)))
        }
        ([was, old @ ..], new) => (old == new).then_some((Some(&**was), None)),
        _ => None,
    }
}
