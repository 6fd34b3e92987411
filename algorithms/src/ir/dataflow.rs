//! What a verified schedule means: where each output chunk comes from.
//!
//! Blocks, waits, scratch and local copies are gone. What remains is all that the compiler must
//! keep: who sends what to whom, and the order of each reduction.

use crate::ir::{Collective, Rank};

/// The graph of chunk-sized values behind a schedule's outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataflow {
    /// What it computes.
    pub collective: Collective,
    /// Chunks in the larger of the input and the output.
    pub chunks: u32,
    /// Every value that reaches an output. A value's operands come before it.
    pub values: Vec<Value>,
    /// For each rank and output chunk, its final value, or `None` if the call leaves it alone.
    pub outputs: Vec<Vec<Option<ValueId>>>,
    /// Sender and receiver of each transferred chunk that reaches no output.
    pub idle_transfers: Vec<(Rank, Rank)>,
}

/// An index into [`Dataflow::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub u32);

impl ValueId {
    /// The id as an index.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One chunk of data on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// The rank that holds it.
    pub rank: Rank,
    /// How the rank came by it.
    pub origin: Origin,
}

/// How a value comes to be. Each rank's initial chunks appear at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// What this chunk of the input held when the call began.
    Input(u32),
    /// What this chunk of the output held when the call began. Only in `custom` schedules.
    PriorOutput(u32),
    /// Scratch that nothing wrote. Only in `custom` schedules.
    Undefined,
    /// One transfer of a value that another rank holds.
    Received(ValueId),
    /// The call's operator applied to two values of the same rank.
    Sum(ValueId, ValueId),
}

impl Origin {
    /// The values that this one is made from.
    pub fn operands(self) -> impl Iterator<Item = ValueId> {
        let operands = match self {
            Self::Received(sent) => [Some(sent), None],
            Self::Sum(a, b) => [Some(a), Some(b)],
            Self::Input(_) | Self::PriorOutput(_) | Self::Undefined => [None; 2],
        };
        operands.into_iter().flatten()
    }

    /// The same where each value has the id at its index in `ids`.
    pub fn renumbered(self, ids: &[ValueId]) -> Self {
        match self {
            Self::Received(sent) => Self::Received(ids[sent.index()]),
            Self::Sum(a, b) => Self::Sum(ids[a.index()], ids[b.index()]),
            initial => initial,
        }
    }
}
