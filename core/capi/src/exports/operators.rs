//! Looks up types and operators by NCCL's numbers, and creates and destroys operators.

use std::ffi::{c_int, c_void};

use oxccl::{DataType, ReduceOp, Scalar};

use crate::abi::failure::{Code, Failure, Outcome, guard, out_param};
use crate::state::comm::Comm;
use crate::state::operators::BUILT_IN;

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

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
    match comm.with_metadata(|metadata| *metadata.operators.slot(number)?)? {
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
    guard("ncclRedOpCreatePreMulSum", || {
        // SAFETY: the crate's contract.
        let result = unsafe { out_param(result) }?;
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
        result.write(comm.with_metadata(|metadata| metadata.operators.add(data_type, op))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclRedOpDestroy(number: c_int, comm: Comm) -> Code {
    guard("ncclRedOpDestroy", || {
        let removed = comm.with_metadata(|metadata| metadata.operators.slot(number)?.take())?;
        removed.map(drop).ok_or_else(|| unknown(number))
    })
}
