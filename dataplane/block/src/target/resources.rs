//! What all the ports of a core share: volumes, staging buffers, and the rule for sharing those.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rocewell_engine::{Buffer, Buffers, Context, Counters, Rest, Span, Time, counter_set};
use rocewell_volume::{CLUSTERS_MAX, Loan, VolumeId, Volumes};

use super::limits::{ADMIN_BUFFERS, CLASSES, IO_BUFFERS, QUEUE_ENTRIES_MAX};
use super::stopwatch::Stopwatch;
use super::{Key, Report};

counter_set! {
    pub enum TargetCounter {
        /// Counted when they are answered.
        Commands = "commands",
        FailedCommands = "failed_commands",
        /// Commands that waited for a buffer, a volume's task or room to send.
        Waits = "waits",
        DataDigestErrors = "data_digest_errors",
        /// Connections ended because the host broke the protocol.
        ProtocolErrors = "protocol_errors",
        /// Connections ended because the host fell silent.
        Timeouts = "timeouts",
        /// Shared receives that a device would not take back.
        LostReceives = "lost_receives",
    }
}

counter_set! {
    /// What a core has lent out, as of its last sweep or the last connection to end.
    pub enum PoolGauge {
        Buffers = "buffers_in_use",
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
    Io(Buffer, VolumeId),
    Admin(Buffer),
}

type Counts = [u16; CLASSES];

/// The buffers that one queue holds.
#[derive(Debug)]
pub(super) struct Account {
    io: Vec<(VolumeId, Counts)>,
    admin: bool,
}

impl Account {
    pub fn new() -> Self {
        Self { io: Vec::with_capacity(QUEUE_ENTRIES_MAX.into()), admin: false }
    }

    fn counts(&mut self, volume: VolumeId) -> &mut Counts {
        let known = self.io.iter().position(|(holder, _)| *holder == volume);
        let index = known.or_else(|| self.io.iter().position(|(_, counts)| *counts == [0; CLASSES]));
        let index = index.unwrap_or_else(|| {
            self.io.push((volume, [0; CLASSES]));
            self.io.len() - 1
        });
        self.io[index].0 = volume;
        &mut self.io[index].1
    }
}

/// How pressing a command's need of a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Ordinary,
    /// It will hold the buffer until its partner has one too, so it must leave one.
    FirstOfPair,
    /// Its partner holds a buffer already, and only this lets go of it.
    SecondOfPair,
}

pub struct Resources {
    pub volumes: Volumes,
    /// For the core's loop to pass to the housekeeper.
    pub reports: VecDeque<(Key, Report)>,
    io_buffers: Buffers,
    admin_buffers: Buffers,
    /// All the volumes of a Ceph cluster count as one, whose place is counted from the end.
    held_by_volume: Vec<Counts>,
    /// Changes whenever something that a command may be waiting for has been freed.
    pub(super) releases: u64,
    pub(super) stopwatch: Stopwatch,
    gauges: Counters<PoolGauge>,
}

impl Resources {
    pub const ARENA_BYTES: usize = Buffers::bytes_for(&IO_BUFFERS) + Buffers::bytes_for(&ADMIN_BUFFERS);

    /// Takes [`Self::ARENA_BYTES`] from the front of `arena`. Volume ids stay below `volumes_max`.
    pub fn new(volumes: Volumes, arena: &mut Span, volumes_max: usize, gauges: Counters<PoolGauge>) -> Self {
        Self {
            volumes,
            reports: VecDeque::with_capacity(1024),
            io_buffers: Buffers::new(arena, &IO_BUFFERS),
            admin_buffers: Buffers::new(arena, &ADMIN_BUFFERS),
            held_by_volume: vec![[0; CLASSES]; volumes_max + CLUSTERS_MAX],
            releases: 0,
            stopwatch: Stopwatch::new(),
            gauges,
        }
    }

    pub fn publish_pools(&self) {
        self.gauges.set(PoolGauge::Buffers, (self.io_buffers.in_use() + self.admin_buffers.in_use()) as u64);
        self.gauges.set(PoolGauge::Loans, self.volumes.loans());
    }

    /// Each holder's limit is a multiple of what is still free, so no holder can take everything: a
    /// queue whose host is slow gets a third of a size class for one volume, and a stalled volume gets
    /// half, or three quarters when its queues hold one buffer each.
    pub(super) fn take_io(
        &mut self,
        account: &mut Account,
        volume: VolumeId,
        length: u32,
        need: Need,
    ) -> Option<Held> {
        let class = self.io_buffers.class_for(length as usize)?;
        let last = self.held_by_volume.len() as u16 - 1;
        let volume = self.volumes.cluster_of(volume).map_or(volume, |cluster| VolumeId(last - cluster));
        let free = self.io_buffers.free_in(class);
        let by_queue = &mut account.counts(volume)[class];
        let by_volume = &mut self.held_by_volume[usize::from(volume.0)][class];
        let within_share = match usize::from(*by_queue) {
            0 => usize::from(*by_volume) < 3 * free,
            held => 2 * held < free && usize::from(*by_volume) < free,
        };
        let allowed = match need {
            Need::Ordinary => within_share,
            Need::FirstOfPair => within_share && free > 1,
            Need::SecondOfPair => true,
        };
        let buffer = allowed.then(|| self.io_buffers.take(class)).flatten()?;
        *by_queue += 1;
        *by_volume += 1;
        Some(Held::Io(buffer, volume))
    }

    pub(super) fn take_admin(&mut self, account: &mut Account, length: u32) -> Option<Held> {
        let class = self.admin_buffers.class_for(length as usize).filter(|_| !account.admin)?;
        let buffer = self.admin_buffers.take(class)?;
        account.admin = true;
        Some(Held::Admin(buffer))
    }

    /// Gives back what a live queue held.
    #[inline]
    pub(super) fn release_from(&mut self, account: &mut Account, held: Held) {
        match &held {
            Held::Nothing | Held::Loan(_) => {}
            Held::Io(buffer, volume) => account.counts(*volume)[buffer.class()] -= 1,
            Held::Admin(_) => account.admin = false,
        }
        self.release(held);
    }

    #[inline]
    pub fn release(&mut self, held: Held) {
        match held {
            Held::Nothing => return,
            Held::Loan(loan) => return self.volumes.give_back(loan),
            Held::Io(buffer, volume) => {
                self.held_by_volume[usize::from(volume.0)][buffer.class()] -= 1;
                self.io_buffers.give_back(buffer);
            }
            Held::Admin(buffer) => self.admin_buffers.give_back(buffer),
        }
        self.releases += 1;
    }

    /// The context that drives [`Self::volumes`]. Attach one beside the ports.
    pub fn volume_context(&self) -> io::Result<impl Context<Self> + use<>> {
        Ok(VolumeDriver(
            self.volumes.descriptors().map(|each| each.try_clone_to_owned()).collect::<Result<_, _>>()?,
        ))
    }
}

impl Held {
    #[inline]
    pub(super) fn span(&self) -> Span {
        match self {
            Self::Nothing => Span::EMPTY,
            Self::Loan(loan) => loan.span(),
            Self::Io(buffer, _) | Self::Admin(buffer) => buffer.span(),
        }
    }
}

struct VolumeDriver(Vec<OwnedFd>);

impl Context<Resources> for VolumeDriver {
    fn progress(&mut self, resources: &mut Resources, now: Time) -> usize {
        resources.volumes.progress(now)
    }

    fn rest(&mut self, resources: &mut Resources, now: Time) -> Rest {
        resources.volumes.rest(now)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.first().map(AsFd::as_fd)
    }

    fn second_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.get(1).map(AsFd::as_fd)
    }

    fn is_wanted(&self, resources: &Resources) -> bool {
        resources.volumes.is_busy()
    }
}

#[cfg(test)]
mod tests {
    use rocewell_engine::Mapping;

    use super::*;
    use crate::target::limits::TRANSFER_MAX;

    fn take_all(resources: &mut Resources, account: &mut Account, volume: u16) -> Vec<Held> {
        std::iter::from_fn(|| resources.take_io(account, VolumeId(volume), TRANSFER_MAX, Need::Ordinary))
            .collect()
    }

    #[test]
    fn neither_slow_hosts_nor_a_stalled_volume_take_every_buffer() {
        let arena = Mapping::anonymous(Resources::ARENA_BYTES).unwrap();
        let mut resources =
            Resources::new(Volumes::new(0, &[], &[]).unwrap(), &mut arena.span(), 2, Counters::unlisted());
        let mut accounts: Vec<_> = (0..40).map(|_| Account::new()).collect();
        let mut held: Vec<_> =
            accounts.iter_mut().map(|account| take_all(&mut resources, account, 0)).collect();
        assert_eq!(held[0].len(), 6, "a third, rounded up");
        assert_eq!(held.iter().map(Vec::len).sum::<usize>(), 12, "three quarters");
        assert!(!take_all(&mut resources, &mut accounts[0], 1).is_empty(), "the same queue, another volume");

        held.remove(0).into_iter().for_each(|buffer| resources.release_from(&mut accounts[0], buffer));
        assert!(!take_all(&mut resources, &mut accounts[39], 0).is_empty());
    }
}
