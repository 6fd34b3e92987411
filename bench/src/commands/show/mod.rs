//! `oxccl show`: what a schedule does, in the terminal or as a page.

mod drawing;
mod facts;
mod html;
mod json;
mod link_graph;
mod subject;
mod traffic;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use oxccl::Settings;
use oxccl::algorithms::{Refusal, Schedule, Verdict, Verified};
use oxccl::tools::Cluster;

use self::link_graph::LoadedGraph;
use self::subject::Subject;
use crate::cli::{Status, parse};
use crate::output::files::Outputs;

#[derive(Args)]
pub struct Show {
    /// A schedule file, or - for standard input
    file: PathBuf,
    /// Also write one self-contained page: a timeline, the traffic, and each chunk's path
    #[arg(long, value_name = "PAGE")]
    html: Option<PathBuf>,
    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,
    /// The size of the call for which bytes are counted
    #[arg(long, default_value = "1M", value_parser = parse::size)]
    size: usize,
    /// Also route the traffic over a topology, as for `simulate`, and show each link's load
    #[arg(long, value_name = "NAME")]
    topology: Option<PathBuf>,
}

impl Show {
    pub fn run(&self) -> Result<Status> {
        let claim = |path| {
            // Settings have no effect on a page, so a bad one does not stop it.
            let mut settings = Settings::from_env().unwrap_or_default();
            let outputs = Outputs::new(self.topology.iter().chain([&self.file]));
            outputs.with_settings(&mut settings).claim(path)
        };
        let page = self.html.as_deref().map(claim).transpose()?;
        let cluster = self.topology.as_deref().map(Cluster::load).transpose()?;
        let mut subject = Subject::new(&self.file, self.size as u64);
        if let (Some(cluster), Ok(verified)) = (&cluster, &subject.checked.outcome) {
            subject.graph = Some(LoadedGraph::new(cluster, verified, self.size as u64)?);
        }
        // A mistyped path must not cost the page of an earlier run.
        let verdict = subject.checked.outcome.as_ref().err().map(Refusal::verdict);
        if let Some(page) = page.filter(|_| verdict != Some(Verdict::Unreadable)) {
            page.write(&html::page(&subject))?;
        }
        match self.json {
            true => say!("{:#}", json::object(&subject))?,
            false => subject.print()?,
        }
        Ok(subject.checked.status())
    }
}

/// The page of `show --html --size SIZE` for a schedule from `path`, and the verifier's `outcome`.
pub fn page(
    path: &Path,
    schedule: Option<Schedule>,
    outcome: Result<Verified, Refusal>,
    size: u64,
) -> String {
    html::page(&Subject::of(path, schedule, outcome, size))
}
