//! What a reader has to say about a file, gathered so that one run says it all.

use super::ReadError;
use crate::ir::Finding;

/// Findings of different wording that are listed.
const LISTED: usize = 32;

#[derive(Default)]
pub struct Log {
    /// Why the file is refused.
    pub faults: Tally,
    /// What is in the file and has no effect, or another than in MSCCL's runtimes.
    pub remarks: Tally,
    /// The line of the first thing that was ignored although it names chunks.
    pub lost_step: Option<u32>,
}

impl Log {
    /// The value, or else its fault is noted and the reading goes on.
    pub fn keep<T>(&mut self, result: Result<T, ReadError>) -> Option<T> {
        result.map_err(|error| self.refuse(error)).ok()
    }

    pub fn refuse(&mut self, error: ReadError) {
        for finding in error.findings {
            self.faults.add(finding);
        }
    }

    pub fn remark(&mut self, line: u32, text: impl Into<String>) {
        self.remarks.add(Finding::new(line, text));
    }

    /// Notes that the reader does not use `markup`, which is a tag or some text.
    pub fn pass_over(&mut self, line: u32, markup: &str) {
        if self.lost_step.is_none() && names_chunks(markup) {
            self.lost_step = Some(line);
        }
    }
}

fn names_chunks(markup: &str) -> bool {
    let markup = markup.to_ascii_lowercase();
    let offsets = ["srcoff", "dstoff", "i_off", "o_off"];
    let is_set = |name| (markup.split(name).skip(1)).any(|rest| rest.trim_start().starts_with('='));
    offsets.into_iter().any(is_set)
}

/// Findings, each wording once, at its first line.
#[derive(Default)]
pub struct Tally {
    /// Each with how often it has come again.
    listed: Vec<(Finding, usize)>,
    unlisted: usize,
    pub total: usize,
}

impl Tally {
    pub fn add(&mut self, finding: Finding) {
        self.total += 1;
        let is_full = self.listed.len() == LISTED;
        match (self.listed.iter_mut()).find(|(known, _)| known.text == finding.text) {
            Some((_, repeats)) => *repeats += 1,
            None if is_full => self.unlisted += 1,
            None => self.listed.push((finding, 0)),
        }
    }

    pub fn into_findings(self) -> Vec<Finding> {
        let counted = self.listed.into_iter().map(|(mut finding, repeats)| {
            if repeats > 0 {
                finding.text += &format!(" (here and {repeats} more)");
            }
            finding
        });
        let rest = (self.unlisted > 0).then(|| format!("and {} more", self.unlisted));
        (counted.chain(rest.map(|text| Finding::new(0, text)))).collect()
    }
}
