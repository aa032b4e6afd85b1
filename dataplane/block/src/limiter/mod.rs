//! A volume's rate limits, which all cores and hosts share. It takes no lock, and reads no clock.
//!
//! Operations and bytes each have a [`Meter`], and a command must pass both. A meter keeps two things apart:
//!
//! - **How much** is a token bucket, kept as the time until which the volume's rate has been spent.
//! - **Whose turn** is start-time fair queueing (Goyal, Vin and Cheng, 1996). A command gets the next *place* in its
//!   host's line as it arrives, on whichever queue or core. It may start once the volume's *horizon* has passed that
//!   place. A *round* moves the horizon on, and so gives every host the same amount.
//!
//! Any waiting command begins a round once the last has been paid for. So no host or core waits for another to
//! act, and what a host leaves unused only brings the next round sooner.

mod meter;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rocewell_engine::Time;

use self::meter::Meter;

/// Operations, and then bytes.
type Both<T> = [T; 2];

/// A larger command is paid for in parts of this size, between which other hosts have their turns. Each takes 0.1 s
/// at the lowest limit.
const PART: Both<u64> = [10, 1 << 20];

/// For each second. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub operations: Option<u64>,
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub operations: u64,
    pub bytes: u64,
}

/// The main thread's handle.
#[derive(Default)]
pub struct Limiter {
    meters: Arc<Both<Meter>>,
    lines: HashMap<String, Weak<Line>>,
}

/// One host's commands for one volume.
#[derive(Debug)]
#[repr(align(64))]
struct Line {
    meters: Arc<Both<Meter>>,
    /// The places that its next command gets.
    ends: Both<AtomicU64>,
}

/// A host's use of a [`Limiter`]. All its queues have the same.
#[derive(Clone, Debug)]
pub struct Share(Arc<Line>);

impl PartialEq for Share {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Share {}

/// What a command has yet to pay, and where that stands in its host's line.
#[derive(Debug)]
pub struct Ticket {
    /// `None` if there was no such limit when it came.
    places: Both<Option<u64>>,
    unpaid: Both<u64>,
}

impl Limiter {
    /// It holds for the commands that are waiting too.
    pub fn set_rates(&self, rates: Rates) {
        self.meters[0].set_rate(rates.operations);
        self.meters[1].set_rate(rates.bytes);
    }

    /// A new host has nothing saved up, so that nothing is gained by connecting again.
    pub fn share(&mut self, host: &str) -> Share {
        if let Some(line) = self.lines.get(host).and_then(Weak::upgrade) {
            return Share(line);
        }
        self.lines.retain(|_, line| line.strong_count() > 0);
        let ends = self.meters.each_ref().map(|meter| meter.horizon().into());
        let line = Arc::new(Line { meters: self.meters.clone(), ends });
        self.lines.insert(host.to_owned(), Arc::downgrade(&line));
        Share(line)
    }
}

impl Share {
    /// Puts a command at the end of the host's line. Follow with [`Self::pay`] until that succeeds, or [`Self::cancel`].
    pub fn join(&self, cost: Cost) -> Ticket {
        let (Line { meters, ends }, unpaid) = (&*self.0, [cost.operations, cost.bytes]);
        let places = std::array::from_fn(|kind| {
            ends[kind].fetch_max(meters[kind].earliest_place()?, Relaxed);
            Some(ends[kind].fetch_add(unpaid[kind], Relaxed))
        });
        Ticket { places, unpaid }
    }

    /// Pays as much as is allowed. On success the command may start. The error is when to try again, and is after `now`.
    pub fn pay(&self, Ticket { places, unpaid }: &mut Ticket, now: Time) -> Result<(), Time> {
        let meters = &*self.0.meters;
        while *unpaid != [0, 0] {
            for kind in (0..meters.len()).filter(|kind| unpaid[*kind] > 0) {
                meters[kind].allow(places[kind], now)?;
            }
            for (kind, meter) in meters.iter().enumerate() {
                let part = unpaid[kind].min(PART[kind]);
                meter.charge(part, now);
                unpaid[kind] -= part;
                places[kind] = places[kind].map(|place| place.saturating_add(part));
            }
        }
        Ok(())
    }

    /// Shortens the line by what will never be paid, so that the host's later commands do not wait for it.
    pub fn cancel(&self, ticket: &Ticket) {
        for (kind, end) in self.0.ends.iter().enumerate() {
            if ticket.places[kind].is_some() {
                end.fetch_sub(ticket.unpaid[kind], Relaxed);
            }
        }
    }
}
