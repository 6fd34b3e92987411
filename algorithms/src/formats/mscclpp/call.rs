//! One call of a plan at one size: its steps, its counters' use, and where its pieces lie.

use std::fmt;
use std::ops::Range;

use super::budget::Budget;
use super::plan::{CounterId, Flow, Kind, Op, Operand, Plan};
use super::sizes::{Layout, Round};
use crate::ir::{Buffer, Location, Rank, Refusal};

/// An index into [`Call::steps`].
pub type StepId = usize;

/// A block, as an index into [`Plan::blocks`], and one of its threads.
pub type Thread = (usize, usize);

/// An operation, or one round of it in a pipeline.
pub struct Step<'a> {
    pub op: &'a Op,
    pub block: usize,
    pub round: Option<Round>,
}

impl fmt::Display for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.op.name.fmt(f)?;
        (self.round).map_or(Ok(()), |round| write!(f, " in round {}", round.number))
    }
}

/// How one end of a counter is used in a call.
#[derive(Clone, Copy, Default)]
pub struct Use {
    pub count: u64,
    pub last: Option<(StepId, Thread)>,
    /// Whether several threads have a part in it.
    pub is_shared: bool,
}

pub struct Call<'a> {
    pub plan: &'a Plan,
    pub layout: &'a Layout,
    pub steps: Vec<Step<'a>>,
    /// The steps of each block.
    pub blocks: Vec<Range<StepId>>,
    /// For each counter.
    pub signals: Vec<Use>,
    pub waits: Vec<Use>,
    /// For each rank, the chunks before its own in a table of all, and its chunks of scratch.
    extents: Vec<(usize, usize)>,
    /// The pieces of all ranks.
    pub cells: usize,
    /// After how many calls all repeats, if need be with the halves of scratch exchanged.
    pub period: u32,
}

impl<'a> Call<'a> {
    pub fn new(plan: &'a Plan, layout: &'a Layout, budget: &mut Budget) -> Result<Self, Refusal> {
        let mut call = Self {
            plan,
            layout,
            steps: Vec::new(),
            blocks: Vec::new(),
            signals: vec![Use::default(); plan.counters.len()],
            waits: vec![Use::default(); plan.counters.len()],
            extents: vec![(0, 0); plan.header.ranks()],
            cells: 0,
            period: 1,
        };
        call.place_chunks(budget)?;
        let mut accesses = 0;
        for (block, ops) in plan.blocks.iter().map(|block| &block.ops).enumerate() {
            let first = call.steps.len();
            for op in ops {
                let mut add = |op, round| {
                    accesses += call.add(Step { op, block, round });
                    budget.fit(accesses, "accesses")
                };
                match &op.kind {
                    Kind::Pipeline(_, inner) if inner.is_empty() => {}
                    Kind::Pipeline(pipeline, inner) => {
                        for round in layout.rounds(*pipeline) {
                            inner.iter().try_for_each(|op| add(op, Some(round)))?;
                        }
                    }
                    _ => add(op, None)?,
                }
            }
            call.blocks.push(first..call.steps.len());
        }
        budget.hold(accesses, "accesses")?;
        Ok(call)
    }

    fn place_chunks(&mut self, budget: &mut Budget) -> Result<(), Refusal> {
        for (_, flow, at) in self.plan.operands() {
            if at.first.buffer == Buffer::Scratch {
                let scratch = &mut self.extents[at.rank.index()].1;
                *scratch = (*scratch).max((at.first.chunk + flow.extent.chunks) as usize);
                if at.ignores_half {
                    self.period = self.plan.halves;
                }
            }
        }
        let mut chunks = 0;
        for (before, scratch) in &mut self.extents {
            *before = chunks;
            chunks += 2 * (self.plan.header.chunks as usize + *scratch * self.plan.halves as usize);
        }
        self.cells = chunks.saturating_mul(self.layout.columns());
        budget.hold(self.cells as u64, "pieces of chunks")
    }

    /// Gives the step's number of accesses, to memory or to counters.
    fn add(&mut self, step: Step<'a>) -> u64 {
        let (id, block) = (self.steps.len(), step.block);
        let count = |uses: &mut [Use], counter: CounterId, thread| {
            let it = &mut uses[counter];
            it.count += 1;
            it.is_shared |= it.last.is_some_and(|(_, last)| last != (block, thread));
            it.last = Some((id, (block, thread)));
        };
        let mut accesses = 1;
        match &step.op.kind {
            Kind::Signal { counters, .. } | Kind::Wait { counters, .. } => {
                let waits = matches!(step.op.kind, Kind::Wait { .. });
                let uses = if waits {
                    &mut self.waits
                } else {
                    &mut self.signals
                };
                (counters.iter().enumerate()).for_each(|(thread, &it)| count(uses, it, thread));
                accesses += counters.len();
            }
            Kind::Flush(ports) => accesses += ports.len(),
            _ => {}
        }
        for (thread, flow) in step.op.flows().iter().enumerate() {
            if let Some(port) = flow.port.filter(|port| port.signals) {
                count(&mut self.signals, port.channel, thread);
            }
            let operands = flow.sources.len() + flow.destinations.len();
            accesses += operands * self.pieces(&step, flow).len().max(1);
        }
        self.steps.push(step);
        accesses as u64
    }

    pub fn pieces(&self, step: &Step, flow: &Flow) -> Range<usize> {
        self.layout.pieces(flow.extent, step.round)
    }

    /// Whether each call leaves signals over. In the long run, such a counter's waits pass at once.
    pub fn has_surplus(&self, counter: CounterId) -> bool {
        self.signals[counter].count > self.waits[counter].count
    }

    /// The cell of the first piece of a chunk of `rank`'s input or output.
    pub fn user_cell(&self, rank: Rank, at: Location) -> usize {
        let header = &self.plan.header;
        let (input, output) = header.collective.in_place_starts(rank.index());
        let start = match (header.in_place, at.buffer) {
            (true, Buffer::Input) => input * header.share_chunks() as usize,
            (true, _) => output * header.share_chunks() as usize,
            (false, Buffer::Input) => 0,
            (false, _) => header.chunks as usize,
        };
        (self.extents[rank.index()].0 + start + at.chunk as usize) * self.layout.columns()
    }

    /// The cell of a piece of an operand, in the call `number`. Packets have their own cells.
    pub fn cell(&self, operand: &Operand, piece: usize, number: u32) -> usize {
        if operand.first.buffer != Buffer::Scratch {
            return self.user_cell(operand.rank, operand.first) + piece;
        }
        let (before, scratch) = self.extents[operand.rank.index()];
        let half = if operand.ignores_half {
            0
        } else {
            number % self.plan.halves
        };
        let region = 2 * half as usize + usize::from(operand.is_packed);
        let start = before + 2 * self.plan.header.chunks as usize + region * scratch;
        (start + operand.first.chunk as usize) * self.layout.columns() + piece
    }

    /// The chunk that a piece of an operand is in.
    pub fn chunk_of(&self, operand: &Operand, piece: usize) -> Location {
        let within = (piece / self.layout.columns()) as u32;
        operand.first.buffer.at(operand.first.chunk + within)
    }
}
