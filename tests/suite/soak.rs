//! Many calls back to back, from one thread for each rank, while one rank is slow.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, Error};
use oxccl_tests::{Backend, Case, Failures, Grouping, Setup, Source, Team, Trial, parallel_map};

use crate::conformance::row;
use crate::processes::on_threads;
use crate::transfers::random_messages;

on_both_backends!(
    ranks_on_their_own_threads_need_not_prepare,
    every_call_of_a_long_mixed_run_is_right
);

const RANKS: usize = 4;
/// The calls whose buffers are in memory together.
const BATCH: usize = 2500;
/// A rank waits for its calls this often. A launch that found its queue full could hold up the
/// other threads' launches, which the queued kernels wait for.
const MOST_IN_FLIGHT: usize = 250;

fn every_call_of_a_long_mixed_run_is_right(backend: Backend) {
    let calls = match backend {
        Backend::Host => 5000,
        Backend::Gpu => 100_000,
    };
    let (setup, mut rng) = (Setup::new(RANKS, Source::Any, None), Rng::with_seed(1));
    let mut cases_of = |counts: &[usize]| row(setup.clone(), counts, &mut rng).1;
    let small = cases_of(&[1, 2, 5, 16, 33, 64, 100, 128, 257]);
    let medium = cases_of(&[1024, 3001, 8192]);
    let large = cases_of(&[50_000, 262_144]);
    let all = [&small[..], &medium, &large].concat();
    backend.compile_ahead(&[(setup.clone(), all.clone())]);
    let trial = |_, &seed: &u64| {
        let mut rng = Rng::with_seed(seed);
        let cases = match rng.u32(..1000) {
            0..50 => {
                let longest = if rng.u8(..20) == 0 { 20 } else { 11 };
                let messages = random_messages(RANKS, 5, longest, &mut rng);
                return Trial::of_messages(RANKS, &messages, Grouping::Together, seed);
            }
            50..52 => &large,
            52..75 => &medium,
            _ => &small,
        };
        let case = *rng.choice(cases).unwrap();
        Case {
            data_type: case.data_type,
            ..case.varied(&mut rng)
        }
        .trial(&setup, seed)
    };

    // A kernel is loaded only while no call runs, so all are loaded before the threads start.
    let mut team = Team::new(backend, &setup);
    for rank in &mut team.ranks {
        all.iter()
            .for_each(|case| rank.prepare(&case.call(0)).unwrap());
    }
    let messages = random_messages(RANKS, 20, 4, &mut rng);
    team.run(&[Trial::of_messages(RANKS, &messages, Grouping::Together, 0)])
        .unwrap();

    let mut failures = Failures::default();
    for batch in 0..calls / BATCH {
        let seeds: Vec<u64> = (0..BATCH).map(|_| rng.u64(..)).collect();
        let trials = parallel_map(&seeds, trial);
        let addresses = team.load(&trials);
        let loaded: Vec<_> = trials.iter().zip(addresses).collect();
        let ranks = team.ranks.iter_mut().map(|rank| (rank, rng.fork()));
        let drive = |(rank, rng)| drive(backend, rank, &loaded, batch % RANKS, rng);
        let outcome: Result<(), _> = on_threads(ranks, drive).into_iter().collect();
        outcome.unwrap_or_else(|error| panic!("batch {batch}: {error}"));
        failures.note(team.check(&trials));
    }
    failures.finish();
}

/// Rank 1 is a call behind while rank 0 reaches one whose kernel is not loaded yet. A load would wait
/// for running kernels, which wait for rank 1. After the broadcast only rank 2's is left running.
fn ranks_on_their_own_threads_need_not_prepare(backend: Backend) {
    backend.in_new_process(|| load_while_a_rank_lags(backend));
}

fn load_while_a_rank_lags(backend: Backend) {
    let setup = Setup::new(3, Source::BuiltIn(Algorithm::Ring), None);
    let cases = [
        (Collective::Broadcast, 10),
        (Collective::AllReduce, 10),
        (Collective::AllGather, 10),
        (Collective::AllReduce, 1 << 20),
    ];
    let cases = cases.map(|(collective, count)| Case::new(collective, count));
    backend.compile_ahead(&[(setup.clone(), cases.to_vec())]);
    let trials = cases.map(|case| case.trial(&setup, 1));
    let mut team = Team::new(backend, &setup);
    let addresses = team.load(&trials);
    on_threads(&mut team.ranks, |rank| {
        let own = rank.rank();
        for loaded in trials.iter().zip(addresses.iter().copied()) {
            thread::sleep(Duration::from_millis([0, 400, 0][own]));
            // SAFETY: the trials stay loaded until these threads have ended.
            unsafe { Team::issue_on(backend, rank, own, loaded) }.unwrap();
            thread::sleep(Duration::from_millis([50, 0, 200][own]));
        }
        rank.synchronize().unwrap();
    });
    team.check(&trials).unwrap();
}

fn drive(
    backend: Backend,
    rank: &mut Communicator,
    trials: &[(&Trial, u64)],
    slow_rank: usize,
    mut rng: Rng,
) -> Result<(), Error> {
    let own = rank.rank();
    for (index, &loaded) in trials.iter().enumerate() {
        if own == slow_rank && rng.u8(..32) == 0 {
            thread::sleep(Duration::from_micros(rng.u64(..300)));
        }
        // SAFETY: the team loads its next trials after all these threads have ended.
        unsafe { Team::issue_on(backend, rank, own, loaded) }?;
        if (index + own * MOST_IN_FLIGHT / RANKS).is_multiple_of(MOST_IN_FLIGHT) {
            rank.synchronize()?;
        }
    }
    rank.synchronize()
}
