//! The reduction that a kernel is compiled for.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::{DataType, ReduceOp};

/// What a reduction does, without the scalar that a call may bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    Sum,
    Prod,
    Max,
    Min,
    /// Multiplies each input by its rank's scalar, and rounds the product, where the input is read.
    ScaledSum,
    /// Of narrow floats: multiplies each input by 1/ranks as float32, where it is first added.
    Average,
    /// Divides each complete sum by the rank count.
    DividedSum,
}

impl Arithmetic {
    pub(crate) const ALL: [Self; 7] = [
        Self::Sum,
        Self::Prod,
        Self::Max,
        Self::Min,
        Self::ScaledSum,
        Self::Average,
        Self::DividedSum,
    ];
}

/// An element type and what is done with it. Calls with equal operators share kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operator {
    pub(crate) data_type: DataType,
    pub(crate) arithmetic: Arithmetic,
}

impl Operator {
    /// The operator that serves `op` on `data_type`.
    pub fn new(data_type: DataType, op: ReduceOp) -> Self {
        let arithmetic = match op {
            ReduceOp::Sum => Arithmetic::Sum,
            ReduceOp::Prod => Arithmetic::Prod,
            ReduceOp::Max => Arithmetic::Max,
            ReduceOp::Min => Arithmetic::Min,
            ReduceOp::Avg if !data_type.is_float() => Arithmetic::DividedSum,
            ReduceOp::Avg if data_type.is_narrow() => Arithmetic::Average,
            ReduceOp::Avg | ReduceOp::PreMulSum(_) | ReduceOp::PreMulSumAt(_) => {
                Arithmetic::ScaledSum
            }
        };
        Self {
            data_type,
            arithmetic,
        }
    }

    /// The same, but an average scales and rounds each input where it is read if `scales_first`.
    pub(crate) fn scaling_first(self, scales_first: bool) -> Self {
        let arithmetic = match self.arithmetic {
            Arithmetic::Average if scales_first => Arithmetic::ScaledSum,
            other => other,
        };
        Self { arithmetic, ..self }
    }
}

impl DataType {
    /// The first architecture that can reduce this type.
    #[doc(hidden)]
    pub fn oldest_architecture(self) -> u32 {
        match self {
            Self::F8E4M3 | Self::F8E5M2 => 89,
            _ => 70,
        }
    }
}

/// What a rank multiplies its input by, repeated to fill 8 bytes. A scalar that is still to be
/// read counts as the number 1, so that multiplying by it repeats it.
pub(crate) fn scalar_word(operator: Operator, op: ReduceOp, ranks: usize) -> u64 {
    let data_type = match operator.arithmetic {
        Arithmetic::Average => DataType::F32,
        _ => operator.data_type,
    };
    let reciprocal = 1.0 / ranks as f64;
    let bits: u64 = match (op, data_type) {
        (ReduceOp::PreMulSum(scalar), _) => scalar.bits(),
        (ReduceOp::PreMulSumAt(_), _) => 1,
        (ReduceOp::Avg, DataType::F64) => reciprocal.to_bits(),
        (ReduceOp::Avg, DataType::F32) => (reciprocal as f32).to_bits().into(),
        (ReduceOp::Avg, DataType::F16) => f16::from_f64(reciprocal).to_bits().into(),
        (ReduceOp::Avg, DataType::Bf16) => bf16::from_f64(reciprocal).to_bits().into(),
        (ReduceOp::Avg, DataType::F8E4M3) => F8E4M3::from_f64(reciprocal).to_bits().into(),
        (ReduceOp::Avg, DataType::F8E5M2) => F8E5M2::from_f64(reciprocal).to_bits().into(),
        _ => 0,
    };
    let ones = u64::MAX / (u64::MAX >> (64 - 8 * data_type.size()));
    bits * ones
}
