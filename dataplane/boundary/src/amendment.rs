//! A [`Desired`], told as its difference from the one before it on the same link.

use std::collections::HashMap;

use crate::{Amendment, Desired};

impl Desired {
    /// What leads to `new`, which speaks only for the volumes and exports whose names pass the two tests.
    pub fn amendment(
        &self,
        mut new: Self,
        has_volume: impl Fn(&str) -> bool,
        has_export: impl Fn(&str) -> bool,
    ) -> Amendment {
        let is_removed = |name: &&String| has_volume(name) && !new.volumes.contains_key(*name);
        let removed_volumes = self.volumes.keys().filter(is_removed).cloned().collect();
        new.volumes.retain(|name, spec| self.volumes.get(name) != Some(&*spec));
        let exports = self.exports.iter().filter(|export| has_export(&export.name));
        let mut old: HashMap<_, _> = exports.map(|export| (&export.name, export)).collect();
        new.exports.retain(|export| old.remove(&export.name) != Some(export));
        Amendment { desired: new, removed_volumes, removed_exports: old.into_keys().cloned().collect() }
    }

    pub fn is_changed_by(&self, amendment: &Amendment) -> bool {
        let Self { volumes, release, exports, listeners, gateway, keys, tls_hosts } = &amendment.desired;
        volumes.len() + exports.len() + amendment.removed_volumes.len() + amendment.removed_exports.len() > 0
            || (release, listeners, gateway, keys, tls_hosts)
                != (&self.release, &self.listeners, &self.gateway, &self.keys, &self.tls_hosts)
    }

    pub fn amend(&mut self, Amendment { desired, removed_volumes, removed_exports }: Amendment) {
        let Self { mut volumes, mut exports, .. } = std::mem::take(self);
        removed_volumes.iter().for_each(|name| _ = volumes.remove(name));
        volumes.extend(desired.volumes);
        exports.retain(|export| !removed_exports.contains(&export.name));
        for export in desired.exports {
            match exports.iter_mut().find(|old| old.name == export.name) {
                Some(old) => *old = export,
                None => exports.push(export),
            }
        }
        *self = Self { volumes, exports, ..desired };
    }
}
