//! The `completions` command.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;

use crate::cli::Status;

#[derive(Args)]
pub struct Completions {
    /// The shell that is to load them
    shell: Shell,
}

impl Completions {
    pub fn run(&self, all: Command) -> Result<Status> {
        // clap would offer hidden subcommands too.
        let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
        let command = Command::new("oxccl").version(env!("CARGO_PKG_VERSION"));
        let mut command = command.subcommands(shown);
        // Writing straight to a closed pipe would panic.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "oxccl", &mut script);
        io::stdout().write_all(&script)?;
        Ok(Status::Success)
    }
}
