//! What a generator's copies and sums become: a schedule, or just its data flow.

use crate::ir::dataflow::{Dataflow, Origin, Value, ValueId};
use crate::ir::{Buffer, Builder, Chunk, Collective, Rank};

/// The calls of [`Builder`] that generators make.
pub trait Build {
    fn copy(&mut self, src: Chunk, dst: Chunk);
    fn add(&mut self, src: Chunk, local: Chunk, dst: Chunk);
    fn end_round(&mut self);
    fn end_channel(&mut self);
}

impl Build for Builder {
    fn copy(&mut self, src: Chunk, dst: Chunk) {
        Builder::copy(self, src, dst);
    }

    fn add(&mut self, src: Chunk, local: Chunk, dst: Chunk) {
        Builder::add(self, src, local, dst);
    }

    fn end_round(&mut self) {
        Builder::end_round(self);
    }

    fn end_channel(&mut self) {
        Builder::end_channel(self);
    }
}

/// Follows the calls out of place. It checks nothing, and takes each value to reach an output.
pub struct FlowBuilder {
    values: Vec<Value>,
    /// What each chunk holds, by rank and buffer.
    memory: Vec<[Vec<Option<ValueId>>; 3]>,
    /// The transfers that have not landed, as the arguments of `store`.
    arrivals: Vec<(ValueId, Option<Chunk>, Chunk)>,
}

impl FlowBuilder {
    pub fn new(ranks: u32) -> Self {
        Self {
            values: Vec::new(),
            memory: vec![Default::default(); ranks as usize],
            arrivals: Vec::new(),
        }
    }

    pub fn finish(self, collective: Collective, chunks: u32) -> Dataflow {
        let ranks = self.memory.len();
        let length = chunks as usize / collective.shares(ranks) * collective.output_shares(ranks);
        let outputs = self.memory.into_iter().map(|[_, mut output, _]| {
            output.resize(length, None);
            output
        });
        Dataflow {
            collective,
            chunks,
            values: self.values,
            outputs: outputs.collect(),
            idle_transfers: Vec::new(),
        }
    }

    fn cell(&mut self, Chunk { rank, location }: Chunk) -> &mut Option<ValueId> {
        let buffer = &mut self.memory[rank as usize][location.buffer as usize];
        let index = location.chunk as usize;
        buffer.resize(buffer.len().max(index + 1), None);
        &mut buffer[index]
    }

    fn read(&mut self, chunk: Chunk) -> ValueId {
        if let Some(value) = *self.cell(chunk) {
            return value;
        }
        debug_assert_eq!(chunk.location.buffer, Buffer::Input);
        let value = self.create(chunk, Origin::Input(chunk.location.chunk));
        *self.cell(chunk).insert(value)
    }

    fn create(&mut self, Chunk { rank, .. }: Chunk, origin: Origin) -> ValueId {
        let rank = Rank(rank);
        self.values.push(Value { rank, origin });
        ValueId(self.values.len() as u32 - 1)
    }

    fn start(&mut self, src: Chunk, local: Option<Chunk>, dst: Chunk) {
        let sent = self.read(src);
        match src.rank == dst.rank {
            true => self.store(sent, local, dst),
            false => self.arrivals.push((sent, local, dst)),
        }
    }

    fn store(&mut self, mut value: ValueId, local: Option<Chunk>, dst: Chunk) {
        if let Some(local) = local {
            let local = self.read(local);
            value = self.create(dst, Origin::Sum(local, value));
        }
        *self.cell(dst) = Some(value);
    }
}

impl Build for FlowBuilder {
    fn copy(&mut self, src: Chunk, dst: Chunk) {
        self.start(src, None, dst);
    }

    fn add(&mut self, src: Chunk, local: Chunk, dst: Chunk) {
        self.start(src, Some(local), dst);
    }

    fn end_round(&mut self) {
        for (sent, local, dst) in std::mem::take(&mut self.arrivals) {
            let received = self.create(dst, Origin::Received(sent));
            self.store(received, local, dst);
        }
    }

    fn end_channel(&mut self) {
        self.end_round();
    }
}
