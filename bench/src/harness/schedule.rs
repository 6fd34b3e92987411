//! Loads the schedule files that commands are given.

use std::path::Path;

use anyhow::{Result, anyhow};
use oxccl::algorithms::{self, Refusal, Verified, printable};

use crate::launch::is_leader;

/// The most ranks that `emit` and `show` compile, since a plan's tables grow with the square of the
/// ranks.
pub const PLANNED_RANKS: usize = 1024;

/// Reads and verifies a schedule that a command cannot do without.
pub fn load(path: &Path) -> Result<Verified> {
    let verified = algorithms::load(path).map_err(|refusal| anyhow!(refused(path, &refusal)))?;
    for remark in verified.remarks().iter().filter(|_| is_leader()) {
        warn!("warning: {remark}");
    }
    Ok(verified)
}

/// The line with the verdict, and the explanation.
pub fn refused(path: &Path, refusal: &Refusal) -> String {
    let explanation = indented(&refusal.to_string());
    format!(
        "{}: {}\n{explanation}",
        printable(path.display()),
        refusal.verdict()
    )
}

/// `text` as it stands below a verdict.
pub fn indented(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(|line| format!("  {line}")).collect();
    lines.join("\n")
}
