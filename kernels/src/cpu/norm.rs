//! The epilogue on the CPU, with the kernels' order of additions and their rounding.

use std::slice;

use bytemuck::{Pod, pod_read_unaligned};
use float8::F8E4M3;
use half::{bf16, f16};

use crate::plan::epilogue::{Epilogue, PACK_BYTES};
use crate::{Buffers, DataType, Fp8, Scaling};

/// The most packs in one tree of sums: `kTreeBands` in `norm.cuh`, with a pack for each lane.
const TREE_PACKS: usize = 4096;

/// Turns the sums in the output of `buffers` into the epilogue's results.
///
/// # Safety
///
/// All buffers must be as long as the call says, and nothing else may use them.
pub(super) unsafe fn run(epilogue: &Epilogue, buffers: &Buffers) {
    // SAFETY: the caller's promises.
    unsafe {
        match buffers.data_type {
            DataType::F16 => run_as(epilogue, buffers, f16::to_f32, f16::from_f32),
            DataType::Bf16 => run_as(epilogue, buffers, bf16::to_f32, bf16::from_f32),
            _ => run_as(epilogue, buffers, |it: f32| it, |it| it),
        }
    }
}

unsafe fn run_as<T: Pod>(
    Epilogue { norm, rows }: &Epilogue,
    buffers: &Buffers,
    widen: impl Fn(T) -> f32 + Copy,
    round: impl Fn(f32) -> T + Copy,
) {
    let (length, row_bytes) = (rows.length(), rows.bytes as usize);
    let start = |buffer: u64, row: usize| buffer + (row * row_bytes) as u64;
    let read = |buffer, row| {
        // SAFETY: the caller vouches for the row, which nothing writes while the slice lasts.
        let bytes = unsafe { slice::from_raw_parts(start(buffer, row) as *const u8, row_bytes) };
        (bytes.chunks_exact(size_of::<T>())).map(move |it| widen(pod_read_unaligned(it)))
    };
    let write = |buffer, row, values: &[f32]| {
        // SAFETY: the caller vouches for the row.
        unsafe { write_all(start(buffer, row), values.iter().map(|&it| round(it))) }
    };
    let gains = Vec::from_iter(read(norm.weight, 0).map(|it| norm.weight_bias + it));
    let mut values = vec![0.0; length];
    for row in 0..buffers.bytes[1] as usize / row_bytes {
        let mut residuals = norm.residual.map(|it| read(it, row));
        for (value, sum) in values.iter_mut().zip(read(buffers.output, row)) {
            let residual = residuals.as_mut().and_then(Iterator::next);
            *value = widen(round(sum + residual.unwrap_or(0.0)));
        }
        if let Some(buffer) = norm.residual_out {
            write(buffer, row, &values);
        }
        let pack = PACK_BYTES as usize / size_of::<T>();
        let squares = sum_of_squares(&values, pack);
        let mean = squares.mul_add((length as f32).recip(), norm.epsilon);
        let factor = f64::from(mean).sqrt().recip() as f32;
        for (value, gain) in values.iter_mut().zip(&gains) {
            *value = widen(round(*value * factor * gain));
        }
        write(buffers.output, row, &values);
        if let Some(fp8) = norm.fp8 {
            // SAFETY: the caller's promises.
            unsafe { quantize(fp8, row, &values) };
        }
    }
}

/// Adds the squares of each `pack` in turn, then the packs by trees, and those in turn.
fn sum_of_squares(values: &[f32], pack: usize) -> f32 {
    let of_pack = |pack: &[f32]| pack.iter().fold(0.0, |sum, it| it.mul_add(*it, sum));
    let packs = Vec::from_iter(values.chunks(pack).map(of_pack));
    packs.chunks(TREE_PACKS).map(sum_by_pairs).sum()
}

/// Adds neighbours, then neighbouring pairs, and so on. There must be a value.
fn sum_by_pairs(values: &[f32]) -> f32 {
    match values.split_at(values.len().next_power_of_two() / 2) {
        ([], _) => values[0],
        (lower, upper) => sum_by_pairs(lower) + sum_by_pairs(upper),
    }
}

unsafe fn quantize(fp8: Fp8, row: usize, values: &[f32]) {
    let (output, scales) = (fp8.output + (row * values.len()) as u64, fp8.scales);
    // SAFETY: the caller vouches for the output and the scales.
    unsafe {
        if fp8.scaling == Scaling::Static {
            let inverse = (scales as *const f32).read_unaligned().recip();
            return write_all(
                output,
                values.iter().map(|it| F8E4M3::from_f32(it * inverse)),
            );
        }
        let largest = (values.iter()).fold(1.0 / 512.0, |most: f32, it| most.max(it.abs()));
        let scale = largest / 448.0;
        (scales as *mut f32).add(row).write_unaligned(scale);
        write_all(output, values.iter().map(|it| F8E4M3::from_f32(it / scale)));
    }
}

unsafe fn write_all<T>(address: u64, values: impl Iterator<Item = T>) {
    for (index, value) in values.enumerate() {
        // SAFETY: the caller vouches for as many elements.
        unsafe { (address as *mut T).add(index).write_unaligned(value) };
    }
}
