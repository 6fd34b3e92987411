//! An all-reduce's norm on raw addresses.

use oxccl::{Fp8, Fusion, RmsNorm, Scaling};
use pyo3::prelude::*;

/// Read from the attributes of `oxccl.torch._norm.Addresses`.
#[derive(FromPyObject)]
pub(crate) struct RawNorm {
    row_length: usize,
    weight: u64,
    weight_bias: f32,
    epsilon: f32,
    residual: Option<u64>,
    residual_out: Option<u64>,
    /// The output, the scales, and whether those are dynamic.
    fp8: Option<(u64, u64, bool)>,
}

impl From<RawNorm> for RmsNorm {
    fn from(raw: RawNorm) -> Self {
        let fp8 = |(output, scales, is_dynamic)| Fp8 {
            output,
            scaling: if is_dynamic {
                Scaling::Dynamic
            } else {
                Scaling::Static
            },
            scales,
        };
        Self {
            weight_bias: raw.weight_bias,
            residual: raw.residual,
            residual_out: raw.residual_out,
            fp8: raw.fp8.map(fp8),
            ..Self::new(raw.row_length, raw.weight, raw.epsilon)
        }
    }
}

/// Why a norm is a kernel of its own, if it is.
pub(crate) fn reason(fusion: Option<Fusion>) -> Option<String> {
    match fusion? {
        Fusion::Fused => None,
        Fusion::Behind(reason) => Some(reason.to_string()),
    }
}
