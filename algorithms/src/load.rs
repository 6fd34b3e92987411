//! From a path to a verified schedule.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::{Finding, Refusal, Verified, limits, verify, xml};

/// Reads a schedule file and verifies it. Findings and notes carry `path`.
pub fn load(path: &Path) -> Result<Verified, Refusal> {
    let mut outcome = read_text(path)
        .map_err(|error| Refusal::malformed(0, format!("cannot read the file: {error}")))
        .and_then(|text| Ok(xml::read(&text)?))
        .and_then(verify);
    let findings = match &mut outcome {
        Ok(verified) => &mut verified.notes,
        Err(refusal) => &mut refusal.findings,
    };
    Finding::place_in(findings, path);
    outcome
}

fn read_text(path: &Path) -> io::Result<String> {
    let within_limit = |bytes: u64| {
        if bytes <= limits::FILE_BYTES {
            return Ok(());
        }
        let limit = limits::FILE_BYTES >> 30;
        Err(io::Error::other(format!("it is larger than {limit} GiB")))
    };
    let file = File::open(path)?;
    within_limit(file.metadata()?.len())?;
    // A pipe has no length to ask for.
    let text = io::read_to_string(file.take(limits::FILE_BYTES + 1))?;
    within_limit(text.len() as u64)?;
    Ok(text)
}
