//! Lets requests reach an image only while this gateway owns it, and says when the last has left.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

const OPEN: u32 = 1 << 31;

/// [`OPEN`], and the number of passes that are out.
#[derive(Default)]
pub(super) struct Gate(AtomicU32);

/// The lock is not given up while one exists.
pub(crate) struct Pass(Arc<Gate>);

impl Gate {
    pub fn enter(self: &Arc<Self>) -> Option<Pass> {
        let entered = self.0.fetch_update(SeqCst, SeqCst, |state| (state & OPEN != 0).then_some(state + 1));
        entered.ok().map(|_| Pass(self.clone()))
    }

    pub fn open(&self) {
        self.0.fetch_or(OPEN, SeqCst);
    }

    /// Returns whether every pass is back.
    pub fn close(&self) -> bool {
        self.0.fetch_and(!OPEN, SeqCst) & !OPEN == 0
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closing_admits_no_more_and_waits_for_those_inside() {
        let gate = Arc::new(Gate::default());
        assert!(gate.enter().is_none());
        gate.open();
        let pass = gate.enter().unwrap();
        assert!(!gate.close());
        assert!(gate.enter().is_none());
        drop(pass);
        assert!(gate.close());
    }
}
