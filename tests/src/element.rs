//! Test data and plain arithmetic for every element type. An element is its bits in a `u64`.

use std::sync::LazyLock;

use fastrand::Rng;
use half::{bf16, f16};
use oxccl::{DataType, ReduceOp, Scalar};

/// An operator, without the scalars that ranks bring to a premultiplied sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "they are those of `ReduceOp`")]
pub enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    PreMulSum,
}

impl Op {
    /// Every operator.
    pub const ALL: [Self; 6] = [
        Self::Sum,
        Self::Prod,
        Self::Max,
        Self::Min,
        Self::Avg,
        Self::PreMulSum,
    ];

    /// What `rank` passes to the library.
    pub fn of_rank(self, data_type: DataType, rank: usize) -> ReduceOp {
        match self {
            Self::Sum => ReduceOp::Sum,
            Self::Prod => ReduceOp::Prod,
            Self::Max => ReduceOp::Max,
            Self::Min => ReduceOp::Min,
            Self::Avg => ReduceOp::Avg,
            Self::PreMulSum => {
                let bytes = own_scalar(data_type, rank).to_le_bytes();
                let scalar = Scalar::from_bytes(data_type, &bytes[..data_type.size()]);
                ReduceOp::PreMulSum(scalar.unwrap())
            }
        }
    }

    /// Applies what comes before the reduction to one rank's input.
    pub(crate) fn scale(self, data_type: DataType, input: &mut [u8], rank: usize, ranks: usize) {
        let scalar = match self {
            Self::PreMulSum => own_scalar(data_type, rank),
            Self::Avg if data_type.is_float() => from_float(data_type, 1.0 / ranks as f64),
            _ => return,
        };
        update(data_type, input, |_, bits| {
            Self::Prod.apply(data_type, bits, scalar)
        });
    }

    /// Reduces `other` into `total`.
    pub(crate) fn combine(self, data_type: DataType, total: &mut [u8], other: &[u8]) {
        update(data_type, total, |index, bits| {
            self.apply(data_type, bits, element(data_type, other, index))
        });
    }

    /// Applies what comes after the reduction to an output.
    pub(crate) fn complete(self, data_type: DataType, output: &mut [u8], ranks: usize) {
        if self == Self::Avg && !data_type.is_float() {
            update(data_type, output, |_, bits| {
                (to_integer(data_type, bits) / ranks as i128) as u64
            });
        }
    }

    fn apply(self, data_type: DataType, a: u64, b: u64) -> u64 {
        if !data_type.is_float() {
            let is_less = to_integer(data_type, a) < to_integer(data_type, b);
            return match self {
                Self::Prod => a.wrapping_mul(b),
                Self::Max | Self::Min if is_less == (self == Self::Max) => b,
                Self::Max | Self::Min => a,
                _ => a.wrapping_add(b),
            };
        }
        // A double holds over twice the digits of any narrower type, so rounding twice is harmless.
        let (a, b) = (to_float(data_type, a), to_float(data_type, b));
        let result = match self {
            Self::Prod => a * b,
            Self::Max | Self::Min if b.is_nan() => a,
            Self::Max | Self::Min if a.is_nan() => b,
            Self::Max => std::cmp::max_by(a, b, f64::total_cmp),
            Self::Min => std::cmp::min_by(a, b, f64::total_cmp),
            _ => a + b,
        };
        from_float(data_type, result)
    }
}

fn own_scalar(data_type: DataType, rank: usize) -> u64 {
    match data_type.is_float() {
        true => from_float(data_type, (0.7 + 0.3 * rank as f64) * [1.0, -1.0][rank % 2]),
        false => (2 * rank as u64).wrapping_sub(3),
    }
}

/// The floats that are reduced. Integers, and data that is only moved, are always random bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Small whole numbers, whose sum is the same in any order.
    Whole,
    /// Numbers whose sum depends on the order.
    Inexact,
    /// Those, mixed with NaNs, infinities, zeros, subnormals and numbers that overflow.
    Extreme,
}

impl Values {
    /// Turns random bytes into an input for `op`.
    pub(crate) fn shape(self, data_type: DataType, op: Op, input: &mut [u8], rng: &mut Rng) {
        const SPECIAL: [f64; 5] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0];
        if !data_type.is_float() {
            // A few even factors would leave nothing of a narrow product.
            if op == Op::Prod {
                update(data_type, input, |_, bits| bits | 1);
            }
            return;
        }
        let most = [1, 8, 1 << 16][data_type.size().min(3) - 1];
        update(data_type, input, |_, bits| match (self, rng.u8(..32)) {
            (Self::Whole, _) => from_float(data_type, rng.i32(-most..=most).into()),
            (Self::Extreme, 0) => from_float(data_type, SPECIAL[rng.usize(..SPECIAL.len())]),
            (Self::Extreme, 1) => bits & 0xf,
            (Self::Extreme, 2..6) => bits,
            (_, draw) => {
                let size = [0.25, -0.5, 1.0, -2.0][usize::from(draw % 4)];
                from_float(data_type, (1.0 + rng.f64()) * size)
            }
        });
    }
}

/// The element at `index`.
pub(crate) fn element(data_type: DataType, bytes: &[u8], index: usize) -> u64 {
    match bytes[index * data_type.size()..][..data_type.size()] {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        ref eight => u64::from_le_bytes(eight.try_into().unwrap()),
    }
}

/// Replaces each element by a function of its index and bits.
fn update(data_type: DataType, bytes: &mut [u8], mut new: impl FnMut(usize, u64) -> u64) {
    for (index, slot) in bytes.chunks_exact_mut(data_type.size()).enumerate() {
        let bits = new(index, element(data_type, slot, 0));
        slot.copy_from_slice(&bits.to_le_bytes()[..data_type.size()]);
    }
}

/// The type in which a rank reduces elements of `data_type`.
pub(crate) fn accumulator(data_type: DataType) -> DataType {
    match data_type.is_float() && data_type.size() < 4 {
        true => DataType::F32,
        false => data_type,
    }
}

/// The elements as they are, or if the types differ, each times `weight` as the nearest float of type `to`.
pub(crate) fn converted(bytes: &[u8], from: DataType, to: DataType, weight: f32) -> Vec<u8> {
    if from == to {
        return bytes.to_vec();
    }
    let mut result = vec![0; bytes.len() / from.size() * to.size()];
    update(to, &mut result, |index, _| {
        from_float(
            to,
            to_float(from, element(from, bytes, index)) * f64::from(weight),
        )
    });
    result
}

pub(crate) fn is_nan(data_type: DataType, bits: u64) -> bool {
    data_type.is_float() && to_float(data_type, bits).is_nan()
}

pub(crate) fn show(data_type: DataType, bits: u64) -> String {
    match data_type.is_float() {
        true => format!("{:?} ({bits:#x})", to_float(data_type, bits)),
        false => format!("{} ({bits:#x})", to_integer(data_type, bits)),
    }
}

fn to_integer(data_type: DataType, bits: u64) -> i128 {
    match data_type {
        DataType::I8 => (bits as i8).into(),
        DataType::I32 => (bits as i32).into(),
        DataType::I64 => (bits as i64).into(),
        _ => bits.into(),
    }
}

/// The value of a float.
pub fn to_float(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        DataType::F16 => f16::from_bits(bits as u16).to_f64(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        DataType::F8E4M3 => E4M3.decode(bits),
        DataType::F8E5M2 => E5M2.decode(bits),
        _ => f64::from_bits(bits),
    }
}

/// The float nearest to `value`. A narrow one is reached by way of float32.
pub fn from_float(data_type: DataType, value: f64) -> u64 {
    match data_type {
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F8E4M3 => E4M3.encode(value),
        DataType::F8E5M2 => E5M2.encode(value),
        _ => value.to_bits(),
    }
}

/// An 8-bit float, as the list of its finite magnitudes in order of their bits.
struct Float8 {
    magnitudes: Vec<f64>,
    /// What the bits after the largest magnitude mean. Any beyond those are NaN.
    next: f64,
}

static E4M3: LazyLock<Float8> = LazyLock::new(|| Float8::new(3, 0x7e, f64::NAN));
static E5M2: LazyLock<Float8> = LazyLock::new(|| Float8::new(2, 0x7b, f64::INFINITY));

impl Float8 {
    fn new(fraction_bits: i32, largest: i32, next: f64) -> Self {
        let (one, bias) = (1 << fraction_bits, (1 << (6 - fraction_bits)) - 1);
        let magnitude = |bits: i32| {
            let (exponent, fraction) = (bits / one, bits % one);
            let digits = fraction + one * exponent.min(1);
            f64::from(digits) * 2f64.powi(exponent.max(1) - bias - fraction_bits)
        };
        let magnitudes = (0..=largest).map(magnitude).collect();
        Self { magnitudes, next }
    }

    fn decode(&self, bits: u64) -> f64 {
        let magnitude = match bits as usize & 0x7f {
            low if low == self.magnitudes.len() => self.next,
            low => self.magnitudes.get(low).copied().unwrap_or(f64::NAN),
        };
        if bits < 0x80 { magnitude } else { -magnitude }
    }

    /// The nearest finite number, or the even one of two.
    fn encode(&self, value: f64) -> u64 {
        if value.is_nan() {
            return 0x7f;
        }
        let below = self.magnitudes.partition_point(|&each| each <= value.abs()) - 1;
        let rounds_up = self.magnitudes.get(below + 1).is_some_and(|above| {
            let middle = (self.magnitudes[below] + above) / 2.0;
            value.abs() > middle || (value.abs() == middle && below % 2 == 1)
        });
        below as u64 + u64::from(rounds_up) + 0x80 * u64::from(value.is_sign_negative())
    }
}
