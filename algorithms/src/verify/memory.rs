//! Numbers the chunks of all ranks, giving one number to chunks that share memory.

use crate::ir::dataflow::Origin;
use crate::ir::{Buffer, Location, Placement, Rank, Schedule};

/// One chunk of memory on one rank.
pub type Cell = u32;

pub struct CellMap {
    /// For each rank, the first cells of its input, its output and its scratch.
    starts: Vec<[Cell; 3]>,
    input_chunks: u32,
    pub cells: usize,
}

impl CellMap {
    pub fn new(schedule: &Schedule, placement: Placement) -> Self {
        let (input_chunks, share) = (schedule.input_chunks(), schedule.share_chunks());
        let mut starts = Vec::with_capacity(schedule.ranks());
        let mut base = 0;
        for (rank, program) in schedule.programs.iter().enumerate() {
            let offsets = match placement {
                Placement::OutOfPlace => [0, input_chunks, input_chunks + schedule.output_chunks()],
                Placement::InPlace => {
                    let (input, output) = schedule.collective.in_place_starts(rank);
                    [input as u32 * share, output as u32 * share, schedule.chunks]
                }
            };
            starts.push(offsets.map(|offset| base + offset));
            base += offsets[Buffer::Scratch as usize] + program.scratch_used();
        }
        Self {
            starts,
            input_chunks,
            cells: base as usize,
        }
    }

    pub fn cell(&self, rank: Rank, location: Location) -> Cell {
        self.starts[rank.index()][location.buffer as usize] + location.chunk
    }

    /// What a cell of `rank` holds when the call begins.
    pub fn initial(&self, rank: Rank, cell: Cell) -> Origin {
        let [input, output, scratch] = self.starts[rank.index()];
        if (input..input + self.input_chunks).contains(&cell) {
            Origin::Input(cell - input)
        } else if cell < scratch {
            Origin::PriorOutput(cell - output)
        } else {
            Origin::Undefined
        }
    }
}
