//! One rank's tasks, in the form that both the kernel and the CPU executor read.

use oxccl_algorithms::cost::Hop;
use oxccl_algorithms::dataflow::ValueId;
use oxccl_transports::device_struct;

use super::neighbour::{Neighbour, Remote, RemoteEntry};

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
        /// The peer, which may be the rank itself, times 4, plus the place. The high bits are marks.
        target: u32,
        /// The share or the cell.
        index: u32,
    }
}

impl Operand {
    /// Marks a source that is a rank's input, or a copy of one. An average has yet to scale it.
    pub(crate) const UNREDUCED: u32 = 1 << 31;
    /// Marks a cell of a network link.
    pub(crate) const REMOTE: u32 = 1 << 30;
    /// From this bit up, such a cell has its *frame offset*: how many ticks after the link's first cell it is filled.
    pub(crate) const FRAME_OFFSET_SHIFT: u32 = 17;
    /// Frame offsets count only modulo the frames, so this is the most frames.
    pub(crate) const MAX_FRAMES: u32 = Self::REMOTE >> Self::FRAME_OFFSET_SHIFT;

    pub(crate) fn new(peer: usize, place: u32, index: u32) -> Self {
        let target = peer as u32 * 4 + place;
        Self { target, index }
    }

    pub(crate) fn marked(self, is_unreduced: bool) -> Self {
        let target = self.target + Self::UNREDUCED * u32::from(is_unreduced);
        Self { target, ..self }
    }

    pub(crate) fn remote(self, frame_offset: u32) -> Self {
        let target = self.target
            + Self::REMOTE
            + ((frame_offset % Self::MAX_FRAMES) << Self::FRAME_OFFSET_SHIFT);
        Self { target, ..self }
    }

    /// The frame offset of a network link's cell.
    pub(crate) fn frame_offset(self) -> Option<u32> {
        (self.target & Self::REMOTE != 0)
            .then_some((self.target >> Self::FRAME_OFFSET_SHIFT) % Self::MAX_FRAMES)
    }

    pub(crate) fn is_unreduced(self) -> bool {
        self.target >= Self::UNREDUCED
    }

    pub(crate) fn peer(self) -> usize {
        (self.target % (1 << Self::FRAME_OFFSET_SHIFT)) as usize / 4
    }

    pub(crate) fn place(self) -> u32 {
        self.target % 4
    }

    pub(crate) fn is_cell(self) -> bool {
        self.place() >= place::INBOX
    }
}

/// One rank's tasks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    /// A neighbour for each rank. It is empty for those in `remotes`.
    pub(crate) neighbours: Vec<Neighbour>,
    /// The peers that it uses network links with, in order.
    pub(crate) remotes: Vec<Remote>,
    /// The tasks, in order of depth.
    pub(crate) tasks: Vec<Task>,
    /// The value that each task makes, for traces.
    pub(crate) results: Vec<Option<ValueId>>,
    pub(crate) operands: Vec<Operand>,
    /// For each depth up to one past the last, the first task that is at least so deep.
    pub(crate) depth_starts: Vec<u32>,
}

impl Table {
    /// When the rank waits for `peer`, on whatever link.
    pub(crate) fn neighbour(&self, peer: usize) -> &Neighbour {
        match self.remotes.binary_search_by_key(&peer, |it| it.peer) {
            Ok(index) => &self.remotes[index].neighbour,
            Err(_) => &self.neighbours[peer],
        }
    }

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
        let start = |depth: u32| {
            self.depth_starts[(depth as usize).min(self.depth_starts.len() - 1)] as usize
        };
        start((tick + 1).saturating_sub(slices))..start(tick + 1)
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

    /// Where the tasks, the operands and the depth starts lie in [`Self::image`], and its length.
    pub(crate) fn offsets(&self) -> [u32; 4] {
        let [neighbours, tasks, operands] = self.sections().map(|section| section.len() as u32);
        let starts = neighbours + tasks + operands;
        let remote_bytes =
            |it: &Remote| size_of::<RemoteEntry>() + 4 * (it.fills.len() + it.reads.len());
        let remotes = self.remotes.iter().map(remote_bytes).sum::<usize>() as u32;
        let end = (starts + 4 * self.depth_starts.len() as u32).next_multiple_of(16) + remotes;
        [
            neighbours,
            neighbours + tasks,
            starts,
            end.next_multiple_of(16),
        ]
    }

    /// The table as the kernel reads it. The remote peers follow the depth starts, and their depths come last.
    pub(crate) fn image(&self) -> Vec<u8> {
        let mut image = self.sections().concat();
        image.extend(
            self.depth_starts
                .iter()
                .flat_map(|start| start.to_ne_bytes()),
        );
        image.resize(image.len().next_multiple_of(16), 0);
        let depths_at = image.len() + self.remotes.len() * size_of::<RemoteEntry>();
        let mut depths = Vec::<u32>::new();
        for remote in &self.remotes {
            image.extend(bytemuck::bytes_of(&RemoteEntry {
                neighbour: remote.neighbour,
                peer: remote.peer as u32,
                fills: remote.fills.len() as u32,
                reads: remote.reads.len() as u32,
                depths_at: (depths_at + size_of_val(&depths[..])) as u32,
            }));
            depths.extend(remote.fills.iter().chain(&remote.reads));
        }
        image.extend(bytemuck::cast_slice(&depths));
        image.resize(self.offsets()[3] as usize, 0);
        image
    }
}
