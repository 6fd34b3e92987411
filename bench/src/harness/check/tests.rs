//! The check against results that are wrong on purpose.

use std::collections::HashSet;

use oxccl::DataType;
use oxccl::algorithms::Placement;

use super::*;
use crate::cli::OpName;
use crate::harness::machine::cpu::CpuMachine;

/// A machine that is ready for a call.
fn filled(case: &Case, seed: u64) -> (CpuMachine, Trial) {
    let mut machine = CpuMachine::new(case.ranks, case.bytes() + 1024).unwrap();
    let trial = Trial::new(case, None, seed);
    machine.fill(&trial);
    (machine, trial)
}

/// Runs an all-to-all, taking each share from `shift` bytes too far if it can.
fn exchange(machine: &mut CpuMachine, case: &Case, shift: usize) {
    let width = case.data_type.size();
    let inputs: Vec<_> = (0..case.ranks)
        .map(|rank| {
            machine
                .bytes(case.buffers(rank).0, case.input_len(), width)
                .to_vec()
        })
        .collect();
    for rank in 0..case.ranks {
        for (peer, input) in inputs.iter().enumerate() {
            let mut share = input[rank * case.count * width..][..case.count * width].to_vec();
            share.rotate_left(shift);
            let at = case.buffers(rank).1.plus(peer * case.count);
            machine.bytes(at, case.count, width).copy_from_slice(&share);
        }
    }
}

fn wrong(machine: &mut CpuMachine, trial: &Trial) -> usize {
    machine
        .compare(trial)
        .iter()
        .map(|difference| difference.wrong as usize)
        .sum()
}

#[test]
fn every_unwritten_output_element_is_wrong() {
    for data_type in DataType::ALL {
        for operator in OpName::ALL {
            let case = Case {
                data_type,
                operator,
                ..Case::example(Collective::AllReduce, 3, 500)
            };
            let (mut machine, trial) = filled(&case, 1);
            assert_eq!(wrong(&mut machine, &trial), 1500, "{data_type} {operator}");
        }
    }
}

#[test]
fn one_flipped_bit_is_found_and_located() {
    let case = Case::example(Collective::AllToAll, 3, 2 * PERIOD + 7);
    let (input, output) = case.buffers(2);
    for (at, place) in [
        (output.plus(50_000), "rank 2, output index 50000:"),
        (input.plus(17), "rank 2, input index 17:"),
        (
            output.plus(case.output_len()),
            "rank 2, beyond the buffer, output index 98307:",
        ),
    ] {
        let (mut machine, trial) = filled(&case, 1);
        exchange(&mut machine, &case, 0);
        assert_eq!(wrong(&mut machine, &trial), 0);

        let bytes = machine.bytes(at, 1, 4);
        let right = u32::from_le_bytes(bytes.try_into().unwrap());
        bytes[0] ^= 1;
        let [difference] = machine.compare(&trial)[..] else {
            panic!("expected one difference");
        };
        let text = trial.describe(&difference);
        assert_eq!(difference.wrong, 1);
        assert!(
            text.starts_with(&format!("{place} expected {right} ")),
            "{text}"
        );
        assert!(text.contains(&format!("actual {} ", right ^ 1)), "{text}");
    }
}

#[test]
fn misplaced_and_stale_data_is_wrong() {
    let case = Case::example(Collective::AllToAll, 2, 1 << 16).placed(Placement::InPlace);
    for shift in (2..18).map(|power| 1 << power) {
        let (mut machine, trial) = filled(&case, 1);
        exchange(&mut machine, &case, shift);
        assert_eq!(wrong(&mut machine, &trial), 4 << 16, "{shift}");
    }
    let (mut machine, trial) = filled(&case, 1);
    exchange(&mut machine, &case, 0);
    assert_eq!(wrong(&mut machine, &trial), 0);
    assert_eq!(
        wrong(&mut machine, &Trial::new(&case, None, 2)),
        2 * (case.output_len() + GUARD)
    );
}

#[test]
fn an_output_off_the_root_must_stay_untouched() {
    let case = Case::example(Collective::Gather, 2, 10);
    let (mut machine, trial) = filled(&case, 1);
    machine.bytes(case.buffers(0).1.plus(4), 1, 4)[0] ^= 1;
    let text = trial.describe(&machine.compare(&trial)[0]);
    assert!(text.starts_with("rank 0, unused output index 4:"), "{text}");
}

/// Reduces scaled inputs pairwise from rank `first`, rounding at each step as NCCL does.
fn reduce_as_tree(case: &Case, inputs: &[u64], first: usize) -> u64 {
    let combine = |operator, a, b| number::combine(case.data_type, operator, a, b);
    let scale = |rank| match case.operator {
        OpName::Avg => number::encode(case.data_type, 1.0 / case.ranks as f64),
        OpName::MulSum => number::multiplier(case.data_type, rank),
        _ => number::encode(case.data_type, 1.0),
    };
    let ranks = (first..case.ranks).chain(0..first).rev();
    let mut level: Vec<_> = ranks
        .map(|rank| combine(OpName::Prod, inputs[rank], scale(rank)))
        .collect();
    while level.len() > 1 {
        let pair = |pair: &[u64]| {
            pair.iter()
                .copied()
                .reduce(|a, b| combine(case.operator, a, b))
        };
        level = level.chunks(2).filter_map(pair).collect();
    }
    level[0]
}

#[test]
fn float_results_ignore_order_but_need_every_rank() {
    for data_type in DataType::ALL
        .into_iter()
        .filter(|data_type| data_type.is_float())
    {
        for (operator, ranks) in OpName::ALL
            .into_iter()
            .flat_map(|op| [2, 3, 7, 8, 32].map(|n| (op, n)))
        {
            let case = Case {
                data_type,
                operator,
                ..Case::example(Collective::AllReduce, ranks, 0)
            };
            let mut missed = HashSet::new();
            for index in 0..100 * ranks {
                let mut inputs: Vec<_> = (0..ranks)
                    .map(|rank| pattern::input(&case, 1, rank, index))
                    .collect();
                let result = number::reduce(data_type, operator, &inputs);
                let rank = index % ranks;
                assert!(
                    reduce_as_tree(&case, &inputs, rank).abs_diff(result)
                        <= pattern::tolerance(&case),
                    "{case:?} {inputs:x?}"
                );

                inputs[rank] = pattern::input(&case, 2, rank, index);
                if number::reduce(data_type, operator, &inputs).abs_diff(result)
                    > pattern::tolerance(&case)
                {
                    missed.insert(rank);
                }
            }
            assert_eq!(missed.len(), ranks, "{case:?}");
        }
    }
}

#[test]
fn integers_wrap_and_average_toward_zero() {
    let reduce =
        |data_type, operator, inputs: [u64; 2]| number::reduce(data_type, operator, &inputs);
    assert_eq!(reduce(DataType::U8, OpName::Avg, [200, 100]), 22);
    assert_eq!(reduce(DataType::I8, OpName::Avg, [0xfc, 1]), 0xff);
    assert_eq!(reduce(DataType::I8, OpName::Max, [0xfc, 1]), 1);
    assert_eq!(reduce(DataType::U8, OpName::Max, [0xfc, 1]), 0xfc);
    assert_eq!(reduce(DataType::U64, OpName::Prod, [u64::MAX, u64::MAX]), 1);
    assert_eq!(reduce(DataType::I32, OpName::MulSum, [5, 7]), 19);
}
