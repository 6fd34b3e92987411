//! Communicators that are made while the program polls.

use std::ptr::null;
use std::thread;
use std::time::Duration;

use oxccl::UniqueId;
use oxccl_tests::local_settings;

use super::*;
use crate::exports::create::ncclCommSplit;
use crate::exports::end::ncclCommAbort;
use crate::state::background;

on_each_backend!(
    one_thread_splits_all_ranks_without_a_group,
    an_abort_ends_a_split_that_a_rank_never_joins,
    an_abort_of_the_child_frees_the_parent_of_a_split,
    a_finalize_is_in_progress_until_the_calls_end,
);

fn stop_blocking(comm: Comm) {
    assert!(comm.with_metadata(|it| it.is_non_blocking = true).is_ok());
}

unsafe fn split(parent: Comm, colour: c_int) -> Comm {
    let mut child = Comm::NULL;
    stop_blocking(parent);
    assert_eq!(
        ncclCommSplit(parent, colour, 0, &mut child, null()),
        IN_PROGRESS
    );
    child
}

unsafe fn one_thread_splits_all_ranks_without_a_group(backend: Backend) {
    let parents = backend.comms(2);
    let first = [split(parents[0], 0), split(parents[0], 0)];
    assert_eq!([parents[0], first[0]].map(async_error), [IN_PROGRESS; 2]);
    let second = [split(parents[1], 0), split(parents[1], 1)];
    let all = [&parents[..], &first, &second].concat();
    all.iter().for_each(|&comm| ok(outcome(comm)));
    assert_eq!(
        first[0].with_metadata(|it| it.is_non_blocking).ok(),
        Some(true)
    );
    for part in [&[first[0], second[0]], &first[1..], &second[1..]] {
        backend.check(part);
    }
    destroy(&all);
}

unsafe fn an_abort_ends_a_split_that_a_rank_never_joins(backend: Backend) {
    let parents = backend.comms(2);
    let child = split(parents[0], 0);
    ok(ncclCommAbort(parents[0]));
    assert_ne!(outcome(child), SUCCESS);
    ok(ncclCommAbort(child));
    assert_eq!(background::state(child), None);
    destroy(&parents);
}

unsafe fn an_abort_of_the_child_frees_the_parent_of_a_split(backend: Backend) {
    let parents = backend.comms(2);
    let child = split(parents[0], 0);
    while async_error(parents[0]) == IN_PROGRESS {
        thread::sleep(Duration::from_millis(10));
        ok(ncclCommAbort(child));
    }
    backend.check(&parents);
    destroy(&parents);
}

unsafe fn a_finalize_is_in_progress_until_the_calls_end(backend: Backend) {
    let (comms, buffers) = (backend.comms(2), backend.inputs(2, 8));
    stop_blocking(comms[0]);
    backend.sum(0, &buffers, &comms);
    assert_eq!(ncclCommFinalize(comms[0]), IN_PROGRESS);
    assert_eq!(async_error(comms[0]), IN_PROGRESS);
    backend.sum(1, &buffers, &comms);
    ok(outcome(comms[0]));
    assert_eq!(buffers[0].values(), [3.0; 8]);
    destroy(&comms);
}

#[test]
fn an_abort_ends_a_join_that_has_no_deadline() {
    let (mut settings, comm) = (local_settings(), Comm::reserve());
    settings.timeout = Duration::MAX;
    let id = UniqueId::new(&settings).unwrap();
    let join = move |interrupt| {
        let rank = Communicator::join_unless(&id, 0, 2, None, &settings, interrupt)?;
        comm.fill(rank, 0, true);
        Ok(())
    };
    assert!(background::start(comm, None, join).is_ok());
    assert_eq!(
        [background::result(SUCCESS), async_error(comm)],
        [IN_PROGRESS; 2]
    );
    ok(ncclCommAbort(comm));
    while background::state(comm).is_some() {
        thread::sleep(Duration::from_millis(1));
    }
    assert!(comm.rank().is_none());
}
