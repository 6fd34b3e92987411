//! The state of a `tune` run, and its tests of rules against the default.

use anyhow::Result;
use oxccl::ScheduleSource;

use super::ab_test::AbTest;
use super::folder::Folder;
use super::losers::Attempt;
use super::rules::Rule;
use crate::harness::{Case, Harness, Oxccl};
use crate::output::progress::progress;

/// Times schedules the way that a user's program will get them: through a config file.
pub struct Tuner<'a> {
    pub harness: Harness<'a>,
    /// oxccl with no schedule loaded.
    pub default: Oxccl,
    /// This process's own copy of every schedule.
    pub drafts: Folder,
    /// A case for each size, in rising order.
    pub cases: Vec<Case>,
    /// For each case, what the search has timed, fastest first.
    pub attempts: Vec<Vec<Attempt>>,
}

impl Tuner<'_> {
    /// oxccl as it is when it follows `rules`.
    pub fn following(&self, rules: &[Rule]) -> Result<Oxccl> {
        let mut settings = self.harness.sweep.settings.clone();
        if !rules.is_empty() {
            let config = self.drafts.write_config(rules)?;
            settings.schedules = vec![ScheduleSource::Config(config)];
        }
        self.harness.start_oxccl(&settings)
    }

    /// Times `tuned` and the default in alternating rounds.
    pub fn ab_test(&mut self, tuned: &mut Oxccl, case: &Case) -> Result<AbTest> {
        let mut pairs = Vec::new();
        for &placement in self.harness.sweep.placements() {
            let (case, rounds) = (case.placed(placement), self.harness.rounds);
            let both = (self.harness).measure(rounds, &mut [&mut self.default, tuned], &case)?;
            pairs.push([0, 1].map(|index| both[index].clone()));
        }
        Ok(AbTest(pairs))
    }

    /// Times each rule against the default, at its own size and at both its ends.
    pub fn narrow(&mut self, rules: &mut Vec<Rule>) -> Result<()> {
        let mut tuned = self.following(rules)?;
        let bar = progress("Racing the default", rules.len())?;
        for rule in std::mem::take(rules) {
            bar.set_message(rule.candidate.to_string());
            rules.extend(rule.narrowed(|case| Ok(self.ab_test(&mut tuned, case)?.sure_gain()))?);
            bar.inc(1);
        }
        Ok(())
    }
}
