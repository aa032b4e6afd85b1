//! The frames of the TCP channel: DOCA 3.0.0's, and our own for the hello, messaging and authentication.

use zerocopy::FromBytes;
use zerocopy::big_endian::U32;

use super::{Code, ConnectRequest};
use crate::claim::Claim;

/// Of the hello, and so of all that is ours.
pub const VERSION: u32 = 1;
pub const LENGTH_BYTES: usize = 4;
/// The most that may follow a frame's length.
pub const FRAME_MAX: usize = 4096;
const HEADER_BYTES: usize = 12;
/// Tells a claim or its answer from other bytes after a hello's fields, which are ignored.
const CLAIM_MARK: u32 = u32::from_be_bytes(*b"RWCL");

/// A reply's type is one more than its request's.
mod kind {
    pub const ERROR: u32 = 0;
    pub const QUERY: u32 = 1;
    pub const INIT: u32 = 3;
    pub const CONNECT: u32 = 5;
    pub const START: u32 = 7;
    pub const STOP: u32 = 9;
    pub const SHUTDOWN: u32 = 11;
    pub const HELLO: u32 = 257;
    pub const MESSAGING: u32 = 259;
    pub const AUTHENTICATE: u32 = 261;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {0} bytes is over the limit of {FRAME_MAX}")]
    Oversized(u32),
    #[error("a frame of {0} bytes is shorter than its header")]
    Undersized(u32),
    #[error("message type {0} is unknown, or is not for this side")]
    Kind(u32),
    #[error("the frame ends before its {0} does")]
    Truncated(&'static str),
    #[error("the frame has {0} bytes after its last field")]
    Trailing(usize),
    #[error("the {0} is not UTF-8 text")]
    Text(&'static str),
    #[error("role {0} is neither 0, for data, nor 1, for control")]
    Role(u32),
    #[error("version {0} is not supported; this side speaks {VERSION}")]
    Version(u32),
}

impl FrameError {
    pub fn code(self) -> Code {
        match self {
            Self::Oversized(_) => Code::TOO_BIG,
            Self::Kind(_) => Code::UNEXPECTED,
            Self::Version(_) => Code::UNSUPPORTED_VERSION,
            _ => Code::INVALID_VALUE,
        }
    }
}

/// How many bytes follow. After an error the stream cannot be read any further.
pub fn frame_length(prefix: [u8; LENGTH_BYTES]) -> Result<usize, FrameError> {
    match u32::from_be_bytes(prefix) {
        length if length as usize > FRAME_MAX => Err(FrameError::Oversized(length)),
        length if (length as usize) < HEADER_BYTES => Err(FrameError::Undersized(length)),
        length => Ok(length as usize),
    }
}

/// What a reply repeats. An error that answers no request has zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameIds {
    pub message_id: u32,
    pub correlation_id: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub features: u32,
    /// Which of the export's volumes. Zero for the first.
    pub nsid: u32,
    /// Empty for the listener's default.
    pub export: String,
    pub host: String,
    pub claim: Option<Claim>,
}

/// The answer to a [`Claim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Granted {
    pub instance: u32,
    pub has_cache: bool,
    pub uuid: [u8; 16],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HelloReply {
    pub features: u32,
    pub nsid: u32,
    pub is_read_only: bool,
    pub transfer_max: u32,
    pub inline_max: u32,
    pub task_count_max: u32,
    pub core_count_max: u32,
    pub granted: Option<Granted>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Init {
    pub task_count: u32,
    pub core_count: u32,
    pub memory: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Data = 0,
    Control = 1,
}

/// One end of one of a core's two connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueuePairEnd {
    pub context: u32,
    pub role: Role,
    pub blob: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Hello(Hello),
    Messaging(ConnectRequest),
    /// One message of DH-HMAC-CHAP.
    Authenticate {
        host: String,
        message: Vec<u8>,
    },
    Query,
    Init(Init),
    Connect(QueuePairEnd),
    Start,
    Stop,
    Shutdown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Error {
        code: Code,
        text: String,
    },
    Hello(HelloReply),
    Messaging {
        offer: Vec<u8>,
    },
    /// Empty if none is due, or if the host needs no key.
    Authenticate {
        message: Vec<u8>,
    },
    Query {
        size: u64,
        block_size: u32,
    },
    Init,
    Connect(QueuePairEnd),
    Start,
    Stop,
    Shutdown,
}

impl Request {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Hello(_) => "hello",
            Self::Messaging(_) => "messaging",
            Self::Authenticate { .. } => "authenticate",
            Self::Query => "query",
            Self::Init(_) => "init",
            Self::Connect(_) => "create connection",
            Self::Start => "start",
            Self::Stop => "stop",
            Self::Shutdown => "shutdown",
        }
    }

    pub fn encode(&self, ids: FrameIds) -> Vec<u8> {
        let frame = |kind| Writer::new(kind, ids);
        match self {
            Self::Hello(Hello { features, nsid, export, host, claim }) => {
                let hello = frame(kind::HELLO)
                    .words([VERSION, *features, *nsid])
                    .bytes(export.as_bytes())
                    .bytes(host.as_bytes());
                claim.iter().fold(hello, |hello, claim| hello.words([CLAIM_MARK]).words(claim.words()))
            }
            Self::Messaging(ConnectRequest { service, host, time, authorization, offer }) => {
                let fields = [service, host, time, authorization].map(String::as_bytes);
                fields.into_iter().fold(frame(kind::MESSAGING), Writer::bytes).bytes(offer)
            }
            Self::Authenticate { host, message } => {
                frame(kind::AUTHENTICATE).bytes(host.as_bytes()).bytes(message)
            }
            Self::Query => frame(kind::QUERY),
            // The middle word is a batch size, which no target uses.
            Self::Init(init) => {
                frame(kind::INIT).words([init.task_count, 1, init.core_count]).bytes(&init.memory)
            }
            Self::Connect(end) => frame(kind::CONNECT).queue_pair_end(end),
            Self::Start => frame(kind::START),
            Self::Stop => frame(kind::STOP),
            Self::Shutdown => frame(kind::SHUTDOWN),
        }
        .finish()
    }

    /// `frame` is all that follows the length.
    pub fn decode(frame: &[u8]) -> (FrameIds, Result<Self, FrameError>) {
        Reader::decode(frame, |kind, reader| {
            Ok(match kind {
                kind::HELLO => {
                    reader.version()?;
                    let (features, nsid) = (reader.word("features")?, reader.word("NSID")?);
                    let (export, host) = (reader.text("export")?, reader.text("host")?);
                    let claim = reader.claim_words().map(Claim::from_words);
                    Self::Hello(Hello { features, nsid, export, host, claim })
                }
                kind::MESSAGING => Self::Messaging(ConnectRequest {
                    service: reader.text("service")?,
                    host: reader.text("host")?,
                    time: reader.text("time")?,
                    authorization: reader.text("authorization")?,
                    offer: reader.bytes("offer")?,
                }),
                kind::AUTHENTICATE => {
                    Self::Authenticate { host: reader.text("host")?, message: reader.bytes("message")? }
                }
                kind::QUERY => Self::Query,
                kind::INIT => {
                    let (task_count, _) = (reader.word("task count")?, reader.word("batch size")?);
                    let core_count = reader.word("core count")?;
                    Self::Init(Init { task_count, core_count, memory: reader.bytes("memory blob")? })
                }
                kind::CONNECT => Self::Connect(reader.queue_pair_end()?),
                kind::START => Self::Start,
                kind::STOP => Self::Stop,
                kind::SHUTDOWN => Self::Shutdown,
                _ => return Err(FrameError::Kind(kind)),
            })
        })
    }
}

impl Reply {
    pub fn encode(&self, ids: FrameIds) -> Vec<u8> {
        let answer = |request| Writer::new(request + 1, ids);
        match self {
            Self::Error { code, text } => {
                let text = &text[..text.floor_char_boundary(FRAME_MAX - HEADER_BYTES - 8)];
                Writer::new(kind::ERROR, ids).words([code.0]).bytes(text.as_bytes())
            }
            Self::Hello(reply) => {
                let hello = answer(kind::HELLO)
                    .words([VERSION, reply.features, reply.nsid, reply.is_read_only.into()])
                    .words([
                        reply.transfer_max,
                        reply.inline_max,
                        reply.task_count_max,
                        reply.core_count_max,
                    ]);
                reply.granted.iter().fold(hello, |hello, granted| {
                    let uuid: [U32; 4] = zerocopy::transmute!(granted.uuid);
                    hello
                        .words([CLAIM_MARK, granted.instance, granted.has_cache.into()])
                        .words(uuid.map(U32::get))
                })
            }
            Self::Query { size, block_size } => {
                answer(kind::QUERY).words([(size >> 32) as u32, *size as u32, *block_size])
            }
            Self::Messaging { offer } => answer(kind::MESSAGING).bytes(offer),
            Self::Authenticate { message } => answer(kind::AUTHENTICATE).bytes(message),
            Self::Init => answer(kind::INIT),
            Self::Connect(end) => answer(kind::CONNECT).queue_pair_end(end),
            Self::Start => answer(kind::START),
            Self::Stop => answer(kind::STOP),
            Self::Shutdown => answer(kind::SHUTDOWN),
        }
        .finish()
    }

    /// `frame` is all that follows the length.
    pub fn decode(frame: &[u8]) -> (FrameIds, Result<Self, FrameError>) {
        Reader::decode(frame, |kind, reader| {
            Ok(match kind.checked_sub(1) {
                None => Self::Error { code: Code(reader.word("code")?), text: reader.text("error text")? },
                Some(kind::HELLO) => {
                    reader.version()?;
                    let mut next = || reader.word("limits");
                    Self::Hello(HelloReply {
                        features: next()?,
                        nsid: next()?,
                        is_read_only: next()? & 1 != 0,
                        transfer_max: next()?,
                        inline_max: next()?,
                        task_count_max: next()?,
                        core_count_max: next()?,
                        granted: reader.claim_words::<6>().map(|[instance, flags, uuid @ ..]| Granted {
                            instance,
                            has_cache: flags & 1 != 0,
                            uuid: zerocopy::transmute!(uuid.map(U32::new)),
                        }),
                    })
                }
                Some(kind::QUERY) => {
                    let size = u64::from(reader.word("size")?) << 32 | u64::from(reader.word("size")?);
                    Self::Query { size, block_size: reader.word("block size")? }
                }
                Some(kind::MESSAGING) => Self::Messaging { offer: reader.bytes("offer")? },
                Some(kind::AUTHENTICATE) => Self::Authenticate { message: reader.bytes("message")? },
                Some(kind::INIT) => Self::Init,
                Some(kind::CONNECT) => Self::Connect(reader.queue_pair_end()?),
                Some(kind::START) => Self::Start,
                Some(kind::STOP) => Self::Stop,
                Some(kind::SHUTDOWN) => Self::Shutdown,
                Some(_) => return Err(FrameError::Kind(kind)),
            })
        })
    }
}

struct Writer(Vec<u8>);

impl Writer {
    fn new(kind: u32, ids: FrameIds) -> Self {
        Self(Vec::new()).words([0, kind, ids.message_id, ids.correlation_id])
    }

    fn words<const N: usize>(mut self, words: [u32; N]) -> Self {
        self.0.extend(words.into_iter().flat_map(u32::to_be_bytes));
        self
    }

    fn bytes(self, bytes: &[u8]) -> Self {
        let mut writer = self.words([bytes.len() as u32]);
        writer.0.extend(bytes);
        writer
    }

    fn queue_pair_end(self, end: &QueuePairEnd) -> Self {
        self.words([end.context, end.role as u32]).bytes(&end.blob)
    }

    fn finish(mut self) -> Vec<u8> {
        let length = (self.0.len() - LENGTH_BYTES) as u32;
        self.0[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
        self.0
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn decode<T>(
        frame: &'a [u8],
        payload: impl FnOnce(u32, &mut Self) -> Result<T, FrameError>,
    ) -> (FrameIds, Result<T, FrameError>) {
        let mut reader = Self(frame);
        let [Ok(kind), Ok(message_id), Ok(correlation_id)] = [(); 3].map(|()| reader.word("header")) else {
            return (FrameIds::default(), Err(FrameError::Undersized(frame.len() as u32)));
        };
        let decoded = payload(kind, &mut reader).and_then(|message| match reader.0.len() {
            0 => Ok(message),
            // A later release may add to our own requests and their replies.
            _ if kind >= kind::HELLO => Ok(message),
            left => Err(FrameError::Trailing(left)),
        });
        (FrameIds { message_id, correlation_id }, decoded)
    }

    fn word(&mut self, field: &'static str) -> Result<u32, FrameError> {
        let (word, rest) = self.0.split_first_chunk().ok_or(FrameError::Truncated(field))?;
        self.0 = rest;
        Ok(u32::from_be_bytes(*word))
    }

    fn bytes(&mut self, field: &'static str) -> Result<Vec<u8>, FrameError> {
        let length = self.word(field)? as usize;
        self.0.split_off(..length).map(<[u8]>::to_vec).ok_or(FrameError::Truncated(field))
    }

    fn text(&mut self, field: &'static str) -> Result<String, FrameError> {
        String::from_utf8(self.bytes(field)?).map_err(|_| FrameError::Text(field))
    }

    fn claim_words<const N: usize>(&mut self) -> Option<[u32; N]> {
        let (words, _) =
            <[U32; N]>::read_from_prefix(self.0.strip_prefix(&CLAIM_MARK.to_be_bytes())?).ok()?;
        Some(words.map(U32::get))
    }

    fn queue_pair_end(&mut self) -> Result<QueuePairEnd, FrameError> {
        let context = self.word("context index")?;
        let role = match self.word("role")? {
            0 => Role::Data,
            1 => Role::Control,
            other => return Err(FrameError::Role(other)),
        };
        Ok(QueuePairEnd { context, role, blob: self.bytes("connection blob")? })
    }

    fn version(&mut self) -> Result<(), FrameError> {
        match self.word("version")? {
            VERSION => Ok(()),
            other => Err(FrameError::Version(other)),
        }
    }
}
