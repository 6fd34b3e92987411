//! A schedule in a few lines.

use oxccl::algorithms::dataflow::{Dataflow, Origin};
use oxccl::algorithms::tools::fifo_slots;
use oxccl::algorithms::{Program, Schedule, SizeRange, Verified};

use super::traffic::LinkLoads;
use crate::harness::schedule::PLANNED_RANKS;
use crate::output::units::{bytes, counted};

/// A label and a value.
pub type Fact = (&'static str, String);

/// The facts about a schedule that is well formed.
pub fn about(schedule: &Schedule, verified: Option<&Verified>, traffic: &LinkLoads) -> Vec<Fact> {
    let per_rank =
        |count: fn(&Program) -> usize| span(schedule.programs.iter().map(count), |n| n.to_string());
    let root = verified.and_then(Verified::root);
    let root = root.map_or(String::new(), |root| format!(", root {root}"));
    let placements: Vec<_> = schedule.placements().map(|each| each.to_string()).collect();
    let blocks = schedule.programs.iter().flat_map(|program| &program.blocks);
    let steps: usize = blocks.map(|block| block.steps.len()).sum();
    let sending = per_rank(|rank| rank.blocks.iter().filter_map(|block| block.send).count());
    let receiving = per_rank(|rank| rank.blocks.iter().filter_map(|block| block.recv).count());
    let scratch = per_rank(|rank| rank.scratch_chunks as usize);
    let load = span(traffic.links.values().copied(), |chunks| {
        traffic.amount(chunks)
    });

    let mut facts = vec![
        ("Collective", format!("{}{root}", schedule.collective)),
        ("Ranks", schedule.ranks().to_string()),
        ("Placements", placements.join(" and ")),
        ("Sizes", sizes(schedule.sizes)),
        ("Protocol", schedule.protocol.name().into()),
        (
            "Chunks",
            format!("{}, and {scratch} in a rank's scratch", schedule.chunks),
        ),
        ("Steps", steps.to_string()),
        (
            "Blocks",
            format!("{} per rank", per_rank(|rank| rank.blocks.len())),
        ),
        (
            "Connections",
            format!("{sending} out and {receiving} in per rank"),
        ),
        (
            "Links",
            format!(
                "{}, carrying {load} each in a call of {}",
                traffic.links.len(),
                bytes(traffic.call_bytes as f64)
            ),
        ),
    ];
    if let Some(verified) = verified {
        let [small, large] = [u32::MAX, 1].map(|chunks| fifo_slots(verified, chunks));
        let slots = counted(small as usize, "slot");
        let need = match (small, large) {
            (0, 0) => "none: every send may wait for its receive".into(),
            _ if small == large => format!("{slots} per connection"),
            _ => format!("{slots} per connection in small calls, {large} in large ones"),
        };
        facts.push(("Hops", hops(verified.dataflow()).to_string()));
        facts.push(("FIFO need", need));
    }
    facts
}

pub fn passes(verified: &Verified) -> Vec<Fact> {
    match verified.schedule().ranks() {
        ..=PLANNED_RANKS => oxccl::tools::Plan::new(verified, false).describe_passes(),
        _ => vec![("not run", format!("it has more than {PLANNED_RANKS} ranks"))],
    }
}

/// The least and the greatest, or one number if they are equal.
fn span<T: Ord + Default>(
    all: impl Iterator<Item = T> + Clone,
    word: impl Fn(T) -> String,
) -> String {
    let [least, most] = [all.clone().min(), all.max()].map(|end| word(end.unwrap_or_default()));
    match least == most {
        true => least,
        false => format!("{least} to {most}"),
    }
}

fn sizes(sizes: SizeRange) -> String {
    match (sizes.min, sizes.max) {
        (0, None) => "any".into(),
        (min, None) => format!("from {min} bytes"),
        (min, Some(max)) => format!("{min} to {max} bytes"),
    }
}

/// The longest chain of transfers behind any output.
pub fn hops(flow: &Dataflow) -> u32 {
    let mut hops: Vec<u32> = Vec::with_capacity(flow.values.len());
    for value in &flow.values {
        let before = value.origin.operands().map(|id| hops[id.index()]).max();
        hops.push(before.unwrap_or(0) + u32::from(matches!(value.origin, Origin::Received(_))));
    }
    hops.into_iter().max().unwrap_or(0)
}
