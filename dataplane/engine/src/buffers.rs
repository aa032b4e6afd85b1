//! Pools of equal-sized buffers, cut from an arena.

use crate::Span;

/// So many buffers of one size.
#[derive(Clone, Copy, Debug)]
pub struct SizeClass {
    pub size: usize,
    pub count: usize,
}

/// A buffer on loan from [`Buffers`]. It must be given back.
#[derive(Debug)]
#[must_use]
pub struct Buffer {
    span: Span,
    class: u8,
}

impl Buffer {
    /// The whole buffer, which may be larger than what was asked for.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub fn class(&self) -> usize {
        self.class.into()
    }
}

/// Size classes never borrow from each other, so large transfers cannot starve small ones, and
/// nothing fragments.
#[derive(Debug)]
pub struct Buffers {
    classes: Vec<(usize, Vec<Span>)>,
    count: usize,
}

impl Buffers {
    pub const fn bytes_for(mut classes: &[SizeClass]) -> usize {
        let mut bytes = 0;
        while let [class, rest @ ..] = classes {
            bytes += class.size * class.count;
            classes = rest;
        }
        bytes
    }

    /// Takes the memory from the front of `arena`. `classes` go from small to large.
    pub fn new(arena: &mut Span, classes: &[SizeClass]) -> Self {
        let mut cut = |class: &SizeClass| {
            let mut free: Vec<_> = (0..class.count).map(|_| arena.take(class.size)).collect();
            free.reverse();
            (class.size, free)
        };
        Self {
            classes: classes.iter().map(&mut cut).collect(),
            count: classes.iter().map(|class| class.count).sum(),
        }
    }

    pub fn in_use(&self) -> usize {
        self.count - self.classes.iter().map(|(_, free)| free.len()).sum::<usize>()
    }

    /// The smallest class that holds `length` bytes.
    #[inline]
    pub fn class_for(&self, length: usize) -> Option<usize> {
        self.classes.iter().position(|(size, _)| length <= *size)
    }

    #[inline]
    pub fn free_in(&self, class: usize) -> usize {
        self.classes[class].1.len()
    }

    #[inline]
    pub fn take(&mut self, class: usize) -> Option<Buffer> {
        self.classes[class].1.pop().map(|span| Buffer { span, class: class as u8 })
    }

    #[inline]
    pub fn give_back(&mut self, buffer: Buffer) {
        self.classes[buffer.class()].1.push(buffer.span);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mapping;

    #[test]
    fn an_empty_class_leaves_the_others_alone() {
        let classes = [SizeClass { size: 64, count: 2 }, SizeClass { size: 512, count: 1 }];
        let mapping = Mapping::anonymous(Buffers::bytes_for(&classes)).unwrap();
        let mut buffers = Buffers::new(&mut mapping.span(), &classes);
        assert_eq!([64, 65, 513].map(|length| buffers.class_for(length)), [Some(0), Some(1), None]);
        let large = buffers.take(1).unwrap();
        assert!(buffers.take(1).is_none());
        assert_eq!(buffers.free_in(0), 2);
        buffers.give_back(large);
        assert_eq!(buffers.take(1).unwrap().span().len(), 512);
    }
}
