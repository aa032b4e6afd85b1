//! Taking a session across the loss of its connection: whether that is safe, and the thread that connects again.

use std::thread::{self, JoinHandle};
use std::time::Duration;

use rocewell_engine::Time;

use super::connect::{Connection, Description};
use super::gateways::{Expected, Gateways};
use crate::initiator::Patience;
use crate::{Error, ErrorKind};

const LOOK_INTERVAL: Duration = Duration::from_millis(2);

type Outcome = Result<Connection, Option<Error>>;

/// Connecting blocks, and a poll must not.
struct Search {
    thread: JoinHandle<(Gateways, Outcome)>,
    patience: Patience,
}

pub(super) struct Recovery {
    limit: Duration,
    /// The search has it meanwhile.
    gateways: Option<Gateways>,
    search: Option<Search>,
    expected: Expected,
    /// Why there is no connection.
    loss: Option<Error>,
    /// It holds across connections until the requests that waited are done, so that none can go round for ever.
    deadline: Option<Time>,
    process: u32,
}

impl Recovery {
    pub fn new(gateways: Gateways, first: Description, limit: Duration) -> Self {
        let (expected, process) = (Expected { last: first, needs_claim: false }, std::process::id());
        Self { limit, gateways: Some(gateways), search: None, expected, loss: None, deadline: None, process }
    }

    pub fn is_down(&self) -> bool {
        self.loss.is_some()
    }

    /// Fails if the session cannot go on. `moves_on` tries the other addresses first.
    pub fn handle_loss(
        &mut self,
        loss: Error,
        has_unanswered_write: bool,
        moves_on: bool,
    ) -> Result<(), Error> {
        let identity = self.expected.last.identity;
        let obstacle = if identity.id.is_none() {
            "the target does not say which volume it has"
        } else if has_unanswered_write && identity.instance.is_none() {
            "the target cannot say whether an unanswered write may still land"
        } else {
            self.expected.needs_claim |= has_unanswered_write;
            self.gateways.iter_mut().filter(|_| moves_on).for_each(Gateways::move_on);
            self.loss = Some(loss);
            return Ok(());
        };
        Err(Error::new(loss.kind(), format!("{loss}; the session does not reconnect, as {obstacle}")))
    }

    /// No request waits for the connection any more.
    pub fn rest(&mut self) {
        self.deadline = None;
        // What it found is dropped: the caller would not know of it.
        self.end_search();
    }

    /// While it is down. `None` if `until` comes first.
    pub fn wait(&mut self, until: Time) -> Option<Result<Connection, Error>> {
        if let Some(mut gateways) = self.gateways.take() {
            let patience = Patience::new(*self.deadline.get_or_insert(Time::now() + self.limit), || false);
            let (expected, theirs) = (self.expected, patience.clone());
            let search = move || {
                let outcome = gateways.reconnect(expected, &theirs);
                (gateways, outcome)
            };
            match thread::Builder::new().name("rocewell-redial".into()).spawn(search) {
                Ok(thread) => self.search = Some(Search { thread, patience }),
                Err(error) => {
                    return Some(Err(Error::new(
                        ErrorKind::Unavailable,
                        format!("cannot start a thread: {error}"),
                    )));
                }
            }
        }
        while self.search.as_ref().is_some_and(|search| !search.thread.is_finished()) {
            let left = until - Time::now();
            if left.is_zero() {
                return None;
            }
            thread::sleep(left.min(LOOK_INTERVAL));
        }
        let (outcome, loss) = (self.end_search().unwrap_or(Err(None)), self.loss.take()?);
        Some(match outcome {
            Ok(connection) => {
                self.expected.last = connection.description;
                Ok(connection)
            }
            Err(Some(cause)) if cause.kind() == ErrorKind::DataLost => Err(cause),
            Err(cause) => {
                let cause = cause.map_or(String::new(), |cause| format!(": {cause}"));
                Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("{loss}, and the session could not reconnect within {:?}{cause}", self.limit),
                ))
            }
        })
    }

    fn end_search(&mut self) -> Option<Outcome> {
        let Search { thread, patience } = self.search.take()?;
        if self.process != std::process::id() {
            // A forked child does not have the thread.
            std::mem::forget(thread);
            return None;
        }
        patience.cancel();
        // If it panicked, that has been reported.
        let (gateways, outcome) = thread.join().ok()?;
        self.gateways = Some(gateways);
        Some(outcome)
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        self.end_search();
    }
}
