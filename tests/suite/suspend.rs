//! Suspending and resuming. `gpu_mapping` counts the memory that comes back.

use std::slice;

use oxccl::cudarc::driver::CudaGraph;
use oxccl::{Collective, Communicator, Error};
use oxccl_tests::{
    Backend, Case, Grouping, PROCESSES, Scope, Setup, Source, Team, Trial, in_processes,
    local_settings, pass_in_processes, run_own_part,
};

use crate::gpu_streams::capture;
use crate::transfers::ring;

fn trials(setup: &Setup, seed: u64) -> Vec<Trial> {
    let sum = |count| Case::new(Collective::AllReduce, count).trial(setup, seed);
    let ring = |bytes| ring(setup.ranks, bytes, false);
    let sends = |bytes| Trial::of_messages(setup.ranks, &ring(bytes), Grouping::Together, seed);
    vec![sum(64), sends(100), sum(300_001), sends(1 << 20)]
}

fn on_all(team: &mut Team, step: fn(&mut Communicator) -> Result<(), Error>) {
    (team.ranks.iter_mut()).for_each(|rank| step(rank).unwrap());
}

/// Enqueues the parts that this process has of those ranks that are `chosen`.
fn issue(team: &mut Team, (trial, address): (&Trial, u64), chosen: impl Fn(usize) -> bool) {
    for index in 0..team.ranks.len() {
        if chosen(team.ranks[index].rank()) {
            // SAFETY: the callers have loaded the trial, and finish it before they load another.
            unsafe { team.issue(index, trial, address) }.unwrap();
        }
    }
}

fn calls_graphs_and_unreceived_sends_outlast_it(scope: Scope) {
    let setup = scope.setup(PROCESSES, Source::Any, None);
    let mut team = Team::new(scope.backend, &setup);
    let first = trials(&setup, 0);
    let addresses = team.load(&first);
    let graphs = match scope.backend {
        Backend::Gpu => capture(&mut team, &first, &addresses).unwrap(),
        Backend::Host => Vec::new(),
    };
    for round in 1..3 {
        // Nothing has waited for these calls, and the last message is sent but not received.
        let mut all = trials(&setup, round);
        all.push(Trial::of_message(PROCESSES, 0, 1, 64));
        let places = team.load(&all);
        assert_eq!(places[..first.len()], addresses);
        let loaded: Vec<_> = all.iter().zip(places).collect();
        (loaded[..first.len()].iter()).for_each(|&it| issue(&mut team, it, |_| true));
        issue(&mut team, loaded[first.len()], |rank| rank == 0);
        on_all(&mut team, Communicator::suspend);
        on_all(&mut team, Communicator::resume);
        issue(&mut team, loaded[first.len()], |rank| rank == 1);
        team.finish().unwrap();
        team.check(&all).unwrap();
        if !graphs.is_empty() {
            let replayed = trials(&setup, 10 + round);
            team.load(&replayed);
            graphs.iter().try_for_each(CudaGraph::launch).unwrap();
            team.finish().unwrap();
            team.check(&replayed).unwrap();
        }
    }
}

fn calls_and_repeats_are_refused_and_change_nothing(scope: Scope) {
    let setup = scope.setup(PROCESSES, Source::Any, None);
    let (mut team, trials) = (Team::new(scope.backend, &setup), trials(&setup, 1));
    let addresses = team.load(&trials);
    assert!(matches!(team.ranks[0].resume(), Err(Error::NotSuspended)));
    on_all(&mut team, Communicator::suspend);
    assert!(matches!(team.ranks[0].suspend(), Err(Error::Suspended)));
    for (trial, address) in trials.iter().zip(addresses) {
        // SAFETY: the trial is loaded.
        let outcome = unsafe { team.issue(0, trial, address) };
        assert!(matches!(outcome, Err(Error::Suspended)));
    }
    team.finish().unwrap();
    on_all(&mut team, Communicator::resume);
    assert!(!team.ranks[0].is_suspended());
    assert_eq!(team.run(&trials), Ok(()));

    on_all(&mut team, Communicator::suspend);
    team.reconnect();
    assert_eq!(team.run(&trials), Ok(()));
}

on_both_backends!(
    calls_graphs_and_unreceived_sends_outlast_it,
    calls_and_repeats_are_refused_and_change_nothing,
);

fn both(scope: Scope) {
    calls_graphs_and_unreceived_sends_outlast_it(scope);
    calls_and_repeats_are_refused_and_change_nothing(scope);
}

in_jobs!(both, Host: on_mixed_links on Mixed);

mod gpu_mps {
    in_jobs!(super::both, Gpu:
        #[ignore = "needs a GPU and MPS"]
        on_mixed_links on Mixed,
    );
}

fn sum_of(ranks: usize) -> Vec<Trial> {
    let setup = Setup::new(ranks, Source::Any, None);
    vec![Case::new(Collective::AllReduce, 1000).trial(&setup, 1)]
}

#[test]
fn a_parent_and_its_children_are_suspended_apart() {
    pass_in_processes(4, 1, |mut place| {
        let mut parent = place.join(&local_settings()).unwrap();
        parent.suspend().unwrap();
        let colour = Some(place.rank as u32 % 2);
        let mut child = parent.split(colour, 0).unwrap().unwrap();
        run_own_part(&mut child, sum_of(2)).unwrap();
        child.suspend().unwrap();
        parent.resume().unwrap();
        run_own_part(&mut parent, sum_of(4)).unwrap();
        child.resume().unwrap();
        run_own_part(&mut child, sum_of(2)).unwrap();
    });
}

#[test]
fn an_abort_ends_the_wait_for_a_rank_that_does_not_suspend() {
    pass_in_processes(2, 2, |mut place| {
        let [mut own, mut other] = [(); 2].map(|()| place.join(&local_settings()).unwrap());
        if place.rank == 0 {
            let handle = own.abort_handle();
            std::thread::spawn(move || {
                std::thread::sleep(std::time::Duration::from_millis(100));
                handle.abort();
            });
            assert!(matches!(own.suspend(), Err(Error::Aborted)));
            assert!(!own.is_suspended());
        }
        run_own_part(&mut other, sum_of(2)).unwrap();
    });
}

#[test]
fn a_rank_that_ends_while_suspended_fails_the_resume_of_the_others() {
    let failed = in_processes(3, 3, |mut place| {
        let [mut dropped, mut killed, mut other] =
            [(); 3].map(|()| place.join(&local_settings()).unwrap());
        dropped.suspend().unwrap();
        killed.suspend().unwrap();
        let assert_fails = |own: &mut Communicator| {
            let error = own.resume().unwrap_err().to_string();
            assert!(error.contains("rank 2") && own.is_suspended(), "{error}");
        };
        match place.rank {
            2 => drop(dropped),
            _ => assert_fails(&mut dropped),
        }
        // Rank 2 may end before the others' side of this has.
        let _ = run_own_part(&mut other, sum_of(3));
        if place.rank == 2 {
            std::process::exit(1);
        }
        assert_fails(&mut killed);
    });
    assert_eq!(failed.iter().map(|it| it.0).collect::<Vec<_>>(), [2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_graph_that_is_launched_meanwhile_ends_in_an_error() {
    Backend::Gpu.in_new_process(|| {
        // Under MPS the fault would end other processes too.
        let no_daemon = tempfile::tempdir().unwrap();
        // SAFETY: the process has yet to start a thread that reads the environment.
        unsafe { std::env::set_var("CUDA_MPS_PIPE_DIRECTORY", no_daemon.path()) };
        let mut team = Team::new(Backend::Gpu, &Setup::new(2, Source::Any, None));
        let trial = &sum_of(2)[0];
        let addresses = team.load(slice::from_ref(trial));
        let graphs = capture(&mut team, slice::from_ref(trial), &addresses).unwrap();
        on_all(&mut team, Communicator::suspend);
        let launched = graphs.iter().try_for_each(CudaGraph::launch);
        assert!(
            launched
                .and(Backend::Gpu.streams()[0].synchronize())
                .is_err()
        );
        assert!(team.ranks[0].resume().is_err());
    });
}
