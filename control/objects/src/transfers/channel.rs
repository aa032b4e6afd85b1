//! One request's use of the RDMA channel behind an S3 session or channel, or a message service. Every call can block.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::time::{Duration, Instant};

use oneshot::RecvTimeoutError;
use rocewell_boundary::{
    Direction, PendingReply, RdmaChannelKind, RdmaChannelRequest, RdmaChannelSpec, Remote, Reply, Request,
    RequestError, SessionId, Transfer,
};
use rocewell_wire::blob::ConnectionBlob;
use rustix::io::{ReadWriteFlags, preadv2};
use uuid::Uuid;
use zerocopy::IntoBytes;

use super::{ECHO_OWNER, Entry, Kind, Origin, Plan, Rdma, Result, Stage, TransferError, Transfers, Usage};
use crate::digest::{Algorithm, Digests};
use crate::store::{Reader, Sealed};
use crate::{Bucket, StoreError};

/// The dataplane ends an RDMA channel that stalls. These two end one that crawls.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const BYTES_A_SECOND_MIN: u64 = 1 << 20;
/// Each holds a thread even after its HTTP client has gone, and plain requests need threads too.
const MOVING_MAX: usize = crate::blocking::S3_THREADS_MAX / 2;
/// So that a client that opens one after closing another finds its quota free.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// It does not expire while this lasts.
pub struct RdmaChannel<'a> {
    transfers: &'a Transfers,
    pub id: SessionId,
    kind: Kind,
}

/// Our end of a new RDMA channel.
pub struct Opened {
    pub blob: ConnectionBlob,
    pub put_buffer: Option<Remote>,
}

impl Transfers {
    /// A session if it has a `plan`, and otherwise a channel. `psn` is the first that the client will send.
    pub(crate) fn open(
        &self,
        origin: &Origin,
        host: &str,
        psn: u32,
        kind: RdmaChannelKind,
        plan: Option<Plan>,
    ) -> Result<(RdmaChannel<'_>, Opened)> {
        let (Rdma::Beside(local) | Rdma::Apart(local)) = origin.rdma else {
            return Err(TransferError::NoFabric("RDMA is off on this listener".to_owned()));
        };
        let owner = if kind == RdmaChannelKind::Echo { ECHO_OWNER } else { host };
        let channel = self.enter(owner, plan, kind.staging_bytes())?;
        let (listener, peer, host) = (origin.listener.clone(), origin.peer, host.to_owned());
        // Control's loop chooses the CPU.
        let spec = RdmaChannelSpec { listener, peer, local, cpu: 0, host, psn, kind };
        let Reply::QueuePair { blob, put_buffer } = channel.execute(RdmaChannelRequest::Open(spec))? else {
            unreachable!("that is how an opening is answered");
        };
        self.lock().counts(channel.kind).opened += 1;
        let blob = ConnectionBlob::parse(&blob).expect("the dataplane made it");
        Ok((channel, Opened { blob, put_buffer }))
    }

    fn enter(&self, owner: &str, plan: Option<Plan>, staging_bytes: u64) -> Result<RdmaChannel<'_>> {
        let claim = Usage { sessions: plan.is_some().into(), channels: plan.is_none().into(), staging_bytes };
        let (stage, last_used) = (Stage::Open, Instant::now());
        let entry = Entry { owner: owner.into(), plan, claim, stage, users: 1, last_used, watcher: None };
        let (table, kind, id) = (&mut *self.lock(), entry.kind(), SessionId(Uuid::new_v4()));
        if !self.requester.is_linked() {
            return Err(TransferError::Unlinked);
        }
        table.stats.charge(owner, claim, &table.limits).inspect_err(|_| table.counts(kind).refused += 1)?;
        table.entries.insert(id, entry);
        Ok(RdmaChannel { transfers: self, id, kind })
    }

    /// Another's is as unknown as one that never was.
    pub(crate) fn find(&self, kind: Kind, name: u128, owner: &str) -> Result<RdmaChannel<'_>> {
        let (mut table, id) = (self.lock(), SessionId(Uuid::from_u128(name)));
        let is_it = |entry: &&mut Entry| entry.owner == owner && entry.kind() == kind && !entry.is_closing();
        table.entries.get_mut(&id).filter(is_it).ok_or(TransferError::Unknown)?.users += 1;
        Ok(RdmaChannel { transfers: self, id, kind })
    }
}

impl RdmaChannel<'_> {
    /// What its client calls it.
    pub fn name(&self) -> u128 {
        self.id.0.as_u128()
    }

    /// Of a session.
    pub fn plan(&self, cookie: Option<u32>) -> Result<Plan> {
        let plan = self.transfers.lock().entries.get(&self.id).and_then(|entry| entry.plan.clone());
        let is_its = |plan: &Plan| cookie.is_none_or(|cookie| cookie == plan.cookie);
        Some(plan.ok_or(TransferError::Unknown)?).filter(is_its).ok_or(TransferError::WrongCookie)
    }

    /// Claims a session's one transfer.
    pub fn spend(&self) -> Result<()> {
        let mut table = self.transfers.lock();
        let entry = table.entries.get_mut(&self.id).filter(|entry| entry.stage == Stage::Open);
        entry.ok_or(TransferError::Spent)?.stage = Stage::Spent;
        Ok(())
    }

    pub fn connect(&self, peer: &ConnectionBlob) -> Result<()> {
        self.execute(RdmaChannelRequest::Connect { blob: peer.as_bytes().to_vec() }).map(drop)
    }

    /// Writes a range of an object to the client's memory. The last WRITE carries `immediate`.
    pub fn send(
        &self,
        reader: &Reader,
        mut range: Range<u64>,
        mut to: Remote,
        immediate: Option<u32>,
    ) -> Result<()> {
        let bytes = range.end - range.start;
        while let Some((file, Range { start: offset, end })) = reader.next_extent(&mut range)? {
            let (length, immediate) = (end - offset, immediate.filter(|_| range.is_empty()));
            let direction = Direction::Send { to, immediate, is_cached: is_cached(&file, offset) };
            let transfer = Transfer { offset, length, direction, digest: None };
            let outcome = self.transfer(transfer, file, |error| reader.note(range.start - length, error));
            // That a file was cut short says more than the read that it failed.
            reader.verify()?;
            outcome?;
            to.address = to.address.wrapping_add(length);
        }
        self.count_get(bytes);
        Ok(())
    }

    pub fn count_get(&self, bytes: u64) {
        let mut table = self.transfers.lock();
        let counts = table.counts(self.kind);
        (counts.gets, counts.get_bytes) = (counts.gets + 1, counts.get_bytes + bytes);
    }

    /// Adds to its share of the staging memory.
    pub fn claim(&self, staging_bytes: u64) -> Result<()> {
        let table = &mut *self.transfers.lock();
        let entry = table.entries.get_mut(&self.id).ok_or(TransferError::Unknown)?;
        table.stats.charge(&entry.owner, Usage { staging_bytes, ..Usage::default() }, &table.limits)?;
        entry.claim.staging_bytes += staging_bytes;
        Ok(())
    }

    /// How long a channel may stand still.
    pub fn idle_limit(&self) -> Duration {
        Duration::from_secs(self.transfers.lock().limits.channel_idle_seconds.into())
    }

    /// Makes a durable body of `length` bytes, more than zero, that come from the client.
    pub fn receive(
        &self,
        bucket: &Bucket,
        length: u64,
        direction: Direction,
        algorithm: Algorithm,
    ) -> Result<Sealed> {
        let transfer = Transfer { offset: 0, length, direction, digest: Some(algorithm) };
        let sealed = bucket.draft()?.seal_filled(length, |file| -> Result<Digests> {
            match self.transfer(transfer, file, |error| bucket.note(error))? {
                Reply::Digests(digests) => Ok(digests),
                _ => unreachable!("what comes in is answered with its digests"),
            }
        })?;
        let mut table = self.transfers.lock();
        let counts = table.counts(self.kind);
        (counts.puts, counts.put_bytes) = (counts.puts + 1, counts.put_bytes + length);
        Ok(sealed)
    }

    /// At its owner's request, or because its work is done.
    pub fn close(&self) {
        let (watcher, freed) = oneshot::channel();
        let mut table = self.transfers.lock();
        self.transfers.close(&mut table, self.id, false);
        let Some(entry) = table.entries.get_mut(&self.id) else { return };
        entry.watcher = Some(watcher);
        drop(table);
        _ = freed.recv_timeout(CLOSE_TIMEOUT);
    }

    fn execute(&self, request: RdmaChannelRequest) -> Result<Reply> {
        self.finish(self.begin(request, Vec::new())?, REQUEST_TIMEOUT)
    }

    /// `note` is given a failure of the file.
    fn transfer(&self, transfer: Transfer, file: File, note: impl FnOnce(&StoreError)) -> Result<Reply> {
        let limit = REQUEST_TIMEOUT + Duration::from_secs(transfer.length / BYTES_A_SECOND_MIN);
        let run =
            |_permit| self.finish(self.begin(RdmaChannelRequest::Transfer(transfer), vec![file])?, limit);
        let outcome = TransferPermit::take(self.transfers, self.id).and_then(run);
        if !matches!(outcome, Ok(_) | Err(TransferError::Full(_))) {
            self.transfers.lock().counts(self.kind).failures += 1;
        }
        if let Err(TransferError::Store(error)) = &outcome {
            note(error);
        }
        outcome
    }

    pub fn begin(&self, request: RdmaChannelRequest, files: Vec<File>) -> Result<PendingReply> {
        let table = self.transfers.lock();
        table.entries.get(&self.id).filter(|entry| !entry.is_closing()).ok_or_else(ended)?;
        let descriptors = files.into_iter().map(File::into).collect();
        Ok(self.transfers.requester.submit(Request::RdmaChannel(self.id, request), descriptors))
    }

    /// The RDMA channel is closed if that takes too long.
    pub fn finish(&self, reply: PendingReply, limit: Duration) -> Result<Reply> {
        match reply.recv_timeout(limit) {
            Ok(outcome) => Ok(outcome?),
            Err(RecvTimeoutError::Disconnected) => Err(TransferError::Unlinked),
            Err(RecvTimeoutError::Timeout) => {
                self.close();
                Err(TransferError::Failed(format!("it took more than {} s", limit.as_secs())))
            }
        }
    }
}

/// For an RDMA channel that was there when its request found it.
fn ended() -> TransferError {
    TransferError::Failed("its connection has ended".to_owned())
}

/// Counts a transfer among those under way.
struct TransferPermit<'a>(&'a Transfers, String);

impl<'a> TransferPermit<'a> {
    fn take(transfers: &'a Transfers, id: SessionId) -> Result<Self> {
        let table = &mut *transfers.lock();
        let owner = table.entries.get(&id).ok_or_else(ended)?.owner.clone();
        let (own, all) =
            (table.moving.get(&owner).copied().unwrap_or(0), table.moving.values().sum::<usize>());
        if own >= MOVING_MAX / 2 || all >= MOVING_MAX {
            let cause = format!("the limit is {MOVING_MAX} transfers at a time, and half for one key");
            return Err(TransferError::Full(cause));
        }
        *table.moving.entry(owner.clone()).or_default() += 1;
        Ok(Self(transfers, owner))
    }
}

impl Drop for TransferPermit<'_> {
    fn drop(&mut self) {
        let moving = &mut self.0.lock().moving;
        if let Some((owner, count @ 2..)) = moving.remove_entry(&self.1) {
            moving.insert(owner, count - 1);
        }
    }
}

impl From<RequestError> for TransferError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::NoFabric(_) => Self::NoFabric(error.to_string()),
            RequestError::Full(cause) => Self::Full(cause),
            RequestError::Invalid(cause) => Self::Invalid(cause),
            RequestError::Disk(errno) => {
                StoreError::Io { action: "move a body", source: io::Error::from_raw_os_error(errno) }.into()
            }
            RequestError::Ended(reason) => Self::Failed(reason),
            other => Self::Failed(other.to_string()),
        }
    }
}

impl Drop for RdmaChannel<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.transfers.lock().entries.get_mut(&self.id) {
            (entry.users, entry.last_used) = (entry.users - 1, Instant::now());
        }
    }
}

/// A hint, from one byte: whether the core can read the file without waiting.
fn is_cached(file: &File, offset: u64) -> bool {
    preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) == Ok(1)
}
