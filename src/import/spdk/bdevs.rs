//! SPDK's block devices. Only one that a namespace uses directly becomes a volume: the base of a RAID or of logical
//! volumes is not what hosts saw.

use std::collections::{BTreeMap, HashSet};

use uuid::Uuid;

use crate::import::error::ImportError;
use crate::import::json::Node;
use crate::import::report::Report;
use crate::import::target::{Backend, Cause, Store};

const COPY: &str = "copy it through a host into a new volume";

#[derive(Clone)]
pub struct Bdev {
    pub uuid: Option<Uuid>,
    pub store: Result<Store, Cause>,
    pub differences: Vec<String>,
}

impl Bdev {
    fn refused(cause: impl Into<Cause>) -> Self {
        Self { uuid: None, store: Err(cause.into()), differences: Vec::new() }
    }
}

#[derive(Default)]
pub struct Bdevs {
    by_name: BTreeMap<String, Bdev>,
    /// Of NVMe controllers, whose bdevs are `NAMEn1` and so on.
    controllers: Vec<String>,
    claimed: HashSet<String>,
}

impl Bdevs {
    pub fn new(calls: &[(String, Node)], limits: &[Node]) -> Result<Self, ImportError> {
        let mut bdevs = Self::default();
        for (method, call) in calls {
            // One that has no name, such as a split, makes bdevs whose names are not saved.
            let Some(name) = call.text("name")? else { continue };
            if method.starts_with("bdev_nvme_") {
                bdevs.controllers.push(name);
            } else {
                let bdev = bdev(method, &name, call)?;
                bdevs.by_name.insert(name, bdev);
            }
        }
        for call in limits {
            if let Some(bdev) = bdevs.by_name.get_mut(&call.required_text("name")?) {
                limit(bdev, call)?;
            }
        }
        Ok(bdevs)
    }

    pub fn claim(&mut self, name: &str) -> Bdev {
        self.claimed.insert(name.to_owned());
        let is_nvme =
            |controller: &String| name.strip_prefix(controller).is_some_and(|rest| rest.starts_with('n'));
        self.by_name.get(name).cloned().unwrap_or_else(|| {
            Bdev::refused(match self.controllers.iter().any(is_nvme) {
                true => format!(
                    "{name} is on SPDK's NVMe driver; give it to the kernel's, and serve its block device"
                ),
                false => format!(
                    "bdev {name} is not in the file, so it is a logical volume or a partition; {COPY}"
                ),
            })
        })
    }

    pub fn report_unused(&self, report: &mut Report) {
        for name in self.by_name.keys().filter(|name| !self.claimed.contains(*name)) {
            report.leave_out(format_args!("bdev {name}"), "no namespace uses it directly");
        }
    }
}

fn bdev(method: &str, name: &str, call: &Node) -> Result<Bdev, ImportError> {
    let (block_size, mut differences) = (call.number("block_size")?.filter(|bytes| *bytes != 0), Vec::new());
    let size = || {
        Ok::<_, ImportError>(
            call.required_number("num_blocks")?.saturating_mul(call.required_number("block_size")?),
        )
    };
    let backend = match method {
        _ if call.number("md_size")?.is_some_and(|bytes| bytes != 0) => {
            Err(format!("the blocks of bdev {name} have metadata, which Rocewell does not store"))
        }
        "bdev_aio_create" | "bdev_uring_create" => {
            Ok(Backend::File { path: call.required_text("filename")?.into(), is_buffered: false })
        }
        "bdev_malloc_create" => {
            differences.push(
                "its data is in SPDK's memory, and is not carried over: disconnect hosts first. As it keeps its \
                 UUID, it needs `rocewell volume accept` after each stop"
                    .into(),
            );
            Ok(Backend::Ram { size: size()? })
        }
        "bdev_null_create" => Ok(Backend::Null { size: size()? }),
        "bdev_rbd_create" => image(call, &mut differences)?,
        _ => Err(format!("Rocewell cannot read bdev {name}, which {method} made; {COPY}")),
    };
    let read_only = call.flag("readonly")? || call.flag("read_only")?;
    let store = backend.map(|backend| Store { read_only, ..Store::new(backend, block_size) });
    Ok(Bdev { uuid: call.identifier("uuid")?, store, differences })
}

fn image(call: &Node, differences: &mut Vec<String>) -> Result<Result<Backend, Cause>, ImportError> {
    call.required_number("block_size")?;
    // Such as a cluster, a namespace in the pool or a passphrase: without it, other data could be served.
    let unknown = call.unknown_keys("block_size config name pool_name rbd_name read_only user_id uuid");
    if !unknown.is_empty() {
        return Ok(Err(format!("its image has settings that import does not know: {}", unknown.join(", "))));
    }
    let (config, mut settings) = (call.get("config")?, None);
    for key in config.keys() {
        let value = config.text(key)?.unwrap_or_default();
        let is_plain_key = key.chars().all(|each| each.is_ascii_alphanumeric() || "_- ".contains(each));
        if !is_plain_key || value.contains(|each: char| each.is_control() || "\"\\".contains(each)) {
            return Ok(Err("one of its Ceph settings cannot be written in a ceph.conf".into()));
        }
        // These start a comment, even within quotes.
        let value = value.replace(';', "\\;").replace('#', "\\#");
        *settings.get_or_insert_with(|| "[global]\n".to_owned()) += &format!("{key} = \"{value}\"\n");
    }
    if settings.is_none() {
        differences.push(
            "it is sought in the cluster of /etc/ceph/ceph.conf. SPDK does not save a cluster_name, so if the bdev \
             had one, set ceph_config and ceph_user"
                .into(),
        );
    }
    let (pool, image) = (call.required_text("pool_name")?, call.required_text("rbd_name")?);
    Ok(Ok(Backend::Rbd { pool, image, user: call.text("user_id")?, settings }))
}

/// SPDK's megabytes are MiB, and 0 is no limit.
fn limit(bdev: &mut Bdev, call: &Node) -> Result<(), ImportError> {
    let Ok(store) = &mut bdev.store else { return Ok(()) };
    let limit = |key| call.number(key).map(|found| found.filter(|limit| *limit != 0));
    store.max_iops = limit("rw_ios_per_sec")?;
    store.max_bandwidth = limit("rw_mbytes_per_sec")?.map(|mebibytes| mebibytes.saturating_mul(1 << 20));
    for (key, direction) in [("r_mbytes_per_sec", "reads"), ("w_mbytes_per_sec", "writes")] {
        if let Some(mebibytes) = limit(key)? {
            bdev.differences.push(format!(
                "its limit of {mebibytes} MiB a second on {direction} alone is not kept; max_bandwidth counts both ways"
            ));
        }
    }
    Ok(())
}
