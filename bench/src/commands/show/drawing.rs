//! The data that the page's scripts draw. `assets/model.js` describes it.

use oxccl::algorithms::tools::{Culprit, Moves, trace};
use oxccl::algorithms::{Location, Refusal, Schedule, Step};
use serde_json::{Value, json};

use super::subject::Subject;

/// The most blocks, steps and chunks that are drawn, so that a browser stays responsive.
pub const ITEMS: u64 = 500_000;

/// The page's data, or `None` if the schedule is too large to draw.
pub fn data(schedule: &Schedule, subject: &Subject) -> Option<Value> {
    let blocks = || {
        let programs = schedule.programs.iter().enumerate();
        programs.flat_map(|(rank, program)| program.blocks.iter().map(move |block| (rank, block)))
    };
    let steps = || blocks().flat_map(|(_, block)| &block.steps);
    // A malformed schedule is not run, so its counts cost nothing.
    let runs = subject.traffic.is_some();
    let cost = |chunks: u32| if runs { u64::from(chunks.max(1)) } else { 1 };
    let moved: u64 = steps().map(|step| cost(step.count)).sum();
    let held = schedule.ranks() as u64 * cost(schedule.chunks);
    if blocks().count() as u64 + moved + held > ITEMS {
        return None;
    }

    let culprits = (subject.checked.outcome.as_ref().err()).map_or(&[][..], Refusal::culprits);
    let faulty = culprits.first().and_then(|culprit| culprit.placement);
    let placement = faulty.or(schedule.placements().next());
    let run = (placement.filter(|_| runs)).and_then(|placement| trace(schedule, placement));
    let blocks = blocks().map(|(rank, block)| {
        json!({
            "rank": rank,
            "send": block.send.map(|peer| peer.0),
            "recv": block.recv.map(|peer| peer.0),
            "channel": block.channel,
            "steps": Vec::from_iter(block.steps.iter().map(step)),
        })
    });
    let links = subject.traffic.iter().flat_map(|traffic| {
        let links = traffic.links.iter();
        links.map(|((from, to), &chunks)| json!([from, to, chunks, traffic.amount(chunks)]))
    });
    Some(json!({
        "ranks": schedule.ranks(),
        "blocks": Vec::from_iter(blocks),
        "links": Vec::from_iter(links),
        "culprits": Vec::from_iter(culprits.iter().map(culprit)),
        "placement": placement.map(|placement| placement.to_string()),
        "run": run.as_ref().map(self::run),
    }))
}

fn location(at: Location) -> Value {
    json!([at.buffer.name(), at.chunk])
}

fn step(step: &Step) -> Value {
    json!([
        step.kind.name(),
        step.kind.source().map(location),
        step.kind.destination().map(location),
        step.count,
        step.dependency.map(|on| [on.block, on.step]),
        step.line,
    ])
}

fn culprit(culprit: &Culprit) -> Value {
    let chunk = culprit
        .chunk
        .map(|(rank, at)| json!([rank.0, at.buffer.name(), at.chunk]));
    json!([culprit.step, culprit.other, chunk])
}

fn run(trace: &Moves) -> Value {
    let moves = trace.moves.iter();
    json!({
        "times": trace.times,
        "senders": trace.senders,
        "moves": Vec::from_iter(moves.map(|done| json!([done.step, done.sources]))),
        "i": trace.inputs,
        "o": trace.outputs,
    })
}
