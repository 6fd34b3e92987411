//! The checks of an all-reduce's epilogue.

use std::ops::Range;

use oxccl_kernels::{Epilogue, Rows};

use crate::call::span;
use crate::{Call, Collective, DataType, Error, RmsNorm, Scaling};

/// Validates all of `norm` but its buffers, for a checked call.
pub(crate) fn checked(call: &Call, norm: &RmsNorm) -> Result<Epilogue, Error> {
    let invalid = |message| Err(Error::InvalidArgument(message));
    let (data_type, length) = (call.data_type, norm.row_length);
    if call.collective != Collective::AllReduce {
        return invalid(format!(
            "only all_reduce has a norm, not {}",
            call.collective
        ));
    }
    let Some(rows) = Rows::new(data_type, length) else {
        return invalid(format!(
            "a norm takes rows of 1 to {} {}, {} or {} elements, not of {length} x {data_type}",
            Rows::MAX_LENGTH,
            DataType::F16,
            DataType::Bf16,
            DataType::F32,
        ));
    };
    if !call.count.is_multiple_of(length) {
        return invalid(format!(
            "{} elements are not whole rows of {length}",
            call.count
        ));
    }
    if !(0.0..f32::INFINITY).contains(&norm.epsilon) || !norm.weight_bias.is_finite() {
        return invalid(format!(
            "a norm needs a finite epsilon of 0 or more and a finite bias, not {} and {}",
            norm.epsilon, norm.weight_bias
        ));
    }
    Ok(Epilogue { norm: *norm, rows })
}

struct Buffer {
    name: &'static str,
    span: Range<u64>,
    is_written: bool,
}

/// Validates the buffers of a checked `norm`, for a call that is not empty.
pub(crate) fn check_buffers(call: &Call, norm: &RmsNorm) -> Result<(), Error> {
    let (count, size) = (call.count as u64, call.data_type.size() as u64);
    let (bytes, length) = (count * size, norm.row_length as u64);
    let is_dynamic = norm.fp8.is_some_and(|it| it.scaling == Scaling::Dynamic);
    let scales = if is_dynamic { count / length } else { 1 };
    let mut buffers = Vec::with_capacity(7);
    for (name, address, bytes, is_written) in [
        ("input", Some(call.input), bytes, false),
        ("output", Some(call.output), bytes, true),
        ("weight", Some(norm.weight), length * size, false),
        ("residual", norm.residual, bytes, false),
        ("new residual", norm.residual_out, bytes, true),
        ("FP8 output", norm.fp8.map(|it| it.output), count, true),
        (
            "scale",
            norm.fp8.map(|it| it.scales),
            4 * scales,
            is_dynamic,
        ),
    ] {
        let Some(address) = address else { continue };
        let span = span(name, address, bytes)?;
        buffers.push(Buffer {
            name,
            span,
            is_written,
        });
    }
    for (index, later) in buffers.iter().enumerate() {
        for earlier in &buffers[..index] {
            let (a, b) = (&earlier.span, &later.span);
            let may_be_same = matches!(
                (earlier.name, later.name),
                ("input", "output" | "new residual") | ("residual", "new residual")
            );
            let conflicts = (earlier.is_written || later.is_written) && !(may_be_same && a == b);
            if conflicts && a.start < b.end && b.start < a.end {
                return Err(Error::InvalidArgument(format!(
                    "the {} {a:#x?} and the {} {b:#x?} of a norm overlap",
                    earlier.name, later.name
                )));
            }
        }
    }
    match norm.fp8.filter(|it| !it.scales.is_multiple_of(4)) {
        Some(fp8) => Err(Error::InvalidArgument(format!(
            "a float32 scale cannot be at {:#x}",
            fp8.scales
        ))),
        None => Ok(()),
    }
}
