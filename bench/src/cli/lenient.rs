//! Values as nccl-tests reads them. It takes what it can of any text, so scripts hold odd values.
//! Each of those gets one warning, which names the value that is used.

use std::env;
use std::ffi::OsStr;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::builder::TypedValueParser;
use clap::{Arg, Command};
use oxccl::algorithms::printable;

/// Set in all of a job's processes but the first, so that each warning appears once.
pub static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// A parsed value, and whether it is exactly what the text says.
pub struct Parsed<T>(pub T, pub bool);

impl<T: Display> Parsed<T> {
    /// The value, after a warning that quotes `setting` if the value is inexact.
    fn accept(self, setting: &str) -> T {
        let Self(value, is_exact) = self;
        if !is_exact && !IS_QUIET.load(Ordering::Relaxed) {
            warn!("warning: {}: using {value}", printable(setting));
        }
        value
    }
}

/// A variable's value, if it is set.
pub fn variable<T: Display>(name: &str, read: impl FnOnce(&str) -> Parsed<T>) -> Option<T> {
    let text = env::var_os(name)?.display().to_string();
    Some(read(&text).accept(&format!("{name}={text}")))
}

/// A flag's parser for clap, which warns of an inexact value.
#[derive(Clone)]
pub struct Flag<T>(pub fn(&str) -> Result<Parsed<T>, String>);

impl<T: Clone + Display + Send + Sync + 'static> TypedValueParser for Flag<T> {
    type Value = T;

    fn parse_ref(&self, all: &Command, flag: Option<&Arg>, text: &OsStr) -> clap::error::Result<T> {
        let (read, letter) = (self.0, flag.and_then(Arg::get_short).unwrap_or('-'));
        let parse = move |text: &str| read(text).map(|it| it.accept(&format!("-{letter} {text}")));
        parse.parse_ref(all, flag, text)
    }
}

/// The whole number that `text` starts with, or 0, as C's `strtol` finds it. With a `radix` of 0,
/// `0x` starts a hexadecimal number and `0` an octal one.
pub fn integer(text: &str, radix: u32) -> Parsed<i64> {
    let text = text.trim();
    let rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    let hexadecimal = rest.strip_prefix("0x").or(rest.strip_prefix("0X"));
    let (rest, radix) = match (hexadecimal, radix) {
        (Some(rest), 0 | 16) => (rest, 16),
        (None, 0) if rest.starts_with('0') => (rest, 8),
        (None, 0) => (rest, 10),
        _ => (rest, radix),
    };
    let digits = Vec::from_iter(rest.chars().map_while(|letter| letter.to_digit(radix)));
    let size = digits.iter().fold(0, |size: i64, &digit| {
        (size.saturating_mul(radix.into())).saturating_add(digit.into())
    });
    let number = if text.starts_with('-') { -size } else { size };
    Parsed(number, !digits.is_empty() && digits.len() == rest.len())
}

/// The finite number that `text` starts with, and the text after it.
pub fn leading_real(text: &str) -> Option<(f64, &str)> {
    let splits = (0..=text.len()).rev();
    let mut splits = splits.filter_map(|end| text.split_at_checked(end));
    let found = splits.find_map(|(number, rest)| Some((number.trim().parse::<f64>().ok()?, rest)));
    found.filter(|(number, _)| number.is_finite())
}

/// The number that `text` starts with, or 0, as C's `atof` finds it.
pub fn real(text: &str) -> Parsed<f64> {
    leading_real(text).map_or(Parsed(0.0, false), |(number, rest)| {
        Parsed(number, rest.is_empty())
    })
}

/// A number from `MIN` to `MAX`. nccl-tests has no result with any other.
pub fn within<const MIN: usize, const MAX: usize>(text: &str) -> Result<Parsed<usize>, String> {
    let Parsed(number, is_exact) = integer(text, 0);
    let number = usize::try_from(number).ok();
    let number = number.filter(|number| (MIN..=MAX).contains(number));
    let number = number.ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))?;
    Ok(Parsed(number, is_exact))
}

/// The largest number that nccl-tests takes.
pub const LARGEST: usize = i32::MAX as usize;

/// A count, for which a negative number is 0.
pub fn count(text: &str) -> Result<Parsed<usize>, String> {
    match integer(text, 0) {
        Parsed(..0, _) => Ok(Parsed(0, false)),
        _ => within::<0, LARGEST>(text),
    }
}

/// A mode up to `MAX`. Any other number means `OTHERWISE`.
pub fn mode<const MAX: usize, const OTHERWISE: usize>(text: &str) -> Result<Parsed<usize>, String> {
    Ok(within::<0, MAX>(text).unwrap_or(Parsed(OTHERWISE, false)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_read_as_by_strtol() {
        for (text, radix, expected) in [
            ("16", 0, (16, true)),
            (" +0x10\r", 0, (16, true)),
            ("020", 0, (16, true)),
            ("020", 10, (20, true)),
            ("10", 16, (16, true)),
            ("0XfF", 16, (255, true)),
            ("-3", 0, (-3, true)),
            ("2.0", 0, (2, false)),
            ("1K", 0, (1, false)),
            ("08", 0, (0, false)),
            ("0x", 0, (0, false)),
            ("", 0, (0, false)),
            ("é", 0, (0, false)),
            ("99999999999999999999", 0, (i64::MAX, true)),
        ] {
            let Parsed(value, is_exact) = integer(text, radix);
            assert_eq!((value, is_exact), expected, "{text}");
        }
    }

    #[test]
    fn reals_are_read_as_by_atof() {
        for (text, expected) in [
            (" 1.5e2 ", (150.0, true)),
            ("40GB/s", (40.0, false)),
            ("1e", (1.0, false)),
            ("nan", (0.0, false)),
            ("é", (0.0, false)),
        ] {
            let Parsed(value, is_exact) = real(text);
            assert_eq!((value, is_exact), expected, "{text}");
        }
    }
}
