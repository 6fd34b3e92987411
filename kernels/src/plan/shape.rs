//! The order in which a task reduces its sources. Each shape becomes one piece of kernel code.

use smallvec::{SmallVec, smallvec};

/// One term of a [`Shape`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Term {
    /// The task's next source.
    Source,
    /// The operator, on the two values before it.
    Combine,
}

/// A reduction in postfix order. With no terms it gives zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape(pub(crate) SmallVec<[Term; 16]>);

impl Shape {
    pub(crate) fn copy() -> Self {
        Self(smallvec![Term::Source])
    }

    pub(crate) fn sources(&self) -> usize {
        self.0.len().div_ceil(2)
    }
}
