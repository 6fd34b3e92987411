//! Groups, created operators and loaded schedules.

use oxccl::Collective;
use oxccl::algorithms::{Algorithm, Request, xml};

use super::*;
use crate::abi::error::{INVALID_ARGUMENT, INVALID_USAGE};
use crate::exports::calls::*;
use crate::exports::groups::{SimInfo, ncclGroupSimulateEnd};
use crate::exports::operators::{ncclRedOpCreatePreMulSum, ncclRedOpDestroy};

on_each_backend!(
    nested_groups_span_communicators_and_streams,
    long_groups_are_made_in_turns,
    an_error_fails_its_whole_group_and_not_the_next,
    a_count_of_0_on_one_rank_does_not_pair_other_calls,
    created_operators_scale_each_rank_and_outlive_their_handle,
    grouped_and_custom_calls_run_loaded_schedules,
    a_simulated_group_is_timed_and_not_run,
);

unsafe fn nested_groups_span_communicators_and_streams(backend: Backend) {
    const RANKS: usize = 3;
    let (a, b) = (backend.comms(RANKS), backend.comms(RANKS));
    let [sums, own, passed, kept] = [(); 4].map(|()| backend.inputs(RANKS, 4));
    let gathered = backend.inputs(RANKS, 2 * RANKS);
    ok(group(|| {
        for rank in 0..RANKS {
            let (comm, [first, second, third]) = (
                a[rank],
                [0, 1, 2].map(|set| backend.stream(set * RANKS + rank)),
            );
            let [next, me, previous] =
                [1, 0, RANKS - 1].map(|step| ((rank + step) % RANKS) as c_int);
            let input = own[rank].address;
            // Rank 1 alone makes its collective before its transfers.
            let sum = || ok(sum_in_place(sums[rank], comm, first));
            (rank == 1).then(sum);
            ok(group(|| {
                ok(ncclRecv(
                    passed[rank].address,
                    4,
                    FLOAT,
                    previous,
                    comm,
                    first,
                ));
                ok(ncclAllGather(
                    input,
                    gathered[rank].address,
                    2,
                    FLOAT,
                    b[rank],
                    third,
                ));
                ok(ncclSend(0, 0, FLOAT, previous, comm, first));
                ok(ncclSend(input, 4, FLOAT, next, comm, second));
            }));
            ok(ncclRecv(0, 0, FLOAT, next, comm, second));
            ok(ncclRecv(kept[rank].address + 8, 2, FLOAT, me, comm, second));
            ok(ncclSend(own[0].address, 2, FLOAT, me, comm, first));
            (rank != 1).then(sum);
        }
        finalize(&a);
        assert_eq!(sums[0].values(), [1.0; 4], "nothing starts before the end");
    }));
    finalize(&b);
    backend.check(&a);
    for (rank, value) in [1.0, 2.0, 3.0].into_iter().enumerate() {
        assert_eq!(sums[rank].values(), [6.0; 4]);
        assert_eq!(gathered[rank].values(), [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]);
        assert_eq!(passed[(rank + 1) % RANKS].values(), [value; 4]);
        assert_eq!(kept[rank].values(), [value, value, 1.0, 1.0]);
    }
    destroy(&[a, b].concat());
}

unsafe fn long_groups_are_made_in_turns(backend: Backend) {
    const CALLS: usize = 600;
    let (comms, buffers) = (backend.comms(2), backend.inputs(2, CALLS));
    ok(group(|| {
        for (rank, &comm) in comms.iter().enumerate() {
            for element in 0..CALLS {
                let (address, count) = (buffers[rank].address + 4 * element, element % 3 % 2);
                ok(sum_in_place(
                    Buffer { address, count },
                    comm,
                    backend.stream(rank),
                ));
            }
        }
    }));
    finalize(&comms);
    assert_eq!(buffers[0].values(), [1.0, 3.0, 1.0].repeat(CALLS / 3));
    assert_eq!(buffers[1].values(), [2.0, 3.0, 2.0].repeat(CALLS / 3));
    destroy(&comms);
}

unsafe fn an_error_fails_its_whole_group_and_not_the_next(backend: Backend) {
    let (comms, buffers) = (backend.comms(2), backend.inputs(2, 4));
    let (address, stream) = (buffers[0].address, backend.stream(0));
    let faults: [&dyn Fn() -> Code; 3] = [
        &|| ncclSend(address, 1, FLOAT, 2, comms[0], stream),
        &|| ncclAllReduce(address, address, 1, FLOAT, 5, comms[0], stream),
        &|| ncclBcast(address, 1, FLOAT, 2, comms[1], stream),
    ];
    for fault in faults {
        let end = group(|| {
            (0..2).for_each(|rank| backend.sum(rank, &buffers, &comms));
            ok(group(|| _ = fault()));
        });
        assert_eq!(end, INVALID_ARGUMENT);
    }
    assert_eq!(ncclGroupEnd(), INVALID_USAGE);
    backend.check(&comms);
    assert_eq!(buffers[0].values(), [1.0; 4]);
    destroy(&comms);
}

unsafe fn a_count_of_0_on_one_rank_does_not_pair_other_calls(backend: Backend) {
    let (comms, buffers) = (backend.comms(2), backend.inputs(2, 4));
    let sum = |rank: usize, count| {
        let address = buffers[rank].address;
        sum_in_place(Buffer { address, count }, comms[rank], backend.stream(rank))
    };
    ok(group(|| {
        [4, 0].into_iter().for_each(|count| ok(sum(0, count)))
    }));
    [4, 0].into_iter().for_each(|count| ok(sum(1, count)));
    backend.check(&comms);

    ok(sum(0, 0));
    ok(sum(1, 4));
    assert_eq!(sum(0, 4), INVALID_USAGE);
    assert_eq!(ncclCommFinalize(comms[1]), INVALID_USAGE);
    assert_eq!(buffers[0].values(), [3.0; 4]);
    destroy(&comms);
}

unsafe fn created_operators_scale_each_rank_and_outlive_their_handle(backend: Backend) {
    let comms = backend.comms(2);
    // A device scalar is read when the call runs, and a host scalar at once.
    for (residence, expected) in [(0, 10.0 * 1.0 + 20.0 * 2.0), (1, 1.0 * 1.0 + 2.0 * 2.0)] {
        let (buffers, scalars) = (backend.inputs(2, 4), backend.inputs(2, 1));
        ok(group(|| {
            for (rank, &comm) in comms.iter().enumerate() {
                let (mut op, scalar) = (0, scalars[rank].address as *mut f32);
                ok(ncclRedOpCreatePreMulSum(
                    &mut op,
                    scalar.cast(),
                    FLOAT,
                    residence,
                    comm,
                ));
                let address = buffers[rank].address;
                ok(ncclAllReduce(
                    address,
                    address,
                    4,
                    FLOAT,
                    op,
                    comm,
                    backend.stream(rank),
                ));
                ok(ncclRedOpDestroy(op, comm));
                assert_eq!(ncclRedOpDestroy(op, comm), INVALID_ARGUMENT);
                *scalar *= 10.0;
            }
        }));
        finalize(&comms);
        assert_all_hold(&buffers, &[expected; 4]);
    }
    destroy(&comms);
}

unsafe fn grouped_and_custom_calls_run_loaded_schedules(backend: Backend) {
    let request = Request::new(Collective::AllReduce, 2);
    let ring = xml::write(&Algorithm::Ring.generate(&request).unwrap());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("ring.xml"), ring).unwrap();
    std::fs::write(
        folder.path().join("hand_over.xml"),
        include_str!("hand_over.xml"),
    )
    .unwrap();
    let only_loaded = [
        ("MSCCL_ALGO_DIR", folder.path().to_str().unwrap()),
        ("NCCL_ALGO", "MSCCL"),
    ];
    let comms = backend.comms_with(2, &only_loaded);
    let [sums, inputs, outputs] = [(); 3].map(|()| backend.inputs(2, 64));
    ok(group(|| {
        for (rank, &comm) in comms.iter().enumerate() {
            let (from, to, stream) = (
                inputs[rank].address,
                outputs[rank].address,
                backend.stream(rank),
            );
            ok(sum_in_place(sums[rank], comm, stream));
            ok(ncclCustomCollective(
                from, to, 64, FLOAT, SUM, 0, comm, stream,
            ));
        }
    }));
    finalize(&comms);
    assert_all_hold(&sums, &[3.0; 64]);
    assert_eq!(outputs[1].values(), [1.0; 64]);
    let unserved = ncclBcast(sums[0].address, 1, FLOAT, 0, comms[0], backend.stream(0));
    assert_eq!(unserved, INVALID_USAGE);
    destroy(&comms);
}

unsafe fn a_simulated_group_is_timed_and_not_run(backend: Backend) {
    let (comms, buffer) = (backend.comms(2), backend.buffer(&[1.0; 1 << 16]));
    let [short, long] = [4, buffer.count].map(|count| {
        let mut info = SimInfo::default();
        ok(ncclGroupStart());
        ok(sum_in_place(
            Buffer { count, ..buffer },
            comms[0],
            backend.stream(0),
        ));
        ok(ncclGroupSimulateEnd(&mut info));
        info.microseconds
    });
    assert!(0.0 < short && short < long, "{short} {long}");
    backend.check(&comms);
    destroy(&comms);
}
