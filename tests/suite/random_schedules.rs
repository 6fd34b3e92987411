//! Schedules that nobody would write, against the definitions and against their own steps.

use std::sync::Arc;

use fastrand::Rng;
use oxccl::algorithms::dataflow::Origin;
use oxccl::algorithms::{Verified, verify};
use oxccl::{Collective, DataType, Protocol};
use oxccl_tests::{Backend, Case, Op, Setup, Values, random, run_matrix};
use proptest::prelude::{ProptestConfig, Strategy, any, proptest};
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::corpus::{all_modes, case_for, check_payload};

on_both_backends!(a_fixed_sample_is_right);

/// A collective, its ranks, the chunks in a share, and a seed.
type Recipe = (Collective, u32, u32, u64);

fn recipes() -> impl Strategy<Value = Recipe> {
    // Custom schedules have the most freedom, so they get the most draws.
    let collectives = [&Collective::ALL[..], &[Collective::Custom; 3]].concat();
    (select(collectives), 1..=6u32, 1..=6u32, any::<u64>())
}

fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig::with_cases(cases);
    (config.rng_seed, config.failure_persistence) = (RngSeed::Fixed(1), None);
    config.max_shrink_iters = 50;
    config
}

fn generate((collective, ranks, chunks, seed): Recipe) -> Arc<Verified> {
    let schedule = random::schedule(collective, ranks, chunks, seed);
    let name = schedule.name.clone();
    Arc::new(verify(schedule).unwrap_or_else(|refusal| panic!("{name}: {refusal}")))
}

/// The setup with random FIFOs, blocks and interleaving, and float32 sums of several lengths.
fn varied_row(setup: Setup, schedule: &Verified, rng: &mut Rng) -> (Setup, Vec<Case>) {
    let setup = Setup {
        buffer_bytes: rng.bool().then_some(1),
        blocks: Some(rng.u32(1..=4)),
        shuffle: Some(rng.u64(..)),
        ..setup
    };
    let chunks = schedule.schedule().share_chunks() as usize;
    let counts = [
        rng.usize(1..20),
        32 * chunks,
        rng.usize(20..400),
        rng.usize(400..6000),
    ];
    let cases = counts.map(|count| Case {
        values: rng.choice([Values::Whole, Values::Inexact]).unwrap(),
        ..case_for(schedule, count).varied(rng)
    });
    (setup, cases.to_vec())
}

/// The case with another type and operator. Only named collectives define an average.
fn with_any_arithmetic(case: Case, rng: &mut Rng) -> Case {
    let ops = match case.collective {
        Collective::Custom => &Op::ALL[..4],
        named if named.has_operator() => &Op::ALL[..],
        _ => return case,
    };
    Case {
        data_type: rng.choice(DataType::ALL).unwrap(),
        op: *rng.choice(ops).unwrap(),
        values: Values::Inexact,
        ..case
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn they_are_right_on_every_protocol_and_literally(recipe in recipes()) {
        let (schedule, mut rng) = (generate(recipe), Rng::with_seed(recipe.3));
        let mut rows = Vec::new();
        for setup in all_modes(&schedule.schedule().name, &schedule) {
            check_payload(&setup, &schedule).unwrap();
            let (setup, mut cases) = varied_row(setup, &schedule, &mut rng);
            cases.push(with_any_arithmetic(cases[2], &mut rng));
            rows.push((setup, cases));
        }
        run_matrix(Backend::Host, &rows);
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_mutant_is_refused_or_still_right(recipe in recipes(), damage: u64) {
        let mut rng = Rng::with_seed(damage);
        let mut mutant = generate(recipe).schedule().clone();
        for _ in 0..rng.u8(1..=2) {
            random::mutate(&mut mutant, &mut rng);
        }
        let Ok(mutant) = verify(mutant).map(Arc::new) else { return Ok(()) };
        // A custom schedule may put unwritten scratch into its output, and then any output is right.
        if mutant.dataflow().values.iter().all(|value| value.origin != Origin::Undefined) {
            let setup = rng.choice(all_modes("a mutant", &mutant)).unwrap();
            run_matrix(Backend::Host, &[varied_row(setup, &mutant, &mut rng)]);
        }
    }
}

/// Few enough for each to have kernels of its own. Those that only move data share theirs.
fn a_fixed_sample_is_right(backend: Backend) {
    let mut rng = Rng::with_seed(1);
    let collectives = Collective::ALL.into_iter().chain([Collective::Custom; 2]);
    let mut rows = Vec::new();
    for (index, collective) in collectives.cycle().take(66).enumerate() {
        let schedule = generate((collective, rng.u32(2..=6), rng.u32(1..=6), rng.u64(..)));
        let modes = all_modes(&schedule.schedule().name, &schedule).into_iter();
        let chosen = if collective.has_operator() {
            1
        } else {
            Protocol::ALL.len()
        };
        for setup in modes.cycle().skip(index).take(chosen) {
            rows.push(varied_row(setup, &schedule, &mut rng));
        }
    }
    run_matrix(backend, &rows);
}
