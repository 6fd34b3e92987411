//! `oxccl show`: what a schedule does, in the terminal or as a page.

mod drawing;
mod facts;
mod html;
mod subject;
mod traffic;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use oxccl::algorithms::{Refusal, Verdict};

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
    /// The size of the call for which bytes are counted
    #[arg(long, default_value = "1M", value_parser = parse::size)]
    size: usize,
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
