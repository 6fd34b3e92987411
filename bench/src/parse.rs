//! Parsers for the values of flags.

use std::fmt::Display;

use oxccl::algorithms::Algorithm;
use oxccl::{Collective, DataType, Protocol};

use crate::job::{Operation, Operator};

/// A flag's value that may be `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrAll<T> {
    One(T),
    All,
}

/// Bytes: a decimal number, then optionally K, M or G. Only the unit's first letter counts.
pub fn size(text: &str) -> Result<usize, String> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let shift = match unit.chars().next().map(|c| c.to_ascii_uppercase()) {
        None => Some(0),
        Some('K') => Some(10),
        Some('M') => Some(20),
        Some('G') => Some(30),
        Some(_) => None,
    };
    let (Ok(number), Some(shift)) = (number.parse::<f64>(), shift) else {
        return Err("expected a number, then optionally K, M or G".into());
    };
    let bytes = number * f64::from(1 << shift);
    // Up to here a double holds every whole number.
    if bytes > 2f64.powi(53) {
        return Err("too large".into());
    }
    Ok(bytes as usize)
}

/// A number from `MIN` to `MAX`, written as in C.
pub fn within<const MIN: usize, const MAX: usize>(text: &str) -> Result<usize, String> {
    let (digits, radix) = match text.strip_prefix('0') {
        Some(rest) if rest.starts_with(['x', 'X']) => (&rest[1..], 16),
        Some(_) => (text, 8),
        None => (text, 10),
    };
    usize::from_str_radix(digits, radix)
        .ok()
        .filter(|number| (MIN..=MAX).contains(number))
        .ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
}

/// A number from `MIN` to the largest that nccl-tests takes.
pub fn at_least<const MIN: usize>(text: &str) -> Result<usize, String> {
    within::<MIN, { i32::MAX as usize }>(text)
}

/// 0 or 1.
pub fn switch(text: &str) -> Result<bool, String> {
    Ok(within::<0, 1>(text)? == 1)
}

pub fn root(text: &str) -> Result<OrAll<usize>, String> {
    or_all(if text == "-1" { "all" } else { text }, at_least::<0>)
}

pub fn data_types(text: &str) -> Result<OrAll<DataType>, String> {
    or_all(text, data_type)
}

pub fn operators(text: &str) -> Result<OrAll<Operator>, String> {
    or_all(text, operator)
}

fn or_all<T>(text: &str, one: fn(&str) -> Result<T, String>) -> Result<OrAll<T>, String> {
    match text {
        "all" => Ok(OrAll::All),
        _ => one(text).map(OrAll::One),
    }
}

pub fn data_type(text: &str) -> Result<DataType, String> {
    named(text, &DataType::ALL)
}

pub fn operator(text: &str) -> Result<Operator, String> {
    named(text, &Operator::ALL)
}

pub fn protocol(text: &str) -> Result<Protocol, String> {
    named(text, &Protocol::ALL)
}

pub fn algorithm(text: &str) -> Result<Algorithm, String> {
    named(text, &Algorithm::ALL)
}

pub fn collective(text: &str) -> Result<Collective, String> {
    named(text, &Collective::ALL)
}

pub fn operation(text: &str) -> Result<Operation, String> {
    if matches!(text, "hypercube" | "alltoallv") {
        return Err("this program of nccl-tests is not implemented".into());
    }
    let mut operations = Collective::ALL.map(Operation::Collective).to_vec();
    operations.push(Operation::SendRecv);
    named(text, &operations)
}

/// The choice with this name, whatever its case and underscores: MSCCL writes `allreduce`.
fn named<T: Copy + Display>(text: &str, choices: &[T]) -> Result<T, String> {
    let plain = |name: &str| name.replace('_', "").to_ascii_lowercase();
    let names: Vec<_> = choices.iter().map(T::to_string).collect();
    match names.iter().position(|name| plain(name) == plain(text)) {
        Some(index) => Ok(choices[index]),
        None => Err(format!("expected one of {}", names.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_those_of_nccl_tests() {
        for text in ["32M", "32m", "32MB", "32MiB", "33554432", "0.03125G"] {
            assert_eq!(size(text), Ok(32 << 20), "{text}");
        }
        assert_eq!(size("1.5K"), Ok(1536));
        for text in ["", "K", "128B", "1T", "-1", "1.2.3", "99999999999G", "1é"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn integers_take_c_prefixes() {
        for (text, number) in [("0", 0), ("16", 16), ("0x10", 16), ("020", 16)] {
            assert_eq!(at_least::<0>(text), Ok(number));
        }
        for text in ["0", "0x", "-3", "4294967296", "1K"] {
            assert!(at_least::<1>(text).is_err(), "{text}");
        }
    }
}
