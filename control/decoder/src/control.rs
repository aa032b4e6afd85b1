//! The decoder's end of its socket. The process has one thread, and nothing here allocates between an ask and its answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use rocewell_boundary::decoding::{Ask, CAUSE_BYTES_MAX, GRANTED, Job};

use crate::error::DecodeError;

const MEMORY_GRAIN: usize = 2 << 20;

static SOCKET: OnceLock<UnixStream> = OnceLock::new();
/// What control has granted, less what the heap holds.
static SPARE_BYTES: AtomicIsize = AtomicIsize::new(0);

pub fn connect(socket: UnixStream) -> io::Result<Job> {
    let mut line = String::new();
    BufReader::new(SOCKET.get_or_init(|| socket)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn exchange(ask: Ask, text: &[u8], answer: &mut [u8]) {
    let talk = |mut socket: &UnixStream| {
        socket.write_all(ask.encode().as_flattened())?;
        socket.write_all(text)?;
        socket.read_exact(answer)
    };
    if !matches!(SOCKET.get().map(talk), Some(Ok(()))) {
        // Control wants no more.
        std::process::exit(1);
    }
}

pub fn read(offset: u64, buffer: &mut [u8]) {
    exchange(Ask::Read { offset, length: buffer.len() as u64 }, &[], buffer);
}

/// It returns only if the key's quota has room for the output up to `end`.
pub fn make_room(end: u64) {
    exchange(Ask::Room(end), &[], &mut GRANTED.clone());
}

/// It returns when control is ready for more.
pub fn wrote(end: u64) {
    exchange(Ask::Wrote(end), &[], &mut GRANTED.clone());
}

/// For the allocator, and for what a C library allocates. It returns only if the key's quota has room.
pub fn meter(change: isize) {
    let mut spare = SPARE_BYTES.load(Relaxed).saturating_sub(change);
    if spare < 0 {
        let more = spare.unsigned_abs().next_multiple_of(MEMORY_GRAIN);
        exchange(Ask::Memory(more as u64), &[], &mut GRANTED.clone());
        spare = spare.saturating_add_unsigned(more);
    }
    SPARE_BYTES.store(spare, Relaxed);
}

pub fn fail(error: &DecodeError) -> ! {
    let cause = error.to_string();
    let cause = &cause[..cause.floor_char_boundary(CAUSE_BYTES_MAX)];
    exchange(Ask::Failed(cause.len() as u64), cause.as_bytes(), &mut []);
    std::process::exit(1)
}
