//! One protocol's connections in one poll group, from attaching to teardown.
//!
//! Only connections that have something to do are visited, so idle ones cost no time.

use std::collections::VecDeque;

use rocewell_engine::{Time, Timer};
use rocewell_volume::Owner;

use crate::limits::{RETRY, REVIEW, SWEEP};
use crate::{
    CloseReason, Connection, ConnectionCommand, ConnectionEvent, ConnectionIndex, Context, Next, Pass,
    Protocol, Resources, Tables,
};

const EVENTS_EXPECTED: usize = 1024;
/// A table's timers, which are numbered on from those of the protocol before it.
const SWEEP_TIMER: u16 = 0;
const REVIEW_TIMER: u16 = 1;
const RETRY_TIMER: u16 = 2;
const ALARM_TIMER: u16 = 3;
const TIMERS: u16 = 4;

type PassOf<'a, C> = Pass<'a, <C as Connection>::Device>;
type Found<'a, C> = Option<(&'a mut C, Context<'a, C>)>;

struct Entry<C> {
    connection: Box<C>,
    closing: Option<CloseReason>,
    /// Whether it is in each of the table's lists.
    is_ready: bool,
    is_blocked: bool,
    is_watched: bool,
    /// Its queue pairs have gone ahead of it.
    is_lingering: bool,
    /// From its latest [`Next::At`], while it is in `timed`.
    wake_at: Option<Time>,
}

impl<C: Connection> Entry<C> {
    fn is_disconnected(&self) -> bool {
        self.is_lingering || self.closing.is_some() && self.connection.is_disconnected()
    }
}

pub struct Table<C: Connection> {
    pub(crate) protocol: Protocol<C>,
    entries: Vec<Option<Entry<C>>>,
    count: usize,
    /// To be served in this pass.
    ready: VecDeque<ConnectionIndex>,
    /// Those that wait for something that other connections may free, longest wait first.
    blocked: VecDeque<ConnectionIndex>,
    /// For the next review.
    watched: VecDeque<ConnectionIndex>,
    /// Those that wait for a time, and the earliest of those times.
    timed: VecDeque<ConnectionIndex>,
    alarm: Time,
    releases_seen: u64,
    is_retry_set: bool,
}

impl<C: Connection> Table<C> {
    /// `id` tells it from its poll group's other tables. Indexes stay below `connections_max`.
    pub fn new(id: u16, owner: Owner, shared: C::Shared, connections_max: usize) -> Self {
        let list = || VecDeque::with_capacity(connections_max);
        Self {
            protocol: Protocol { shared, owner, id, events: VecDeque::with_capacity(EVENTS_EXPECTED) },
            entries: Vec::with_capacity(connections_max),
            count: 0,
            ready: list(),
            blocked: list(),
            watched: list(),
            timed: list(),
            alarm: Time::NEVER,
            releases_seen: 0,
            is_retry_set: false,
        }
    }

    pub fn attach(&mut self, index: ConnectionIndex, connection: Box<C>, pass: &mut PassOf<'_, C>) {
        self.entries.resize_with(self.entries.len().max(index.0 as usize + 1), || None);
        let (closing, [is_ready, is_blocked, is_watched, is_lingering]) = (None, [false; 4]);
        self.entries[index.0 as usize] = Some(Entry {
            connection,
            closing,
            is_ready,
            is_blocked,
            is_watched,
            is_lingering,
            wake_at: None,
        });
        self.count += 1;
        if self.count == 1 {
            self.set_timer(SWEEP_TIMER, SWEEP, pass);
        }
        self.visit(index, pass, C::attach);
    }

    pub fn handle_command(&mut self, index: ConnectionIndex, command: C::Command, pass: &mut PassOf<'_, C>) {
        match self.open(index, pass) {
            Some((connection, context)) => connection.handle_command(command, context),
            None => C::refuse(command).into_iter().for_each(|event| self.protocol.report(index, event)),
        }
        self.wake(index);
    }

    /// For the main thread, in order.
    #[inline]
    pub fn next_event(&mut self) -> Option<(ConnectionIndex, ConnectionEvent<C::Event>)> {
        self.protocol.events.pop_front()
    }

    /// A connection that has not begun to close.
    #[inline]
    pub fn open<'a>(&'a mut self, index: ConnectionIndex, pass: &'a mut PassOf<'_, C>) -> Found<'a, C> {
        self.entry(index).filter(|entry| entry.closing.is_none())?;
        self.any(index, pass)
    }

    /// A connection that is open or closing.
    #[inline]
    pub(crate) fn any<'a>(&'a mut self, index: ConnectionIndex, pass: &'a mut PassOf<'_, C>) -> Found<'a, C> {
        let entry = self.entries.get_mut(index.0 as usize)?.as_mut()?;
        Some((&mut entry.connection, pass.context(&mut self.protocol)))
    }

    /// Gives an open connection some input, and has it served in this pass. False if it is not open.
    #[inline]
    pub(crate) fn visit(
        &mut self,
        index: ConnectionIndex,
        pass: &mut PassOf<'_, C>,
        input: impl FnOnce(&mut C, Context<'_, C>) -> Result<(), CloseReason>,
    ) -> bool {
        let Some((connection, context)) = self.open(index, pass) else { return false };
        match input(connection, context) {
            Ok(()) => self.wake(index),
            Err(reason) => self.close(index, reason, pass),
        }
        true
    }

    /// Has the connection served in this pass.
    #[inline]
    pub fn wake(&mut self, index: ConnectionIndex) {
        if self.entry(index).is_some_and(|entry| !std::mem::replace(&mut entry.is_ready, true)) {
            self.ready.push_back(index);
        }
    }

    /// Has the connection reviewed, for as long as it asks.
    #[inline]
    pub fn watch(&mut self, index: ConnectionIndex, pass: &mut PassOf<'_, C>) {
        if self.entry(index).is_some_and(|entry| !std::mem::replace(&mut entry.is_watched, true)) {
            if self.watched.is_empty() {
                self.set_timer(REVIEW_TIMER, REVIEW, pass);
            }
            self.watched.push_back(index);
        }
    }

    /// Work that has not started is dropped. What a volume has runs to its end first.
    #[cold]
    pub fn close(&mut self, index: ConnectionIndex, reason: CloseReason, pass: &mut PassOf<'_, C>) {
        if let Some((connection, context)) = self.open(index, pass) {
            connection.close(reason, context);
            self.entry(index).expect("it was open").closing = Some(reason);
            self.wake(index);
        }
    }

    #[inline]
    fn entry(&mut self, index: ConnectionIndex) -> Option<&mut Entry<C>> {
        self.entries.get_mut(index.0 as usize)?.as_mut()
    }

    fn set_timer(&self, timer: u16, delay: std::time::Duration, pass: &mut PassOf<'_, C>) {
        pass.timers.set(Timer(self.protocol.id * TIMERS + timer), pass.resources.now + delay);
    }

    fn set_alarm_by(&mut self, time: Time, pass: &mut PassOf<'_, C>) {
        if time < self.alarm {
            self.alarm = time;
            self.set_timer(ALARM_TIMER, time - pass.resources.now, pass);
        }
    }

    fn wake_timed(&mut self, pass: &mut PassOf<'_, C>) {
        let (now, mut earliest) = (pass.resources.now, Time::NEVER);
        for _ in 0..self.timed.len() {
            let index = self.timed.pop_front().expect("it was counted");
            let wake_at = &mut self.entry(index).expect("one that goes leaves the list").wake_at;
            *wake_at = wake_at.filter(|time| *time > now);
            match *wake_at {
                Some(time) => {
                    earliest = earliest.min(time);
                    self.timed.push_back(index);
                }
                None => self.wake(index),
            }
        }
        self.alarm = Time::NEVER;
        self.set_alarm_by(earliest, pass);
    }

    fn wake_blocked(&mut self) {
        // The first gets the first pick of what was freed, so they take turns at being first.
        self.blocked.rotate_left(self.blocked.len().min(1));
        while let Some(index) = self.blocked.pop_front() {
            self.entry(index).into_iter().for_each(|entry| entry.is_blocked = false);
            self.wake(index);
        }
    }

    fn serve(&mut self, index: ConnectionIndex, pass: &mut PassOf<'_, C>) -> usize {
        let Some(entry) = self.entries[index.0 as usize].as_mut() else { return 0 };
        entry.is_ready = false;
        if entry.closing.is_some() {
            return self.report_if_closed(index);
        }
        let (operations, next) = match entry.connection.serve(pass.context(&mut self.protocol)) {
            Ok(served) => served,
            Err(reason) => {
                self.close(index, reason, pass);
                return 1;
            }
        };
        match next {
            Next::Never => {}
            Next::NextPass => self.wake(index),
            Next::At(time) => {
                if entry.wake_at.replace(time).is_none() {
                    self.timed.push_back(index);
                }
                self.set_alarm_by(time, pass);
            }
            Next::OnRelease | Next::Retry => {
                if !std::mem::replace(&mut entry.is_blocked, true) {
                    self.blocked.push_back(index);
                }
                if next == Next::Retry && !std::mem::replace(&mut self.is_retry_set, true) {
                    self.set_timer(RETRY_TIMER, RETRY, pass);
                }
            }
        }
        self.watch(index, pass);
        operations
    }

    #[cold]
    fn report_if_closed(&mut self, index: ConnectionIndex) -> usize {
        let is_over = |entry: &mut Entry<C>| entry.is_disconnected() && !entry.connection.has_requests();
        let Some(Entry { connection, closing: Some(reason), .. }) =
            self.entries[index.0 as usize].take_if(is_over)
        else {
            return 0;
        };
        self.blocked.retain(|blocked| *blocked != index);
        self.watched.retain(|watched| *watched != index);
        self.timed.retain(|timed| *timed != index);
        self.count -= 1;
        self.protocol.events.push_back((index, ConnectionEvent::Closed { reason, connection }));
        1
    }

    fn review(&mut self, pass: &mut PassOf<'_, C>) {
        for _ in 0..self.watched.len() {
            let index = self.watched.pop_front().expect("it was counted");
            let outcome = self.open(index, pass).map(|(connection, context)| connection.review(context));
            match outcome {
                Some(Ok(true)) => self.watched.push_back(index),
                _ => self.entry(index).into_iter().for_each(|entry| entry.is_watched = false),
            }
            if let Some(Err(reason)) = outcome {
                self.close(index, reason, pass);
            }
        }
        if !self.watched.is_empty() {
            self.set_timer(REVIEW_TIMER, REVIEW, pass);
        }
    }

    fn sweep(&mut self, pass: &mut PassOf<'_, C>) {
        pass.resources.publish_pools();
        for index in (0..self.entries.len() as u32).map(ConnectionIndex) {
            if let Some((connection, context)) = self.open(index, pass) {
                connection.sweep(context).unwrap_or_else(|reason| self.close(index, reason, pass));
            } else if let Some(entry) = &mut self.entries[index.0 as usize]
                // One that is ready is about to be reported whole.
                && let Some(reason) = entry.closing.filter(|_| !entry.is_ready && entry.is_disconnected())
            {
                // It waits for a stalled volume. Its peer, and other volumes' memory, must not.
                let resources = entry.connection.take_resources();
                if !std::mem::replace(&mut entry.is_lingering, true) || !resources.held.is_empty() {
                    self.protocol.events.push_back((index, ConnectionEvent::Lingering { reason, resources }));
                }
            }
        }
        if self.count > 0 {
            self.set_timer(SWEEP_TIMER, SWEEP, pass);
        }
    }
}

impl<C: Connection> Tables<C::Device> for Table<C> {
    fn control(&mut self, index: ConnectionIndex, command: ConnectionCommand, pass: &mut PassOf<'_, C>) {
        self.visit(index, pass, |connection, _| {
            match command {
                ConnectionCommand::Count(io_stats) => connection.count_in(io_stats),
                ConnectionCommand::Drain => connection.drain(),
                ConnectionCommand::Close(reason) => return Err(reason),
            }
            Ok(())
        });
    }

    #[inline]
    fn has_work(&self, resources: &Resources) -> bool {
        !self.ready.is_empty()
            || C::has_volume_completions(self.protocol.owner, resources)
            || !self.blocked.is_empty() && self.releases_seen != resources.releases
    }

    #[inline]
    fn progress(&mut self, pass: &mut PassOf<'_, C>) -> usize {
        if self.count == 0 {
            return 0;
        }
        let mut operations = 0;
        while let Some((index, completion)) = C::next_volume_completion(self.protocol.owner, pass.resources) {
            let (connection, context) = self.any(index, pass).expect("a connection outlives its requests");
            if let Err(reason) = connection.handle_volume_completion(completion, context) {
                self.close(index, reason, pass);
            }
            self.wake(index);
            pass.resources.releases += 1;
            operations += 1;
        }
        if std::mem::replace(&mut self.releases_seen, pass.resources.releases) != pass.resources.releases {
            self.wake_blocked();
        }
        for _ in 0..self.ready.len() {
            let index = self.ready.pop_front().expect("it was counted");
            operations += self.serve(index, pass);
        }
        operations
    }

    #[inline]
    fn end_pass(&mut self, pass: &mut PassOf<'_, C>) {
        C::end_pass(pass.context(&mut self.protocol));
    }

    fn handle_timeout(&mut self, Timer(number): Timer, pass: &mut PassOf<'_, C>) {
        match number.wrapping_sub(self.protocol.id * TIMERS) {
            SWEEP_TIMER => self.sweep(pass),
            REVIEW_TIMER => self.review(pass),
            ALARM_TIMER => self.wake_timed(pass),
            RETRY_TIMER => {
                self.is_retry_set = false;
                self.wake_blocked();
            }
            _ => {}
        }
    }
}
