//! Ranks that leave in good order.

use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use nix::unistd::Pid;
use oxccl::{Collective, Error};
use oxccl_tests::{
    Backend, Case, Grouping, Links, Message, Setup, Source, Trial, in_processes, local_settings,
    run_own_part_on,
};

use crate::blame::{Finally, await_stop, fork_a_sleeper, share_pid};

/// Rank 0 sends to rank 1 and leaves. Rank 2 sends to rank 1 much later, and then both need rank 0.
fn only_a_call_that_needs_the_departed_rank_fails(backend: Backend, links: Links) {
    let failed = in_processes(3, 1, |mut place| {
        let mut settings = local_settings();
        links.apply(place.rank, &mut settings);
        let mut rank = place.join_on(backend, &settings).unwrap();
        let mut run = |trial| run_own_part_on(backend, &mut rank, vec![trial]);
        let setup = Setup::new(3, Source::Any, None);
        let all_reduce = || Case::new(Collective::AllReduce, 1000).trial(&setup, 1);
        run(all_reduce()).unwrap();
        if place.rank == 2 {
            thread::sleep(Duration::from_secs(3));
        }
        let messages = [0, 2].map(|from| Message {
            from,
            to: 1,
            bytes: 8,
            shifted: false,
        });
        run(Trial::of_messages(3, &messages, Grouping::Together, 1)).unwrap();
        if place.rank > 0 {
            let error = run(all_reduce()).unwrap_err();
            let text = error.to_string();
            assert!(matches!(error, Error::Timeout { culprit: 0, .. }), "{text}");
            assert!(text.contains("without making the call; rank "), "{text}");
            assert!(
                text.ends_with("collective 2, all_reduce(1000 x float, sum)"),
                "{text}"
            );
        }
    });
    assert_eq!(failed, []);
}

#[test]
fn over_host_links() {
    only_a_call_that_needs_the_departed_rank_fails(Backend::Host, Links::Host);
}

#[test]
fn over_tcp_links() {
    only_a_call_that_needs_the_departed_rank_fails(Backend::Host, Links::Tcp);
}

/// Rank 2 stops, and rank 0, its only neighbour in the tree, leaves. Rank 1 waits for a message from
/// rank 2, which much later gets `signal`.
fn a_stopped_rank_loses_its_neighbour(links: Links, signal: Signal) {
    const STOPPED: usize = 2;
    let is_killed = signal == Signal::SIGKILL;
    let failed = in_processes(3, 2, |mut place| {
        let mut settings = local_settings();
        let mut all = place.join(&settings).unwrap();
        // No call opens a network link of this one, which rank 0 would stay to close.
        links.apply(place.rank, &mut settings);
        let mut rank = place.join(&settings).unwrap();
        let is_stopped = place.rank == STOPPED;
        let pid = share_pid(&mut all, is_stopped.then(Pid::this));
        let child = share_pid(&mut all, is_stopped.then(fork_a_sleeper));
        if place.rank == 0 {
            let _signal = Finally(pid, signal);
            await_stop(pid);
            drop(rank);
            // A wait for a rank that has ended would fail in this time.
            return thread::sleep(Duration::from_secs(5));
        }
        let _child = (!is_stopped).then(|| Finally(child, Signal::SIGKILL));
        if is_stopped {
            raise(Signal::SIGSTOP).unwrap();
        } else {
            // An earlier call could open the link, which would then report the kill first.
            await_stop(pid);
        }
        let message = Trial::of_message(3, STOPPED, 1, 8);
        match run_own_part_on(Backend::Host, &mut rank, vec![message]) {
            Err(Error::Lost { rank: STOPPED, .. }) if is_killed => {}
            Ok(()) if !is_killed => {}
            outcome => panic!("rank {}: {outcome:?}", place.rank),
        }
    });
    let failed: Vec<_> = failed.iter().map(|(rank, _)| *rank).collect();
    assert_eq!(failed, &[STOPPED][..usize::from(is_killed)]);
}

#[test]
fn a_killed_rank_with_no_neighbour_is_named_over_host_links() {
    a_stopped_rank_loses_its_neighbour(Links::Host, Signal::SIGKILL);
}

#[test]
fn a_killed_rank_with_no_neighbour_is_named_over_tcp_links() {
    a_stopped_rank_loses_its_neighbour(Links::Tcp, Signal::SIGKILL);
}

#[test]
fn a_stopped_rank_with_no_neighbour_is_waited_for() {
    a_stopped_rank_loses_its_neighbour(Links::Tcp, Signal::SIGCONT);
}

mod gpu_mps {
    use super::*;

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn over_p2p_links() {
        only_a_call_that_needs_the_departed_rank_fails(Backend::Gpu, Links::P2p);
    }
}
