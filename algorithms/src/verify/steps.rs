//! One numbering for the steps of all ranks, and their names in messages.

use std::fmt;
use std::ops::Range;

use crate::ir::{Block, Finding, Rank, Schedule, Step};

/// A step's number. The steps of a block have consecutive ones.
pub type StepId = u32;

/// A block with its place in the schedule.
pub struct PlacedBlock<'a> {
    pub rank: Rank,
    pub id: u32,
    pub block: &'a Block,
    pub steps: Range<StepId>,
}

pub struct Steps<'a> {
    pub schedule: &'a Schedule,
    /// All blocks, by rank and then by id.
    pub blocks: Vec<PlacedBlock<'a>>,
    /// For each step, an index into `blocks`.
    owners: Vec<u32>,
}

impl<'a> Steps<'a> {
    pub fn new(schedule: &'a Schedule) -> Self {
        let (mut blocks, mut owners) = (Vec::new(), Vec::new());
        for (rank, program) in (0..).map(Rank).zip(&schedule.programs) {
            for (id, block) in (0..).zip(&program.blocks) {
                let first = owners.len();
                owners.resize(first + block.steps.len(), blocks.len() as u32);
                blocks.push(PlacedBlock {
                    rank,
                    id,
                    block,
                    steps: first as StepId..owners.len() as StepId,
                });
            }
        }
        Self {
            schedule,
            blocks,
            owners,
        }
    }

    pub fn len(&self) -> usize {
        self.owners.len()
    }

    pub fn ids(&self) -> Range<StepId> {
        0..self.len() as StepId
    }

    /// The index in `blocks` of the block that runs `step`.
    pub fn owner(&self, step: StepId) -> usize {
        self.owners[step as usize] as usize
    }

    pub fn get(&self, step: StepId) -> StepName<'a> {
        let owner = &self.blocks[self.owner(step)];
        let position = step - owner.steps.start;
        StepName {
            rank: owner.rank,
            block: owner.id,
            position,
            step: &owner.block.steps[position as usize],
        }
    }

    /// The step that the dependency of `step` names.
    pub fn dependency(&self, step: StepId) -> Option<StepId> {
        let name = self.get(step);
        let on = name.step.dependency?;
        let block = self.owner(step) - name.block as usize + on.block as usize;
        Some(self.blocks[block].steps.start + on.step)
    }
}

/// A step as its author would find it.
#[derive(Clone, Copy)]
pub struct StepName<'a> {
    pub rank: Rank,
    pub block: u32,
    pub position: u32,
    pub step: &'a Step,
}

impl StepName<'_> {
    /// A sentence with this step as its subject.
    pub fn finding(self, predicate: impl fmt::Display) -> Finding {
        Finding::new(self.step.line, format!("{self} {predicate}"))
    }
}

/// The alternate form adds the line, for a step that is not its finding's subject.
impl fmt::Display for StepName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, block, position) = (self.rank, self.block, self.position);
        let kind = self.step.kind.name();
        write!(f, "rank {rank} block {block} step {position} ({kind}")?;
        if f.alternate() && self.step.line != 0 {
            write!(f, ", line {}", self.step.line)?;
        }
        f.write_str(")")
    }
}
