//! The operations and operators that flags name.

use std::fmt;

use oxccl::Collective;

use super::traffic::Traffic;

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Collective(Collective),
    /// Each rank sends to the next and receives from the one before.
    SendRecv,
    /// An all-gather by sends and receives, on a power of two of ranks.
    Hypercube,
    /// An all-to-all with shares of different sizes.
    AllToAllV(Traffic),
}

impl Operation {
    pub fn has_root(self) -> bool {
        matches!(self, Self::Collective(collective) if collective.has_root())
    }

    pub fn has_operator(self) -> bool {
        matches!(self, Self::Collective(collective) if collective.has_operator())
    }

    /// nccl-tests names an operator for `sendrecv` too, and has rows for each.
    pub fn names_operator(self) -> bool {
        self.has_operator() || self == Self::SendRecv
    }

    /// Whether a call in place receives into data that it has yet to send.
    pub fn overwrites_input(self) -> bool {
        matches!(self, Self::SendRecv | Self::AllToAllV(_))
    }

    /// The collective whose buffers have the same shape.
    pub fn shape(self) -> Collective {
        match self {
            Self::Collective(collective) => collective,
            Self::SendRecv => Collective::Custom,
            Self::Hypercube => Collective::AllGather,
            Self::AllToAllV(_) => Collective::AllToAll,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(collective) => collective.fmt(f),
            Self::SendRecv => f.pad("sendrecv"),
            Self::Hypercube => f.pad("hypercube"),
            Self::AllToAllV(_) => f.pad("alltoallv"),
        }
    }
}

/// The operators of nccl-tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpName {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// A premultiplied sum, by 1 on even ranks and 2 on odd ones.
    MulSum,
}

impl OpName {
    pub const ALL: [Self; 6] = [
        Self::Sum,
        Self::Prod,
        Self::Max,
        Self::Min,
        Self::Avg,
        Self::MulSum,
    ];

    /// Whether the result is more than the inputs combined.
    pub fn scales(self) -> bool {
        matches!(self, Self::Avg | Self::MulSum)
    }
}

impl fmt::Display for OpName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
