//! `oxccl check`: the verifier's verdict on each file, and the numerics of those that pass.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use oxccl::Numerics;
use oxccl::algorithms::{Finding, Refusal, Verified, printable};
use serde_json::{Value, json};

use crate::cli::Status;
use crate::harness::schedule;

/// Of the JSON of `check` and `show`. Adding a key leaves it as it is.
pub const JSON_VERSION: u32 = 1;

#[derive(Args)]
pub struct Check {
    /// Files, or - for standard input. Each gets a verdict: ok, malformed, deadlock, race,
    /// wrong-result or unreadable
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Give the numerics of a literal run, in which every step rounds
    #[arg(long)]
    literal: bool,
    /// Print JSON, with an object for each file
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(&self) -> Result<Status> {
        schedule::ensure_one_stdin(&self.files)?;
        let (mut status, mut objects) = (Status::Success, Vec::new());
        for path in &self.files {
            let checked = Checked::new(path, schedule::verify(path), self.literal);
            match self.json {
                true => objects.push(checked.json()),
                false => checked.print()?,
            }
            if checked.status() != Status::Success {
                status = checked.status();
            }
        }
        if self.json {
            say!(
                "{:#}",
                json!({ "version": JSON_VERSION, "schedules": objects })
            )?;
        }
        Ok(status)
    }
}

/// All that `check` says about one file.
pub struct Checked<'a> {
    pub path: &'a Path,
    pub outcome: Result<Verified, Refusal>,
    pub numerics: Option<Numerics>,
}

impl<'a> Checked<'a> {
    pub fn new(path: &'a Path, outcome: Result<Verified, Refusal>, literal: bool) -> Self {
        let verified = outcome.as_ref().ok();
        Self {
            path,
            numerics: verified.and_then(|verified| oxccl::numerics(verified, literal)),
            outcome,
        }
    }

    pub fn status(&self) -> Status {
        match self.outcome {
            Ok(_) => Status::Success,
            Err(_) => Status::Failure,
        }
    }

    /// The verdict, with its explanation or the notes.
    pub fn verdict(&self) -> (String, &[Finding]) {
        match &self.outcome {
            Ok(verified) => ("ok".into(), verified.notes()),
            Err(refusal) => (refusal.verdict().to_string(), refusal.findings()),
        }
    }

    pub fn print(&self) -> Result<()> {
        let verified = match &self.outcome {
            Ok(verified) => verified,
            Err(refusal) => return Ok(say!("{}", schedule::refused(self.path, refusal))?),
        };
        say!("{}: ok", printable(self.path.display()))?;
        let notes = verified.notes().iter().map(Finding::to_string);
        for text in notes.chain(self.numerics.iter().map(Numerics::to_string)) {
            say!("{}", schedule::indented(&text))?;
        }
        Ok(())
    }

    pub fn json(&self) -> Value {
        let (verdict, findings) = self.verdict();
        let finding = |it: &Finding| json!({ "line": it.line(), "text": it.text() });
        json!({
            "file": self.path.display().to_string(),
            "verdict": verdict,
            "findings": Vec::from_iter(findings.iter().map(finding)),
            "numerics": self.numerics,
        })
    }
}
