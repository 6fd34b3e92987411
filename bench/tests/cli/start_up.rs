//! Jobs that fail in the rendezvous: every rank must name the cause.

use crate::processes::torchrun;
use crate::{Shell, free_port};

/// `start RANK` runs a rank in the background, with its errors in the file `RANK`.
const START: &str =
    "start() { RANK=$1 LOCAL_RANK=$1 oxccl bench all_reduce --sizes 8 -n 1 2>$1 & }";

/// A job whose rendezvous is found by its name, and one that has an agreed address.
fn jobs(name: &str, ranks: usize) -> [Shell; 2] {
    let address = format!("127.0.0.1:{}", free_port());
    let shell = || torchrun(name, 0, ranks).with("NCCL_SOCKET_IFNAME", "lo");
    [shell(), shell().with("NCCL_COMM_ID", &address)]
}

#[track_caller]
fn assert_all_say(
    shell: &Shell,
    script: &str,
    ranks: impl IntoIterator<Item = usize>,
    words: &str,
) {
    shell.script(&format!("{START}\n{script}\nwait")).success();
    for rank in ranks {
        let errors = std::fs::read_to_string(shell.path(&rank.to_string())).unwrap();
        let last = errors.lines().last().unwrap_or_default();
        assert!(last.contains(words), "rank {rank}: {errors}");
    }
}

#[test]
fn all_ranks_name_the_limit_on_descriptors_that_rank_0_has_run_into() {
    for shell in jobs("descriptors", 16) {
        let script = "ulimit -n 20; for rank in {0..15}; do start $rank; done";
        assert_all_say(&shell, script, 0..16, "raise `ulimit -n`");
    }
}

#[test]
fn a_soft_limit_on_descriptors_is_raised() {
    for shell in jobs("soft", 16) {
        let script =
            "for rank in {1..15}; do start $rank; done; ulimit -S -n 20; start 0; wait $!; wait";
        let outcome = shell.script(&format!("{START}\n{script}"));
        assert_eq!(
            outcome.status,
            0,
            "{:?}",
            std::fs::read_to_string(shell.path("0"))
        );
    }
}

#[test]
fn a_rank_that_arrives_after_another_was_killed_names_that_one() {
    // A rank has arrived once it has its connection to the rendezvous and a listener.
    let script = "
        start 0; start 1; early=$!; start 2; victim=$!
        until (($(ls -l /proc/$victim/fd | grep -c socket) == 2)); do sleep 0.1; done
        sleep 0.5; kill -9 $victim
        wait $early || true
        until grep -q 'the start has failed: rank 2 is gone' 0; do sleep 0.1; ((SECONDS < 60)); done
        start 3";
    for shell in jobs("killed", 4) {
        assert_all_say(&shell, script, [0, 1, 3], "rank 2 is gone");
    }
}
