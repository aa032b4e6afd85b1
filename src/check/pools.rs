//! Whether the pools can be opened, and whether their volumes are there or can be made.

use std::fs::File;
use std::path::Path;
use std::thread;

use rocewell_config::{Config, Key, Name, Pool, Volume};
use rocewell_volume::reflink;

use super::{Findings, can_fill, require_parent};
use crate::manage::amount;

/// Returns those that would be offline, whose volumes need no word of their own.
pub fn examine<'a>(config: &'a Config, findings: &mut Findings) -> Vec<&'a Name> {
    // Each takes seconds if its cluster is down.
    let outcomes: Vec<_> = thread::scope(|scope| {
        let probes = Vec::from_iter(config.pools.iter().map(|pool| scope.spawn(move || probe(config, pool))));
        probes.into_iter().map(|probe| probe.join().expect("a probe does not panic")).collect()
    });
    let mut offline = Vec::new();
    for ((index, pool), outcome) in config.pools.iter().enumerate().zip(outcomes) {
        let name = &pool.name;
        findings.fact("pool", format_args!("{name}: {} {}", pool.backend, pool.location()));
        match (outcome, &pool.path) {
            (Ok(()), Some(path)) => describe_filesystem(config, pool, path, findings),
            (Ok(()), None) => findings.detail("Ceph answers; it can take snapshots"),
            (Err(cause), path) => {
                let key =
                    Key::new("pool").index(index).field(if path.is_some() { "path" } else { "ceph_pool" });
                findings.problem(key, format_args!("pool \"{name}\" would be offline: {cause}"));
                offline.push(name);
            }
        }
    }
    offline
}

/// Whether a pool's volume says what it is to be made from.
pub fn can_be_made(volume: &Volume) -> bool {
    volume.size.is_some() || volume.from_snapshot.is_some() || volume.from_volume.is_some()
}

fn probe(config: &Config, pool: &Pool) -> Result<(), String> {
    let Some((path, directory)) = pool.path.as_ref().zip(pool.directory()) else {
        return rocewell_control::examine_pool(config, pool);
    };
    // One in a state directory that is still to be made has never been opened.
    if require_parent(config, path)?.exists() || config.state_dir.exists() {
        rocewell_control::examine_pool(config, pool)?;
    }
    can_fill(&directory)
}

fn describe_filesystem(config: &Config, pool: &Pool, path: &Path, findings: &mut Findings) {
    let Some(directory) = path.ancestors().find_map(|above| File::open(above).ok()) else { return };
    let Ok(space) = rustix::fs::fstatvfs(&directory) else { return };
    let (free, has_reflinks) =
        (space.f_bavail * space.f_frsize, reflink::support(&directory).unwrap_or(false));
    let ability = if has_reflinks { "can" } else { "cannot" };
    findings.detail(format_args!("its filesystem has {} free; it {ability} take snapshots", amount(free)));
    if !has_reflinks {
        let name = &pool.name;
        findings
            .advise(format!("for snapshots and clones, put pool {name} on XFS (with reflink=1) or btrfs"));
    }
    examine_new_volumes(config, pool, free, findings);
}

/// The appliance also counts what the other volumes are owed, so this finds only those that cannot fit at all.
fn examine_new_volumes(config: &Config, pool: &Pool, mut free: u64, findings: &mut Findings) {
    let is_new = |volume: &Volume| {
        volume.placed_in.as_ref() == Some(&pool.name) && volume.path.iter().all(|path| !path.exists())
    };
    for (index, volume) in config.volumes.iter().enumerate().filter(|(_, volume)| is_new(volume)) {
        let (key, name) = (Key::new("volume").index(index), &volume.name);
        if let Some(source) = &volume.from_volume
            && config.volumes.iter().all(|other| other.name != *source)
        {
            findings.problem(key.field("from_volume"), format_args!("there is no volume named \"{source}\""));
        }
        let Some(size) = volume.size.filter(|_| !pool.overcommit) else { continue };
        match free.checked_sub(size.0) {
            Some(left) => free = left,
            None => findings.problem(
                key.field("size"),
                format_args!(
                    "volume \"{name}\" does not fit in the {} that is left; make it smaller, add space, or set \
                     overcommit on the pool",
                    amount(free)
                ),
            ),
        }
    }
}
