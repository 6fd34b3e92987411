//! `verbs` and `plugin` links over the test wire, with a process for each rank.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::net::{TcpListener, TcpStream};
use std::os::fd::FromRawFd;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::{Signal, raise};
use nix::sys::socket::{getsockopt, sockopt::AcceptConn};
use oxccl::algorithms::Algorithm;
use oxccl::{Allowed, Collective, Communicator, Error, Family, Protocol, Settings};
use oxccl_tests::wire::{Condition, Interface};
use oxccl_tests::{
    Backend, Case, Grouping, Message, Place, Routing, Setup, Source, Trial, await_failure,
    in_processes, largest_of_all, local_settings, pass_in_processes, run_own_part_on,
};

use crate::processes::{assert_says, conform_with};
use crate::transfers::random_messages;

/// The devices differ in latency, so that one's packets overtake the other's.
const TWO_DEVICES: &str = "rate=40000 latency=2, rate=40000 latency=60";

fn all_reduce(backend: Backend, rank: &mut Communicator, seed: u64) -> Result<(), Error> {
    let setup = Setup::new(rank.ranks(), Source::Any, None);
    let trial = Case::new(Collective::AllReduce, 100_003).trial(&setup, seed);
    run_own_part_on(backend, rank, vec![trial])
}

/// A GPU's machine is not busy, so a hang there may end sooner.
fn join(place: &mut Place, backend: Backend, mut settings: Settings) -> Communicator {
    if backend == Backend::Gpu {
        settings.timeout = Duration::from_secs(20);
    }
    place.join_on(backend, &settings).unwrap()
}

/// A communicator that does not use the wire, on which ranks wait for each other.
struct Meeting(Communicator);

impl Meeting {
    fn new(place: &mut Place) -> Self {
        Self(place.join(&local_settings()).unwrap())
    }

    fn wait(&mut self) {
        largest_of_all(&mut self.0, [0]).unwrap();
    }
}

/// Changes the `verbs` settings, as a user's variables would.
pub fn with_variables(mut settings: Settings, variables: &[(&str, &str)]) -> Settings {
    // The retries take a quarter of a second.
    let all = [("NCCL_IB_TIMEOUT", "13")].iter().chain(variables);
    settings.verbs = Settings::from_pairs(all.copied()).unwrap().verbs;
    settings
}

/// Each collective at a short and at a long, ragged count, transfers of up to 3 MiB, and an all-to-all-v.
fn each_call(backend: Backend, rank: &mut Communicator) {
    let (ranks, mut rng) = (rank.ranks(), Rng::with_seed(1));
    let (setup, mut trials) = (Setup::new(ranks, Source::Any, None), Vec::new());
    for collective in Collective::ALL
        .into_iter()
        .filter(|&it| it != Collective::Custom)
    {
        for count in [3, 400_009 / collective.shares(ranks)] {
            let case = Case::new(collective, count).with_root(rng.usize(..ranks));
            trials.push(case.trial(&setup, rng.u64(..)));
        }
    }
    let mut messages = random_messages(ranks, 8, 0, &mut rng);
    for (message, bytes) in messages.iter_mut().zip([0, 1, 5000, 70_001, 3 << 20]) {
        (message.bytes, message.to) = (bytes, (message.from + 1) % ranks);
    }
    trials.push(Trial::of_messages(ranks, &messages, Grouping::Together, 1));
    trials.push(Routing::random(ranks, 40, 14_336, &mut rng).trial(1));
    run_own_part_on(backend, rank, trials).unwrap();
}

fn both_interfaces_conform_on_every_device(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    pass_in_processes(4, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        for interface in Interface::ALL {
            let settings = interface.settings(place.rank / 2, TWO_DEVICES);
            let sent = || [0, 1].map(|device| interface.bytes_sent(device));
            let before = sent();
            let mut rank = join(&mut place, backend, settings);
            assert_eq!(rank.link_kinds()[1], interface.kind());
            each_call(backend, &mut rank);
            meeting.wait();
            for (before, after) in before.into_iter().zip(sent()) {
                assert!(
                    after - before > 1 << 20,
                    "{interface:?}: {before} to {after}"
                );
            }
        }
    });
}

fn all_name_a_killed_rank(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    let failed = in_processes(3, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        let mut ranks = Interface::ALL.map(|interface| {
            let settings = interface.settings(place.rank, TWO_DEVICES);
            let mut rank = join(&mut place, backend, settings);
            all_reduce(backend, &mut rank, 1).unwrap();
            rank
        });
        // The victim may be gone before the others have left the meeting.
        let _ = largest_of_all(&mut meeting.0, [0]);
        if place.rank == 1 {
            raise(Signal::SIGKILL).unwrap();
        }
        for rank in &mut ranks {
            assert_says(all_reduce(backend, rank, 2), "rank 1 is gone");
        }
    });
    assert!(
        matches!(failed[..], [(1, end)] if end.signal() == Some(9)),
        "{failed:?}"
    );
}

fn all_name_a_cut_link(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    pass_in_processes(3, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        for interface in Interface::ALL {
            let settings = with_variables(interface.settings(place.rank, "rate=40000"), &[]);
            let mut rank = join(&mut place, backend, settings);
            all_reduce(backend, &mut rank, 1).unwrap();
            let mut set = |condition| {
                meeting.wait();
                if place.rank == 1 {
                    interface.set_condition(0, condition);
                }
                meeting.wait();
            };
            set(Condition::Cut);
            let error = all_reduce(backend, &mut rank, 2).unwrap_err();
            assert!(
                matches!(error, Error::Disconnected { rank, peer, .. } if rank == 1 || peer == 1),
                "{error}"
            );
            for words in [
                &format!("{} link", interface.kind()),
                "wire0",
                "does not answer",
            ] {
                assert!(error.to_string().contains(words), "{error}");
            }
            set(Condition::Up);
        }
    });
}

/// Connects to each TCP port of this process, and sends what no rank would.
fn strangers() -> Vec<TcpStream> {
    // SAFETY: the descriptors are only asked what they are, and are not closed here.
    let borrow = |fd| ManuallyDrop::new(unsafe { TcpListener::from_raw_fd(fd) });
    let listeners = (3..500)
        .map(borrow)
        .filter(|it| getsockopt(&**it, AcceptConn) == Ok(true));
    let addresses = Vec::from_iter(listeners.filter_map(|it| it.local_addr().ok()));
    let mut streams = Vec::new();
    for address in addresses {
        assert!(address.ip().is_loopback(), "{address}");
        for opening in [&[][..], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096]] {
            streams.push(TcpStream::connect(address).unwrap());
            // The port may have hung up already.
            let _ = streams.last().unwrap().write_all(opening);
        }
    }
    streams
}

fn strangers_keep_no_link_from_opening(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    pass_in_processes(2, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        for interface in Interface::ALL {
            let settings = interface.settings(place.rank, TWO_DEVICES);
            let others = strangers().len();
            let mut rank = join(&mut place, backend, settings);
            let strangers = strangers();
            assert!(strangers.len() > others);
            meeting.wait();
            all_reduce(backend, &mut rank, 1).unwrap();
            drop(strangers);
            all_reduce(backend, &mut rank, 2).unwrap();
        }
    });
}

/// Both ranks of a node send in an all-gather, and only the root does in a scatter by all pairs.
fn a_rank_keeps_to_its_own_device_unless_it_sends_alone(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    pass_in_processes(4, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        for interface in Interface::ALL {
            let mut settings = interface.settings(place.rank % 2, "rate=40000, rate=40000");
            settings.algorithms = Allowed::only(&[Family::BuiltIn(Algorithm::AllPairs)]);
            let mut rank = join(&mut place, backend, settings);
            let sent = || [0, 1].map(|device| interface.own_bytes_sent(device));
            let mut fractions_of = |collective| {
                let (before, setup) = (sent(), Setup::new(4, Source::Any, None));
                let trial = Case::new(collective, 2_000_003).trial(&setup, 1);
                run_own_part_on(backend, &mut rank, vec![trial]).unwrap();
                meeting.wait();
                let bytes = [0, 1].map(|device| (sent()[device] - before[device]) as f64);
                bytes.map(|it| it / (bytes[0] + bytes[1]))
            };
            // A plugin link's stream copies a few short writes, through a device that both ends agree on.
            let fractions = fractions_of(Collective::AllGather);
            assert!(
                fractions[place.rank / 2] > 0.9,
                "{interface:?}: {fractions:?}"
            );
            let fractions = fractions_of(Collective::Scatter);
            let is_even = fractions.iter().all(|&it| it > 0.4);
            assert!(place.rank != 0 || is_even, "{interface:?}: {fractions:?}");
        }
    });
}

/// The long send fills a plugin link, so that the proxy keeps its writes. A GPU's broadcasts also run ahead.
fn a_sender_may_run_ahead_of_slow_links(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    pass_in_processes(4, 3, |mut place| {
        for interface in Interface::ALL {
            let settings = interface.settings(place.rank / 2, "rate=400");
            let mut rank = join(&mut place, backend, settings);
            let case = Case::new(Collective::Broadcast, 200_003);
            let trial = |seed| case.trial(&Setup::new(4, Source::Any, None), seed);
            let mut trials = Vec::from_iter((0..20).map(trial));
            trials.push(Trial::of_message(4, 0, 2, 8_000_003));
            run_own_part_on(backend, &mut rank, trials).unwrap();
        }
    });
}

/// The root makes empty calls until the call log has forgotten the one that differs, so only its hash tells.
fn a_rank_that_lags_beyond_the_call_log_refuses_another_calls_data(backend: Backend) {
    const EMPTY_CALLS: usize = 20_000;
    let _turn = backend.reserve_for_processes();
    pass_in_processes(2, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        let setup = Setup::new(2, Source::Any, None);
        let broadcast = |count| vec![Case::new(Collective::Broadcast, count).trial(&setup, 1)];
        for interface in Interface::ALL {
            let settings = interface.settings(place.rank, "");
            let mut rank = join(&mut place, backend, settings);
            run_own_part_on(backend, &mut rank, broadcast(1)).unwrap();
            if place.rank == 0 {
                run_own_part_on(backend, &mut rank, broadcast(2)).unwrap();
                for _ in 0..EMPTY_CALLS {
                    run_own_part_on(backend, &mut rank, broadcast(0)).unwrap();
                }
                run_own_part_on(backend, &mut rank, broadcast(1)).unwrap();
            }
            meeting.wait();
            if place.rank == 1 {
                let error = run_own_part_on(backend, &mut rank, broadcast(1)).unwrap_err();
                assert!(matches!(error, Error::Mismatch { .. }), "{error}");
            }
            meeting.wait();
        }
    });
}

on_both_backends!(
    #[ignore = "needs OXCCL_TEST_WIRE"]
    a_rank_keeps_to_its_own_device_unless_it_sends_alone,
    #[ignore = "needs OXCCL_TEST_WIRE"]
    a_sender_may_run_ahead_of_slow_links,
    #[ignore = "needs OXCCL_TEST_WIRE"]
    a_rank_that_lags_beyond_the_call_log_refuses_another_calls_data,
    #[ignore = "needs OXCCL_TEST_WIRE"]
    all_name_a_killed_rank,
    #[ignore = "needs OXCCL_TEST_WIRE"]
    all_name_a_cut_link,
    #[ignore = "needs OXCCL_TEST_WIRE"]
    strangers_keep_no_link_from_opening,
);

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn cpu_ranks_conform_on_every_device() {
    both_interfaces_conform_on_every_device(Backend::Host);
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn a_broadcast_sends_little_but_its_payload() {
    pass_in_processes(2, 2, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        let settings = Interface::Verbs.settings(place.rank, "rate=40000");
        let mut rank = place.join(&settings).unwrap();
        for count in (0..8).map(|step| 200_000 + 170_003 * step) {
            let before = Interface::Verbs.bytes_sent(0);
            let case = Case::new(Collective::Broadcast, count);
            let trial = case.trial(&Setup::new(2, Source::Any, None), 1);
            run_own_part_on(Backend::Host, &mut rank, vec![trial]).unwrap();
            meeting.wait();
            let sent = Interface::Verbs.bytes_sent(0) - before;
            if place.rank == 0 {
                // Flags take about 1,000 bytes here, and whole cells would add up to 11,000.
                let payload = 4 * count as u64;
                assert!(
                    (payload..payload + 3000).contains(&sent),
                    "{sent} for {payload}"
                );
            }
        }
    });
}

/// Writes that are cut into a long and a short piece must not leave all the long ones to one device.
#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn devices_carry_equal_shares_whatever_the_writes_length() {
    pass_in_processes(2, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        for interface in Interface::ALL {
            let settings = interface.settings(place.rank, "rate=40000, rate=40000");
            let mut rank = place.join(&settings).unwrap();
            let sent = || [0, 1].map(|device| interface.bytes_sent(device));
            for count in (0..6).map(|step| 70_001 + 20_000 * step) {
                let (before, setup) = (sent(), Setup::new(2, Source::Any, None));
                let trial = Case::new(Collective::AllGather, count).trial(&setup, 1);
                run_own_part_on(Backend::Host, &mut rank, vec![trial; 10]).unwrap();
                meeting.wait();
                let [a, b] = [0, 1].map(|device| (sent()[device] - before[device]) as f64);
                assert!(
                    a.min(b) > 0.9 * a.max(b),
                    "{interface:?}, {count}: {a} and {b}"
                );
            }
        }
    });
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn each_built_in_conforms_over_verbs() {
    conform_with(4, &[Protocol::Simple], |rank| {
        Interface::Verbs.settings(rank % 2, TWO_DEVICES)
    });
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn each_built_in_conforms_over_the_plugin() {
    conform_with(4, &[Protocol::Simple], |rank| {
        Interface::Plugin.settings(rank % 2, TWO_DEVICES)
    });
}

/// These are lower bounds, which no load on the machine can break.
#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn nothing_beats_a_devices_rate_or_latency() {
    const BYTES: usize = 500_000;
    pass_in_processes(4, 3, |mut place| {
        let mut meeting = Meeting::new(&mut place);
        // Rank 0 moves `BYTES` in 0.1 s each way. A packet of rank 3 takes half of its latency.
        let devices = ["rate=40", "", "", "latency=400000"][place.rank];
        for interface in Interface::ALL {
            let mut rank = place
                .join(&interface.settings(place.rank, devices))
                .unwrap();
            for (pairs, bytes) in [
                (&[(0, 1), (0, 2)][..], BYTES),
                (&[(1, 0), (2, 0)], BYTES),
                (&[(3, 1)], 8),
            ] {
                let message = |&(from, to)| Message {
                    from,
                    to,
                    bytes,
                    shifted: false,
                };
                let messages = Vec::from_iter(pairs.iter().map(message));
                let trial = Trial::of_messages(4, &messages, Grouping::Together, 1);
                let start = Instant::now();
                meeting.wait();
                run_own_part_on(Backend::Host, &mut rank, vec![trial]).unwrap();
                meeting.wait();
                let time = start.elapsed();
                assert!(time >= Duration::from_millis(200), "{pairs:?}: {time:?}");
            }
        }
    });
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn events_end_a_link_that_no_completion_would_and_explain_one_that_fails() {
    let cases = [
        (
            Condition::DeviceFatal,
            "0",
            "the device has had a fatal error",
        ),
        (
            Condition::QueueFatal,
            "0",
            "a queue pair has had a fatal error",
        ),
        (Condition::Down, "13", "wire0 has gone down"),
    ];
    pass_in_processes(2, 1 + cases.len(), |mut place| {
        let mut meeting = Meeting::new(&mut place);
        let is_struck = place.rank == 0;
        for (condition, timeout, words) in cases {
            // Only the rank that is struck can run out of retries.
            let timeout = [("NCCL_IB_TIMEOUT", if is_struck { timeout } else { "0" })];
            let settings = with_variables(Interface::Verbs.settings(place.rank, ""), &timeout);
            let mut rank = place.join(&settings).unwrap();
            all_reduce(Backend::Host, &mut rank, 1).unwrap();
            meeting.wait();
            if is_struck {
                Interface::Verbs.set_condition(0, condition);
            }
            assert_says(all_reduce(Backend::Host, &mut rank, 2), words);
            assert_says(Err::<(), _>(await_failure(&rank)), "verbs link");
            Interface::Verbs.set_condition(0, Condition::Up);
        }
    });
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn a_call_outlasts_a_short_outage_of_its_port() {
    pass_in_processes(2, 1, |mut place| {
        let mut rank = place
            .join(&Interface::Verbs.settings(place.rank, ""))
            .unwrap();
        all_reduce(Backend::Host, &mut rank, 1).unwrap();
        Interface::Verbs.set_condition(0, Condition::Down);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(600));
                Interface::Verbs.set_condition(0, Condition::Up);
            });
            all_reduce(Backend::Host, &mut rank, 2).unwrap();
        });
    });
}

mod gpu_mps {
    use super::*;

    #[test]
    #[ignore = "needs a GPU, MPS and OXCCL_TEST_WIRE"]
    fn ranks_conform_on_every_device() {
        both_interfaces_conform_on_every_device(Backend::Gpu);
    }

    #[test]
    #[ignore = "needs a GPU, MPS and OXCCL_TEST_WIRE"]
    fn links_reach_gpu_memory_in_each_way_or_else_stage() {
        let cases = [
            (Interface::Verbs, "wire0", "1", true),
            (Interface::Verbs, "wire1", "1", true),
            (Interface::Verbs, "wire0", "0", false),
            (Interface::Plugin, "wire", "1", true),
        ];
        let backend = Backend::Gpu;
        let _turn = backend.reserve_for_processes();
        pass_in_processes(2, cases.len(), |mut place| {
            for case @ (interface, device, allows_dma_buf, is_direct) in cases {
                let variables = [
                    ("NCCL_IB_HCA", device),
                    ("NCCL_DMABUF_ENABLE", allows_dma_buf),
                    ("NCCL_NET_GDR_LEVEL", "SYS"),
                ];
                let settings = interface.settings(place.rank, "gpu=dma-buf, gpu=peermem");
                let settings = with_variables(settings, &variables);
                let mut rank = join(&mut place, backend, settings);
                // Whether the wire moves at least 1 MiB of GPU memory for a trial that crosses it with more.
                let mut is_direct_for = |trial| {
                    let before = interface.gpu_bytes();
                    run_own_part_on(backend, &mut rank, vec![trial]).unwrap();
                    interface.gpu_bytes() - before >= 1 << 20
                };
                let setup = Setup::new(2, Source::Any, None);
                let sum = Case::new(Collective::AllReduce, 1_000_003).trial(&setup, 1);
                assert_eq!(is_direct_for(sum), is_direct, "a collective in {case:?}");
                let message = |(from, to)| Message {
                    from,
                    to,
                    bytes: 3 << 20,
                    shifted: true,
                };
                let swap =
                    Trial::of_messages(2, &[(0, 1), (1, 0)].map(message), Grouping::Together, 1);
                assert_eq!(is_direct_for(swap), is_direct, "transfers in {case:?}");
            }
        });
    }
}
