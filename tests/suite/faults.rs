//! Ranks that never call, slow ranks, and aborts.

use std::time::Duration;
use std::{slice, thread};

use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, Error, Protocol};
use oxccl_tests::{Backend, Case, Failures, Setup, Source, Team, Trial, pass_in_processes};

use crate::settings::logged;

on_both_backends!(
    a_missing_rank_is_named_after_the_deadline,
    an_abort_ends_a_waiting_call,
    calls_queued_behind_a_failed_one_do_not_change_its_error,
    a_rank_that_others_wait_for_through_a_ring_is_named,
    a_long_wait_is_reported_and_then_ends_well,
);

pub const MISSING: usize = 1;
pub const PRESENT: [usize; 2] = [0, 2];

fn blames_the_missing_rank(error: &Error) -> bool {
    matches!(*error, Error::Timeout { culprit, .. } if culprit == MISSING)
}

/// Work in which the ranks that are present wait for the missing one, and for no other.
pub fn stalling_trials(backend: Backend) -> Vec<(Setup, Trial)> {
    let cases = [1, 200_000].map(|count| Case::new(Collective::AllReduce, count));
    let rows = Protocol::ALL.map(|protocol| {
        (
            Setup::forced(3, Algorithm::OneShot, protocol),
            cases.to_vec(),
        )
    });
    backend.compile_ahead(&rows);
    let mut trials = Vec::new();
    for (setup, cases) in rows {
        for case in cases {
            trials.push((setup.clone(), case.trial(&setup, 1)));
        }
    }
    for (from, to, bytes) in [
        (MISSING, 0, 8),
        (MISSING, 2, 1 << 20),
        (0, MISSING, 1 << 20),
    ] {
        let trial = Trial::of_message(3, from, to, bytes);
        trials.push((Setup::new(3, Source::Any, None), trial));
    }
    trials
}

/// Every rank must tell of the failure, and refuse more work.
fn check_failed(
    team: &mut Team,
    trial: &Trial,
    is_expected: fn(&Error) -> bool,
) -> Result<(), String> {
    let mut outcomes = vec![team.finish()];
    outcomes.extend(team.ranks.iter().map(|rank| rank.status()));
    // SAFETY: an empty group touches no memory and no stream.
    outcomes.push(unsafe { team.ranks[MISSING].enqueue_transfers(&[], std::ptr::null_mut()) });
    match outcomes
        .iter()
        .all(|each| each.as_ref().is_err_and(is_expected))
    {
        true => Ok(()),
        false => Err(format!("{}: {outcomes:?}", trial.name)),
    }
}

fn a_missing_rank_is_named_after_the_deadline(backend: Backend) {
    let mut failures = Failures::default();
    for (setup, trial) in stalling_trials(backend) {
        let deadline = if backend == Backend::Gpu { 250 } else { 400 };
        let mut team = Team::new(backend, &setup.clone().with_timeout_ms(deadline));
        team.start(slice::from_ref(&trial), &PRESENT).unwrap();
        let names_it = |error: &Error| {
            blames_the_missing_rank(error)
                && matches!(error, Error::Timeout { peer: MISSING, .. })
                && error.to_string().contains(&format!("for rank {MISSING}"))
        };
        let outcome = check_failed(&mut team, &trial, names_it);
        failures.note(outcome.map_err(|fault| format!("{setup}: {fault}")));
        drop(team);
        failures.note(Team::new(backend, &setup).run(&[trial]));
    }
    failures.finish();
}

fn an_abort_ends_a_waiting_call(backend: Backend) {
    let mut failures = Failures::default();
    for (setup, trial) in stalling_trials(backend) {
        let mut team = Team::new(backend, &setup);
        team.start(slice::from_ref(&trial), &PRESENT).unwrap();
        let handle = team.ranks[0].abort_handle();
        let aborter = thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            handle.abort();
        });
        // A wait that missed the abort would reach its deadline, and report that instead.
        let outcome = check_failed(&mut team, &trial, |error| matches!(error, Error::Aborted));
        failures.note(outcome.map_err(|fault| format!("{setup}: {fault}")));
        aborter.join().unwrap();
        team.reconnect();
        failures.note(team.run(&[trial]));
    }
    failures.finish();
}

fn calls_queued_behind_a_failed_one_do_not_change_its_error(backend: Backend) {
    let cases = [1, 2, 3].map(|count| Case::new(Collective::AllReduce, count));
    let setup = |protocol| Setup::forced(3, Algorithm::OneShot, protocol).with_timeout_ms(250);
    let rows = Protocol::ALL.map(|protocol| (setup(protocol), cases.to_vec()));
    backend.compile_ahead(&rows);
    for (setup, _) in rows {
        let trials = cases.map(|case| case.trial(&setup, 1));
        let mut team = Team::new(backend, &setup);
        // On a busy machine the first call can fail before the last is made.
        let _ = team.start(&trials, &PRESENT);
        check_failed(&mut team, &trials[0], blames_the_missing_rank).unwrap();
    }
}

fn a_rank_that_others_wait_for_through_a_ring_is_named(backend: Backend) {
    let setup = Setup::forced(4, Algorithm::Ring, Protocol::Ll).with_timeout_ms(400);
    let mut team = Team::new(backend, &setup);
    let trial = Case::new(Collective::AllReduce, 1000).trial(&setup, 1);
    team.start(slice::from_ref(&trial), &[0, 2, 3]).unwrap();
    let is_explained = |error: &Error| {
        let text = error.to_string();
        text.starts_with("rank 1 is at fault: it has not made collective 1; rank ")
            && text.contains(" waited 400ms (OXCCL_TIMEOUT) for rank ")
            && text.ends_with(" of collective 1, all_reduce(1000 x float, sum)")
    };
    check_failed(&mut team, &trial, is_explained).unwrap();
}

/// The log is the process's, so this has one of its own.
fn a_long_wait_is_reported_and_then_ends_well(backend: Backend) {
    backend.in_new_process(|| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let settings = logged(&log, &[]);
        assert_eq!(settings.timeout, Duration::from_secs(600));
        // The first communicator's settings open the log.
        Communicator::on_host(1, &settings).unwrap();

        let setup = Setup::forced(3, Algorithm::OneShot, Protocol::Ll);
        let trials = [Case::new(Collective::AllReduce, 1).trial(&setup, 1)];
        let mut team = Team::new(backend, &setup);
        team.ranks[0].warn_of_waits_after(Duration::from_secs(1));
        let address = team.start(&trials, &PRESENT).unwrap()[0];
        let warning = (0..500).find_map(|_| {
            thread::sleep(Duration::from_millis(20));
            let text = std::fs::read_to_string(log.path()).unwrap();
            text.contains("has waited").then_some(text)
        });
        let warning = warning.expect("a warning");
        for words in [
            " s for rank 1 to send",
            "all_reduce(1 x float, sum)",
            "rank 1 has not made",
        ] {
            assert!(warning.contains(words), "{warning}");
        }
        // SAFETY: the trial is loaded, and the team finishes it next.
        unsafe { team.issue(MISSING, &trials[0], address) }.unwrap();
        team.finish().unwrap();
        team.check(&trials).unwrap();
    });
}

/// The bootstrap's own tests show the warnings, which would be lost if the log opened later.
#[test]
fn the_log_is_open_while_a_rank_waits_for_the_others_to_arrive() {
    pass_in_processes(1, 1, |mut place| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let settings = logged(&log, &[("OXCCL_TIMEOUT", "0.1")]);
        place.ranks = 2;
        assert!(place.join(&settings).is_err());
        let text = std::fs::read_to_string(log.path()).unwrap();
        assert!(text.starts_with("OXCCL version"), "{text}");
    });
}
