//! The channel to the supervisor, which holds descriptors for us across a crash.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rocewell_boundary::{Channel, ChannelError, Settings, ToChild, ToSupervisor};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

const START_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Supervisor {
    pub channel: Channel<ToSupervisor, ToChild>,
    /// Our copies of all that the supervisor holds.
    kept: HashMap<String, OwnedFd>,
}

impl Supervisor {
    /// `None` if told to stop first.
    pub fn await_start(socket: UnixStream) -> Result<Option<(Self, Settings)>, ChannelError> {
        let mut supervisor = Self { channel: Channel::new(socket), kept: HashMap::new() };
        loop {
            match supervisor.channel.receive_within(START_TIMEOUT)? {
                (ToChild::Kept { name }, mut descriptors) => {
                    supervisor.kept.extend(descriptors.pop().map(|kept| (name, kept)))
                }
                (ToChild::Start(settings), _) => return Ok(Some((supervisor, settings))),
                (ToChild::Stop, _) => return Ok(None),
                (ToChild::Link | ToChild::Reload | ToChild::Restart(_) | ToChild::LogLevel(_), _) => {}
            }
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.kept.keys().map(String::as_str)
    }

    pub fn descriptors(&self, prefix: &str) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.kept.iter().filter(move |(name, _)| name.starts_with(prefix)).map(|(_, kept)| kept.as_fd())
    }

    /// Where another process can open it.
    pub fn path_of(&self, name: &str) -> Option<PathBuf> {
        Some(format!("/proc/{}/fd/{}", std::process::id(), self.kept.get(name)?.as_raw_fd()).into())
    }

    pub fn kept(&self, name: &str) -> io::Result<Option<OwnedFd>> {
        self.kept.get(name).map(OwnedFd::try_clone).transpose()
    }

    pub fn keep(&mut self, name: String, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let (ours, theirs) = (descriptor.try_clone_to_owned()?, descriptor.try_clone_to_owned()?);
        let keep = ToSupervisor::Keep { name: name.clone() };
        self.channel.send(&keep, vec![theirs]).map_err(io::Error::other)?;
        self.kept.insert(name, ours).into_iter().for_each(crate::background::dispose);
        Ok(())
    }

    /// The memory kept under this name, or else zeroes that will be kept from now on.
    pub fn kept_memory(&mut self, name: String, length: usize) -> io::Result<OwnedFd> {
        if let Some(memfd) = self.kept(&name)? {
            return Ok(memfd);
        }
        let memfd = memfd_create("rocewell-surviving", MemfdFlags::CLOEXEC)?;
        ftruncate(&memfd, length as u64)?;
        self.keep(name, memfd.as_fd())?;
        Ok(memfd)
    }

    pub fn forget(&mut self, name: String) {
        if let Some(kept) = self.kept.remove(&name) {
            // It may be the last hold on much memory, or on a file.
            crate::background::dispose(kept);
            // If the supervisor has gone, so has what it kept.
            let _ = self.channel.send(&ToSupervisor::Forget { name }, Vec::new());
        }
    }
}
