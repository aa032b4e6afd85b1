//! Every write that the hosts made, and from that what a read may return.
//!
//! A read may return a write unless another, which surely took effect, lies wholly between the two.

use std::ops::Range;

use rocewell_engine::Span;
use support::reservations::HostId;

use crate::referee::{Period, Referee};

pub const SECTOR: usize = 512;
pub const BLOCK: usize = 4096;
/// Few, so that commands often collide.
pub const BLOCKS: usize = 64;
pub const RAM: u32 = 1;
pub const FILE: u32 = 2;

/// Puts what the hosts see in order.
pub type Moment = u64;
/// One controller of one host.
pub type Owner = u64;
/// Which write each block of each namespace holds.
pub type Stamps = [[u64; BLOCKS]; 2];

#[derive(Clone, Debug)]
pub struct Extent {
    pub nsid: u32,
    pub blocks: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct WriteId(usize);

#[derive(Debug)]
struct Write {
    host: HostId,
    extent: Extent,
    /// Zero for zeroes.
    stamp: u64,
    began: Moment,
    /// From then on it cannot take effect.
    ended: Moment,
    has_succeeded: bool,
    is_durable: bool,
    has_met_power_cut: bool,
}

pub struct History {
    /// If not, a write is durable as soon as it has succeeded.
    expects_cache: bool,
    moment: Moment,
    writes: Vec<Write>,
    abandoned: Vec<(Owner, WriteId)>,
    /// For `RAM` and `FILE`, as are those below.
    pub referees: [Referee; 2],
    /// What the blocks held when they were last looked at, and when that was.
    stamps: Stamps,
    looked: (Moment, [Period; 2]),
}

fn content(stamp: u64, block: usize) -> Vec<u8> {
    let place = if stamp == 0 { 0 } else { block as u64 };
    [stamp.to_le_bytes(), place.to_le_bytes()].as_flattened().repeat(BLOCK / 16)
}

impl History {
    pub fn new(expects_cache: bool) -> Self {
        let (moment, writes, abandoned, looked) = Default::default();
        let (referees, stamps) = ([Referee::new(), Referee::new()], [[0; BLOCKS]; 2]);
        let mut history = Self { expects_cache, moment, writes, abandoned, referees, stamps, looked };
        for nsid in [RAM, FILE] {
            let id =
                history.begin_write(HostId::default(), Extent { nsid, blocks: 0..BLOCKS }, Span::EMPTY, true);
            history.end_write(id, true);
        }
        history
    }

    pub fn tick(&mut self) -> Moment {
        self.moment += 1;
        self.moment
    }

    /// Fills `data`. Without any, it is a write of zeroes.
    pub fn begin_write(&mut self, host: HostId, extent: Extent, data: Span, is_durable: bool) -> WriteId {
        let (began, is_durable) = (self.tick(), is_durable || !self.expects_cache);
        let stamp = if data.is_empty() { 0 } else { began };
        for (index, block) in extent.blocks.clone().enumerate().filter(|_| stamp != 0) {
            data.write(index * BLOCK, &content(stamp, block)[..]);
        }
        let (ended, has_succeeded, has_met_power_cut) = (Moment::MAX, false, false);
        self.writes.push(Write {
            host,
            extent,
            stamp,
            began,
            ended,
            has_succeeded,
            is_durable,
            has_met_power_cut,
        });
        WriteId(self.writes.len() - 1)
    }

    pub fn end_write(&mut self, id: WriteId, has_succeeded: bool) {
        (self.writes[id.0].ended, self.writes[id.0].has_succeeded) = (self.tick(), has_succeeded);
    }

    /// No part of it may ever be seen.
    pub fn refuse_write(&mut self, id: WriteId) {
        self.writes[id.0].ended = 0;
    }

    pub fn referee(&mut self, nsid: u32) -> &mut Referee {
        &mut self.referees[(nsid - RAM) as usize]
    }

    pub fn has_entered_a_period(&self) -> bool {
        self.looked.1 != self.referees.each_ref().map(Referee::period)
    }

    /// Whatever has landed since the last look is from a host that could write in the period of that look.
    pub fn check_landings(&mut self, stamps: Stamps) {
        let (since, periods) = self.looked;
        for (index, nsid) in [RAM, FILE].into_iter().enumerate() {
            for block in (0..BLOCKS).filter(|block| stamps[index][*block] != self.stamps[index][*block]) {
                let stamp = stamps[index][block];
                let here = |write: &&Write| write.extent.nsid == nsid && write.extent.blocks.contains(&block);
                let mut sources =
                    self.writes.iter().filter(here).filter(|it| it.stamp == stamp && it.ended > since);
                assert!(
                    sources
                        .any(|write| self.referees[index]
                            .ever([periods[index]], |it| it.may_write(write.host))),
                    "a fenced write landed: block {block} of namespace {nsid} has stamp {stamp}"
                );
            }
        }
        self.accept_landings(stamps);
    }

    pub fn accept_landings(&mut self, stamps: Stamps) {
        self.stamps = stamps;
        self.looked.1 = self.referees.each_ref().map(Referee::period);
        self.looked.0 = self.moment;
    }

    /// It may still land, until [`Self::fence`].
    pub fn abandon(&mut self, owner: Owner, id: WriteId) {
        self.abandoned.push((owner, id));
    }

    /// The target says that nothing more of these owners' will reach a volume.
    pub fn fence(&mut self, is_gone: impl Fn(Owner) -> bool) {
        let fenced: Vec<_> = self.abandoned.extract_if(.., |(owner, _)| is_gone(*owner)).collect();
        fenced.into_iter().for_each(|(_, id)| self.end_write(id, false));
        self.referees.iter_mut().for_each(|referee| referee.orphan(&is_gone));
    }

    pub fn flushed(&mut self, nsid: u32, began: Moment) {
        for write in self.writes.iter_mut().filter(|write| write.extent.nsid == nsid && write.ended < began) {
            write.is_durable |= !write.has_met_power_cut;
        }
    }

    pub fn lose_power(&mut self) {
        self.writes.iter_mut().for_each(|write| write.has_met_power_cut = write.extent.nsid == FILE);
    }

    pub fn check_read(&self, extent: &Extent, began: Moment, data: Span) {
        for (index, block) in extent.blocks.clone().enumerate() {
            let (nsid, stamp) = (extent.nsid, data.read::<u64>(index * BLOCK));
            let is_whole = data.slice(index * BLOCK, BLOCK).to_vec() == content(stamp, block);
            assert!(is_whole, "block {block} of namespace {nsid} is torn, or is another's");
            let here = |write: &&Write| write.extent.nsid == nsid && write.extent.blocks.contains(&block);
            let is_sure =
                |write: &&Write| write.has_succeeded && (write.is_durable || !write.has_met_power_cut);
            let before = self.writes.iter().filter(here).filter(is_sure).filter(|write| write.ended < began);
            let last = before.max_by_key(|write| write.began).unwrap();
            assert!(
                self.writes.iter().filter(here).any(|write| write.stamp == stamp && write.ended > last.began),
                "block {block} of namespace {nsid} has stamp {stamp}, so this write was lost: {last:?}"
            );
        }
    }
}
