//! The first steps of every command that measures.

use std::path::PathBuf;

use anyhow::Result;
use oxccl::Settings;

use crate::cli::{Options, traffic};
use crate::harness::{Sweep, join_team};
use crate::output::files::Outputs;

/// Joins the other processes, claims the file of `-J` and plans the rows. `input` is a further file
/// that the run reads, so that no output may replace it.
pub fn prepare_sweep(
    options: &Options,
    mut settings: Settings,
    input: Option<PathBuf>,
) -> Result<(Sweep, Outputs)> {
    let others = [input, traffic::matrix_file()];
    let inputs = options.schedules.iter().chain(others.iter().flatten());
    let mut outputs = Outputs::new(inputs).with_settings(&mut settings);
    let team = join_team(options, &mut settings)?;
    outputs.report = outputs.claim_in_leader(options.json.as_deref())?;
    Ok((Sweep::new(options, settings, team)?, outputs))
}
