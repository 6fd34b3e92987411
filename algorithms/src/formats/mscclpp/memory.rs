//! What each piece of memory holds, and which accesses to it must be in order.

use foldhash::HashMap;

use super::call::{Call, StepId};
use super::graph::Node;
use crate::ir::dataflow::{Origin, Value, ValueId};
use crate::ir::{Buffer, Location, Rank};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
    /// A store through a switch.
    Multicast,
    /// A copy of a piece onto itself, which only another write can tell from a read.
    Rewrite,
}

#[derive(Clone, Copy)]
pub struct Access {
    /// `None` for the caller, who may touch the input and the output before the call `number`.
    pub step: Option<u32>,
    pub number: u32,
    pub mode: Mode,
    pub is_by_proxy: bool,
    /// The events that it comes after and before.
    pub start: Node,
    pub end: Node,
    pub rank: Rank,
    pub chunk: Location,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    /// The last access and the last write, as indices into `accesses`.
    last: Option<u32>,
    write: Option<u32>,
    value: Option<ValueId>,
}

/// What a piece of an input or output holds when a call ends, and the step that wrote it.
pub type Content = (ValueId, Option<StepId>);

pub struct Memory<'a> {
    call: &'a Call<'a>,
    cells: Vec<Cell>,
    pub accesses: Vec<Access>,
    /// For each access, the one before it to the same cell.
    previous: Vec<Option<u32>>,
    /// Pairs of accesses to one cell, at least one a write, in the order in which they ran.
    pub conflicts: Vec<(u32, u32)>,
    /// Each distinct value once, whatever its column or call.
    pub values: Vec<Value>,
    ids: HashMap<(Rank, u8, u32, u32), ValueId>,
}

impl<'a> Memory<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self {
            call,
            cells: vec![Cell::default(); call.cells],
            accesses: Vec::new(),
            previous: Vec::new(),
            conflicts: Vec::new(),
            values: Vec::new(),
            ids: HashMap::default(),
        }
    }

    pub fn value(&mut self, rank: Rank, origin: Origin) -> ValueId {
        let key = match origin {
            Origin::Input(chunk) => (rank, 0, chunk, 0),
            Origin::PriorOutput(chunk) => (rank, 1, chunk, 0),
            Origin::Undefined => (rank, 2, 0, 0),
            Origin::Received(sent) => (rank, 3, sent.0, 0),
            Origin::Sum(a, b) => (rank, 4, a.0, b.0),
        };
        *self.ids.entry(key).or_insert_with(|| {
            self.values.push(Value { rank, origin });
            ValueId(self.values.len() as u32 - 1)
        })
    }

    /// The cell's value, unless no step of this call has written it.
    pub fn read(&mut self, cell: usize, access: Access) -> Option<ValueId> {
        let Cell { write, value, .. } = self.cells[cell];
        let this = self.record(cell, access);
        self.conflict(write?, this);
        value.filter(|_| write.is_some_and(|it| self.accesses[it as usize].number == access.number))
    }

    pub fn write(&mut self, cell: usize, access: Access, value: Option<ValueId>) {
        let Cell {
            mut last, write, ..
        } = self.cells[cell];
        let this = self.record(cell, access);
        while let Some(earlier) = last {
            self.conflict(earlier, this);
            last = self.previous[earlier as usize].filter(|_| last != write);
        }
        (self.cells[cell].write, self.cells[cell].value) = (Some(this), value);
    }

    fn record(&mut self, cell: usize, access: Access) -> u32 {
        let this = self.accesses.len() as u32;
        self.accesses.push(access);
        self.previous.push(self.cells[cell].last.replace(this));
        this
    }

    /// Pairs that start after the first period repeat earlier ones.
    fn conflict(&mut self, earlier: u32, later: u32) {
        let [a, b] = [earlier, later].map(|it| &self.accesses[it as usize]);
        if a.number < self.call.period && a.step.or(b.step).is_some() {
            self.conflicts.push((earlier, later));
        }
    }

    /// Lets the caller of `rank` fill its buffers at `node`, before the call `number`.
    pub fn refill(&mut self, rank: Rank, node: Node, number: u32) {
        let header = &self.call.plan.header;
        let outputs =
            (0..header.output_chunks()).map(|it| (Buffer::Output.at(it), Origin::PriorOutput(it)));
        let inputs = (0..header.input_chunks()).map(|it| (Buffer::Input.at(it), Origin::Input(it)));
        // In place, the input overlays the output.
        for (chunk, origin) in outputs.chain(inputs) {
            let access = Access {
                step: None,
                number,
                mode: Mode::Write,
                is_by_proxy: false,
                start: node,
                end: node,
                rank,
                chunk,
            };
            let (first, value) = (self.call.user_cell(rank, chunk), self.value(rank, origin));
            for cell in first..first + self.call.layout.columns() {
                self.write(cell, access, Some(value));
            }
        }
    }

    /// The first `chunks` of a buffer, by rank, chunk and column.
    pub fn contents(&mut self, buffer: Buffer, chunks: u32) -> Vec<Content> {
        let mut contents = Vec::new();
        for rank in (0..self.call.plan.header.ranks() as u32).map(Rank) {
            let first = self.call.user_cell(rank, buffer.at(0));
            for cell in first..first + chunks as usize * self.call.layout.columns() {
                let Cell { write, value, .. } = self.cells[cell];
                let step = write.and_then(|it| self.accesses[it as usize].step);
                let value = value.unwrap_or_else(|| self.value(rank, Origin::Undefined));
                contents.push((value, step.map(|step| step as StepId)));
            }
        }
        contents
    }
}
