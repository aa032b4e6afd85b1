//! One copy: reading and writing side by side, and then checking both ends.

use std::sync::mpsc;
use std::thread;

use super::error::{At, Error, Result, refused};
use super::place::Place;
use super::progress::Progress;
use super::sink::Sink;
use super::source::{CHUNK_BYTES, Source};
use super::stop;

const CHUNK_BYTES_MAX: usize = 256 << 20;

/// `shows_checks` shows the passes that follow `progress`. Returns the transport of a volume that it wrote.
pub fn copy(
    (from, source): (&Place, &mut Source),
    (to, mut sink): (&Place, Sink),
    progress: &Progress,
    shows_checks: bool,
) -> Result<Option<String>> {
    let (size, blocks) = (source.size(), [source.block_size(), sink.block_size()]);
    let mut lengths = (CHUNK_BYTES.next_multiple_of(blocks[0])..=CHUNK_BYTES_MAX).step_by(blocks[0]);
    let Some(chunk_bytes) = lengths.find(|length| length.is_multiple_of(blocks[1])) else {
        return refused("the volumes' block sizes have no small common multiple; copy by way of a file");
    };
    let crc = thread::scope(|scope| {
        let ((filled, to_write), (emptied, to_fill)) = (mpsc::sync_channel(0), mpsc::channel());
        let read = |source: &mut Source, filled: mpsc::SyncSender<_>, to_fill: mpsc::Receiver<_>| {
            source.read_all(chunk_bytes, |chunk, length| {
                filled.send((chunk, length)).map_err(|_| Error::Interrupted)?;
                Ok(to_fill.try_recv().unwrap_or_default())
            })
        };
        let source = &mut *source;
        let reader =
            scope.spawn(move || rocewell::interruptible(stop::is_asked, || read(source, filled, to_fill)));
        for (offset, (mut chunk, length)) in (0..size).step_by(chunk_bytes).zip(to_write) {
            sink.write(&mut chunk, length, offset).at(to)?;
            progress.add(length);
            _ = emptied.send(chunk);
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).at(from)
    })?;
    source.confirm(crc, shows_checks).at(from)?;
    sink.finish(size, crc, shows_checks).at(to)
}
