//! One task on one slice, on the CPU.

use oxccl_transports::access;

use super::arithmetic::{Update, round, scale, update, widen};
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
pub(super) struct Registers {
    /// The operands that wait for the operator. Narrow floats are here as float32.
    stack: Vec<Vec<u8>>,
    /// A source as it was read, or the result.
    packed: Vec<u8>,
}

/// One rank's addresses and scalar.
#[derive(Clone, Copy)]
pub(super) struct RankArgs {
    /// The address of each place.
    pub(super) places: [u64; 4],
    pub(super) scalar: u64,
    /// The signals that the rank writes, and those that it reads.
    pub(super) signals_in: Word,
    pub(super) signals_out: Word,
}

/// One class's part of a slice.
pub(super) struct WorkItem<'a> {
    pub(super) launch: &'a Launch,
    pub(super) tiling: &'a Tiling,
    pub(super) peers: &'a [RankArgs],
    pub(super) protocol: Protocol,
    pub(super) operator: Option<Operator>,
    pub(super) slice: u32,
    pub(super) flag: u64,
    /// Where the item starts in a share, and its length.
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

impl WorkItem<'_> {
    /// Where a cell is in the block's FIFO.
    fn cell_offset(&self, operand: Operand) -> u64 {
        if let Some(frame_offset) = operand.frame_offset() {
            return (self.launch.network).cell_offset(
                self.tiling,
                self.slice + frame_offset,
                operand.index,
            );
        }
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
        match self.protocol.is_flagged() && operand.frame_offset().is_none() {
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
        registers: &mut Registers,
    ) {
        let arithmetic = self.operator.map(|operator| operator.arithmetic);
        let unchanged = match sources {
            &[source] if arithmetic != Some(Arithmetic::ScaledSum) => self.plain_address(source),
            _ => None,
        };
        for offset in (0..self.length).step_by(BATCH_BYTES) {
            let bytes = BATCH_BYTES.min(self.length - offset);
            // SAFETY: the caller's promise.
            let read =
                |source, values: &mut Vec<u8>| unsafe { self.read(source, offset, bytes, values) };
            match (sources, self.operator) {
                (&[source], _) => read(source, &mut registers.packed),
                ([_, ..], Some(operator)) => self.reduce(operator, shape, sources, read, registers),
                _ => registers.packed = vec![0; bytes],
            }
            let result = &mut registers.packed;
            if let Some(operator) = self.operator
                && completes
                && operator.arithmetic == Arithmetic::DividedSum
            {
                update(
                    operator.data_type,
                    result,
                    Update::Divide(self.launch.ranks),
                );
            }
            for &sink in sinks {
                if unchanged.is_none() || unchanged != self.plain_address(sink) {
                    // SAFETY: the caller's promise.
                    unsafe { self.locate(sink).write(offset, result) };
                }
            }
        }
    }

    /// Reads `bytes` of a source, and applies a rank's scalar to its input.
    unsafe fn read(&self, source: Operand, offset: usize, bytes: usize, values: &mut Vec<u8>) {
        values.resize(bytes, 0);
        // SAFETY: the caller's promise.
        unsafe { self.locate(source).read(offset, values) };
        if let Some(operator) = self.operator
            && operator.arithmetic == Arithmetic::ScaledSum
            && source.place() == place::INPUT
        {
            scale(operator.data_type, values, self.peers[source.peer()].scalar);
        }
    }

    /// Reduces two sources or more into `packed`.
    fn reduce(
        &self,
        Operator {
            data_type,
            arithmetic,
        }: Operator,
        shape: &Shape,
        sources: &[Operand],
        read: impl Fn(Operand, &mut Vec<u8>),
        Registers { stack, packed }: &mut Registers,
    ) {
        stack.resize(stack.len().max(sources.len()), Vec::new());
        let (mut height, mut sources) = (0, sources.iter());
        for term in &shape.0 {
            if *term == Term::Source
                && let Some(&source) = sources.next()
            {
                let top = &mut stack[height];
                height += 1;
                if !data_type.is_narrow() {
                    read(source, top);
                    continue;
                }
                let weight = match arithmetic == Arithmetic::Average && source.is_unreduced() {
                    true => f32::from_bits(self.launch.scalar as u32),
                    false => 1.0,
                };
                read(source, packed);
                top.resize(packed.len() / data_type.size() * size_of::<f32>(), 0);
                widen(data_type, packed, top, weight);
            } else if let [.., a, b] = &mut stack[..height] {
                update(data_type, a, Update::Combine(arithmetic, b));
                height -= 1;
            }
        }
        match data_type.is_narrow() {
            true => round(data_type, &stack[0], packed),
            false => std::mem::swap(&mut stack[0], packed),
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
