//! Captures under MPS, where each process sees the kernels of all.

use std::thread::sleep;
use std::time::Duration;

use oxccl::{Collective, Kernels};
use oxccl_tests::{
    Arena, Backend, Capture, Case, ForeignKernel, Links, Op, PROCESSES, Scope, Source, Team,
    as_job, own_rank,
};

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_captures_load_their_kernels_unless_another_librarys_waits() {
    let (backend, links) = (Backend::Gpu, Some(Links::Shared));
    let mut setup = Scope { backend, links }.setup(PROCESSES, Source::Any, None);
    setup.kernels = Kernels::Auto;
    as_job(PROCESSES, || {
        let (rank, mut team) = (own_rank().unwrap(), Team::new(backend, &setup));
        for (op, has_foreign) in [(Op::Sum, false), (Op::Max, true)] {
            let case = Case::new(Collective::AllReduce, 5000);
            let trial = Case { op, ..case }.trial(&setup, 1);
            let arena = Arena::holding(backend, &trial);
            let (trial, foreign) = (trial.seen_by(rank), has_foreign.then(ForeignKernel::load));
            foreign.iter().for_each(ForeignKernel::start);
            team.await_the_other_processes();
            // The early ranks launch their graphs as soon as they can.
            sleep(rank as u32 * Duration::from_millis(100));
            let (own, loaded) = (&mut team.ranks[0], (&trial, arena.address(0, 0)));
            let issue = || {
                // SAFETY: the trial is loaded, and the graph's launch is waited for.
                let issued = unsafe { Team::issue_on(backend, own, 1, loaded) };
                assert!(foreign.is_none_or(ForeignKernel::was_still_waiting));
                issued
            };
            let graph = Capture::Relaxed.graph(1, issue).unwrap();
            graph.launch().unwrap();
            own.synchronize().unwrap();
            arena.check(&trial).unwrap();
            assert_eq!(own.general_calls(), u64::from(has_foreign));
        }
    });
}
