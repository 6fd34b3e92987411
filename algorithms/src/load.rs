//! From a path to a verified schedule.

use std::path::Path;

use crate::{Finding, Refusal, Verified, verify, xml};

/// Reads a schedule file and verifies it. Findings and notes carry `path`.
pub fn load(path: &Path) -> Result<Verified, Refusal> {
    let mut outcome = xml::read_file(path).map_err(Refusal::from).and_then(verify);
    let findings = match &mut outcome {
        Ok(verified) => &mut verified.notes,
        Err(refusal) => &mut refusal.findings,
    };
    Finding::place_in(findings, path);
    outcome
}
