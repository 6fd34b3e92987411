//! One task on one slice, on the CPU.

use oxccl_transports::access;

use super::arithmetic::{Update, update};
use super::wire::{FlaggedCell, Word};
use crate::launch::schedule::{Launch, Tiling};
use crate::plan::table::{Operand, place};
use crate::plan::{Shape, Term};
use crate::types::Arithmetic;
use crate::{Operator, Protocol};

/// The bytes reduced at a time: few enough for the cache, and whole packets of every protocol.
const BATCH_BYTES: usize = 112 * 128;

/// The values of a reduction in progress.
#[derive(Default)]
pub(super) struct Registers(Vec<Vec<u8>>);

/// One rank's addresses and scalar.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// The address of each place.
    pub(super) places: [u64; 4],
    pub(super) scalar: u64,
    /// The signals that the rank writes, and those that it reads.
    pub(super) signals_in: Word,
    pub(super) signals_out: Word,
}

/// One class's part of a slice.
pub(super) struct Job<'a> {
    pub(super) launch: &'a Launch,
    pub(super) tiling: &'a Tiling,
    pub(super) peers: &'a [Peer],
    pub(super) protocol: Protocol,
    pub(super) operator: Option<Operator>,
    pub(super) slice: u32,
    pub(super) flag: u64,
    /// Where the job starts in a share, and its length.
    pub(super) position: u64,
    pub(super) length: usize,
}

enum Memory {
    /// Only `room` bytes exist. The rest read as zero.
    Plain {
        address: u64,
        room: usize,
    },
    Flagged(FlaggedCell),
}

impl Job<'_> {
    /// Where a cell is in the block's FIFO.
    pub(super) fn cell_offset(&self, operand: Operand) -> u64 {
        let cell = self.slice % self.tiling.frames * self.tiling.frame_cells + operand.index;
        u64::from(cell) * u64::from(self.tiling.cell_bytes)
    }

    fn locate(&self, operand: Operand) -> Memory {
        let base = self.peers[operand.peer()].places[operand.place() as usize];
        if !operand.is_cell() {
            let start = u64::from(operand.index) * self.launch.share_bytes + self.position;
            let room = self.launch.buffer_bytes.saturating_sub(start) as usize;
            return Memory::Plain {
                address: base + start,
                room,
            };
        }
        let address = base + self.cell_offset(operand);
        match self.protocol.is_flagged() {
            true => Memory::Flagged(FlaggedCell {
                // SAFETY: the cut keeps all frames inside the block's FIFO.
                start: unsafe { Word::at(address) },
                protocol: self.protocol,
                flag: self.flag,
            }),
            false => Memory::Plain {
                address,
                room: self.length,
            },
        }
    }

    /// A source whose flags have not all arrived.
    pub(super) fn late_source(&self, sources: &[Operand]) -> Option<Operand> {
        let is_late = |source: &Operand| matches!(self.locate(*source), Memory::Flagged(cell) if !cell.is_ready(self.length));
        sources.iter().copied().find(is_late)
    }

    /// Reduces `sources` into `sinks`.
    ///
    /// # Safety
    ///
    /// The peers' buffers must be valid, and the waits of this tick must have ended.
    pub(super) unsafe fn run(
        &self,
        shape: &Shape,
        (sources, sinks): (&[Operand], &[Operand]),
        completes: bool,
        Registers(registers): &mut Registers,
    ) {
        let arithmetic = self.operator.map(|operator| operator.arithmetic);
        let apply = |values: &mut [u8], change: Update| {
            if let Some(operator) = self.operator {
                update(operator.data_type, values, change);
            }
        };
        let scales = arithmetic == Some(Arithmetic::ScaledSum);
        let unchanged = match (sources, scales) {
            (&[source], false) => self.plain_address(source),
            _ => None,
        };
        if registers.len() <= sources.len() {
            registers.resize(sources.len() + 1, vec![0; BATCH_BYTES]);
        }
        for offset in (0..self.length).step_by(BATCH_BYTES) {
            let bytes = BATCH_BYTES.min(self.length - offset);
            let (mut height, mut sources) = (0, sources.iter());
            for term in &shape.0 {
                if *term == Term::Source
                    && let Some(&source) = sources.next()
                {
                    let values = &mut registers[height][..bytes];
                    // SAFETY: the caller's promise.
                    unsafe { self.locate(source).read(offset, values) };
                    if scales && source.place() == place::INPUT {
                        apply(values, Update::Scale(self.peers[source.peer()].scalar));
                    }
                    height += 1;
                } else if let (Some(arithmetic), [.., a, b]) =
                    (arithmetic, &mut registers[..height])
                {
                    apply(&mut a[..bytes], Update::Combine(arithmetic, &b[..bytes]));
                    height -= 1;
                }
            }
            let result = &mut registers[0][..bytes];
            if height == 0 {
                result.fill(0);
            }
            if completes && arithmetic == Some(Arithmetic::DividedSum) {
                apply(result, Update::Divide(self.launch.ranks));
            }
            for &sink in sinks {
                if unchanged.is_none() || unchanged != self.plain_address(sink) {
                    // SAFETY: the caller's promise.
                    unsafe { self.locate(sink).write(offset, result) };
                }
            }
        }
    }

    fn plain_address(&self, operand: Operand) -> Option<u64> {
        match self.locate(operand) {
            Memory::Plain { address, .. } => Some(address),
            Memory::Flagged(_) => None,
        }
    }
}

impl Memory {
    unsafe fn read(&self, offset: usize, data: &mut [u8]) {
        match *self {
            Self::Flagged(ref cell) => cell.read(offset, data),
            Self::Plain { address, room } => {
                let bytes = room.saturating_sub(offset).min(data.len());
                let from = address + offset as u64;
                // SAFETY: `bytes` stays within the memory, which nobody writes in this tick.
                unsafe { access::copy(data.as_mut_ptr() as u64, from, bytes) };
                data[bytes..].fill(0);
            }
        }
    }

    unsafe fn write(&self, offset: usize, data: &[u8]) {
        match *self {
            Self::Flagged(ref cell) => cell.write(offset, data),
            Self::Plain { address, room } => {
                let bytes = room.saturating_sub(offset).min(data.len());
                let to = address + offset as u64;
                // SAFETY: `bytes` stays within the memory, which nobody else touches in this tick.
                unsafe { access::copy(to, data.as_ptr() as u64, bytes) };
            }
        }
    }
}
