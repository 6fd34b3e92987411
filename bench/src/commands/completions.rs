//! The `completions` command.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::Command;
use crate::Status;

#[derive(Args)]
pub struct Completions {
    /// The shell that is to load them
    shell: Shell,
}

impl Completions {
    pub fn run(&self) -> Result<Status> {
        // Writing straight to a closed pipe would panic.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "oxccl", &mut script);
        io::stdout().write_all(&script)?;
        Ok(Status::Success)
    }
}
