//! One rank's tasks, in the form that both the kernel and the CPU executor read.

use oxccl_algorithms::cost::Hop;
use oxccl_algorithms::dataflow::ValueId;
use oxccl_transports::device_struct;

/// The memory that an [`Operand`] names.
pub(crate) mod place {
    /// A share of the peer's input.
    pub(crate) const INPUT: u32 = 0;
    /// A share of the peer's output.
    pub(crate) const OUTPUT: u32 = 1;
    /// A cell that the peer fills.
    pub(crate) const INBOX: u32 = 2;
    /// A cell that the peer reads.
    pub(crate) const OUTBOX: u32 = 3;
}

device_struct! {
    /// One task.
    #[repr(align(16))]
    pub(crate) struct Task {
        /// The index of its first source. Its sinks follow its sources.
        operands: u32,
        class_index: u32,
        depth: u32,
        shape: u8,
        sources: u8,
        sinks: u8,
        completes: u8,
    }

    /// A source or a sink.
    #[repr(align(8))]
    #[derive(PartialEq, Eq, Hash)]
    pub(crate) struct Operand {
        /// The peer, which may be the rank itself, times 4, plus the place, plus perhaps `UNREDUCED`.
        target: u32,
        /// The share or the cell.
        index: u32,
    }

    /// When a rank waits for one peer. A range of depths is empty if it ends at 0.
    #[repr(align(16))]
    pub(crate) struct Neighbour {
        /// The depths of the tasks that use the peer's results.
        awaits_from: u32,
        awaits_to: u32,
        /// The fewest ticks from one of those results to its use.
        lag: u32,
        /// The depths of the tasks that fill the peer's cells.
        fills_from: u32,
        fills_to: u32,
        /// The most ticks for which one of those cells stays full.
        hold: u32,
        /// The peer waits for this rank's progress.
        needs_progress: u32,
        /// The peer touches this rank's buffers, so the call lasts until it has finished.
        accesses_us: u32,
    }
}

impl Operand {
    /// Marks a source that is a rank's input, or a copy of one. An average has yet to scale it.
    pub(crate) const UNREDUCED: u32 = 1 << 31;

    pub(crate) fn new(peer: usize, place: u32, index: u32) -> Self {
        let target = peer as u32 * 4 + place;
        Self { target, index }
    }

    pub(crate) fn marked(self, is_unreduced: bool) -> Self {
        let target = self.target + Self::UNREDUCED * u32::from(is_unreduced);
        Self { target, ..self }
    }

    pub(crate) fn is_unreduced(self) -> bool {
        self.target >= Self::UNREDUCED
    }

    pub(crate) fn peer(self) -> usize {
        (self.target % Self::UNREDUCED) as usize / 4
    }

    pub(crate) fn place(self) -> u32 {
        self.target % 4
    }

    pub(crate) fn is_cell(self) -> bool {
        self.place() >= place::INBOX
    }
}

impl Neighbour {
    /// The ticks that the peer must have finished before `tick` can read its results.
    pub(crate) fn needed_for_data(&self, tick: u32, slices: u32) -> u32 {
        let awaits =
            self.awaits_to > 0 && (self.awaits_from..self.awaits_to + slices - 1).contains(&tick);
        if awaits { tick + 1 - self.lag } else { 0 }
    }

    /// The ticks that the peer must have finished before `tick` can fill its cells again.
    pub(crate) fn needed_for_room(&self, tick: u32, slices: u32, frames: u32) -> u32 {
        let refills = self.fills_to > 0
            && slices > frames
            && (self.fills_from + frames..self.fills_to + slices - 1).contains(&tick);
        if refills {
            tick + 1 + self.hold - frames
        } else {
            0
        }
    }
}

/// One rank's tasks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    /// A neighbour for each rank.
    pub(crate) neighbours: Vec<Neighbour>,
    /// The tasks, in order of depth.
    pub(crate) tasks: Vec<Task>,
    /// The value that each task makes, for traces.
    pub(crate) results: Vec<Option<ValueId>>,
    pub(crate) operands: Vec<Operand>,
    /// For each depth up to one past the last, the first task that is at least so deep.
    pub(crate) stages: Vec<u32>,
}

impl Table {
    pub(crate) fn sources(&self, task: &Task) -> &[Operand] {
        &self.operands[task.operands as usize..][..task.sources.into()]
    }

    pub(crate) fn sinks(&self, task: &Task) -> &[Operand] {
        &self.operands[task.operands as usize + usize::from(task.sources)..][..task.sinks.into()]
    }

    /// The ticks in which the rank has work.
    pub(crate) fn ticks(&self, slices: u32) -> std::ops::Range<u32> {
        match (self.tasks.first(), self.tasks.last()) {
            (Some(first), Some(last)) => first.depth..last.depth + slices,
            _ => 0..0,
        }
    }

    /// The tasks that have a slice in `tick`.
    pub(crate) fn tasks_in(&self, tick: u32, slices: u32) -> &[Task] {
        &self.tasks[self.places_in(tick, slices)]
    }

    /// The indices of the tasks that have a slice in `tick`.
    pub(crate) fn places_in(&self, tick: u32, slices: u32) -> std::ops::Range<usize> {
        let stage = |depth: u32| self.stages[(depth as usize).min(self.stages.len() - 1)] as usize;
        stage((tick + 1).saturating_sub(slices))..stage(tick + 1)
    }

    /// Each class that this table, which is `rank`'s, moves between ranks.
    pub(crate) fn transfers(&self, rank: usize) -> impl Iterator<Item = Hop> {
        let of_task = move |task| {
            let pulls = self.sources(task).iter().filter(|source| !source.is_cell());
            let pulls = pulls.map(move |source| (source.peer(), rank));
            let pushes = self.sinks(task).iter().map(move |sink| (rank, sink.peer()));
            pulls.chain(pushes).map(move |(from, to)| Hop {
                depth: task.depth,
                from: from as u32,
                to: to as u32,
            })
        };
        let all = self.tasks.iter().flat_map(of_task);
        all.filter(|hop| hop.from != hop.to)
    }

    fn sections(&self) -> [&[u8]; 3] {
        [
            bytemuck::cast_slice(&self.neighbours),
            bytemuck::cast_slice(&self.tasks),
            bytemuck::cast_slice(&self.operands),
        ]
    }

    /// Where the tasks, the operands and the stages start in [`Self::image`], and its length.
    pub(crate) fn offsets(&self) -> [u32; 4] {
        let [neighbours, tasks, operands] = self.sections().map(|section| section.len() as u32);
        let stages = neighbours + tasks + operands;
        let end = (stages + 4 * self.stages.len() as u32).next_multiple_of(16);
        [neighbours, neighbours + tasks, stages, end]
    }

    /// The table as the kernel reads it.
    pub(crate) fn image(&self) -> Vec<u8> {
        let mut image = self.sections().concat();
        image.extend(self.stages.iter().flat_map(|stage| stage.to_ne_bytes()));
        image.resize(self.offsets()[3] as usize, 0);
        image
    }
}
