//! How other tasks reach the appliance, which the process's loop owns.

use std::sync::Arc;

use tokio::sync::mpsc;

use crate::model::Appliance;
use crate::model::events::Events;

const QUEUE_DEPTH: usize = 64;

pub type Call = Box<dyn FnOnce(&mut Appliance) + Send>;

#[derive(Clone)]
pub struct Handle {
    calls: mpsc::Sender<Call>,
    /// They take no turn of the loop, so a flood of refusals holds nothing up.
    pub events: Arc<Events>,
}

impl Handle {
    /// Whoever owns the appliance makes the calls that arrive.
    pub fn new(events: Arc<Events>) -> (Self, mpsc::Receiver<Call>) {
        let (sender, calls) = mpsc::channel(QUEUE_DEPTH);
        (Self { calls: sender, events }, calls)
    }

    /// If the process is stopping, this waits until its task is dropped.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Appliance) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        let _ = self.calls.send(Box::new(|appliance| drop(reply.send(call(appliance))))).await;
        match answer.await {
            Ok(answer) => answer,
            Err(_) => std::future::pending().await,
        }
    }
}
