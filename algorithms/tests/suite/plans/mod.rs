//! MSCCL++ plans.

mod corpus;
mod files;
mod lowering;
mod machine;
mod mutants;
mod rounds;
mod samples;
mod sketch;
mod verdicts;

use oxccl_algorithms::{Refusal, Verified, load_from};

fn load(text: &str) -> Result<Verified, Refusal> {
    load_from(text.as_bytes(), "plan".as_ref())
}

/// The verdict and all findings, as `oxccl check` gives them.
fn report(text: &str) -> String {
    match load(text) {
        Ok(verified) => {
            (verified.notes().iter()).fold("ok".into(), |all, it| format!("{all}\n{it}"))
        }
        Err(refusal) => format!("{}\n{refusal}", refusal.verdict()),
    }
}

#[track_caller]
fn assert_verdict(text: &str, verdict: &str, parts: &[&str]) {
    let report = report(text);
    assert_eq!(report.lines().next(), Some(verdict), "{report}");
    for part in parts {
        assert!(report.contains(part), "no {part:?} in\n{report}");
    }
}
