//! Runs many cases, and reports all that fail.

use std::fmt::Display;
use std::slice;

use oxccl::{Kernels, Protocol};

use crate::{Backend, Case, Links, Placing, Setup, Team, Trial, parallel_map};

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
///
/// On a GPU each case runs again on the general kernel, mostly beside one rank that keeps its own.
#[track_caller]
pub fn run_matrix(backend: Backend, rows: &[(Setup, Vec<Case>)]) {
    backend.compile_ahead(rows);
    let mut failures = Failures::default();
    for (setup, cases) in rows {
        let trials = parallel_map(cases, |seed, case| case.trial(setup, seed as u64));
        let mut team = Team::new(backend, setup);
        for (index, (case, trial)) in cases.iter().zip(&trials).enumerate() {
            let mut run = |is_general: &dyn Fn(usize) -> bool| {
                failures.note(run_with_kernels(&mut team, setup, case, trial, is_general));
            };
            run(&|_| false);
            if backend == Backend::Gpu {
                run(&|rank| rank != index % (setup.ranks + 1));
            }
        }
    }
    failures.finish();
}

/// As [`run_as_asked`], with the general kernel on exactly the ranks that are `is_general`.
fn run_with_kernels(
    team: &mut Team,
    setup: &Setup,
    case: &Case,
    trial: &Trial,
    is_general: &dyn Fn(usize) -> bool,
) -> Result<(), String> {
    let mut expected = Vec::new();
    for rank in &mut team.ranks {
        let is_general = is_general(rank.rank());
        rank.use_kernels([Kernels::Specialised, Kernels::General][usize::from(is_general)]);
        expected.push(rank.general_calls() + u64::from(is_general && case.count > 0));
    }
    let general: Vec<_> = (0..setup.ranks).filter(|&rank| is_general(rank)).collect();
    let fault = |text| format!("{text}\n  with the general kernel on ranks {general:?}");
    run_as_asked(team, setup, case, trial).map_err(fault)?;
    let found = team.ranks.iter().map(|rank| rank.general_calls());
    (found.eq(expected).then_some(()))
        .ok_or_else(|| fault(format!("{setup}: {}: another kernel ran", trial.name)))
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
    let is_mapped = setup.links != Some(Links::P2p);
    let must_be_direct =
        choice.protocol == Protocol::Direct && case.placing == Placing::Apart && is_mapped;
    if must_be_direct && team.ranks[0].staged_calls() != staged_before {
        return Err(fault("it ran staged".into()));
    }
    Ok(())
}
