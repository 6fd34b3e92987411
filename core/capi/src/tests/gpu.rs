//! What needs the driver: making ranks, memory, and streams that come and go.

use std::ptr::null;
use std::thread::sleep;
use std::time::Duration;

use super::*;
use crate::exports::create::*;
use crate::exports::end::{ncclCommAbort, ncclCommRevoke};
use crate::exports::memory::*;

const BACKEND: Backend = Backend::Gpu;

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        mod run {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                // SAFETY: buffers and streams outlive their calls.
                unsafe { super::$test() }
            })*
        }
    };
}

tests!(
    each_way_to_make_ranks_leaves_the_context_alone,
    calls_keep_their_order_after_their_stream_is_destroyed,
    a_graph_outlives_the_streams_that_captured_it,
    a_graph_can_be_launched_after_an_abort_and_frees_its_rank,
    an_abort_releases_only_its_own_ranks_call,
    a_revoke_does_not_wait_for_another_communicators_failed_call,
    allocated_and_registered_memory_serves_calls,
);

unsafe fn unique_id() -> Id {
    let mut id = Id([0; 128]);
    ok(ncclGetUniqueId(&mut id));
    id
}

unsafe fn capture(stream: CUstream, calls: impl FnOnce()) -> sys::CUgraph {
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    result::stream::begin_capture(stream, mode).unwrap();
    calls();
    result::stream::end_capture(stream).unwrap()
}

unsafe fn each_way_to_make_ranks_leaves_the_context_alone() {
    let [mut all, mut grouped, mut scalable] = [[Comm::NULL; 3]; 3];
    ok(ncclCommInitAll(all.as_mut_ptr(), 3, [0; 3].as_ptr()));
    let (id, ids) = (unique_id(), [unique_id(), unique_id()]);
    ok(group(|| {
        for rank in [2, 0, 1] {
            let number = rank as c_int;
            ok(ncclCommInitRank(&mut grouped[rank], 3, id, number));
            ok(ncclCommInitRankScalable(
                &mut scalable[rank],
                3,
                number,
                2,
                ids.as_ptr(),
                null(),
            ));
        }
    }));
    for comms in [all, grouped, scalable] {
        BACKEND.check(&comms);
        destroy(&comms);
    }
    assert_eq!(result::ctx::get_current(), Ok(None));
}

unsafe fn calls_keep_their_order_after_their_stream_is_destroyed() {
    let (comms, buffers) = (BACKEND.comms(2), BACKEND.inputs(2, 8));
    BACKEND.check(&comms);
    // Rank 0's calls all wait for rank 1. A new stream often gets the handle of the one before.
    for _ in 0..4 {
        let stream = new_stream();
        ok(sum_in_place(buffers[0], comms[0], stream));
        result::stream::destroy(stream).unwrap();
    }
    (0..4).for_each(|_| BACKEND.sum(1, &buffers, &comms));
    finalize(&comms);
    assert_all_hold(&buffers, &[24.0; 8]);
    destroy(&comms);
}

unsafe fn a_graph_outlives_the_streams_that_captured_it() {
    let (comms, buffers, _current) = (BACKEND.comms(2), BACKEND.inputs(2, 8), enter_gpu());
    let graphs = [0, 1].map(|rank| {
        let stream = new_stream();
        let graph = capture(stream, || {
            (0..2).for_each(|_| ok(sum_in_place(buffers[rank], comms[rank], stream)));
        });
        result::stream::destroy(stream).unwrap();
        let graph = result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0)).unwrap();
        result::graph::upload(graph, BACKEND.stream(rank)).unwrap();
        graph
    });
    for (rank, graph) in graphs.into_iter().enumerate() {
        result::graph::launch(graph, BACKEND.stream(rank)).unwrap();
        BACKEND.sum(rank, &buffers, &comms);
    }
    finalize(&comms);
    assert_all_hold(&buffers, &[12.0; 8]);
    destroy(&comms);
}

unsafe fn a_graph_can_be_launched_after_an_abort_and_frees_its_rank() {
    let (comms, buffer, _current) = (BACKEND.comms(2), BACKEND.buffer(&[1.0; 8]), enter_gpu());
    let stream = BACKEND.stream(0);
    let graph = capture(stream, || ok(sum_in_place(buffer, comms[0], stream)));
    let executable = result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0)).unwrap();
    result::graph::destroy(graph).unwrap();
    comms.iter().for_each(|&comm| ok(ncclCommAbort(comm)));
    for _ in 0..3 {
        result::graph::launch(executable, stream).unwrap();
        result::stream::synchronize(stream).unwrap();
    }
    let free = || result::mem_get_info().unwrap().0;
    let before = free();
    result::graph::exec_destroy(executable).unwrap();
    let comes_back = (0..500).any(|_| {
        sleep(Duration::from_millis(10));
        free() > before + (16 << 20)
    });
    assert!(comes_back);
}

unsafe fn an_abort_releases_only_its_own_ranks_call() {
    let (comms, buffers, _current) = (BACKEND.comms(3), BACKEND.inputs(3, 8), enter_gpu());
    (0..2).for_each(|rank| BACKEND.sum(rank, &buffers, &comms));
    ok(ncclCommAbort(comms[0]));
    result::stream::synchronize(BACKEND.stream(0)).unwrap();
    sleep(Duration::from_millis(500));
    assert_eq!(
        sys::cuStreamQuery(BACKEND.stream(1)),
        sys::CUresult::CUDA_ERROR_NOT_READY
    );
    comms[1..].iter().for_each(|&comm| ok(ncclCommAbort(comm)));
    result::stream::synchronize(BACKEND.stream(1)).unwrap();
}

unsafe fn a_revoke_does_not_wait_for_another_communicators_failed_call() {
    let (first, second, _current) = (BACKEND.comms(2), BACKEND.comms(2), enter_gpu());
    let (buffer, stream) = (BACKEND.buffer(&[1.0; 8]), BACKEND.stream(0));
    for comm in [first[0], second[0]] {
        ok(sum_in_place(buffer, comm, stream));
    }
    for comm in [second[0], first[0]] {
        ok(ncclCommRevoke(comm, 0));
    }
    result::stream::synchronize(stream).unwrap();
    destroy(&[first, second].concat());
}

unsafe fn allocated_and_registered_memory_serves_calls() {
    const COUNT: usize = 1 << 20;
    let (comms, _current) = (BACKEND.comms(2), enter_gpu());
    let held = [0, 1].map(|rank| {
        let (mut address, mut handle) = (0, 0);
        ok(ncclMemAlloc(&mut address, 4 * COUNT));
        ok(ncclCommRegister(
            comms[rank],
            address,
            4 * COUNT,
            &mut handle,
        ));
        result::memcpy_htod_sync(address as u64, &vec![1.5f32; COUNT]).unwrap();
        (address, handle)
    });
    result::ctx::synchronize().unwrap();
    for (rank, (address, _)) in held.into_iter().enumerate() {
        let buffer = Buffer {
            address,
            count: COUNT,
        };
        ok(sum_in_place(buffer, comms[rank], BACKEND.stream(rank)));
    }
    finalize(&comms);
    for (&comm, (address, handle)) in comms.iter().zip(held) {
        let mut values = vec![0f32; COUNT];
        result::memcpy_dtoh_sync(&mut values, address as u64).unwrap();
        assert!(values.iter().all(|&value| value == 3.0));
        ok(ncclCommDeregister(comm, handle));
        ok(ncclMemFree(address));
        assert_ne!(ncclMemFree(address), SUCCESS);
    }
    destroy(&comms);
}
