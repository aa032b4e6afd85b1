//! Finds the sockets that are ready, and takes their input to their connections.

use std::os::fd::{AsFd, BorrowedFd};

use rocewell_core::{CloseReason, ConnectionIndex, Device, Pass, Table};
use rocewell_engine::{Time, Wakeup};

use super::Tcp;
use super::sockets::Readiness;
use crate::io::{BlockConnection, Transport};
use crate::limits::SLOW_ADMIN_QUEUES_MAX;

type TcpTable = Table<BlockConnection<Tcp>>;

impl Device<TcpTable> for Tcp {
    #[inline]
    fn poll(table: &mut TcpTable, pass: &mut Pass<'_, Tcp>) -> usize {
        let now = pass.resources.now;
        while pass.device.slow.len() > SLOW_ADMIN_QUEUES_MAX
            && let Some(oldest) = pass.device.slow.pop_front()
        {
            table.close(oldest, CloseReason::TooManySlow, pass);
        }
        let mut active = 0;
        if let Some(index) = pass.device.sockets.busy_polled() {
            let may_be_ready =
                table.open(index, pass).is_some_and(|(BlockConnection { link, .. }, context)| {
                    context.device.sockets.may_be_ready(link.socket.as_fd(), !link.backlog.is_empty())
                });
            let was_active = may_be_ready && service(table, index, Readiness::BOTH, pass);
            active += usize::from(was_active);
            if pass.device.sockets.has_gone_idle(was_active, now)
                && let Some((BlockConnection { link, .. }, context)) = table.open(index, pass)
                && let Err(error) =
                    context.device.sockets.demote(link.socket.as_fd(), !link.backlog.is_empty())
            {
                table.close(index, error.into(), pass);
            }
        }
        for event in 0..pass.device.sockets.wait(now) {
            let (index, readiness) = pass.device.sockets.event(event);
            active += usize::from(service(table, index, readiness, pass));
            if let Some((connection, context)) = table.open(index, pass) {
                context.device.sockets.note_event(index, connection.link.socket.as_fd(), now);
            }
        }
        active
    }

    fn arm(&mut self, _: Time) -> Wakeup {
        // A busy-polled socket is not in the epoll set. It goes back there after a quiet spell.
        let is_busy = self.sockets.busy_polled().is_some() || self.slow.len() > SLOW_ADMIN_QUEUES_MAX;
        if is_busy { Wakeup::Now } else { self.sockets.arm() }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sockets.descriptor()
    }
}

/// Returns whether the socket had anything for us.
fn service(table: &mut TcpTable, index: ConnectionIndex, ready: Readiness, pass: &mut Pass<'_, Tcp>) -> bool {
    let Some((connection, context)) = table.open(index, pass) else { return false };
    let context = &mut connection.with(context);
    let outcome = context.service(ready);
    // Even after an error: the batch is shared, and what was answered before it should arrive.
    match Transport::flush(context).and(outcome) {
        Ok(false) => return false,
        Ok(true) if context.queue.is_backlogged => table.wake(index),
        Ok(true) if !context.queue.slots.is_empty() => table.watch(index, pass),
        Ok(true) => {}
        Err(reason) => {
            let reason = context.link.explain(reason);
            table.close(index, reason, pass)
        }
    }
    true
}
