//! The `completions` command.

use std::io::{self, Write};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use crate::cli::Status;

pub fn run(shell: Shell, all: Command) -> Result<Status> {
    // clap would offer hidden subcommands too.
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
    let command = Command::new("oxccl").version(env!("CARGO_PKG_VERSION"));
    let mut command = command.subcommands(shown);
    // Writing straight to a closed pipe would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "oxccl", &mut script);
    io::stdout().write_all(&script)?;
    Ok(Status::Success)
}
