//! The rules for listeners, but for their RoCE settings.

use super::{LISTENERS_MAX, Rules, overlap};
use crate::{Key, Listener, Protocol, Size, Tls};

impl Rules<'_> {
    pub(super) fn listeners(&mut self) {
        let (array, listeners) = (Key::new("listener"), &self.config.listeners);
        self.at_most("listener", listeners.len(), LISTENERS_MAX);
        for (index, listener) in listeners.iter().enumerate().take(LISTENERS_MAX) {
            let key = array.index(index);
            self.listener_address(&key, listener, &listeners[..index]);
            self.listener_options(&key, listener);
            self.listener_tls(&key, listener);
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
            ("domains", !listener.domains.is_empty(), Protocol::S3),
            ("rdma", listener.rdma.is_some(), Protocol::S3),
            ("rdma_mtu", listener.rdma_mtu.is_some(), Protocol::S3),
            ("rdma_address", listener.rdma_address.is_some(), Protocol::S3),
        ] {
            let cause = format_args!("{field} is for {owner} listeners only");
            self.require(!is_set || protocol == owner, key.field(field), cause);
        }
        let cause = "access_log is for s3 and direct listeners only";
        self.require(!listener.access_log || !protocol.is_nvme(), key.field("access_log"), cause);
        let cause = "discovery_only is for nvme-tcp and nvme-rdma listeners only";
        self.require(!listener.discovery_only || protocol.is_nvme(), key.field("discovery_only"), cause);
        for domain in &listener.domains {
            let is_label = |label: &str| {
                !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            };
            let is_address = domain.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
            let cause = format!(
                "{domain:?} is not a DNS name; give one such as \"s3.example.com\", with no port or *"
            );
            self.require(domain.split('.').all(is_label) && !is_address, key.field("domains"), cause);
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

    fn listener_tls(&mut self, key: &Key, listener: &Listener) {
        let how = match listener.protocol {
            Protocol::NvmeTcp => "this one takes tls, with each host's tls_key_file",
            Protocol::S3 => "this one takes tls_cert_file and tls_key_file",
            Protocol::NvmeRdma | Protocol::Direct => "RDMA is not encrypted",
        };
        let (has_certificate, has_key) = (listener.tls_cert_file.is_some(), listener.tls_key_file.is_some());
        for (field, is_set, owner, is_whole) in [
            ("tls", listener.tls != Tls::Off, Protocol::NvmeTcp, true),
            ("tls_cert_file", has_certificate, Protocol::S3, has_key),
            ("tls_key_file", has_key, Protocol::S3, has_certificate),
        ] {
            if is_set && listener.protocol != owner {
                self.refuse(key.field(field), format_args!("{field} is for {owner} listeners only; {how}"));
            } else if is_set && !is_whole {
                self.refuse(key.field(field), "set both tls_cert_file and tls_key_file, or neither");
            }
        }
    }
}
