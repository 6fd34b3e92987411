//! The last measurement, of the config file as it will be written, and its table.

use anyhow::{Result, ensure};
use serde_json::json;

use super::ab_test::AbTest;
use super::rules::Rule;
use super::tuner::Tuner;
use crate::cli::Status;
use crate::harness::Oxccl;
use crate::output::columns::{figures, side_by_side};
use crate::output::progress::progress;
use crate::output::report::{Report, placement_key};

impl Tuner<'_> {
    /// Times every size afresh, until each rule that is left beats the default, and prints that.
    pub(super) fn prove(&mut self, rules: &mut Vec<Rule>, report: &mut Report) -> Result<Status> {
        loop {
            // Both communicators are new, so that a lucky memory placement does not count twice.
            self.default = self.following(&[])?;
            let (mut tuned, count) = (self.following(rules)?, rules.len());
            let (mut rows, bar) = (Vec::new(), progress("Confirming", self.cases.len())?);
            for case in self.cases.clone() {
                bar.set_message(format!("{} bytes", case.bytes()));
                let test = self.ab_test(&mut tuned, &case)?;
                rules.retain(|rule| rule.case.count != case.count || test.sure_gain() > 1.0);
                rows.push(test);
                bar.inc(1);
            }
            drop(bar);
            if rules.len() == count {
                self.print(&mut tuned, rules, rows, report)?;
                return report.print_verdict(&self.harness);
            }
        }
    }

    fn print(
        &mut self,
        tuned: &mut Oxccl,
        rules: &[Rule],
        rows: Vec<AbTest>,
        report: &mut Report,
    ) -> Result<()> {
        say!(
            "# A ratio is the default's time over the tuned one's. `same` means that the default stays\n#"
        )?;
        report.make_room_for(rules.iter().map(|rule| rule.candidate.file.len()));
        report.titles(&[&["default", "tuned"]], "")?;
        for ((case, test), attempts) in self.cases.iter().zip(rows).zip(&self.attempts) {
            let mut row = report.open_row(&mut self.harness, tuned, *case)?;
            row.json["search"] = json!(attempts);
            let rule = rules.iter().find(|rule| rule.case.count == case.count);
            if let Some(Rule {
                candidate, sizes, ..
            }) = rule
            {
                let ran = &row.choices[0].algorithm;
                ensure!(
                    *ran == candidate.file,
                    "the library runs {ran} in place of {candidate}"
                );
                row.json["tuned_sizes"] =
                    json!({ "minimum_bytes": sizes.min, "maximum_bytes": sizes.max });
            }
            for (index, [default, mut ours]) in test.0.into_iter().enumerate() {
                let case = case.placed(self.harness.sweep.placements()[index]);
                ours.wrong = self.harness.check(tuned, &case)?;
                let ratio = rule.map(|_| default.time() / ours.time());
                let text = side_by_side(&[&default, &ours], ratio);
                report.print(&case, &text, &row.choices[index])?;
                row.json[placement_key(case.placement)] = json!({
                    "default": figures(&default, &case),
                    "tuned": figures(&ours, &case),
                    "ratio": ratio,
                });
            }
            report.close_row(row);
        }
        // Each tuned schedule is meant to serve only some sizes, so none is reported as passed over.
        report.passed_over = Default::default();
        Ok(())
    }
}
