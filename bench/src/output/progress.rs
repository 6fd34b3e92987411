//! Progress on standard error.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::launch::is_leader;

/// A progress bar on a terminal's standard error, until it is dropped.
pub fn progress(stage: &'static str, length: usize) -> Result<ProgressBar> {
    let template = "{prefix} {bar:30} {pos}/{len}, {eta} left: {wide_msg}";
    let bar = match is_leader() {
        true => ProgressBar::new(length as u64),
        false => ProgressBar::hidden(),
    };
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    Ok(bar.with_prefix(stage).with_finish(ProgressFinish::AndClear))
}
