//! A data flow's properties, its classes and the tasks of all ranks, as the passes see them.

use oxccl_algorithms::dataflow::{Dataflow, Origin, ValueId};
use oxccl_algorithms::{Collective, Rank};
use smallvec::{SmallVec, smallvec};

use super::shape::Shape;
use super::table::place;

/// What the passes must know about a data flow as a whole.
pub(crate) struct FlowProperties {
    pub(crate) collective: Collective,
    /// Whether the collective reduces, in which case a copy may scale its input.
    pub(crate) reduces: bool,
    pub(crate) reads_output: bool,
    pub(crate) can_be_direct: bool,
}

impl FlowProperties {
    pub(crate) fn of(flow: &Dataflow) -> Self {
        let values = || flow.values.iter().map(|value| value.origin);
        let custom = flow.collective == Collective::Custom;
        let custom_sums = custom && values().any(|origin| matches!(origin, Origin::Sum(..)));
        let reads_output = values().any(|origin| matches!(origin, Origin::PriorOutput(_)));
        Self {
            collective: flow.collective,
            reduces: custom_sums || (flow.collective.has_operator() && !custom),
            reads_output,
            // Peers cannot store into an output that the schedule reads, or that differs from what it sends on.
            can_be_direct: !custom_sums && !reads_output,
        }
    }
}

/// How a share is cut: `repeats` times `count` classes of `run` chunks each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Classes {
    pub(crate) run: u32,
    pub(crate) count: u32,
    pub(crate) repeats: u32,
    /// Shares in the larger buffer. A custom schedule may mix any chunks, so each is a share.
    pub(crate) shares: u32,
    pub(crate) custom: bool,
}

impl Classes {
    /// The classes of each data flow that `classes::split` gives.
    pub(crate) fn one_of(all: &Self) -> Self {
        Self {
            run: 1,
            count: 1,
            repeats: 1,
            ..*all
        }
    }

    pub(crate) fn columns(&self) -> u32 {
        self.run * self.count * self.repeats
    }

    /// The class that a column stands for. Other columns are served by its tasks.
    pub(crate) fn led_by(&self, column: u32) -> Option<u32> {
        (column.is_multiple_of(self.run) && column / self.run < self.count)
            .then_some(column / self.run)
    }
}

/// An index into [`TaskGraph::tasks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TaskId(pub(crate) usize);

/// A task's class within one share of a caller's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ShareClass {
    pub(crate) rank: Rank,
    /// `place::INPUT` or `place::OUTPUT`.
    pub(crate) place: u32,
    pub(crate) share: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// What a buffer held when the call began.
    Buffer(ShareClass),
    /// Another task's result, through a cell.
    Staged(TaskId),
    /// Another task's result, which it stored in this rank's output.
    Delivered(TaskId, ShareClass),
}

impl Source {
    pub(crate) fn producer(self) -> Option<TaskId> {
        match self {
            Self::Buffer(_) => None,
            Self::Staged(task) | Self::Delivered(task, _) => Some(task),
        }
    }

    /// Whether it is a rank's input or a copy of one, given [`TaskGraph::copies_input`].
    pub(crate) fn is_unreduced(self, copies_input: &[bool]) -> bool {
        match self {
            Self::Buffer(location) => location.place == place::INPUT,
            Self::Staged(from) | Self::Delivered(from, _) => copies_input[from.0],
        }
    }
}

pub(crate) type Sources = SmallVec<[Source; 2]>;

#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) rank: Rank,
    pub(crate) class: u32,
    pub(crate) shape: Shape,
    pub(crate) sources: Sources,
    /// A bit for each source that comes over a network link.
    pub(crate) remote_sources: u32,
    /// Its sinks in buffers. Those in cells follow from other tasks' sources.
    pub(crate) outputs: SmallVec<[ShareClass; 1]>,
    /// Its result is a complete sum, which an integer average must divide.
    pub(crate) completes: bool,
    /// The least depth at which the task may run.
    pub(crate) earliest: u32,
    /// The value that it makes, unless it only passes another task's on.
    pub(crate) result: Option<ValueId>,
}

impl Task {
    pub(crate) fn copy(rank: Rank, class: u32, source: Source) -> Self {
        Self {
            sources: smallvec![source],
            shape: Shape::copy(),
            ..Self::zeros(rank, class)
        }
    }

    pub(crate) fn zeros(rank: Rank, class: u32) -> Self {
        Self {
            rank,
            class,
            shape: Shape::default(),
            sources: Sources::new(),
            remote_sources: 0,
            outputs: SmallVec::new(),
            completes: false,
            earliest: 0,
            result: None,
        }
    }

    /// Whether the source at `position` comes over a network link.
    pub(crate) fn is_remote(&self, position: usize) -> bool {
        self.remote_sources >> position & 1 != 0
    }

    /// All that it reads or writes in buffers.
    pub(crate) fn locations(&mut self) -> impl Iterator<Item = &mut ShareClass> {
        let read = self.sources.iter_mut().filter_map(|source| match source {
            Source::Buffer(location) | Source::Delivered(_, location) => Some(location),
            Source::Staged(_) => None,
        });
        read.chain(&mut self.outputs)
    }

    /// Its one source, if it only copies.
    pub(crate) fn copied(&self) -> Option<Source> {
        match self.sources[..] {
            [source] => Some(source),
            _ => None,
        }
    }
}

/// Tasks in an order where producers come first.
#[derive(Clone, Debug)]
pub(crate) struct TaskGraph {
    pub(crate) ranks: usize,
    pub(crate) tasks: Vec<Task>,
}

impl TaskGraph {
    pub(crate) fn add(&mut self, task: Task) -> TaskId {
        self.tasks.push(task);
        TaskId(self.tasks.len() - 1)
    }

    /// The rank that `source` comes from.
    pub(crate) fn holder(&self, source: Source) -> Rank {
        match source {
            Source::Buffer(location) => location.rank,
            Source::Staged(producer) | Source::Delivered(producer, _) => self[producer].rank,
        }
    }

    /// For each task, whether its result is a copy of a rank's input.
    pub(crate) fn copies_input(&self) -> Vec<bool> {
        let mut copies = Vec::with_capacity(self.tasks.len());
        for task in &self.tasks {
            copies.push(task.copied().is_some_and(|it| it.is_unreduced(&copies)));
        }
        copies
    }

    /// For each task, how many cells it fills.
    pub(crate) fn cells_filled(&self) -> Vec<usize> {
        let mut cells = vec![0; self.tasks.len()];
        for source in self.tasks.iter().flat_map(|task| &task.sources) {
            if let Source::Staged(producer) = source {
                cells[producer.0] += 1;
            }
        }
        cells
    }
}

impl std::ops::Index<TaskId> for TaskGraph {
    type Output = Task;

    fn index(&self, id: TaskId) -> &Task {
        &self.tasks[id.0]
    }
}

impl std::ops::IndexMut<TaskId> for TaskGraph {
    fn index_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.tasks[id.0]
    }
}
