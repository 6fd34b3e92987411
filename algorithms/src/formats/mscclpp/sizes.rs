//! The sizes at which a plan is checked.
//!
//! Block groups and pipelines cut operands at offsets that depend on the size. No operation moves
//! a byte to another offset within a chunk, so one set of cuts divides all chunks into *columns*.
//! A *piece* is one column of one chunk. Sizes at which all operations cover the same pieces are
//! alike, and one of each kind is checked.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use foldhash::HashSet;

use super::budget::Budget;
use super::plan::{Extent, Kind, Pipeline, Plan};
use crate::ir::Refusal;

/// MSCCL++'s offsets have 32 bits, so no chunk is larger.
const CHUNK_BYTES: u64 = 1 << 32;
/// The scratch that plans with `reuse_resources` share.
const SHARED_SCRATCH_BYTES: u64 = 64 << 20;
/// The most rounds that are tried to use up a semaphore's initial value.
const MOST_ROUNDS: u64 = 64;

/// A round of a pipeline.
#[derive(Clone, Copy)]
pub struct Round {
    pub number: u64,
    pub unit: u64,
}

/// The columns at one size.
pub struct Layout {
    pub chunk_bytes: u64,
    alignment: u64,
    /// Where each column starts, from 0 up.
    pub cuts: Vec<u64>,
}

impl Layout {
    pub fn columns(&self) -> usize {
        self.cuts.len()
    }

    /// The bytes of an operand that a flow covers.
    fn bytes(&self, extent: Extent, round: Option<Round>) -> Range<u64> {
        let units = u64::from(extent.chunks) * (self.chunk_bytes / self.alignment);
        let slices = u64::from(extent.slices);
        let [start, end] = [extent.slice, extent.slice + 1].map(|slice| {
            let slice = u64::from(slice);
            (slice * (units / slices) + slice.min(units % slices)) * self.alignment
        });
        match round.filter(|_| !extent.has_packets) {
            Some(Round { number, unit }) => {
                end.min(start + number * unit)..end.min(start + (number + 1) * unit)
            }
            None => start..end,
        }
    }

    /// The pieces of an operand that a flow covers.
    pub fn pieces(&self, extent: Extent, round: Option<Round>) -> Range<usize> {
        let piece = |offset: u64| {
            let column = (self.cuts).partition_point(|&cut| cut < offset % self.chunk_bytes);
            (offset / self.chunk_bytes) as usize * self.columns() + column
        };
        let bytes = self.bytes(extent, round);
        piece(bytes.start)..piece(bytes.end)
    }

    pub fn rounds(&self, pipeline: Pipeline) -> impl Iterator<Item = Round> + use<> {
        let unit = pipeline.unit;
        (0..pipeline.rounds(self.chunk_bytes)).map(move |number| Round { number, unit })
    }
}

/// The chunk size above which MSCCL++ folds a chunk into its slot of the shared scratch, if the
/// plan's sizes reach it.
pub fn folding_size(plan: &Plan) -> Option<u64> {
    let programs = plan.header.programs.iter();
    let scratch = programs.map(|it| it.scratch_chunks).max()?;
    let slot = SHARED_SCRATCH_BYTES.checked_div((scratch * plan.halves).into())?;
    (plan.reuses_resources && slot < units_served(plan).end() * plan.alignment).then_some(slot)
}

/// The chunk sizes that the plan serves, in units of its alignment. All of them, if it serves none.
fn units_served(plan: &Plan) -> RangeInclusive<u64> {
    let (sizes, most) = (plan.header.sizes, CHUNK_BYTES / plan.alignment);
    let step = u64::from(plan.header.chunks) * plan.alignment;
    let served =
        sizes.min.div_ceil(step).max(1)..=sizes.max.map_or(most, |max| most.min(max / step));
    if served.is_empty() { 1..=most } else { served }
}

/// One layout of each kind. In the first, if its sizes allow, groups leave no remainder.
pub fn layouts(plan: &Plan, budget: &mut Budget) -> Result<Vec<Layout>, Refusal> {
    let (mut extents, mut pipelines) = (BTreeSet::new(), BTreeSet::new());
    for op in plan.blocks.iter().flat_map(|block| &block.ops) {
        extents.extend(op.flows().iter().map(|flow| (flow.extent, None)));
        if let Kind::Pipeline(pipeline, inner) = &op.kind {
            pipelines.insert(*pipeline);
            let flows = inner.iter().flat_map(|op| op.flows());
            extents.extend(flows.map(|flow| (flow.extent, Some(*pipeline))));
        }
    }
    let groups = extents.iter().map(|(extent, _)| u64::from(extent.slices));
    let (mut seen, mut layouts) = (HashSet::default(), Vec::new());
    for units in candidates(plan, groups.collect(), &pipelines, budget)? {
        let mut layout = Layout {
            chunk_bytes: units * plan.alignment,
            alignment: plan.alignment,
            cuts: Vec::new(),
        };
        let rounds = Vec::from_iter(pipelines.iter().map(|it| it.rounds(layout.chunk_bytes)));
        let longest = rounds.iter().copied().max().unwrap_or(1);
        budget.hold(longest.saturating_mul(1 + extents.len() as u64), "slices")?;
        let mut covered = Vec::new();
        for &(extent, pipeline) in &extents {
            match pipeline {
                Some(it) => covered.extend(layout.rounds(it).map(|round| (extent, Some(round)))),
                None => covered.push((extent, None)),
            }
        }
        let bytes = covered
            .iter()
            .map(|&(extent, round)| layout.bytes(extent, round));
        let ends = bytes.flat_map(|bytes| [bytes.start, bytes.end]).chain([0]);
        let cuts = BTreeSet::from_iter(ends.map(|offset| offset % layout.chunk_bytes));
        layout.cuts = cuts.into_iter().collect();
        let pieces = covered
            .iter()
            .map(|&(extent, round)| layout.pieces(extent, round));
        if seen.insert((layout.columns(), rounds, Vec::from_iter(pieces))) {
            layouts.push(layout);
        }
    }
    Ok(layouts)
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Chunk sizes, in units of the alignment.
fn candidates(
    plan: &Plan,
    groups: BTreeSet<u64>,
    pipelines: &BTreeSet<Pipeline>,
    budget: &mut Budget,
) -> Result<Vec<u64>, Refusal> {
    let (least, most) = units_served(plan).into_inner();
    let mut period = 1;
    for &group in &groups {
        period *= group / gcd(period, group);
        budget.fit(period, "sizes")?;
    }
    // A cut lies at most a quarter of its group's size from its exact fraction, and fractions
    // differ by at least one part in `period`. So from here on only the remainder matters.
    let settled = least.max(period * groups.last().unwrap_or(&1) / 4 + 1);
    let exact = least.next_multiple_of(period);
    let mut ranges = vec![exact..=exact, least..=settled + period];
    let credit = plan.counters.iter().map(|counter| counter.initial).max();
    let last = MOST_ROUNDS.min(2 + u64::from(credit.unwrap_or(0)));
    for pipeline in pipelines {
        for rounds in [1, 2, last] {
            let bytes_of = |rounds| rounds * pipeline.unit / u64::from(pipeline.chunks);
            // Whole rounds, a short one more, and half a round more.
            let [whole, half] = [bytes_of(rounds), bytes_of(2 * rounds + 1) / 2];
            let [whole, half] = [whole, half].map(|bytes| bytes / plan.alignment);
            ranges.extend([whole..=whole + period, half..=half]);
        }
    }
    budget.hold(
        ranges.iter().map(|it| it.end() - it.start() + 1).sum(),
        "sizes",
    )?;
    Ok(Vec::from_iter(
        ranges
            .into_iter()
            .flatten()
            .map(|units| units.clamp(least, most)),
    ))
}
