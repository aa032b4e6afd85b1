//! Divides the chunks of an unsigned `aws-chunked` body as they arrive. s3s holds each chunk whole, and over HTTPS the
//! CRT sends a whole part, of any size, as one.

use std::io;

use bytes::{Buf, Bytes};
use hyper::Method;
use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;

use super::headers::text;

/// Sixteen digits, and the line's end.
const SIZE_LINE_BYTES_MAX: usize = 18;
const LINE_END: &[u8] = b"\r\n";

#[derive(Default)]
pub struct Divider {
    input: Bytes,
    state: State,
}

enum State {
    /// With as much of a chunk's size as has come.
    Size(Vec<u8>),
    /// With how much of the chunk is yet to come.
    Data {
        left: u64,
    },
    /// A piece of this length has been announced, and is next.
    Piece {
        length: usize,
        left: u64,
    },
    PieceEnd {
        left: u64,
    },
    /// With how much has come of the line end that follows a chunk.
    ChunkEnd(usize),
    /// From the last chunk on, or from one that is not understood here. s3s judges it.
    Rest,
}

impl Default for State {
    fn default() -> Self {
        Self::Size(Vec::new())
    }
}

impl Divider {
    pub fn of(head: &Parts) -> Option<Self> {
        let is_unsigned =
            text(&head.headers, "x-amz-content-sha256") == Some("STREAMING-UNSIGNED-PAYLOAD-TRAILER");
        (is_unsigned && head.method == Method::PUT && head.headers.contains_key(AUTHORIZATION))
            .then(Self::default)
    }

    pub fn is_drained(&self) -> bool {
        self.input.is_empty() && !matches!(self.state, State::PieceEnd { .. })
    }

    /// Once it is drained.
    pub fn feed(&mut self, input: Bytes) {
        self.input = input;
    }

    /// `None` once it is drained. No data is copied.
    pub fn take(&mut self) -> io::Result<Option<Bytes>> {
        while !self.is_drained() {
            let (next, output) = match std::mem::take(&mut self.state) {
                State::Size(mut line) => {
                    line.push(self.input.get_u8());
                    match size(&line) {
                        Some(left @ 1..) => (State::Data { left }, None),
                        _ if line.ends_with(b"\n") || line.len() > SIZE_LINE_BYTES_MAX => {
                            (State::Rest, Some(line.into()))
                        }
                        _ => (State::Size(line), None),
                    }
                }
                State::Data { left } => {
                    let length = left.min(self.input.len() as u64) as usize;
                    (
                        State::Piece { length, left: left - length as u64 },
                        Some(format!("{length:x}\r\n").into()),
                    )
                }
                State::Piece { length, left } => {
                    (State::PieceEnd { left }, Some(self.input.split_to(length)))
                }
                State::PieceEnd { left: 0 } => (State::ChunkEnd(0), Some(LINE_END.into())),
                State::PieceEnd { left } => (State::Data { left }, Some(LINE_END.into())),
                State::ChunkEnd(seen) if self.input.get_u8() != LINE_END[seen] => {
                    return Err(io::Error::other("a chunk is longer than its size"));
                }
                State::ChunkEnd(0) => (State::ChunkEnd(1), None),
                State::ChunkEnd(_) => (State::default(), None),
                State::Rest => (State::Rest, Some(std::mem::take(&mut self.input))),
            };
            self.state = next;
            if output.is_some() {
                return Ok(output);
            }
        }
        Ok(None)
    }
}

/// Of a line that is whole, and has nothing else.
fn size(line: &[u8]) -> Option<u64> {
    let digits = line.strip_suffix(LINE_END).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divide<'a>(frames: impl IntoIterator<Item = &'a [u8]>) -> io::Result<Vec<u8>> {
        let (mut divider, mut output) = (Divider::default(), Vec::new());
        for frame in frames {
            divider.feed(Bytes::copy_from_slice(frame));
            while let Some(bytes) = divider.take()? {
                output.extend(bytes);
            }
        }
        Ok(output)
    }

    #[test]
    fn however_a_body_is_cut_its_data_and_trailer_stay_and_no_chunk_outgrows_a_frame() {
        const END: &[u8] = b"0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n";
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut body, mut data) = (Vec::new(), Vec::<u8>::new());
            for _ in 0..random.usize(..4) {
                let chunk = Vec::from_iter((0..random.usize(1..300)).map(|_| b"\r\n0a;"[random.usize(..5)]));
                body.extend([format!("{:X}\r\n", chunk.len()).as_bytes(), &chunk, LINE_END].concat());
                data.extend(chunk);
            }
            body.extend(END);
            let frame = random.usize(1..40);
            let output = divide(body.chunks(frame)).unwrap();
            let (mut rest, mut found) = (&output[..], Vec::<u8>::new());
            while rest != END {
                let (line, after) = rest.split_at(rest.iter().position(|byte| *byte == b'\n').unwrap() + 1);
                let (chunk, after) = after.split_at(size(line).unwrap() as usize);
                assert!((1..=frame).contains(&chunk.len()), "seed {seed}");
                found.extend(chunk);
                rest = after.strip_prefix(LINE_END).unwrap();
            }
            assert_eq!(found, data, "seed {seed}");
        }
    }

    #[test]
    fn a_chunk_that_overruns_is_refused_and_a_strange_size_is_left_as_it_is() {
        assert!(divide([&b"2\r\nabc\r\n"[..]]).is_err());
        for strange in [&b"+2\r\nab\r\n"[..], b"2;a=b\r\nab\r\n", b"\r\n", &[b'f'; 100]] {
            assert_eq!(divide([strange]).unwrap(), strange);
        }
    }
}
