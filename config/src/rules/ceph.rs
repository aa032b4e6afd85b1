//! The rules for RBD volumes, and for appliances that share them.

use std::collections::HashSet;
use std::path::Path;

use super::{GATEWAYS_MAX, Rules};
use crate::{Backend, Export, Gateway, Key, Name, PoolBackend, Volume};

const REFERRALS_MAX: usize = 128;
const TAKEOVER_SECONDS: std::ops::RangeInclusive<u32> = 2..=300;

impl Rules<'_> {
    pub(super) fn image(&mut self, key: &Key, volume: &Volume) {
        let (is_rbd, is_pools) = (volume.backend == Backend::Rbd, volume.backend == Backend::Pool);
        for (field, is_set, is_needed) in [
            ("pool", volume.pool.is_some() && !is_pools, true),
            ("image", volume.image.is_some() && !is_pools, true),
            ("ceph_config", volume.ceph_config.is_some(), false),
            ("ceph_user", volume.ceph_user.is_some(), false),
        ] {
            if is_set && !is_rbd {
                self.refuse(key.field(field), format!("{field} is for rbd volumes only"));
            } else if is_rbd && is_needed && !is_set {
                self.refuse(key.field(field), format!("an rbd volume needs its {field}"));
            }
        }
        if is_rbd {
            self.ceph_config(key, volume.ceph_config());
            self.require(volume.path.is_none(), key.field("path"), "an rbd volume has no path");
            let cause = "an rbd volume has the size of its image; `rbd create` and `rbd resize` set that";
            self.require(volume.size.is_none(), key.field("size"), cause);
        }
    }

    pub(super) fn ceph_config(&mut self, table: &Key, path: &Path) {
        let path = path.to_string_lossy();
        // librados takes a list of files.
        let is_one = !path.is_empty() && !path.contains([',', ';', '=', ' ', '\t', '$', '\0']);
        let cause = "Ceph reads no file whose path has a space or any of , ; = $";
        self.require(is_one, table.field("ceph_config"), cause);
    }

    pub(super) fn gateway(&mut self) {
        let (key, Gateway { id, takeover_seconds, referrals }) = (Key::new("gateway"), &self.config.gateway);
        self.in_range(&key, "id", *id, 1..=GATEWAYS_MAX);
        self.in_range(&key, "takeover_seconds", Some(*takeover_seconds), TAKEOVER_SECONDS);
        let array = key.field("referrals");
        let cause = format_args!("there may be at most {REFERRALS_MAX} referrals");
        self.require(referrals.len() <= REFERRALS_MAX, array.clone(), cause);
        let lacks_id = !referrals.is_empty() && id.is_none();
        self.require(!lacks_id, array.clone(), "a gateway with referrals needs an id");
        for (index, referral) in referrals.iter().enumerate() {
            let key = array.index(index);
            let is_nvme = referral.protocol.is_nvme();
            self.require(is_nvme, key.field("protocol"), "a referral is to nvme-rdma or nvme-tcp");
            let is_one = !referral.address.0.ip().is_unspecified();
            self.require(is_one, key.field("address"), "a referral needs the address that hosts connect to");
        }
        if id.is_some() {
            let images = self.config.volume_names(|volume| {
                volume.backend == Backend::Rbd
                    || self.config.pool_of(volume).is_some_and(|pool| pool.backend == PoolBackend::Rbd)
            });
            for (index, export) in self.config.exports.iter().enumerate() {
                self.shared_export(&Key::new("export").index(index).field("volumes"), export, &images);
            }
        }
    }

    /// A host takes the same NSID on every gateway for the same data.
    fn shared_export(&mut self, array: &Key, export: &Export, images: &HashSet<&Name>) {
        if !export.volumes.iter().any(|namespace| images.contains(&namespace.name)) {
            return;
        }
        for (index, namespace) in export.volumes.iter().enumerate() {
            let (key, name) = (array.index(index), &namespace.name);
            if images.contains(name) {
                let cause = format_args!("give volume \"{name}\" an nsid, the same on every gateway");
                self.require(namespace.nsid.is_some(), key, cause);
            } else {
                let cause = format!(
                    "other gateways cannot serve volume \"{name}\"; keep it out of exports with rbd volumes"
                );
                self.refuse(key, cause);
            }
        }
    }
}
