//! One system call's worth of a request, in the two forms that it can be made in.
#![allow(unsafe_code)]

use std::os::fd::RawFd;

use io_uring::opcode;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, FsyncFlags};
use rocewell_engine::Span;

/// Bytes moved, or an errno.
pub(crate) type CallResult = Result<u32, i32>;

const BLKDISCARD: libc::Ioctl = 0x1277;
/// From Linux 6.12. Earlier kernels answer `EOPNOTSUPP`.
const BLOCK_URING_CMD_DISCARD: u32 = 0x1200;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Read(Span),
    /// Needs no kernel worker, but may fail with `EAGAIN` or `EOPNOTSUPP` unless the page cache has some of it.
    ReadCached(Span),
    Write(Span),
    Sync,
    Zero {
        deallocate: bool,
        length: u64,
    },
    Discard {
        length: u64,
    },
    /// Shares the blocks at `from` in the same file. Only a thread can make this call.
    Clone {
        from: u64,
        length: u64,
    },
}

/// Its I/O channel keeps `descriptor` open, and the span untouched, until the result comes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) descriptor: RawFd,
    pub(crate) offset: u64,
    pub(crate) action: Action,
    /// A kernel worker is to start it.
    pub(crate) needs_worker: bool,
    /// A write goes to the device with FUA.
    pub(crate) is_fua: bool,
}

impl Call {
    /// `registered` gives the index of the fixed buffer that holds a span.
    pub(super) fn entry(&self, registered: impl Fn(Span) -> Option<u16>) -> Entry {
        let (fd, offset) = (Fd(self.descriptor), self.offset);
        let fua = if self.is_fua { libc::RWF_DSYNC } else { 0 };
        let read = |span: Span| opcode::Read::new(fd, span.as_ptr(), span.len() as u32).offset(offset);
        let entry = match self.action {
            Action::Read(span) if let Some(index) = registered(span) => {
                opcode::ReadFixed::new(fd, span.as_ptr(), span.len() as u32, index).offset(offset).build()
            }
            Action::Read(span) => read(span).build(),
            Action::ReadCached(span) => read(span).rw_flags(libc::RWF_NOWAIT).build(),
            Action::Write(span) => {
                let (start, length) = (span.as_ptr(), span.len() as u32);
                match registered(span) {
                    Some(index) => {
                        opcode::WriteFixed::new(fd, start, length, index).offset(offset).rw_flags(fua).build()
                    }
                    None => opcode::Write::new(fd, start, length).offset(offset).rw_flags(fua).build(),
                }
            }
            Action::Sync => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
            Action::Zero { deallocate, length } => {
                opcode::Fallocate::new(fd, length).offset(offset).mode(zeroing_mode(deallocate)).build()
            }
            Action::Discard { length } => {
                let mut command = [0; 16];
                command[..8].copy_from_slice(&length.to_ne_bytes());
                opcode::UringCmd16::new(fd, BLOCK_URING_CMD_DISCARD).addr(Some(offset)).cmd(command).build()
            }
            Action::Clone { .. } => unreachable!("io_uring has no such call"),
        };
        if self.needs_worker { entry.flags(Flags::ASYNC) } else { entry }
    }

    /// Makes the call on this thread, and blocks.
    pub(super) fn perform(&self) -> CallResult {
        let (fd, offset) = (self.descriptor, self.offset as libc::off_t);
        // SAFETY: a span is mapped memory, the kernel stays inside it, and each ioctl only reads its numbers.
        let returned = unsafe {
            match self.action {
                Action::Read(span) | Action::ReadCached(span) => {
                    libc::pread(fd, span.as_ptr().cast(), span.len(), offset)
                }
                Action::Write(span) if self.is_fua => {
                    let vector = libc::iovec { iov_base: span.as_ptr().cast(), iov_len: span.len() };
                    libc::pwritev2(fd, &vector, 1, offset, libc::RWF_DSYNC)
                }
                Action::Write(span) => libc::pwrite(fd, span.as_ptr().cast(), span.len(), offset),
                Action::Sync => libc::fdatasync(fd) as isize,
                Action::Zero { deallocate, length } => {
                    libc::fallocate(fd, zeroing_mode(deallocate), offset, length as libc::off_t) as isize
                }
                Action::Discard { length } => libc::ioctl(fd, BLKDISCARD, &[self.offset, length]) as isize,
                Action::Clone { from, length } => {
                    libc::ioctl(fd, libc::FICLONERANGE, &[fd as u64, from, length, self.offset]) as isize
                }
            }
        };
        u32::try_from(returned)
            .map_err(|_| std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
    }
}

fn zeroing_mode(deallocate: bool) -> i32 {
    libc::FALLOC_FL_KEEP_SIZE
        | if deallocate { libc::FALLOC_FL_PUNCH_HOLE } else { libc::FALLOC_FL_ZERO_RANGE }
}
