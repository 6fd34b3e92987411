//! The last measurement, of the config file as it will be written, and its table.

use anyhow::{Result, ensure};
use serde_json::json;

use super::rules::Rule;
use super::{Tuner, least_gain};
use crate::Status;
use crate::library::Ours;
use crate::report::{self, Cell, Report, fitted};

impl Tuner<'_> {
    /// Times every size afresh, until no rule that is left loses to the default, and prints that.
    pub(super) fn prove(&mut self, rules: &mut Vec<Rule>, report: &mut Report) -> Result<Status> {
        loop {
            let (mut tuned, count) = (self.following(rules)?, rules.len());
            let mut rows = Vec::new();
            for job in self.jobs.clone() {
                let duels = self.duel(&mut tuned, &job)?;
                rules.retain(|rule| rule.job.count != job.count || least_gain(&duels) >= 1.0);
                rows.push(duels);
            }
            if rules.len() == count {
                self.print(&mut tuned, rules, rows, report)?;
                return report.print_verdict(&self.rig);
            }
        }
    }

    fn print(
        &mut self,
        tuned: &mut Ours,
        rules: &[Rule],
        rows: Vec<Vec<[Cell; 2]>>,
        report: &mut Report,
    ) -> Result<()> {
        say!(
            "# A gain is the default's time over the tuned one's. `same` means that the default stays\n#"
        )?;
        let titles = format!(
            "  place{}{}    gain",
            Cell::titles("default"),
            Cell::titles("tuned")
        );
        report.titles(&titles, &format!("{:7}{}", "", Cell::units().repeat(2)))?;
        for (job, duels) in self.jobs.iter().zip(rows) {
            let mut row = report.open_row(&mut self.rig, tuned, *job)?;
            let rule = rules.iter().find(|rule| rule.job.count == job.count);
            if let Some(Rule { way, sizes, .. }) = rule {
                let ran = &row.choices[0].algorithm;
                ensure!(*ran == way.file, "the library runs {ran} in place of {way}");
                row.json["tuned_sizes"] = json!([Some(sizes.min), sizes.max]);
            }
            for (index, [default, mut ours]) in duels.into_iter().enumerate() {
                let job = job.placed(self.rig.sweep.placements()[index]);
                ours.wrong = self.rig.check(tuned, &job)?;
                let gain = rule.map(|_| default.time() / ours.time());
                let text = format!(
                    "  {:>5}{}{}  {:>6}",
                    job.place(),
                    default.columns(),
                    ours.columns(),
                    gain.map_or("same".into(), |gain| fitted(gain, 6)),
                );
                report.print(&job, &text, &row.choices[index..=index])?;
                row.json[report::placement_key(&job)] = json!({ "default": default.json(&job), "tuned": ours.json(&job), "gain": gain });
            }
            report.close_row(row);
        }
        report.forget_passed_over();
        Ok(())
    }
}
