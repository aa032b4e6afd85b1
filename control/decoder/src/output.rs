//! The IPC stream that control sends on.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use arrow_array::RecordBatch;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;

use crate::columns::Columns;
use crate::control;
use crate::error::DecodeError;

const ROOM_GRAIN: u64 = 256 << 10;

/// The file is in memory, and the heap says nothing of its size: any number of columns may share one buffer.
struct Metered {
    file: File,
    length: u64,
    room: u64,
}

impl Write for Metered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let end = self.length + bytes.len() as u64;
        if end > self.room {
            self.room = end.next_multiple_of(ROOM_GRAIN);
            control::make_room(self.room);
        }
        self.file.write(bytes).inspect(|written| self.length += *written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Output<'a> {
    writer: StreamWriter<BufWriter<Metered>>,
    columns: &'a Columns,
}

impl<'a> Output<'a> {
    pub fn begin(columns: &'a Columns) -> Result<Self, DecodeError> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned().map_err(ArrowError::from)?);
        let file = Metered { file, length: 0, room: 0 };
        let mut output = Self { writer: StreamWriter::try_new_buffered(file, &columns.schema)?, columns };
        output.announce().map(|()| output)
    }

    /// The batch has the chosen columns in their stored order.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<(), DecodeError> {
        self.writer.write(&self.columns.arrange(batch)?)?;
        self.announce()
    }

    pub fn finish(mut self) -> Result<(), DecodeError> {
        self.writer.finish()?;
        self.announce()
    }

    fn announce(&mut self) -> Result<(), DecodeError> {
        self.writer.flush()?;
        control::wrote(self.writer.get_ref().get_ref().length);
        Ok(())
    }
}
