//! Ranks that end with `_exit` once their calls have, as many programs do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{slice, thread};

use nix::sys::signal::{Signal, raise};
use nix::unistd::Pid;
use oxccl::{Collective, Communicator, Error, Kernels, Settings};
use oxccl_tests::wire::Interface;
use oxccl_tests::{
    Arena, Backend, Capture, Case, Place, Setup, Source, Team, Trial, in_processes, largest_of_all,
    local_settings, pass_in_processes, run_own_part, run_own_part_on,
};

use crate::blame::{Finally, await_stop, share_pid};
use crate::network::on_node;
use crate::processes::all_reduce;

const BARRIER: (Collective, usize) = (Collective::AllReduce, 100);
const SHORT: (Collective, usize) = (Collective::Broadcast, 100);
/// It is longer than what a socket or a device sends at once.
const LONG: (Collective, usize) = (Collective::Broadcast, 1 << 20);

fn trial(collective: Collective, count: usize, ranks: usize) -> Trial {
    Case::new(collective, count).trial(&Setup::new(ranks, Source::Any, None), 1)
}

/// Each rank ends its process as soon as its call has given the right result.
fn all_finish(
    (collective, count): (Collective, usize),
    ranks: usize,
    settings_of: fn(usize) -> Settings,
) {
    let ends = in_processes(ranks, 1, |mut place| {
        let mut rank = place.join(&settings_of(place.rank)).unwrap();
        // The first two open the links, plan the call and put the ranks in step.
        for collective in [collective, Collective::AllReduce, collective] {
            run_own_part(&mut rank, vec![trial(collective, count, ranks)]).unwrap();
        }
        // SAFETY: it has no conditions.
        unsafe { nix::libc::_exit(0) }
    });
    assert!(ends.iter().all(|(_, end)| end.success()), "{ends:?}");
    assert_eq!(ends.len(), ranks);
}

#[test]
fn a_root_has_sent_its_broadcast_over_tcp() {
    all_finish(SHORT, 2, on_node);
}

#[test]
fn a_barrier_ends_on_all_nodes() {
    all_finish(BARRIER, 3, on_node);
}

#[test]
fn a_barrier_ends_on_all_ranks_of_a_node() {
    all_finish(BARRIER, 7, |_| local_settings());
}

#[test]
fn a_root_has_sent_its_long_broadcast_over_tcp() {
    all_finish(LONG, 2, on_node);
}

/// The abort comes while the shrink waits for the grace after rank 2's end. Rank 1 never shrinks.
#[test]
fn an_abort_ends_a_shrink_during_the_grace() {
    let ends = in_processes(3, 1, |mut place| {
        let settings = local_settings();
        let mut rank = place.join(&settings).unwrap();
        let mut survivors = rank
            .split(Some((place.rank / 2) as u32), 0)
            .unwrap()
            .unwrap();
        if place.rank == 2 {
            // SAFETY: it has no conditions.
            unsafe { nix::libc::_exit(0) }
        }
        if place.rank == 0 {
            let handle = rank.abort_handle();
            thread::sleep(Duration::from_millis(50));
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(150));
                handle.abort();
            });
            let error = rank.shrink(&[2], &settings).err();
            assert!(matches!(error, Some(Error::Aborted)), "{error:?}");
        }
        all_reduce(&mut survivors, 1).unwrap();
    });
    assert!(ends.iter().all(|(_, end)| end.success()), "{ends:?}");
}

/// No link to a stopped rank can open, so its peer's proxy keeps what it is given. Rank 0's `run` must outlast rank 1's stop.
fn assert_outlasts_stop(meeting: &mut Communicator, run: impl FnOnce()) {
    let is_receiver = meeting.rank() == 1;
    let receiver = share_pid(meeting, is_receiver.then(Pid::this));
    if is_receiver {
        // After a signal to the whole process, this thread could run on for long enough to open the link.
        raise(Signal::SIGSTOP).unwrap();
        return run();
    }
    await_stop(receiver);
    let has_ended = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let _resume = Finally(receiver, Signal::SIGCONT);
            thread::sleep(Duration::from_secs(1));
            assert!(!has_ended.load(Ordering::Relaxed));
        });
        run();
        has_ended.store(true, Ordering::Relaxed);
    });
}

/// A communicator between two nodes whose links are not open. Another has compiled the kernels of the
/// `trials`, which would outlast the stop.
fn join_compiled(place: &mut Place, backend: Backend, trials: &[Trial]) -> Communicator {
    let mut settings = on_node(place.rank);
    settings.kernels = Kernels::Specialised;
    let mut other = place.join_on(backend, &settings).unwrap();
    run_own_part_on(backend, &mut other, trials.into()).unwrap();
    place.join_on(backend, &settings).unwrap()
}

fn a_sender_waits_until_the_network_has_its_data(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    pass_in_processes(2, 9, |mut place| {
        let mut meeting = place.join(&local_settings()).unwrap();
        let [short, long] = [1, 50_000].map(|count| trial(Collective::Broadcast, count, 2));
        let send = Trial::of_message(2, 0, 1, 8);
        for trials in [
            vec![short; 2],
            vec![long],
            vec![send.clone()],
            vec![send; 3],
        ] {
            let mut rank = join_compiled(&mut place, backend, &trials);
            assert_outlasts_stop(&mut meeting, || {
                run_own_part_on(backend, &mut rank, trials).unwrap()
            });
        }
    });
}

#[test]
fn a_sender_waits_for_its_proxy() {
    a_sender_waits_until_the_network_has_its_data(Backend::Host);
}

/// As from an exit handler that runs after the library's.
#[test]
fn a_send_ends_when_its_proxy_has_left() {
    pass_in_processes(2, 3, |mut place| {
        let mut meeting = place.join(&local_settings()).unwrap();
        for is_link_open in [false, true] {
            let mut rank = place.join(&on_node(place.rank)).unwrap();
            let send = || vec![Trial::of_message(2, 0, 1, 8)];
            if is_link_open {
                run_own_part(&mut rank, send()).unwrap();
            }
            if place.rank == 0 {
                rank.announce_exit();
                run_own_part(&mut rank, send()).unwrap();
            }
            largest_of_all(&mut meeting, [0]).unwrap();
        }
    });
}

mod wire {
    use super::*;

    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn no_rank_waits_for_one_that_has_ended_to_take_its_credits() {
        all_finish((Collective::AllReduce, 1 << 18), 3, |node| {
            Interface::Verbs.settings(node, "latency=2000")
        });
    }

    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn a_root_has_sent_its_long_broadcast_over_verbs() {
        all_finish(LONG, 2, |node| Interface::Verbs.settings(node, "rate=1000"));
    }

    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn a_root_has_sent_its_long_broadcast_over_a_plugin() {
        all_finish(LONG, 2, |node| {
            Interface::Plugin.settings(node, "rate=1000")
        });
    }

    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn a_root_has_sent_its_broadcast_over_verbs() {
        all_finish(SHORT, 2, |node| {
            Interface::Verbs.settings(node, "latency=2000")
        });
    }

    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn a_root_has_sent_its_broadcast_over_a_plugin() {
        all_finish(SHORT, 2, |node| {
            Interface::Plugin.settings(node, "latency=2000")
        });
    }
}

mod gpu_mps {
    use super::*;

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn a_sender_waits_for_its_proxy() {
        a_sender_waits_until_the_network_has_its_data(Backend::Gpu);
    }

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn a_graph_waits_for_its_proxy() {
        let backend = Backend::Gpu;
        let _turn = backend.reserve_for_processes();
        pass_in_processes(2, 5, |mut place| {
            let mut meeting = place.join(&local_settings()).unwrap();
            let send = Trial::of_message(2, 0, 1, 8);
            for trial in [trial(Collective::Broadcast, 1, 2), send] {
                let mut rank = join_compiled(&mut place, backend, slice::from_ref(&trial));
                let arena = Arena::holding(backend, &trial);
                let trial = trial.seen_by(place.rank);
                let loaded = (&trial, arena.address(0, 0));
                // A capture begins to open the link, so it must follow the stop.
                assert_outlasts_stop(&mut meeting, || {
                    // SAFETY: the trial is loaded, and the graph's launch is waited for.
                    let mut once = |_| unsafe { Team::issue_on(backend, &mut rank, 1, loaded) };
                    let issue = || (0..2).try_for_each(&mut once);
                    let graph = Capture::Relaxed.graph(1, issue).unwrap();
                    graph.launch().unwrap();
                    rank.synchronize().unwrap();
                });
                arena.check(&trial).unwrap();
            }
        });
    }
}
