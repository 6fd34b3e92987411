//! `verbs` links between CPU ranks, over the kernel's Soft-RoCE driver. `tests/softroce-suite`
//! runs these one at a time in a guest whose four devices make two pretend nodes.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use fastrand::Rng;
use nix::sys::signal::{Signal, raise};
use nix::unistd::Pid;
use oxccl::algorithms::Algorithm;
use oxccl::{Allowed, Collective, Communicator, Family, Settings, UniqueId};
use oxccl_tests::{
    Case, Grouping, Message, Routing, Setup, Source, Trial, in_processes, local_settings,
    pass_in_processes, run_own_part,
};

use crate::blame::{Finally, share_pid};
use crate::network::send;
use crate::processes::{all_reduce, assert_says, on_threads};

/// Even ranks have `rxe0` and `rxe1`, and odd ranks `rxe2` and `rxe3`. Control connections are on loopback.
fn on_two_nodes(rank: usize) -> Settings {
    let mut settings = local_settings();
    settings.host_id = Some((rank % 2).to_string());
    settings.network = Some("IB".into());
    settings.verbs.enabled = true;
    settings.verbs.ports = ["rxe0,rxe1", "rxe2,rxe3"][rank % 2].parse().ok();
    settings.verbs.timeout = 14;
    settings.max_blocks = Some(2);
    settings
}

/// Runs a shell command, but never outside the guest, whose network it may change.
fn in_guest(command: &str) -> String {
    assert!(env::var_os("SOFTROCE_GUEST").is_some(), "not in the guest");
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs its command when the test ends, in whatever way.
struct Repair(&'static str);

impl Drop for Repair {
    fn drop(&mut self) {
        in_guest(self.0);
    }
}

fn packets_sent() -> [u64; 4] {
    [0, 1, 2, 3].map(|device| {
        let file = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/sent_pkts");
        fs::read_to_string(file).unwrap().trim().parse().unwrap()
    })
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn four_ranks_conform_on_two_nodes() {
    let mut rng = Rng::with_seed(1);
    for algorithm in Algorithm::ALL {
        let setup = Setup::new(4, Source::BuiltIn(algorithm), None);
        let mut trials = Vec::new();
        for collective in Collective::ALL
            .into_iter()
            .filter(|&it| algorithm.serves(it))
        {
            // The longer is ragged, and wraps round the FIFOs.
            for count in [1, 20_011 / collective.shares(4)] {
                let root = rng.usize(..4);
                let case = Case::new(collective, count).with_root(root);
                trials.push(case.trial(&setup, rng.u64(..)));
            }
        }
        let message = |(from, to, bytes)| Message {
            from,
            to,
            bytes,
            shifted: rng.bool(),
        };
        let messages = [(0, 1, 0), (0, 1, 1), (1, 2, 5000), (3, 0, 70_001)].map(message);
        trials.push(Trial::of_messages(4, &messages, Grouping::Together, 1));
        trials.push(Routing::random(4, 20, 1001, &mut rng).trial(1));
        let id = UniqueId::new(&local_settings()).unwrap();
        on_threads(0..4, |rank| {
            let mut settings = on_two_nodes(rank);
            settings.algorithms = Allowed::only(&[Family::BuiltIn(algorithm)]);
            settings.buffer_bytes = Some(16 << 10);
            let mut rank = Communicator::join_host(&id, rank, 4, &settings).unwrap();
            assert_eq!(rank.link_kinds(), ["host", "verbs"]);
            run_own_part(&mut rank, trials.clone()).unwrap();
        });
    }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn every_device_carries_its_share_in_spite_of_lost_packets() {
    const COUNT: usize = 500_003;
    let _repair = Repair("for n in 0 1 2 3; do tc qdisc del dev roce$n root; done");
    let before = packets_sent();
    pass_in_processes(2, 1, |mut place| {
        if place.rank == 0 {
            in_guest("for n in 0 1 2 3; do tc qdisc add dev roce$n root netem loss 1%; done");
        }
        let mut settings = on_two_nodes(place.rank);
        settings.algorithms = Allowed::only(&[Family::BuiltIn(Algorithm::Ring)]);
        (settings.buffer_bytes, settings.verbs.queue_pairs) = (Some(256 << 10), 2);
        let mut rank = place.join(&settings).unwrap();
        assert_eq!(rank.link_kinds(), ["verbs"]);
        let setup = Setup::new(2, Source::BuiltIn(Algorithm::Ring), None);
        let trial = Case::new(Collective::AllReduce, COUNT).trial(&setup, 1);
        run_own_part(&mut rank, vec![trial]).unwrap();
        send(&mut rank, 0, &[1], 300_001).unwrap();
    });
    // A rank sends 4 bytes for each element, half of them through each device.
    let share = (4 * COUNT / 2 / 4096) as u64;
    for (before, after) in before.into_iter().zip(packets_sent()) {
        assert!(after - before > share * 9 / 10, "{before} to {after}");
    }
    let queues = in_guest("tc -s qdisc show | grep -A1 netem");
    assert!(queues.matches("(dropped 0,").count() < 4, "{queues}");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_link_has_the_queue_pairs_asked_for_and_leaves_nothing_behind() {
    pass_in_processes(2, 2, |mut place| {
        // A line like `0: rxe0: pd 1 cq 1 qp 1 ...`, for the rank's first device.
        let command = format!("rdma resource show rxe{}", 2 * place.rank);
        let queue_pairs = |line: &str| {
            let mut words = line.split(' ').skip_while(|&word| word != "qp");
            words.nth(1).unwrap().parse::<u8>().unwrap()
        };
        let before = in_guest(&command);
        for pairs in [1, 3] {
            let mut settings = on_two_nodes(place.rank);
            settings.verbs.queue_pairs = pairs;
            let mut rank = place.join(&settings).unwrap();
            all_reduce(&mut rank, 1).unwrap();
            let during = in_guest(&command);
            assert_eq!(queue_pairs(&during), queue_pairs(&before) + pairs);
            // The peer must not close the link until we have counted.
            all_reduce(&mut rank, 2).unwrap();
        }
        assert_eq!(in_guest(&command), before);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn all_ranks_name_a_killed_one() {
    let failed = in_processes(3, 1, |mut place| {
        let mut rank = place.join(&on_two_nodes(place.rank)).unwrap();
        let first = all_reduce(&mut rank, 1);
        if place.rank == 1 {
            raise(Signal::SIGKILL).unwrap();
        }
        assert_says(
            first.and_then(|()| all_reduce(&mut rank, 2)),
            "rank 1 is gone",
        );
    });
    assert!(
        matches!(failed[..], [(1, end)] if end.signal() == Some(9)),
        "{failed:?}"
    );
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn all_ranks_name_a_stopped_one_and_go_on_without_it() {
    const STOPPED: usize = 2;
    pass_in_processes(3, 3, |mut place| {
        // No deadline is near while the processes start.
        let mut all = place.join(&local_settings()).unwrap();
        let pid = share_pid(&mut all, (place.rank == STOPPED).then(Pid::this));
        let mut settings = on_two_nodes(place.rank);
        settings.timeout = Duration::from_secs(5);
        let mut rank = place.join(&settings).unwrap();
        all_reduce(&mut rank, 1).unwrap();
        all_reduce(&mut all, 1).unwrap();
        if place.rank == STOPPED {
            return raise(Signal::SIGSTOP).unwrap();
        }
        let _waker = Finally(pid, Signal::SIGCONT);
        let words = "rank 2 is at fault: it does not answer";
        assert_says(all_reduce(&mut rank, 2), words);
        place.ranks = 2;
        let mut rest = place.join(&on_two_nodes(place.rank)).unwrap();
        assert_eq!(rest.link_kinds(), ["verbs"]);
        all_reduce(&mut rest, 3).unwrap();
    });
}

/// Has rank 0 break the network once its link is open, and then send. Both ranks must say `words`.
fn fail_after(command: &str, settings_of: impl Fn(usize) -> Settings, words: &[&str]) {
    pass_in_processes(2, 2, |mut place| {
        let mut rank = place.join(&settings_of(place.rank)).unwrap();
        let mut over_shared_memory = place.join(&local_settings()).unwrap();
        all_reduce(&mut rank, 1).unwrap();
        all_reduce(&mut over_shared_memory, 1).unwrap();
        if place.rank == 0 {
            in_guest(command);
        }
        all_reduce(&mut over_shared_memory, 2).unwrap();
        // It is longer than the FIFO, so the sender waits too.
        let message = send(&mut rank, 0, &[1], 1 << 20).unwrap_err().to_string();
        assert!(words.iter().all(|it| message.contains(it)), "{message}");
        assert_says(all_reduce(&mut rank, 1), "rank");
        all_reduce(&mut over_shared_memory, 3).unwrap();
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn both_ends_learn_that_a_port_is_down() {
    let _repair = Repair(
        "ip link set roce1 up
         timeout 30 sh -c 'until rdma link show rxe1/1 | grep -q ACTIVE; do sleep 0.1; done'",
    );
    let words = [
        "verbs link",
        "rxe1 (RoCE v2 GID 1 10.77.0.2)",
        "rxe3",
        "10.77.0.4",
    ];
    fail_after("ip link set roce1 down", on_two_nodes, &words);
}

const DROP_ALL: &str = "tc qdisc add dev port3 root netem loss 100%";
const DROP_NONE: &str = "tc qdisc del dev port3 root";

#[test]
#[ignore = "needs tests/softroce-vm"]
fn both_ends_learn_that_retries_ran_out() {
    let _repair = Repair(DROP_NONE);
    let settings_of = |rank| {
        let mut settings = on_two_nodes(rank);
        (settings.verbs.timeout, settings.verbs.retries) = (16, 6);
        settings
    };
    let words = ["10.77.0.2", "10.77.0.4", "status 12", "does not answer"];
    fail_after(DROP_ALL, settings_of, &words);
}

/// Soft-RoCE takes the default of 7 retries to mean no limit.
#[test]
#[ignore = "needs tests/softroce-vm"]
fn endless_retries_meet_the_deadline() {
    let _repair = Repair(DROP_NONE);
    let settings_of = |rank| {
        let mut settings = on_two_nodes(rank);
        settings.timeout = Duration::from_secs(6);
        settings
    };
    fail_after(
        DROP_ALL,
        settings_of,
        &["OXCCL_TIMEOUT", "rank 0", "rank 1"],
    );
}
