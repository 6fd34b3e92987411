//! The epilogue of an all-reduce, as a call gives it.

/// What an all-reduce does to its sums before it stores them: it adds a residual, and normalises each row.
///
/// With T for the call's type, which is `F16`, `Bf16` or `F32`, and arithmetic in float32:
///
/// 1. `r = T(sum + residual)`, where `sum` is what the plain all-reduce gives.
/// 2. `k = 1 / sqrt(mean(r * r) + epsilon)` for each row.
/// 3. The call's output is `y = T((r * k) * (weight_bias + weight))`.
///
/// Ranks must agree on `row_length`. All else is each rank's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RmsNorm {
    /// Elements in a row. It must divide the call's count.
    pub row_length: usize,
    /// The address of a weight of type T for each element of a row.
    pub weight: u64,
    /// What is added to each weight: 0, or 1 for Gemma.
    pub weight_bias: f32,
    /// What is added to each mean.
    pub epsilon: f32,
    /// The address of as many elements as the call has. None stands for zeros.
    pub residual: Option<u64>,
    /// Where `r` goes. It may be the residual, or an input that is not the output.
    pub residual_out: Option<u64>,
    /// A copy of `y` in 8 bits.
    pub fp8: Option<Fp8>,
}

/// A copy of normalised rows as `F8E4M3`, which saturates. Scales are float32. It needs sm_89.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fp8 {
    /// The address of a byte for each element.
    pub output: u64,
    /// How `y` is scaled.
    pub scaling: Scaling,
    /// The address of the scale or the scales.
    pub scales: u64,
}

/// How values are brought into the range of [`Fp8`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// `y * (1 / scale)`, with one scale that is read when the call runs.
    Static,
    /// `y / scale`. The call stores each row's scale, which is `max(max |y|, 2^-9) / 448`.
    Dynamic,
}

impl RmsNorm {
    /// A norm with no residual, no bias and no FP8 copy.
    pub fn new(row_length: usize, weight: u64, epsilon: f32) -> Self {
        Self {
            row_length,
            weight,
            weight_bias: 0.0,
            epsilon,
            residual: None,
            residual_out: None,
            fp8: None,
        }
    }
}
