//! A tree's objects and bytes, counted now and then by listing it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::{Result, Tree};
use crate::store::Query;
use crate::{BucketUsage, blocking};

const REST_MIN: Duration = Duration::from_secs(10);
/// So that counting takes a hundredth of the time.
const REST_FACTOR: u32 = 100;
const PAGE: usize = 1000;

#[derive(Default)]
pub struct Count(Mutex<State>);

#[derive(Default)]
struct State {
    usage: BucketUsage,
    failure: Option<String>,
    is_counting: bool,
    due: Option<Instant>,
}

impl Count {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Of the last count.
    pub fn failure(&self) -> Option<String> {
        self.lock().failure.clone()
    }
}

impl Tree {
    /// As the last whole count found it; nothing before the first. It does not block.
    pub fn usage(&self) -> BucketUsage {
        self.count.lock().usage
    }

    pub(super) fn count_if_due(self: &Arc<Self>) {
        let (mut state, tree, start) = (self.count.lock(), Arc::downgrade(self), Instant::now());
        if state.is_counting || state.due.is_some_and(|due| start < due) {
            return;
        }
        let job = move || {
            let outcome = count(&tree);
            let Some(tree) = tree.upgrade() else { return };
            let mut state = tree.count.lock();
            state.failure = outcome.map(|usage| state.usage = usage).err().map(|error| error.to_string());
            let factor = if state.failure.is_some() { 1 } else { REST_FACTOR };
            state.due = Some(Instant::now() + REST_MIN.max(start.elapsed() * factor));
            state.is_counting = false;
        };
        state.is_counting = blocking::spawn(job).is_ok();
    }
}

/// It stops once nobody else has the tree.
fn count(tree: &Weak<Tree>) -> Result<BucketUsage> {
    let (mut usage, mut next) = (BucketUsage::default(), Some(String::new()));
    while let Some((after, tree)) = next.zip(tree.upgrade()) {
        let page = tree.list(Query { prefix: "", delimiter: "", after: &after, most: PAGE })?;
        usage.objects += page.entries.len() as u64;
        usage.bytes = page.entries.iter().fold(usage.bytes, |sum, (_, file)| sum.saturating_add(file.size));
        next = page.next;
    }
    Ok(usage)
}
