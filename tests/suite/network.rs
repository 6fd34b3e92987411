//! `tcp` links between CPU ranks, on pretend nodes on loopback.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpStream};
use std::os::fd::FromRawFd;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use oxccl::algorithms::Algorithm;
use oxccl::{
    Allowed, Collective, Communicator, Direction, Error, Family, Protocol, Settings, Transfer,
    UniqueId,
};
use oxccl_tests::{
    Case, Grouping, Message, Setup, Source, Trial, await_failure, local_settings,
    pass_in_processes, run_own_part,
};

use crate::processes::{all_reduce, assert_says, conform_with, kill, on_threads};

pub fn on_node(node: usize) -> Settings {
    let mut settings = local_settings();
    settings.host_id = Some(node.to_string());
    settings.socket_threads = Some(node % 3);
    settings
}

/// Ranks 0, 2, 4 and so on share a node, as do the others.
fn on_two_nodes(rank: usize) -> Settings {
    on_node(rank % 2)
}

/// Runs `part` for each rank of `setup` on a thread of its own, with two ranks to a node.
fn in_threads(setup: &Setup, part: impl Fn(Communicator) + Sync) {
    let id = UniqueId::new(&local_settings()).unwrap();
    on_threads(0..setup.ranks, |rank| {
        let (mut settings, place) = (setup.settings(), on_node(rank.div_ceil(2)));
        (settings.host_id, settings.timeout) = (place.host_id, place.timeout);
        (settings.interfaces, settings.verbs) = (place.interfaces, place.verbs);
        settings.socket_threads = place.socket_threads;
        part(Communicator::join_host(&id, rank, setup.ranks, &settings).unwrap());
    });
}

/// Runs this rank's part of a group in which `from` sends so many `bytes` to each of `to`.
pub fn send(rank: &mut Communicator, from: usize, to: &[usize], bytes: usize) -> Result<(), Error> {
    let message = |&to| Message {
        from,
        to,
        bytes,
        shifted: true,
    };
    let messages: Vec<_> = to.iter().map(message).collect();
    let trial = Trial::of_messages(rank.ranks(), &messages, Grouping::Together, 1);
    run_own_part(rank, vec![trial])
}

#[test]
fn two_ranks_conform_over_tcp() {
    conform_with(2, &[Protocol::Simple], on_node);
}

#[test]
fn four_ranks_conform_without_shared_memory() {
    conform_with(4, &[Protocol::Simple], |_| {
        let mut settings = local_settings();
        settings.host_links = false;
        settings
    });
}

#[test]
fn seven_ranks_conform_over_mixed_links() {
    conform_with(7, &[Protocol::Simple], on_two_nodes);
}

#[test]
fn calls_longer_than_the_fifos_and_literal_plans_are_right() {
    for algorithm in Algorithm::ALL {
        for literal in [false, true] {
            let mut setup = Setup::new(3, Source::BuiltIn(algorithm), None);
            setup.literal = literal;
            let trial = Case::new(Collective::AllReduce, 1_200_001).trial(&setup, 1);
            in_threads(&setup, |mut rank| {
                run_own_part(&mut rank, vec![trial.clone()]).unwrap();
            });
        }
    }
}

#[test]
#[ignore = "needs OXCCL_CORPUS and OXCCL_PLANS"]
fn corpus_files_are_right_over_mixed_links() {
    for (name, schedule) in crate::corpus::FILES.iter() {
        let setup = Setup::of_schedule(name, schedule, None);
        let trial = |count| crate::corpus::case_for(schedule, count).trial(&setup, 1);
        let trials = [1, 20_011 / setup.ranks].map(trial);
        in_threads(&setup, |mut rank| {
            assert!(rank.link_kinds().contains(&"tcp"));
            run_own_part(&mut rank, trials.to_vec()).unwrap();
        });
    }
}

#[test]
fn the_choice_fits_the_network_and_is_explained() {
    in_threads(&Setup::new(8, Source::Any, None), |rank| {
        assert_eq!(rank.link_kinds(), ["host", "tcp"]);
        let notice = rank.link_notice().unwrap();
        assert!(notice.contains("over tcp links"), "{notice}");
        assert_eq!(rank.network_devices(), ["lo (127.0.0.1)"]);
        let explain = |collective, count| {
            let choice = rank.explain(&Case::new(collective, count).call(rank.rank()));
            choice.unwrap()
        };
        let short = explain(Collective::AllReduce, 1).protocol;
        assert!(matches!(short, Protocol::Ll | Protocol::Ll128), "{short}");
        for collective in [
            Collective::AllReduce,
            Collective::AllGather,
            Collective::ReduceScatter,
            Collective::Broadcast,
        ] {
            let large = explain(collective, 1 << 24);
            assert!(
                matches!(&*large.algorithm, "ring" | "tree" | "hierarchical"),
                "{collective}: {large:?}"
            );
        }
    });
}

#[test]
fn sends_take_many_rings_between_nodes_and_their_usual_way_within_one() {
    in_threads(&Setup::new(3, Source::Any, None), |mut rank| {
        let explain = |peer, bytes| {
            let (direction, address) = (Direction::Recv, 4096);
            let choice = rank.explain_transfers(&[Transfer {
                direction,
                peer,
                address,
                bytes,
            }]);
            (choice.protocol, choice.blocks > 1)
        };
        if rank.rank() == 1 {
            assert_eq!(explain(2, 100), (Protocol::Ll, false));
            assert_eq!(explain(2, 1 << 20).0, Protocol::Direct);
            assert_eq!(explain(0, 100), (Protocol::Simple, false));
            assert_eq!(explain(0, 1 << 20), (Protocol::Simple, true));
        }
        // The last length wraps every ring, and the others leave them at different places.
        for bytes in [100, 16_385, 100_001, 9_000_001] {
            send(&mut rank, 1, &[0, 2], bytes).unwrap();
        }
    });
}

#[test]
fn what_a_dropped_rank_has_sent_still_arrives() {
    pass_in_processes(2, 2, |mut place| {
        let [mut rank, mut other] = [(); 2].map(|()| place.join(&on_node(place.rank)).unwrap());
        if place.rank == 0 {
            send(&mut rank, 0, &[1], 1_500_000).unwrap();
            drop(rank);
            all_reduce(&mut other, 2).unwrap();
        } else {
            all_reduce(&mut other, 2).unwrap();
            send(&mut rank, 0, &[1], 1_500_000).unwrap();
        }
    });
}

#[test]
fn splits_keep_their_nodes_and_leave_no_descriptors_behind() {
    pass_in_processes(4, 1, |mut place| {
        let mut parent = place.join(&on_two_nodes(place.rank)).unwrap();
        let held = || fs::read_dir("/proc/self/fd").unwrap().count();
        // The parent's links open now, and not when a faster peer gets to the last call.
        all_reduce(&mut parent, 0).unwrap();
        let before = held();
        for (colour, kind) in [(place.rank % 2, "host"), (place.rank / 2, "tcp")] {
            let mut part = parent.split(Some(colour as u32), 0).unwrap().unwrap();
            assert_eq!(part.link_kinds(), [kind]);
            all_reduce(&mut part, 1).unwrap();
        }
        assert_eq!(held(), before);
        // A rank that called now would open links at peers that have yet to count.
        parent.split(None, 0).unwrap();
    });
}

#[test]
fn all_nodes_name_a_killed_rank() {
    kill(4, on_two_nodes);
}

#[test]
fn an_abort_reaches_every_node() {
    in_threads(&Setup::new(5, Source::Any, None), |mut rank| {
        if rank.rank() == 1 {
            rank.abort_handle().abort();
        }
        assert!(matches!(all_reduce(&mut rank, 1), Err(Error::Aborted)));
    });
}

#[test]
fn one_ranks_timeout_reaches_every_node() {
    pass_in_processes(3, 1, |mut place| {
        let mut settings = on_node(place.rank);
        if place.rank == 1 {
            settings.timeout = Duration::from_secs(5);
        }
        let mut rank = place.join(&settings).unwrap();
        if place.rank == 1 {
            send(&mut rank, 2, &[1], 8).unwrap_err();
        }
        let error = await_failure(&rank);
        let Error::Timeout { rank, peer, .. } = error else {
            panic!("{error}");
        };
        assert_eq!((rank, peer), (1, 2), "{error}");
    });
}

/// This process's connections with other proxies, which are its only connected sockets that do
/// not block.
fn connections() -> Vec<ManuallyDrop<TcpStream>> {
    let is_socket = |fd: &i32| {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap_or_default();
        let file = fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        file.to_string_lossy().starts_with("socket:") && info.contains("flags:\t02004002")
    };
    // SAFETY: the communicator keeps the sockets open, and they are not closed here.
    let borrow = |fd| ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
    let sockets = (3..100).filter(is_socket).map(borrow);
    sockets
        .filter(|socket| socket.peer_addr().is_ok())
        .collect()
}

/// Waits until there are a control and a data connection for each of `links`. Two ranks that dial
/// each other have one more for a moment.
fn await_links(links: usize) {
    let count = 2 * links;
    let is_reached = |_| {
        thread::sleep(Duration::from_millis(10));
        connections().len() == count
    };
    assert!(
        (0..3000).any(is_reached),
        "{} of {count}",
        connections().len()
    );
}

#[test]
fn links_open_when_a_call_first_names_their_peer() {
    pass_in_processes(7, 2, |mut place| {
        let mut settings = on_node(place.rank);
        settings.algorithms = Allowed::only(&[Family::BuiltIn(Algorithm::Ring)]);
        let mut rank = place.join(&settings).unwrap();
        let mut on_one_node = place.join(&local_settings()).unwrap();
        let mut held = |rank: &Communicator, count| {
            await_links(count);
            all_reduce(&mut on_one_node, 1).unwrap();
            rank.memory_bytes()
        };
        let unopened = held(&rank, 0);
        all_reduce(&mut rank, 1).unwrap();
        let for_ring = held(&rank, 2) - unopened;
        send(&mut rank, 0, &[3, 4], 8).unwrap();
        let peers = [4, 2, 2, 3, 3, 2, 2][place.rank];
        assert_eq!(held(&rank, peers) - unopened, for_ring / 2 * peers);
    });
}

/// A data loader that outlived its killed rank would keep the links open, and accept new ones.
#[test]
fn a_forked_child_has_no_tcp_socket() {
    pass_in_processes(2, 1, |mut place| {
        let mut rank = place.join(&on_node(place.rank)).unwrap();
        all_reduce(&mut rank, 1).unwrap();
        await_links(1);
        // SAFETY: the descriptors are only asked for their addresses, and are not closed here.
        let borrow = |fd| ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
        let sockets = Vec::from_iter((3..100).map(borrow).filter(|it| it.local_addr().is_ok()));
        // SAFETY: the child only makes system calls.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            let open = sockets.iter().filter(|it| it.local_addr().is_ok()).count();
            // SAFETY: as above.
            unsafe { nix::libc::_exit(open as i32) }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        assert!(sockets.iter().any(|it| it.peer_addr().is_err()));
        assert!(sockets.len() > connections().len());
        all_reduce(&mut rank, 2).unwrap();
    });
}

#[test]
fn a_rank_hangs_up_although_its_sockets_have_copies() {
    pass_in_processes(2, 1, |mut place| {
        let mut rank = place.join(&on_node(place.rank)).unwrap();
        all_reduce(&mut rank, 1).unwrap();
        await_links(1);
        let copies = [0, 1].map(|index| connections()[index].try_clone().unwrap());
        rank.split(None, 0).unwrap();
        drop(rank);
        assert!(copies.iter().all(|mut copy| copy.write(&[0]).is_err()));
    });
}

#[test]
fn a_links_memory_is_kept_from_forked_children() {
    pass_in_processes(2, 1, |mut place| {
        let kept = || {
            let mappings = fs::read_to_string("/proc/self/smaps").unwrap();
            let flags = mappings.lines().filter(|line| line.starts_with("VmFlags:"));
            flags.filter(|flags| flags.contains(" dc")).count()
        };
        let before = kept();
        let mut rank = place.join(&on_node(place.rank)).unwrap();
        all_reduce(&mut rank, 1).unwrap();
        assert_eq!(kept(), before + 1);
    });
}

#[test]
fn a_network_that_is_asked_for_is_used_or_is_an_error() {
    pass_in_processes(2, 2, |mut place| {
        let mut settings = on_node(place.rank);
        settings.network = Some("socket".into());
        let rank = place.join(&settings).unwrap();
        assert_eq!((rank.link_kinds(), rank.link_notice()), (vec!["tcp"], None));
        settings.network = Some("Pigeon".into());
        assert_says(place.join(&settings).map(drop), "NCCL_NET=Pigeon");
    });
}

#[test]
fn a_broken_connection_is_named_on_every_node() {
    pass_in_processes(4, 1, |mut place| {
        let mut rank = place.join(&on_node(place.rank)).unwrap();
        let outcome = all_reduce(&mut rank, 1);
        if place.rank == 2 {
            outcome.unwrap();
            // The proxy closes its other sockets once the first has broken, so these are copies.
            let copies = Vec::from_iter(connections().iter().flat_map(|it| it.try_clone()));
            for connection in copies {
                let _ = connection.shutdown(Shutdown::Both);
            }
        }
        let error = await_failure(&rank);
        assert!(
            matches!(error, Error::Disconnected { rank, peer, .. } if rank == 2 || peer == 2),
            "{error}"
        );
    });
}

#[test]
fn a_link_breaks_with_either_of_its_connections() {
    pass_in_processes(2, 2, |mut place| {
        for cut in 0..2 {
            let mut rank = place.join(&on_node(place.rank)).unwrap();
            let outcome = all_reduce(&mut rank, 1);
            if place.rank == 0 {
                outcome.unwrap();
                await_links(1);
                connections()[cut].shutdown(Shutdown::Both).unwrap();
            }
            assert_says(Err::<(), _>(await_failure(&rank)), "tcp link");
        }
    });
}

#[test]
fn a_send_and_a_receive_of_different_lengths_are_an_error() {
    pass_in_processes(2, 3, |mut place| {
        for lengths in [[1000, 999], [16, 32], [3 << 20, 2 << 20]] {
            let mut rank = place.join(&on_node(place.rank)).unwrap();
            let error = match send(&mut rank, 0, &[1], lengths[place.rank]) {
                Ok(()) if place.rank == 0 => await_failure(&rank),
                outcome => outcome.unwrap_err(),
            };
            assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        }
    });
}

mod bbr {
    use nix::sys::socket::{getsockopt, sockopt::TcpCongestion};

    use super::*;

    #[test]
    #[ignore = "needs BBR as the system's default"]
    fn both_ends_of_a_link_on_loopback_have_reno() {
        pass_in_processes(2, 1, |mut place| {
            let mut rank = place.join(&on_node(place.rank)).unwrap();
            all_reduce(&mut rank, 1).unwrap();
            await_links(1);
            let algorithms = connections()
                .into_iter()
                .map(|it| getsockopt(&*it, TcpCongestion));
            let algorithms = Vec::from_iter(algorithms.map(Result::unwrap));
            assert_eq!(algorithms, ["reno"; 2]);
            all_reduce(&mut rank, 2).unwrap();
        });
    }
}

mod namespaces {
    use std::process::Command;
    use std::sync::Barrier;

    use nix::sched::{CloneFlags, unshare};

    use super::*;

    /// Runs in the calling thread's network namespace.
    fn ip(arguments: &str) {
        let status = Command::new("ip").args(arguments.split(' ')).status();
        assert!(status.unwrap().success(), "ip {arguments}");
    }

    /// Each rank is a thread with a namespace of its own, and a cable to this thread's switch. Rank
    /// 1's also carries the bootstrap's messages for ranks 3 and 4, and 4 has no link with 1.
    #[test]
    #[ignore = "needs root and ip"]
    fn every_rank_names_a_link_that_goes_down() {
        const RANKS: usize = 6;
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        ip("link add switch up type bridge");
        let (switch, step) = (nix::unistd::gettid(), Barrier::new(RANKS + 1));
        let run = |rank: usize| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            ip(&format!(
                "link add wire up type veth peer name port{rank} netns {switch}"
            ));
            ip(&format!("address add 192.0.2.{}/24 dev wire", rank + 1));
            ip("link set lo up");
            let mut settings = on_node(rank);
            (settings.interfaces, settings.timeout) = (None, Duration::from_secs(6));
            settings.rendezvous = Some("192.0.2.1:29500".into());
            settings.algorithms = Allowed::only(&[Family::BuiltIn(Algorithm::Ring)]);
            let _ = [step.wait(), step.wait()];
            let started = UniqueId::new(&settings).and_then(|id| {
                let mut rank = Communicator::join_host(&id, rank, RANKS, &settings)?;
                all_reduce(&mut rank, 1).map(|()| rank)
            });
            let _ = [step.wait(), step.wait()];
            let error = all_reduce(&mut started.unwrap(), 2).unwrap_err();
            assert!(
                matches!(error, Error::Disconnected { rank, peer, .. } if rank == 1 || peer == 1),
                "{error}"
            );
            assert_says(Err::<(), _>(error), "tcp link");
        };
        thread::scope(|scope| {
            (0..RANKS).for_each(|rank| drop(scope.spawn(move || run(rank))));
            step.wait();
            (0..RANKS).for_each(|rank| ip(&format!("link set port{rank} up master switch")));
            let _ = [step.wait(), step.wait()];
            ip("link set port1 down");
            thread::sleep(Duration::from_secs(1));
            step.wait();
        });
    }
}

mod gpu_mps {
    use oxccl::Kernels;
    use oxccl_tests::{Backend, run_own_part_on};
    use tempfile::TempDir;

    use super::*;

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn short_copies_are_specialised_from_the_first_call() {
        let (backend, setup) = (Backend::Gpu, Setup::new(4, Source::Any, None));
        let _turn = backend.reserve_for_processes();
        pass_in_processes(setup.ranks, 2, |mut place| {
            let (mut settings, empty) = (on_two_nodes(place.rank), TempDir::new().unwrap());
            (settings.kernels, settings.protocols) =
                (Kernels::Auto, Allowed::only(&[Protocol::Ll]));
            let _first = place.join_on(backend, &settings).unwrap();
            settings.cache_dir = Some(empty.path().into());
            let mut rank = place.join_on(backend, &settings).unwrap();
            for (collective, general_calls) in [
                (Collective::Broadcast, 0),
                (Collective::AllGather, 0),
                (Collective::AllToAll, 0),
                (Collective::AllReduce, 1),
            ] {
                let trial = Case::new(collective, 1000).trial(&setup, 1);
                run_own_part_on(backend, &mut rank, vec![trial]).unwrap();
                assert_eq!(rank.general_calls(), general_calls, "{collective}");
            }
        });
    }
}
