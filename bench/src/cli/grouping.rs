//! `NCCL_TESTS_SPLIT`: which processes form a group, which runs the collective on its own.

use std::fmt;

use anyhow::{Context, Result};

use super::lenient::{self, Parsed};

/// An operator's name and symbol, and what it makes of a process's rank and the value.
type Arithmetic = (&'static str, &'static str, fn(i64, i64) -> Option<i64>);

const AND: Arithmetic = ("AND", "&", |rank, value| Some(rank & value));
const OPERATORS: [Arithmetic; 4] = [
    AND,
    ("OR", "|", |rank, value| Some(rank | value)),
    ("MOD", "%", i64::checked_rem),
    ("DIV", "/", i64::checked_div),
];

/// The rule that gives each process its group. Without one, all are in group 0.
pub struct Grouping(Option<(Arithmetic, i64)>);

impl Grouping {
    pub fn from_env() -> Self {
        lenient::variable("NCCL_TESTS_SPLIT_MASK", Self::of_mask)
            .or_else(|| lenient::variable("NCCL_TESTS_SPLIT", Self::of_rule))
            .unwrap_or(Self(None))
    }

    fn of_mask(text: &str) -> Parsed<Self> {
        let Parsed(mask, is_exact) = lenient::integer(text, 16);
        Parsed(Self((mask != 0).then_some((AND, mask))), is_exact)
    }

    fn of_rule(text: &str) -> Parsed<Self> {
        let text = text.trim().to_ascii_uppercase();
        let read = |operator: Arithmetic| {
            let value = (text.strip_prefix(operator.0)).or(text.strip_prefix(operator.1))?;
            let value = value.trim_start();
            let digits = value.strip_prefix(['+', '-']).unwrap_or(value);
            digits.chars().next().filter(char::is_ascii_digit)?;
            let Parsed(value, is_exact) = match value.strip_prefix("0B") {
                Some(bits) => lenient::integer(bits, 2),
                None => lenient::integer(value, 0),
            };
            Some(Parsed(Self(Some((operator, value))), is_exact))
        };
        let rule = OPERATORS.into_iter().find_map(read);
        rule.unwrap_or(Parsed(Self(None), text.is_empty()))
    }

    pub fn group_of(&self, process: usize) -> Result<u64> {
        let Some(((_, _, apply), value)) = self.0 else {
            return Ok(0);
        };
        let group = apply(process as i64, value).and_then(|group| group.try_into().ok());
        group.with_context(|| format!("NCCL_TESTS_SPLIT: {process} {self} is no group's number"))
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(((name, ..), value)) => write!(f, "{name} {value}"),
            None => f.write_str("one group"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(reading: Parsed<Grouping>) -> ([u64; 4], bool) {
        let Parsed(grouping, is_exact) = reading;
        let groups = [0, 1, 2, 19].map(|process| grouping.group_of(process).unwrap());
        (groups, is_exact)
    }

    #[test]
    fn rules_are_those_of_nccl_tests() {
        for (rules, expected) in [
            (&["MOD2", "mod 2", "% 0x2", "AND 1"][..], [0, 1, 0, 1]),
            (&["&0x11", "And 17", "AND 0b10001", "&021"], [0, 1, 0, 17]),
            (&["OR 0x1", "|1"], [1, 1, 3, 19]),
            (&["DIV 2", "/0b10"], [0, 0, 1, 9]),
            (&["AND -2", "AND 0xFFFFFFFE"], [0, 0, 2, 18]),
            (&[""], [0; 4]),
        ] {
            for rule in rules {
                assert_eq!(groups(Grouping::of_rule(rule)), (expected, true), "{rule}");
            }
        }
        for rule in ["7", "MOD", "XOR 1", "AND ~1"] {
            assert_eq!(groups(Grouping::of_rule(rule)), ([0; 4], false), "{rule}");
        }
        assert_eq!(groups(Grouping::of_rule("%2,")), ([0, 1, 0, 1], false));
        for rule in ["MOD 0", "DIV 0", "OR -1"] {
            assert!(Grouping::of_rule(rule).0.group_of(1).is_err());
        }
    }

    #[test]
    fn a_mask_is_always_hexadecimal() {
        for mask in ["11", "0x11"] {
            assert_eq!(groups(Grouping::of_mask(mask)), ([0, 1, 0, 17], true));
        }
    }
}
