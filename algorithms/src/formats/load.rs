//! From a file or a stream to a verified schedule.

use std::io::Read;
use std::path::Path;

use super::convert::{Repaired, repair};
use super::{mscclpp, xml};
use crate::ir::{Finding, Refusal, Verdict};
use crate::verify::{Verified, prove, replication};

/// How far into a file the character is looked for that tells its format.
const SEARCHED_BYTES: u64 = 1 << 16;

/// Reads MSCCL's XML or an MSCCL++ plan, whichever the file holds, and verifies it. Findings and
/// notes carry `path`.
pub fn load(path: &Path) -> Result<Verified, Refusal> {
    verify_file(read_path(path), path)
}

/// [`load`] for any stream, such as standard input or a `&[u8]`. Findings and notes carry `name`.
pub fn load_from(bytes: impl Read, name: &Path) -> Result<Verified, Refusal> {
    verify_file(read_from(bytes), name)
}

/// The first half of [`load`].
pub fn read_path(path: &Path) -> Result<xml::Reading, Refusal> {
    read_from(xml::open(path)?)
}

/// The first half of [`load_from`].
pub fn read_from(mut bytes: impl Read) -> Result<xml::Reading, Refusal> {
    let mut start = Vec::new();
    let read = bytes.by_ref().take(SEARCHED_BYTES).read_to_end(&mut start);
    // A terminal would be asked again after its end.
    let has_ended = read.map_err(|error| xml::unreadable(&error))? < SEARCHED_BYTES as usize;
    let rest = bytes.take(if has_ended { 0 } else { u64::MAX });
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start);
    match text.trim_ascii_start().first() {
        Some(b'{' | b'[') => mscclpp::read_bytes(text.chain(rest)),
        _ => xml::read_bytes(&mut start.chain(rest)),
    }
}

/// The second half of [`load`] and [`load_from`], for what was read from `path`.
pub fn verify_file(
    read: Result<xml::Reading, xml::ReadError>,
    path: &Path,
) -> Result<Verified, Refusal> {
    let mut outcome = read.and_then(verify_with_remarks);
    let findings = match &mut outcome {
        Ok(verified) => &mut verified.proof.notes,
        Err(refusal) => &mut refusal.findings,
    };
    Finding::place_in(findings, path);
    outcome
}

fn verify_with_remarks(reading: xml::Reading) -> Result<Verified, Refusal> {
    let xml::Reading {
        schedule,
        remarks,
        notes,
    } = reading;
    match prove(&schedule) {
        Ok(mut proof) => {
            proof.remarks = remarks.len();
            proof.notes.splice(..0, remarks.into_iter().chain(notes));
            Ok(Verified { schedule, proof })
        }
        Err(mut refusal) => {
            if refusal.verdict() == Verdict::WrongResult
                && let Some(Repaired { remedy, .. }) = repair(&schedule)
            {
                let advice = format!("`oxccl convert --repair` mends this: it {remedy}");
                refusal.findings.push(Finding::new(0, advice));
            }
            refusal
                .findings
                .extend(replication::hint(&schedule, &refusal));
            // What was ignored may be the cause.
            refusal.findings.extend(remarks);
            Err(refusal)
        }
    }
}
