//! A client for each protocol. An error means a new connection; wrong data fails the test.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use arrow_ipc::writer::StreamWriter;
use rocewell::arrow::{Bodies, Stream};
use rocewell::block::{self, Disk};
use rocewell::object::{self, Bucket};
use rocewell::rpc::{Call, Node};
use rocewell::{ErrorKind, Memory, messaging};

use crate::expected::Expected;
use support::s3::*;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const WAYS: [&str; 3] = ["direct", "rdma", "tcp"];
const BACKENDS: [&str; 2] = ["ram", "file"];
pub const BLOCKS: usize = 2048;
const KEYS: usize = 16;
const OBJECT_BYTES_MAX: usize = 2 << 20;

/// How often the supervisor has been killed, which RAM volumes do not outlive.
pub static RAM_LOSSES: AtomicU64 = AtomicU64::new(0);

pub type Outcome = Result<(), Box<dyn std::error::Error>>;
pub type Clients<'a> = Vec<(String, Box<dyn Client + 'a>)>;

pub trait Client: Send {
    fn work(&mut self) -> Outcome;
    fn audit_and_leave(&mut self) -> Outcome;
    fn verified(&self) -> u64;

    /// What it has written, if it writes.
    fn expected(&mut self) -> &mut [Expected] {
        &mut []
    }
}

/// A volume and an export for each block client.
pub fn volumes() -> String {
    let table = |way, backend| {
        let (name, bytes) = (format!("{way}-{backend}"), BLOCKS * BLOCK);
        let path = if backend == "file" { format!("path = '{name}.img'") } else { String::new() };
        format!(
            "[[volume]]\nname = '{name}'\nbackend = '{backend}'\nsize = {bytes}\n{path}\n\
             [[export]]\nname = '{name}'\nvolumes = ['{name}']\nhosts = 'any'\n"
        )
    };
    WAYS.iter().flat_map(|way| BACKENDS.map(|backend| table(way, backend))).collect()
}

pub fn all<'a>(site: &Site) -> Clients<'a> {
    let mut clients = Clients::new();
    let (direct, memory) = (site.address(4430), || Memory::new(32 << 20).unwrap());
    for (way, backend) in WAYS.iter().flat_map(|way| BACKENDS.map(|backend| (*way, backend))) {
        let name = format!("{way}-{backend}");
        let url = if way == "direct" { format!("direct://{direct}/{name}") } else { site.url(way, &name) };
        let blocks = Blocks::new(url, vec![Expected::default(); BLOCKS]);
        clients.push((name, Box::new(Blocks { is_ram: backend == "ram", ..blocks })));
    }
    for way in ["rdma", "http"] {
        let (url, expected) = (bucket_url(site, way), vec![Expected::default(); KEYS]);
        clients.push((
            format!("s3-{way}"),
            Box::new(Objects { url, way, memory: memory(), bucket: None, expected, verified: 0 }),
        ));
    }
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values((0..20_000).map(|_| fastrand::i64(..))));
    let batch = RecordBatch::try_from_iter([("n", column)]).unwrap();
    let mut table = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    (0..Tables::BATCHES).for_each(|_| table.write(&batch).unwrap());
    api(site, "writer").put("table", &table.into_inner().unwrap());
    let url = format!("arrow://{direct}/models/table");
    clients.push(("arrow".into(), Box::new(Tables { url, batch, memory: memory(), verified: 0 })));
    clients.push((
        "rpc".into(),
        Box::new(Echoes { address: direct, memory: memory(), node: None, verified: 0 }),
    ));
    clients
}

fn block(stamp: u64, index: usize) -> Vec<u8> {
    [stamp, stamp.wrapping_mul(index as u64 + 2)].map(u64::to_le_bytes).as_flattened().repeat(BLOCK / 16)
}

pub struct Blocks {
    url: String,
    is_ram: bool,
    disk: Option<Disk>,
    /// [`RAM_LOSSES`] before the last connection was made.
    losses: u64,
    expected: Vec<Expected>,
    verified: u64,
}

impl Blocks {
    pub fn new(url: String, expected: Vec<Expected>) -> Self {
        Self { url, is_ram: false, disk: None, losses: 0, expected, verified: 0 }
    }

    pub fn disconnect(&mut self) {
        self.disk = None;
    }

    fn disk(&mut self) -> Result<Disk, rocewell::Error> {
        if let Some(disk) = self.disk.take() {
            return Ok(disk);
        }
        let before = RAM_LOSSES.load(Ordering::SeqCst);
        let disk = Disk::open_with(&self.url, &block::Options::new().timeout(CLIENT_TIMEOUT))?;
        if std::mem::replace(&mut self.losses, before) != RAM_LOSSES.load(Ordering::SeqCst) && self.is_ram {
            self.expected.iter_mut().for_each(|cell| cell.may_be_blank = true);
        }
        Ok(disk)
    }

    fn verify(&mut self, disk: &mut Disk, first: usize, count: usize) -> Outcome {
        let mut found = vec![0xa5; count * BLOCK];
        disk.read_at(&mut found, (first * BLOCK) as u64)?;
        for (index, found) in (first..).zip(found.chunks(BLOCK)) {
            self.expected[index].check(found, |stamp| block(stamp, index));
        }
        self.verified += count as u64;
        Ok(())
    }
}

impl Client for Blocks {
    fn work(&mut self) -> Outcome {
        let (mut disk, count) = (self.disk()?, 1 << fastrand::u8(0..7));
        let first = fastrand::usize(..=BLOCKS - count);
        match fastrand::u8(0..50) {
            0 => disk.flush()?,
            // Mostly reads, so that a lost write is seen before another covers it.
            1..35 => self.verify(&mut disk, first, count)?,
            _ => {
                let stamp = fastrand::u64(1..);
                let data = Vec::from_iter((first..first + count).map(|index| block(stamp, index))).concat();
                let outcome = disk.write_at(&data, (first * BLOCK) as u64);
                self.expected[first..][..count]
                    .iter_mut()
                    .for_each(|cell| cell.record(stamp, outcome.is_ok()));
                outcome?;
            }
        }
        self.disk = Some(disk);
        Ok(())
    }

    fn audit_and_leave(&mut self) -> Outcome {
        let mut disk = self.disk()?;
        self.verify(&mut disk, 0, BLOCKS)?;
        Ok(disk.close()?)
    }

    fn expected(&mut self) -> &mut [Expected] {
        &mut self.expected
    }

    fn verified(&self) -> u64 {
        self.verified
    }
}

/// Its length follows from its stamp.
fn body(stamp: u64) -> Vec<u8> {
    let bytes = if stamp == 0 { 0 } else { 8 + ((stamp as usize % (OBJECT_BYTES_MAX - 8)) >> (stamp >> 60)) };
    stamp.to_le_bytes().repeat(bytes / 8)
}

struct Objects {
    url: String,
    way: &'static str,
    memory: Memory,
    bucket: Option<Bucket>,
    expected: Vec<Expected>,
    verified: u64,
}

impl Objects {
    fn bucket(&mut self) -> Result<Bucket, rocewell::Error> {
        let options =
            object::Options::new("writer", SECRET).timeout(CLIENT_TIMEOUT).require_rdma(self.way == "rdma");
        self.bucket.take().map_or_else(|| Bucket::open(&self.url, &self.memory, &options), Ok)
    }

    fn verify(&mut self, bucket: &Bucket, index: usize) -> Outcome {
        let mut buffer = self.memory.buffer(OBJECT_BYTES_MAX).unwrap();
        let length = match bucket.get(&format!("{}/{index}", self.way), 0, &mut buffer) {
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            got => got?.bytes,
        };
        self.expected[index].check(&buffer[..length], body);
        self.verified += 1;
        Ok(())
    }
}

impl Client for Objects {
    fn work(&mut self) -> Outcome {
        let (bucket, index) = (self.bucket()?, fastrand::usize(..KEYS));
        let key = format!("{}/{index}", self.way);
        match fastrand::u8(0..30) {
            0 => {
                let outcome = bucket.delete(&key);
                self.expected[index].record(0, outcome.is_ok());
                outcome?;
            }
            1..20 => self.verify(&bucket, index)?,
            _ => {
                let (stamp, mut buffer) = (fastrand::u64(1..), self.memory.buffer(OBJECT_BYTES_MAX).unwrap());
                let data = body(stamp);
                buffer[..data.len()].copy_from_slice(&data);
                let outcome = bucket.put(&key, &buffer, data.len());
                self.expected[index].record(stamp, outcome.is_ok());
                outcome?;
            }
        }
        self.bucket = Some(bucket);
        Ok(())
    }

    fn audit_and_leave(&mut self) -> Outcome {
        let bucket = self.bucket()?;
        (0..KEYS).try_for_each(|index| self.verify(&bucket, index))
    }

    fn expected(&mut self) -> &mut [Expected] {
        &mut self.expected
    }

    fn verified(&self) -> u64 {
        self.verified
    }
}

struct Tables {
    url: String,
    batch: RecordBatch,
    memory: Memory,
    verified: u64,
}

impl Tables {
    const BATCHES: usize = 10;
}

impl Client for Tables {
    fn work(&mut self) -> Outcome {
        let options = object::Options::new("reader", SECRET).timeout(CLIENT_TIMEOUT);
        let bodies = if fastrand::bool() { Bodies::Inline } else { Bodies::Lent };
        let mut count = 0;
        for batch in Stream::open(&self.url, &self.memory, &options, bodies)?.into_batches()? {
            assert!(batch? == self.batch);
            count += 1;
        }
        assert_eq!(count, Self::BATCHES, "a stream that was cut short ended as if it were whole");
        self.verified += 1;
        Ok(())
    }

    fn audit_and_leave(&mut self) -> Outcome {
        self.work()
    }

    fn verified(&self) -> u64 {
        self.verified
    }
}

struct Echoes {
    address: std::net::SocketAddr,
    memory: Memory,
    node: Option<Node>,
    verified: u64,
}

impl Client for Echoes {
    fn work(&mut self) -> Outcome {
        let dial = || {
            let mut node = Node::open(
                self.address.ip(),
                &self.memory,
                &messaging::Options::new().timeout(CLIENT_TIMEOUT),
            )?;
            node.set_peers(1);
            node.dial(0, &format!("rpc://{}", self.address)).map(|()| node)
        };
        let mut node = self.node.take().map_or_else(dial, Ok)?;
        let requests =
            Vec::from_iter((0..8).map(|_| random(fastrand::usize(..100_000) >> fastrand::u8(0..12))));
        (0..).zip(&requests).for_each(|(tag, request)| node.call(0, Call::new(&request[..]).tag(tag)));
        let mut completions = Vec::new();
        wait_for("every call to complete", || {
            node.progress(&mut completions, Duration::from_secs(1));
            (completions.len() == requests.len()).then_some(())
        });
        for completion in completions {
            assert!(completion.result?[..] == requests[completion.tag as usize]);
            self.verified += 1;
        }
        self.node = Some(node);
        Ok(())
    }

    fn audit_and_leave(&mut self) -> Outcome {
        self.work().map(|()| self.node = None)
    }

    fn verified(&self) -> u64 {
        self.verified
    }
}
