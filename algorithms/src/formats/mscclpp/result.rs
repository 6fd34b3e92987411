//! Compares what each call leaves with the collective's definition.

use std::cmp::Reverse;

use foldhash::HashSet;

use super::call::Call;
use super::memory::Content;
use super::replay::Replay;
use crate::ir::dataflow::Origin;
use crate::ir::{Collective, Culprit, Faults, Finding, Rank, Refusal, Verdict};
use crate::verify::contents::Contents;
use crate::verify::result::{contents_of, expected, has_output};

/// Refuses if a step awaits packets that come without this call's flag.
pub fn check_flags(call: &Call, replay: &Replay) -> Result<(), Refusal> {
    let (mut faults, mut named) = (Faults::default(), HashSet::default());
    for &(step, chunk) in replay.starved.iter().filter(|it| named.insert(it.0)) {
        faults.add(Culprit::default(), || {
            call.steps[step].op.name.finding(format!(
                "waits for ever for the packets of {chunk}: \
                 a port sends them on before they are made"
            ))
        });
    }
    faults.refuse_as(Verdict::Deadlock)
}

/// `root` is inferred at the first size, and must hold for the others.
pub fn check(call: &Call, replay: &Replay, root: &mut Option<Rank>) -> Result<(), Refusal> {
    let (header, values) = (&call.plan.header, &replay.memory.values);
    let contents = contents_of(values, header.ranks())?;
    if root.is_none() && header.collective.has_root() {
        *root = infer_root(call, &contents, &replay.outcomes[0].outputs);
    }
    for (half, outcome) in replay.outcomes.iter().enumerate() {
        let (mut faults, mut named) = (Faults::default(), HashSet::default());
        for (rank, chunk, (value, writer)) in by_chunk(call, &outcome.outputs) {
            if let Some(wanted) = expected(header, *root, rank, chunk)
                && has_output(header.collective, *root, rank)
                && !wanted.is_in(&contents, value)
                && named.insert((rank, chunk))
            {
                faults.add(Culprit::default(), || {
                    let subject = format!("GPU {rank}'s o[{chunk}]");
                    let fault = wanted.difference(&contents, value, "GPU");
                    match writer.map(|step| &call.steps[step]) {
                        Some(step) => Finding::new(
                            step.op.name.line,
                            format!("{subject} {fault}; it was last written by {step}"),
                        ),
                        None => Finding::new(
                            0,
                            format!("{subject} {fault}; no operation writes that part"),
                        ),
                    }
                });
            }
        }
        let must_stay = !header.in_place && header.collective != Collective::Custom;
        named.clear();
        for (rank, chunk, (value, writer)) in by_chunk(call, &outcome.inputs) {
            if let Some(step) = writer.filter(|_| must_stay)
                && contents.copy_of(value) != Some((rank, chunk))
                && named.insert((rank, chunk))
            {
                faults.add(Culprit::default(), || {
                    call.steps[step].op.name.finding(format!(
                        "changes GPU {rank}'s i[{chunk}], \
                         but out of place the input must stay as it is"
                    ))
                });
            }
        }
        // A custom plan has no result to be held against, but must have the same in each call.
        let first = &replay.outcomes[0].outputs;
        for ((rank, chunk, now), before) in by_chunk(call, &outcome.outputs).zip(first) {
            if header.collective == Collective::Custom
                && now.0 != before.0
                && named.insert((rank, chunk))
            {
                let is_lost = values[now.0.index()].origin == Origin::Undefined;
                let fault = if is_lost {
                    "is uninitialised"
                } else {
                    "holds other data"
                };
                faults.add(Culprit::default(), || {
                    Finding::new(0, format!("GPU {rank}'s o[{chunk}] {fault}"))
                });
            }
        }
        faults
            .refuse_as(Verdict::WrongResult)
            .map_err(|mut refusal| {
                let text = "that is in every second call: \
                        remote accesses to plain data ignore use_double_scratch_buffer";
                refusal
                    .findings
                    .extend((half > 0).then(|| Finding::new(0, text)));
                refusal
            })?;
    }
    Ok(())
}

/// Each piece of a buffer of all ranks, with its rank and its chunk.
fn by_chunk(call: &Call, pieces: &[Content]) -> impl Iterator<Item = (Rank, u32, Content)> {
    let (columns, each) = (
        call.layout.columns(),
        pieces.len() / call.plan.header.ranks(),
    );
    (pieces.iter().enumerate()).map(move |(index, &content)| {
        (
            Rank((index / each) as u32),
            (index % each / columns) as u32,
            content,
        )
    })
}

/// The root for which the most pieces are right.
fn infer_root(call: &Call, contents: &Contents, outputs: &[Content]) -> Option<Rank> {
    let header = &call.plan.header;
    let collects = matches!(header.collective, Collective::Reduce | Collective::Gather);
    let mut scores = vec![0u64; header.ranks()];
    for (rank, chunk, (value, _)) in by_chunk(call, outputs) {
        let sender = contents.copy_of(value).map(|(sender, _)| sender);
        if let Some(root) = if collects { Some(rank) } else { sender } {
            let wanted = expected(header, Some(root), rank, chunk);
            scores[root.index()] += u64::from(wanted.is_some_and(|it| it.is_in(contents, value)));
        }
    }
    let best = (0..).zip(scores).min_by_key(|&(_, score)| Reverse(score));
    best.map(|(rank, _)| Rank(rank))
}
