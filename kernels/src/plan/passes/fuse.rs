//! Pass: turns values into tasks.
//!
//! A value that feeds just one sum never touches memory: its operands become further sources of
//! that sum's task. Any other value is computed once and stored from registers to all its sinks.

use std::collections::BTreeSet;

use oxccl_algorithms::Rank;
use oxccl_algorithms::dataflow::{Dataflow, Origin, ValueId};
use smallvec::{SmallVec, smallvec};

use super::classes::columns_of;
use crate::plan::graph::{Classes, ShareClass, Source, Sources, Task, TaskGraph, TaskId};
use crate::plan::shape::{MAX_OPERANDS, Shape, Term};
use crate::plan::table::place;

/// Sources over all shapes of a kernel. Compile time grows with them.
pub(crate) const CODE_BUDGET: usize = 64;

/// What becomes of one value.
#[derive(Clone, Default)]
struct Uses {
    sums: usize,
    sends: usize,
    output_shares: SmallVec<[u32; 2]>,
    /// It, or a copy of it on another rank, is an output.
    is_result: bool,
}

/// A reduction that no task has taken yet.
#[derive(Clone)]
struct OpenSum {
    shape: Shape,
    sources: Sources,
}

impl OpenSum {
    fn leaf(source: Source) -> Self {
        Self {
            shape: Shape::copy(),
            sources: smallvec![source],
        }
    }

    /// Operators commute, so the larger side goes first and all chains get one shape.
    fn combine(mut self, mut other: Self) -> Self {
        if other.sources.len() > self.sources.len() {
            std::mem::swap(&mut self, &mut other);
        }
        self.shape.0.extend(other.shape.0);
        self.shape.0.push(Term::Combine);
        self.sources.extend(other.sources);
        self
    }
}

struct Fuser {
    graph: TaskGraph,
    /// Sinks given to each task so far.
    sinks: Vec<usize>,
    /// For each value with a task, the one that its next sink goes to.
    holder: Vec<Option<TaskId>>,
    /// For each value that sums take in without a task between, or that has its sender early.
    inline: Vec<Option<OpenSum>>,
}

/// Adds the shapes of a graph's tasks, and the copy that later passes may add. Says whether all
/// shapes are then within the code budget.
pub(crate) fn shapes_fit(graph: &TaskGraph, shapes: &mut BTreeSet<Shape>) -> bool {
    shapes.insert(Shape::copy());
    for task in &graph.tasks {
        if !shapes.contains(&task.shape) {
            shapes.insert(task.shape.clone());
        }
    }
    shapes.iter().map(Shape::sources).sum::<usize>() <= CODE_BUDGET
}

/// Fuses up to `width` sources into a task, or nothing if there is no width.
pub(crate) fn fuse(flow: &Dataflow, classes: &Classes, width: Option<usize>) -> TaskGraph {
    let columns = classes.columns();
    let uses = uses_of(flow, columns);
    let mut fuser = Fuser {
        graph: TaskGraph {
            ranks: flow.outputs.len(),
            tasks: Vec::new(),
        },
        sinks: Vec::new(),
        holder: vec![None; flow.values.len()],
        inline: vec![None; flow.values.len()],
    };
    let mut fan_outs = fan_outs(flow, &uses).into_iter().peekable();
    for (index, column) in columns_of(flow, columns).into_iter().enumerate() {
        let Some(class) = classes.led_by(column) else {
            continue;
        };
        let (id, value, uses) = (ValueId(index as u32), flow.values[index], &uses[index]);
        let rank = value.rank;
        let initial = |place, chunk: u32| {
            let share = chunk / columns;
            OpenSum::leaf(Source::Buffer(ShareClass { rank, place, share }))
        };
        let pending = match value.origin {
            Origin::Input(chunk) => initial(place::INPUT, chunk),
            Origin::PriorOutput(chunk) => initial(place::OUTPUT, chunk),
            Origin::Undefined => OpenSum {
                shape: Shape::default(),
                sources: Sources::new(),
            },
            Origin::Received(from) => (fuser.inline[index].take())
                .unwrap_or_else(|| OpenSum::leaf(Source::Staged(fuser.take_sink(from)))),
            Origin::Sum(a, b) => fuser.sum([a, b], rank, class, width.unwrap_or(2)),
        };

        let only_summed = uses.sends == 0 && uses.output_shares.is_empty();
        let (rereadable, fusible) = match value.origin {
            Origin::Input(_) | Origin::PriorOutput(_) => (true, true),
            Origin::Undefined => (false, false),
            _ => (false, width.is_some() && only_summed && uses.sums == 1),
        };
        if fusible && (!rereadable || only_summed) {
            fuser.inline[index] = Some(pending);
        } else {
            fuser.inline[index] = fusible.then(|| pending.clone());
            let task = fuser.add(pending, rank, class);
            let is_sum = matches!(value.origin, Origin::Sum(..));
            fuser.graph[task].completes = is_sum && uses.is_result && !classes.custom;
            fuser.graph[task].result = Some(id);
            fuser.holder[index] = Some(task);
            fuser.store(id, uses, classes.custom);
            while let Some((sent, _, copy)) = fan_outs.next_if(|&(sent, ..)| sent <= id) {
                if sent == id {
                    let source = Source::Staged(fuser.take_sink(id));
                    fuser.inline[copy] = Some(OpenSum::leaf(source));
                }
            }
        }
    }
    for &(from, to) in &flow.idle_transfers {
        let sender = fuser.graph.add(Task::zeros(from, 0));
        fuser.graph.add(Task::copy(to, 0, Source::Staged(sender)));
    }
    fuser.graph
}

impl Fuser {
    fn add(&mut self, pending: OpenSum, rank: Rank, class: u32) -> TaskId {
        self.sinks.push(0);
        self.graph.add(Task {
            shape: pending.shape,
            sources: pending.sources,
            ..Task::zeros(rank, class)
        })
    }

    fn add_copy_of(&mut self, task: TaskId) -> TaskId {
        let (rank, class) = (self.graph[task].rank, self.graph[task].class);
        self.add(OpenSum::leaf(Source::Staged(task)), rank, class)
    }

    /// A task that holds `value` and has room for one more sink. If the holder is full, a new copy of it is that task.
    fn take_sink(&mut self, value: ValueId) -> TaskId {
        let mut task = self.holder[value.index()].expect("operands come before their users");
        if self.sinks[task.0] == MAX_OPERANDS - 1 {
            task = self.add_copy_of(task);
            self.holder[value.index()] = Some(task);
        }
        self.sinks[task.0] += 1;
        task
    }

    fn sum(&mut self, operands: [ValueId; 2], rank: Rank, class: u32, width: usize) -> OpenSum {
        let mut sides = operands.map(|value| match &mut self.inline[value.index()] {
            Some(leaf) if leaf.sources.len() == 1 => leaf.clone(),
            // A sum is inline only if it has no other use.
            inline => (inline.take())
                .unwrap_or_else(|| OpenSum::leaf(Source::Staged(self.take_sink(value)))),
        });
        while sides[0].sources.len() + sides[1].sources.len() > width {
            let wider = usize::from(sides[1].sources.len() > sides[0].sources.len());
            let task = self.add(sides[wider].clone(), rank, class);
            self.graph[task].result = Some(operands[wider]);
            sides[wider] = OpenSum::leaf(Source::Staged(task));
        }
        let [a, b] = sides;
        a.combine(b)
    }

    fn store(&mut self, value: ValueId, uses: &Uses, custom: bool) {
        for &share in &uses.output_shares {
            let mut task = self.take_sink(value);
            // A custom schedule may go on with a value that it has also stored. Only the stored
            // copy is complete.
            if custom && uses.sums + uses.sends + uses.output_shares.len() > 1 {
                task = self.add_copy_of(task);
            }
            let task = &mut self.graph[task];
            task.completes |= custom;
            task.outputs.push(ShareClass {
                rank: task.rank,
                place: place::OUTPUT,
                share,
            });
        }
    }
}

/// The transfers of values with too many for one task: the value, the distance, and the copy's index.
/// A chain of tasks serves them in this order, so that not all senders turn to the same ranks first.
fn fan_outs(flow: &Dataflow, uses: &[Uses]) -> Vec<(ValueId, u32, usize)> {
    let ranks = flow.outputs.len() as u32;
    let mut transfers = Vec::new();
    for (index, value) in flow.values.iter().enumerate() {
        if let Origin::Received(sent) = value.origin
            && uses[sent.index()].sends >= MAX_OPERANDS - 1
        {
            let sender = flow.values[sent.index()].rank;
            transfers.push((sent, (value.rank.0 + ranks - sender.0) % ranks, index));
        }
    }
    transfers.sort_unstable();
    transfers
}

fn uses_of(flow: &Dataflow, columns: u32) -> Vec<Uses> {
    let mut uses = vec![Uses::default(); flow.values.len()];
    for outputs in &flow.outputs {
        for (chunk, output) in (0..).zip(outputs) {
            if let Some(value) = output {
                uses[value.index()].output_shares.push(chunk / columns);
                uses[value.index()].is_result = true;
            }
        }
    }
    for (index, value) in flow.values.iter().enumerate().rev() {
        match value.origin {
            Origin::Received(from) => {
                uses[from.index()].sends += 1;
                uses[from.index()].is_result |= uses[index].is_result;
            }
            Origin::Sum(a, b) => {
                uses[a.index()].sums += 1;
                uses[b.index()].sums += 1;
            }
            _ => {}
        }
    }
    uses
}
