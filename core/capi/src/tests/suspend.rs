//! Suspending, resuming and the statistics of memory.

use super::*;
use crate::abi::error::{INVALID_ARGUMENT, INVALID_USAGE};
use crate::exports::end::ncclCommAbort;
use crate::exports::memory::{ncclCommMemStats, ncclCommResume, ncclCommSuspend};

on_each_backend!(
    repeats_and_calls_meanwhile_are_invalid_usage,
    a_suspended_rank_can_be_destroyed_or_aborted,
);

/// The bytes that can be suspended, whether they are, those that cannot be, and all.
unsafe fn stats(comm: Comm) -> [u64; 4] {
    [0, 1, 2, 3].map(|stat| {
        let mut value = u64::MAX;
        ok(ncclCommMemStats(comm, stat, &mut value));
        value
    })
}

unsafe fn repeats_and_calls_meanwhile_are_invalid_usage(backend: Backend) {
    let (comms, buffer) = (backend.comms(3), backend.buffer(&[1.0; 8]));
    let suspend_all = || comms.iter().for_each(|&it| ok(ncclCommSuspend(it, 1)));
    let resume_all = || comms.iter().for_each(|&it| ok(ncclCommResume(it)));
    let sum = || sum_in_place(buffer, comms[0], backend.stream(0));
    backend.check(&comms);
    let [suspendable, 0, kept, total] = stats(comms[0]) else {
        panic!("it starts suspended");
    };
    assert_eq!(suspendable > kept, backend == Backend::Gpu);
    assert_eq!(suspendable + kept, total);
    for stat in [-1, 4] {
        assert_eq!(ncclCommMemStats(comms[0], stat, &mut 0), INVALID_ARGUMENT);
    }
    ok(ncclCommSuspend(comms[0], 0));
    assert_eq!(ncclCommResume(comms[0]), INVALID_USAGE);

    suspend_all();
    assert_eq!(stats(comms[0]), [suspendable, 1, kept, total]);
    assert_eq!(ncclCommSuspend(comms[0], 1), INVALID_USAGE);
    assert_eq!(sum(), INVALID_USAGE);
    assert_eq!(group(|| (0..2).for_each(|_| ok(sum()))), INVALID_USAGE);
    ok(async_error(comms[0]));
    ok(group(resume_all));
    backend.check(&comms);

    ok(group(suspend_all));
    resume_all();
    backend.check(&comms);
    assert_all_hold(&[buffer], &[1.0; 8]);
    destroy(&comms);
}

unsafe fn a_suspended_rank_can_be_destroyed_or_aborted(backend: Backend) {
    let comms = backend.comms(2);
    comms.iter().for_each(|&it| ok(ncclCommSuspend(it, 1)));
    finalize(&comms);
    ok(ncclCommAbort(comms[0]));
    ok(ncclCommDestroy(comms[1]));
    assert_eq!(ncclCommResume(comms[0]), INVALID_USAGE);
    assert_eq!(ncclCommSuspend(Comm::NULL, 1), INVALID_ARGUMENT);
}
