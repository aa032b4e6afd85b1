//! Queues and a limiter on simulated time. Each queue acts by itself, and late by a random amount, as on its own core.

use std::time::Duration;

use super::*;
use crate::limiter::{Limiter, Rates};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;
const SEEDS: std::ops::Range<u64> = 0..8;
/// What `docs/reference/rate-limits.md` allows beyond the limit, in seconds of it: savings and debt.
const BURST: f64 = 0.1;

fn iops(rate: u64) -> Rates {
    Rates { operations: Some(rate), bytes: None }
}

fn bandwidth(rate: u64) -> Rates {
    Rates { operations: None, bytes: Some(rate) }
}

/// A queue whose host keeps it full. A command that has started is replaced after `round_trip`.
struct Load {
    host: &'static str,
    cost: Cost,
    round_trip: Duration,
    throttle: Throttle,
    /// When each command that is with the host comes.
    arrivals: VecDeque<Time>,
    lateness: Duration,
    done: Done,
}

#[derive(Clone, Copy, Debug, Default)]
struct Done {
    commands: u64,
    bytes: u64,
    waits: u64,
    overruns: u64,
    longest_wait: Duration,
}

impl Load {
    fn acts_at(&self) -> Time {
        self.arrivals.front().copied().unwrap_or(Time::NEVER).min(self.throttle.due + self.lateness)
    }

    fn act(&mut self, now: Time) {
        while self.arrivals.pop_front_if(|arrival| *arrival <= now).is_some() {
            if !self.throttle.hold(0, 1, self.cost, now) {
                self.start(now);
            }
        }
        let Some(mut turn) = self.throttle.begin_turn(now) else { return };
        while let Some(Released { since, is_overrun, .. }) =
            self.throttle.next_released(&mut turn, now, |_| false)
        {
            self.done.waits += 1;
            self.done.overruns += u64::from(is_overrun);
            self.done.longest_wait = self.done.longest_wait.max(now - since);
            self.start(now);
        }
        assert!(
            self.throttle.due > now && (self.throttle.due().is_some() || self.throttle.waiters.is_empty())
        );
    }

    fn start(&mut self, now: Time) {
        self.done.commands += 1;
        self.done.bytes += self.cost.bytes;
        self.arrivals.push_back(now + self.round_trip);
    }
}

struct World {
    limiter: Limiter,
    loads: Vec<Load>,
    now: Time,
    random: fastrand::Rng,
}

impl World {
    fn new(seed: u64, rates: Rates) -> Self {
        println!("seed {seed}, {rates:?}");
        let limiter = Limiter::default();
        limiter.set_rates(rates);
        Self { limiter, loads: Vec::new(), now: Time(1 << 40), random: fastrand::Rng::with_seed(seed) }
    }

    fn add(&mut self, host: &'static str, queues: usize, depth: usize, bytes: u64) -> &mut Load {
        for _ in 0..queues {
            let mut throttle = Throttle::new(depth);
            throttle.set_shares(Some([Some(self.limiter.share(host))].into()));
            self.loads.push(Load {
                host,
                cost: Cost { operations: 1, bytes },
                round_trip: Duration::from_micros(self.random.u64(20..60)),
                throttle,
                arrivals: vec![self.now + Duration::from_micros(self.random.u64(..1000)); depth].into(),
                lateness: Duration::ZERO,
                done: Done::default(),
            });
        }
        self.loads.last_mut().unwrap()
    }

    /// What was done before is forgotten.
    fn run(&mut self, seconds: f64) {
        self.loads.iter_mut().for_each(|load| load.done = Done::default());
        let end = self.now + Duration::from_secs_f64(seconds);
        while let Some(load) =
            self.loads.iter_mut().min_by_key(|it| it.acts_at()).filter(|it| it.acts_at() < end)
        {
            self.now = self.now.max(load.acts_at());
            load.act(self.now);
            load.lateness = Duration::from_micros(self.random.u64(..2000));
        }
        self.now = end;
    }

    /// Of the hosts whose names begin so.
    fn sum(&self, host: &str, figure: fn(&Done) -> u64) -> f64 {
        self.loads.iter().filter(|it| it.host.starts_with(host)).map(|it| figure(&it.done)).sum::<u64>()
            as f64
    }

    fn commands(&self, host: &str) -> f64 {
        self.sum(host, |done| done.commands)
    }

    fn bytes(&self, host: &str) -> f64 {
        self.sum(host, |done| done.bytes)
    }

    fn longest_wait(&self) -> Duration {
        self.loads.iter().map(|load| load.done.longest_wait).max().unwrap()
    }
}

#[track_caller]
fn assert_near(found: f64, wanted: f64, tolerance: f64) {
    assert!((found / wanted - 1.0).abs() <= tolerance, "{found} is not within {tolerance} of {wanted}");
}

#[test]
fn any_hosts_and_queues_get_the_limit_and_no_more_in_any_interval() {
    for seed in SEEDS {
        let rate = [100, 137, 1000, 9_999][seed as usize % 4];
        let mut world = World::new(seed, iops(rate));
        for host in ["a", "b", "c"].into_iter().take(world.random.usize(1..=3)) {
            let (queues, depth) = (world.random.usize(1..=4), world.random.usize(1..=128));
            world.add(host, queues, depth, PAGE);
        }
        let mut total = 0.0;
        for _ in 0..50 {
            world.run(0.1);
            assert!(world.commands("") <= rate as f64 * (0.1 + BURST) + 1.0);
            total += world.commands("");
        }
        assert_near(total, 5.0 * rate as f64, 0.03);
    }
}

#[test]
fn bandwidth_is_kept_for_every_size() {
    for (seed, (rate, size)) in SEEDS.zip([(10, PAGE), (10, MIB), (200, 128 << 10), (3000, MIB)]) {
        let mut world = World::new(seed, bandwidth(rate * MIB));
        world.add("a", 2, 32, size);
        world.run(5.0);
        assert_near(world.bytes(""), (5 * rate * MIB) as f64, 0.03);
    }
}

#[test]
fn a_shallow_host_gets_as_much_as_one_with_many_deep_queues_and_no_queue_starves() {
    for seed in SEEDS {
        let mut world = World::new(seed, iops(4000));
        world.add("deep", 8, 128, PAGE);
        world.add("shallow", 1, 1, PAGE);
        world.run(2.0);
        world.run(5.0);
        assert_near(world.commands("shallow"), 10_000.0, 0.03);
        assert_near(world.commands("deep"), 10_000.0, 0.03);
        world.loads[..8].iter().for_each(|queue| assert_near(queue.done.commands as f64, 1250.0, 0.12));
    }
}

#[test]
fn more_hosts_than_the_debt_covers_still_share_equally() {
    let mut world = World::new(0, iops(3000));
    let hosts = Vec::from_iter((10..40).map(|number| &*number.to_string().leak()));
    for host in &hosts {
        let depth = world.random.usize(1..=64);
        world.add(host, 1, depth, PAGE);
    }
    world.run(2.0);
    world.run(20.0);
    assert_near(world.commands(""), 60_000.0, 0.01);
    hosts.iter().for_each(|host| assert_near(world.commands(host), 2000.0, 0.05));
}

#[test]
fn bytes_are_shared_equally_whatever_the_size_of_the_commands() {
    for seed in SEEDS {
        let mut world = World::new(seed, bandwidth(30 * MIB));
        world.add("large", 2, 16, MIB);
        world.add("small", 1, 2, PAGE);
        world.add("huge", 1, 1, 16 * MIB);
        world.run(10.0);
        ["large", "small"]
            .into_iter()
            .for_each(|host| assert_near(world.bytes(host), (100 * MIB) as f64, 0.05));
        assert_eq!(world.commands("huge"), 6.0);
        assert!(world.loads[2].done.longest_wait < Duration::from_millis(200), "it is paid for in parts");
    }
}

#[test]
fn what_a_host_leaves_goes_to_the_others_and_it_never_waits() {
    for seed in SEEDS {
        let mut world = World::new(seed, iops(3000));
        world.add("heavy-1", 4, 64, PAGE);
        world.add("heavy-2", 1, 4, PAGE);
        world.add("light", 1, 1, PAGE).round_trip = Duration::from_millis(5);
        world.add("idle", 1, 0, PAGE);
        world.run(1.0);
        world.run(5.0);
        assert_eq!((world.commands("light"), world.sum("light", |done| done.waits)), (1000.0, 0.0));
        ["heavy-1", "heavy-2"].into_iter().for_each(|host| assert_near(world.commands(host), 7000.0, 0.03));
    }
}

#[test]
fn both_limits_can_be_reached_at_once() {
    let mut world = World::new(0, Rates { operations: Some(2000), bytes: Some(100 * MIB) });
    world.add("small", 1, 32, PAGE);
    world.add("large", 1, 32, MIB);
    world.run(5.0);
    assert_near(world.commands(""), 10_000.0, 0.03);
    assert_near(world.bytes(""), (500 * MIB) as f64, 0.03);
}

#[test]
fn a_change_applies_to_the_commands_that_wait() {
    let mut world = World::new(0, iops(100));
    world.add("a", 4, 256, PAGE);
    world.run(1.0);
    for (rates, wanted) in [(iops(20_000), 20_000.0), (iops(500), 500.0), (bandwidth(10 * MIB), 2560.0)] {
        world.limiter.set_rates(rates);
        world.run(0.2);
        world.run(2.0);
        assert_near(world.commands(""), 2.0 * wanted, 0.03);
    }
    world.limiter.set_rates(iops(100));
    world.run(1.0);
    world.limiter.set_rates(Rates::default());
    world.loads.iter_mut().for_each(|load| load.round_trip = Duration::from_secs(1));
    world.run(0.2);
    assert!(world.loads.iter().all(|load| load.throttle.waiters.is_empty()));
}

#[test]
fn the_lowest_limits_hold_for_the_queues_that_they_were_chosen_for() {
    for (rates, queues, size, per_second) in
        [(iops(100), 15, PAGE, 100.0), (bandwidth(10 * MIB), 1, MIB, 10.0)]
    {
        let mut world = World::new(0, rates);
        world.add("a", queues, 128, size);
        world.run(60.0);
        assert_eq!(world.sum("", |done| done.overruns), 0.0);
        assert_near(world.commands(""), 60.0 * per_second, 0.01);
    }
}

#[test]
fn a_deeper_host_never_times_out_takes_nothing_from_another_and_owes_nothing_later() {
    let mut world = World::new(0, iops(100));
    world.add("modest", 1, 8, PAGE);
    world.add("flood", 16, 256, PAGE);
    world.run(65.0);
    assert!(world.longest_wait() < LIMIT_WAIT_MAX + Duration::from_millis(200));
    assert!(
        world.sum("flood", |done| done.overruns) > 0.0 && world.sum("modest", |done| done.overruns) == 0.0
    );
    assert!(world.commands("modest") >= 0.97 * 65.0 * 50.0);
    let paid = world.commands("") - world.sum("", |done| done.overruns);
    assert!(paid <= 100.0 * (65.0 + BURST) + 1.0 && world.commands("flood") <= 65.0 * 50.0 + 3.0 * 4096.0);

    world.add("flood", 1, 1, PAGE);
    world.loads.drain(1..17);
    world.run(5.0);
    assert!(
        world.commands("flood") >= 0.97 * 250.0,
        "commands that ended with their connections cost nothing"
    );
}

#[test]
fn new_names_and_long_rests_gain_no_more_than_the_burst() {
    let mut world = World::new(0, iops(1000));
    world.add("steady", 1, 8, PAGE);
    let (mut steady, mut fresh) = (0.0, 0.0);
    for _ in 0..100 {
        world.add("fresh", 1, 256, PAGE);
        world.run(0.05);
        (steady, fresh) = (steady + world.commands("steady"), fresh + world.commands("fresh"));
        world.loads.truncate(1);
    }
    assert!(steady + fresh <= 1000.0 * (5.0 + BURST) + 1.0 && steady >= 0.97 * fresh, "{steady}, {fresh}");

    world.add("rested", 1, 0, PAGE);
    world.run(60.0);
    world.loads[1].arrivals.extend([world.now; 256]);
    world.run(1.0);
    assert!(world.commands("rested") <= 500.0 + 1000.0 * BURST);
}

#[test]
fn a_failed_command_goes_at_once_and_the_others_wait_on() {
    let mut world = World::new(0, iops(100));
    let throttle = &mut world.add("a", 1, 0, PAGE).throttle;
    let (now, cost) = (Time(1 << 40), Cost { operations: 50, bytes: 0 });
    assert!((0..3).all(|slot| throttle.hold(slot, 1, cost, now)) && !throttle.hold(3, 2, cost, now));
    throttle.set_shares(None);
    let mut turn = throttle.begin_turn(now).unwrap();
    let released =
        Vec::from_iter(std::iter::from_fn(|| throttle.next_released(&mut turn, now, |slot| slot == 1)));
    assert_eq!(released, [Released { slot: 1, since: now, is_overrun: false }]);
    assert_eq!(Vec::from_iter(throttle.waiters.iter().map(|waiter| waiter.slot)), [0, 2]);
}

#[test]
fn threads_that_race_overdraw_by_no_more_than_a_command_each() {
    let (mut limiter, clock) = (Limiter::default(), &std::sync::atomic::AtomicU64::new(1 << 40));
    limiter.set_rates(iops(10_000));
    let started: u64 = std::thread::scope(|scope| {
        let threads = ["a", "a", "b", "c"].map(|host| {
            let share = limiter.share(host);
            scope.spawn(move || {
                let (mut started, mut ticket) = (0, None);
                for _ in 0..50_000 {
                    let now = Time(clock.fetch_add(5000, std::sync::atomic::Ordering::Relaxed));
                    let waiting = ticket.get_or_insert_with(|| share.join(Cost { operations: 1, bytes: 0 }));
                    if share.pay(waiting, now).is_ok() {
                        (started, ticket) = (started + 1, None);
                    }
                }
                started
            })
        });
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!((9000..=11_004).contains(&started), "{started} in a second");
}
