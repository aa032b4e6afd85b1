//! One run: a storm of commands and faults, then calm, a read of every block, and a look at the pools.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rocewell_engine::{Hugepages, Mapping, Time};
use rocewell_fabric::Options;
use rocewell_volume::{Place, Volume};
use support::reservations::host_id;
use tempfile::TempDir;

use crate::disk::Disk;
use crate::history::{BLOCK, BLOCKS, History, Stamps};
use crate::host::{Host, Scene, Work};
use crate::link;
use crate::referee::Referee;
use crate::store::Store;
use crate::system::{self, chance, within};
use crate::tally::{self, Happening, Tally, note};
use crate::target::Target;

const COMMANDS: u64 = 300;
const CLUSTER_COMMANDS: u64 = 500;
const COMMANDS_PER_FAULT: u64 = 60;
const VOLUME_BYTES: u64 = (BLOCK * BLOCKS) as u64;
/// Where the data begins in a RAM volume's memfd: see docs/internals/ram.md.
const RAM_DATA: usize = 2 << 20;
/// Longer than all the time-outs that can follow each other.
const TIME_LIMIT: Duration = Duration::from_secs(600);
const STEPS_MAX: u32 = 2_000_000;

/// The file volume's write cache. Unless it is `Stated`, hosts take every acknowledged write to be durable.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    None,
    Stated,
    /// None, behind a controller that states one for the sake of another volume.
    Elsewhere,
    /// As for a controller that is older than the cache.
    Unstated,
    /// Stated, to hosts that take no notice.
    Ignored,
}

impl Cache {
    fn exists(self) -> bool {
        !matches!(self, Self::None | Self::Elsewhere)
    }

    fn is_stated(self) -> bool {
        !matches!(self, Self::None | Self::Unstated)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Hosts {
    /// They make no reservation.
    Strangers,
    /// Three that do, of which one has two controllers.
    Cluster,
}

struct World {
    cache: Cache,
    hosts: Vec<Host>,
    history: History,
    disk: Disk,
    target: Option<Target>,
    restart_at: Time,
    /// What outlives the target.
    address: Ipv4Addr,
    surviving: Mapping,
    ram: File,
    /// While there is no target to have it.
    store: Store,
    directory: TempDir,
}

pub fn run(seed: u64, cache: Cache, hosts: Hosts) -> Tally {
    let directory = tempfile::tempdir().unwrap();
    system::begin(seed);
    let noise = || fastrand::choice([0.0, 0.002, 0.02]).unwrap();
    link::with(|link| link.noise = noise());
    let ram = Volume::create_ram(VOLUME_BYTES, BLOCK as u32, false, Hugepages::Off).unwrap();
    let address = link::new_address();
    let is_crowded = seed % 32 == 31;
    let work = || if is_crowded { Work::Large } else { Work::Random };
    let mut world = World {
        cache,
        hosts: match hosts {
            Hosts::Strangers => (0..if is_crowded { 12 } else { fastrand::u8(1..=3) })
                .map(|_| Host::new(address, host_id(1), work()))
                .collect(),
            Hosts::Cluster => {
                [1, 2, 3, 1].map(|number| Host::new(address, host_id(number), Work::Shared)).into()
            }
        },
        history: History::new(cache == Cache::Stated),
        disk: Disk::new(noise()),
        target: None,
        restart_at: Time(0),
        address,
        surviving: Mapping::anonymous(Options::SURVIVING_BYTES).unwrap(),
        ram: ram.descriptor().unwrap().try_clone_to_owned().unwrap().into(),
        store: Store::default(),
        directory,
    };
    drop(ram);

    let commands = if hosts == Hosts::Cluster { CLUSTER_COMMANDS } else { COMMANDS };
    while tally::count(Happening::Submitted) < commands {
        let next_fault = tally::count(Happening::Submitted) + fastrand::u64(1..2 * COMMANDS_PER_FAULT);
        world.run_until("hosts are served", |_| tally::count(Happening::Submitted) >= next_fault);
        let soon = within(Duration::from_millis(1));
        world.run_until("time passes", |_| Time::now() >= soon);
        world.inject_fault();
    }

    link::with(|link| link.noise = 0.0);
    world.disk.noise = 0.0;
    world.hosts.iter_mut().for_each(|host| host.work = Work::Nothing);
    world.run_until("every command completes", |world| world.hosts.iter().all(Host::is_idle));
    if chance(0.3) {
        world.kill(true);
    }
    world.disk.has_failed = false;
    world.hosts[0].work = Work::read_everything();
    world.run_until("every block is read", |world| world.hosts[0].is_idle());
    world.hosts.iter_mut().for_each(|host| host.leave(&mut world.history, Time::NEVER));
    world.run_until("every connection ends", |world| world.target.as_ref().is_some_and(Target::is_deserted));
    world.target.iter_mut().flat_map(|target| &mut target.cores).for_each(|core| core.check_pools());
    tally::take()
}

impl World {
    fn run_until(&mut self, what: &str, is_so: impl Fn(&Self) -> bool) {
        let deadline = Time::now() + TIME_LIMIT;
        for _ in 0..STEPS_MAX {
            if is_so(self) {
                return;
            }
            assert!(Time::now() < deadline, "waited in vain until {what}");
            self.step();
        }
        panic!("something spins, and it never comes about that {what}");
    }

    fn step(&mut self) {
        let now = Time::now();
        if self.target.is_none() && now >= self.restart_at {
            self.start_target();
        }
        self.disk.run(now);
        let mut next = self.target.as_mut().map_or(self.restart_at, |target| target.run(&mut self.disk, now));
        for host in &mut self.hosts {
            let (history, target, disk) = (&mut self.history, &mut self.target, &self.disk);
            next = next.min(host.run(&mut Scene { history, target, disk, now }));
        }
        let target = self.target.as_ref();
        self.history.fence(|gone| target.is_none_or(|target| !target.serves(|(owner, _)| owner == gone)));
        if !target.is_some_and(Target::changes_a_reservation) {
            self.history.referees.iter_mut().for_each(Referee::settle);
        }
        if self.history.has_entered_a_period() {
            self.history.check_landings(self.stamps());
        }
        next =
            next.min(self.disk.due()).min(link::with(|link| link.next_arrival())).min(now + TIME_LIMIT / 100);
        system::set_clock(next.max(now + Duration::from_nanos(fastrand::u64(1..4000))));
    }

    fn stamps(&self) -> Stamps {
        let in_ram = |block| {
            let mut stamp = [0; 8];
            self.ram.read_exact_at(&mut stamp, (RAM_DATA + block * BLOCK) as u64).unwrap();
            u64::from_le_bytes(stamp)
        };
        [std::array::from_fn(in_ram), std::array::from_fn(|block| self.disk.stamp(block))]
    }

    fn start_target(&mut self) {
        let ram = Volume::reopen_ram(self.ram.try_clone().unwrap().into(), VOLUME_BYTES, BLOCK as u32, false);
        // It is opened, but every call on it goes to `self.disk`.
        let file = Volume::open_file(
            &Place::anywhere(&self.directory.path().join("disk")).unwrap(),
            Some(VOLUME_BYTES),
            BLOCK as u32,
            false,
        )
        .inspect(|file| file.set_write_cache(self.cache.exists()));
        link::with(|link| link.cut(self.address, Time(0)));
        let (volumes, store) = ([ram.unwrap(), file.unwrap()], std::mem::take(&mut self.store));
        self.target =
            Some(Target::start(self.address, self.surviving.span(), volumes, self.cache.is_stated(), store));
    }

    fn kill(&mut self, loses_power: bool) {
        let Some(target) = self.target.take() else { return };
        // Short of a power cut, it is the supervisor that remembers a cache's failed sync.
        if loses_power || self.disk.has_failed_sync && self.cache.exists() {
            note(Happening::PowerCut, ());
            self.disk.lose_power();
            self.history.lose_power();
            self.history.accept_landings(self.stamps());
        } else {
            note(Happening::Kill, ());
            self.disk.abandon_calls();
        }
        self.store = target.kill(self.surviving.span());
        self.restart_at = within(Duration::from_secs(8));
    }

    fn inject_fault(&mut self) {
        let host = fastrand::usize(..self.hosts.len());
        let (host, later) = (&mut self.hosts[host], within(Duration::from_secs(40)));
        match (fastrand::u8(0..9), &mut self.target) {
            (0, _) => {
                note(Happening::Partition, later);
                host.cut_off(later);
            }
            (stall @ (1 | 2), _) => {
                note(Happening::DiskStall, later);
                self.disk.stalled_until = later;
                // What a host does about it, while its writes are still with the disk.
                host.reset_at = if stall == 1 { within(later - Time::now()) } else { Time::NEVER };
            }
            (3, _) => host.reset_at = Time::now(),
            (4, _) => host.leave(&mut self.history, within(Duration::from_secs(1))),
            (5, Some(target)) => target.drop_any_connection(),
            (6, Some(target)) => {
                fastrand::choice(&mut target.cores).unwrap().paused_until = within(Duration::from_secs(1));
            }
            (choice, _) => self.kill(choice == 7),
        }
    }
}
