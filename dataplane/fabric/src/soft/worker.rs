//! A core's share of the provider: its queue pairs joined to its socket.

use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rocewell_engine::{Slab, Span, Time, Wakeup};

use super::counters::{Counter, Counters};
use super::ip_ids::IpIds;
use super::packet_socket::PacketSocket;
use super::queue_pair::{Identity, QueuePair};
use super::rc::Transport;
use super::regions::{RegionGuard, Regions};
use super::send_batch::SendBatch;
use crate::{Completion, Handle, Local, PostError, Work};

/// Linux's connection tracking forgets a UDP flow that has had no answer after 30 s.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Worker {
    pub(super) socket_index: u8,
    pub(super) transport: Transport,
    /// Of the attached queue pairs. It gives out the same keys as the transport.
    pub(super) identities: Slab<Box<Identity>>,
    pub(super) socket: PacketSocket,
    /// Every packet that is still to be handled came after this.
    pub(super) drained_at: Time,
    pub(super) keep_alive_due: Time,
    pub(super) batch: SendBatch,
    pub(super) regions: Arc<Regions>,
    pub(super) counters: Counters,
}

impl Worker {
    /// A firewall that knows only RoCE's port lets a peer reach a dynamic one only in answer. And the peer may well
    /// be the first to send, as with an object's bytes.
    #[cold]
    fn keep_alive(&mut self, now: Time) {
        self.keep_alive_due = Time::NEVER;
        for peer in self.transport.peers() {
            self.socket.send_keep_alive(peer, &self.counters);
            self.keep_alive_due = now + KEEP_ALIVE_INTERVAL;
        }
    }
}

impl crate::Worker for Worker {
    type QueuePair = QueuePair;

    fn attach(&mut self, queue_pair: QueuePair, tag: u32) -> Handle {
        let socket_index = super::socket_index(queue_pair.rc.qpn);
        assert_eq!(socket_index, self.socket_index, "the queue pair was made for this worker");
        let handle = self.transport.attach(queue_pair.rc, tag);
        assert_eq!(self.identities.insert(queue_pair.identity).ok(), Some(handle.0));
        if self.socket.has_dynamic_port() {
            self.keep_alive_due = Time(0);
        }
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

    fn loss_counters(&self) -> Vec<(&'static str, u64)> {
        let counters = [
            ("roce_packets_sent", Counter::PacketsSent),
            ("roce_packets_resent", Counter::Retransmitted),
            ("roce_timeouts", Counter::Timeouts),
            ("roce_naks_received", Counter::NaksReceived),
            ("roce_naks_sent", Counter::NaksSent),
            ("roce_socket_drops", Counter::SocketFull),
        ];
        counters.map(|(name, counter)| (name, self.counters.get(counter))).into()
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
        if now >= self.keep_alive_due {
            self.keep_alive(now);
        }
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
        if self.socket.has_backlog() {
            Wakeup::Now
        } else {
            self.transport.arm().min(Wakeup::At(self.keep_alive_due))
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.descriptor()
    }
}
