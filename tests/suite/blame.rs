//! Processes that are stopped, are killed or never make a call. Every other must name the right one.

use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::{ForkResult, Pid, fork, sleep};
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, Error};
use oxccl_tests::{
    Backend, Case, Grouping, Links, Message, Place, Setup, Source, Trial, await_failure,
    in_processes, largest_of_all, local_settings, run_own_part_on,
};

use crate::processes::on_threads;

const TIMEOUT: Duration = Duration::from_secs(3);
/// The process that fails. It has another rank in each communicator.
const VICTIM: usize = 0;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Stopped,
    Killed,
    Absent,
}

/// The links of a communicator, the victim's rank in it, and the call that it does not make.
type Scenario = (Links, usize, fn(&Setup, usize) -> Trial);

/// In a ring, most ranks wait for one that is itself waiting.
fn all_reduce(setup: &Setup, _: usize) -> Trial {
    Case::new(Collective::AllReduce, 1000).trial(setup, 1)
}

/// Each rank receives from the one before it, and the first from the victim.
fn relay(setup: &Setup, victim: usize) -> Trial {
    let message = |hop| Message {
        from: (victim + hop) % setup.ranks,
        to: (victim + hop + 1) % setup.ranks,
        bytes: 8,
        shifted: false,
    };
    let messages: Vec<_> = (0..setup.ranks - 1).map(message).collect();
    Trial::of_messages(setup.ranks, &messages, Grouping::Together, 1).with_receives_first()
}

/// Sends a process a signal, however the test ends.
pub struct Finally(pub Pid, pub Signal);

impl Drop for Finally {
    fn drop(&mut self) {
        let _ = kill(self.0, self.1);
    }
}

pub fn await_stop(pid: Pid) {
    let stat = || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    while !stat().contains(") T ") {
        thread::sleep(Duration::from_millis(5));
    }
}

/// Tells all ranks the process id that one of them gives.
pub fn share_pid(rank: &mut Communicator, pid: Option<Pid>) -> Pid {
    let bytes = pid.map_or(0, Pid::as_raw).to_le_bytes();
    Pid::from_raw(i32::from_le_bytes(largest_of_all(rank, bytes).unwrap()))
}

fn join(place: &mut Place, backend: Backend, links: Links, timeout: Duration) -> Communicator {
    let mut settings = Setup::new(0, Source::BuiltIn(Algorithm::Ring), None).settings();
    links.apply(place.rank, &mut settings);
    settings.timeout = timeout;
    place.join_on(backend, &settings).unwrap()
}

fn check(error: &Error, fault: Fault, (victim, is_relay): (usize, bool)) {
    let start = match (fault, is_relay) {
        (Fault::Killed, _) => "is gone",
        (Fault::Stopped, _) => "is at fault: it does not answer",
        (Fault::Absent, true) => "is at fault: it has not made its side",
        (Fault::Absent, false) => "is at fault: it has not made collective 2",
    };
    let is_right = match fault {
        Fault::Killed => matches!(error, Error::Lost { rank, .. } if *rank == victim),
        _ => matches!(error, Error::Timeout { culprit, .. } if *culprit == victim),
    };
    let text = error.to_string();
    assert!(
        is_right && text.starts_with(&format!("rank {victim} {start}")),
        "{text}"
    );
    let call = match is_relay {
        true => "of a group of sends and receives",
        false => "of collective 2, all_reduce(1000 x float, sum)",
    };
    assert!(
        text.contains(" link, at tick ") && text.ends_with(call),
        "{text}"
    );
}

/// The victim fails in all communicators at once, and the others then go on without it.
fn run(backend: Backend, ranks: usize, fault: Fault, scenarios: &[Scenario]) {
    let _turn = backend.reserve_for_processes();
    let failed = in_processes(ranks, scenarios.len() + 3, |mut place| {
        let (process, long) = (place.rank, local_settings().timeout);
        let mut setup = Setup::new(ranks, Source::BuiltIn(Algorithm::Ring), None);
        let mut all = place.join(&local_settings()).unwrap();
        let pid = share_pid(&mut all, (process == VICTIM).then(Pid::this));
        // Any kernels are compiled here, where no deadline is near.
        let mut first = join(&mut place, backend, scenarios[0].0, long);
        run_own_part_on(backend, &mut first, vec![all_reduce(&setup, 0)]).unwrap();
        drop(first);

        let mut joined = Vec::new();
        for &(links, victim, call) in scenarios {
            let trial = call(&setup, victim);
            place.rank = (process + victim) % ranks;
            largest_of_all(&mut all, [0]).unwrap();
            let timeout = if fault == Fault::Killed {
                long
            } else {
                TIMEOUT
            };
            let mut rank = join(&mut place, backend, links, timeout);
            run_own_part_on(backend, &mut rank, vec![all_reduce(&setup, victim)]).unwrap();
            joined.push((rank, victim, trial));
        }
        largest_of_all(&mut all, [0]).unwrap();
        if process == VICTIM {
            match fault {
                Fault::Stopped => raise(Signal::SIGSTOP).unwrap(),
                Fault::Killed => {
                    // The others have begun to wait by then.
                    thread::sleep(Duration::from_secs(1));
                    raise(Signal::SIGKILL).unwrap();
                }
                Fault::Absent => {}
            }
            return joined
                .iter()
                .for_each(|(rank, ..)| drop(await_failure(rank)));
        }
        let _waker = (fault == Fault::Stopped).then(|| Finally(pid, Signal::SIGCONT));
        on_threads(joined, |(mut rank, victim, trial)| {
            let is_relay = trial.name.contains("messages");
            let error = run_own_part_on(backend, &mut rank, vec![trial]).unwrap_err();
            check(&error, fault, (victim, is_relay));
        });
        (place.rank, place.ranks) = (process - 1, ranks - 1);
        let mut rest = join(&mut place, backend, scenarios[0].0, long);
        setup.ranks -= 1;
        run_own_part_on(backend, &mut rest, vec![all_reduce(&setup, 0)]).unwrap();
    });
    let failed: Vec<_> = failed.iter().map(|(process, _)| *process).collect();
    assert_eq!(failed, &[VICTIM][..usize::from(fault == Fault::Killed)]);
}

/// In the bootstrap's tree of seven ranks, rank 0 is the root, 1 and 2 are inner nodes.
const SCENARIOS: [Scenario; 5] = [
    (Links::Host, 1, all_reduce),
    (Links::Tcp, 0, all_reduce),
    (Links::Tcp, 2, relay),
    (Links::Mixed, 1, all_reduce),
    (Links::Mixed, 6, relay),
];

#[test]
fn all_name_a_stopped_rank() {
    run(Backend::Host, 7, Fault::Stopped, &SCENARIOS);
}

#[test]
fn all_name_a_rank_that_never_makes_the_call() {
    run(Backend::Host, 7, Fault::Absent, &SCENARIOS);
}

#[test]
fn all_name_a_killed_rank_and_what_they_waited_for() {
    run(Backend::Host, 7, Fault::Killed, &SCENARIOS);
}

/// Under MPS, a process that ends in the middle of a kernel can take the others' kernels with it.
mod gpu_no_mps {
    use super::*;

    #[test]
    #[ignore = "needs a GPU without MPS"]
    fn all_name_a_stopped_rank() {
        run(
            Backend::Gpu,
            3,
            Fault::Stopped,
            &[(Links::P2p, 1, all_reduce)],
        );
    }

    #[test]
    #[ignore = "needs a GPU without MPS"]
    fn all_name_a_killed_rank() {
        run(
            Backend::Gpu,
            3,
            Fault::Killed,
            &[(Links::P2p, 0, all_reduce)],
        );
    }
}

#[test]
fn failures_are_named_across_the_gaps_that_ranks_have_left() {
    const KILLED: usize = 6;
    let failed = in_processes(7, 3, |mut place| {
        let long = local_settings().timeout;
        let [near, far, mut differing] = [Links::Host, Links::Tcp, Links::Tcp]
            .map(|links| join(&mut place, Backend::Host, links, long));
        if place.rank < 3 {
            // The four leaves of the tree remain, with no connection between them.
            return;
        }
        if place.rank < 5 {
            // Neighbours compare empty calls, and these two become neighbours.
            thread::sleep(Duration::from_secs(3));
            let setup = Setup::new(7, Source::BuiltIn(Algorithm::Ring), None);
            let empty = [Collective::AllReduce, Collective::AllGather][place.rank - 3];
            // It may hear of the other's call first, or only afterwards.
            let trial = Case::new(empty, 0).trial(&setup, 1);
            let _ = run_own_part_on(Backend::Host, &mut differing, vec![trial]);
        }
        let error = await_failure(&differing);
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        if place.rank == KILLED {
            // All have heard of the mismatch by then.
            thread::sleep(Duration::from_secs(1));
            raise(Signal::SIGKILL).unwrap();
        }
        for error in [&near, &far].map(await_failure) {
            assert!(matches!(error, Error::Lost { rank: KILLED, .. }), "{error}");
        }
    });
    assert!(matches!(failed[..], [(KILLED, _)]), "{failed:?}");
}

/// Forks a child that has copies of the rank's descriptors, as a data loader does.
pub fn fork_a_sleeper() -> Pid {
    // SAFETY: the child only sleeps and ends.
    unsafe {
        match fork().unwrap() {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                sleep(600);
                nix::libc::_exit(0)
            }
        }
    }
}

#[test]
fn a_forked_child_does_not_hide_the_end_of_its_rank() {
    let failed = in_processes(2, 1, |mut place| {
        let mut rank = place.join(&local_settings()).unwrap();
        let child = (place.rank == VICTIM).then(fork_a_sleeper);
        let _child = Finally(share_pid(&mut rank, child), Signal::SIGKILL);
        // After this the other has the child's id.
        let _ = largest_of_all(&mut rank, [0]);
        if place.rank == VICTIM {
            raise(Signal::SIGKILL).unwrap();
        }
        let error = await_failure(&rank);
        assert!(matches!(error, Error::Lost { rank: VICTIM, .. }), "{error}");
    });
    assert!(matches!(failed[..], [(VICTIM, _)]), "{failed:?}");
}
