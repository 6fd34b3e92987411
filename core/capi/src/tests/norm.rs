//! All-reduce with a norm.

use super::*;
use crate::abi::error::INVALID_ARGUMENT;
use crate::exports::norm::{Norm, ncclOxcclAllReduceNorm};

on_each_backend!(a_norm_keeps_its_place_in_a_group);

unsafe fn a_norm_keeps_its_place_in_a_group(backend: Backend) {
    let comms = backend.comms(2);
    let [hidden, residuals, weights] = [(); 3].map(|()| backend.inputs(2, 4));
    for rank in 0..2 {
        for (buffer, value) in [
            (hidden[rank], 1.0),
            (residuals[rank], 4.0),
            (weights[rank], 0.5),
        ] {
            std::slice::from_raw_parts_mut(buffer.address as *mut f32, 4).fill(value);
        }
    }
    let norm_of = |rank: usize| Norm {
        row_length: 4,
        weight: weights[rank].address,
        weight_bias: 1.0,
        residual: residuals[rank].address,
        residual_out: residuals[rank].address,
        ..Norm::default()
    };
    let call = |rank: usize, norm: *const Norm| {
        let (at, stream) = (hidden[rank].address, backend.stream(rank));
        ncclOxcclAllReduceNorm(at, at, 4, FLOAT, norm, comms[rank], stream)
    };
    let calls = |rank: usize, norm: Norm| {
        ok(sum_in_place(
            hidden[rank],
            comms[rank],
            backend.stream(rank),
        ));
        ok(call(rank, &norm));
        ok(sum_in_place(
            hidden[rank],
            comms[rank],
            backend.stream(rank),
        ));
    };
    let (no_scale, ragged) = (
        Norm {
            fp8_out: 16,
            ..norm_of(0)
        },
        Norm {
            row_length: 3,
            ..norm_of(0)
        },
    );
    assert_eq!(
        [call(0, std::ptr::null()), call(0, &no_scale)],
        [INVALID_ARGUMENT; 2]
    );
    assert_eq!(group(|| calls(0, ragged)), INVALID_ARGUMENT);
    ok(group(|| calls(0, norm_of(0))));
    calls(1, norm_of(1));
    finalize(&comms);
    assert_all_hold(&residuals, &[8.0; 4]);
    assert_all_hold(&hidden, &[3.0; 4]);
    destroy(&comms);
}
