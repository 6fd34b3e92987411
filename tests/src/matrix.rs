//! Runs many cases, and reports all that fail.

use std::fmt::Display;
use std::slice;

use oxccl::Protocol;

use crate::{Backend, Case, Placing, Setup, Team, Trial, parallel_map};

/// Lets a test go on after a case has failed, so that one run tells everything.
#[derive(Default)]
#[must_use = "only `finish` fails the test"]
pub struct Failures {
    cases: usize,
    failed: usize,
}

impl Failures {
    /// Counts a case, and prints its fault. Late faults get one line each.
    pub fn note(&mut self, outcome: Result<(), impl Display>) {
        const SHOWN_IN_FULL: usize = 12;
        const SHOWN: usize = 80;
        self.cases += 1;
        let Err(fault) = outcome else { return };
        self.failed += 1;
        let fault = fault.to_string();
        if self.failed <= SHOWN_IN_FULL {
            eprintln!("{fault}");
        } else if self.failed <= SHOWN {
            eprintln!("{}", fault.lines().next().unwrap_or_default());
        }
    }

    /// Fails the test if a case failed, or if there was none.
    #[track_caller]
    pub fn finish(self) {
        let Self { cases, failed } = self;
        assert!(cases > 0 && failed == 0, "{failed} of {cases} cases failed");
    }
}

/// Runs each setup's cases on one team. A case's data depends only on its place in its list.
#[track_caller]
pub fn run_matrix(backend: Backend, rows: &[(Setup, Vec<Case>)]) {
    backend.compile_ahead(rows);
    let mut failures = Failures::default();
    for (setup, cases) in rows {
        let trials = parallel_map(cases, |seed, case| case.trial(setup, seed as u64));
        let mut team = Team::new(backend, setup);
        for (case, trial) in cases.iter().zip(&trials) {
            failures.note(run_as_asked(&mut team, setup, case, trial));
        }
    }
    failures.finish();
}

/// Runs a trial, and makes sure that nothing but what the setup asks for served it.
fn run_as_asked(team: &mut Team, setup: &Setup, case: &Case, trial: &Trial) -> Result<(), String> {
    let fault = |what: String| format!("{setup}: {}: {what}", trial.name);
    let choice = team.ranks[0].explain(&case.call(0));
    let choice = choice.map_err(|error| fault(error.to_string()))?;
    if case.count > 0 && !setup.agrees_with(&choice) {
        return Err(fault(format!("served by {choice:?}")));
    }
    let staged_before = team.ranks[0].staged_calls();
    let outcome = team.run(slice::from_ref(trial));
    outcome.map_err(|text| format!("{text}\n  served by {choice:?}"))?;
    let must_be_direct = choice.protocol == Protocol::Direct && case.placing == Placing::Apart;
    if must_be_direct && team.ranks[0].staged_calls() != staged_before {
        return Err(fault("it ran staged".into()));
    }
    Ok(())
}
