//! Names a backing store by what stays the same across reboots and renamed devices.

use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::device::Device;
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
        _ = write!(name, ":fs={:032x}", u128::from_be_bytes(system::xfs_geometry(file)?.uuid));
    }
    Ok(name)
}

pub(super) struct Fingerprint {
    pub(super) current: String,
    /// What state files of format 1 have for it, if that differs.
    pub(super) former: Option<String>,
    /// False if another disk could come to have it.
    pub(super) is_certain: bool,
}

/// `link` is the symbolic link that the device was reached by.
pub(super) fn of_device(device: &Device, link: Option<&Path>) -> Fingerprint {
    let disk = device.disk();
    let start = device.attribute("start").map(|start| format!(":start={start}")).unwrap_or_default();
    let whole = |name: &str| format!("device:{name}{start}");
    if let Some(name) = own_name(&disk) {
        return Fingerprint { current: whole(&name), former: None, is_certain: true };
    }
    let name = format!("name={}", disk.0.file_name().unwrap_or_default().display());
    let place = bus_path(&disk).or_else(|| Some(format!("link={}", link?.display())));
    Fingerprint {
        current: whole(place.as_ref().unwrap_or(&name)),
        former: Some(whole(&format!("{name}:sectors={}", disk.attribute("size").unwrap_or_default()))),
        is_certain: place.is_some(),
    }
}

fn own_name(disk: &Device) -> Option<String> {
    for name in ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "device/serial", "dm/name"] {
        if let Some(value) = disk.attribute(name) {
            return Some(format!("{name}={value}"));
        }
    }
    let backing = disk.attribute("loop/backing_file")?;
    let offset = disk.attribute("loop/offset").unwrap_or_default();
    let file = fs::metadata(&backing).is_ok_and(|found| found.is_file()).then(|| File::open(&backing));
    let identity = file.and_then(|file| of_file(&file.ok()?).ok());
    Some(format!("loop={}:offset={offset}", identity.unwrap_or(backing)))
}

/// Where the disk is attached, without the numbers that the kernel gives out in the order of probing.
fn bus_path(disk: &Device) -> Option<String> {
    let (_, path) =
        disk.0.to_str()?.split_once("/devices/").filter(|(_, path)| !path.starts_with("virtual/"))?;
    let is_counted = |step: &str| {
        let numbered =
            |prefix| step.strip_prefix(prefix).is_some_and(|rest: &str| rest.starts_with(char::is_numeric));
        ["virtio", "host", "target"].into_iter().any(numbered)
    };
    let steps = path.split('/').take_while(|step| *step != "block").filter(|step| !is_counted(step));
    // A SCSI address is host:channel:target:lun.
    let steps = steps.map(|step| {
        step.split_once(':').filter(|(_, rest)| rest.matches(':').count() == 2).map_or(step, |(_, rest)| rest)
    });
    Some(format!("path={}", Vec::from_iter(steps).join("/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(root: &Path, path: &str, attributes: &[(&str, &str)]) -> Device {
        let directory = root.join("devices").join(path);
        for (name, value) in attributes {
            fs::create_dir_all(directory.join(name).parent().unwrap()).unwrap();
            fs::write(directory.join(name), value).unwrap();
        }
        Device(directory)
    }

    #[test]
    fn a_device_is_named_by_its_best_attribute_and_a_partition_by_its_start() {
        let root = tempfile::tempdir().unwrap();
        device(root.path(), "sdb", &[("serial", "\n"), ("device/wwid", "naa.5000\n")]);
        let found = of_device(&device(root.path(), "sdb/sdb1", &[("start", "2048\n")]), None);
        assert_eq!((&*found.current, found.former), ("device:device/wwid=naa.5000:start=2048", None));
    }

    #[test]
    fn a_disk_without_a_serial_is_known_by_its_slot_whatever_its_name_and_size() {
        let root = tempfile::tempdir().unwrap();
        let named = |path: &str, size| of_device(&device(root.path(), path, &[("size", size)]), None);
        let first = named("pci0000:00/0000:00:05.0/virtio1/block/vdb", "4096");
        assert_eq!(first.former.as_deref(), Some("device:name=vdb:sectors=4096"));
        assert!(first.is_certain);
        assert_eq!(named("pci0000:00/0000:00:05.0/virtio2/block/vdc", "8192").current, first.current);
        assert_ne!(named("pci0000:00/0000:00:06.0/virtio1/block/vdb", "4096").current, first.current);
        let scsi = named("pci0000:00/0000:00:10.0/host2/target2:0:1/2:0:1:0/block/sdb", "8");
        assert_eq!(scsi.current, "device:path=pci0000:00/0000:00:10.0/0:1:0");
    }

    #[test]
    fn a_device_on_no_bus_is_certain_only_by_a_link() {
        let root = tempfile::tempdir().unwrap();
        let zvol = device(root.path(), "virtual/block/zd16", &[("size", "8")]);
        assert!(!of_device(&zvol, None).is_certain);
        let linked = of_device(&zvol, Some("/dev/zvol/tank/db".as_ref()));
        assert_eq!((&*linked.current, linked.is_certain), ("device:link=/dev/zvol/tank/db", true));
    }
}
