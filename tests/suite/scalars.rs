//! Premultiplied sums whose scalars are in the backend's memory.

use oxccl::algorithms::Algorithm;
use oxccl::{Call, Collective, DataType, Error, Protocol, ReduceOp};
use oxccl_tests::{Arena, Backend, Case, Op, Setup, Source, Team, Values, Work};

on_both_backends!(a_scalar_is_read_after_the_call_before);

fn a_scalar_is_read_after_the_call_before(backend: Backend) {
    const RANKS: usize = 3;
    const ROOM: usize = 64;
    let types = [DataType::F16, DataType::F64, DataType::I8, DataType::F32];
    for (protocol, data_type) in Protocol::ALL.into_iter().zip(types) {
        let setup = Setup::new(RANKS, Source::BuiltIn(Algorithm::AllPairs), Some(protocol));
        let case = Case {
            data_type,
            op: Op::PreMulSum,
            values: Values::Inexact,
            ..Case::new(Collective::AllReduce, 3001)
        };
        let trials = [case.trial(&setup, 1)];
        let mut team = Team::new(backend, &setup);
        let address = team.load(&trials)[0];
        // Each rank's scalar gets to its place only by an all-gather just before the sum.
        let mut scalars = Arena::new(backend, 2 * RANKS * ROOM);
        let mut calls = Vec::new();
        for rank in 0..RANKS {
            let [Work::Call(sum)] = trials[0].work(rank, address)[..] else {
                panic!("a case is one call");
            };
            let ReduceOp::PreMulSum(scalar) = sum.op else {
                panic!("the case has a scalar");
            };
            let mut bytes = [0; 2 * ROOM];
            bytes[..8].copy_from_slice(&scalar.bits().to_le_bytes());
            scalars.write(2 * rank * ROOM, &bytes);
            let input = scalars.address(2 * rank * ROOM, bytes.len());
            let gather = Call {
                collective: Collective::AllGather,
                input,
                output: input + ROOM as u64,
                count: 1,
                ..sum
            };
            let op = ReduceOp::PreMulSumAt(gather.output + (rank * data_type.size()) as u64);
            calls.push([gather, Call { op, ..sum }]);
        }
        for call in calls[0] {
            team.ranks[0].prepare(&call).unwrap();
        }
        for step in 0..2 {
            for (rank, calls) in calls.iter().enumerate() {
                // SAFETY: the trial and the scalars outlive the wait below, and streams last.
                unsafe { team.ranks[rank].enqueue(&calls[step], backend.stream(rank)) }.unwrap();
            }
        }
        team.finish().unwrap();
        assert_eq!(team.check(&trials), Ok(()));
    }
}

#[test]
fn a_scalar_in_memory_goes_with_a_given_one_and_not_with_a_plain_sum() {
    let sum_with = |other: Op| {
        // Rank 0's value, rank 1's, and rank 0's scalar.
        let mut memory = [3i32, 10, 5];
        let start = memory.as_mut_ptr() as u64;
        let mut team = Team::new(Backend::Host, &Setup::new(2, Source::Any, None));
        let ops = [
            ReduceOp::PreMulSumAt(start + 8),
            other.of_rank(DataType::I32, 1),
        ];
        for ((rank, op), address) in team.ranks.iter_mut().zip(ops).zip([start, start + 4]) {
            let call = Call {
                input: address,
                output: address,
                data_type: DataType::I32,
                op,
                ..Case::new(Collective::AllReduce, 1).call(0)
            };
            // SAFETY: the memory outlives the team.
            unsafe { rank.enqueue(&call, std::ptr::null_mut()) }?;
        }
        team.finish().map(|()| memory)
    };
    // Rank 1's own scalar is -1.
    assert_eq!(sum_with(Op::PreMulSum).unwrap(), [5, 5, 5]);
    let error = sum_with(Op::Sum).unwrap_err();
    assert!(matches!(error, Error::Mismatch { .. }), "{error}");
    assert!(error.to_string().contains("premultiplied sum"), "{error}");
}
