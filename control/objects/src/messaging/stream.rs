//! Cuts an Arrow stream into runs, and keeps a few of them with the dataplane.

use rocewell_boundary::{PendingReply, RUNS_MAX, RdmaChannelRequest, Reply, RunSpec};
use rocewell_wire::arrow::Ticket;
use rocewell_wire::direct::Code;

use super::refusals::Refusals;
use super::report::Report;
use super::scan::{Extent, Scan, Source};
use super::{Result, ServiceError};
use crate::Catalog;
use crate::catalog::Need;
use crate::store::Reader;
use crate::transfers::RdmaChannel;

/// A run takes messages until it has this much.
const RUN_BYTES: u64 = 4 << 20;
const CAPACITY_GRAIN: u64 = 1 << 20;
/// Longer runs all use one slot, and so go one at a time.
const SHARED_BYTES_MAX: u64 = 32 << 20;
/// A decoder is slower than the wire, and its runs are held twice.
const DECODED_RUNS_MAX: usize = 2;

type Ending = Option<Result<()>>;

struct StreamSender<'a> {
    channel: &'a RdmaChannel<'a>,
    wants_addresses: bool,
    slots: [Slot; RUNS_MAX],
    runs: u32,
    sequence: u32,
}

#[derive(Default)]
struct Slot {
    capacity: u64,
    /// The run that is using it, and where that starts in its source.
    run: Option<PendingReply>,
    start: u64,
}

/// What is wrong with the ticket or its object goes to the client as a message. An error is the connection's end.
/// Otherwise it gives the bytes that were sent, or the code that the client was told.
pub fn serve(
    catalog: &Catalog,
    access_key: &str,
    channel: &RdmaChannel<'_>,
    ticket: Reply,
    polling_cpus: &[usize],
    refusals: &Refusals<'_>,
    report: &mut Report,
) -> Result<Result<u64, Code>> {
    let Reply::Ticket { name, wants_addresses } = ticket else {
        unreachable!("that is how `Listen` is answered")
    };
    let ticket = Ticket::parse(&name).map_err(|error| ServiceError::new(Code::INVALID_VALUE, error));
    let ticket = ticket.inspect_err(|error| refusals.record_error(error, None));
    report.asked_for(ticket.as_ref().map_or("", |ticket| ticket.object));
    let mut sender =
        StreamSender { channel, wants_addresses, slots: Default::default(), runs: 0, sequence: 0 };
    // The object's files stay for as long as this does.
    let mut scan = ticket.and_then(|ticket| {
        let reader = open(catalog, access_key, ticket.object, refusals)?;
        Source::open(reader, &ticket, channel, polling_cpus).map(Scan::new)
    });
    let ending = match &mut scan {
        Ok(scan) => sender.feed(scan)?,
        Err(error) => Err(error.clone()),
    };
    // The other endings are about the object, or have been recorded.
    if let Err(error @ ServiceError { code: Code::FULL, .. }) = &ending {
        refusals.record_error(error, None);
    }
    (0..RUNS_MAX).try_for_each(|slot| sender.free(slot))?;
    // The dataplane has read all by now.
    let ending = scan.as_ref().map_or(Ok(()), |scan| Ok(scan.source.reader.verify()?)).and(ending);
    let sent = ending.as_ref().and(scan.as_ref()).map(|scan| scan.position).map_err(|error| error.code);
    drop(scan);
    if let Ok(bytes) = sent {
        channel.count_get(bytes);
    }
    sender.submit(0, 0, Vec::new(), Some(ending))?;
    sender.free(0).map(|()| sent)
}

fn open(catalog: &Catalog, access_key: &str, object: &str, refusals: &Refusals<'_>) -> Result<Reader> {
    let unknown = |cause| ServiceError::new(Code::NOT_FOUND, cause);
    let (bucket, key) = object.split_once('/').ok_or_else(|| unknown("a ticket is BUCKET/KEY"))?;
    let served = catalog.served(access_key, bucket, Need::Read(key));
    let reader = served.map_err(|denial| refusals.record_denial(denial, bucket))?.get(key)?;
    reader.ok_or_else(|| unknown("there is no such key"))
}

impl StreamSender<'_> {
    /// Returns how the stream ends.
    fn feed(&mut self, scan: &mut Scan<'_>) -> Result<Result<()>> {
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
                let slots = if scan.source.is_decoded() { DECODED_RUNS_MAX } else { RUNS_MAX };
                let slot = self.slot_for(needed, slots);
                let (slot, extents) =
                    match slot.and_then(|slot| Ok((slot, scan.source.extents(start..scan.position)?))) {
                        Ok(run) => run,
                        Err(error) => return Ok(Err(error)),
                    };
                self.submit(slot, messages, extents, None)?;
                self.slots[slot].start = start;
                let busy = self.slots.iter().filter(|slot| slot.run.is_some());
                scan.source.release(busy.map(|slot| slot.start).fold(start, u64::min))?;
            }
            if let Some(ending) = ending {
                return Ok(ending);
            }
        }
    }

    fn free(&mut self, slot: usize) -> Result<()> {
        let Some(run) = self.slots[slot].run.take() else { return Ok(()) };
        Ok(self.channel.finish(run, self.channel.idle_limit()).map(drop)?)
    }

    /// If the quota allows no more memory, the stream makes do with what it has.
    fn slot_for(&mut self, needed: u64, slots: usize) -> Result<usize> {
        let slot = if needed > SHARED_BYTES_MAX { 0 } else { self.runs as usize % slots };
        let (capacity, wanted) = (&mut self.slots[slot].capacity, needed.next_multiple_of(CAPACITY_GRAIN));
        let Err(refusal) = wanted.checked_sub(*capacity).map_or(Ok(()), |more| self.channel.claim(more))
        else {
            *capacity = wanted.max(*capacity);
            return Ok(slot);
        };
        Ok(self.slots.iter().position(|slot| slot.capacity >= needed).ok_or(refusal)?)
    }

    fn submit(&mut self, slot: usize, messages: u32, extents: Vec<Extent>, ending: Ending) -> Result<()> {
        self.free(slot)?;
        let (files, extents) = extents.into_iter().unzip();
        let end = self.sequence.wrapping_add(messages);
        let spec = RunSpec {
            number: self.runs,
            slot,
            capacity: self.slots[slot].capacity,
            sequences: (std::mem::replace(&mut self.sequence, end), end),
            extents,
            wants_addresses: self.wants_addresses,
            ending: ending.map(|ending| ending.map_err(|ServiceError { code, cause }| (code.0, cause))),
        };
        self.slots[slot].run = Some(self.channel.begin(RdmaChannelRequest::SendRun(spec), files)?);
        self.runs = self.runs.wrapping_add(1);
        Ok(())
    }
}
