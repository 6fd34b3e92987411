//! Ranks that never call, ranks that disagree, and aborts.

use std::time::Duration;
use std::{slice, thread};

use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Error, Protocol};
use oxccl_tests::{Backend, Case, Failures, Grouping, Message, Setup, Source, Team, Trial};

on_both_backends!(
    a_missing_rank_is_named_after_the_deadline,
    an_abort_ends_a_waiting_call,
    ranks_that_disagree_fail_before_they_touch_each_other,
    a_surplus_staged_call_fails_the_next_direct_one,
);

const MISSING: usize = 1;
const PRESENT: [usize; 2] = [0, 2];

/// Work in which the ranks that are present wait for the missing one, and for no other.
fn stalling_trials(backend: Backend) -> Vec<(Setup, Trial)> {
    let cases = [1, 200_000].map(|count| Case::new(Collective::AllReduce, count));
    let setup = |protocol| Setup::new(3, Source::BuiltIn(Algorithm::OneShot), Some(protocol));
    let rows = Protocol::ALL.map(|protocol| (setup(protocol), cases.to_vec()));
    backend.compile_ahead(&rows);
    let mut trials = Vec::new();
    for (setup, cases) in rows {
        trials.extend(
            cases
                .iter()
                .map(|case| (setup.clone(), case.trial(&setup, 1))),
        );
    }
    for (from, to, bytes) in [
        (MISSING, 0, 8),
        (MISSING, 2, 1 << 20),
        (0, MISSING, 1 << 20),
    ] {
        let message = Message {
            from,
            to,
            bytes,
            shifted: false,
        };
        let trial = Trial::of_messages(3, &[message], Grouping::Together, 1);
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
        let timeout = Some(Duration::from_millis(if backend == Backend::Gpu {
            250
        } else {
            400
        }));
        let mut team = Team::new(
            backend,
            &Setup {
                timeout,
                ..setup.clone()
            },
        );
        team.start(slice::from_ref(&trial), &PRESENT).unwrap();
        let names_it = |error: &Error| {
            matches!(error, Error::Timeout { peer: MISSING, .. })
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

fn ranks_that_disagree_fail_before_they_touch_each_other(backend: Backend) {
    let setup = Setup::new(
        2,
        Source::BuiltIn(Algorithm::AllPairs),
        Some(Protocol::Direct),
    );
    let cases = [100, 200].map(|count| Case::new(Collective::AllReduce, count));
    backend.compile_ahead(&[(setup.clone(), cases.to_vec())]);
    let calls = cases.map(|case| case.trial(&setup, 1));
    let transfers = [2 << 20, 1 << 20].map(|bytes| {
        let message = Message {
            from: 0,
            to: 1,
            bytes,
            shifted: false,
        };
        Trial::of_messages(2, &[message], Grouping::Together, 1)
    });
    let mut failures = Failures::default();
    // The host backend stages every transfer, so no sender there is given a receiver's buffer.
    let transfers = (backend == Backend::Gpu).then_some(transfers);
    for trials in [calls].into_iter().chain(transfers) {
        let mut team = Team::new(backend, &setup);
        let addresses = team.load(&trials);
        let memory = |team: &Team| team.arena.read(0, team.arena.bytes());
        let before = memory(&team);
        for (rank, loaded) in trials.iter().zip(addresses).enumerate() {
            // SAFETY: each rank's own trial is loaded, and the team finishes it next.
            unsafe { Team::issue_on(backend, &mut team.ranks[rank], rank, loaded) }.unwrap();
        }
        let is_mismatch = |error: &Error| matches!(error, Error::Mismatch { .. });
        failures.note(check_failed(&mut team, &trials[0], is_mismatch));
        let is_unchanged = (memory(&team) == before).then_some(());
        failures.note(is_unchanged.ok_or_else(|| format!("{}: memory changed", trials[0].name)));
    }
    failures.finish();
}

/// Otherwise the tick counters would differ, and a rank could leave a direct call before its peer.
fn a_surplus_staged_call_fails_the_next_direct_one(backend: Backend) {
    let setup = Setup::new(2, Source::BuiltIn(Algorithm::AllPairs), None);
    let cases = [
        Case::new(Collective::Scatter, 1),
        Case::new(Collective::AllGather, 4 << 20),
    ];
    backend.compile_ahead(&[(setup.clone(), cases.to_vec())]);
    let trials = cases.map(|case| case.trial(&setup, 1));
    let mut team = Team::new(backend, &setup);
    let protocols = cases.map(|case| team.ranks[0].explain(&case.call(0)).unwrap().protocol);
    assert_eq!(
        protocols.map(|each| each == Protocol::Direct),
        [false, true]
    );
    let addresses = team.load(&trials);
    for (rank, trial) in [(0, 0), (0, 1), (1, 1)] {
        let loaded = (&trials[trial], addresses[trial]);
        // SAFETY: both trials are loaded, and the team finishes them next.
        unsafe { Team::issue_on(backend, &mut team.ranks[rank], rank, loaded) }.unwrap();
    }
    let is_mismatch = |error: &Error| matches!(error, Error::Mismatch { .. });
    check_failed(&mut team, &trials[1], is_mismatch).unwrap();
}
