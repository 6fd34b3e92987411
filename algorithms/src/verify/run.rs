//! Runs the steps once, in an order that the waits allow, on symbolic chunks.

use super::graph::WaitGraph;
use super::memory::{Cell, CellMap};
use super::steps::{StepId, Steps};
use crate::ir::dataflow::{Origin, Value, ValueId};
use crate::ir::{Buffer, Location, Placement, Rank, StepKind};

/// An index into [`Execution::moves`].
pub type MoveId = u32;

/// What a step does for one of its chunks.
#[derive(Clone, Copy)]
pub struct Move {
    /// The step, or `None` for the move that stands for a cell's initial content.
    pub step: Option<StepId>,
    /// The moves that wrote the cells it reads.
    pub reads: [Option<MoveId>; 2],
    /// The move that sent what it receives.
    pub received: Option<MoveId>,
    pub effect: Effect,
    /// What it writes, sends, or both.
    pub value: ValueId,
}

impl Move {
    /// The moves whose values it takes in.
    pub fn sources(&self) -> impl Iterator<Item = MoveId> {
        self.reads.into_iter().chain([self.received]).flatten()
    }
}

#[derive(Clone, Copy)]
pub enum Effect {
    /// It writes no memory.
    None,
    Writes(Cell),
    /// It copies a cell onto itself, which only matters if another write comes in between.
    Rewrites(Cell),
}

pub struct Execution<'a> {
    pub steps: &'a Steps<'a>,
    pub placement: Placement,
    pub memory: CellMap,
    /// All moves, in the order in which they ran.
    pub moves: Vec<Move>,
    pub values: Vec<Value>,
    /// For each cell, the last move that wrote it.
    pub writers: Vec<Option<MoveId>>,
}

impl<'a> Execution<'a> {
    pub fn new(steps: &'a Steps<'a>, graph: &WaitGraph, placement: Placement) -> Self {
        let memory = CellMap::new(steps.schedule, placement);
        let mut run = Self {
            steps,
            placement,
            writers: vec![None; memory.cells],
            memory,
            moves: Vec::with_capacity(steps.len()),
            values: Vec::with_capacity(steps.len()),
        };
        let mut first_moves = vec![0; steps.len()];
        let mut operands = Vec::new();
        for &step in &graph.order {
            run.read_operands(step, &mut operands);
            first_moves[step as usize] = run.moves.len() as MoveId;
            let message = graph.senders[step as usize].map(|sender| first_moves[sender as usize]);
            for (offset, &reads) in (0..).zip(&operands) {
                run.apply(step, offset, reads, message.map(|first| first + offset));
            }
        }
        if placement == Placement::InPlace {
            run.read_untouched_inputs();
        }
        run
    }

    /// The last move that wrote a chunk, or that stands for its initial content if that was read.
    pub fn last_move(&self, rank: Rank, location: Location) -> Option<&Move> {
        let writer = self.writers[self.memory.cell(rank, location) as usize]?;
        Some(&self.moves[writer as usize])
    }

    /// A step reads all its chunks before it writes any.
    fn read_operands(&mut self, step: StepId, operands: &mut Vec<[Option<MoveId>; 2]>) {
        let name = self.steps.get(step);
        operands.clear();
        let locations = match name.step.kind {
            StepKind::Nop => return,
            StepKind::Reduce { src, dst } => [Some(dst), Some(src)],
            other => [other.source(), None],
        };
        let firsts = locations.map(|at| at.map(|at| self.memory.cell(name.rank, at)));
        for offset in 0..name.step.count {
            operands.push(firsts.map(|first| Some(self.read(name.rank, first? + offset))));
        }
    }

    fn read(&mut self, rank: Rank, cell: Cell) -> MoveId {
        self.writers[cell as usize].unwrap_or_else(|| {
            let value = self.create(rank, self.memory.initial(rank, cell));
            self.record(Move {
                step: None,
                reads: [None; 2],
                received: None,
                effect: Effect::Writes(cell),
                value,
            })
        })
    }

    fn apply(
        &mut self,
        step: StepId,
        offset: u32,
        reads: [Option<MoveId>; 2],
        received: Option<MoveId>,
    ) {
        let name = self.steps.get(step);
        let (rank, kind) = (name.rank, name.step.kind);
        let arrived = received.map(|sent| {
            let origin = Origin::Received(self.moves[sent as usize].value);
            self.create(rank, origin)
        });
        let [first, second] = reads.map(|read| Some(self.moves[read? as usize].value));
        let terms = [arrived, first, second].into_iter().flatten();
        let Some(value) = terms.reduce(|a, b| self.create(rank, Origin::Sum(a, b))) else {
            return;
        };
        let cell = |at| self.memory.cell(rank, at) + offset;
        let effect = match kind {
            StepKind::Copy { src, dst } if cell(src) == cell(dst) => Effect::Rewrites(cell(dst)),
            _ => kind
                .destination()
                .map(cell)
                .map_or(Effect::None, Effect::Writes),
        };
        self.record(Move {
            step: Some(step),
            reads,
            received,
            effect,
            value,
        });
    }

    /// In place, an output chunk that no step writes may be right as it is.
    fn read_untouched_inputs(&mut self) {
        let schedule = self.steps.schedule;
        for rank in (0..schedule.ranks() as u32).map(Rank) {
            for chunk in 0..schedule.output_chunks() {
                let cell = self.memory.cell(rank, Buffer::Output.at(chunk));
                if matches!(self.memory.initial(rank, cell), Origin::Input(_)) {
                    self.read(rank, cell);
                }
            }
        }
    }

    fn create(&mut self, rank: Rank, origin: Origin) -> ValueId {
        self.values.push(Value { rank, origin });
        ValueId(self.values.len() as u32 - 1)
    }

    fn record(&mut self, done: Move) -> MoveId {
        let id = self.moves.len() as MoveId;
        if let Effect::Writes(cell) = done.effect {
            self.writers[cell as usize] = Some(id);
        }
        self.moves.push(done);
        id
    }
}
