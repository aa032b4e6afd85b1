use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rocewell_engine::Time;

/// Ends connecting early: at a deadline, when any clone is cancelled, or when the thread is interrupted.
#[derive(Clone, Debug)]
pub struct Patience {
    deadline: Time,
    is_cancelled: Arc<AtomicBool>,
    is_interrupted: fn() -> bool,
}

impl Patience {
    pub fn endless() -> Self {
        Self::new(Time::NEVER, || false)
    }

    pub fn new(deadline: Time, is_interrupted: fn() -> bool) -> Self {
        Self { deadline, is_cancelled: Arc::default(), is_interrupted }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_over(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed) || Time::now() >= self.deadline || (self.is_interrupted)()
    }
}
