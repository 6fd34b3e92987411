//! `oxccl check`: the verifier's verdict on each file.

use std::path::{Path, PathBuf};

use anyhow::Result;
use oxccl::algorithms::{Refusal, Verified, printable};

use crate::cli::Status;
use crate::harness::schedule;

pub fn print_verdict(path: &Path, outcome: &Result<Verified, Refusal>) -> Result<Status> {
    match outcome {
        Ok(verified) => {
            say!("{}: ok", printable(path.display()))?;
            for note in verified.notes() {
                say!("{}", schedule::indented(&note.to_string()))?;
            }
            Ok(Status::Success)
        }
        Err(refusal) => {
            say!("{}", schedule::refused(path, refusal))?;
            Ok(Status::Failure)
        }
    }
}

pub fn run(files: &[PathBuf]) -> Result<Status> {
    schedule::ensure_one_stdin(files)?;
    let mut status = Status::Success;
    for path in files {
        if print_verdict(path, &schedule::verify(path))? != Status::Success {
            status = Status::Failure;
        }
    }
    Ok(status)
}
