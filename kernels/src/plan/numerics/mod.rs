//! What a plan does to the last bits of floating-point sums, read from the tasks that it runs.
//!
//! A task adds its sources in float32, or in the type itself if that is wider, and rounds what it
//! stores. Passes after `fuse` only move stored values, so they change no bit.

mod formulas;
mod text;

use oxccl_algorithms::{Collective, Verified};
use serde::Serialize;

use self::formulas::{Formula, Formulas};
use super::driver::fuse_all;
use super::graph::{Classes, FlowProperties, TaskGraph};
use super::passes::classes;

/// How a schedule's floating-point sums round. It displays as one sentence a line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Numerics {
    /// Whether ranks get the same result. Only for an all-reduce.
    pub ranks: Option<Agreement>,
    /// Whether an element's result is independent of its chunk, and so of its place and the call's
    /// size. An all-reduce's chunks are compared on each rank. Not for a custom schedule.
    pub chunks: Option<Agreement>,
    /// The most roundings to a float of 8 or 16 bits between an input and an output.
    pub roundings: u32,
    /// The most additions between an input and an output. Wider floats round in each.
    pub additions: u32,
}

/// Whether some outputs are the same for the same inputs, the payload of a NaN aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Agreement {
    /// They are summed in one order, and so have the same bits in float32 and float64.
    pub same_order: bool,
    /// They are also rounded at the same points, and so have the same bits in every type.
    pub same_bits: bool,
    /// Two that differ: in their order, if any do.
    pub example: Option<[OutputChunk; 2]>,
}

/// One rank's result for one chunk of the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct OutputChunk {
    /// The rank that gets it.
    pub rank: u32,
    /// The chunk's index in the inputs.
    pub chunk: u32,
}

/// The numerics of a schedule as oxccl compiles it, by default or `literal`ly, if it reduces.
pub fn numerics(verified: &Verified, literal: bool) -> Option<Numerics> {
    let flow = verified.dataflow();
    if !FlowProperties::of(flow).reduces {
        return None;
    }
    let classes = classes::find(flow, !literal);
    let start = || Survey::new(flow.collective, classes);
    let (flows, one) = (classes::split(flow, &classes), Classes::one_of(&classes));
    let fused = fuse_all(&flows, &one, literal, start, |survey, graph, _| {
        survey.add(&graph)
    });
    Some(fused.0.found)
}

type Output = (OutputChunk, Formula);

impl Agreement {
    const FULL: Self = Self {
        same_order: true,
        same_bits: true,
        example: None,
    };

    fn compare(&mut self, (first, a): Output, (second, b): Output) {
        let (same_order, same_bits) = (a.order == b.order, a.bits == b.bits);
        if self.same_order && (!same_order || (self.same_bits && !same_bits)) {
            *self = Self {
                same_order,
                same_bits,
                example: Some([first, second]),
            };
        }
    }
}

/// Compares the outputs of one class after another.
struct Survey {
    found: Numerics,
    classes: Classes,
    next_class: u32,
    formulas: Formulas,
    /// The outputs of the first class.
    first: Vec<Output>,
}

impl Survey {
    fn new(collective: Collective, classes: Classes) -> Self {
        Self {
            found: Numerics {
                ranks: (collective == Collective::AllReduce).then_some(Agreement::FULL),
                chunks: (collective != Collective::Custom).then_some(Agreement::FULL),
                roundings: 0,
                additions: 0,
            },
            classes,
            next_class: 0,
            formulas: Formulas::default(),
            first: Vec::new(),
        }
    }

    fn add(&mut self, graph: &TaskGraph) {
        let outputs = self.outputs(graph);
        if self.first.is_empty() {
            self.first.clone_from(&outputs);
        }
        let found = &mut self.found;
        for (index, &output) in outputs.iter().enumerate() {
            found.roundings = found.roundings.max(output.1.roundings);
            found.additions = found.additions.max(output.1.additions);
            if let Some(ranks) = &mut found.ranks {
                ranks.compare(outputs[0], output);
            }
            if let Some(chunks) = &mut found.chunks {
                // Each class of an all-reduce has one output for each rank.
                let peer = if found.ranks.is_some() { index } else { 0 };
                chunks.compare(self.first[peer], output);
            }
        }
        // Once chunks differ no class is compared with another, so the table need not grow.
        if found.chunks.is_some_and(|chunks| !chunks.same_order) {
            self.formulas = Formulas::default();
        }
    }

    /// The next class's outputs, by rank.
    fn outputs(&mut self, graph: &TaskGraph) -> Vec<Output> {
        let (columns, column) = (self.classes.columns(), self.next_class * self.classes.run);
        self.next_class += 1;
        let mut outputs = Vec::new();
        for (task, formula) in graph.tasks.iter().zip(self.formulas.of_tasks(graph)) {
            outputs.extend(task.outputs.iter().map(|output| {
                // Where the input has a share for each rank, a rank gets the sum of its own.
                let share = output.rank.0 % self.classes.shares;
                let (rank, chunk) = (output.rank.0, share * columns + column);
                (OutputChunk { rank, chunk }, formula)
            }));
        }
        outputs.sort_unstable_by_key(|output| output.0);
        outputs
    }
}
