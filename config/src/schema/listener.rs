//! The `[[listener]]` table.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{four_kib, is_default, or_default};
use crate::{Address, Cores, Labels, Name, Protocol, Provider, Size, Tls};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[listener]] table")]
pub struct Listener {
    pub(crate) name: Option<Name>,
    pub protocol: Protocol,
    #[schema(value_type = String, example = "127.0.0.1:4420")]
    pub address: Address<4420>,
    pub(crate) provider: Option<Provider>,
    /// `None` means the dataplane's cores on the NIC's NUMA node, or else all of them.
    pub cores: Option<Cores>,
    #[serde(default = "four_kib")]
    pub in_capsule_size: Size,
    /// For NVMe: it answers discovery and serves no export, as hosts expect of port 8009.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub discovery_only: bool,
    /// For `nvme-tcp`: whether hosts may, or must, use TLS.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub tls: Tls,
    /// For `s3`: with both of these, in PEM, it speaks HTTPS only.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub tls_cert_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub tls_key_file: Option<PathBuf>,
    /// For `s3` and `direct`: whether each request or Arrow stream is written to the access log.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub access_log: bool,
    /// For `s3`: a request to `BUCKET.DOMAIN`, for one of these, is about that bucket.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_default")]
    pub domains: Vec<String>,
    /// For `direct`: the export of a session that names none.
    pub default_export: Option<Name>,
    /// For `s3`: whether objects may move by RDMA. They may by default.
    pub(crate) rdma: Option<bool>,
    /// For `s3`: where RDMA is open, if that is not the listener's own address.
    #[schema(value_type = Option<String>, example = "192.0.2.1")]
    pub rdma_address: Option<IpAddr>,
    /// For `s3`: the path MTU of clients whose protocol cannot state one, if that is less than the link's.
    pub rdma_mtu: Option<u32>,
    pub(crate) send_with_invalidate: Option<bool>,
    pub(crate) dscp: Option<u32>,
    /// The DSCP and the two ECN bits, in place of `dscp`. This and all below are for RDMA only.
    pub(crate) traffic_class: Option<u32>,
    pub service_level: Option<u32>,
    pub hop_limit: Option<u32>,
    pub(crate) partition_key: Option<u32>,
    /// The wait for an acknowledgement is 4.096 µs times two to this power.
    pub ack_timeout: Option<u32>,
    pub retry_count: Option<u32>,
    /// Retries while the host has no receive posted. 7 is for ever.
    pub rnr_retry_count: Option<u32>,
    /// The most RDMA READs outstanding on one connection.
    pub read_depth: Option<u32>,
    pub completion_queue_depth: Option<u32>,
    /// Whether the NIC may reorder its writes to the appliance's memory. It may by default.
    pub(crate) relaxed_ordering: Option<bool>,
    /// Whether a core's I/O queues share their receive buffers. They do by default, if the device can.
    pub(crate) shared_receives: Option<bool>,
    pub(crate) reset_on_failure: Option<bool>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl Listener {
    pub fn name(&self) -> Name {
        self.name.clone().unwrap_or_else(|| {
            let (ip, port) = (self.address.0.ip().to_string().replace(':', "_"), self.address.0.port());
            Name(format!("{}-{ip}-{port}", self.protocol).into())
        })
    }

    /// The same, with a name that stays when its address changes.
    pub fn named(self) -> Self {
        Self { name: Some(self.name()), ..self }
    }

    pub fn serves_exports(&self) -> bool {
        self.protocol != Protocol::S3 && !self.discovery_only
    }

    /// The certificate and its key, if it speaks HTTPS.
    pub fn tls_files(&self) -> Option<(&Path, &Path)> {
        self.tls_cert_file.as_deref().zip(self.tls_key_file.as_deref())
    }

    /// Where it has RDMA open, if it uses any. This may be a wildcard.
    pub fn rdma_ip(&self) -> Option<IpAddr> {
        let uses_rdma = self.protocol != Protocol::NvmeTcp && self.rdma != Some(false);
        uses_rdma.then(|| self.rdma_address.unwrap_or(self.address.0.ip()))
    }

    pub fn provider(&self) -> Provider {
        self.provider.unwrap_or_default()
    }

    /// The IP header's byte, from `dscp` or `traffic_class`.
    pub fn traffic_class(&self) -> Option<u8> {
        self.traffic_class.or(self.dscp.map(|dscp| dscp << 2)).map(|class| class as u8)
    }

    pub fn relaxed_ordering(&self) -> bool {
        self.relaxed_ordering.unwrap_or(true)
    }

    pub fn shared_receives(&self) -> bool {
        self.shared_receives.unwrap_or(true)
    }

    pub fn send_with_invalidate(&self) -> bool {
        self.send_with_invalidate.unwrap_or(true)
    }
}
