//! `oxccl chart`, which is hidden: it draws the manual's picture for `bench/scripts/report`.

use anyhow::{Context, Result};

use crate::cli::Status;
use crate::output::chart::Picture;

pub fn run() -> Result<Status> {
    let picture: Picture = serde_json::from_reader(std::io::stdin()).context("standard input")?;
    say!("{}", picture.svg())?;
    Ok(Status::Success)
}
