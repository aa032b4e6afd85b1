//! The old target, in the terms that nvmet and SPDK share. Its values have not met the config's rules yet.
//! Some hold keys, so none is `Debug`.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use rocewell_config::Tls;
use rocewell_core::limits::BUFFER_BYTES_MAX;
use uuid::Uuid;

use super::report::Report;

/// The default of both targets.
const CONTROLLER_IDS: RangeInclusive<u64> = 1..=0xffef;

/// Why something cannot be carried over, in words for the report.
pub type Cause = String;

#[derive(Default)]
pub struct Target {
    pub ports: Vec<Port>,
    pub subsystems: Vec<Subsystem>,
}

pub struct Port {
    /// In lower case.
    pub transport: String,
    pub address: String,
    pub service: String,
    pub tls: Tls,
    /// NQNs. With none, it answers only discovery.
    pub subsystems: Vec<String>,
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parts = ["port", &self.transport, &self.address, &self.service];
        formatter.write_str(&Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" "))
    }
}

pub struct Subsystem {
    pub nqn: String,
    pub serial: Option<String>,
    pub model: String,
    pub admits_any: bool,
    pub hosts: Vec<Admission>,
    pub namespaces: Vec<Namespace>,
}

/// A host in a subsystem's list, and what it had to prove there.
pub struct Admission {
    pub nqn: String,
    pub keys: Result<Keys, Cause>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Keys {
    pub secret: Option<String>,
    pub controller_secret: Option<String>,
    pub tls: Option<String>,
}

pub struct Namespace {
    pub nsid: u64,
    /// The old target's name for its store.
    pub name: Option<String>,
    pub uuid: Option<Uuid>,
    /// All zeros if hosts saw none, and `None` if the input does not say what they saw.
    pub nguid: Option<Uuid>,
    pub store: Result<Store, Cause>,
    /// What hosts will notice, if it is carried over.
    pub differences: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub struct Store {
    pub backend: Backend,
    /// `None` for a file or device, until this machine has been asked.
    pub block_size: Option<u64>,
    pub read_only: bool,
    pub max_iops: Option<u64>,
    pub max_bandwidth: Option<u64>,
}

impl Store {
    pub fn new(backend: Backend, block_size: Option<u64>) -> Self {
        Self { backend, block_size, read_only: false, max_iops: None, max_bandwidth: None }
    }
}

#[derive(Clone, PartialEq)]
pub enum Backend {
    /// nvmet serves a device that `is_buffered` as it does a file.
    File {
        path: PathBuf,
        is_buffered: bool,
    },
    Ram {
        size: u64,
    },
    Null {
        size: u64,
    },
    /// Without `settings`, Ceph's own file was read.
    Rbd {
        pool: String,
        image: String,
        user: Option<String>,
        settings: Option<String>,
    },
}

pub fn namespace_subject(nqn: &str, nsid: u64) -> String {
    format!("namespace {nsid} of {nqn}")
}

/// Targets that share a subsystem divide its controller ids. Linux drops a path whose id another path has.
pub fn check_controller_ids(nqn: &str, least: Option<u64>, most: Option<u64>, report: &mut Report) {
    let ids = least.unwrap_or(*CONTROLLER_IDS.start())..=most.unwrap_or(*CONTROLLER_IDS.end());
    if ids != CONTROLLER_IDS {
        let cause = format_args!(
            "its controller ids, {} to {}. If another target serves it too, give each a [gateway] id of its own",
            ids.start(),
            ids.end()
        );
        report.leave_out(nqn, cause);
    }
}

/// Linux sends what it queued during the move before it asks for the limit again, and fails it if it is refused.
pub fn check_transfer_size(transport: &str, bytes_max: u64, report: &mut Report) {
    if bytes_max > BUFFER_BYTES_MAX as u64 {
        let kibibytes = BUFFER_BYTES_MAX >> 10;
        let cure = format_args!(
            "it took commands of over {kibibytes} KiB, which will fail. On each host that stays connected, first \
             lower max_sectors_kb to {kibibytes}"
        );
        report.warn(format_args!("transport {transport}"), cure);
    }
}
