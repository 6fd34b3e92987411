//! The fields and comment lines of tables.

use std::fmt::Display;

use anyhow::Result;
use oxccl::Choice;
use oxccl::algorithms::printable;
use serde_json::{Value, json};

use super::units::counted;
use crate::harness::{Case, Measurement};

pub const NOT_APPLICABLE: &str = "N/A";

/// Prints a `#` line that may hold the user's text.
///
/// Health checks take the first line with the word `bandwidth` for the average, so in a name such as
/// `bandwidth.xml` one letter is escaped.
pub fn comment(text: impl Display) -> Result<()> {
    let text = printable(text).replace("bandwidth", r"band\u{77}idth");
    Ok(say!("# {text}")?)
}

/// The protocol, or `Direct/Simple` where the placements differ.
pub fn protocols(choices: &[Choice]) -> String {
    let mut names: Vec<_> = choices
        .iter()
        .map(|choice| choice.protocol.name())
        .collect();
    names.dedup();
    names.join("/")
}

/// How oxccl has run a schedule, such as `LL, 4 blocks`.
pub fn protocol_and_blocks(choices: &[Choice]) -> String {
    let blocks = counted(choices[0].blocks as usize, "block");
    format!("{}, {blocks}", protocols(choices))
}

pub fn wrong_text(timed: &Measurement) -> String {
    (timed.wrong).map_or(NOT_APPLICABLE.into(), |wrong| wrong.to_string())
}

/// Each measurement's time, spread and wrong elements, then their ratio, or else `same`.
pub fn side_by_side(all: &[&Measurement], ratio: Option<f64>) -> String {
    let fields = all.iter().map(|timed| {
        let (time, spread) = (fitted(timed.time(), 8), fitted(timed.spread(), 6));
        group(&time, &spread, &wrong_text(timed))
    });
    let ratio = ratio.map_or("same".into(), |ratio| fitted(ratio, 6));
    format!("{}  {ratio:>6}", String::from_iter(fields))
}

/// A measurement in the JSON report.
pub fn figures(timed: &Measurement, case: &Case) -> Value {
    let (algorithm, bus) = timed.bandwidths(case);
    json!({
        "time": timed.median.time,
        "cpu_time": timed.median.cpu_time,
        "alg_bw": algorithm,
        "bus_bw": bus,
        "nwrong": timed.wrong,
        "rounds": timed.rounds,
        "spread_percent": timed.spread(),
    })
}

/// The three fields of one measurement, or their titles.
pub fn group(time: &str, spread: &str, wrong: &str) -> String {
    format!("  {time:>8}  {spread:>6}  {wrong:>6}")
}

/// A number with as many decimals, up to two, as fit in `width`.
pub fn fitted(value: f64, width: usize) -> String {
    let mut plain = (0..=2).rev().map(|decimals| format!("{value:.decimals$}"));
    let text = plain.find(|text| text.len() <= width);
    format!("{:>width$}", text.unwrap_or_else(|| format!("{value:.1e}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_lose_decimals_to_fit() {
        let texts = [1.0, 12345.678, 123456.7, 12345678.0].map(|value| fitted(value, 7));
        assert_eq!(texts, ["   1.00", "12345.7", " 123457", "  1.2e7"]);
    }
}
