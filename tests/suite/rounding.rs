//! Where narrow floats round, bit for bit, on calls that are long enough for every loop of the kernels.

use oxccl::algorithms::Algorithm;
use oxccl::{Collective, DataType, Protocol};
use oxccl_tests::{Backend, Case, Op, Setup, Source, Values, run_matrix};

on_both_backends!(
    long_reductions_round_where_the_steps_say,
    a_literal_run_rounds_at_each_step
);

/// An all-reduce on one block. Its length leaves a ragged tail.
fn row(
    algorithm: Algorithm,
    ranks: usize,
    protocol: Protocol,
    (data_type, op): (DataType, Op),
) -> (Setup, Vec<Case>) {
    let setup = Setup {
        blocks: Some(1),
        ..Setup::new(ranks, Source::BuiltIn(algorithm), Some(protocol))
    };
    let case = Case {
        data_type,
        op,
        values: Values::Extreme,
        ..Case::new(Collective::AllReduce, 150_001 / data_type.size())
    };
    (setup, vec![case])
}

fn long_reductions_round_where_the_steps_say(backend: Backend) {
    use Algorithm::{AllPairs, OneShot, Ring, Tree};
    use DataType::{Bf16, F8E4M3, F8E5M2, F16, F32, I32};
    let reductions = [
        (AllPairs, 8, (Bf16, Op::Sum)),
        (AllPairs, 3, (F16, Op::Avg)),
        (AllPairs, 2, (Bf16, Op::Avg)),
        (OneShot, 7, (F16, Op::Sum)),
        (Ring, 3, (F16, Op::Avg)),
        (Tree, 7, (Bf16, Op::Avg)),
        (AllPairs, 4, (F8E4M3, Op::Avg)),
        (Ring, 3, (F8E5M2, Op::Sum)),
        (AllPairs, 3, (Bf16, Op::PreMulSum)),
        (AllPairs, 4, (F16, Op::Prod)),
        (OneShot, 3, (Bf16, Op::Max)),
        (AllPairs, 3, (F32, Op::Avg)),
        (AllPairs, 4, (I32, Op::Avg)),
    ];
    let mut rows = Vec::new();
    for (index, (algorithm, ranks, arithmetic)) in reductions.into_iter().enumerate() {
        // Each kernel costs a compilation, so on a GPU only the first two meet every protocol.
        let count = if backend == Backend::Host || index < 2 {
            4
        } else {
            1
        };
        let protocols = Protocol::ALL.into_iter().cycle().skip(index).take(count);
        rows.extend(protocols.map(|protocol| row(algorithm, ranks, protocol, arithmetic)));
    }
    run_matrix(backend, &rows);
}

fn a_literal_run_rounds_at_each_step(backend: Backend) {
    let rows = [(DataType::Bf16, Op::Sum), (DataType::F16, Op::Avg)].map(|arithmetic| {
        let (setup, cases) = row(Algorithm::AllPairs, 3, Protocol::Simple, arithmetic);
        (
            Setup {
                literal: true,
                ..setup
            },
            cases,
        )
    });
    run_matrix(backend, &rows);
}

#[test]
fn a_sum_of_over_32_terms_rounds_after_each_task() {
    let rows = [Protocol::Simple, Protocol::Direct].map(|protocol| {
        let (setup, cases) = row(Algorithm::AllPairs, 35, protocol, (DataType::Bf16, Op::Avg));
        (
            setup,
            vec![Case {
                count: 1001,
                values: Values::Inexact,
                ..cases[0]
            }],
        )
    });
    run_matrix(Backend::Host, &rows);
}
