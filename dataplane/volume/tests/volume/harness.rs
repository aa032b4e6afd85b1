//! A stand-in for a core, which sleeps whenever `Volumes` lets it, so that a lost wake-up fails a test.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rocewell_engine::{Counters, Deadlines, Hugepages, Mapping, Poller, PollerId, Span, Time, Wakeup};
use rocewell_volume::{
    Completion, OpenError, Operation, Owner, Place, Request, Submitted, Volume, VolumeError, VolumeId,
    VolumePoller, Volumes,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

pub use support::skipped;
use support::syscalls;

pub const MIB: u64 = 1 << 20;
pub const ID: VolumeId = VolumeId(3);
pub const OWNER: Owner = Owner(255);
pub const TIME_LIMIT: Duration = Duration::from_secs(120);

pub struct Core {
    pub volumes: Volumes,
    poller: VolumePoller,
    deadlines: Deadlines,
    unused: Span,
    _arena: Mapping,
}

impl Core {
    pub fn serving(volume: &Arc<Volume>) -> Core {
        let arena = Mapping::anonymous(2 << 20).unwrap();
        // Only the first buffers are fixed, so both kinds are used.
        let mut volumes = Volumes::new(0, &[arena.span().first(512 << 10)], &[]).unwrap();
        volumes.add(ID, volume.clone(), Counters::unlisted()).unwrap();
        let (poller, deadlines) = (VolumePoller::new(&volumes).unwrap(), Deadlines::new(4));
        Core { volumes, poller, deadlines, unused: arena.span(), _arena: arena }
    }

    pub fn buffer(&mut self, length: usize, byte: u8) -> Span {
        let span = self.unused.take(length.next_multiple_of(4096)).first(length);
        span.fill(byte);
        span
    }

    pub fn run(&mut self, offset: u64, length: u64, operation: Operation) -> Result<(), VolumeError> {
        self.run_request(request(offset, length, operation))
    }

    pub fn run_request(&mut self, request: Request) -> Result<(), VolumeError> {
        match self.volumes.submit(request) {
            Submitted::Done(result) => result,
            Submitted::Pending => self.wait(request.owner).result,
            Submitted::Full => panic!("the volume is full"),
        }
    }

    pub fn start(&mut self, tag: u64, offset: u64, length: u64, operation: Operation) {
        assert_eq!(
            self.volumes.submit(Request { tag, ..request(offset, length, operation) }),
            Submitted::Pending
        );
    }

    pub fn wait(&mut self, owner: Owner) -> Completion {
        let deadline = Time::now() + TIME_LIMIT;
        loop {
            if let Some(completion) = self.volumes.next_completion(owner) {
                return completion;
            }
            let now = Time::now();
            if self.progress(now) == 0
                && let Wakeup::At(until) = self.arm()
            {
                let timeout = Timespec::try_from(until.min(deadline) - now).unwrap();
                let descriptor = Poller::<Volumes>::descriptor(&self.poller).unwrap();
                _ = poll(&mut [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)], Some(&timeout));
            }
            assert!(Time::now() < deadline, "no completion came");
        }
    }

    /// Runs until nothing moves.
    pub fn run_until_idle(&mut self) {
        while self.progress(Time::now()) > 0 || self.poller.has_work(&self.volumes) {}
    }

    /// One pass, as the engine makes it.
    pub fn progress(&mut self, now: Time) -> usize {
        while let Some((id, timer)) = self.deadlines.pop_due(now) {
            self.poller.handle_timeout(timer, &mut self.volumes, &mut self.deadlines.of(id), now);
        }
        self.poller.progress(&mut self.volumes, &mut self.deadlines.of(PollerId(0)), now)
    }

    /// How long the engine would sleep.
    pub fn arm(&mut self) -> Wakeup {
        let armed =
            self.poller.arm(&mut self.volumes, Time::now()).min(Wakeup::At(self.deadlines.earliest()));
        if self.poller.has_work(&self.volumes) { Wakeup::Now } else { armed }
    }
}

pub fn request(offset: u64, length: u64, operation: Operation) -> Request {
    Request { volume: ID, offset, length, operation, owner: OWNER, tag: 0 }
}

pub fn write(from: Span) -> Operation {
    Operation::Write { from, durable: false }
}

pub fn copy(from: u64) -> Operation {
    Operation::Copy { from, durable: false }
}

pub fn ram(size: u64, block_size: u32) -> Arc<Volume> {
    Arc::new(Volume::create_ram(size, block_size, false, Hugepages::Off).unwrap())
}

/// On the build's filesystem, since `/tmp` often has no `O_DIRECT`.
pub fn directory() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn open_file(
    path: &Path,
    create_size: Option<u64>,
    block_size: u32,
    read_only: bool,
) -> Result<Volume, OpenError> {
    Volume::open_file(&Place::anywhere(path)?, create_size, block_size, read_only)
}

/// Another test's child holds copies of our descriptors between its fork and its exec.
pub fn open(path: &Path, create_size: Option<u64>) -> Volume {
    let started = Instant::now();
    loop {
        match open_file(path, create_size, 512, false) {
            Err(OpenError::Busy(_)) if started.elapsed() < TIME_LIMIT => std::thread::yield_now(),
            opened => return opened.unwrap(),
        }
    }
}

pub struct FileVolume {
    pub volume: Arc<Volume>,
    pub path: PathBuf,
    _directory: TempDir,
}

pub fn file(size: u64, block_size: u32) -> FileVolume {
    file_in(directory(), size, block_size)
}

pub fn file_in(directory: TempDir, size: u64, block_size: u32) -> FileVolume {
    let path = directory.path().canonicalize().unwrap().join("volume");
    let volume = Arc::new(open_file(&path, Some(size), block_size, false).unwrap());
    FileVolume { volume, path, _directory: directory }
}

/// Runs `test` as the machine is, and then on a thread that seccomp forbids io_uring, as a container does.
pub fn on_both_paths(test: impl Fn() + Sync) {
    match Volumes::new(0, &[], &[]).unwrap().fallback() {
        None => test(),
        Some(refusal) => skipped(&format!("the io_uring half of a test: {refusal}")),
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            syscalls::forbid_io_uring();
            assert!(Volumes::new(0, &[], &[]).unwrap().fallback().is_some());
            test();
        });
    });
}

/// This test program again, running only the test called `name`.
pub fn child(name: &str) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name]).stdout(std::process::Stdio::null());
    command
}
