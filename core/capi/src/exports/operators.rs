//! NCCL's numbers for types and operators, and the operators that a caller creates.

use std::ffi::{c_int, c_void};

use oxccl::{DataType, ReduceOp, Scalar};

use crate::abi::failure::{Code, Failure, Outcome, answer, place};
use crate::state::comm::Comm;

const BUILT_IN: [ReduceOp; 5] = [
    ReduceOp::Sum,
    ReduceOp::Prod,
    ReduceOp::Max,
    ReduceOp::Min,
    ReduceOp::Avg,
];

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

/// One communicator's created operators. Their numbers follow the built-in ones.
#[derive(Default)]
pub(crate) struct Operators(Vec<Option<(DataType, ReduceOp)>>);

impl Operators {
    fn add(&mut self, data_type: DataType, op: ReduceOp) -> c_int {
        let free = self.0.iter().position(Option::is_none);
        let index = free.unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(index + 1), None);
        self.0[index] = Some((data_type, op));
        (BUILT_IN.len() + index) as c_int
    }

    fn slot(&mut self, number: c_int) -> Option<&mut Option<(DataType, ReduceOp)>> {
        let index = usize::try_from(number).ok()?.checked_sub(BUILT_IN.len())?;
        self.0.get_mut(index)
    }
}

fn unknown(number: c_int) -> Failure {
    Failure::argument(format!(
        "this communicator has created no operator {number}"
    ))
}

pub(crate) fn data_type(number: c_int) -> Outcome<DataType> {
    let known = usize::try_from(number)
        .ok()
        .and_then(|index| DataType::ALL.get(index));
    (known.copied()).ok_or_else(|| Failure::argument(format!("there is no data type {number}")))
}

pub(crate) fn operator(number: c_int, data_type: DataType, comm: Comm) -> Outcome<ReduceOp> {
    if let Some(&op) = usize::try_from(number)
        .ok()
        .and_then(|index| BUILT_IN.get(index))
    {
        return Ok(op);
    }
    match comm.with_front(|front| *front.operators.slot(number)?)? {
        Some((own, op)) if own == data_type => Ok(op),
        Some((own, _)) => Err(Failure::argument(format!(
            "operator {number} is for {own}, not {data_type}"
        ))),
        None => Err(unknown(number)),
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    result: *mut c_int,
    scalar: *const c_void,
    type_number: c_int,
    residence: c_int,
    comm: Comm,
) -> Code {
    answer("ncclRedOpCreatePreMulSum", || {
        // SAFETY: the crate's contract.
        let result = unsafe { place(result) }?;
        let data_type = data_type(type_number)?;
        let op = match residence {
            _ if scalar.is_null() => return Err(Failure::argument("the scalar is null")),
            SCALAR_ON_DEVICE => Some(ReduceOp::PreMulSumAt(scalar as u64)),
            SCALAR_ON_HOST => {
                // SAFETY: the crate's contract.
                let bytes = unsafe { std::slice::from_raw_parts(scalar.cast(), data_type.size()) };
                Scalar::from_bytes(data_type, bytes).map(ReduceOp::PreMulSum)
            }
            _ => None,
        };
        let op =
            op.ok_or_else(|| Failure::argument(format!("there is no residence {residence}")))?;
        result.write(comm.with_front(|front| front.operators.add(data_type, op))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclRedOpDestroy(number: c_int, comm: Comm) -> Code {
    answer("ncclRedOpDestroy", || {
        let removed = comm.with_front(|front| front.operators.slot(number)?.take())?;
        removed.map(drop).ok_or_else(|| unknown(number))
    })
}
