//! The IPC stream that control sends on.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::os::fd::AsFd;

use arrow_array::RecordBatch;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;

use crate::columns::Columns;
use crate::control;
use crate::error::DecodeError;

pub struct Output<'a> {
    writer: StreamWriter<BufWriter<File>>,
    columns: &'a Columns,
}

impl<'a> Output<'a> {
    pub fn begin(columns: &'a Columns) -> Result<Self, DecodeError> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned().map_err(ArrowError::from)?);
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
        control::wrote(self.writer.get_mut().stream_position().map_err(ArrowError::from)?);
        Ok(())
    }
}
