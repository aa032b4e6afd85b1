//! The places that a core expects to write next, in order.
//!
//! A random write spends most of its time waiting for its target's cache lines. With these hints, each write
//! fetches the next one's target while it copies.

use std::cell::Cell;

use rocewell_engine::Span;

const HINTS_MAX: usize = 128;

pub(super) struct Hints {
    targets: Box<[Cell<Span>; HINTS_MAX]>,
    oldest: Cell<usize>,
    end: Cell<usize>,
}

impl Hints {
    pub(super) fn new() -> Hints {
        Hints {
            targets: Box::new([const { Cell::new(Span::EMPTY) }; HINTS_MAX]),
            oldest: Cell::new(0),
            end: Cell::new(0),
        }
    }

    #[inline]
    pub(super) fn push(&self, target: Span) {
        let end = self.end.replace(self.end.get() + 1);
        self.targets[end % HINTS_MAX].set(target);
        self.oldest.set(self.oldest.get().max((end + 1).saturating_sub(HINTS_MAX)));
    }

    /// What is expected after `target`. Hints that were passed over are forgotten.
    #[inline]
    pub(super) fn after(&self, target: Span) -> Option<Span> {
        let (oldest, end) = (self.oldest.get(), self.end.get());
        let hint = |n: usize| self.targets[n % HINTS_MAX].get();
        let found = (oldest..end).find(|&n| hint(n).address() == target.address());
        let next = found.map_or(oldest.max(end.saturating_sub(1)), |n| n + 1);
        self.oldest.set(next);
        (found.is_some() && next < end).then(|| hint(next))
    }
}

#[cfg(test)]
mod tests {
    use rocewell_engine::Mapping;

    use super::*;

    #[test]
    fn each_write_learns_the_next_whatever_was_skipped() {
        let memory = Mapping::anonymous(4096).unwrap();
        let (hints, place) = (Hints::new(), |n| memory.span().slice(n, 1));
        (0..200).for_each(|n| hints.push(place(n)));
        assert_eq!(hints.after(place(100)), Some(place(101)));
        assert_eq!(hints.after(place(101)), Some(place(102)));
        assert_eq!(hints.after(place(50)), None);
        hints.push(place(7));
        assert_eq!(hints.after(place(199)), Some(place(7)));
        assert_eq!(hints.after(place(7)), None);
    }
}
