//! Writes back what differs from a snapshot. It can be cut short and repeated.
//!
//! librbd's own rollback gives the image the snapshot's size, and so could shrink it.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use crate::backend::locked;
use crate::backend::rbd::{ImageHandle, RbdError};

const CHUNK_BYTES: u64 = 4 << 20;
/// What is compared, and left alone if it is the same.
const PIECE_BYTES: usize = 64 << 10;
const THREADS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    Zeroes,
    Data,
}

/// `image` has the lock, and nothing else writes to it.
pub(super) fn restore(
    image: &ImageHandle,
    snapshot: &str,
    is_cancelled: &AtomicBool,
) -> Result<(), RbdError> {
    let source = ImageHandle::view(&image.client, &image.id, Some(snapshot))?;
    let mut chunks = BTreeSet::new();
    ImageHandle::view(&image.client, &image.id, None)?.changes_since(snapshot, &mut |range, _| {
        chunks.extend(range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES));
    })?;
    let (chunks, size) = (Mutex::new(chunks), image.size()?);
    let next = || locked(&chunks).pop_first().map(|chunk| chunk * CHUNK_BYTES);
    let work = || {
        let (mut wanted, mut found) = (vec![0; CHUNK_BYTES as usize], vec![0; CHUNK_BYTES as usize]);
        while let Some(offset) = next() {
            if is_cancelled.load(SeqCst) {
                return Err(RbdError::RollingBack);
            }
            let length = size.saturating_sub(offset).min(CHUNK_BYTES) as usize;
            source.read(offset, &mut wanted[..length])?;
            image.read(offset, &mut found[..length])?;
            write_differences(image, offset, &wanted[..length], &found[..length])?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let helpers =
            Vec::from_iter((1..THREADS).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)));
        let own = work();
        helpers.into_iter().map(|helper| helper.join().expect("it does not panic")).fold(own, Result::and)
    })
}

fn write_differences(image: &ImageHandle, offset: u64, wanted: &[u8], found: &[u8]) -> Result<(), RbdError> {
    static ZEROES: [u8; PIECE_BYTES] = [0; PIECE_BYTES];
    let is_blank = |piece: &[u8]| *piece == ZEROES[..piece.len()];
    // At one go, so that its objects are removed.
    if !wanted.is_empty() && wanted.chunks(PIECE_BYTES).all(is_blank) {
        return image.write_zeroes(offset, wanted.len());
    }
    let need = |(wanted, found): (&[u8], &[u8])| match wanted == found {
        true => Need::Nothing,
        false if is_blank(wanted) => Need::Zeroes,
        false => Need::Data,
    };
    let needs = Vec::from_iter(wanted.chunks(PIECE_BYTES).zip(found.chunks(PIECE_BYTES)).map(need));
    let mut start = 0;
    for run in needs.chunk_by(PartialEq::eq) {
        let end = wanted.len().min(start + run.len() * PIECE_BYTES);
        match run[0] {
            Need::Nothing => {}
            Need::Zeroes => image.write_zeroes(offset + start as u64, end - start)?,
            Need::Data => image.write(offset + start as u64, &wanted[start..end])?,
        }
        start = end;
    }
    Ok(())
}
