//! All that `show` knows about a file, and its text for the terminal.

use std::path::Path;

use anyhow::Result;
use oxccl::algorithms::tools::verify_file;
use oxccl::algorithms::{Refusal, Schedule, Verdict, Verified};

use super::super::check::Checked;
use super::facts;
use super::link_graph::LoadedGraph;
use super::traffic::LinkLoads;
use crate::harness::schedule;

pub struct Subject<'a> {
    pub checked: Checked<'a>,
    /// `None` if the file cannot be read.
    pub schedule: Option<Schedule>,
    /// `None` if the schedule is malformed.
    pub traffic: Option<LinkLoads>,
    /// Set if there is a topology, and the schedule is right.
    pub graph: Option<LoadedGraph>,
    pub facts: Vec<facts::Fact>,
    pub passes: Vec<facts::Fact>,
}

impl<'a> Subject<'a> {
    pub fn new(path: &'a Path, size: u64) -> Self {
        let read = schedule::read(path);
        let schedule = read.as_ref().ok().map(|read| read.schedule.clone());
        Self::of(path, schedule, verify_file(read, path), size)
    }

    pub fn of(
        path: &'a Path,
        schedule: Option<Schedule>,
        outcome: Result<Verified, Refusal>,
        size: u64,
    ) -> Self {
        let verdict = outcome.as_ref().err().map(Refusal::verdict);
        let sound = (schedule.as_ref()).filter(|_| verdict != Some(Verdict::Malformed));
        let traffic = sound.map(|schedule| LinkLoads::new(schedule, size));
        let verified = outcome.as_ref().ok();
        let facts = sound.zip(traffic.as_ref());
        let facts = facts.map(|(schedule, traffic)| facts::about(schedule, verified, traffic));
        Self {
            facts: facts.unwrap_or_default(),
            passes: verified.map(facts::passes).unwrap_or_default(),
            schedule,
            checked: Checked::new(path, outcome, false),
            traffic,
            graph: None,
        }
    }

    pub fn print(&self) -> Result<()> {
        self.checked.print()?;
        let list = |facts: &[facts::Fact]| {
            (facts.iter()).try_for_each(|(label, value)| say!("  {label:<13}{value}"))
        };
        if let (Some(schedule), Some(traffic)) = (&self.schedule, &self.traffic) {
            say!("\nSchedule \"{}\"", schedule.name.escape_debug())?;
            list(&self.facts)?;
            say!("\n{}", traffic.table().trim_end())?;
        }
        if let Some(graph) = &self.graph {
            graph.print()?;
        }
        if !self.passes.is_empty() {
            say!("\nCompiler passes")?;
            list(&self.passes)?;
        }
        Ok(())
    }
}
