//! Names a backing store by what stays the same across reboots and renamed devices.

use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::system;

const ZFS_SUPER_MAGIC: u32 = 0x2fc1_2fc1;

pub(super) fn of_file(file: &File) -> io::Result<String> {
    let metadata = file.metadata()?;
    // An inode number is reused as soon as its file is deleted, so it needs a companion.
    let birth = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let incarnation = match (birth, system::inode_generation(file)) {
        (_, Some(generation)) if generation != 0 => format!(":generation={generation}"),
        (Some(birth), _) => format!(":born={}.{:09}", birth.as_secs(), birth.subsec_nanos()),
        _ => String::new(),
    };
    Ok(format!("file:{}:inode={}{incarnation}", filesystem(file)?, metadata.ino()))
}

/// Most filesystems make `f_fsid` from the device number, which a reboot may change. These do not.
fn filesystem(file: &File) -> io::Result<String> {
    let kind = system::filesystem_kind(file)?;
    let stable = [libc::EXT4_SUPER_MAGIC as u32, libc::BTRFS_SUPER_MAGIC as u32, ZFS_SUPER_MAGIC];
    let mut name = format!("type={kind:x}");
    if stable.contains(&kind) {
        _ = write!(name, ":fs={:016x}", rustix::fs::fstatvfs(file)?.f_fsid);
    } else if kind == libc::XFS_SUPER_MAGIC as u32 {
        _ = write!(name, ":fs={:032x}", system::xfs_uuid(file)?);
    }
    Ok(name)
}

pub(super) fn of_device(device: u64) -> io::Result<String> {
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    Ok(of_sysfs_entry(&fs::canonicalize(format!("/sys/dev/block/{major}:{minor}"))?))
}

fn of_sysfs_entry(entry: &Path) -> String {
    match (attribute(entry, "start"), entry.parent()) {
        (Some(start), Some(disk)) => format!("device:{}:start={start}", disk_name(disk)),
        _ => format!("device:{}", disk_name(entry)),
    }
}

fn disk_name(disk: &Path) -> String {
    for name in ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "device/serial", "dm/name"] {
        if let Some(value) = attribute(disk, name) {
            return format!("{name}={value}");
        }
    }
    if let Some(backing) = attribute(disk, "loop/backing_file") {
        let offset = attribute(disk, "loop/offset").unwrap_or_default();
        let file = fs::metadata(&backing).is_ok_and(|found| found.is_file()).then(|| File::open(&backing));
        let identity = file.and_then(|file| of_file(&file.ok()?).ok());
        return format!("loop={}:offset={offset}", identity.unwrap_or(backing));
    }
    let name = disk.file_name().unwrap_or_default().display();
    format!("name={name}:sectors={}", attribute(disk, "size").unwrap_or_default())
}

fn attribute(directory: &Path, name: &str) -> Option<String> {
    let bytes = fs::read(directory.join(name)).ok()?;
    Some(bytes.trim_ascii().escape_ascii().to_string()).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_named_by_its_best_attribute_and_a_partition_by_its_start() {
        let root = tempfile::tempdir().unwrap();
        let disk = root.path().join("sdb");
        let set = |name: &str, value: &str| {
            fs::create_dir_all(disk.join(name).parent().unwrap()).unwrap();
            fs::write(disk.join(name), value).unwrap();
        };
        set("size", "4096\n");
        set("serial", "\n");
        assert_eq!(of_sysfs_entry(&disk), "device:name=sdb:sectors=4096");
        set("device/wwid", "naa.5000\n");
        set("sdb1/start", "2048\n");
        assert_eq!(of_sysfs_entry(&disk.join("sdb1")), "device:device/wwid=naa.5000:start=2048");
    }
}
