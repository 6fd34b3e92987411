//! Which candidate serves which sizes.

use std::fmt;

use anyhow::Result;
use oxccl::Protocol;
use oxccl::algorithms::SizeRange;

use crate::harness::Case;

/// The least gain that counts. Two communicators with the same kernel can differ by 2% in every round.
const CLEAR_GAIN: f64 = 1.03;
/// Counts between the measured ones are multiples of this, which keeps every share aligned.
const ALIGNMENT: usize = 16;

/// One way to run a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variation {
    /// The schedule's name in the folder.
    pub file: String,
    pub protocol: Protocol,
    pub blocks: u32,
}

impl fmt::Display for Variation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {}, blocks: {}",
            self.file, self.protocol, self.blocks
        )
    }
}

pub struct Rule {
    pub candidate: Variation,
    /// The case at which the candidate has won.
    pub case: Case,
    pub sizes: SizeRange,
}

/// Gives each case's winner the sizes up to the geometric means with the neighbouring cases.
pub fn spread(cases: &[Case], winners: impl Iterator<Item = Option<Variation>>) -> Vec<Rule> {
    let size = |case: &Case| case.bytes() as u64;
    let border = |below, above| (u128::from(size(below)) * u128::from(size(above))).isqrt() as u64;
    let rule = |(index, candidate): (usize, Option<Variation>)| {
        let (case, below) = (&cases[index], cases[..index].last());
        let min = below.map_or(size(case), |below| border(below, case) + 1);
        let max = (cases.get(index + 1)).map_or(size(case), |above| border(case, above));
        Some(Rule {
            candidate: candidate?,
            case: *case,
            sizes: SizeRange {
                min,
                max: Some(max),
            },
        })
    };
    winners.enumerate().filter_map(rule).collect()
}

impl Rule {
    /// The smallest and the largest aligned case that the rule serves.
    fn edges(&self) -> [Case; 2] {
        let (case, SizeRange { min, max }) = (self.case, self.sizes);
        let step = ALIGNMENT * case.bytes() / case.count;
        let first = ALIGNMENT * (min as usize).div_ceil(step);
        let last = ALIGNMENT * (max.unwrap_or(0) as usize / step);
        [first.min(case.count), last.max(case.count)].map(|count| Case { count, ..case })
    }

    /// Keeps the rule only as far as `gain`, which times a case against the default, bears it out.
    pub fn narrowed(mut self, mut gain: impl FnMut(&Case) -> Result<f64>) -> Result<Option<Self>> {
        if gain(&self.case)? < CLEAR_GAIN {
            return Ok(None);
        }
        let ([first, last], size) = (self.edges(), self.case.bytes() as u64);
        if first.count == self.case.count || gain(&first)? < 1.0 {
            self.sizes.min = size;
        }
        if last.count == self.case.count || gain(&last)? < 1.0 {
            self.sizes.max = Some(size);
        }
        Ok(Some(self))
    }
}

#[cfg(test)]
pub mod tests {
    use oxccl::Collective;

    use super::*;

    /// Rules for 1, 4 and 16 KiB.
    pub fn rules(file: &str) -> Vec<Rule> {
        let case = |count| Case::example(Collective::AllGather, 2, count);
        let candidate = Variation {
            file: file.into(),
            protocol: Protocol::Ll,
            blocks: 1,
        };
        spread(
            &[128, 512, 2048].map(case),
            vec![Some(candidate); 3].into_iter(),
        )
    }

    /// The sizes that are left of them, given the gain at each size.
    fn narrowed(gain: fn(usize) -> f64) -> Vec<(u64, Option<u64>)> {
        let narrow = |rule: Rule| rule.narrowed(|case| Ok(gain(case.bytes()))).unwrap();
        let kept = rules("ring.xml").into_iter().filter_map(narrow);
        kept.map(|rule| (rule.sizes.min, rule.sizes.max)).collect()
    }

    #[test]
    fn a_rule_reaches_only_as_far_as_it_is_seen_to_win() {
        let whole = [(1024, Some(2048)), (2049, Some(8192)), (8193, Some(16384))];
        assert_eq!(narrowed(|_| 1.5), whole);
        assert_eq!(narrowed(|_| 1.01), []);
        assert_eq!(
            narrowed(|size| if (2048..5000).contains(&size) {
                1.5
            } else {
                0.9
            }),
            [(2049, Some(4096))]
        );
        assert_eq!(
            narrowed(|size| if size < 9000 { 0.9 } else { 1.5 }),
            [(16384, Some(16384))]
        );
    }
}
