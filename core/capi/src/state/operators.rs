//! NCCL's numbers for reduction operators.

use std::ffi::c_int;

use oxccl::{DataType, ReduceOp};

pub(crate) const BUILT_IN: [ReduceOp; 5] = [
    ReduceOp::Sum,
    ReduceOp::Prod,
    ReduceOp::Max,
    ReduceOp::Min,
    ReduceOp::Avg,
];

/// One communicator's created operators. Their numbers follow the built-in ones.
#[derive(Default)]
pub(crate) struct Operators(Vec<Option<(DataType, ReduceOp)>>);

impl Operators {
    pub(crate) fn add(&mut self, data_type: DataType, op: ReduceOp) -> c_int {
        let free = self.0.iter().position(Option::is_none);
        let index = free.unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(index + 1), None);
        self.0[index] = Some((data_type, op));
        (BUILT_IN.len() + index) as c_int
    }

    pub(crate) fn slot(&mut self, number: c_int) -> Option<&mut Option<(DataType, ReduceOp)>> {
        let index = usize::try_from(number).ok()?.checked_sub(BUILT_IN.len())?;
        self.0.get_mut(index)
    }
}
