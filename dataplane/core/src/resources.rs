//! What all the poll groups of a core share: volumes and buffers.

use std::borrow::{Borrow, BorrowMut};

use rocewell_engine::{Buffer, Buffers, Counters, Mapping, Span, Time, counter_set};
use rocewell_volume::{CLUSTERS_MAX, Loan, VolumeId, Volumes};

use crate::limits::{ADMIN_BUFFERS, CLASSES, IO_BUFFERS, REVIEW, SPILL_BUFFERS};
use crate::quota::{Account, Counts, HeldCounts, Usage};

counter_set! {
    /// What a core has lent out, as of its last sweep or the last connection to end.
    pub enum PoolGauge {
        /// Staging buffers that commands hold.
        Buffers = "buffers_in_use",
        /// Ranges of RAM volumes that are being sent.
        Loans = "loans_in_use",
    }
}

/// Memory that a command has the use of. It goes back through [`Resources::release`].
#[derive(Debug, Default)]
#[must_use]
pub enum Held {
    #[default]
    Nothing,
    Loan(Loan),
    /// With its host's place in the core's counts.
    Io(Buffer, VolumeId, u16),
    Admin(Buffer),
    /// A copy of one of those. For an I/O buffer's, with its controller's place in the core's counts.
    Spilled(Buffer, Option<u16>),
}

/// How pressing a command's need of a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Ordinary,
    /// It will hold the buffer until its partner has one too, so it must leave one.
    FirstOfPair,
    /// Its partner holds a buffer already, and only this lets go of it.
    SecondOfPair,
}

/// How much others need some memory that a queue holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    None,
    /// Another controller has fewer buffers than it could use, or a request waits for other blocks of the volume.
    Slowed,
    /// Somebody can do nothing without it.
    Blocked,
}

/// When buffers of one kind were last refused.
#[derive(Clone, Copy, Default)]
struct Refusals {
    /// To a controller, and before that to another.
    latest: [(Time, u64); 2],
    to_a_host_with_none: Time,
}

pub struct Resources {
    pub volumes: Volumes,
    /// When the present pass began.
    pub now: Time,
    io_buffers: Buffers,
    admin_buffers: Buffers,
    /// All the volumes of a Ceph cluster count as one, whose place is counted from the end.
    held_by_volume: Vec<Counts>,
    held_by_host: HeldCounts<u64>,
    spill_buffers: Buffers,
    /// `None` if it could not be mapped. There are then no such buffers.
    spill_memory: Option<Mapping>,
    /// I/O buffers, by controller.
    spilled: HeldCounts<u64>,
    /// For each size, and last for admin buffers.
    refusals: [Refusals; CLASSES + 1],
    /// Changes whenever something that a command may be waiting for has been freed.
    pub(crate) releases: u64,
    gauges: Counters<PoolGauge>,
}

impl Resources {
    pub const ARENA_BYTES: usize = Buffers::bytes_for(&IO_BUFFERS) + Buffers::bytes_for(&ADMIN_BUFFERS);
    /// Beside the arena, and in use only while hosts that have stalled would keep others waiting.
    pub const SPILL_BYTES: usize = Buffers::bytes_for(&SPILL_BUFFERS);

    /// Takes [`Self::ARENA_BYTES`] from the front of `arena`. Volume ids stay below `volumes_max`.
    pub fn new(volumes: Volumes, arena: &mut Span, volumes_max: usize, gauges: Counters<PoolGauge>) -> Self {
        let holders_max = IO_BUFFERS.iter().chain(&SPILL_BUFFERS).map(|class| class.count).sum();
        let spill_memory = Mapping::anonymous(Self::SPILL_BYTES).ok();
        let (mut spill_span, spill_classes) = spill_memory
            .as_ref()
            .map_or((Span::EMPTY, &[][..]), |memory| (memory.span(), &SPILL_BUFFERS[..]));
        Self {
            volumes,
            now: Time(0),
            io_buffers: Buffers::new(arena, &IO_BUFFERS),
            admin_buffers: Buffers::new(arena, &ADMIN_BUFFERS),
            held_by_volume: vec![[0; CLASSES]; volumes_max + CLUSTERS_MAX],
            held_by_host: HeldCounts(Vec::with_capacity(holders_max)),
            spill_buffers: Buffers::new(&mut spill_span, spill_classes),
            spill_memory,
            spilled: HeldCounts(Vec::with_capacity(holders_max)),
            refusals: Default::default(),
            releases: 0,
            gauges,
        }
    }

    pub fn publish_pools(&self) {
        let pools = [&self.io_buffers, &self.admin_buffers, &self.spill_buffers];
        self.gauges.set(PoolGauge::Buffers, pools.into_iter().map(Buffers::in_use).sum::<usize>() as u64);
        self.gauges.set(PoolGauge::Loans, self.volumes.loans());
    }

    #[inline(always)]
    pub fn take_io(&mut self, account: &mut Account, id: VolumeId, size: u32, need: Need) -> Option<Held> {
        let class = self.io_buffers.class_for(size as usize)?;
        let last = self.held_by_volume.len() as u16 - 1;
        let volume = self.volumes.cluster_of(id).map_or(id, |cluster| VolumeId(last - cluster));
        let controller = account.holder.controller;
        // To their own controller, spilled buffers count as still taken, or a dead host would take ever more.
        let spilled = self.spilled.find(controller).map_or(0, |place| self.spilled.at(place)[class].into());
        let host = self.held_by_host.place(account.holder.host, account.host_place);
        account.host_place = host;
        let by_queue = &mut account.counts(volume)[class];
        let by_volume = &mut self.held_by_volume[usize::from(volume.0)][class];
        let by_host = &mut self.held_by_host.at(host)[class];
        let usage = Usage {
            free: self.io_buffers.free_in(class).saturating_sub(spilled),
            by_queue: usize::from(*by_queue),
            by_volume: usize::from(*by_volume) + spilled,
            by_host: usize::from(*by_host) + spilled,
        };
        let allowed = match need {
            Need::Ordinary => usage.allows_one_more(),
            Need::FirstOfPair => usage.allows_one_more() && usage.free > 1,
            Need::SecondOfPair => true,
        };
        let Some(buffer) = allowed.then(|| self.io_buffers.take(class)).flatten() else {
            if spilled == 0 {
                self.note_refusal(class, controller, usage.by_host == 0);
            }
            return None;
        };
        *by_queue += 1;
        *by_volume += 1;
        *by_host += 1;
        Some(Held::Io(buffer, volume, host))
    }

    pub fn take_admin(&mut self, account: &mut Account, size: u32) -> Option<Held> {
        let class = self.admin_buffers.class_for(size as usize).filter(|_| !account.admin)?;
        let buffer = self.admin_buffers.take(class);
        account.admin = buffer.is_some();
        if buffer.is_none() {
            self.note_refusal(CLASSES, account.holder.controller, true);
        }
        buffer.map(Held::Admin)
    }

    #[cold]
    fn note_refusal(&mut self, class: usize, controller: u64, has_none: bool) {
        let (Refusals { latest: [last, other], to_a_host_with_none }, now) =
            (&mut self.refusals[class], self.now);
        if last.1 != controller {
            *other = *last;
        }
        *last = (now, controller);
        if has_none {
            *to_a_host_with_none = now;
        }
    }

    pub fn demand_for(
        &mut self,
        account: &Account,
        held: &Held,
        last_volume: &mut Option<(VolumeId, bool)>,
    ) -> Demand {
        let class = match held {
            Held::Nothing | Held::Spilled(..) => return Demand::None,
            // Any waiter is worth a spill, or one that needs many stripes would wait a review for each.
            Held::Loan(loan) => {
                let (id, known) = (loan.volume(), last_volume.filter(|(id, _)| *id == loan.volume()));
                let (_, has_waiters) =
                    last_volume.insert(known.unwrap_or_else(|| (id, self.volumes.has_waiters(id))));
                return match *has_waiters {
                    false => Demand::None,
                    true if self.volumes.is_wanted(loan) => Demand::Blocked,
                    true => Demand::Slowed,
                };
            }
            Held::Io(buffer, ..) => buffer.class(),
            Held::Admin(_) => CLASSES,
        };
        // Those who wait then try again, so the next review knows whether they still do.
        self.releases += 1;
        let (refusals, is_recent) = (self.refusals[class], |at: Time| self.now < at + 2 * REVIEW);
        if is_recent(refusals.to_a_host_with_none) {
            Demand::Blocked
        } else if refusals.latest.iter().any(|&(at, who)| who != account.holder.controller && is_recent(at)) {
            Demand::Slowed
        } else {
            Demand::None
        }
    }

    /// Replaces `held` by a copy, and releases it. The caller must point all that used it at the copy before the
    /// pass goes on. False if there is no room.
    #[cold]
    pub fn spill(&mut self, account: &mut Account, held: &mut Held) -> bool {
        let (span, pool) = (held.span(), &mut self.spill_buffers);
        let Some(buffer) = pool.class_for(span.len()).and_then(|class| pool.take(class)) else {
            return false;
        };
        buffer.span().first(span.len()).copy_from(span);
        let place = self.spilled.place(account.holder.controller, 0);
        let counted = matches!(held, Held::Io(..)).then_some(place);
        self.spilled.at(place)[buffer.class()] += u16::from(counted.is_some());
        self.release_from(account, std::mem::replace(held, Held::Spilled(buffer, counted)));
        true
    }

    #[cold]
    fn give_back_spilled(&mut self, buffer: Buffer, controller: Option<u16>) {
        if let Some(place) = controller {
            self.spilled.at(place)[buffer.class()] -= 1;
        }
        self.spill_buffers.give_back(buffer);
        if self.spill_buffers.in_use() == 0 {
            self.spilled.0.clear();
            self.spill_memory.iter().for_each(Mapping::wipe);
        }
    }

    /// Gives back what a live queue held.
    #[inline(always)]
    pub fn release_from(&mut self, account: &mut Account, held: Held) {
        match &held {
            Held::Nothing | Held::Loan(_) | Held::Spilled(..) => {}
            Held::Io(buffer, volume, _) => account.counts(*volume)[buffer.class()] -= 1,
            Held::Admin(_) => account.admin = false,
        }
        self.release(held);
    }

    #[inline(always)]
    pub fn release(&mut self, held: Held) {
        match held {
            Held::Nothing => return,
            Held::Loan(loan) => return self.volumes.give_back(loan),
            Held::Io(buffer, volume, host) => {
                self.held_by_host.at(host)[buffer.class()] -= 1;
                self.held_by_volume[usize::from(volume.0)][buffer.class()] -= 1;
                self.io_buffers.give_back(buffer);
            }
            Held::Admin(buffer) => self.admin_buffers.give_back(buffer),
            Held::Spilled(buffer, controller) => self.give_back_spilled(buffer, controller),
        }
        self.releases += 1;
    }
}

impl Held {
    #[inline]
    pub fn span(&self) -> Span {
        match self {
            Self::Nothing => Span::EMPTY,
            Self::Loan(loan) => loan.span(),
            Self::Io(buffer, ..) | Self::Admin(buffer) | Self::Spilled(buffer, _) => buffer.span(),
        }
    }

    /// How much of a RAM volume it keeps from writers, or did before it was spilled.
    #[inline]
    pub fn lent_bytes(&self) -> usize {
        if matches!(self, Self::Loan(_) | Self::Spilled(_, None)) { self.span().len() } else { 0 }
    }
}

impl Borrow<Volumes> for Resources {
    fn borrow(&self) -> &Volumes {
        &self.volumes
    }
}

impl BorrowMut<Volumes> for Resources {
    fn borrow_mut(&mut self) -> &mut Volumes {
        &mut self.volumes
    }
}

#[cfg(test)]
mod tests {
    use rocewell_engine::Hugepages;
    use rocewell_volume::{Operation, Owner, Request, Submitted, Volume};

    use super::*;
    use crate::Holder;
    use crate::limits::BUFFER_BYTES_MAX;

    const TRANSFER_MAX: u32 = BUFFER_BYTES_MAX as u32;

    fn resources() -> (Resources, Mapping) {
        let (arena, volumes) =
            (Mapping::anonymous(Resources::ARENA_BYTES).unwrap(), Volumes::new(0, &[], &[]));
        (Resources::new(volumes.unwrap(), &mut arena.span(), 8, Counters::unlisted()), arena)
    }

    fn queue_of(host: u16) -> Account {
        let mut account = Account::new(0);
        account.holder = Holder::new(host, host);
        account
    }

    fn take_all(resources: &mut Resources, account: &mut Account, volume: u16) -> Vec<Held> {
        std::iter::from_fn(|| resources.take_io(account, VolumeId(volume), TRANSFER_MAX, Need::Ordinary))
            .collect()
    }

    /// How many buffers 16 more queues of this host get.
    fn greed(resources: &mut Resources, host: u16, volume: u16) -> usize {
        (0..16).map(|_| take_all(resources, &mut queue_of(host), volume).len()).sum()
    }

    #[test]
    fn neither_a_slow_queue_nor_stalled_volumes_take_every_buffer() {
        let ((mut resources, _arena), mut first) = (resources(), queue_of(0));
        let held = take_all(&mut resources, &mut first, 0);
        assert_eq!(held.len(), 6, "a third, rounded up");
        assert_eq!(greed(&mut resources, 0, 0), 6, "three quarters in all");
        assert!(!take_all(&mut resources, &mut first, 1).is_empty(), "the same queue, another volume");
        for (host, volume) in (1..9).flat_map(|host| [(host, 0), (host + 10, 1)]) {
            greed(&mut resources, host, volume);
        }
        assert_eq!(greed(&mut resources, 20, 2), 1, "two stalled volumes leave one");

        held.into_iter().for_each(|buffer| resources.release_from(&mut first, buffer));
        assert_ne!(greed(&mut resources, 0, 0), 0);
    }

    #[test]
    fn a_loan_blocks_only_a_request_that_waits_for_its_own_blocks() {
        let ((mut resources, arena), volume) = (resources(), VolumeId(0));
        let ram = Volume::create_ram(4 << 20, 512, false, Hugepages::Off).unwrap();
        resources.volumes.add(volume, ram.into(), Counters::unlisted()).unwrap();
        let loans =
            [0, 1 << 20].map(|offset| Held::Loan(resources.volumes.lend(volume, offset, 512).unwrap()));
        let demands = |resources: &mut Resources| {
            let mut last_volume = None;
            loans.each_ref().map(|held| resources.demand_for(&queue_of(0), held, &mut last_volume))
        };
        assert_eq!(demands(&mut resources), [Demand::None; 2]);
        let operation = Operation::Write { from: arena.span().first(512), durable: false };
        let write = Request { volume, offset: 0, length: 512, operation, owner: Owner(0), tag: 0 };
        assert_eq!(resources.volumes.submit(write), Submitted::Pending);
        assert_eq!(demands(&mut resources), [Demand::Blocked, Demand::Slowed]);
        loans.into_iter().for_each(|held| resources.release(held));
    }

    #[test]
    fn stalled_hosts_leave_a_buffer_for_another() {
        let (mut two_hosts, _arena) = resources();
        assert_eq!([0, 1, 2].map(|host| greed(&mut two_hosts, host, 0)), [12, 1, 1]);
        let (mut many_volumes, _arena) = resources();
        assert_eq!((0..8).map(|volume| greed(&mut many_volumes, 0, volume)).sum::<usize>(), 14);
        assert_eq!(greed(&mut many_volumes, 1, 0), 1);
    }

    #[test]
    fn spilled_buffers_are_free_for_all_but_their_own_controller() {
        let ((mut resources, _arena), mut queues) = (resources(), [0; 16].map(queue_of));
        let mut spilled = Vec::new();
        for queue in &mut queues {
            for mut held in take_all(&mut resources, queue, 0) {
                held.span().fill(7);
                assert!(resources.spill(queue, &mut held));
                assert_eq!(held.span().read::<u8>(TRANSFER_MAX as usize - 1), 7);
                spilled.push(held);
            }
        }
        assert_eq!([spilled.len(), greed(&mut resources, 1, 0)], [12, 12]);
        spilled.into_iter().for_each(|held| resources.release(held));
        assert_eq!(greed(&mut resources, 0, 0), 1);
    }
}
