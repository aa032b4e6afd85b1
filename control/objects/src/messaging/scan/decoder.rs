//! Control's end of a [decoder](rocewell_boundary::decoding): it reads for it, and charges its memory to the key.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rocewell_boundary::decoding::{Ask, COMMAND, GRANTED, Job};
use rocewell_wire::direct::Code;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::messaging::{Result, ServiceError};
use crate::store::Reader;
use crate::transfers::RdmaChannel;

/// What the process has before it first asks: its stack, and the pages that it has written.
const PROCESS_BYTES: u64 = 2 << 20;
const READ_BYTES: usize = 128 << 10;
/// How often to look whether the client is still there.
const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Dropping it ends the process.
pub struct Decoder<'a> {
    channel: &'a RdmaChannel<'a>,
    process: Child,
    socket: UnixStream,
    pub output: File,
    /// The output has whole messages up to `written`, and holds no memory before `released`.
    written: u64,
    released: u64,
    /// What is charged for the bytes from `released` on.
    claimed: u64,
}

pub fn broken(error: io::Error) -> ServiceError {
    ServiceError::new(Code::IO_FAILED, format_args!("the table's decoder failed: {error}"))
}

impl<'a> Decoder<'a> {
    pub fn start(channel: &'a RdmaChannel<'a>, job: &Job) -> Result<Self> {
        channel.claim(PROCESS_BYTES)?;
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            socket.set_write_timeout(Some(channel.idle_limit().max(Duration::from_secs(1))))?;
            let output = File::from(memfd_create("table", MemfdFlags::CLOEXEC)?);
            // This is the running binary even after an upgrade has replaced its file.
            let mut command = Command::new("/proc/self/exe");
            command.arg0("rocewell").arg(COMMAND).env_clear();
            command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(Stdio::null());
            let process = command.spawn()?;
            let mut decoder = Self { channel, process, socket, output, written: 0, released: 0, claimed: 0 };
            decoder.socket.write_all((serde_json::to_string(job)? + "\n").as_bytes()).map(|()| decoder)
        };
        start().map_err(broken)
    }

    /// Lets it work until the output is `end` bytes long.
    pub fn fill(&mut self, end: u64, reader: &mut Reader) -> Result<()> {
        let began = Instant::now();
        while self.written < end {
            match self.next_ask(began)? {
                Ask::Read { offset, length } => self.read(reader, offset, length)?,
                Ask::Memory(bytes) => self.grant(bytes)?,
                Ask::Room(room) => {
                    let more = room.saturating_sub(self.released + self.claimed);
                    self.grant(more)?;
                    self.claimed += more;
                }
                Ask::Wrote(written) => {
                    self.written = written;
                    self.grant(0)?;
                }
                Ask::Failed(length) => {
                    let cause = io::read_to_string((&self.socket).take(length)).map_err(broken)?;
                    return Err(ServiceError::new(Code::INVALID_VALUE, cause));
                }
            }
        }
        Ok(())
    }

    fn next_ask(&mut self, began: Instant) -> Result<Ask> {
        loop {
            // This fails once the client has gone.
            self.channel.claim(0)?;
            if began.elapsed() > self.channel.idle_limit() {
                return Err(ServiceError::new(
                    Code::TIME_OUT,
                    "a batch took over channel_idle_seconds to decode",
                ));
            } else if poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&CHECK_INTERVAL)) == Ok(1) {
                break;
            }
        }
        let mut words = [[0; 8]; 3];
        if self.socket.read_exact(words.as_flattened_mut()).is_err() {
            // Such as a stack that a deeply nested schema has overflowed.
            let status = self.process.wait().map_err(broken)?;
            let cause = format!("the table cannot be decoded: its decoder ended with {status}");
            return Err(ServiceError::new(Code::INVALID_VALUE, cause));
        }
        Ask::parse(words).ok_or_else(|| broken(io::ErrorKind::InvalidData.into()))
    }

    fn read(&mut self, reader: &mut Reader, offset: u64, length: u64) -> Result<()> {
        let end = offset.checked_add(length).filter(|end| *end <= reader.object().summary.size);
        let mut range = offset..end.ok_or_else(|| broken(io::ErrorKind::InvalidData.into()))?;
        while let Some(chunk) = reader.next_chunk(&mut range, READ_BYTES)? {
            self.socket.write_all(&chunk).map_err(broken)?;
        }
        Ok(())
    }

    fn grant(&mut self, bytes: u64) -> Result<()> {
        self.channel.claim(bytes).map_err(ServiceError::from).map_err(|ServiceError { code, cause }| {
            ServiceError::new(code, format_args!("decoding the table needs more memory: {cause}"))
        })?;
        self.socket.write_all(&GRANTED).map_err(broken)
    }

    /// The output before `end` will not be read again.
    pub fn release(&mut self, end: u64) -> Result<()> {
        if end > self.released {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&self.output, hole, 0, end).map_err(|error| broken(error.into()))?;
            self.released = end;
        }
        Ok(())
    }
}

impl Drop for Decoder<'_> {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
