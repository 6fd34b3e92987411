//! Parsers for the values of flags.

use std::fmt::{self, Display};

use oxccl::Collective;

use super::lenient::{self, LARGEST, Parsed};
use super::operation::Operation;
use super::traffic::Traffic;

/// A flag's value that may be `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrAll<T> {
    One(T),
    All,
}

impl<T: Display> Display for OrAll<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(value) => value.fmt(f),
            Self::All => f.write_str("all"),
        }
    }
}

/// Bytes: a number, then optionally K, M or G. Only the unit's first letter counts.
pub fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = match lenient::integer(text, 0) {
        Parsed(number, true) if text.contains(['x', 'X']) => (number as f64, ""),
        _ => lenient::leading_real(text).unwrap_or((f64::NAN, "")),
    };
    let shift = match unit.chars().next().map(|c| c.to_ascii_uppercase()) {
        None => Some(0),
        Some('K') => Some(10),
        Some('M') => Some(20),
        Some('G') => Some(30),
        Some(_) => None,
    };
    let Some(shift) = shift.filter(|_| number >= 0.0) else {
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
    match lenient::within::<MIN, MAX>(text)? {
        Parsed(number, true) => Ok(number),
        Parsed(_, false) => Err(format!("expected a whole number from {MIN} to {MAX}")),
    }
}

pub fn root(text: &str) -> Result<Parsed<OrAll<usize>>, String> {
    if matches!(text, "-1" | "all") {
        return Ok(Parsed(OrAll::All, true));
    }
    let Parsed(root, is_exact) = lenient::within::<0, LARGEST>(text)?;
    Ok(Parsed(OrAll::One(root), is_exact))
}

/// One of `choices`, or `all`. An unknown name means `default`, as in nccl-tests.
pub fn or_all<T: Copy + Display>(text: &str, choices: &[T], default: T) -> Parsed<OrAll<T>> {
    match named(text, choices) {
        Ok(one) => Parsed(OrAll::One(one), true),
        Err(_) if text.eq_ignore_ascii_case("all") => Parsed(OrAll::All, true),
        Err(_) => Parsed(OrAll::One(default), false),
    }
}

/// An operation by its name, or by that of its program in nccl-tests.
pub fn operation(text: &str) -> Result<Operation, String> {
    let mut operations = Collective::ALL.map(Operation::Collective).to_vec();
    let uneven = Operation::AllToAllV(Traffic::Spread(1.0));
    operations.extend([Operation::SendRecv, Operation::Hypercube, uneven]);
    let name = text.split_once("_perf").map_or(text, |(name, _)| name);
    named(name, &operations)
}

/// The choice with this name, whatever its case and underscores: MSCCL writes `allreduce`.
pub fn named<T: Copy + Display>(text: &str, choices: &[T]) -> Result<T, String> {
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
        for text in ["1.5K", " 1.5 k", "1.536e3", "+01536", "0x600"] {
            assert_eq!(size(text), Ok(1536), "{text}");
        }
        for text in ["", "K", "128B", "1T", "-1", "1.2.3", "99999999999G", "1é"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn integers_take_c_prefixes() {
        for (text, number) in [("0", 0), ("16", 16), ("0x10", 16), ("020", 16)] {
            assert_eq!(within::<0, LARGEST>(text), Ok(number));
        }
        for text in ["0", "0x", "-3", "4294967296", "1K"] {
            assert!(within::<1, LARGEST>(text).is_err(), "{text}");
        }
    }
}
