//! One cell of a table: a call, as all ranks make it.

use std::fmt;

use oxccl::algorithms::Placement;
use oxccl::{Collective, DataType, ReduceOp, Scalar};

use crate::cli::traffic::Traffic;
use crate::harness::check::number;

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
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// A premultiplied sum, by [`Operator::multiplier`].
    MulSum,
}

impl Operator {
    pub const ALL: [Self; 6] = [
        Self::Sum,
        Self::Prod,
        Self::Max,
        Self::Min,
        Self::Avg,
        Self::MulSum,
    ];

    /// What `mulsum` multiplies a rank's input by: 1 on even ranks and 2 on odd ones.
    pub fn multiplier(data_type: DataType, rank: usize) -> u64 {
        number::encode(data_type, (1 + rank % 2) as f64)
    }

    /// Whether the result is more than the inputs combined.
    pub fn scales(self) -> bool {
        matches!(self, Self::Avg | Self::MulSum)
    }

    pub fn for_rank(self, data_type: DataType, rank: usize) -> ReduceOp {
        match self {
            Self::Sum => ReduceOp::Sum,
            Self::Prod => ReduceOp::Prod,
            Self::Max => ReduceOp::Max,
            Self::Min => ReduceOp::Min,
            Self::Avg => ReduceOp::Avg,
            Self::MulSum => {
                let bytes = Self::multiplier(data_type, rank).to_le_bytes();
                let scalar = Scalar::from_bytes(data_type, &bytes[..data_type.size()]);
                ReduceOp::PreMulSum(scalar.expect("the bytes are one element long"))
            }
        }
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Max => "max",
            Self::Min => "min",
            Self::Avg => "avg",
            Self::MulSum => "mulsum",
        })
    }
}

/// A rank's two allocations. An in-place call uses only `Recv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Send,
    Recv,
}

/// An element of one of a rank's allocations.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub rank: usize,
    pub side: Side,
    pub element: usize,
}

impl Position {
    pub fn plus(self, elements: usize) -> Self {
        let element = self.element + elements;
        Self { element, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub operation: Operation,
    pub ranks: usize,
    /// Elements in one share.
    pub count: usize,
    pub data_type: DataType,
    pub operator: Operator,
    pub root: usize,
    pub placement: Placement,
    /// Elements between the start of an allocation and the buffer.
    pub unalign: usize,
}

impl Job {
    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    pub fn in_place(&self) -> bool {
        self.placement == Placement::InPlace
    }

    /// Its placement in a table.
    pub fn place(&self) -> &'static str {
        if self.in_place() { "in" } else { "out" }
    }

    /// Bytes in the larger buffer.
    pub fn bytes(&self) -> usize {
        self.input_len().max(self.output_len()) * self.data_type.size()
    }

    pub fn input_len(&self) -> usize {
        self.len(self.operation.shape().input_shares(self.ranks))
    }

    pub fn output_len(&self) -> usize {
        self.len(self.operation.shape().output_shares(self.ranks))
    }

    /// The elements in a buffer of so many shares. Those of `alltoallv` suit its busiest rank.
    fn len(&self, shares: usize) -> usize {
        let width = self.data_type.size();
        match self.operation {
            Operation::AllToAllV(traffic) => traffic.busiest(shares, self.count * width) / width,
            _ => self.count * shares,
        }
    }

    pub fn reads_input(&self, rank: usize) -> bool {
        let shape = self.operation.shape();
        rank == self.root || !matches!(shape, Collective::Broadcast | Collective::Scatter)
    }

    pub fn writes_output(&self, rank: usize) -> bool {
        let shape = self.operation.shape();
        rank == self.root || !matches!(shape, Collective::Reduce | Collective::Gather)
    }

    /// Where a rank's input and output start.
    pub fn buffers(&self, rank: usize) -> (Position, Position) {
        let at = |side, shares: usize| Position {
            rank,
            side,
            element: self.unalign + shares * self.count,
        };
        if self.in_place() {
            let (input, output) = self.operation.shape().in_place_starts(rank);
            (at(Side::Recv, input), at(Side::Recv, output))
        } else {
            (at(Side::Send, 0), at(Side::Recv, 0))
        }
    }

    /// The ranks that `sendrecv` sends to and receives from.
    pub fn neighbours(&self, rank: usize) -> (usize, usize) {
        let ranks = self.ranks;
        ((rank + 1) % ranks, (rank + ranks - 1) % ranks)
    }

    /// Algorithm and bus bandwidth in GB/s for a buffer of `bytes`, as nccl-tests defines them.
    pub fn bandwidths(&self, bytes: usize, microseconds: f64) -> (f64, f64) {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        let factor = match self.operation.shape() {
            Collective::AllReduce => 2.0 * others,
            Collective::Broadcast | Collective::Reduce | Collective::Custom => 1.0,
            _ => others,
        };
        let algorithm = bytes as f64 / microseconds / 1e3;
        match self.operation {
            Operation::Hypercube => (algorithm * factor, algorithm * factor),
            _ => (algorithm, algorithm * factor),
        }
    }
}
