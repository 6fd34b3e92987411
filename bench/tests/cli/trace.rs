//! `bench --trace`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::Shell;

fn trace_of(shell: &Shell, arguments: &str) -> Value {
    shell.ok(&format!("bench all_reduce {arguments} --trace t.json"));
    shell.json("t.json")
}

/// Perfetto misplaces or drops a slice that overlaps another on its track without lying inside it.
#[test]
fn events_nest_on_their_tracks_and_name_every_line_of_the_file() {
    for protocol in ["LL", "Simple", "Direct"] {
        let shell = Shell::new().with("NCCL_PROTO", protocol);
        let file = shell.ok("gen ring all_reduce --ranks 3");
        shell.write("ring.xml", &file);
        let trace = trace_of(&shell, "--schedule ring.xml --sizes 600K -n 2");
        let mut lasts = BTreeMap::new();
        let mut tasks = BTreeSet::new();
        let events = trace["traceEvents"].as_array().unwrap();
        for event in events.iter().filter(|event| event["ph"] == "X") {
            let track = [&event["pid"], &event["tid"]].map(|id| id.as_u64().unwrap());
            let [start, length] =
                ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round());
            let last = lasts.entry(track).or_insert(start..start);
            if event["name"] == "wait" {
                assert!(start == last.start && start + length <= last.end, "{event}");
            } else {
                // With no gap, so the trace is of one call.
                assert_eq!(start, last.end, "{event}");
                *last = start..start + length;
                tasks.insert(event["args"]["task"].as_str().unwrap());
            }
        }
        let steps = tasks
            .iter()
            .map(|&task| trace["otherData"]["tasks"][task].to_string());
        let steps: String = steps.collect();
        let lines = (1..)
            .zip(file.lines())
            .filter(|(_, line)| line.contains("<step "));
        let lines: Vec<_> = lines.collect();
        assert!(lines.len() >= 15);
        for (number, line) in lines {
            assert!(
                steps.contains(&format!("line {number})")),
                "{protocol}: {line}"
            );
        }
        assert_eq!(trace["otherData"]["is_cut_short"], false);
    }
}

#[test]
fn a_long_call_is_cut_short_and_a_sweep_is_refused() {
    let shell = (Shell::new().with("NCCL_BUFFSIZE", "1")).with("NCCL_PROTO", "LL");
    let trace = trace_of(&shell, "-g 2 --sizes 16M -n 1 -c 0 --placement out");
    assert_eq!(trace["otherData"]["is_cut_short"], true);
    shell.fails(
        "bench all_reduce --sizes 1K,2K --trace t.json",
        1,
        "one size",
    );
    shell.fails("bench sendrecv --trace t.json", 1, "no schedule");
}
