//! Times every schedule with every protocol and block count.

use std::collections::HashSet;

use anyhow::Result;
use oxccl::algorithms::SizeRange;
use oxccl::{Protocol, tools};

use super::losers::{Attempt, Role};
use super::rules::{self, Rule, Variation};
use super::tuner::Tuner;
use crate::harness::schedule::Source;
use crate::harness::{Case, Harness, Oxccl, oxccl_call};
use crate::output::progress::progress;

/// From this many microseconds on a call is bound by bandwidth, so a slow candidate stays slow.
const LONG_CALL: f64 = 500.0;
/// A candidate whose long call takes this many times the best gets no larger sizes.
const HOPELESS: f64 = 2.0;

/// The fastest candidate so far at one size.
struct Best {
    /// `None` stands for the default.
    candidate: Option<Variation>,
    time: f64,
    /// What has run. A size that is too small for all of a candidate's blocks repeats an earlier one.
    tried: HashSet<(String, Protocol, u32)>,
    attempts: Vec<Attempt>,
}

impl Tuner<'_> {
    /// A rule for each size at which some candidate seems faster than the default.
    pub(super) fn search(&mut self) -> Result<Vec<Rule>> {
        let candidates = self.candidates()?;
        let bar = progress("Searching", candidates.len())?;
        bar.set_message("the default");
        let mut bests = Vec::new();
        for case in &self.cases {
            let choice = self.default.prepare(case, &self.harness.call(case))?;
            let name = self.drafts.file_name(&choice.algorithm);
            let time = time(&mut self.harness, &mut self.default, case)?;
            bests.push(Best {
                candidate: None,
                time,
                tried: [(name, choice.protocol, choice.blocks)].into(),
                attempts: vec![Attempt::new(choice, time, Role::Default)],
            });
        }
        for candidate in candidates {
            bar.set_message(candidate.to_string());
            self.try_candidate(candidate, &mut bests)?;
            bar.inc(1);
        }
        for best in &mut bests {
            best.attempts.sort_by(|a, b| a.time.total_cmp(&b.time));
            self.attempts.push(std::mem::take(&mut best.attempts));
        }
        let winners = bests.into_iter().map(|best| best.candidate);
        Ok(rules::spread(&self.cases, winners))
    }

    fn candidates(&mut self) -> Result<Vec<Variation>> {
        let case = &self.cases[0];
        let call = oxccl_call(case.operation.shape(), case, &self.harness.call(case)[0]);
        let (mut named, mut files) = (Vec::new(), Vec::new());
        for given in &self.harness.sweep.given {
            match &given.source {
                &Source::BuiltIn(algorithm) => named.push(algorithm),
                Source::File(verified) => {
                    let stem = given.name().file_stem().unwrap_or_default();
                    files.push((stem.display().to_string(), verified.schedule().clone()));
                }
            }
        }
        let space = tools::search_space(&self.default.ranks[0], &call, &named)?;
        let mut candidates = Vec::new();
        for (name, schedule) in space.built_ins.into_iter().chain(files) {
            let file = self.drafts.add(&name, &schedule)?;
            for &protocol in &space.protocols {
                // Many blocks come first, so that few can be given up early.
                candidates.extend(space.blocks.iter().rev().map(|&blocks| Variation {
                    file: file.clone(),
                    protocol,
                    blocks,
                }));
            }
        }
        Ok(candidates)
    }

    fn try_candidate(&mut self, candidate: Variation, bests: &mut [Best]) -> Result<()> {
        let mut ours = self.following(&[Rule {
            candidate: candidate.clone(),
            case: self.cases[0],
            sizes: SizeRange::default(),
        }])?;
        for (case, best) in self.cases.iter().zip(bests) {
            let first = case.placed(self.harness.sweep.placements()[0]);
            let ran = ours.prepare(&first, &self.harness.call(&first))?;
            let is_new = (ran.algorithm == candidate.file && ran.protocol == candidate.protocol)
                && best
                    .tried
                    .insert((ran.algorithm.clone(), ran.protocol, ran.blocks));
            // What a rank would run can depend on its buffers, so rank 0 decides for all.
            if !self.harness.sweep.team.gather("to try a way", is_new)?[0] {
                continue;
            }
            let one = self.harness.batch(&first, 1);
            let probe = self.harness.run(&mut ours, &one, 3)?;
            if probe > LONG_CALL.max(HOPELESS * best.time) {
                best.attempts.push(Attempt::new(ran, probe, Role::GivenUp));
                break;
            }
            let time = time(&mut self.harness, &mut ours, case)?;
            best.attempts.push(Attempt::new(ran, time, Role::Candidate));
            if time < best.time {
                (best.candidate, best.time) = (Some(candidate.clone()), time);
            }
        }
        Ok(())
    }
}

/// A case's mean time over the placements, since no choice may depend on them. It only picks the
/// candidate for an A/B test, so a third of the rounds will do.
fn time(harness: &mut Harness, ours: &mut Oxccl, case: &Case) -> Result<f64> {
    let (placements, mut total) = (harness.sweep.placements(), 0.0);
    for &placement in placements {
        let case = case.placed(placement);
        total += harness.measure(harness.rounds / 3, &mut [ours], &case)?[0].time();
    }
    Ok(total / placements.len() as f64)
}
