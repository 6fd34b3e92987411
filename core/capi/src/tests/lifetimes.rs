//! Splitting, shrinking and teardown, within one process and between several.

use std::ptr::null;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use oxccl_tests::{
    Place, await_failure, check_cycles, in_processes, largest_of_all, local_settings,
    pass_in_processes,
};

use super::*;
use crate::abi::error::{INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR};
use crate::exports::calls::{ncclRecv, ncclSend};
use crate::exports::create::{ncclCommShrink, ncclCommSplit};
use crate::exports::end::{ncclCommAbort, ncclCommRevoke};
use crate::exports::memory::ncclCommRegister;
use crate::exports::operators::ncclRedOpCreatePreMulSum;

on_each_backend!(
    one_thread_splits_twice_in_a_group,
    a_shrink_leaves_a_rank_that_never_calls_behind,
    an_abort_from_another_thread_ends_a_wait,
    an_abort_from_another_thread_ends_a_destroy,
    a_destroy_does_not_wait_for_another_communicator,
);

/// What `wait` gives while another thread waits until `comm` is busy, and then calls `interrupt`.
fn interrupted(comm: Comm, wait: impl FnOnce() -> Code, interrupt: impl FnOnce() + Send) -> Code {
    thread::scope(|scope| {
        scope.spawn(|| {
            while !comm.is_busy() {
                thread::sleep(Duration::from_millis(1));
            }
            interrupt();
        });
        wait()
    })
}

unsafe fn one_thread_splits_twice_in_a_group(backend: Backend) {
    let parents = backend.comms(4);
    let (mut first, mut second) = ([parents[0]; 4], [parents[0]; 4]);
    ok(group(|| {
        for (rank, (colour, key)) in [(7, 5), (-1, 0), (7, -1), (0, 0)].into_iter().enumerate() {
            let (parent, half) = (parents[rank], rank as c_int / 2);
            ok(ncclCommSplit(parent, colour, key, &mut first[rank], null()));
            ok(ncclCommSplit(parent, half, 0, &mut second[rank], null()));
        }
    }));
    destroy(&parents);
    assert!(first[1] == Comm::NULL);
    for part in [
        &[first[2], first[0]],
        &first[3..],
        &second[..2],
        &second[2..],
    ] {
        backend.check(part);
    }
    destroy(&[first, second].concat());
}

unsafe fn a_shrink_leaves_a_rank_that_never_calls_behind(backend: Backend) {
    let (parents, buffers) = (backend.comms(3), backend.inputs(3, 8));
    let mut children = [Comm::NULL; 2];
    let own = ncclCommShrink(parents[1], &1, 1, &mut children[0], null(), 0);
    assert_eq!(own, INVALID_ARGUMENT);
    for rank in [0, 2] {
        backend.sum(rank, &buffers, &parents);
    }
    ok(group(|| {
        for (child, rank) in children.iter_mut().zip([0, 2]) {
            ok(ncclCommShrink(parents[rank], &1, 1, child, null(), 1));
        }
    }));
    assert_eq!(
        [0, 1].map(|rank| async_error(parents[rank])),
        [SUCCESS, REMOTE_ERROR]
    );
    ok(ncclCommFinalize(parents[0]));
    backend.check(&children);
    destroy(&[&parents, &children[..]].concat());
}

unsafe fn an_abort_from_another_thread_ends_a_wait(backend: Backend) {
    let (comms, buffer) = (backend.comms(2), backend.buffer(&[1.0; 8]));
    ok(sum_in_place(buffer, comms[0], backend.stream(0)));
    let comm = comms[0];
    let abort = || {
        assert_eq!(async_error(comm), SUCCESS);
        ok(group(|| ok(ncclCommAbort(comm))));
    };
    let code = interrupted(comm, || ncclCommFinalize(comm), abort);
    assert_eq!(code, REMOTE_ERROR);
    assert_eq!(sum_in_place(buffer, comm, backend.stream(0)), INVALID_USAGE);
    assert_eq!(async_error(comms[1]), REMOTE_ERROR);
    ok(ncclCommAbort(comms[1]));
}

unsafe fn an_abort_from_another_thread_ends_a_destroy(backend: Backend) {
    let (comms, buffers) = (backend.comms(2), backend.inputs(2, 8));
    // Both receive first, so both wait although no call is missing.
    for (rank, &comm) in comms.iter().enumerate() {
        let (buffer, peer) = (buffers[rank].address, 1 - rank as c_int);
        let stream = backend.stream(rank);
        ok(ncclRecv(buffer, 8, FLOAT, peer, comm, stream));
        ok(ncclSend(buffer, 8, FLOAT, peer, comm, stream));
    }
    destroy(&comms[..1]);
    let last = comms[1];
    let code = interrupted(last, || ncclCommDestroy(last), || ok(ncclCommAbort(last)));
    assert_eq!(code, REMOTE_ERROR);
}

unsafe fn a_destroy_does_not_wait_for_another_communicator(backend: Backend) {
    let (idle, busy, buffers) = (backend.comms(2), backend.comms(2), backend.inputs(2, 8));
    backend.sum(0, &buffers, &busy);
    destroy(&idle);
    backend.sum(1, &buffers, &busy);
    finalize(&busy);
    assert_eq!(buffers[0].values(), [3.0; 8]);
    destroy(&busy);
}

#[test]
fn a_thousand_communicators_leave_nothing_behind() {
    let buffer = Backend::Cpu.buffer(&[0.0; 8]);
    check_cycles(|seed| {
        let (parents, mut children) = (Backend::Cpu.comms(2), [Comm::NULL; 2]);
        let (scalar, mut op, mut handle) = (buffer.address as *const _, 0, 0);
        // SAFETY: the buffer is never freed, and the other pointers are to locals.
        unsafe {
            ok(group(|| {
                ok(ncclCommSplit(parents[0], 0, 0, &mut children[0], null()));
                ok(ncclCommSplit(parents[1], -1, 0, &mut children[1], null()));
            }));
            // Both are left for the communicator's end.
            ok(ncclRedOpCreatePreMulSum(
                &mut op, scalar, FLOAT, 1, parents[0],
            ));
            ok(ncclCommRegister(parents[0], buffer.address, 4, &mut handle));
        }
        ok(group(|| ok(sum_in_place(buffer, children[0], null_mut()))));
        finalize(&children);
        destroy(&children);
        match seed % 2 {
            0 => destroy(&parents),
            _ => parents.iter().for_each(|&comm| ok(ncclCommAbort(comm))),
        }
    });
}

#[test]
fn a_handle_that_has_ended_never_stands_for_a_later_rank() {
    let (stale, buffer) = (Backend::Cpu.comms(1), Backend::Cpu.buffer(&[1.0]));
    destroy(&stale);
    let (stale, later) = (stale[0], Backend::Cpu.comms(1));
    let sum = || sum_in_place(buffer, stale, null_mut());
    assert_eq!([sum(), group(|| _ = sum())], [INVALID_USAGE; 2]);
    assert_eq!(ncclCommFinalize(stale), INVALID_USAGE);
    ok(ncclCommDestroy(stale));
    ok(ncclCommAbort(stale));
    Backend::Cpu.check(&later);
    destroy(&later);
}

/// What all ranks' numbers, each plus one, add up to.
fn total(comm: Comm) -> Result<f32, Code> {
    let buffer = Backend::Cpu.buffer(&[rank_and_count(comm).0 as f32 + 1.0]);
    match (
        sum_in_place(buffer, comm, null_mut()),
        ncclCommFinalize(comm),
    ) {
        (SUCCESS, SUCCESS) => Ok(buffer.values()[0]),
        (first, second) => Err(first.max(second)),
    }
}

#[test]
fn processes_shrink_away_from_dead_ones() {
    let failed = in_processes(5, 1, |mut place| {
        let (parent, mut child) = (adopt(place.join(&local_settings()).unwrap()), Comm::NULL);
        let _ = total(parent);
        if place.rank < 2 {
            // In the bootstrap's tree, all other ranks are connected through these two.
            std::process::exit(3);
        }
        assert_eq!(total(parent), Err(REMOTE_ERROR));
        // SAFETY: the pointers are to locals.
        ok(unsafe { ncclCommShrink(parent, [1, 0].as_ptr(), 2, &mut child, null(), 1) });
        destroy(&[parent]);
        assert_eq!(
            (rank_and_count(child), total(child)),
            ((place.rank - 2, 3), Ok(6.0))
        );
        destroy(&[child]);
    });
    assert_eq!(
        failed.iter().map(|(rank, _)| *rank).collect::<Vec<_>>(),
        [0, 1]
    );
}

#[test]
fn processes_split_a_revoked_communicator() {
    pass_in_processes(3, 1, |mut place| {
        let (parent, mut child) = (adopt(place.join(&local_settings()).unwrap()), Comm::NULL);
        ok(ncclCommRevoke(parent, 0));
        // SAFETY: the pointer is to a local.
        ok(unsafe { ncclCommSplit(parent, 0, 0, &mut child, null()) });
        assert_eq!(
            (rank_and_count(child), total(child)),
            ((place.rank, 3), Ok(6.0))
        );
        destroy(&[parent, child]);
    });
}

#[test]
fn a_process_that_is_done_may_abort_or_just_exit() {
    let failed = in_processes(3, 2, |mut place| {
        let [comm, witness] = [(); 2].map(|()| place.join(&local_settings()).unwrap());
        let comm = adopt(comm);
        assert_eq!(total(comm), Ok(6.0));
        match place.rank {
            0 => std::process::exit(0),
            1 => ok(ncclCommAbort(comm)),
            _ => {
                // It has no exit handler, so it tells when rank 0 has gone.
                while witness.status().is_ok() {
                    thread::sleep(Duration::from_millis(5));
                }
                thread::sleep(Duration::from_millis(200));
                assert_eq!(async_error(comm), SUCCESS);
                finalize(&[comm]);
            }
        }
    });
    assert!(
        matches!(failed[..], [(0, status)] if status.success()),
        "{failed:?}"
    );
}

/// Ends rank 0's process without its exit handler, once both ranks are here.
fn end_rank_0(place: &mut Place) {
    let mut barrier = place.join(&local_settings()).unwrap();
    let _ = largest_of_all(&mut barrier, [0]);
    if place.rank == 0 {
        std::process::exit(1);
    }
}

/// PyTorch's watchdog ends the job at any error, even while its rank only finishes the last barrier.
#[test]
fn a_peer_that_ends_without_a_word_is_an_error_only_from_the_next_call_on() {
    let failed = in_processes(2, 2, |mut place| {
        let comm = adopt(place.join(&local_settings()).unwrap());
        assert_eq!(total(comm), Ok(3.0));
        end_rank_0(&mut place);
        assert!(comm.with(|rank| Ok(await_failure(rank))).is_ok());
        assert_eq!(async_error(comm), SUCCESS);
        finalize(&[comm]);
        assert_eq!(total(comm), Err(REMOTE_ERROR));
        destroy(&[comm]);
    });
    assert!(matches!(failed[..], [(0, _)]), "{failed:?}");
}

#[test]
fn a_call_that_waits_for_a_lost_peer_is_an_error_unasked() {
    let failed = in_processes(2, 3, |mut place| {
        let [comm, other] = [(); 2].map(|()| adopt(place.join(&local_settings()).unwrap()));
        let (buffer, stream) = (Backend::Cpu.buffer(&[1.0; 8]), Backend::Cpu.stream(0));
        if place.rank == 1 {
            ok(sum_in_place(buffer, comm, stream));
            ok(sum_in_place(Backend::Cpu.buffer(&[1.0]), other, stream));
        }
        end_rank_0(&mut place);
        let is_reported = (0..6000).any(|_| {
            thread::sleep(Duration::from_millis(5));
            async_error(comm) == REMOTE_ERROR
        });
        assert!(is_reported);
        assert_eq!(
            [ncclCommFinalize(comm), ncclCommDestroy(other)],
            [REMOTE_ERROR; 2]
        );
    });
    assert!(matches!(failed[..], [(0, _)]), "{failed:?}");
}

/// What rank 0 calls from an exit handler.
static AT_EXIT: OnceLock<Comm> = OnceLock::new();

#[test]
fn a_call_fails_once_the_process_that_has_exited_can_no_longer_make_it() {
    extern "C" fn call_late() {
        // The peer has long heard of the exit by then.
        thread::sleep(Duration::from_secs(4));
        let _ = total(*AT_EXIT.get().unwrap());
    }
    let failed = in_processes(2, 1, |mut place| {
        if place.rank == 0 {
            // SAFETY: the handler is a plain function. It runs after the library's, which comes later.
            unsafe { atexit(call_late) };
        }
        let comm = *AT_EXIT.get_or_init(|| adopt(place.join(&local_settings()).unwrap()));
        if place.rank == 0 {
            std::process::exit(0);
        }
        assert_eq!(total(comm), Ok(3.0));
        assert_eq!(total(comm), Err(REMOTE_ERROR));
        let error = comm
            .with(|rank| Ok(await_failure(rank)))
            .ok()
            .unwrap()
            .to_string();
        assert!(
            error.starts_with("rank 0 is at fault: it has exited"),
            "{error}"
        );
    });
    assert!(
        matches!(failed[..], [(0, status)] if status.success()),
        "{failed:?}"
    );
}

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> c_int;
    fn fork() -> c_int;
    fn waitpid(process: c_int, status: *mut c_int, options: c_int) -> c_int;
}

/// A forked child destroys its copies, as its destructors would when it exits.
#[test]
fn a_forked_child_that_ends_its_copy_of_a_rank_harms_nobody() {
    pass_in_processes(2, 1, |mut place| {
        let comm = adopt(place.join(&local_settings()).unwrap());
        for end in [ncclCommAbort, ncclCommDestroy, ncclCommFinalize] {
            assert_eq!(total(comm), Ok(3.0));
            let mut status = -1;
            // SAFETY: no other thread is in a call, and the pointer is to a local.
            unsafe {
                match fork() {
                    0 => std::process::exit(end(comm)),
                    child => waitpid(child, &mut status, 0),
                }
            };
            assert_eq!(status, 0);
        }
        assert_eq!(total(comm), Ok(3.0));
        destroy(&[comm]);
    });
}

/// Waits in a split or shrink for a rank that never calls, until another thread aborts.
fn abort_a_lone_creation(comm: Comm, shrinks: bool) {
    let mut child = Comm::NULL;
    // SAFETY: the pointers are to locals.
    let create = || unsafe {
        match shrinks {
            true => ncclCommShrink(comm, &2, 1, &mut child, null(), 0),
            false => ncclCommSplit(comm, 0, 0, &mut child, null()),
        }
    };
    let code = interrupted(comm, create, || ok(ncclCommAbort(comm)));
    // At the deadline it would be a system error.
    assert_eq!(code, REMOTE_ERROR);
}

#[test]
fn an_abort_ends_a_split_or_shrink() {
    pass_in_processes(3, 3, |mut place| {
        let [first, second, mut all] = [(); 3].map(|()| place.join(&local_settings()).unwrap());
        for (comm, shrinks) in [(adopt(first), false), (adopt(second), true)] {
            if place.rank == 0 {
                abort_a_lone_creation(comm, shrinks);
                abort_a_lone_creation(Backend::Cpu.comms(3)[0], shrinks);
            }
        }
        oxccl_tests::largest_of_all(&mut all, [0]).unwrap();
    });
}
