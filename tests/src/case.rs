//! One collective call of all ranks.

use fastrand::Rng;
use oxccl::{Call, Collective, DataType};

use crate::{Op, Values};

/// Which ranks call in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placing {
    /// None. Buffers that a rank does not use are null.
    Apart,
    /// All.
    InPlace,
    /// The odd ones.
    Mixed,
}

impl Placing {
    /// Every placing.
    pub const ALL: [Self; 3] = [Self::Apart, Self::InPlace, Self::Mixed];

    pub(crate) fn is_in_place(self, rank: usize) -> bool {
        self == Self::InPlace || (self == Self::Mixed && rank % 2 == 1)
    }
}

/// The parameters of a call.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// What it computes.
    pub collective: Collective,
    /// Elements in a share.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
    /// The operator.
    pub op: Op,
    /// The root.
    pub root: usize,
    /// Which ranks call in place.
    pub placing: Placing,
    /// Whether buffers start some elements off alignment, differently on each rank.
    pub shifted: bool,
    /// The data. The collective's definition judges whole numbers, and the schedule's steps the rest.
    pub values: Values,
}

impl Case {
    /// A float32 sum of whole numbers, out of place and aligned, with root 0.
    pub fn new(collective: Collective, count: usize) -> Self {
        Self {
            collective,
            count,
            data_type: DataType::F32,
            op: Op::Sum,
            root: 0,
            placing: Placing::Apart,
            shifted: false,
            values: Values::Whole,
        }
    }

    /// The same with another root.
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// The same with a random placing and alignment. Data that is only moved gets a random type.
    pub fn varied(self, rng: &mut Rng) -> Self {
        let data_type = match self.collective.has_operator() {
            true => self.data_type,
            false => rng.choice(DataType::ALL).unwrap(),
        };
        Self {
            data_type,
            placing: rng.choice(Placing::ALL).unwrap(),
            shifted: rng.u8(..3) == 0,
            ..self
        }
    }

    pub(crate) fn share_bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// The call of `rank`, with null buffers.
    pub fn call(&self, rank: usize) -> Call {
        Call {
            op: self.op.of_rank(self.data_type, rank),
            root: self.root,
            ..Call::without_buffers(self.collective, self.count, self.data_type)
        }
    }
}
