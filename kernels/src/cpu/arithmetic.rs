//! The operators on the CPU, with the kernel's rounding.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::DataType;
use crate::types::Arithmetic;

trait Element: Pod {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    fn divide(self, ranks: u32) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Element for $type {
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
    ($($type:ty: $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Element for $type {
            fn add(self, other: Self) -> Self { $narrow($widen(self) + $widen(other)) }
            fn mul(self, other: Self) -> Self { $narrow($widen(self) * $widen(other)) }
            // As on the GPU, -0 is below +0.
            fn larger(self, other: Self) -> Self {
                let (a, b): ($wide, $wide) = ($widen(self), $widen(other));
                $narrow(if a == b && a.is_sign_negative() { b } else if a == b { a } else { a.max(b) })
            }
            fn smaller(self, other: Self) -> Self {
                let (a, b): ($wide, $wide) = ($widen(self), $widen(other));
                $narrow(if a == b && a.is_sign_positive() { b } else if a == b { a } else { a.min(b) })
            }
            fn divide(self, ranks: u32) -> Self { $narrow($widen(self) / ranks as $wide) }
        }
    )*};
}
floats! {
    f32: f32, std::convert::identity, std::convert::identity;
    f64: f64, std::convert::identity, std::convert::identity;
    f16: f32, f16::to_f32, f16::from_f32;
    bf16: f32, bf16::to_f32, bf16::from_f32;
    F8E4M3: f32, |value: F8E4M3| value.to_f32(), F8E4M3::from_f32;
    F8E5M2: f32, |value: F8E5M2| value.to_f32(), F8E5M2::from_f32;
}

/// One change to every element of some values.
#[derive(Clone, Copy)]
pub(super) enum Update<'a> {
    Combine(Arithmetic, &'a [u8]),
    Scale(u64),
    Divide(u32),
}

pub(super) fn update(data_type: DataType, values: &mut [u8], update: Update) {
    let update_as = match data_type {
        DataType::I8 => update_as::<i8>,
        DataType::U8 => update_as::<u8>,
        DataType::I32 => update_as::<i32>,
        DataType::U32 => update_as::<u32>,
        DataType::I64 => update_as::<i64>,
        DataType::U64 => update_as::<u64>,
        DataType::F16 => update_as::<f16>,
        DataType::F32 => update_as::<f32>,
        DataType::F64 => update_as::<f64>,
        DataType::Bf16 => update_as::<bf16>,
        DataType::F8E4M3 => update_as::<F8E4M3>,
        DataType::F8E5M2 => update_as::<F8E5M2>,
    };
    update_as(values, update);
}

fn update_as<T: Element>(values: &mut [u8], update: Update) {
    fn map<T: Element>(values: &mut [u8], change: impl Fn(T) -> T) {
        for value in values.chunks_exact_mut(size_of::<T>()) {
            value.copy_from_slice(bytes_of(&change(pod_read_unaligned(value))));
        }
    }
    fn zip<T: Element>(values: &mut [u8], others: &[u8], combine: impl Fn(T, T) -> T) {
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
