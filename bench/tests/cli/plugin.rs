//! How `bench` finds a network plugin, and what it logs about one.

use std::process::Command;

use crate::bench::assert_all_right;
use crate::processes::{together, torchrun};

/// What Google's clusters set for TCPXO.
const GOOGLE: [(&str, &str); 9] = [
    ("NCCL_ALGO", "Ring,Tree"),
    ("NCCL_PROTO", "Simple"),
    ("NCCL_BUFFSIZE", "8388608"),
    ("NCCL_MIN_NCHANNELS", "4"),
    ("NCCL_CROSS_NIC", "0"),
    ("NCCL_P2P_NET_CHUNKSIZE", "524288"),
    ("NCCL_TUNER_PLUGIN", "libnccl-tuner.so"),
    ("NCCL_FASTRAK_NUM_FLOWS", "2"),
    ("NCCL_FASTRAK_USE_SNAP", "1"),
];

/// What rank 0 of two nodes prints, with the plugin as `file` on the loader's path.
fn bench(job: &str, file: &str, variables: &[(&'static str, &str)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/plugin/socket.c");
    let mut cc = Command::new("cc");
    let cc = cc.args(["-shared", "-fPIC", source, "-o", file]);
    assert!(cc.current_dir(&folder).status().unwrap().success());
    let shells = [0, 1].map(|rank| {
        let shell = torchrun(job, rank, 2).with("NCCL_HOSTID", &rank.to_string());
        let shell = shell.with("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
        shell.with_all(variables)
    });
    let mut outcomes = together(&shells, |_| "bench all_reduce --sizes 8,4M -n 2");
    for outcome in &outcomes {
        let text = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(
            outcome.status == 0 && !text.contains("unfinished requests"),
            "{text}"
        );
    }
    outcomes.swap_remove(0).stdout
}

#[test]
fn googles_preset_runs_over_the_default_plugin() {
    let logging = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "ENV,NET")];
    let text = bench(
        "preset",
        "libnccl-net.so",
        &[&GOOGLE[..], &logging].concat(),
    );
    let (log, table): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.contains("OXCCL "));
    assert_all_right(&table.join("\n"), 2);
    assert!(text.contains("links: plugin\n"), "{text}");
    for ending in [
        "INFO Loopback has 2 devices of 2.5 Gb/s",
        ": NCCL_FASTRAK_NUM_FLOWS, NCCL_FASTRAK_USE_SNAP, \
         NCCL_P2P_NET_CHUNKSIZE",
        "found no libnccl-tuner.so; using the cost model alone",
    ] {
        assert!(log.iter().any(|line| line.ends_with(ending)), "{text}");
    }
}

#[test]
fn a_name_is_a_suffix_and_none_is_no_plugin() {
    let named = bench(
        "named",
        "libnccl-net-loop.so",
        &[("NCCL_NET_PLUGIN", "loop")],
    );
    assert!(named.contains("links: plugin\n"), "{named}");
    let none = bench("none", "libnccl-net.so", &[("NCCL_NET_PLUGIN", "None")]);
    assert!(!none.contains("plugin"), "{none}");
}
