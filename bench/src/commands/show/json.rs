//! The object of `show --json`.

use oxccl::algorithms::tools::fifo_slots;
use oxccl::algorithms::{Placement, Program, Schedule, Verified};
use serde_json::{Value, json};

use super::super::check::JSON_VERSION;
use super::facts::hops;
use super::subject::Subject;
use super::traffic::LinkLoads;

pub fn object(subject: &Subject) -> Value {
    let mut object = subject.checked.json();
    object["version"] = json!(JSON_VERSION);
    let verified = subject.checked.outcome.as_ref().ok();
    let sound = subject.schedule.as_ref().zip(subject.traffic.as_ref());
    object["schedule"] = json!(sound.map(|(it, _)| schedule(it, verified)));
    object["traffic"] = json!(subject.traffic.as_ref().map(traffic));
    object["graph"] = json!(subject.graph.as_ref().map(|graph| &graph.used));
    let pass = |(name, text): &(&str, String)| json!({ "name": name, "text": text });
    object["passes"] = subject.passes.iter().map(pass).collect();
    object
}

fn schedule(schedule: &Schedule, verified: Option<&Verified>) -> Value {
    let rank = |program: &Program| {
        let blocks = || program.blocks.iter();
        json!({
            "blocks": blocks().count(),
            "steps": blocks().map(|block| block.steps.len()).sum::<usize>(),
            "scratch_chunks": program.scratch_chunks,
            "connections_out": blocks().filter_map(|block| block.send).count(),
            "connections_in": blocks().filter_map(|block| block.recv).count(),
        })
    };
    let slots = |it| json!({ "small": fifo_slots(it, u32::MAX), "large": fifo_slots(it, 1) });
    let has = |placement| schedule.placements().any(|it| it == placement);
    json!({
        "name": schedule.name,
        "collective": schedule.collective.name(),
        "ranks": schedule.ranks(),
        "root": verified.and_then(Verified::root).map(|root| root.0),
        "in_place": has(Placement::InPlace),
        "out_of_place": has(Placement::OutOfPlace),
        "minimum_bytes": schedule.sizes.min,
        "maximum_bytes": schedule.sizes.max,
        "protocol": schedule.protocol.name(),
        "chunks": schedule.chunks,
        "hops": verified.map(|verified| hops(verified.dataflow())),
        "fifo_slots": verified.map(slots),
        "per_rank": Vec::from_iter(schedule.programs.iter().map(rank)),
    })
}

fn traffic(loads: &LinkLoads) -> Value {
    let link = |(&(from, to), &chunks)| {
        let bytes = loads.bytes(chunks);
        json!({ "from": from, "to": to, "chunks": chunks, "bytes": bytes })
    };
    json!({
        "call_bytes": loads.call_bytes,
        "links": Vec::from_iter(loads.links.iter().map(link)),
    })
}
