//! One rank's tasks as the kernels for short calls run them: in *rounds*, whose loads are in flight at once.
//!
//! A round is one task, or several copies of one depth. It has a place for each of its sources, and
//! then for each of its sinks.

use foldhash::HashMap;
use oxccl_algorithms::Rank;
use oxccl_transports::device_struct;

use super::graph::TaskGraph;
use super::table::{Operand, Table, Task};

/// The most sources, and the most sinks, of a round.
pub(crate) const ROUND_OPERANDS: usize = 8;
/// The most ranks, since a lane of a warp looks after each.
pub(crate) const ROUND_RANKS: usize = 32;
/// The longest slice: a word for each thread of a block.
pub(crate) const SHORT_SLICE_BYTES: u32 = 4096;

/// Whether the short kernel can run a cut that gives each block so many slices of this length.
pub(crate) fn is_short(slices: u32, slice_bytes: u32) -> bool {
    slices == 1 && slice_bytes <= SHORT_SLICE_BYTES
}
/// A block has a thread for each place of so many rounds.
const MAX_ROUNDS: usize = 32;
/// Where a round's word has its shape.
pub(crate) const SHAPE_SHIFT: usize = 3 * ROUND_OPERANDS;
/// The shape of a round in which each source goes to the sink of its number.
pub(crate) const COPIES: u8 = u8::MAX;

device_struct! {
    /// One place of a round.
    #[repr(align(16))]
    pub(crate) struct RoundOperand {
        /// As in an [`Operand`].
        target: u16,
        exists: u8,
        /// The round's depth, for reports.
        depth: u8,
        index: u32,
        class_index: u32,
        /// The same in all places: a bit for each that is a cell within the node, a bit for each unreduced source, and
        /// the shape.
        round: u32,
    }
}

/// Tells without tables whether [`Table::rounds`] will find rounds for every rank that has tasks.
pub(super) struct RoundCounter {
    /// The copies and the other tasks of each rank and depth, until some task suits no round.
    tasks: Option<HashMap<(Rank, u32), [usize; 2]>>,
}

impl RoundCounter {
    pub(super) fn new(ranks: usize) -> Self {
        let tasks = (ranks <= ROUND_RANKS).then(HashMap::default);
        Self { tasks }
    }

    /// Counts all tasks of some classes.
    pub(super) fn add(&mut self, graph: &TaskGraph, depths: &[u32]) {
        self.tasks = self.tasks.take().and_then(|mut tasks| {
            for ((task, cells), &depth) in graph.tasks.iter().zip(graph.cells_filled()).zip(depths)
            {
                let (sources, sinks) = (task.sources.len(), cells + task.outputs.len());
                if sources.max(sinks) > ROUND_OPERANDS || depth > u8::MAX.into() {
                    return None;
                }
                let [copies, others] = tasks.entry((task.rank, depth)).or_default();
                *if (sources, sinks) == (1, 1) {
                    copies
                } else {
                    others
                } += 1;
            }
            Some(tasks)
        });
    }

    pub(super) fn all_fit(&self) -> bool {
        let mut rounds = [0; ROUND_RANKS];
        for ((rank, _), [copies, others]) in self.tasks.iter().flatten() {
            rounds[rank.index()] += copies.div_ceil(ROUND_OPERANDS) + others;
        }
        self.tasks.is_some() && rounds.iter().all(|&it| it <= MAX_ROUNDS)
    }
}

impl Table {
    /// The places of all rounds, if the tasks fit into those.
    pub(crate) fn rounds(&self) -> Option<Vec<RoundOperand>> {
        let is_copy = |task: &Task| (task.sources, task.sinks) == (1, 1);
        let mut places = Vec::new();
        for tasks in self.tasks.chunk_by(|a, b| a.depth == b.depth) {
            let (copies, others): (Vec<&Task>, _) = tasks.iter().partition(|task| is_copy(task));
            for task in others {
                places.extend(self.round(&[task], task.shape)?);
            }
            for copies in copies.chunks(ROUND_OPERANDS) {
                places.extend(self.round(copies, COPIES)?);
            }
            if places.len() > MAX_ROUNDS * 2 * ROUND_OPERANDS {
                return None;
            }
        }
        Some(places).filter(|places| !places.is_empty())
    }

    fn round(&self, tasks: &[&Task], shape: u8) -> Option<[RoundOperand; 2 * ROUND_OPERANDS]> {
        let mut places = [RoundOperand::default(); 2 * ROUND_OPERANDS];
        let mut word = u32::from(shape) << SHAPE_SHIFT;
        let mut fill = |first: usize, of: for<'a> fn(&'a Self, &Task) -> &'a [Operand]| {
            let operands =
                (tasks.iter()).flat_map(|task| of(self, task).iter().map(move |it| (task, it)));
            for (number, (task, operand)) in operands.enumerate() {
                *places[first..][..ROUND_OPERANDS].get_mut(number)? = RoundOperand {
                    target: (operand.peer() as u32 * 4 + operand.place()) as u16,
                    exists: 1,
                    index: operand.index,
                    class_index: task.class_index,
                    ..RoundOperand::default()
                };
                let is_flagged = operand.is_cell() && operand.frame_offset().is_none();
                word |= u32::from(is_flagged) << (first + number);
                word |= u32::from(operand.is_unreduced()) << (2 * ROUND_OPERANDS + number);
            }
            Some(())
        };
        fill(0, Self::sources)?;
        fill(ROUND_OPERANDS, Self::sinks)?;
        let depth = tasks[0].depth.try_into().ok()?;
        Some(places.map(|place| RoundOperand {
            depth,
            round: word,
            ..place
        }))
    }
}
