//! The whole target on one thread and on virtual time, with hosts, a lossy link and a faulty disk, from one seed.
//!
//! The soft provider, both transports, the command layer, the admin plane and the volumes are the real ones.
//! `SEEDS=1000..9000` chooses other seeds, and `TRACE=1` tells what happens.

mod core;
mod disk;
mod history;
mod host;
mod link;
mod referee;
mod store;
mod system;
mod tally;
mod target;
mod world;

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use tally::{Happening, Tally};
use world::{Cache, Hosts};

const SEEDS: Range<u64> = 0..300;
const CLUSTER_SEEDS: Range<u64> = 0..50;
/// The first that show two of the bugs that `tools/simulate --plant` plants: a lost wake-up, and an ignored failed sync.
const RARE_SEEDS: [u64; 2] = [703, 1512];

/// On a new thread, whose hash maps then take their keys from the seed too.
fn simulate_with(seed: u64, cache: Cache, hosts: Hosts) -> thread::Result<Tally> {
    let named = thread::Builder::new().name(format!("seed {seed}"));
    named.spawn(move || world::run(seed, cache, hosts)).unwrap().join()
}

fn simulate(seed: u64, hosts: Hosts) -> Option<Tally> {
    let caches = [Cache::None, Cache::Stated, Cache::Elsewhere, Cache::Stated, Cache::Unstated];
    simulate_with(seed, caches[seed as usize % caches.len()], hosts).ok()
}

/// Unless other seeds are chosen, these must between them bring about all that is `expected`.
fn simulate_all(usual: impl Iterator<Item = u64>, hosts: Hosts, expected: &[Happening]) {
    let chosen = std::env::var("SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let seeds = Mutex::new(chosen.clone().map_or_else(|| Vec::from_iter(usual), Vec::from_iter).into_iter());
    let (total, failed) = (Mutex::new(Tally::default()), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_empty());
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    match simulate(seed, hosts) {
                        Some(tally) => total.lock().unwrap().add(&tally),
                        None => failed.lock().unwrap().push(seed),
                    }
                }
            });
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "these seeds failed");
    let total = total.into_inner().unwrap();
    println!("{:#?}", total.counts);
    if chosen.is_none() {
        expected.iter().for_each(|each| assert!(total.counts.contains_key(each), "never: {each:?}"));
    }
}

#[test]
fn no_write_is_lost_or_torn_each_command_completes_once_and_pools_come_back() {
    simulate_all(RARE_SEEDS.into_iter().chain(SEEDS), Hosts::Strangers, Happening::ANYWHERE);
}

#[test]
fn no_write_lands_past_a_reservation_and_each_answer_is_the_models() {
    simulate_all(CLUSTER_SEEDS, Hosts::Cluster, Happening::IN_CLUSTERS);
}

#[test]
fn a_power_cut_loses_acknowledged_writes_with_a_cache_and_none_without() {
    let mut seeds = SEEDS;
    let (seed, failure) = seeds
        .find_map(|seed| Some((seed, simulate_with(seed, Cache::Ignored, Hosts::Strangers).err()?)))
        .expect("no loss was noticed");
    let failure = failure.downcast::<String>().unwrap();
    assert!(
        failure.contains("this write was lost") && failure.contains("has_met_power_cut: true"),
        "{failure}"
    );
    simulate_with(seed, Cache::None, Hosts::Strangers).unwrap();
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for (seed, hosts) in (0..6).zip([Hosts::Strangers, Hosts::Cluster].into_iter().cycle()) {
        assert_eq!(simulate(seed, hosts).unwrap(), simulate(seed, hosts).unwrap());
    }
}
