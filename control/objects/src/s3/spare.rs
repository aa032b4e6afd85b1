//! Buffers for downloads. A fresh one must be zeroed, and its page faults cost more than reading into it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

pub const CHUNK_BYTES: usize = 256 << 10;
const SPARE_MAX: usize = 32;

static SPARE: Mutex<Vec<Box<[u8]>>> = Mutex::new(Vec::new());

fn spare() -> MutexGuard<'static, Vec<Box<[u8]>>> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As much of a buffer as `fill` says that it has written. The rest may be another object's, and is never exposed.
pub fn filled<E>(fill: impl FnOnce(&mut [u8]) -> Result<usize, E>) -> Result<Bytes, E> {
    let reused = spare().pop();
    let mut chunk = Chunk { buffer: reused.unwrap_or_else(|| vec![0; CHUNK_BYTES].into()), length: 0 };
    chunk.length = fill(&mut chunk.buffer)?;
    Ok(Bytes::from_owner(chunk))
}

struct Chunk {
    buffer: Box<[u8]>,
    length: usize,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let mut spare = spare();
        if spare.len() < SPARE_MAX {
            spare.push(std::mem::take(&mut self.buffer));
        }
    }
}
