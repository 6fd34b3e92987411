//! The operators on the CPU, with the kernel's rounding.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::DataType;
use crate::types::Arithmetic;

trait Summable: Pod {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    fn divide(self, ranks: u32) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Summable for $type {
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
            fn larger(self, other: Self) -> Self { self.max(other) }
            fn smaller(self, other: Self) -> Self { self.min(other) }
            fn divide(self, ranks: u32) -> Self { (i128::from(self) / i128::from(ranks)) as Self }
        }
    )*};
}
integers!(i8, u8, i32, u32, i64, u64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Summable for $type {
            fn add(self, other: Self) -> Self { self + other }
            fn mul(self, other: Self) -> Self { self * other }
            // As on the GPU, -0 is below +0 and a NaN gives way to a number. On aarch64, `max` and
            // `min` return NaN for a signalling one.
            fn larger(self, other: Self) -> Self {
                let below = self < other || (self == other && self.is_sign_negative());
                if below || self.is_nan() { other } else { self }
            }
            fn smaller(self, other: Self) -> Self {
                let above = self > other || (self == other && self.is_sign_positive());
                if above || self.is_nan() { other } else { self }
            }
            fn divide(self, ranks: u32) -> Self { self / ranks as Self }
        }
    )*};
}
floats!(f32, f64);

/// Turns narrow floats into float32, each times `weight`.
pub(super) fn widen(data_type: DataType, narrow: &[u8], wide: &mut [u8], weight: f32) {
    match data_type {
        DataType::F16 => convert(narrow, wide, |value: f16| value.to_f32() * weight),
        DataType::Bf16 => convert(narrow, wide, |value: bf16| value.to_f32() * weight),
        DataType::F8E4M3 => convert(narrow, wide, |value: F8E4M3| value.to_f32() * weight),
        _ => convert(narrow, wide, |value: F8E5M2| value.to_f32() * weight),
    }
}

/// Rounds float32 to narrow floats.
pub(super) fn round(data_type: DataType, wide: &[u8], narrow: &mut [u8]) {
    match data_type {
        DataType::F16 => convert(wide, narrow, f16::from_f32),
        DataType::Bf16 => convert(wide, narrow, bf16::from_f32),
        DataType::F8E4M3 => convert(wide, narrow, F8E4M3::from_f32),
        _ => convert(wide, narrow, F8E5M2::from_f32),
    }
}

/// Converts as many elements as both slices hold.
fn convert<A: Pod, B: Pod>(from: &[u8], to: &mut [u8], change: impl Fn(A) -> B) {
    let from = from.chunks_exact(size_of::<A>());
    for (from, to) in from.zip(to.chunks_exact_mut(size_of::<B>())) {
        to.copy_from_slice(bytes_of(&change(pod_read_unaligned(from))));
    }
}

/// Multiplies values by the scalar that `word` starts with, and rounds the products.
pub(super) fn scale(data_type: DataType, values: &mut [u8], word: u64) {
    if !data_type.is_narrow() {
        return update(data_type, values, Update::Scale(word));
    }
    let (mut scalar, mut wide) = ([0; 4], [0; 1024]);
    widen(data_type, &word.to_le_bytes(), &mut scalar, 1.0);
    for values in values.chunks_mut(wide.len() / 4 * data_type.size()) {
        widen(data_type, values, &mut wide, f32::from_ne_bytes(scalar));
        round(data_type, &wide, values);
    }
}

/// One change to every element of some values.
#[derive(Clone, Copy)]
pub(super) enum Update<'a> {
    Combine(Arithmetic, &'a [u8]),
    Scale(u64),
    Divide(u32),
}

/// Narrow floats must have been widened.
pub(super) fn update(data_type: DataType, values: &mut [u8], update: Update) {
    let update_as = match data_type {
        DataType::I8 => update_as::<i8>,
        DataType::U8 => update_as::<u8>,
        DataType::I32 => update_as::<i32>,
        DataType::U32 => update_as::<u32>,
        DataType::I64 => update_as::<i64>,
        DataType::U64 => update_as::<u64>,
        DataType::F64 => update_as::<f64>,
        DataType::F32 | DataType::F16 | DataType::Bf16 | DataType::F8E4M3 | DataType::F8E5M2 => {
            update_as::<f32>
        }
    };
    update_as(values, update);
}

fn update_as<T: Summable>(values: &mut [u8], update: Update) {
    fn map<T: Summable>(values: &mut [u8], change: impl Fn(T) -> T) {
        for value in values.chunks_exact_mut(size_of::<T>()) {
            value.copy_from_slice(bytes_of(&change(pod_read_unaligned(value))));
        }
    }
    fn zip<T: Summable>(values: &mut [u8], others: &[u8], combine: impl Fn(T, T) -> T) {
        let others = others.chunks_exact(size_of::<T>());
        for (value, other) in values.chunks_exact_mut(size_of::<T>()).zip(others) {
            let result = combine(pod_read_unaligned(value), pod_read_unaligned(other));
            value.copy_from_slice(bytes_of(&result));
        }
    }
    match update {
        Update::Combine(Arithmetic::Prod, others) => zip(values, others, T::mul),
        Update::Combine(Arithmetic::Max, others) => zip(values, others, T::larger),
        Update::Combine(Arithmetic::Min, others) => zip(values, others, T::smaller),
        Update::Combine(_, others) => zip(values, others, T::add),
        Update::Scale(word) => {
            let scalar = pod_read_unaligned(&word.to_le_bytes()[..size_of::<T>()]);
            map(values, |value: T| value.mul(scalar));
        }
        Update::Divide(ranks) => map(values, |value: T| value.divide(ranks)),
    }
}
