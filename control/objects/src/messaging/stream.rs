//! Cuts an Arrow stream into runs, and keeps a few of them with the dataplane.

use std::ops::Range;

use rocewell_boundary::{PendingReply, RUNS_MAX, RdmaChannelRequest, Reply, RunSpec};
use rocewell_wire::direct::Code;

use super::report::Report;
use super::scan::Scan;
use super::{Result, ServiceError};
use crate::Catalog;
use crate::catalog::Need;
use crate::transfers::RdmaChannel;

/// A run takes messages until it has this much.
const RUN_BYTES: u64 = 4 << 20;
const CAPACITY_GRAIN: u64 = 1 << 20;
/// Longer runs all use one slot, and so go one at a time.
const SHARED_BYTES_MAX: u64 = 32 << 20;

type Ending = Option<Result<()>>;

struct StreamSender<'a> {
    channel: &'a RdmaChannel<'a>,
    wants_addresses: bool,
    /// Each one's capacity, and the run that is using it.
    slots: [(u64, Option<PendingReply>); RUNS_MAX],
    runs: u32,
    sequence: u32,
}

/// What is wrong with the ticket or its object goes to the client as a message. An error is the connection's end.
/// Otherwise it gives the bytes that were sent, or the code that the client was told.
pub fn serve(
    catalog: &Catalog,
    access_key: &str,
    channel: &RdmaChannel<'_>,
    ticket: Reply,
    report: &mut Report,
) -> Result<Result<u64, Code>> {
    let Reply::Ticket { name, wants_addresses } = ticket else {
        unreachable!("that is how `Listen` is answered")
    };
    report.asked_for(&name);
    let mut sender =
        StreamSender { channel, wants_addresses, slots: Default::default(), runs: 0, sequence: 0 };
    // The object's files stay for as long as this does.
    let mut scan = open(catalog, access_key, &name);
    let ending = match &mut scan {
        Ok(scan) => sender.feed(scan)?,
        Err(error) => Err(error.clone()),
    };
    (0..RUNS_MAX).try_for_each(|slot| sender.free(slot))?;
    // The dataplane has read all by now.
    let ending = scan.as_ref().map_or(Ok(()), |scan| Ok(scan.reader.verify()?)).and(ending);
    let sent = ending.as_ref().and(scan.as_ref()).map(|scan| scan.position).map_err(|error| error.code);
    if let Ok(bytes) = sent {
        channel.count_get(bytes);
    }
    sender.submit(0, 0, Vec::new(), Some(ending))?;
    sender.free(0).map(|()| sent)
}

fn open(catalog: &Catalog, access_key: &str, ticket: &[u8]) -> Result<Scan> {
    let unknown = |cause| ServiceError::new(Code::NOT_FOUND, cause);
    let name = str::from_utf8(ticket).ok().and_then(|name| name.split_once('/'));
    let (bucket, key) = name.ok_or_else(|| unknown("a ticket is BUCKET/KEY"))?;
    let reader = catalog.served(access_key, bucket, Need::Read(key))?.get(key)?;
    Scan::new(reader.ok_or_else(|| unknown("there is no such key"))?)
}

impl StreamSender<'_> {
    /// Returns how the stream ends.
    fn feed(&mut self, scan: &mut Scan) -> Result<Result<()>> {
        loop {
            // One byte more, so that even an empty buffer at its end has an address within it.
            let (start, mut needed, mut messages, mut ending): (_, _, _, Ending) =
                (scan.position, 1, 0, None);
            while needed < RUN_BYTES && ending.is_none() {
                match scan.next() {
                    Ok(Some(message)) => {
                        needed +=
                            message.length + if self.wants_addresses { message.addresses_length } else { 0 };
                        messages += 1;
                    }
                    end => ending = Some(end.map(drop)),
                }
            }
            if messages > 0 {
                let run = start..scan.position;
                match self.slot_for(needed).and_then(|slot| Ok((slot, extents(scan, run)?))) {
                    Ok((slot, extents)) => self.submit(slot, messages, extents, None)?,
                    Err(error) => return Ok(Err(error)),
                }
            }
            if let Some(ending) = ending {
                return Ok(ending);
            }
        }
    }

    fn free(&mut self, slot: usize) -> Result<()> {
        let Some(run) = self.slots[slot].1.take() else { return Ok(()) };
        Ok(self.channel.finish(run, self.channel.idle_limit()).map(drop)?)
    }

    /// If the quota allows no more memory, the stream makes do with what it has.
    fn slot_for(&mut self, needed: u64) -> Result<usize> {
        let slot = if needed > SHARED_BYTES_MAX { 0 } else { self.runs as usize % RUNS_MAX };
        let (capacity, wanted) = (&mut self.slots[slot].0, needed.next_multiple_of(CAPACITY_GRAIN));
        let Err(refusal) = wanted.checked_sub(*capacity).map_or(Ok(()), |more| self.channel.claim(more))
        else {
            *capacity = wanted.max(*capacity);
            return Ok(slot);
        };
        Ok(self.slots.iter().position(|(capacity, _)| *capacity >= needed).ok_or(refusal)?)
    }

    fn submit(&mut self, slot: usize, messages: u32, extents: Vec<Extent>, ending: Ending) -> Result<()> {
        self.free(slot)?;
        let (files, extents) = extents.into_iter().unzip();
        let end = self.sequence.wrapping_add(messages);
        let spec = RunSpec {
            number: self.runs,
            slot,
            capacity: self.slots[slot].0,
            sequences: (std::mem::replace(&mut self.sequence, end), end),
            extents,
            wants_addresses: self.wants_addresses,
            ending: ending.map(|ending| ending.map_err(|ServiceError { code, cause }| (code.0, cause))),
        };
        self.slots[slot].1 = Some(self.channel.begin(RdmaChannelRequest::SendRun(spec), files)?);
        self.runs = self.runs.wrapping_add(1);
        Ok(())
    }
}

type Extent = (std::fs::File, Range<u64>);

/// A part has 5 MiB at least, so one command can carry them all.
fn extents(scan: &Scan, mut range: Range<u64>) -> Result<Vec<Extent>> {
    Ok(std::iter::from_fn(|| scan.reader.next_extent(&mut range).transpose()).collect::<Result<_, _>>()?)
}
