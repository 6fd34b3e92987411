//! The verdicts on changed samples, against what happens when they run.

use std::collections::BTreeMap;

use fastrand::Rng;
use oxccl_algorithms::{Rank, Verdict};

use super::sketch::{Op, Sketch};
use super::{load, machine, samples};

const MUTANTS: u64 = 1100;

/// The first fault in so many runs, at sizes with every remainder and up to four rounds.
fn fault(sketch: &Sketch, runs: usize, rng: &mut Rng) -> Option<String> {
    (0..runs).find_map(|run| machine::run(sketch, 1 + run % 7, rng))
}

fn mutate(sketch: &mut Sketch, rng: &mut Rng) {
    match rng.u32(..24) {
        0 => sketch.is_double ^= true,
        1 => sketch.semaphores[rng.usize(..2)] += 1,
        // One GPU alone.
        2..9 => mutate_gpu(rng.choice(&mut sketch.ops).unwrap(), rng),
        // The same change everywhere tends to keep the counts in balance.
        _ => {
            let seed = rng.u64(..);
            sketch
                .ops
                .iter_mut()
                .for_each(|gpu| mutate_gpu(gpu, &mut Rng::with_seed(seed)));
        }
    }
}

fn mutate_gpu(blocks: &mut [Vec<Op>], rng: &mut Rng) {
    let [block, other] = [0; 2].map(|_| rng.usize(..blocks.len()));
    let mut ops = &mut blocks[block];
    if let Some(pipeline) = ops
        .iter()
        .position(|op| !op.inner.is_empty())
        .filter(|_| rng.bool())
    {
        ops = &mut ops[pipeline].inner;
    }
    let Some(at) = rng.choice(0..ops.len()) else {
        return;
    };
    match rng.u32(..10) {
        0 | 1 => drop(ops.remove(at)),
        2 | 3 => ops.swap(at, at.saturating_sub(1)),
        4 => ops.insert(rng.usize(..=ops.len()), ops[at].clone()),
        5 => {
            let op = ops.remove(at);
            blocks[other].insert(rng.usize(..=blocks[other].len()), op);
        }
        _ => mutate_op(&mut ops[at], rng),
    }
}

fn mutate_op(op: &mut Op, rng: &mut Rng) {
    let twins = [
        ("signal", "rlxsignal"),
        ("wait", "rlxwait"),
        ("pws", "pwsf"),
    ];
    let mut twins = twins.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
    match (twins.find(|it| it.0 == op.name), op.name.as_str()) {
        (Some((_, twin)), _) if rng.bool() => op.name = twin.into(),
        (_, "pipeline") if rng.bool() => op.numbers[0].0 = 16 * rng.usize(1..4),
        (_, "pipeline") => op.numbers[1].0 += 1,
        (_, "barrier") => op.numbers[1].0 = rng.usize(1..4),
        (_, "sem_acquire" | "sem_release") => op.numbers[0].0 ^= 1,
        _ if !op.numbers.is_empty() && (op.sources.is_empty() || rng.bool()) => match rng.bool() {
            true => op.numbers.reverse(),
            false => op.numbers.iter_mut().for_each(|it| it.1 ^= 1),
        },
        _ if op.sources.is_empty() => {}
        _ if rng.bool() => {
            let slices = rng.usize(1..4);
            op.slice = (rng.usize(..slices), slices);
        }
        _ => {
            let operands = if rng.bool() {
                &mut op.sources
            } else {
                &mut op.destinations
            };
            rng.choice(operands).unwrap().index = rng.usize(..3);
        }
    }
}

#[test]
fn the_samples_are_ok_and_run_right() {
    for (index, sketch) in samples::all().iter().enumerate() {
        load(&sketch.json()).unwrap_or_else(|refusal| panic!("sample {index}:\n{refusal}"));
        assert_eq!(
            fault(sketch, 70, &mut Rng::with_seed(0)),
            None,
            "sample {index}"
        );
    }
}

/// A race may do no harm, as between two stores of one value, and a rare one can go unseen.
#[test]
fn no_mutant_that_is_ok_fails_and_most_others_do() {
    let samples = samples::all();
    let mutants = std::env::var("PROPTEST_CASES").map_or(MUTANTS, |it| it.parse().unwrap());
    // For each verdict, how many mutants have it, and how many of those failed in a run.
    let mut counts = BTreeMap::<String, (u32, u32)>::new();
    for seed in 0..mutants {
        let (mut sketch, mut rng) = (
            samples[seed as usize % samples.len()].clone(),
            Rng::with_seed(seed),
        );
        (0..rng.u32(1..4)).for_each(|_| mutate(&mut sketch, &mut rng));
        let (verdict, fault) = match load(&sketch.json()) {
            Ok(verified) if verified.root().is_some_and(|root| root != Rank(1)) => continue,
            Ok(_) => {
                assert_eq!(
                    fault(&sketch, 14, &mut rng),
                    None,
                    "seed {seed}: {sketch:?}"
                );
                ("ok".into(), None)
            }
            Err(refusal) if refusal.verdict() == Verdict::Malformed => {
                assert!(
                    !refusal.to_string().contains("limit"),
                    "seed {seed}: {refusal}"
                );
                continue;
            }
            Err(refusal) => {
                let fault = fault(&sketch, 70, &mut rng);
                let is_certain = refusal.verdict() == Verdict::WrongResult;
                assert!(fault.is_some() || !is_certain, "seed {seed}: {refusal}");

                (refusal.verdict().to_string(), fault)
            }
        };
        let count = counts.entry(verdict).or_default();
        *count = (count.0 + 1, count.1 + u32::from(fault.is_some()));
    }
    println!("{counts:?}");
    assert!(
        counts["ok"].0 > 100 && counts["wrong-result"].0 > 20,
        "{counts:?}"
    );
    for (verdict, percent) in [("race", 75), ("deadlock", 90)] {
        let (all, failed) = counts[verdict];
        assert!(all > 100 && failed * 100 >= all * percent, "{counts:?}");
    }
}
