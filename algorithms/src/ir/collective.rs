//! The collectives, and the shape of their buffers.
//!
//! A *share* is `count` elements. Each buffer of a call holds one share, or one for every rank.

use std::fmt;

/// What a schedule computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the sum of all inputs.
    AllReduce,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank r gets share r of the sum of all inputs.
    ReduceScatter,
    /// Share q of rank r's output is share r of rank q's input.
    AllToAll,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the sum of all inputs.
    Reduce,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank r gets share r of the root's input.
    Scatter,
    /// Whatever the schedule's steps do.
    Custom,
}

impl Collective {
    /// Every collective.
    #[doc(hidden)]
    pub const ALL: [Self; 9] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
        Self::Custom,
    ];

    /// The name nccl-tests uses, such as `all_reduce` or `alltoall`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "alltoall",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Custom => "custom",
        }
    }

    /// Shares in the input buffer.
    pub fn input_shares(self, ranks: usize) -> usize {
        match self {
            Self::ReduceScatter | Self::AllToAll | Self::Scatter => ranks,
            _ => 1,
        }
    }

    /// Shares in the output buffer.
    pub fn output_shares(self, ranks: usize) -> usize {
        match self {
            Self::AllGather | Self::AllToAll | Self::Gather => ranks,
            _ => 1,
        }
    }

    /// Shares in the larger buffer, whose length is the call's *size*.
    pub fn shares(self, ranks: usize) -> usize {
        self.input_shares(ranks).max(self.output_shares(ranks))
    }

    /// Where the input and the output start, in shares of the larger one, in an in-place call.
    pub fn in_place_starts(self, rank: usize) -> (usize, usize) {
        match self {
            Self::AllGather | Self::Gather => (rank, 0),
            Self::ReduceScatter | Self::Scatter => (0, rank),
            _ => (0, 0),
        }
    }

    /// The collective of one chunk that a proof by symmetry checks in its place, if it has one.
    pub(crate) fn part(self) -> Option<Self> {
        match self {
            Self::AllReduce => Some(Self::AllReduce),
            Self::ReduceScatter => Some(Self::Reduce),
            Self::AllGather | Self::AllToAll | Self::Gather | Self::Scatter => {
                Some(Self::Broadcast)
            }
            Self::Broadcast | Self::Reduce | Self::Custom => None,
        }
    }

    /// Whether a call names a root.
    pub fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }

    /// Whether a call names an operator.
    pub fn has_operator(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::ReduceScatter | Self::Reduce | Self::Custom
        )
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
