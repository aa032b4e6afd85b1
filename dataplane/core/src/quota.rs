//! Who holds how many of a core's staging buffers, and the rule for giving out one more.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use rocewell_volume::VolumeId;

use crate::limits::{BUFFERS_PER_CONNECTION, CLASSES};

pub(crate) type Counts = [u16; CLASSES];

/// Counts by holder. One that holds nothing may lose its place to another.
#[derive(Debug)]
pub(crate) struct HeldCounts<H>(pub Vec<(H, Counts)>);

impl<H: Copy + PartialEq> HeldCounts<H> {
    #[inline]
    pub fn find(&self, holder: H) -> Option<u16> {
        self.0.iter().position(|(own, _)| *own == holder).map(|place| place as u16)
    }

    /// `hint` is tried first.
    #[inline(always)]
    pub fn place(&mut self, holder: H, hint: u16) -> u16 {
        match self.0.get(usize::from(hint)) {
            Some((own, _)) if *own == holder => hint,
            _ => self.find(holder).unwrap_or_else(|| self.admit(holder)),
        }
    }

    #[cold]
    fn admit(&mut self, holder: H) -> u16 {
        let vacant = self.0.iter().position(|(_, counts)| *counts == [0; CLASSES]);
        let place = vacant.unwrap_or_else(|| {
            self.0.push((holder, [0; CLASSES]));
            self.0.len() - 1
        });
        self.0[place].0 = holder;
        place as u16
    }

    #[inline]
    pub fn at(&mut self, place: u16) -> &mut Counts {
        &mut self.0[usize::from(place)].1
    }
}

/// Whose a queue is. A direct session counts as a controller.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    pub host: u64,
    pub controller: u64,
}

impl Holder {
    pub fn new(host: impl Hash, controller: impl Hash) -> Self {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        Self { host: hasher.hash_one(host), controller: hasher.hash_one(controller) }
    }
}

/// The buffers that one queue holds.
#[derive(Debug)]
pub struct Account {
    pub holder: Holder,
    /// Where its host was last found among the core's.
    pub(crate) host_place: u16,
    pub(crate) admin: bool,
    io: HeldCounts<VolumeId>,
}

impl Account {
    /// Until it is known to be a host's I/O queue, it stands alone.
    pub fn new(connection: impl Hash + Copy) -> Self {
        let io = HeldCounts(Vec::with_capacity(BUFFERS_PER_CONNECTION));
        Self { holder: Holder::new(connection, connection), host_place: 0, admin: false, io }
    }

    #[inline]
    pub(crate) fn counts(&mut self, volume: VolumeId) -> &mut Counts {
        let place = self.io.place(volume, 0);
        self.io.at(place)
    }
}

/// How the buffers of one size stand, for a command that wants one.
pub(crate) struct Usage {
    pub free: usize,
    /// Its queue's for its volume.
    pub by_queue: usize,
    pub by_volume: usize,
    pub by_host: usize,
}

impl Usage {
    /// Each limit is a multiple of what is still free, so no holder can take everything. A queue gets a third
    /// for one volume. A volume gets half, or three quarters when its queues hold one each, and so does a host.
    /// Beyond that a host that has none gets one, and so does a volume that has none.
    #[inline]
    pub fn allows_one_more(&self) -> bool {
        let Self { free, by_queue, by_volume, by_host } = *self;
        let suits_volume = match (by_queue, by_host) {
            (0, 0) => by_volume < 7 * free,
            (0, _) => by_volume < 3 * free,
            _ => 2 * by_queue < free && by_volume < free,
        };
        let suits_host = by_host < 3 * free || by_volume == 0 && free > 2;
        suits_volume && suits_host && (by_volume == 0 || free > 1)
    }
}
