//! From a call's data flow to a [`Schedule`] with the same transfers and the same sums.
//!
//! The schedule has the plan's chunks, unless the slices of a block group flow in different ways.
//! Then it has as many more as that takes. It is right in both placements, and declares the plan's.

use std::collections::BTreeMap;

use foldhash::HashMap;
use num_integer::gcd;

use super::budget::Budget;
use super::call::Call;
use super::replay::Replay;
use crate::ir::dataflow::{Origin, Value, ValueId};
use crate::ir::{Builder, Chunk, Rank, Refusal, Schedule, limits};

/// The most that MSCCL's runtimes have.
const MOST_CHANNELS: u32 = 32;

/// The transfers of one column, in order of id, and its outputs by rank and chunk.
#[derive(PartialEq)]
struct Column {
    transfers: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

/// A value in one of the parts that the schedule divides each chunk into.
type Part = (ValueId, u32);

pub fn schedule(call: &Call, replay: &Replay, budget: &mut Budget) -> Result<Schedule, Refusal> {
    let (header, layout, outcome) = (&call.plan.header, call.layout, &replay.outcomes[0]);
    let columns = Vec::from_iter(outcome.transfers.iter().enumerate().map(
        |(column, transfers)| {
            let mut transfers = transfers.clone();
            transfers.sort_unstable();
            let outputs = outcome.outputs[column..].iter().step_by(layout.columns());
            let outputs = outputs.map(|content| content.0).collect();
            Column { transfers, outputs }
        },
    ));
    let changes = (1..columns.len()).filter(|&it| columns[it] != columns[it - 1]);
    let width = changes
        .map(|it| layout.cuts[it])
        .fold(layout.chunk_bytes, gcd);
    let parts = layout.chunk_bytes / width;
    let values = &replay.memory.values;
    let widest = columns
        .iter()
        .map(|it| it.transfers.len() + it.outputs.len())
        .max();
    budget.hold(
        parts * (values.len() + widest.unwrap_or(0)) as u64,
        "values",
    )?;

    let chunks = u64::from(header.chunks) * parts;
    if chunks > limits::CHUNKS.into() {
        let text = format!(
            "its slices take {chunks} chunks, above the limit of {}",
            limits::CHUNKS
        );
        return Err(Refusal::malformed(0, text));
    }

    let column_at = |part| &columns[layout.cuts.partition_point(|&cut| cut <= part * width) - 1];
    let parts = Vec::from_iter((0..parts).map(column_at));
    let mut lowering = Lowering {
        header,
        values,
        parts: parts.len() as u32,
        builder: Builder::new(header.ranks() as u32),
        uses: HashMap::default(),
        outputs: BTreeMap::new(),
        homes: HashMap::default(),
        scratch: vec![0; header.ranks()],
        initial: HashMap::default(),
    };
    let work = lowering.gather(&parts);
    let work = lowering.spread(work);
    for (index, &((channel, stage), value)) in work.iter().enumerate() {
        lowering.make(value);
        match work.get(index + 1) {
            Some(&(next, _)) if next == (channel, stage) => {}
            Some(&((next, _), _)) if next != channel => lowering.builder.end_channel(),
            _ => lowering.builder.end_round(),
        }
    }
    lowering.fill_outputs();
    Ok(Schedule {
        protocol: header.protocol,
        in_place: header.in_place,
        out_of_place: header.out_of_place,
        sizes: header.sizes,
        ..lowering
            .builder
            .checked(&header.name, header.collective, chunks as u32)?
    })
}

struct Lowering<'a> {
    header: &'a Schedule,
    values: &'a [Value],
    parts: u32,
    builder: Builder,
    /// How many steps have yet to read each value.
    uses: HashMap<Part, u32>,
    /// The output chunks that are yet to get each value.
    outputs: BTreeMap<Part, Vec<u32>>,
    /// Where each value is that has been made, and whether that is scratch.
    homes: HashMap<Part, (Chunk, bool)>,
    /// The chunks of scratch that each rank has used.
    scratch: Vec<u32>,
    /// For a rank and one of the plan's output chunks, the values that it may hold at first.
    initial: HashMap<(Rank, u32), Vec<ValueId>>,
}

impl Lowering<'_> {
    /// Counts the uses, and lists the transfers and sums to make, each with its stage.
    fn gather(&mut self, parts: &[&Column]) -> Vec<(u32, Part)> {
        // Transfers have the odd stages, and the sums that they allow the even ones.
        let mut stages: Vec<u32> = Vec::with_capacity(self.values.len());
        for (id, value) in (0..).map(ValueId).zip(self.values) {
            let ready = value
                .origin
                .operands()
                .map(|it| stages[it.index()].next_multiple_of(2))
                .max();
            stages
                .push(ready.unwrap_or(0) + u32::from(matches!(value.origin, Origin::Received(_))));
            if let Some(chunk) = self.overlaid(*value) {
                self.initial
                    .entry((value.rank, chunk))
                    .or_default()
                    .push(id);
            }
        }
        let mut work = Vec::new();
        for (part, column) in (0..).zip(parts) {
            let mut times = vec![0; self.values.len()];
            column
                .transfers
                .iter()
                .for_each(|it| times[it.index()] += 1);
            for (index, &id) in column.outputs.iter().enumerate() {
                let chunk = index as u32 % self.header.output_chunks();
                if self.values[id.index()].origin != Origin::PriorOutput(chunk) {
                    self.outputs.entry((id, part)).or_default().push(chunk);
                    *self.uses.entry((id, part)).or_default() += 1;
                    times[id.index()] = times[id.index()].max(1);
                }
            }
            for (index, value) in self.values.iter().enumerate().rev() {
                for _ in 0..times[index] {
                    for operand in value.origin.operands() {
                        *self.uses.entry((operand, part)).or_default() += 1;
                        times[operand.index()] = times[operand.index()].max(1);
                    }
                    work.push((stages[index], (ValueId(index as u32), part)));
                }
            }
        }
        work
    }

    /// Gives each item a channel beside its stage, and puts them in order. MSCCL's runtimes have
    /// short FIFOs, so the chunks that one rank sends to another in a stage go side by side.
    fn spread(&self, work: Vec<(u32, Part)>) -> Vec<((u32, u32), Part)> {
        let mut sent = HashMap::<_, u32>::default();
        for &(stage, (id, _)) in &work {
            let Value { rank, origin } = self.values[id.index()];
            if let Origin::Received(from) = origin {
                *sent
                    .entry((stage, self.values[from.index()].rank, rank))
                    .or_default() += 1;
            }
        }
        let channels = sent.into_values().max().unwrap_or(1).min(MOST_CHANNELS);
        let mut work = Vec::from_iter(work.into_iter().map(|(stage, value)| ((0, stage), value)));
        work.sort_unstable();
        // A value is made on no earlier channel than its operands.
        let mut chosen = HashMap::<Part, u32>::default();
        for ((channel, _), (id, part)) in &mut work {
            *channel = match self.values[id.index()].origin {
                Origin::Input(chunk) => {
                    (chunk % self.header.share_chunks() * self.parts + *part) % channels
                }
                made => made
                    .operands()
                    .map(|it| chosen[&(it, *part)])
                    .max()
                    .unwrap_or(0),
            };
            chosen.insert((*id, *part), *channel);
        }
        work.sort_unstable();
        work
    }

    /// The output chunk that an initial value lies in, in either placement.
    fn overlaid(&self, value: Value) -> Option<u32> {
        let (input, output) = self.header.collective.in_place_starts(value.rank.index());
        let [input, output] = [input, output].map(|it| it as u32 * self.header.share_chunks());
        match value.origin {
            Origin::Input(chunk) => (input + chunk).checked_sub(output),
            Origin::PriorOutput(chunk) => Some(chunk),
            _ => None,
        }
    }

    fn fresh(&mut self, rank: Rank) -> Chunk {
        self.scratch[rank.index()] += 1;
        Chunk::scratch(rank.0, self.scratch[rank.index()] - 1)
    }

    /// Where a value is, and whether its chunk is scratch that nothing else will read.
    fn read(&mut self, value: Part) -> (Chunk, bool) {
        let uses = self.uses.entry(value).or_default();
        *uses -= 1;
        let (home, is_scratch) = self.homes[&value];
        (home, is_scratch && *uses == 0)
    }

    /// An output chunk that is to hold `value`, if no step needs what it holds now.
    fn free_output(&mut self, value: Part) -> Option<Chunk> {
        let (rank, part) = (self.values[value.0.index()].rank, value.1);
        let chunks = self.outputs.get_mut(&value)?;
        let held = self
            .initial
            .get(&(rank, *chunks.last()?))
            .into_iter()
            .flatten();
        let is_needed = held
            .map(|&it| self.uses.get(&(it, part)))
            .any(|uses| uses > Some(&0));
        let chunk = chunks.pop_if(|_| !is_needed)?;
        Some(Chunk::output(rank.0, chunk * self.parts + part))
    }

    fn make(&mut self, this: Part) {
        let (Value { rank, origin }, part) = (self.values[this.0.index()], this.1);
        let home = match origin {
            Origin::Input(chunk) => (Chunk::input(rank.0, chunk * self.parts + part), false),
            Origin::PriorOutput(chunk) => (Chunk::output(rank.0, chunk * self.parts + part), false),
            Origin::Undefined => (self.fresh(rank), false),
            Origin::Received(sent) => {
                let output = self.free_output(this);
                let (source, home) = (
                    self.read((sent, part)).0,
                    output.unwrap_or_else(|| self.fresh(rank)),
                );
                self.builder.copy(source, home);
                (home, output.is_none())
            }
            Origin::Sum(a, b) => {
                let output = self.free_output(this);
                let terms = [a, b].map(|term| self.read((term, part)));
                let spent = terms.iter().find(|it| it.1).map(|it| it.0);
                let home = output.or(spent).unwrap_or_else(|| self.fresh(rank));
                self.builder.add(terms[1].0, terms[0].0, home);
                (home, output.is_none())
            }
        };
        self.homes.insert(this, home);
    }

    /// Copies the values that could not be made in their outputs.
    fn fill_outputs(&mut self) {
        let mut copies = Vec::new();
        for (this, chunks) in std::mem::take(&mut self.outputs) {
            let value = self.values[this.0.index()];
            for chunk in chunks {
                let mut source = self.homes[&this].0;
                // Another of these copies may overwrite it.
                if self
                    .overlaid(value)
                    .is_some_and(|it| it != chunk && it < self.header.output_chunks())
                {
                    let saved = self.fresh(value.rank);
                    self.builder
                        .copy(std::mem::replace(&mut source, saved), saved);
                }
                copies.push((
                    source,
                    Chunk::output(value.rank.0, chunk * self.parts + this.1),
                ));
            }
        }
        copies
            .into_iter()
            .for_each(|(source, output)| self.builder.copy(source, output));
    }
}
