//! The rules that relate one value to another.

mod ceph;
mod listeners;
mod objects;
mod pools;
mod tuning;

use std::collections::HashSet;
use std::fmt::Display;
use std::hash::Hash;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;
use uuid::Uuid;

pub use self::objects::BUCKETS_MAX;
use crate::{
    Backend, Config, Export, Key, Listener, Name, Namespace, Problem, Protocol, Size, TlsKeyDerivation,
    Volume,
};

/// The highest NSID, and so the most volumes in one export.
pub const NSID_MAX: u32 = 1024;
pub const LISTENERS_MAX: usize = 64;
pub const GATEWAYS_MAX: u32 = 32;
const VOLUMES_MAX: usize = 1024;
const EXPORTS_MAX: usize = 1024;
/// Both of `[[host]]` tables, and of hosts in one export's list.
const HOSTS_MAX: usize = 1024;
/// Of hosts and volumes in all exports together, so that the whole fits in one message to the dataplane.
const REFERENCES_MAX: usize = 32_768;
const BLOCK_SIZE_MAX: Size = Size(1 << 20);
/// At these a host's queue of 2,000 commands, or of 200 MiB, is served in 20 s.
pub const IOPS_MIN: u64 = 100;
pub const BANDWIDTH_MIN: Size = Size(10 << 20);

/// All that is wrong with the values of `config` together.
pub fn problems(config: &Config) -> Vec<Problem> {
    problems_among(config, |_| true, |_| true)
}

/// The same, if the volumes and exports that fail these tests of their names were in a valid config as they are.
pub fn problems_among(
    config: &Config,
    is_new_volume: impl Fn(&Name) -> bool,
    is_new_export: impl Fn(&Name) -> bool,
) -> Vec<Problem> {
    let mut rules = Rules { config, problems: Vec::new() };
    rules.require(!config.state_dir.as_os_str().is_empty(), Key::new("state_dir"), "state_dir is empty");
    rules.admin();
    rules.hosts();
    rules.listeners();
    rules.pools();
    if config.volumes.iter().any(|volume| is_new_volume(&volume.name)) {
        rules.volumes(is_new_volume);
    }
    if config.exports.iter().any(|export| is_new_export(&export.name)) {
        rules.exports(is_new_export);
    }
    rules.gateway();
    rules.buckets();
    rules.access_keys();
    rules.transfers();
    rules.problems
}

/// What the admin API's resources may have, and the file's may not.
pub(crate) fn of_the_file_alone(config: &Config) -> Vec<Problem> {
    let mut rules = Rules { config, problems: Vec::new() };
    for (index, host) in config.hosts.iter().enumerate() {
        let key = Key::new("host").index(index);
        let cause = "a key does not belong in this file; name a secret_file or a controller_secret_file";
        rules.require(host.secret.is_none() && host.controller_secret.is_none(), key.clone(), cause);
        let cause = "a key does not belong in this file; name a tls_key_file";
        rules.require(host.tls_key.is_none(), key, cause);
    }
    for (index, key) in config.access_keys.iter().enumerate() {
        let cause = "an access key needs a secret_file";
        rules.require(key.secret_file.is_some(), Key::new("access_key").index(index), cause);
    }
    rules.problems
}

struct Rules<'a> {
    config: &'a Config,
    problems: Vec<Problem>,
}

impl Rules<'_> {
    fn refuse(&mut self, key: Key, cause: impl Display) {
        self.problems.push(key.problem(cause));
    }

    fn require(&mut self, holds: bool, key: Key, cause: impl Display) {
        if !holds {
            self.refuse(key, cause);
        }
    }

    fn in_range(&mut self, table: &Key, field: &'static str, value: Option<u32>, range: RangeInclusive<u32>) {
        let cause = format_args!("{field} must be from {} to {}", range.start(), range.end());
        self.require(value.is_none_or(|value| range.contains(&value)), table.field(field), cause);
    }

    fn at_most(&mut self, table: &'static str, count: usize, limit: usize) {
        let cause = format_args!("there may be at most {limit} [[{table}]] tables");
        self.require(count <= limit, Key::new(table).index(limit), cause);
    }

    /// Refuses each item of the array at `array` whose `field` repeats an earlier item's.
    fn unique<T, V>(&mut self, array: &Key, items: &[T], field: &'static str, value: impl Fn(&T) -> Option<V>)
    where
        V: Display + Eq + Hash,
    {
        let mut seen = HashSet::with_capacity(items.len());
        for (index, item) in items.iter().enumerate() {
            if let Some(value) = value(item).and_then(|value| seen.replace(value)) {
                self.refuse(
                    array.index(index).field(field),
                    format_args!("the {field} \"{value}\" is used twice"),
                );
            }
        }
    }

    fn admin(&mut self) {
        let Config { admin, data_dirs, .. } = self.config;
        let is_paired = admin.tls_cert_file.is_some() == admin.tls_key_file.is_some();
        self.require(is_paired, Key::new("admin"), "set both tls_cert_file and tls_key_file, or neither");
        for (index, _) in data_dirs.iter().enumerate().filter(|(_, path)| path.as_os_str().is_empty()) {
            self.refuse(Key::new("data_dirs").index(index), "the path is empty");
        }
    }

    fn hosts(&mut self) {
        self.at_most("host", self.config.hosts.len(), HOSTS_MAX);
        self.unique(&Key::new("host"), &self.config.hosts, "nqn", |host| Some(host.nqn.clone()));
        for (index, host) in self.config.hosts.iter().enumerate() {
            let key = Key::new("host").index(index);
            for (field, has_own, has_controllers) in [
                ("controller_secret", host.secret.is_some(), host.controller_secret.is_some()),
                ("controller_secret_file", host.secret_file.is_some(), host.controller_secret_file.is_some()),
            ] {
                let cause = format_args!("{field} needs {} too", field.trim_start_matches("controller_"));
                self.require(has_own || !has_controllers, key.field(field), cause);
            }
            let differ = host.secret.is_none() || host.secret != host.controller_secret;
            let cause = "the controller's key must differ from the host's";
            self.require(differ, key.field("controller_secret"), cause);
            let has_tls_key = host.tls_key.is_some() || host.tls_key_file.is_some();
            let is_stray = host.tls_key_derivation != TlsKeyDerivation::Standard && !has_tls_key;
            let cause = "tls_key_derivation is for a host that has a TLS key";
            self.require(!is_stray, key.field("tls_key_derivation"), cause);
        }
    }

    fn volumes(&mut self, is_new: impl Fn(&Name) -> bool) {
        let (array, volumes) = (Key::new("volume"), &self.config.volumes);
        self.at_most("volume", volumes.len(), VOLUMES_MAX);
        for (index, volume) in volumes.iter().enumerate().filter(|(_, volume)| is_new(&volume.name)) {
            let key = array.index(index);
            self.pool_volume(&key, volume);
            self.volume(&key, volume);
            self.image(&key, volume);
            self.rate_limits(&key, volume);
        }
        self.unique(&array, volumes, "name", |volume| Some(volume.name.clone()));
        self.unique(&array, volumes, "path", |volume| Some(volume.path.as_ref()?.display().to_string()));
        self.unique(&array, volumes, "image", |volume| {
            Some(format!("{} of {}", volume.image_spec()?, volume.ceph_config().display()))
        });
        self.unique(&array, volumes, "uuid", |volume| volume.uuid);
        self.unique(&array, volumes, "nguid", Volume::fixed_nguid);
    }

    fn volume(&mut self, key: &Key, volume: &Volume) {
        let &Volume { backend, size, block_size: Size(block_size), ref path, ref preload, .. } = volume;
        if backend == Backend::File {
            let has_path = path.as_ref().is_some_and(|path| !path.as_os_str().is_empty());
            self.require(has_path, key.field("path"), "a file volume needs a path");
        } else if !backend.is_persistent() {
            self.require(path.is_none(), key.field("path"), format!("a {backend} volume has no path"));
            self.require(size.is_some(), key.field("size"), format!("a {backend} volume needs a size"));
        }
        if preload.as_ref().is_some_and(|path| backend != Backend::Ram || path.as_os_str().is_empty()) {
            self.refuse(key.field("preload"), "preload is the path of an image for a ram volume");
        }
        for (field, is_set) in [("write_cache", volume.write_cache), ("overcommit", volume.overcommit)] {
            let cause = format_args!("{field} is for file volumes only");
            self.require(
                !is_set || matches!(backend, Backend::File | Backend::Pool),
                key.field(field),
                cause,
            );
        }
        if !(1..=BLOCK_SIZE_MAX.0).contains(&block_size) || !block_size.is_multiple_of(64) {
            let cause = format!(
                "block_size must be 512 or 4096 for NVMe; direct takes any multiple of 64 up to {BLOCK_SIZE_MAX}"
            );
            self.refuse(key.field("block_size"), cause);
        } else if let Some(Size(size)) = size.filter(|size| size.0 == 0 || !size.0.is_multiple_of(block_size))
        {
            let above = Size(size.max(1).next_multiple_of(block_size));
            let cause =
                format!("size must be one or more whole blocks of {block_size} bytes; the next is {above}");
            self.refuse(key.field("size"), cause);
        }
        self.require(volume.uuid != Some(Uuid::nil()), key.field("uuid"), "uuid may not be all zeros");
    }

    fn rate_limits(&mut self, key: &Key, volume: &Volume) {
        let why = "or a host with a full queue would wait longer than its 30 s time-out";
        let cause = format_args!("max_iops must be at least {IOPS_MIN}, {why}; leave it out for no limit");
        self.require(volume.max_iops.is_none_or(|it| it >= IOPS_MIN), key.field("max_iops"), cause);
        let cause =
            format_args!("max_bandwidth must be at least {BANDWIDTH_MIN}, {why}; leave it out for no limit");
        let is_enough = volume.max_bandwidth.is_none_or(|it| it >= BANDWIDTH_MIN);
        self.require(is_enough, key.field("max_bandwidth"), cause);
        // TOML has no greater integer, and `config show` must be able to print it.
        let fits = volume.max_iops.is_none_or(|it| i64::try_from(it).is_ok());
        self.require(fits, key.field("max_iops"), "max_iops is too large");
    }

    fn exports(&mut self, is_new: impl Fn(&Name) -> bool) {
        let (array, exports) = (Key::new("export"), &self.config.exports);
        self.at_most("export", exports.len(), EXPORTS_MAX);
        let (volumes, listeners) = (self.config.volume_names(|_| true), self.config.export_listeners());
        let odd_sized = self.config.volume_names(|volume| !matches!(volume.block_size, Size(512 | 4096)));
        let mut references = 0;
        for (index, export) in exports.iter().enumerate() {
            let hosts = export.hosts.listed().len();
            references += hosts + export.volumes.len() + export.listeners.as_ref().map_or(0, Vec::len);
            if !is_new(&export.name) && references <= REFERENCES_MAX {
                continue;
            }
            let key = array.index(index);
            let cause =
                format_args!("exports may list at most {REFERENCES_MAX} hosts, volumes and listeners in all");
            self.require(references <= REFERENCES_MAX, key.clone(), cause);
            let cause = format_args!("an export may list at most {HOSTS_MAX} hosts");
            self.require(hosts <= HOSTS_MAX, key.field("hosts"), cause);
            self.namespaces(&key.field("volumes"), export, &volumes);
            self.nvme_block_sizes(&key.field("volumes"), export, &odd_sized);
            for (index, name) in export.listeners.iter().flatten().enumerate() {
                let cause = format_args!("there is no listener named \"{name}\" that serves exports");
                self.require(listeners.contains(name), key.field("listeners").index(index), cause);
            }
            let is_discovery = export.nqn().as_str() == DISCOVERY_NQN;
            self.require(!is_discovery, key.field("nqn"), "that NQN is for discovery");
        }
        self.unique(&array, exports, "name", |export| Some(export.name.clone()));
        self.unique(&array, exports, "nqn", |export| Some(export.nqn()));
        // An export with a model stands in for another target's subsystem, and those often share a serial.
        self.unique(&array, exports, "serial", |export| {
            export.serial.clone().filter(|_| export.model.is_none())
        });
    }

    fn nvme_block_sizes(&mut self, array: &Key, export: &Export, odd_sized: &HashSet<&Name>) {
        let is_nvme = |listener: &&Listener| listener.protocol != Protocol::Direct && export.is_on(listener);
        let odd =
            export.volumes.iter().enumerate().filter(|(_, namespace)| odd_sized.contains(&namespace.name));
        for (index, Namespace { name, .. }) in odd {
            let Some(listener) = self.config.listeners.iter().find(is_nvme) else { return };
            self.problems.push(array.index(index).problem(format!(
                "the block_size of volume \"{name}\" must be 512 or 4096, as export \"{}\" is on the NVMe listener \"{}\"",
                export.name,
                listener.name()
            )));
        }
    }

    fn namespaces(&mut self, array: &Key, export: &Export, volumes: &HashSet<&Name>) {
        for (index, Namespace { name, nsid, .. }) in export.volumes.iter().enumerate() {
            let (key, cause) = (array.index(index), format_args!("there is no volume named \"{name}\""));
            if !volumes.contains(name) {
                self.refuse(key.clone(), cause);
            }
            if nsid.is_some() {
                self.in_range(&key, "nsid", *nsid, 1..=NSID_MAX);
            }
        }
        self.unique(array, &export.volumes, "name", |namespace| Some(namespace.name.clone()));
        self.unique(array, &export.volumes, "nsid", |namespace| namespace.nsid);
    }
}

/// Whether both cannot be bound at once. A wildcard covers its own address family only.
pub fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let wildcard = a.ip().is_unspecified() || b.ip().is_unspecified();
    a == b || (wildcard && a.port() == b.port() && a.is_ipv4() == b.is_ipv4())
}
