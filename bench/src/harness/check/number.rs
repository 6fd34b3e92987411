//! Arithmetic on elements of any type, each held as its bits.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use oxccl::{DataType, ReduceOp, Scalar};

use crate::cli::OpName;

/// The bits that an element has.
pub fn mask(data_type: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data_type.size())
}

/// The element nearest to `value`.
pub fn encode(data_type: DataType, value: f64) -> u64 {
    let single = value as f32;
    match data_type {
        DataType::F64 => value.to_bits(),
        DataType::F32 => single.to_bits().into(),
        DataType::F16 => f16::from_f32(single).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(single).to_bits().into(),
        DataType::F8E4M3 => F8E4M3::from_f32(single).to_bits().into(),
        DataType::F8E5M2 => F8E5M2::from_f32(single).to_bits().into(),
        _ => value as i64 as u64 & mask(data_type),
    }
}

/// What `mulsum` multiplies a rank's input by.
pub fn multiplier(data_type: DataType, rank: usize) -> u64 {
    encode(data_type, (1 + rank % 2) as f64)
}

/// The operator as `rank` passes it to a library.
pub fn reduce_op(operator: OpName, data_type: DataType, rank: usize) -> ReduceOp {
    match operator {
        OpName::Sum => ReduceOp::Sum,
        OpName::Prod => ReduceOp::Prod,
        OpName::Max => ReduceOp::Max,
        OpName::Min => ReduceOp::Min,
        OpName::Avg => ReduceOp::Avg,
        OpName::MulSum => {
            let bytes = multiplier(data_type, rank).to_le_bytes();
            let scalar = Scalar::from_bytes(data_type, &bytes[..data_type.size()]);
            ReduceOp::PreMulSum(scalar.expect("the bytes are one element long"))
        }
    }
}

enum Number {
    Float(f64),
    Integer(i128),
}

fn decode(data_type: DataType, bits: u64) -> Number {
    use Number::{Float, Integer};
    match data_type {
        DataType::F64 => Float(f64::from_bits(bits)),
        DataType::F32 => Float(f32::from_bits(bits as u32).into()),
        DataType::F16 => Float(f16::from_bits(bits as u16).to_f64()),
        DataType::Bf16 => Float(bf16::from_bits(bits as u16).to_f64()),
        DataType::F8E4M3 => Float(F8E4M3::from_bits(bits as u8).to_f64()),
        DataType::F8E5M2 => Float(F8E5M2::from_bits(bits as u8).to_f64()),
        DataType::I8 => Integer((bits as i8).into()),
        DataType::I32 => Integer((bits as i32).into()),
        DataType::I64 => Integer((bits as i64).into()),
        _ => Integer(bits.into()),
    }
}

/// The type in which a rank reduces elements of `data_type`.
pub fn accumulator(data_type: DataType) -> DataType {
    match data_type.is_float() && data_type.size() < 4 {
        true => DataType::F32,
        false => data_type,
    }
}

/// A float as the nearest one of type `to`. An integer stays as it is.
pub fn convert(bits: u64, from: DataType, to: DataType) -> u64 {
    match decode(from, bits) {
        Number::Float(value) => encode(to, value),
        Number::Integer(_) => bits,
    }
}

/// The value, then its bits.
pub fn show(data_type: DataType, bits: u64) -> String {
    match decode(data_type, bits) {
        Number::Float(value) => format!("{value:?} ({bits:#x})"),
        Number::Integer(value) => format!("{value} ({bits:#x})"),
    }
}

/// One step of a reduction, rounded to the type.
pub fn combine(data_type: DataType, operator: OpName, a: u64, b: u64) -> u64 {
    match (decode(data_type, a), decode(data_type, b)) {
        (Number::Float(a), Number::Float(b)) => {
            let result = match operator {
                OpName::Prod => a * b,
                OpName::Max => a.max(b),
                OpName::Min => a.min(b),
                _ => a + b,
            };
            encode(data_type, result)
        }
        (Number::Integer(a), Number::Integer(b)) => {
            let result = match operator {
                OpName::Prod => a.wrapping_mul(b),
                OpName::Max => a.max(b),
                OpName::Min => a.min(b),
                _ => a + b,
            };
            result as u64 & mask(data_type)
        }
        _ => unreachable!("both operands have one type"),
    }
}

/// The reduction of one element from each rank, in rank order. Narrow floats are rounded once.
pub fn reduce(data_type: DataType, operator: OpName, inputs: &[u64]) -> u64 {
    let wide = accumulator(data_type);
    let times = |a, b| combine(wide, OpName::Prod, a, b);
    let scaled = inputs
        .iter()
        .map(|&input| convert(input, data_type, wide))
        .enumerate()
        .map(|(rank, input)| match operator {
            OpName::MulSum => times(input, multiplier(wide, rank)),
            OpName::Avg if data_type.is_float() => {
                times(input, encode(wide, 1.0 / inputs.len() as f64))
            }
            _ => input,
        });
    let result = scaled.reduce(|a, b| combine(wide, operator, a, b));
    let result = convert(result.unwrap_or(0), wide, data_type);
    match (operator, decode(data_type, result)) {
        (OpName::Avg, Number::Integer(sum)) => {
            (sum / inputs.len() as i128) as u64 & mask(data_type)
        }
        _ => result,
    }
}
