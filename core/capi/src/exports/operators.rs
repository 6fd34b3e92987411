//! Looks up types and operators by NCCL's numbers, and creates and destroys operators.

use std::ffi::{c_int, c_void};

use oxccl::{DataType, ReduceOp, Scalar};

use crate::abi::error::{ApiError, Outcome, out_param};
use crate::state::comm::Comm;

/// The operators that NCCL numbers from 0. Created ones get the numbers after these.
const BUILT_IN: [ReduceOp; 5] = [
    ReduceOp::Sum,
    ReduceOp::Prod,
    ReduceOp::Max,
    ReduceOp::Min,
    ReduceOp::Avg,
];

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

fn unknown(number: c_int) -> ApiError {
    ApiError::argument(format!(
        "this communicator has created no operator {number}"
    ))
}

pub(crate) fn data_type(number: c_int) -> Outcome<DataType> {
    let known = DataType::ALL.get(number as usize);
    (known.copied()).ok_or_else(|| ApiError::argument(format!("there is no data type {number}")))
}

pub(crate) fn operator(number: c_int, data_type: DataType, comm: Comm) -> Outcome<ReduceOp> {
    if let Some(&op) = BUILT_IN.get(number as usize) {
        return Ok(op);
    }
    match comm.with_metadata(|it| it.operators.get(&number).copied())? {
        Some((own, op)) if own == data_type => Ok(op),
        Some((own, _)) => Err(ApiError::argument(format!(
            "operator {number} is for {own}, not {data_type}"
        ))),
        None => Err(unknown(number)),
    }
}

export!(
    unsafe fn ncclRedOpCreatePreMulSum(
        result: *mut c_int,
        scalar: *const c_void,
        type_number: c_int,
        residence: c_int,
        comm: Comm,
    ) -> Outcome {
        // SAFETY: the crate's contract.
        let result = unsafe { out_param(result, -1) }?;
        let data_type = data_type(type_number)?;
        let op = match residence {
            _ if scalar.is_null() => return Err(ApiError::argument("the scalar is null")),
            SCALAR_ON_DEVICE => Some(ReduceOp::PreMulSumAt(scalar as u64)),
            SCALAR_ON_HOST => {
                // SAFETY: the crate's contract.
                let bytes = unsafe { std::slice::from_raw_parts(scalar.cast(), data_type.size()) };
                Scalar::from_bytes(data_type, bytes).map(ReduceOp::PreMulSum)
            }
            _ => None,
        };
        let op =
            op.ok_or_else(|| ApiError::argument(format!("there is no residence {residence}")))?;
        comm.with_metadata(|it| {
            *result = BUILT_IN.len() as c_int;
            while it.operators.contains_key(result) {
                *result += 1;
            }
            it.operators.insert(*result, (data_type, op));
        })
    }

    fn ncclRedOpDestroy(number: c_int, comm: Comm) -> Outcome {
        let removed = comm.with_metadata(|it| it.operators.remove(&number))?;
        removed.map(drop).ok_or_else(|| unknown(number))
    }
);
