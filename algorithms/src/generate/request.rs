//! What a generator is asked for, and why it may refuse.

use crate::ir::{Collective, Rank, limits};

/// A built-in algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each rank sends only to its neighbours in its node and on its rail.
    Ring,
    /// A binary tree, or two for all-reduce. With several nodes of several ranks, two for each rail.
    Tree,
    /// Each chunk goes straight to the rank that needs it. All-reduce takes two such hops.
    AllPairs,
    /// All-reduce in one hop: each rank sends its whole input to every other, or each node its sum.
    OneShot,
    /// All pairs within each node, and between the nodes' ranks on each rail.
    Hierarchical,
}

/// The schedule that a generator is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Request {
    /// What it computes.
    pub collective: Collective,
    /// How many ranks take part.
    pub ranks: u32,
    /// The root. Ignored if the collective has none.
    pub root: Rank,
    /// How many copies of the algorithm run side by side, each on its own chunks.
    pub channels: u32,
    /// Whether a tree's all-reduce, and any reduce, sums all chunks in one order, and so on one rail.
    pub one_tree: bool,
}

impl Request {
    /// For root 0, on one channel.
    pub fn new(collective: Collective, ranks: u32) -> Self {
        Self {
            collective,
            ranks,
            root: Rank(0),
            channels: 1,
            one_tree: false,
        }
    }

    /// The same for another root.
    pub fn with_root(self, root: Rank) -> Self {
        Self { root, ..self }
    }

    /// The same on this many channels.
    pub fn with_channels(self, channels: u32) -> Self {
        Self { channels, ..self }
    }

    /// The same with one tree for sums, or with several.
    pub fn with_one_tree(self, one_tree: bool) -> Self {
        Self { one_tree, ..self }
    }
}

/// Why a generator refuses a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GenerateError {
    /// The algorithm has no form for the collective.
    #[error("{0} does not serve {1}")]
    Unserved(Algorithm, Collective),
    /// The request has no ranks or no channels.
    #[error("a schedule needs at least one rank and one channel")]
    Empty,
    /// The root is not one of the ranks, whose number is given.
    #[error("the root, {0}, is not among the {1} ranks")]
    NoSuchRoot(Rank, u32),
    /// The schedule would be beyond the limits.
    #[error("a schedule for {} ranks on {} channels is beyond the limits", .0.ranks, .0.channels)]
    TooLarge(Request),
    /// The nodes do not fit the ranks.
    #[error(
        "each node needs a rank, and each of 1 to {} ranks one node",
        limits::RANKS
    )]
    BadNodes,
}
