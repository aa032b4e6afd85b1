//! Keeps a new pool off the disk that is beneath a mount point.

use std::fs;
use std::path::{Path, PathBuf};

use crate::PoolError;

pub(super) fn require_mounted(path: &Path) -> Result<(), PoolError> {
    let [fstab, mounts] =
        ["/etc/fstab", "/proc/self/mounts"].map(|it| fs::read_to_string(it).unwrap_or_default());
    let real = path
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)));
    unmounted_above(real.as_deref().unwrap_or(path), &fstab, &mounts)
        .map_or(Ok(()), |it| Err(PoolError::Unmounted(it)))
}

fn unmounted_above(path: &Path, fstab: &str, mounts: &str) -> Option<PathBuf> {
    // The root is mounted, though a chroot does not list it.
    mount_points(fstab)
        .filter(|point| point.parent().is_some() && path.starts_with(point))
        .find(|point| mount_points(mounts).all(|mounted| mounted != *point))
}

/// fstab(5).
fn mount_points(table: &str) -> impl Iterator<Item = PathBuf> {
    let entries = table.lines().filter(|line| !line.trim_start().starts_with('#'));
    entries.filter_map(|line| Some(line.split_whitespace().nth(1)?.replace(r"\040", " ").into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_mount_point_that_is_missing_stands_in_the_way() {
        let fstab = "# /dev/sdc /srv xfs\nUUID=1 / ext4 defaults\n/dev/sdb\t/srv/fast\\040disk/ xfs nofail\n";
        let found = |path: &str, mounts| unmounted_above(path.as_ref(), fstab, mounts);
        assert_eq!(found("/srv/fast disk/a", ""), Some("/srv/fast disk".into()));
        assert_eq!(found("/srv/fast disk/a", "/dev/sdb /srv/fast\\040disk xfs rw 0 0\n"), None);
        assert_eq!(found("/srv/fast disks/a", ""), None);
    }
}
