//! Proves that every timing gives the outputs of the one run that was made.
//!
//! Call a read *live* if that run carried what it saw into an output, and a write *live* if a live
//! read or the caller saw it. If each live read sees the same write under every timing then, going
//! backwards from the outputs, every timing computes the same thing. If one can see another write,
//! that is a race which reaches an output. So it is necessary and sufficient that, on each cell:
//!
//! - a live read happens after its write, and before the writes that follow, up to the next live one;
//! - a write that is not live happens before the next live one;
//! - a copy of the cell onto itself happens between the live writes around it.
//!
//! One such order needs no search. If a term can reach a sum only through some read, then the read
//! happens before the sum is stored. That spares a trip around the ring for each chunk of an
//! in-place all-reduce.

use std::collections::BTreeMap;

use super::contents::Contents;
use super::graph::WaitGraph;
use super::memory::Cell;
use super::precedence::{Search, keep_unordered};
use super::result::Totals;
use super::run::{Effect, Execution, MoveId};
use super::steps::{StepId, StepName};
use crate::ir::dataflow::Origin;
use crate::ir::{Culprit, Faults};
use crate::ir::{Finding, Rank, Refusal, StepKind, Verdict, limits};

/// Two steps that must run in this order, because of what they do to a cell.
#[derive(Clone, Copy)]
struct Hazard {
    steps: [StepId; 2],
    cell: Cell,
}

pub fn check(graph: &WaitGraph, outcome: &Totals, root: Option<Rank>) -> Result<(), Refusal> {
    let run = outcome.run;
    let mut search = Search::new(run.steps, graph);
    let mut open = Vec::new();
    let mut allowance = limits::compared_pairs(run.moves.len());
    let unordered = Liveness::new(run, outcome.promised_cells(root))
        .visit_conflicts(&outcome.contents, |early, late, cell| {
            allowance = allowance.checked_sub(1)?;
            let step = |id: MoveId| run.moves[id as usize].step;
            if let (Some(early), Some(late)) = (step(early), step(late))
                && !search.finds_chain(early, late)
            {
                let steps = [early, late];
                open.push(Hazard { steps, cell });
            }
            Some(())
        })
        .and_then(|()| keep_unordered(graph, open, |conflict| conflict.steps))
        .ok_or_else(|| {
            let text = "the check for races is beyond the limits: \
                        too many steps share a chunk with no direct wait between them";
            Refusal::malformed(0, text)
        })?;

    let mut faults = Faults::default();
    for conflict in unordered {
        let [early, late] = conflict.steps;
        let culprit = Culprit {
            placement: Some(run.placement),
            ..Culprit::steps(late, Some(early))
        };
        faults.add(culprit, || describe(run, conflict));
    }
    faults.refuse_as(Verdict::Race)
}

struct Liveness<'a> {
    run: &'a Execution<'a>,
    /// For each move, whether its reads are live.
    reads: Vec<bool>,
    /// For each move, whether its write is live. A move that also sends can be needed without.
    writes: Vec<bool>,
}

impl<'a> Liveness<'a> {
    fn new(run: &'a Execution<'a>, promised: impl Iterator<Item = Cell>) -> Self {
        let mut reads = vec![false; run.moves.len()];
        let mut writes = reads.clone();
        for writer in promised.filter_map(|cell| run.writers[cell as usize]) {
            writes[writer as usize] = true;
        }
        for (id, done) in run.moves.iter().enumerate().rev() {
            reads[id] |= writes[id];
            if reads[id] {
                for writer in done.reads.into_iter().flatten() {
                    writes[writer as usize] = true;
                }
                if let Some(sender) = done.received {
                    reads[sender as usize] = true;
                }
            }
        }
        Self { run, reads, writes }
    }

    /// For each live move, a chunk of some rank's input that later live moves get only through it.
    fn gates(&self) -> Vec<Option<u32>> {
        let moves = &self.run.moves;
        let live = || moves.iter().enumerate().filter(|&(id, _)| self.reads[id]);
        let mut users = vec![0u8; moves.len()];
        for source in live().flat_map(|(_, done)| done.sources()) {
            users[source as usize] = users[source as usize].saturating_add(1);
        }
        let mut gates = vec![None; moves.len()];
        for (id, done) in live() {
            gates[id] = match done.step {
                None => match self.run.values[done.value.index()].origin {
                    Origin::Input(chunk) => Some(chunk),
                    _ => None,
                },
                Some(_) => (done.sources())
                    .filter(|&source| users[source as usize] == 1)
                    .find_map(|source| gates[source as usize]),
            };
        }
        gates
    }

    /// Calls `require` with each pair of moves that must be ordered, until it gives `None`.
    fn visit_conflicts(
        &self,
        contents: &Contents,
        mut require: impl FnMut(MoveId, MoveId, Cell) -> Option<()>,
    ) -> Option<()> {
        let moves = &self.run.moves;
        let gates = self.gates();
        let feeds = |read: MoveId, write: MoveId| {
            let sum_of = || contents.full_sum_of(moves[write as usize].value);
            self.reads[write as usize] && gates[read as usize].is_some_and(|c| sum_of() == Some(c))
        };
        // The walk goes backwards, so these describe what follows the current move.
        let mut next_write: Vec<Option<MoveId>> = vec![None; self.run.memory.cells];
        let mut next_live_write = next_write.clone();
        let mut after_dead_write = vec![None; moves.len()];
        let mut rewrites = BTreeMap::<Cell, Vec<MoveId>>::new();

        for (id, done) in (0..moves.len() as MoveId).zip(moves).rev() {
            match done.effect {
                Effect::None => {}
                Effect::Writes(cell) if self.writes[id as usize] => {
                    for rewrite in rewrites.remove(&cell).unwrap_or_default() {
                        require(id, rewrite, cell)?;
                    }
                    next_write[cell as usize] = Some(id);
                    next_live_write[cell as usize] = Some(id);
                }
                Effect::Writes(cell) | Effect::Rewrites(cell) => {
                    if let Some(live) = next_live_write[cell as usize] {
                        require(id, live, cell)?;
                    }
                    if matches!(done.effect, Effect::Rewrites(_)) {
                        rewrites.entry(cell).or_default().push(id);
                    } else {
                        after_dead_write[id as usize] = next_write[cell as usize].replace(id);
                    }
                }
            }
            let reads = done.reads.into_iter().flatten();
            for writer in reads.filter(|_| self.reads[id as usize]) {
                if let Effect::Writes(cell) = moves[writer as usize].effect {
                    require(writer, id, cell)?;
                    let mut later = next_write[cell as usize];
                    while let Some(write) = later {
                        if !feeds(id, write) {
                            require(id, write, cell)?;
                        }
                        later = after_dead_write[write as usize];
                    }
                }
            }
        }
        Some(())
    }
}

fn describe(run: &Execution, conflict: Hazard) -> Finding {
    let access = |name: StepName| {
        let kind = name.step.kind;
        let writes = match kind {
            StepKind::Reduce { .. } => "adds to",
            _ => "writes",
        };
        let operands = [(writes, kind.destination()), ("reads", kind.source())];
        let touched = operands.into_iter().find_map(|(verb, first)| {
            let first = first?;
            let offset = conflict
                .cell
                .checked_sub(run.memory.cell(name.rank, first))?;
            let location = first.buffer.at(first.chunk + offset);
            (offset < name.step.count).then(|| format!("{verb} {location}"))
        });
        touched.unwrap_or_default()
    };
    let [early, late] = conflict.steps.map(|step| run.steps.get(step));
    late.finding(format!(
        "{} and {early:#} {}; nothing orders the two, and {} an output depends on their order",
        access(late),
        access(early),
        run.placement
    ))
}
