//! What a snapshot or a clone holds of the writes that go on while it is taken.
//!
//! Each host writes a chain: the next write is sent, on another core, once the last has been acknowledged. So a
//! crash-consistent copy holds exactly the first so many of each chain.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use support::steps::with_steps;

use crate::common::*;

const CHAINS: u64 = 3;
/// Of each chain. With the stride, its writes land all over the volume.
const SLOTS: u64 = 499;
const STRIDE: u64 = 193;
/// So that some writes straddle any power of two.
const BLOCKS_PER_WRITE: u64 = 3;
const COPIES: usize = 9;

struct Layout {
    write_bytes: u64,
}

impl Layout {
    fn size(&self) -> u64 {
        CHAINS * SLOTS * self.write_bytes
    }

    fn offset(&self, chain: u64, number: u64) -> u64 {
        (number * STRIDE % SLOTS * CHAINS + chain) * self.write_bytes
    }

    fn data(&self, number: u64) -> Vec<u8> {
        number.to_le_bytes().repeat(self.write_bytes as usize / 8)
    }

    /// How many of a chain's writes the image holds. It must hold all of those, whole.
    fn prefix(&self, image: &[u8], chain: u64) -> u64 {
        let at = |number| &image[self.offset(chain, number) as usize..][..self.write_bytes as usize];
        let last = (0..SLOTS).map(|slot| u64::from_le_bytes(*at(slot).first_chunk().unwrap())).max().unwrap();
        for later in last + 1..=last + SLOTS {
            let number = later.saturating_sub(SLOTS);
            assert!(
                at(later) == self.data(number),
                "it has write {last} of chain {chain}, and not all of {number}"
            );
        }
        last
    }
}

struct Progress {
    acknowledged: [AtomicU64; CHAINS as usize],
    is_over: AtomicBool,
}

impl Progress {
    fn now(&self) -> [u64; CHAINS as usize] {
        self.acknowledged.each_ref().map(|count| count.load(SeqCst))
    }

    fn await_more(&self, writes: u64) {
        let before = self.now();
        wait_for("writes", || {
            self.now().iter().zip(before).all(|(now, then)| *now >= then + writes).then_some(())
        });
    }
}

/// Ends the chains, however the test ends.
struct End<'a>(&'a Progress);

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

/// Runs `test` while the chains are written to the volume `db`, which has these fields.
fn under_load(site: &Site, mut fields: Value, test: impl FnOnce(&Layout, &Progress)) {
    let layout = Layout { write_bytes: BLOCKS_PER_WRITE * fields["block_size"].as_u64().unwrap_or(4096) };
    (fields["name"], fields["size"]) = (json!("db"), json!(layout.size()));
    done(site, "POST volumes", fields);
    done(site, "POST exports", json!({ "name": "db", "volumes": ["db"], "hosts": "any" }));
    let progress = Progress { acknowledged: Default::default(), is_over: false.into() };
    thread::scope(|scope| {
        let (_end, layout, progress) = (End(&progress), &layout, &progress);
        for chain in 0..CHAINS {
            let mut drive = Drive::connect(site, "db", Transport::BOTH[chain as usize % 2]);
            let mut other = drive.controller.io_queue();
            scope.spawn(move || {
                for number in (1..).take_while(|_| !progress.is_over.load(SeqCst)) {
                    drive.write(layout.offset(chain, number), &layout.data(number));
                    progress.acknowledged[chain as usize].store(number, SeqCst);
                    std::mem::swap(&mut drive.queue, &mut other);
                }
            });
        }
        assert_eq!(support::nvme::io_queues_by_core(&get(site, "status")), [CHAINS; 2]);
        progress.await_more(SLOTS / 2);
        test(layout, progress);
    });
}

/// Gives what it holds.
fn take_and_check(
    site: &Site,
    request: &str,
    body: Value,
    layout: &Layout,
    progress: &Progress,
) -> (Value, Vec<u8>) {
    let (before, answer) = (progress.now(), done(site, request, body));
    let after = progress.now();
    progress.await_more(20);
    let image = image(&answer);
    for (chain, (before, after)) in (0..).zip(before.into_iter().zip(after)) {
        // One more may have been sent before the reply.
        let found = layout.prefix(&image, chain);
        assert!(
            (before..=after + 1).contains(&found),
            "chain {chain} has {found} writes, from {before} to {after}"
        );
    }
    (answer, image)
}

fn copies_are_consistent(kind: Kind, fields: Value) {
    on(kind, &[&two_cores(), &(pool("p") + "overcommit = true\n")], |site, _| {
        let _appliance = start(site);
        under_load(site, fields, |layout, progress| {
            let take = |index| {
                let (request, source) = if index % 3 == 2 {
                    ("POST volumes", "from_volume")
                } else {
                    ("POST snapshots", "volume")
                };
                take_and_check(
                    site,
                    request,
                    json!({ "name": format!("c{index}"), source: "db" }),
                    layout,
                    progress,
                )
            };
            for (answer, then) in Vec::from_iter((0..COPIES).map(take)) {
                assert!(image(&answer) == then, "{answer} has changed");
            }
        });
    });
}

#[test]
fn on_xfs() {
    copies_are_consistent(Kind::Xfs, json!({}));
}

#[test]
fn on_btrfs() {
    copies_are_consistent(Kind::Btrfs, json!({}));
}

#[test]
fn with_blocks_of_512_bytes() {
    copies_are_consistent(Kind::Xfs, json!({ "block_size": 512 }));
}

#[test]
fn with_a_write_cache() {
    copies_are_consistent(Kind::Xfs, json!({ "write_cache": true, "block_size": 512 }));
}

#[test]
fn of_a_file_outside_the_pool_on_btrfs() {
    copies_are_consistent(Kind::Btrfs, json!({ "backend": "file", "path": "db.img", "block_size": 512 }));
}

#[test]
fn a_snapshot_that_is_held_up_holds_up_no_other_volume_and_takes_no_later_write() {
    with_steps(|steps| {
        on(Kind::Xfs, &[&two_cores(), &pool("p")], |site, _| {
            let _appliance = start(site);
            create(site, "other", MIB);
            under_load(site, json!({}), |layout, progress| {
                let mut other = Drive::open(site, "other");
                // The volume has too many extents for one call, so by the second some writes have been let through.
                for calls in 0..2 {
                    let mut earlier = 0..calls;
                    steps.hold(move |step| step.call == "reflink" && earlier.next().is_none());
                    thread::scope(|scope| {
                        let body = json!({ "name": format!("s{calls}"), "volume": "db" });
                        scope.spawn(|| take_and_check(site, "POST snapshots", body, layout, progress));
                        steps.wait_until_held();
                        assert!(other.fill(calls) == other.read_all());
                        assert_eq!(get(site, &format!("snapshots/s{calls}"))["state"], "creating");
                        steps.release(None);
                    });
                }
            });
        });
    });
}
