//! `bench --trace`: one call, in the JSON trace format that Perfetto opens.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use oxccl::tools::{SourceStep, Trace};
use serde_json::{Value, json};

use super::files::{Output, Outputs};
use crate::cli::Operation;
use crate::harness::{Case, Harness, Oxccl, Sweep, oxccl_call};
use crate::launch::is_leader;

/// Steps named in each event. `otherData` has them all.
const STEPS_SHOWN: usize = 4;
/// The track ids of each block: more than it has warps.
const TRACKS_PER_BLOCK: u32 = 100;

fn describe(step: &SourceStep) -> String {
    let line = match step.line {
        0 => String::new(),
        line => format!(", line {line}"),
    };
    let (rank, block, index, kind) = (step.rank, step.block, step.step, step.kind);
    format!("rank {rank} block {block} step {index} ({kind}{line})")
}

/// The kinds of step, each once, such as `s+r+re`.
fn title(steps: &[SourceStep]) -> String {
    let mut kinds: Vec<_> = steps.iter().map(|step| step.kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    match kinds.is_empty() {
        true => "added copy".into(),
        false => kinds.join("+"),
    }
}

/// Claims the file now, so that a bad path costs no run. Other processes add their rank to its name.
pub fn claim(path: &Path, sweep: &mut Sweep, outputs: &mut Outputs) -> Result<Output> {
    ensure!(
        matches!(sweep.options.operation, Operation::Collective(_)),
        "--trace follows a schedule's steps, and {} has no schedule",
        sweep.options.operation
    );
    ensure!(
        sweep.rows().nth(1).is_none(),
        "--trace needs one size, type, operator and root"
    );
    sweep.settings.traces = true;
    sweep
        .notices
        .push("Tracing is on, which slows every call".into());
    let path = match is_leader() {
        true => path.into(),
        false => path.with_extension(format!("{}.json", sweep.team.process())),
    };
    outputs.claim(&path)
}

/// Writes the call that the ranks have just finished. Gives a line for the table's footer.
pub fn write(
    file: &Output,
    harness: &mut Harness,
    ours: &mut Oxccl,
    case: &Case,
) -> Result<String> {
    let (Operation::Collective(collective), 1..) = (case.operation, case.count) else {
        bail!("--trace needs a call that moves data");
    };
    let mut traces = Vec::new();
    for arguments in harness.call(case) {
        let call = oxccl_call(collective, case, &arguments);
        traces.push((
            arguments.rank,
            ours.ranks[arguments.local].last_trace(&call)?,
        ));
    }
    let tracks = traces.iter().flat_map(|(_, trace)| &trace.tracks);
    let is_cut_short = tracks
        .clone()
        .any(|track| track.is_full && !track.events.is_empty());
    let first = tracks
        .flat_map(|track| &track.events)
        .map(|event| event.start)
        .min();
    let firsts = harness.sweep.team.gather("to read its trace", first)?;
    let epoch = firsts.into_iter().flatten().min().unwrap_or(0);
    let (mut events, mut tasks) = (Vec::new(), BTreeMap::new());
    for (rank, trace) in traces {
        events.extend(events_of(rank, &trace, epoch, &mut tasks));
    }
    let document = json!({
        "displayTimeUnit": "ns",
        "traceEvents": events,
        "otherData": { "tasks": tasks, "is_cut_short": is_cut_short },
    });
    file.write(&format!("{document}\n"))?;
    let path = file.path().display();
    let part = match is_cut_short {
        true => ". It holds only the first part: a smaller size fits whole",
        false => "",
    };
    Ok(format!(
        "Trace of the last call {}, for ui.perfetto.dev: {path}{part}",
        case.placement
    ))
}

/// One rank's events. `epoch` is the time, in nanoseconds, that the file calls 0. `tasks` gets all
/// steps of each task, by the task's name.
fn events_of(
    rank: usize,
    trace: &Trace,
    epoch: u64,
    tasks: &mut BTreeMap<String, Vec<String>>,
) -> Vec<Value> {
    let name = |of: &str, tid: u32, name: String| {
        json!({
            "ph": "M", "name": of, "pid": rank, "tid": tid, "args": { "name": name },
        })
    };
    let mut events = vec![name("process_name", 0, format!("rank {rank}"))];
    let mut known = BTreeMap::new();
    for track in trace.tracks.iter().filter(|track| !track.events.is_empty()) {
        let tid = (track.block + 1) * TRACKS_PER_BLOCK + track.warp.unwrap_or(0);
        let warp = track
            .warp
            .map_or(String::new(), |warp| format!(" warp {warp}"));
        events.push(name(
            "thread_name",
            tid,
            format!("block {}{warp}", track.block),
        ));
        for event in &track.events {
            let task = format!("rank {rank} {} task {}", trace.protocol(event), event.task);
            let (title, steps) = known.entry(task.clone()).or_insert_with(|| {
                let steps = trace.steps(event);
                let all: Vec<_> = steps.iter().map(describe).collect();
                let mut shown = all[..all.len().min(STEPS_SHOWN)].join("; ");
                if let Some(more @ 1..) = all.len().checked_sub(STEPS_SHOWN) {
                    shown += &format!("; {more} more");
                }
                tasks.insert(task.clone(), all);
                (title(&steps), shown)
            });
            let span = |name: &str, nanoseconds: u64, args: Value| {
                let start = event.start.saturating_sub(epoch) as f64 / 1e3;
                let duration = nanoseconds as f64 / 1e3;
                json!({
                    "ph": "X", "name": name, "pid": rank, "tid": tid,
                    "ts": start, "dur": duration, "args": args,
                })
            };
            let length = event.end.saturating_sub(event.start);
            let args = json!({ "task": task, "tick": event.tick, "steps": steps });
            events.push(span(title, length, args));
            if event.waited > 0 {
                events.push(span("wait", event.waited.min(length), json!({})));
            }
        }
    }
    events
}
