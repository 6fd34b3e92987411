//! The plain syntaxes of values: numbers, words and lists of words.

use std::fmt::Display;
use std::time::Duration;

use oxccl_transports::topology::Level;

/// What is wrong with a value that NCCL runs with, and what is used instead.
pub(super) struct Correction<T> {
    pub reason: String,
    /// The value and its description. `None` leaves the variable unset.
    pub instead: Option<(T, String)>,
}

impl<T> Correction<T> {
    pub fn unset(reason: impl Display) -> Self {
        Self {
            reason: reason.to_string(),
            instead: None,
        }
    }

    pub fn using(value: T, words: impl Display, reason: impl Display) -> Self {
        Self {
            reason: reason.to_string(),
            instead: Some((value, words.to_string())),
        }
    }
}

/// A parsed value, or `None` for a value that means "unset" to NCCL.
pub(super) type ParseResult<T> = Result<Option<T>, Correction<T>>;

/// `parsed` as a reading, in which a value that is refused leaves the variable unset.
pub(super) fn or_unset<T>(parsed: Result<T, String>) -> ParseResult<T> {
    parsed.map(Some).map_err(Correction::unset)
}

/// The number that `text` starts with, and whether that is all of it. As in C, `0x` makes it
/// hexadecimal and `0` octal.
pub(super) fn leading_integer(text: &str) -> Option<(i64, bool)> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let hexadecimal = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X"));
    let (rest, radix) = match hexadecimal {
        Some(rest) => (rest, 16),
        None if unsigned.starts_with('0') => (unsigned, 8),
        None => (unsigned, 10),
    };
    let length = rest.chars().take_while(|it| it.is_digit(radix)).count();
    let (digits, tail) = rest.split_at(length);
    // `08` is no octal number, and was not meant as 0.
    if tail.starts_with(|it: char| it.is_ascii_digit()) {
        return None;
    }
    let number = i64::from_str_radix(digits, radix).ok()?;
    let sign = if text.starts_with('-') { -1 } else { 1 };
    Some((sign * number, tail.is_empty()))
}

/// Reads a number as NCCL does, ignoring what follows its digits. `unset` is NCCL's default,
/// and `adjust` gives the number to use for any other.
pub(super) fn number<T: Copy + Display + Into<i64>>(
    text: &str,
    unset: Option<i64>,
    expected: &str,
    adjust: impl Fn(i64) -> Option<T>,
) -> ParseResult<T> {
    let reason = format!("expected {expected}");
    let (number, is_whole) = leading_integer(text).ok_or_else(|| Correction::unset(&reason))?;
    if is_whole && Some(number) == unset {
        return Ok(None);
    }
    match adjust(number) {
        Some(value) if is_whole && value.into() == number => Ok(Some(value)),
        Some(value) => Err(Correction::using(value, value, reason)),
        None => Err(Correction::unset(reason)),
    }
}

/// The level of a path between two devices, by name or by number.
pub(super) fn level(text: &str) -> ParseResult<Level> {
    let (word, is_whole) = match leading_integer(text) {
        Some((number, is_whole)) => (number.to_string(), is_whole),
        None => (text.to_owned(), true),
    };
    let level: Level = word.parse().map_err(Correction::unset)?;
    match is_whole && word == word.to_uppercase() {
        true => Ok(Some(level)),
        false => Err(Correction::using(
            level,
            level,
            "expected capitals or a number",
        )),
    }
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text {
        "0" => Ok(false),
        "1" => Ok(true),
        _ => Err("expected 0 or 1".to_owned()),
    }
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.parse().ok();
    if number == Some(f64::INFINITY) {
        return Ok(Duration::MAX);
    }
    let duration = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a number of seconds above zero, such as 30, 0.5 or inf".to_owned())
}

/// What `text` means in a vocabulary of words and meanings, in any case.
pub(super) fn word<T: Copy>(text: &str, vocabulary: &[(impl AsRef<str>, T)]) -> Result<T, String> {
    let text = text.trim();
    let mut entries = vocabulary.iter();
    match entries.find(|(word, _)| word.as_ref().eq_ignore_ascii_case(text)) {
        Some(&(_, meaning)) => Ok(meaning),
        None => {
            let words: Vec<_> = vocabulary.iter().map(|(word, _)| word.as_ref()).collect();
            Err(format!("`{text}` is not one of {}", words.join(", ")))
        }
    }
}

/// A comma list of words, which a leading `^` turns into "all but these".
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct WordList<T> {
    pub inverted: bool,
    /// `None` stands for a word that only NCCL has.
    pub listed: Vec<Option<T>>,
}

impl<T: Copy + PartialEq> WordList<T> {
    pub fn of(items: impl IntoIterator<Item = Option<T>>) -> Self {
        Self {
            inverted: false,
            listed: items.into_iter().collect(),
        }
    }

    pub fn parse(text: &str, vocabulary: &[(String, Option<T>)]) -> Result<Self, String> {
        let text = text.trim();
        let inverse = text.strip_prefix('^');
        let words = inverse.unwrap_or(text).split(',');
        let listed = words
            .filter(|text| !text.trim().is_empty())
            .map(|text| word(text, vocabulary))
            .collect::<Result<Vec<_>, _>>()?;
        if listed.is_empty() && inverse.is_none() {
            return Err("a list has no word in it".to_owned());
        }
        let inverted = inverse.is_some();
        Ok(Self { inverted, listed })
    }

    pub fn contains(&self, item: T) -> bool {
        self.listed.contains(&Some(item)) != self.inverted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_take_c_prefixes_and_end_with_their_digits() {
        for (text, expected) in [
            ("0", Some((0, true))),
            ("+10", Some((10, true))),
            ("-010", Some((-8, true))),
            ("0XfF", Some((255, true))),
            ("1.5", Some((1, false))),
            ("4é", Some((4, false))),
            ("09", None),
            ("0x", None),
            ("--1", None),
            ("99999999999999999999", None),
        ] {
            assert_eq!(leading_integer(text), expected, "{text}");
        }
    }
}
