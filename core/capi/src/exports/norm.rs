//! All-reduce with a residual and RMSNorm for its epilogue.

use std::ffi::c_int;

use oxccl::cudarc::driver::sys::CUstream;
use oxccl::{Call, Collective, Fp8, RmsNorm, Scaling};

use crate::abi::error::{ApiError, Outcome};
use crate::exports::operators;
use crate::group;
use crate::state::comm::Comm;

/// `ncclOxcclNorm_t`. Pointers are declared as `usize`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Norm {
    pub(crate) row_length: usize,
    pub(crate) weight: usize,
    pub(crate) weight_bias: f32,
    pub(crate) epsilon: f32,
    pub(crate) residual: usize,
    pub(crate) residual_out: usize,
    pub(crate) fp8_out: usize,
    pub(crate) scale: usize,
    pub(crate) scales_out: usize,
}

impl Norm {
    fn parsed(&self) -> Outcome<RmsNorm> {
        let given = |address: usize| (address != 0).then_some(address as u64);
        let fp8 = |output, scaling, scales| Fp8 {
            output,
            scaling,
            scales,
        };
        Ok(RmsNorm {
            weight_bias: self.weight_bias,
            residual: given(self.residual),
            residual_out: given(self.residual_out),
            fp8: match [self.fp8_out, self.scale, self.scales_out].map(given) {
                [None, None, None] => None,
                [Some(to), Some(scale), None] => Some(fp8(to, Scaling::Static, scale)),
                [Some(to), None, Some(scales)] => Some(fp8(to, Scaling::Dynamic, scales)),
                _ => {
                    return Err(ApiError::argument(
                        "fp8Out goes with either scale or scalesOut",
                    ));
                }
            },
            ..RmsNorm::new(self.row_length, self.weight as u64, self.epsilon)
        })
    }
}

export!(
    #[member]
    unsafe fn ncclOxcclAllReduceNorm(
        from: usize,
        to: usize,
        count: usize,
        kind: c_int,
        norm: *const Norm,
        comm: Comm,
        stream: CUstream,
    ) -> Outcome {
        comm.check()?;
        let call = Call {
            input: from as u64,
            output: to as u64,
            ..Call::without_buffers(Collective::AllReduce, count, operators::data_type(kind)?)
        };
        // SAFETY: the crate's contract.
        unsafe {
            let norm = norm
                .as_ref()
                .ok_or_else(|| ApiError::argument("norm is null"))?;
            group::add_norm(comm, call, norm.parsed()?, stream)
        }
    }
);
