//! `bench` over `verbs` links, on two pretend nodes of `tests/softroce-suite`'s guest.

use std::process::Command;

use crate::bench::assert_all_right;
use crate::processes::{succeed_together, torchrun};
use crate::{Shell, assert_has};

const BENCH: &str = "bench all_reduce --sizes 8,200K -n 1 -w 0";

fn nodes(variables: &[(&'static str, &str)]) -> [Shell; 2] {
    [(0, "rxe0,rxe1:1"), (1, "^=rxe0,rxe1")].map(|(rank, ports)| {
        let shell = torchrun("softroce", rank, 2).with("NCCL_HOSTID", &rank.to_string());
        let shell = shell.with("NCCL_IB_HCA", ports).with("NCCL_DEBUG", "INFO");
        let shell = shell
            .with("NCCL_DEBUG_FILE", "log")
            .with("NCCL_MAX_CTAS", "2");
        shell.with_all(variables)
    })
}

/// Runs a shell script, but never outside the guest, whose network it may change.
fn in_guest(script: &str) {
    assert!(std::env::var_os("SOFTROCE_GUEST").is_some(), "no guest");
    let mut command = Command::new("timeout");
    let status = command.args(["120", "sh", "-ec", script]).status();
    assert!(status.unwrap().success(), "{script}");
}

/// Rank 0's table and log must hold all `words`.
#[track_caller]
fn succeeds(shells: &[Shell], words: &[&str]) {
    let table = succeed_together(shells, BENCH);
    assert_all_right(&table, 2);
    let log = std::fs::read_to_string(shells[0].path("log")).unwrap();
    assert_has(&(table + &log), words);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_header_names_verbs_and_the_devices_and_the_log_their_partners() {
    let words = [
        "links: verbs\n",
        "rank 0: rxe0, rxe1\n",
        "rxe0 (RoCE v2 GID 1 10.77.0.1) to rxe2 (RoCE v2 GID 1 10.77.0.3), rxe1 (",
        "queue pairs on each: 1; through host memory, since the rank has no GPU",
    ];
    succeeds(&nodes(&[]), &words);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn one_device_with_several_queue_pairs_serves_two() {
    let [first, second] = nodes(&[("NCCL_IB_QPS_PER_CONNECTION", "4")]);
    let words = ["rank 0: rxe1\n", "to rxe2", "to rxe3", "pairs on each: 4"];
    succeeds(&[first.with("NCCL_IB_HCA", "=rxe1"), second], &words);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_named_gid_is_used_across_a_gap_and_its_subnet_decides_the_partner() {
    // Each device gets GIDs 2 and 3, and loses the first.
    let script = "for n in 0 1 2 3; do
        ip address add 10.78.$n.1/24 dev roce$n
        ip address add 10.79.$(( (n + 1) / 2 % 2 )).$((n + 1))/24 dev roce$n
    done
    until [ -n \"$(cat /sys/class/infiniband/rxe3/ports/1/gid_attrs/types/3)\" ]; do sleep 0.1; done
    for n in 0 1 2 3; do ip address del 10.78.$n.1/24 dev roce$n; done";
    in_guest(script);
    let words = ["rxe0 (RoCE v2 GID 3 10.79.0.1) to rxe3 (RoCE v2 GID 3 10.79.0.4)"];
    succeeds(&nodes(&[("NCCL_IB_GID_INDEX", "3")]), &words);
    in_guest("for n in 0 1 2 3; do ip address flush dev roce$n to 10.79.0.0/16; done");
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn ranks_that_cannot_use_verbs_use_tcp_and_say_why() {
    for (name, value, why) in [
        ("NCCL_IB_DISABLE", "1", "on rank 1, NCCL_IB_DISABLE=1"),
        (
            "NCCL_IB_HCA",
            "mlx5",
            "rxe3:1 is left out by NCCL_IB_HCA=mlx5",
        ),
        (
            "NCCL_IB_GID_INDEX",
            "9",
            "has no GID at NCCL_IB_GID_INDEX=9",
        ),
        ("NCCL_IB_GID_INDEX", "0", "cannot talk to rank 1's rxe2"),
    ] {
        let [first, second] = nodes(&[]);
        succeeds(&[first, second.with(name, value)], &["links: tcp\n", why]);
    }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn too_little_locked_memory_names_the_limit_on_both_nodes() {
    let [first, second] = nodes(&[]);
    // Root may lock any amount, unless it gives up that right.
    let limited = Command::new("setpriv")
        .args(["--bounding-set=-ipc_lock", "prlimit", "--memlock=65536"])
        .arg(env!("CARGO_BIN_EXE_oxccl"))
        .args(BENCH.split(' '))
        .current_dir(&second.folder)
        .envs(second.variables.iter().cloned())
        .stderr(std::process::Stdio::piped())
        .spawn();
    first.fails(BENCH, 1, "raise `ulimit -l`");
    let errors = String::from_utf8(limited.unwrap().wait_with_output().unwrap().stderr).unwrap();
    assert!(errors.contains("raise `ulimit -l`"), "{errors}");
}
