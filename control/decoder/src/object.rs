//! The stored object as a file, which control reads for us.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};

use crate::control;

#[derive(Clone, Copy)]
pub struct Object {
    size: u64,
    position: u64,
}

impl Object {
    pub fn new(size: u64) -> Self {
        Self { size, position: 0 }
    }
}

impl Read for Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.size.saturating_sub(self.position).min(buffer.len() as u64);
        if length > 0 {
            control::read(self.position, &mut buffer[..length as usize]);
        }
        self.position += length;
        Ok(length as usize)
    }
}

impl Seek for Object {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(change) => self.size.checked_add_signed(change),
            SeekFrom::Current(change) => self.position.checked_add_signed(change),
        };
        self.position = position.ok_or_else(|| io::Error::other("it points before its own start"))?;
        Ok(self.position)
    }
}

impl Length for Object {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Object {
    type T = BufReader<Self>;

    fn get_read(&self, position: u64) -> Result<Self::T> {
        Ok(BufReader::new(Self { position, ..*self }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        if start.saturating_add(length as u64) > self.size {
            return Err(ParquetError::EOF(format!("{length} bytes at {start} are past the object's end")));
        }
        let mut bytes = vec![0; length];
        control::read(start, &mut bytes);
        Ok(bytes.into())
    }
}
