//! Block devices, and filesystems on them. These need root and `losetup`, so `cargo test` leaves them to `tools/test devices`.

pub mod harness;
pub mod model;
mod reflinks;
mod snapshots;

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rocewell_engine::Counters;
use rocewell_volume::{
    Action, Damage, FileRequest, Layout, OpenError, Operation, Owner, Request, TASKS_PER_VOLUME, VolumeId,
};

use crate::harness::*;
use crate::model::agrees_with_model;

struct LoopDevice(PathBuf);

impl LoopDevice {
    fn attach(backing: &Path, sector: &str) -> LoopDevice {
        let mut command = Command::new("losetup");
        let output =
            command.args(["--find", "--show", "--sector-size", sector]).arg(backing).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        LoopDevice(String::from_utf8_lossy(&output.stdout).trim().into())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        _ = Command::new("losetup").arg("--detach").arg(&self.0).status();
    }
}

#[test]
fn a_device_is_exclusive_agrees_with_the_model_and_discards() {
    on_both_paths(|| {
        for sector in ["512", "4096"] {
            let directory = directory();
            let backing = directory.path().join("backing");
            File::create(&backing).unwrap().set_len(3 * MIB).unwrap();
            let fingerprint = open(&backing, None).fingerprint();
            let device = LoopDevice::attach(&backing, sector);
            let refusal = open_file(&backing, None, 512, false).err().unwrap().to_string();
            assert!(refusal.contains(device.0.to_str().unwrap()), "{refusal}");
            let volume = Arc::new(open(&device.0, None));
            assert_eq!((volume.size(), volume.disk().unwrap().is_direct), (3 * MIB, sector == "512"));
            assert!(volume.fingerprint().contains(&fingerprint));
            let unit = sector.parse().unwrap();
            assert_eq!(*volume.layout(), Layout { write_unit: unit, atomic_unit: 0, allocation: None });
            assert!(matches!(open_file(&device.0, None, 512, false), Err(OpenError::Busy(_))));
            assert!(agrees_with_model(&volume) == fs::read(&backing).unwrap());

            let mut core = Core::serving(&volume);
            let from = core.buffer(MIB as usize, 1);
            core.run(MIB, MIB, Operation::Write { from, durable: true }).unwrap();
            core.run(0, 3 * MIB, Operation::Discard).unwrap();
            assert!(fs::metadata(&backing).unwrap().blocks() * 512 < MIB);
        }
    });
}

#[test]
fn two_paths_to_one_disk_are_not_both_served() {
    let directory = directory();
    let backing = directory.path().join("backing");
    File::create(&backing).unwrap().set_len(MIB).unwrap();
    let paths = [(); 2].map(|()| LoopDevice::attach(&backing, "512"));
    let _first = open(&paths[0].0, None);
    assert!(matches!(open_file(&paths[1].0, None, 512, false), Err(OpenError::Busy(_))));
}

#[test]
fn a_loop_device_whose_file_is_deleted_is_damaged() {
    let directory = directory();
    let backing = directory.path().join("backing");
    File::create(&backing).unwrap().set_len(MIB).unwrap();
    let device = LoopDevice::attach(&backing, "512");
    let volume = open(&device.0, None);
    assert_eq!(volume.inspect().unwrap().damage, None);
    fs::remove_file(&backing).unwrap();
    assert_eq!(volume.inspect().unwrap().damage, Some(Damage::Displaced));
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A filesystem in a file, mounted beside that.
struct Mount(PathBuf);

impl Mount {
    fn new(kind: &str, directory: &Path, size: u64) -> Mount {
        let (image, point) = (directory.join("image"), directory.join("mounted"));
        File::create(&image).unwrap().set_len(size).unwrap();
        fs::create_dir(&point).unwrap();
        succeed(Command::new(format!("mkfs.{kind}")).arg("-q").arg(&image));
        succeed(Command::new("mount").args(["-o", "loop"]).args([&image, &point]));
        Mount(point)
    }

    /// Runs `work` while whoever writes to the filesystem waits. Fails if `work` waits for that too.
    fn while_frozen(&self, work: impl FnOnce()) {
        succeed(Command::new("fsfreeze").arg("--freeze").arg(&self.0));
        std::thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            let thaw = scope.spawn(move || {
                let outcome = ended.recv_timeout(Duration::from_secs(20));
                succeed(Command::new("fsfreeze").arg("--unfreeze").arg(&self.0));
                outcome
            });
            work();
            drop(working);
            assert_eq!(
                thaw.join().unwrap(),
                Err(mpsc::RecvTimeoutError::Disconnected),
                "the core waited for the disk"
            );
        });
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// A loop device stalls at its first write to a frozen filesystem, and its queue holds 128 requests.
#[test]
fn a_stalled_disk_with_a_full_queue_stops_no_core() {
    const REQUESTS: u64 = TASKS_PER_VOLUME as u64;
    for kind in ["ext4", "xfs", "device"] {
        let (directory, healthy) = (directory(), file(MIB, 4096));
        let outer = Mount::new("ext4", directory.path(), 512 * MIB);
        let inner = Mount::new(kind.replace("device", "ext4").as_str(), &outer.0, 400 * MIB);
        let [path, object] = ["volume", "object"].map(|name| inner.0.join(name));
        let path = if kind == "device" { outer.0.join("disk") } else { path };
        for path in [&path, &object] {
            fs::write(path, vec![7; 2 * MIB as usize]).unwrap();
            let file = File::open(path).unwrap();
            file.sync_all().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
        let device = (kind == "device").then(|| LoopDevice::attach(&path, "512"));
        let (stalled, object) =
            (open(device.as_ref().map_or(&path, |it| &it.0), None), File::open(object).unwrap());
        stalled.set_write_cache(true);
        let mut core = Core::serving(&Arc::new(stalled));
        core.volumes.add(VolumeId(0), healthy.volume.clone(), Counters::unlisted()).unwrap();
        let [data, into, body] = [7, 0, 0].map(|byte| core.buffer(4096, byte));

        outer.while_frozen(|| {
            // No two are adjacent, or they would be merged.
            for tag in 0..REQUESTS {
                let operation = if tag < 16 { write(data) } else { Operation::Read { into } };
                core.start(tag, tag * 8192, 4096, operation);
                (0..2).for_each(|_| core.run_until_idle());
            }
            let (file, action) = (object.as_fd(), Action::ReadCached(body));
            assert!(core.volumes.submit_file_io(FileRequest {
                filesystem: object.metadata().unwrap().dev(),
                file,
                offset: 0,
                action,
                owner: Owner(1),
                tag: 0
            }));
            for operation in [write(data), Operation::Compare { with: data }] {
                let request = Request { volume: VolumeId(0), owner: Owner(0), ..request(0, 4096, operation) };
                core.run_request(request).unwrap();
            }
        });
        (0..REQUESTS).for_each(|_| core.wait(OWNER).result.unwrap());
        assert!(into.same_bytes(data));
    }
}
