//! `oxccl show`: what a schedule does, in the terminal or as a page.

mod drawing;
mod facts;
mod html;
mod traffic;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use oxccl::algorithms::tools::verify_file;
use oxccl::algorithms::{Refusal, Schedule, Verdict, Verified, xml};

use crate::Status;
use crate::cli::parse;
use crate::commands::check;
use crate::output::files::Outputs;
use traffic::Traffic;

#[derive(Args)]
pub struct Show {
    /// An MSCCL XML file
    file: PathBuf,
    /// Also write one self-contained page: a timeline, the traffic, and each chunk's path
    #[arg(long, value_name = "PAGE")]
    html: Option<PathBuf>,
    /// The size of the call for which bytes are counted
    #[arg(long, default_value = "1M", value_parser = parse::size)]
    size: usize,
}

/// All that is known about a file.
struct Subject<'a> {
    path: &'a Path,
    /// `None` if the file cannot be read.
    schedule: Option<Schedule>,
    outcome: Result<Verified, Refusal>,
    /// `None` if it is malformed.
    traffic: Option<Traffic>,
    facts: Vec<facts::Fact>,
    passes: Vec<facts::Fact>,
}

impl Show {
    pub fn run(&self) -> Result<Status> {
        let claim = |path| Outputs::new([&self.file]).claim(path);
        let page = self.html.as_deref().map(claim).transpose()?;
        let subject = Subject::new(&self.file, self.size as u64);
        // A mistyped path must not cost the page of an earlier run.
        let verdict = subject.outcome.as_ref().err().map(Refusal::verdict);
        if let Some(page) = page.filter(|_| verdict != Some(Verdict::Unreadable)) {
            page.write(&html::page(&subject))?;
        }
        subject.print()
    }
}

impl<'a> Subject<'a> {
    fn new(path: &'a Path, size: u64) -> Self {
        let read = xml::read_with_remarks(path);
        let schedule = read.as_ref().ok().map(|read| read.schedule.clone());
        let outcome = verify_file(read, path);
        let verdict = outcome.as_ref().err().map(Refusal::verdict);
        let sound = (schedule.as_ref()).filter(|_| verdict != Some(Verdict::Malformed));
        let traffic = sound.map(|schedule| Traffic::new(schedule, size));
        let verified = outcome.as_ref().ok();
        let facts = sound.zip(traffic.as_ref());
        let facts = facts.map(|(schedule, traffic)| facts::about(schedule, verified, traffic));
        Self {
            path,
            facts: facts.unwrap_or_default(),
            passes: verified.map(facts::passes).unwrap_or_default(),
            schedule,
            outcome,
            traffic,
        }
    }

    fn print(&self) -> Result<Status> {
        let status = check::print_verdict(self.path, &self.outcome)?;
        let list = |facts: &[facts::Fact]| {
            (facts.iter()).try_for_each(|(label, value)| say!("  {label:<13}{value}"))
        };
        if let (Some(schedule), Some(traffic)) = (&self.schedule, &self.traffic) {
            say!("\nSchedule \"{}\"", schedule.name.escape_debug())?;
            list(&self.facts)?;
            say!("\n{}", traffic.table().trim_end())?;
        }
        if !self.passes.is_empty() {
            say!("\nCompiler passes")?;
            list(&self.passes)?;
        }
        Ok(status)
    }
}
