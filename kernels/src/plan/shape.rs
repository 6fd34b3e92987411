//! The order in which a task reduces its sources. A specialised kernel has code for each shape.

use smallvec::{SmallVec, smallvec};

/// Sources, and sinks, of one task: each lane of a warp looks after one.
pub(crate) const MAX_OPERANDS: usize = 32;

/// One term of a [`Shape`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Term {
    /// The task's next source.
    Source,
    /// The operator, on the two values before it.
    Combine,
}

/// A reduction in postfix order, with the larger operand first. With no terms it gives zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Shape(pub(crate) SmallVec<[Term; 16]>);

impl Shape {
    pub(crate) fn copy() -> Self {
        Self(smallvec![Term::Source])
    }

    pub(crate) fn sources(&self) -> usize {
        self.0.len().div_ceil(2)
    }

    /// As the general kernel reads it: from the lowest bit, 1 for a source and 0 for the operator,
    /// and a last 1. That holds the 32 sources of the widest task.
    pub(crate) fn bits(&self) -> u64 {
        let terms = self.0.iter().rev();
        terms.fold(1, |bits, &term| bits << 1 | u64::from(term == Term::Source))
    }
}

#[cfg(test)]
mod tests {
    use super::Term::{Combine, Source};
    use super::*;

    #[test]
    fn bits_hold_the_terms_in_order_up_to_the_widest_task() {
        assert_eq!(Shape::default().bits(), 0b1);
        let bushy = [Source, Source, Combine, Source, Source, Combine, Combine];
        assert_eq!(Shape(bushy[..].into()).bits(), 0b1001_1011);
        let widest = [vec![Source], [Source, Combine].repeat(31)].concat();
        assert_eq!(Shape(widest.into()).bits(), 0xaaaa_aaaa_aaaa_aaab);
    }
}
