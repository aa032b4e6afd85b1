//! What `--verify` writes in a block: a header, and a body in which every word depends on that header.

use zerocopy::transmute;

const MAGIC: u64 = u64::from_le_bytes(*b"ROCEWELL");
/// A read's buffer is filled with this first, so that bytes which never arrived show.
pub const POISON: u8 = 0xa5;
const POISON_WORD: u64 = u64::from_le_bytes([POISON; 8]);
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

const LINE_BYTES: usize = 64;
type Line = [u64; LINE_BYTES / 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub lba: u64,
    /// When the run began, in nanoseconds since 1970: a later run has a larger one.
    pub run: u64,
    /// Counts this run's writes to the block.
    pub generation: u64,
    /// Every block before this one had been written by this run, and acknowledged.
    pub settled: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Stamped(Stamp),
    Zeros,
    /// Neither zeros nor the start of a stamp.
    Foreign,
    /// Still poison, at this offset.
    Unmoved(usize),
    /// Starts like a stamp, and departs from it at this offset.
    Damaged(usize),
}

impl Stamp {
    pub fn write(self, block: &mut [u8]) {
        let seed = self.seed();
        for (index, line) in block.as_chunks_mut::<LINE_BYTES>().0.iter_mut().enumerate() {
            *line = transmute!(self.line(seed, index));
        }
    }

    #[inline]
    fn line(self, seed: u64, index: usize) -> Line {
        if index == 0 { self.header(seed) } else { body(seed, index) }
    }

    fn seed(self) -> u64 {
        [self.lba, self.run, self.generation, self.settled].into_iter().fold(MAGIC, |seed, word| {
            let product = u128::from(seed ^ word) * u128::from(GOLDEN);
            product as u64 ^ (product >> 64) as u64
        })
    }

    fn header(self, seed: u64) -> Line {
        let [.., a, b, c] = body(seed, 0);
        [MAGIC, self.lba, self.run, self.generation, self.settled, a, b, c].map(u64::to_le)
    }
}

#[inline]
fn body(seed: u64, index: usize) -> Line {
    let first = seed.wrapping_add((index as u64 * 8).wrapping_mul(GOLDEN));
    std::array::from_fn(|word| first.wrapping_add((word as u64).wrapping_mul(GOLDEN)).to_le())
}

impl Content {
    pub fn of(block: &[u8]) -> Self {
        let lines = block.as_chunks::<LINE_BYTES>().0;
        let header: Line = transmute!(lines[0]);
        let [magic, lba, run, generation, settled, ..] = header.map(u64::from_le);
        let poison = || words(block).position(|word| word == POISON_WORD).map(|word| Self::Unmoved(word * 8));
        if magic != MAGIC {
            let zeros = words(block).fold(0, |bits, word| bits | word) == 0;
            return if zeros { Self::Zeros } else { poison().unwrap_or(Self::Foreign) };
        }
        let stamp = Stamp { lba, run, generation, settled };
        let seed = stamp.seed();
        for (index, line) in lines.iter().enumerate() {
            let (found, expected): (Line, Line) = (transmute!(*line), stamp.line(seed, index));
            if found != expected {
                let word =
                    found.iter().zip(expected).take_while(|&(&found, expected)| found == expected).count();
                return poison().unwrap_or(Self::Damaged(index * LINE_BYTES + word * 8));
            }
        }
        Self::Stamped(stamp)
    }
}

fn words(block: &[u8]) -> impl Iterator<Item = u64> {
    block.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word))
}
