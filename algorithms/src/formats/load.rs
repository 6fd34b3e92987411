//! From a path to a verified schedule.

use std::path::Path;

use super::convert::repair;
use super::xml;
use crate::ir::{Finding, Refusal, Schedule, Verdict};
use crate::verify::{Verified, prove};

/// Reads a schedule file and verifies it. Findings and notes carry `path`.
pub fn load(path: &Path) -> Result<Verified, Refusal> {
    verify_file(xml::read_with_remarks(path), path)
}

/// The second half of [`load`], for what was read from `path`.
pub fn verify_file(
    read: Result<xml::Reading, xml::ReadError>,
    path: &Path,
) -> Result<Verified, Refusal> {
    let mut outcome = read.map_err(Refusal::from).and_then(verify_with_remarks);
    let findings = match &mut outcome {
        Ok(verified) => &mut verified.proof.notes,
        Err(refusal) => &mut refusal.findings,
    };
    Finding::place_in(findings, path);
    outcome
}

fn verify_with_remarks(reading: xml::Reading) -> Result<Verified, Refusal> {
    let mut outcome = verify_or_advise(reading.schedule);
    match &mut outcome {
        Ok(Verified { proof, .. }) => {
            proof.remarks = reading.remarks.len();
            proof.notes.splice(..0, reading.remarks);
        }
        // What was ignored may be the cause.
        Err(refusal) => refusal.findings.extend(reading.remarks),
    }
    outcome
}

fn verify_or_advise(schedule: Schedule) -> Result<Verified, Refusal> {
    let mut refusal = match prove(&schedule) {
        Ok(proof) => return Ok(Verified { schedule, proof }),
        Err(refusal) => refusal,
    };
    if refusal.verdict() == Verdict::WrongResult
        && let Some(repaired) = repair(&schedule)
    {
        let advice = format!(
            "`oxccl convert --repair` mends this: it {}",
            repaired.remedy
        );
        refusal.findings.push(Finding::new(0, advice));
    }
    Err(refusal)
}
