//! What sysfs says of block devices.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// A disk or a partition, by its directory in sysfs.
#[derive(PartialEq)]
pub(super) struct Device(pub(super) PathBuf);

impl Device {
    pub(super) fn numbered(number: u64) -> io::Result<Self> {
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).map(Self)
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/sys/class/block").into_iter().flatten().flatten();
        entries.filter_map(|entry| fs::canonicalize(entry.path()).ok().map(Self))
    }

    pub(super) fn node(&self) -> PathBuf {
        Path::new("/dev").join(self.0.file_name().unwrap_or_default())
    }

    /// The disk that a partition is on; otherwise itself.
    pub(super) fn disk(&self) -> Self {
        Self(self.0.parent().filter(|_| self.attribute("start").is_some()).unwrap_or(&self.0).into())
    }

    /// Printable, and never empty.
    pub(super) fn attribute(&self, name: &str) -> Option<String> {
        let bytes = fs::read(self.0.join(name)).ok()?;
        Some(bytes.trim_ascii().escape_ascii().to_string()).filter(|value| !value.is_empty())
    }

    /// What a loop device is on.
    pub(super) fn backing_file(&self) -> Option<PathBuf> {
        Some(fs::read_to_string(self.0.join("loop/backing_file")).ok()?.trim_end_matches('\n').into())
    }

    /// Whether its disk is a drive. Of md, dm and loop devices, the sector sizes are the largest of their members', or
    /// merely a setting, and so promise nothing.
    pub(super) fn is_drive(&self) -> bool {
        let Self(disk) = self.disk();
        let has_members = fs::read_dir(disk.join("slaves")).is_ok_and(|mut members| members.next().is_some());
        disk.join("device").exists() && !has_members
    }

    /// Whether a write with FUA costs no flush: the device takes the flag itself, or has no cache.
    pub(super) fn has_cheap_fua(&self) -> bool {
        let is = |name, value| self.disk().attribute(name).is_some_and(|found| found == value);
        is("queue/write_cache", "write through") || is("queue/fua", "1")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hardware_with_no_members_is_a_drive() {
        let root = tempfile::tempdir().unwrap();
        let both = [Device(root.path().into()), Device(root.path().join("sdb1"))];
        let after_making = |name: &str| {
            fs::create_dir(root.path().join(name)).unwrap();
            both.each_ref().map(Device::is_drive)
        };
        fs::create_dir(&both[1].0).unwrap();
        fs::write(both[1].0.join("start"), "2048\n").unwrap();
        assert_eq!(["slaves", "device", "slaves/sdc"].map(after_making), [[false; 2], [true; 2], [false; 2]]);
    }

    #[test]
    fn fua_is_chosen_where_it_costs_no_flush() {
        let root = tempfile::tempdir().unwrap();
        let partition = Device(root.path().join("sdb1"));
        fs::create_dir(root.path().join("queue")).unwrap();
        fs::create_dir(&partition.0).unwrap();
        fs::write(partition.0.join("start"), "2048\n").unwrap();
        assert!(!partition.has_cheap_fua());
        for (cache, fua, is_cheap) in
            [("write back\n", "0\n", false), ("write back\n", "1\n", true), ("write through\n", "0\n", true)]
        {
            fs::write(root.path().join("queue/write_cache"), cache).unwrap();
            fs::write(root.path().join("queue/fua"), fua).unwrap();
            assert_eq!(partition.has_cheap_fua(), is_cheap, "{cache} {fua}");
        }
    }
}
