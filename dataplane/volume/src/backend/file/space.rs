//! Whether filesystems can hold their volumes in full. A file takes the space for its holes, and for the blocks that
//! it shares, only as hosts write.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::reflink;

/// A file volume that hosts may write to.
#[derive(Clone, Debug)]
pub struct Demand {
    pub path: PathBuf,
    /// What its file is to be made with, or to grow to.
    pub size: Option<u64>,
    pub overcommit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "its filesystem has {} MiB free, and its volumes would need {} MiB more to be written in full",
    .free >> 20, .needed.div_ceil(1 << 20)
)]
pub struct Shortfall {
    pub free: u64,
    pub needed: u64,
}

impl Shortfall {
    pub const CURE: &str = "make it smaller, make room, or set overcommit";
}

/// For each demand, why its file may not be made or grown. Files as they are come first, then the demands in order.
pub fn shortfalls(demands: &[Demand]) -> Vec<Option<Shortfall>> {
    // Finding what files share takes a while, and matters only if one of them is to be judged.
    let is_judged = |demand: &Demand| {
        let length = || fs::metadata(&demand.path).map_or(0, |file| file.len());
        !demand.overcommit && demand.size.is_some_and(|size| size > length())
    };
    if !demands.iter().any(is_judged) {
        return vec![None; demands.len()];
    }
    let mut filesystems = HashMap::new();
    let mut enter = |demand: &Demand| {
        let (place, length, allocated) = match fs::metadata(&demand.path) {
            Ok(file) if !file.is_file() => return None,
            Ok(file) => {
                let exclusive = File::open(&demand.path).and_then(|file| reflink::exclusive_bytes(&file));
                (demand.path.as_path(), file.len(), exclusive.unwrap_or(file.blocks() * 512))
            }
            Err(_) => (demand.path.parent()?, 0, 0),
        };
        let device = reflink::space_id_at(place)?;
        let filesystem = filesystems.entry(device).or_insert_with(|| {
            _ = File::open(place).and_then(|file| reflink::settle_space(&file));
            // Some do not say how large they are.
            let found = rustix::fs::statvfs(place).ok().filter(|found| found.f_blocks != 0)?;
            Some(Shortfall { free: found.f_bavail.saturating_mul(found.f_frsize), needed: 0 })
        });
        let Shortfall { needed, .. } = filesystem.as_mut()?;
        *needed = needed.saturating_add(length.saturating_sub(allocated));
        Some((device, demand.size?.checked_sub(length).filter(|growth| *growth > 0)?))
    };
    let growths = Vec::from_iter(demands.iter().map(&mut enter));
    let judge = |(demand, growth): (&Demand, Option<(u64, u64)>)| {
        let (device, growth) = growth?;
        let filesystem = filesystems.get_mut(&device)?.as_mut()?;
        let after = Shortfall { needed: filesystem.needed.saturating_add(growth), ..*filesystem };
        if after.needed > after.free && !demand.overcommit {
            return Some(after);
        }
        *filesystem = after;
        None
    };
    demands.iter().zip(growths).map(judge).collect()
}
