//! Namespaces become volumes. Here an identity belongs to one store, and a store has one identity, which the old
//! targets did not insist on.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use rocewell_config::{BANDWIDTH_MIN, CephName, IOPS_MIN, NSID_MAX, Nguid, Size};
use toml::{Value, toml};
use uuid::Uuid;

use super::document::{Document, Line, line, optional};
use super::report::Report;
use super::target::{Backend, Cause, Namespace, Store, Subsystem, namespace_subject};

const NEW_DISK: &str = "hosts take it for a new disk, so disconnect them first";

/// Where data is, whatever name led there.
#[derive(PartialEq, Eq, Hash)]
enum Place {
    File(PathBuf),
    Image(String, String, Option<String>),
}

impl Place {
    fn of(backend: &Backend) -> Option<Self> {
        match backend.clone() {
            Backend::File { path, .. } => Some(Self::File(fs::canonicalize(&path).unwrap_or(path))),
            Backend::Rbd { pool, image, settings, .. } => Some(Self::Image(pool, image, settings)),
            Backend::Ram { .. } | Backend::Null { .. } => None,
        }
    }
}

struct Volume<'a> {
    name: String,
    /// The first that had it.
    namespace: &'a Namespace,
    store: &'a Store,
}

#[derive(Default)]
pub struct Volumes<'a> {
    by_place: HashMap<Place, Volume<'a>>,
    uuids: HashSet<Uuid>,
    nguids: HashSet<Uuid>,
}

impl<'a> Volumes<'a> {
    /// Returns the export's `volumes`.
    pub fn add(
        &mut self,
        subsystem: &'a Subsystem,
        export: &str,
        document: &mut Document,
        report: &mut Report,
    ) -> Vec<Value> {
        let mut listed = Vec::<(String, u64)>::new();
        for namespace @ Namespace { nsid, .. } in &subsystem.namespaces {
            let (subject, mut differences) =
                (namespace_subject(&subsystem.nqn, *nsid), namespace.differences.clone());
            let carried = check(namespace).and_then(|store| {
                if listed.iter().any(|(_, other)| other == nsid) {
                    return Err("a second namespace with this NSID".into());
                }
                let name = match self.shared(namespace, store, &mut differences)? {
                    Some(name) if listed.iter().any(|(other, _)| *other == name) => {
                        return Err(format!("the subsystem has its store already, as volume {name}"));
                    }
                    Some(name) => name,
                    None => self.declare(namespace, store, export, document, &mut differences),
                };
                Ok((name, store))
            });
            match carried {
                Ok((name, store)) => {
                    let bytes = store.block_size.unwrap_or_default();
                    report.disk(&subject, format_args!("{}, in blocks of {bytes}", describe(&store.backend)));
                    differences.iter().for_each(|difference| report.warn(&subject, difference));
                    listed.push((name, *nsid));
                }
                Err(cause) => report.leave_out(subject, format_args!("{cause}{}", identifiers(namespace))),
            }
        }
        let entry = |(name, nsid): (String, u64)| Value::from(toml! { name = name nsid = (nsid as i64) });
        listed.into_iter().map(entry).collect()
    }

    /// The volume that serves this store already.
    fn shared(
        &self,
        namespace: &Namespace,
        store: &Store,
        differences: &mut Vec<String>,
    ) -> Result<Option<String>, Cause> {
        let Some(first) = Place::of(&store.backend).and_then(|place| self.by_place.get(&place)) else {
            return Ok(None);
        };
        let name = &first.name;
        if matches!(store.backend, Backend::Rbd { settings: None, .. })
            && namespace.name != first.namespace.name
        {
            return Err(format!(
                "volume {name} also has {}, but perhaps in another cluster: SPDK does not save a cluster_name. Add \
                 that volume to the export if it is the same image, or else a new one with its ceph_config",
                describe(&store.backend)
            ));
        }
        if *first.store != (Store { backend: first.store.backend.clone(), ..*store }) {
            return Err(format!(
                "volume {name} has the same store, with another block size, limit or read_only"
            ));
        }
        if (namespace.uuid, namespace.nguid) != (first.namespace.uuid, first.namespace.nguid) {
            differences.push(format!(
                "it gets the identifiers of volume {name}, which has the same store; {NEW_DISK}"
            ));
        }
        Ok(Some(name.clone()))
    }

    fn declare(
        &mut self,
        namespace: &'a Namespace,
        store: &'a Store,
        export: &str,
        document: &mut Document,
        differences: &mut Vec<String>,
    ) -> String {
        let wanted = namespace.name.clone().unwrap_or_else(|| format!("{export}-{}", namespace.nsid));
        let name = document.name("volume", &wanted);
        let uuid = namespace.uuid.filter(|uuid| self.uuids.insert(*uuid));
        let nguid = namespace.nguid.filter(|nguid| nguid.is_nil() || self.nguids.insert(*nguid));
        if namespace.uuid.is_none() {
            differences.push(format!("no UUID is saved, so it gets one; {NEW_DISK}"));
        } else if (uuid, nguid) != (namespace.uuid, namespace.nguid) {
            differences
                .push(format!("another store has its UUID or NGUID, so it gets a new one; {NEW_DISK}"));
        }
        if let Backend::File { path, .. } = &store.backend {
            differences.extend(naming_doubt(path));
        }
        let mut lines = vec![line("name", name.as_str())];
        lines.extend(backend_lines(&store.backend, &name, document));
        lines.extend([
            optional("block_size", store.block_size.map(|bytes| bytes as i64)),
            optional("read_only", store.read_only.then_some(true)),
            optional("uuid", uuid.map(|uuid| uuid.to_string())),
            optional("nguid", nguid.map(|nguid| Nguid(nguid.into_bytes()).to_string())),
        ]);
        lines.extend(limit_lines(store, differences));
        document.table("volume", lines);
        let volume = Volume { name: name.clone(), namespace, store };
        self.by_place.extend(Place::of(&store.backend).map(|place| (place, volume)));
        name
    }
}

/// Its store, if a volume can be as hosts saw it.
fn check(namespace: &Namespace) -> Result<&Store, Cause> {
    let store = namespace.store.as_ref().map_err(Clone::clone)?;
    if !(1..=NSID_MAX.into()).contains(&namespace.nsid) {
        return Err(format!(
            "an NSID must be from 1 to {NSID_MAX}; its store is {}",
            describe(&store.backend)
        ));
    }
    match (&store.backend, store.block_size.unwrap_or_default()) {
        (Backend::File { path, .. }, _) if path.is_relative() => {
            Err(format!("its path, {}, depends on where the old target was started", path.display()))
        }
        (backend, bytes) if bytes != 512 && bytes != 4096 => Err(format!(
            "hosts saw {} in blocks of {bytes}, and Rocewell has 512 and 4096",
            describe(backend)
        )),
        (Backend::Rbd { pool, image, user, .. }, _) => {
            [pool, image].into_iter().chain(user).try_for_each(|name| name.parse::<CephName>().map(drop))?;
            Ok(store)
        }
        _ => Ok(store),
    }
}

fn backend_lines(backend: &Backend, volume: &str, document: &mut Document) -> Vec<Line> {
    match backend {
        // With no size, since that would make a file that is absent.
        Backend::File { path, .. } => vec![line("backend", "file"), line("path", path.display().to_string())],
        Backend::Ram { size } => vec![line("backend", "ram"), line("size", Size(*size).to_string())],
        Backend::Null { size } => vec![line("backend", "null"), line("size", Size(*size).to_string())],
        Backend::Rbd { pool, image, user, settings } => vec![
            line("backend", "rbd"),
            line("pool", pool.as_str()),
            line("image", image.as_str()),
            optional("ceph_user", user.as_deref()),
            optional("ceph_config", settings.as_ref().map(|text| document.secret(volume, "ceph.conf", text))),
        ],
    }
}

fn limit_lines(store: &Store, differences: &mut Vec<String>) -> [Line; 2] {
    let (iops, bandwidth) = (store.max_iops, store.max_bandwidth.map(Size));
    if let Some(iops) = iops.filter(|iops| *iops < IOPS_MIN) {
        differences.push(format!("its max_iops rises from {iops} to {IOPS_MIN}, which is the least"));
    }
    if let Some(bandwidth) = bandwidth.filter(|bandwidth| *bandwidth < BANDWIDTH_MIN) {
        differences
            .push(format!("its max_bandwidth rises from {bandwidth} to {BANDWIDTH_MIN}, which is the least"));
    }
    [
        optional("max_iops", iops.map(|iops| i64::try_from(iops.max(IOPS_MIN)).unwrap_or(i64::MAX))),
        optional("max_bandwidth", bandwidth.map(|bandwidth| bandwidth.max(BANDWIDTH_MIN).to_string())),
    ]
}

fn describe(backend: &Backend) -> String {
    match backend {
        Backend::File { path, .. } => path.display().to_string(),
        Backend::Ram { size } => format!("{} of RAM", Size(*size)),
        Backend::Null { size } => format!("a null volume of {}", Size(*size)),
        Backend::Rbd { pool, image, .. } => format!("the image {pool}/{image}"),
    }
}

/// What the operator needs to add it by hand.
fn identifiers(namespace: &Namespace) -> String {
    let (Some(uuid), Some(nguid)) = (namespace.uuid, namespace.nguid) else { return String::new() };
    format!(" (uuid {uuid}, nguid {})", Nguid(nguid.into_bytes()))
}

/// The kernel gives out names such as /dev/sdb in the order in which it finds disks.
fn naming_doubt(path: &Path) -> Option<String> {
    let (shown, name) = (path.display(), path.file_name()?.to_string_lossy());
    let facts = rocewell_volume::Place::anywhere(path).and_then(|place| place.examine());
    if facts.is_ok_and(|facts| !facts.is_certain) {
        return Some(format!(
            "{shown} has no serial number, so it would be offline, and connected hosts would lose it. First change \
             its path to a link that stays with it"
        ));
    }
    let is_counted = ["sd", "vd", "xvd", "nvme", "dm-"].iter().any(|prefix| name.starts_with(prefix));
    (is_counted && path.parent()? == Path::new("/dev"))
        .then(|| format!("{shown} may be another disk after a reboot; prefer a name in /dev/disk/by-id"))
}
