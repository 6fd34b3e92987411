//! Everything that the search has timed, for `--losers` and the JSON report.

use anyhow::Result;
use oxccl::Choice;
use serde::Serialize;

use crate::harness::Case;
use crate::output::columns::{comment, fitted};

/// One way to serve one size, and its time.
#[derive(Serialize)]
pub struct Attempt {
    algorithm: String,
    protocol: &'static str,
    blocks: u32,
    pub time: f64,
    #[serde(rename = "default")]
    is_default: bool,
    /// It was so slow in a short probe that it got neither rounds nor larger sizes.
    #[serde(rename = "given_up")]
    is_given_up: bool,
}

#[derive(PartialEq)]
pub enum Role {
    Default,
    Candidate,
    GivenUp,
}

impl Attempt {
    pub fn new(ran: Choice, time: f64, role: Role) -> Self {
        Self {
            algorithm: ran.algorithm,
            protocol: ran.protocol.name(),
            blocks: ran.blocks,
            time,
            is_default: role == Role::Default,
            is_given_up: role == Role::GivenUp,
        }
    }
}

/// Prints each case's attempts, which are in order of time. They are comments, so that scripts
/// which read the table's rows do not meet them.
pub fn print(cases: &[Case], attempts: &[Vec<Attempt>]) -> Result<()> {
    let names = attempts.iter().flatten().map(|it| it.algorithm.len());
    let width = names.fold("algorithm".len(), usize::max);
    let line = |[size, time, ratio, algorithm, protocol, blocks, remark]: [&str; 7]| {
        let text = format!(
            "{size:>10}  {time:>8}  {ratio:>6}  {algorithm:<width$}  {protocol:>8}  {blocks:>6}  {remark}"
        );
        comment(text.trim_end())
    };
    say!(
        "#\n# All that the search timed, in microseconds. A ratio is the default's time over the line's"
    )?;
    line([
        "size",
        "time",
        "ratio",
        "algorithm",
        "protocol",
        "blocks",
        "",
    ])?;
    for (case, attempts) in cases.iter().zip(attempts) {
        let default = attempts.iter().find(|attempt| attempt.is_default);
        let default = default.map_or(f64::NAN, |attempt| attempt.time);
        for attempt in attempts {
            line([
                &case.bytes().to_string(),
                &fitted(attempt.time, 8),
                &fitted(default / attempt.time, 6),
                &attempt.algorithm,
                attempt.protocol,
                &attempt.blocks.to_string(),
                match attempt {
                    Attempt {
                        is_default: true, ..
                    } => "the default",
                    Attempt {
                        is_given_up: true, ..
                    } => "given up",
                    _ => "",
                },
            ])?;
        }
    }
    Ok(say!("#")?)
}
