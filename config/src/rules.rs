//! The rules that relate one value to another.

mod ceph;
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

use crate::{Backend, Config, Export, Host, Key, Listener, Name, Namespace, Problem, Protocol, Size, Volume};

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
    let cause = "a key does not belong in this file; name a secret_file or a controller_secret_file";
    let has_key = |host: &Host| host.secret.is_some() || host.controller_secret.is_some();
    let exposed = config.hosts.iter().enumerate().filter(|(_, host)| has_key(host));
    let exposed = exposed.map(|(index, _)| Key::new("host").index(index).problem(cause));
    let cause = "an access key needs a secret_file";
    let secretless = config.access_keys.iter().enumerate().filter(|(_, key)| key.secret_file.is_none());
    exposed.chain(secretless.map(|(index, _)| Key::new("access_key").index(index).problem(cause))).collect()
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
        }
    }

    fn listeners(&mut self) {
        let (array, listeners) = (Key::new("listener"), &self.config.listeners);
        self.at_most("listener", listeners.len(), LISTENERS_MAX);
        for (index, listener) in listeners.iter().enumerate().take(LISTENERS_MAX) {
            let key = array.index(index);
            self.listener_address(&key, listener, &listeners[..index]);
            self.listener_options(&key, listener);
            self.tuning(&key, listener, &listeners[..index]);
        }
        self.unique(&array, listeners, "name", |listener| Some(listener.name()));
    }

    fn listener_address(&mut self, key: &Key, listener: &Listener, earlier: &[Listener]) {
        let address = listener.address.0;
        let clashes = |other: &&Listener| {
            other.protocol.uses_tcp() == listener.protocol.uses_tcp() && overlap(other.address.0, address)
        };
        if let Some(other) = earlier.iter().find(clashes) {
            let cause = format!("{address} overlaps the address of listener \"{}\"", other.name());
            self.refuse(key.field("address"), cause);
        }
        if listener.protocol.uses_tcp() && overlap(self.config.admin.listen.0, address) {
            self.refuse(key.field("address"), format_args!("{address} overlaps the admin address"));
        }
    }

    fn listener_options(&mut self, key: &Key, listener: &Listener) {
        let protocol = listener.protocol;
        let has_stray_provider = listener.provider.is_some() && listener.rdma_ip().is_none();
        self.require(!has_stray_provider, key.field("provider"), "provider is for RDMA listeners only");
        for (field, is_set, owner) in [
            ("send_with_invalidate", listener.send_with_invalidate.is_some(), Protocol::NvmeRdma),
            ("default_export", listener.default_export.is_some(), Protocol::Direct),
            ("rdma", listener.rdma.is_some(), Protocol::S3),
            ("rdma_mtu", listener.rdma_mtu.is_some(), Protocol::S3),
            ("rdma_address", listener.rdma_address.is_some(), Protocol::S3),
        ] {
            let cause = format_args!("{field} is for {owner} listeners only");
            self.require(!is_set || protocol == owner, key.field(field), cause);
        }
        let is_mtu = matches!(listener.rdma_mtu, None | Some(256 | 512 | 1024 | 2048 | 4096));
        self.require(is_mtu, key.field("rdma_mtu"), "rdma_mtu must be 256, 512, 1024, 2048 or 4096");
        if let Some(ip) = listener.rdma_address {
            let is_one = !ip.is_unspecified() && !ip.is_multicast() && ip == ip.to_canonical();
            let cause = "rdma_address must be one address of this machine";
            self.require(is_one, key.field("rdma_address"), cause);
            let is_on = listener.rdma != Some(false);
            self.require(is_on, key.field("rdma"), "rdma_address is set, and RDMA is off");
        }
        if let Some(name) = &listener.default_export
            && !self.config.exports.iter().any(|export| export.name == *name && export.is_on(listener))
        {
            let cause = format!("there is no export named \"{name}\" on listener \"{}\"", listener.name());
            self.refuse(key.field("default_export"), cause);
        }
        // RDMA listeners share a core's receive pool, whose buffers have one size.
        let most = Size(if protocol.needs_rdma() { 4 << 10 } else { 16 << 10 });
        let fits = listener.in_capsule_size <= most && listener.in_capsule_size.0.is_multiple_of(16);
        let cause = format!("in_capsule_size must be a multiple of 16, and at most {most} for {protocol}");
        self.require(fits, key.field("in_capsule_size"), cause);
        let available = self.config.dataplane.cores.as_ref().map_or(&[][..], |cores| cores.as_slice());
        let wanted = listener.cores.as_ref().map_or(&[][..], |cores| cores.as_slice());
        if let Some(core) = wanted.iter().find(|core| !available.contains(core)) {
            let cause = format!("core {core} is not among the cores listed in [dataplane]");
            self.refuse(key.field("cores"), cause);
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
        } else if size.is_some_and(|Size(size)| size == 0 || !size.is_multiple_of(block_size)) {
            let cause = format!("size must be one or more whole blocks of {block_size} bytes");
            self.refuse(key.field("size"), cause);
        }
        self.require(volume.uuid != Some(Uuid::nil()), key.field("uuid"), "uuid may not be all zeros");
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
        self.unique(&array, exports, "serial", |export| export.serial.clone());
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
        for (index, Namespace { name, nsid }) in export.volumes.iter().enumerate() {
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
