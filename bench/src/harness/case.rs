//! A case: one call as all ranks make it, which fills one cell of a table.

use oxccl::algorithms::Placement;
use oxccl::{Collective, DataType};

use crate::cli::{OpName, Operation};

/// Every byte of a fresh allocation: an ordinary number in each type.
pub const FILLER: u8 = 0x3c;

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
pub struct Case {
    pub operation: Operation,
    pub ranks: usize,
    /// Elements in one share.
    pub count: usize,
    pub data_type: DataType,
    pub operator: OpName,
    pub root: usize,
    pub placement: Placement,
    /// Elements between the start of an allocation and the buffer.
    pub unalign: usize,
}

impl Case {
    /// A case for tests, with a root and a shift that are not the defaults.
    #[cfg(test)]
    pub fn example(collective: Collective, ranks: usize, count: usize) -> Self {
        Self {
            operation: Operation::Collective(collective),
            ranks,
            count,
            data_type: DataType::U32,
            operator: OpName::Sum,
            root: 1,
            placement: Placement::OutOfPlace,
            unalign: 3,
        }
    }

    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    pub fn in_place(&self) -> bool {
        self.placement == Placement::InPlace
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
