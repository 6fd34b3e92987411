//! What one GPU and short runs would hide: buffers that peers cannot reach, and counters that wrap.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, Protocol};
use oxccl_tests::{Backend, Case, Failures, Grouping, Setup, Source, Team, Trial, built_ins};

use crate::transfers::ring;

on_both_backends!(
    one_unreachable_rank_makes_all_ranks_stage,
    transfers_reach_a_rank_whose_buffers_are_denied,
    counters_cross_two_to_the_32,
    a_stale_flag_does_not_match_again,
    a_stale_flag_of_a_transfer_does_not_match_again,
);

fn one_unreachable_rank_makes_all_ranks_stage(backend: Backend) {
    const RANKS: usize = 4;
    let row = |(algorithm, collective)| {
        let mut setup = Setup::forced(RANKS, algorithm, Protocol::Direct);
        setup.buffer_bytes = Some(8192);
        let cases = [3, 50_001].map(|count| Case::new(collective, count).with_root(1));
        (setup, cases.to_vec())
    };
    let rows: Vec<_> = built_ins().map(row).collect();
    backend.compile_ahead(&rows);
    let (mut rng, mut failures) = (Rng::with_seed(1), Failures::default());
    for (setup, cases) in &rows {
        let mut team = Team::new(backend, setup);
        let staged = |team: &Team| {
            team.ranks
                .iter()
                .map(Communicator::staged_calls)
                .collect::<Vec<_>>()
        };
        for denied in [None, Some(1), None, Some(3)] {
            for rank in &mut team.ranks {
                rank.allow_direct_access(Some(rank.rank()) != denied);
            }
            let trials: Vec<_> = cases
                .iter()
                .map(|case| case.trial(setup, rng.u64(..)))
                .collect();
            let expected = staged(&team)[0] + denied.map_or(0, |_| trials.len() as u64);
            let outcome = team.run(&trials).and_then(|()| match staged(&team) {
                counts if counts == [expected; RANKS] => Ok(()),
                counts => Err(format!(
                    "{setup}: {cases:?}: {counts:?} calls staged, not {expected}"
                )),
            });
            failures.note(outcome.map_err(|fault| format!("denied {denied:?}: {fault}")));
        }
    }
    failures.finish();
}

fn transfers_reach_a_rank_whose_buffers_are_denied(backend: Backend) {
    backend.compile_ahead(&[]);
    let mut team = Team::new(backend, &Setup::new(3, Source::Any, None));
    let mut failures = Failures::default();
    for (seed, allowed) in (0..).zip([false, true, false]) {
        team.ranks[1].allow_direct_access(allowed);
        let trial =
            |bytes| Trial::of_messages(3, &ring(3, bytes, seed == 2), Grouping::Together, seed);
        failures.note(team.run(&[100, 3_000_001, 1 << 20].map(trial)));
    }
    failures.finish();
}

/// The count in an LL flag comes round after this many slices.
const PERIOD: u64 = 1 << 20;

fn advance(team: &mut Team, slices: u64) {
    for rank in &mut team.ranks {
        rank.advance_counters(slices).unwrap();
    }
}

/// Moves the counters on by `slices`. A tiny call, of one slice, follows each jump: kernels do
/// their upkeep between calls.
fn skip(team: &mut Team, setup: &Setup, tiny: Collective, mut slices: u64) -> Result<(), String> {
    while slices > 0 {
        let step = slices.min(PERIOD / 5);
        advance(team, step - 1);
        team.run(&[Case::new(tiny, 1).trial(setup, slices)])?;
        slices -= step;
    }
    advance(team, 0);
    Ok(())
}

fn counters_cross_two_to_the_32(backend: Backend) {
    let cases = [1, 700, 20_000].map(|count| Case::new(Collective::AllReduce, count));
    let mut rows = Vec::new();
    for algorithm in [Algorithm::Ring, Algorithm::OneShot] {
        for protocol in Protocol::ALL {
            let mut setup = Setup::forced(3, algorithm, protocol);
            (setup.blocks, setup.buffer_bytes) = (Some(2), Some(16 << 10));
            rows.push((setup, cases.to_vec()));
        }
    }
    backend.compile_ahead(&rows);
    let (mut rng, mut failures) = (Rng::with_seed(2), Failures::default());
    for (setup, cases) in &rows {
        // Each length of call in turn is the one that crosses. Ticks run ahead of slices, so the
        // last distance leaves room for them too.
        for (first, distance) in [(0, 1), (1, 1), (2, 3), (0, 60)] {
            let cases = cases.iter().cycle().skip(first).take(12);
            let trials: Vec<_> = cases.map(|case| case.trial(setup, rng.u64(..))).collect();
            let mut team = Team::new(backend, setup);
            advance(&mut team, (1 << 32) - distance);
            let outcome = team.run(&trials);
            failures.note(outcome.map_err(|fault| format!("from 2^32 - {distance}: {fault}")));
        }
    }
    failures.finish();
}

/// A long LL broadcast leaves its flags in a link that tiny ones from the other root never use. The
/// same call, exactly one period later, expects those flags.
fn a_stale_flag_does_not_match_again(backend: Backend) {
    let mut setup = Setup::forced(2, Algorithm::Ring, Protocol::Ll);
    setup.blocks = Some(1);
    let long = Case::new(Collective::Broadcast, 1000).with_root(1);
    backend.compile_ahead(&[(setup.clone(), vec![long])]);
    let mut failures = Failures::default();
    // The library picks the slices of the long call, so each likely number gets a try.
    for slices in 1..=4 {
        let mut team = Team::new(backend, &setup);
        failures.note(team.run(&[long.trial(&setup, 0)]));
        failures.note(skip(&mut team, &setup, long.collective, PERIOD - slices));
        failures.note(run_with_rank_1_late(&mut team, long.trial(&setup, 99)));
    }
    failures.finish();
}

/// Rank 0 must look at the old words before rank 1 replaces them.
fn run_with_rank_1_late(team: &mut Team, trial: Trial) -> Result<(), String> {
    let trial = [trial];
    let addresses = team.start(&trial, &[0]).unwrap();
    sleep(Duration::from_millis(20));
    // SAFETY: the trial is loaded, and the team finishes it next.
    unsafe { team.issue(1, &trial[0], addresses[0]) }.unwrap();
    team.finish().map_err(|error| error.to_string())?;
    team.check(&trial)
}

/// The same for a transfer's FIFO, in which a message of up to 1 KiB takes one of two slots.
fn a_stale_flag_of_a_transfer_does_not_match_again(backend: Backend) {
    backend.compile_ahead(&[]);
    let trial =
        |bytes, seed| Trial::of_messages(2, &ring(2, bytes, false), Grouping::Together, seed);
    let mut team = Team::new(backend, &Setup::new(2, Source::Any, None));
    team.run(&[trial(1000, 0)]).unwrap();
    for step in [PERIOD / 4, PERIOD / 4, PERIOD / 4, PERIOD / 4 - 1] {
        advance(&mut team, step - 2);
        team.run(&[trial(8, 1), trial(8, 2)]).unwrap();
    }
    run_with_rank_1_late(&mut team, trial(1000, 3)).unwrap();
    let long: Vec<_> = (4..20).map(|seed| trial(300_000, seed)).collect();
    team.run(&long).unwrap();
}
