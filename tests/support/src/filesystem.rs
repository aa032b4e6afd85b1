//! A real filesystem for one test, on a loop device. It needs root.
//!
//! Its blocks are in memory, and its mount is in a namespace of the test's thread. So nothing of it outlives the test,
//! however that ends.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::appliance::wait_for;
use crate::skipped;

/// The least that `mkfs.xfs` takes. Its log has 64 MiB of that.
pub const SMALLEST_BYTES: u64 = 300 << 20;

/// `mount` asks for autoclear, so the device is detached when its last user has gone.
const MAKE: &str = r#"mount -t tmpfs -o "size=$3" none "$4" && truncate -s "$3" "$4/image" && "$1" -q "$4/image" >&2 &&
    mount -o loop "$4/image" "$2" && umount --lazy "$4" && findmnt -no SOURCE "$2" | tail -n 1"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Xfs,
    Btrfs,
    Ext4,
}

/// Dropping it unmounts it, so declare it after the site that it is in.
pub struct Filesystem {
    device: PathBuf,
    /// Keeps the device attached while nothing is mounted.
    _held: File,
    place: Option<PathBuf>,
}

impl Filesystem {
    /// Makes one, and mounts it at `place`, which is made too. `None` means that the test has been [`skipped`].
    ///
    /// Only this thread sees it, and the threads and processes that it starts after its first call.
    #[track_caller]
    pub fn mount(kind: Kind, bytes: u64, place: &Path) -> Option<Self> {
        let mkfs = format!("mkfs.{kind:?}").to_lowercase();
        // The root of a user namespace cannot mount a device.
        let has_every_user =
            fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
        let has_loop_devices =
            has_every_user && File::options().write(true).open("/dev/loop-control").is_ok();
        if !has_loop_devices || shell(r#"command -v "$1""#, &[&mkfs]).is_err() || !enter_namespace() {
            skipped(&format!("a test on {kind:?}, which needs root, loop devices and {mkfs}"));
            return None;
        }
        fs::create_dir_all(place).unwrap();
        let scratch = tempfile::tempdir().unwrap();
        let device = shell(MAKE, &[&mkfs, text(place), &bytes.to_string(), text(scratch.path())]).unwrap();
        let device = PathBuf::from(device.trim());
        Some(Self { _held: File::open(&device).unwrap(), device, place: Some(place.into()) })
    }

    /// As `umount --lazy`: what is open stays open.
    pub fn unmount(&mut self) {
        shell(r#"umount --lazy "$1""#, &[text(self.place())]).unwrap();
        self.place = None;
    }

    pub fn mount_again(&mut self, place: &Path) {
        assert_eq!(self.place, None, "it is mounted");
        shell(r#"mount "$1" "$2""#, &[text(&self.device), text(place)]).unwrap();
        self.place = Some(place.into());
    }

    /// Nothing more reaches the disk, not even the log. For XFS and ext4.
    pub fn cut_power(&self) {
        shell(r#"xfs_io -x -c shutdown "$1""#, &[text(self.place())]).unwrap();
    }

    /// Waits until nothing uses it, and mounts what the disk holds.
    pub fn restore_power(&mut self) {
        let place = self.place.take().expect("it is mounted");
        wait_for("the filesystem to be let go of", || shell(r#"umount "$1""#, &[text(&place)]).ok());
        self.mount_again(&place);
    }

    /// It syncs first, as btrfs counts only what it has committed.
    pub fn free(&self) -> u64 {
        rustix::fs::syncfs(File::open(self.place()).unwrap()).unwrap();
        let figures = rustix::fs::statvfs(self.place()).unwrap();
        figures.f_bavail * figures.f_frsize
    }

    fn place(&self) -> &Path {
        self.place.as_deref().expect("it is mounted")
    }
}

impl Drop for Filesystem {
    fn drop(&mut self) {
        if let Some(place) = &self.place {
            _ = shell(r#"umount --lazy "$1""#, &[text(place)]);
        }
    }
}

/// Once for each thread: an appliance that it has started must see later mounts too.
fn enter_namespace() -> bool {
    let [own, common] =
        ["thread-self", "self"].map(|it| fs::read_link(format!("/proc/{it}/ns/mnt")).unwrap());
    // SAFETY: descriptors stay shared.
    let unshare = || unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.is_ok();
    own != common || unshare() && shell("mount --make-rprivate /", &[]).is_ok()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Its standard output, or else its standard error.
fn shell(script: &str, arguments: &[&str]) -> Result<String, String> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let output = Command::new("sh").args(["-c", &script, "sh"]).args(arguments).output().unwrap();
    let said = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(said(output.stdout)) } else { Err(said(output.stderr)) }
}
