//! Times every schedule with every protocol and block count.

use std::collections::HashSet;

use anyhow::Result;
use oxccl::algorithms::{Schedule, SizeRange};
use oxccl::{Protocol, tools};

use super::rules::{self, Rule, Way};
use super::{Tuner, progress};
use crate::harness::implementation::oxccl::{Ours, our_call};
use crate::harness::job::Job;
use crate::harness::runner::Rig;
use crate::output::report::Cell;

/// From this many microseconds on a call is bound by bandwidth, so a slow way stays slow.
const LONG_CALL: f64 = 500.0;
/// A way whose long call takes this many times the best gets no larger sizes.
const HOPELESS: f64 = 2.0;

/// The fastest way so far at one size.
struct Leader {
    /// Nothing stands for the default.
    way: Option<Way>,
    time: f64,
    /// What has run. A size that is too small for all of a way's blocks repeats an earlier way.
    tried: HashSet<(String, Protocol, u32)>,
}

impl Tuner<'_> {
    /// A rule for each size at which some way seems faster than the default.
    pub(super) fn search(&mut self, given: Vec<(String, Schedule)>) -> Result<Vec<Rule>> {
        let ways = self.ways(given)?;
        let bar = progress("Searching", ways.len())?;
        bar.set_message("the default");
        let mut leaders = Vec::new();
        for job in &self.jobs {
            let (choice, _) = self.default.prepare(job, &self.rig.call(job))?;
            let name = self.drafts.file_name(&choice.algorithm);
            leaders.push(Leader {
                way: None,
                time: time(&mut self.rig, &mut self.default, job)?,
                tried: [(name, choice.protocol, choice.blocks)].into(),
            });
        }
        for way in ways {
            bar.set_message(way.to_string());
            self.try_way(way, &mut leaders)?;
            bar.inc(1);
        }
        let winners = leaders.into_iter().map(|leader| leader.way);
        Ok(rules::spread(&self.jobs, winners))
    }

    fn ways(&mut self, given: Vec<(String, Schedule)>) -> Result<Vec<Way>> {
        let job = &self.jobs[0];
        let call = our_call(job.operation.shape(), job, &self.rig.call(job)[0]);
        let space = tools::search_space(&self.default.ranks[0], &call)?;
        let mut ways = Vec::new();
        for (name, schedule) in space.built_ins.into_iter().chain(given) {
            let file = self.drafts.add(&name, &schedule)?;
            for &protocol in &space.protocols {
                // Many blocks come first, so that few can be given up early.
                ways.extend(space.blocks.iter().rev().map(|&blocks| Way {
                    file: file.clone(),
                    protocol,
                    blocks,
                }));
            }
        }
        Ok(ways)
    }

    fn try_way(&mut self, way: Way, leaders: &mut [Leader]) -> Result<()> {
        let mut ours = self.following(&[Rule {
            way: way.clone(),
            job: self.jobs[0],
            sizes: SizeRange::default(),
        }])?;
        for (job, leader) in self.jobs.iter().zip(leaders) {
            let first = job.placed(self.rig.sweep.placements()[0]);
            let (ran, _) = ours.prepare(&first, &self.rig.call(&first))?;
            let is_new = (ran.algorithm == way.file && ran.protocol == way.protocol)
                && leader
                    .tried
                    .insert((ran.algorithm, ran.protocol, ran.blocks));
            // What a rank would run can depend on its buffers, so rank 0 decides for all.
            if !self.rig.sweep.team.gather("to try a way", is_new)?[0] {
                continue;
            }
            let (one, mut probe) = (self.rig.direct(&first, 1), f64::MAX);
            for _ in 0..3 {
                probe = probe.min(self.rig.run(&mut ours, &one)?.time);
            }
            if probe > LONG_CALL.max(HOPELESS * leader.time) {
                break;
            }
            let time = time(&mut self.rig, &mut ours, job)?;
            if time < leader.time {
                (leader.way, leader.time) = (Some(way.clone()), time);
            }
        }
        Ok(())
    }
}

/// The mean over the placements, since no choice may depend on them. It only picks who gets a duel,
/// so a third of the rounds will do.
fn time(rig: &mut Rig, ours: &mut Ours, job: &Job) -> Result<f64> {
    let (placements, mut total) = (rig.sweep.placements(), 0.0);
    for &placement in placements {
        let samples = rig.race_for(rig.rounds / 3, &mut [ours], &job.placed(placement))?;
        total += Cell::new(&samples[0], false).time();
    }
    Ok(total / placements.len() as f64)
}
