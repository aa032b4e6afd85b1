//! A core's share of the provider: its queue pairs joined to its socket.

use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rocewell_engine::{Slab, Span, Time, Wakeup};

use super::counters::Counters;
use super::ip_ids::IpIds;
use super::packet_socket::PacketSocket;
use super::queue_pair::{Identity, QueuePair};
use super::rc::Transport;
use super::regions::{RegionGuard, Regions};
use super::send_batch::SendBatch;
use crate::{Completion, Handle, Local, PostError, Work};

pub struct Worker {
    pub(super) socket_index: u8,
    pub(super) transport: Transport,
    /// Of the attached queue pairs. It gives out the same keys as the transport.
    pub(super) identities: Slab<Box<Identity>>,
    pub(super) socket: PacketSocket,
    /// Every packet that is still to be handled came after this.
    pub(super) drained_at: Time,
    pub(super) batch: SendBatch,
    pub(super) regions: Arc<Regions>,
    pub(super) counters: Counters,
}

impl crate::Worker for Worker {
    type QueuePair = QueuePair;

    fn attach(&mut self, queue_pair: QueuePair, tag: u32) -> Handle {
        let socket_index = super::socket_index(queue_pair.rc.qpn);
        assert_eq!(socket_index, self.socket_index, "the queue pair was made for this worker");
        let handle = self.transport.attach(queue_pair.rc, tag);
        assert_eq!(self.identities.insert(queue_pair.identity).ok(), Some(handle.0));
        handle
    }

    #[inline]
    fn post_shared_receive(&mut self, id: u32, buffer: Local) -> Result<(), PostError> {
        self.transport.post_shared_receive(id, buffer.span)
    }

    #[inline]
    fn post_receive(&mut self, queue_pair: Handle, id: u32, buffer: Local) -> Result<(), PostError> {
        self.transport.post_receive(queue_pair, id, buffer.span)
    }

    #[inline]
    fn post(&mut self, queue_pair: Handle, work: Work<'_>) -> Result<(), PostError> {
        self.transport.post(queue_pair, &work)
    }

    fn acknowledgements(&self, queue_pair: Handle) -> u32 {
        self.transport.acknowledgements(queue_pair)
    }

    fn relocate(&mut self, queue_pair: Handle, id: u32, copy: Span) {
        self.transport.relocate(queue_pair, id, copy);
    }

    fn flush(&mut self, now: Time) {
        let mut is_done = !self.transport.wants_to_send();
        while !is_done {
            let mut regions = RegionGuard::new(&self.regions);
            is_done = self.transport.poll_transmit(now, &mut regions, &self.counters, &mut self.batch);
            // The send takes long, and a region that is being dropped must not wait for it.
            drop(regions);
            self.socket.send(&mut self.batch, &self.counters);
        }
    }

    fn poll(&mut self, now: Time, out: &mut Vec<Completion>) -> usize {
        let (before, mut packets) = (out.len(), 0);
        self.transport.poll_completions(out);
        if out.len() < out.capacity() {
            let mut regions = RegionGuard::new(&self.regions);
            packets = self.socket.receive(&self.counters, |packet| {
                // The clock is read afresh, as this thread may have been paused since `now`.
                let is_likely = |ids: &mut IpIds, id| ids.admits(id, self.drained_at, Time::now);
                self.transport.handle_packet(now, packet, is_likely, &mut regions, &self.counters, out);
                if out.len() < out.capacity() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            if self.socket.is_drained() {
                self.drained_at = now;
            }
        }
        self.transport.handle_timeouts(now, &self.counters);
        self.transport.poll_completions(out);
        packets.max(out.len() - before)
    }

    fn close(&mut self, queue_pair: Handle, now: Time) {
        self.transport.close(queue_pair);
        // The peer may be waiting for the last ACK or NAK.
        self.flush(now);
    }

    fn detach(&mut self, queue_pair: Handle) -> QueuePair {
        let identity = self.identities.remove(queue_pair.0).expect("the queue pair is attached");
        QueuePair { identity, rc: self.transport.detach(queue_pair) }
    }

    fn arm(&mut self, now: Time) -> Wakeup {
        self.transport.release_acks(now, &self.counters);
        self.flush(now);
        if self.socket.has_backlog() { Wakeup::Now } else { self.transport.arm() }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.descriptor()
    }
}
