//! The sizes at which a plan is checked.
//!
//! Block groups and pipelines cut operands at offsets that depend on the size. No operation moves
//! a byte to another offset within a chunk, so one set of cuts divides all chunks into *columns*.
//! A *piece* is one column of one chunk. Sizes at which all operations cover the same pieces are
//! alike. Block groups give few kinds, and all are checked. Pipelines give kinds without end, and
//! [`super::rounds`] chooses among them.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use foldhash::HashSet;
use num_integer::gcd;

use super::budget::Budget;
use super::plan::{Extent, Kind, Pipeline, Plan};
use crate::ir::Refusal;

/// MSCCL++'s offsets have 32 bits, so no chunk is larger.
const CHUNK_BYTES: u64 = 1 << 32;
/// The scratch that plans with `reuse_resources` share.
const SHARED_SCRATCH_BYTES: u64 = 64 << 20;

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

/// Gives each kind of layout once. Its sizes are of a chunk, in units of the alignment.
pub struct Sizes<'a> {
    plan: &'a Plan,
    pub served: RangeInclusive<u64>,
    pub pipelines: BTreeSet<Pipeline>,
    /// The least size that every block group divides.
    pub period: u64,
    extents: BTreeSet<(Extent, Option<Pipeline>)>,
    /// The columns, the rounds and the pieces of each layout so far.
    seen: HashSet<(usize, Vec<u64>, Vec<Range<usize>>)>,
}

impl<'a> Sizes<'a> {
    pub fn new(plan: &'a Plan, budget: &Budget) -> Result<Self, Refusal> {
        let (mut extents, mut pipelines) = (BTreeSet::new(), BTreeSet::new());
        for op in plan.blocks.iter().flat_map(|block| &block.ops) {
            extents.extend(op.flows().iter().map(|flow| (flow.extent, None)));
            if let Kind::Pipeline(pipeline, inner) = &op.kind {
                pipelines.insert(*pipeline);
                let flows = inner.iter().flat_map(|op| op.flows());
                extents.extend(flows.map(|flow| (flow.extent, Some(*pipeline))));
            }
        }
        let mut period = 1;
        for group in extents.iter().map(|(extent, _)| u64::from(extent.slices)) {
            period *= group / gcd(period, group);
            budget.fit(period, "sizes")?;
        }
        Ok(Self {
            plan,
            served: units_served(plan),
            pipelines,
            period,
            extents,
            seen: HashSet::default(),
        })
    }

    /// All sizes that block groups tell apart. The first leaves no remainder, if it is served.
    pub fn of_groups(&self, budget: &mut Budget) -> Result<Vec<u64>, Refusal> {
        let (least, most) = self.served.clone().into_inner();
        let largest = self.extents.iter().map(|it| it.0.slices).max().unwrap_or(1);
        // Rounding moves a slice's end by up to `largest / 4` units, and unequal fractions of a
        // chunk lie at least `size / period` apart. Above `settled` it thus reorders no two cuts.
        let settled = least.max(self.period * u64::from(largest) / 4 + 1);
        budget.hold(settled + self.period - least, "sizes")?;
        let exact = least.next_multiple_of(self.period);
        let all = [exact].into_iter().chain(least..=settled + self.period);
        Ok(all.map(|units| units.min(most)).collect())
    }

    /// The bytes of the larger buffer.
    pub fn bytes(&self, units: u64) -> u64 {
        units * self.plan.alignment * u64::from(self.plan.header.chunks)
    }

    /// Lets the layouts so far be given again.
    pub fn forget(&mut self) {
        self.seen.clear();
    }

    /// The layout at a size, unless it is of a kind already given.
    pub fn layout(&mut self, units: u64, budget: &mut Budget) -> Result<Option<Layout>, Refusal> {
        let mut layout = Layout {
            chunk_bytes: units * self.plan.alignment,
            alignment: self.plan.alignment,
            cuts: Vec::new(),
        };
        let rounds =
            Vec::from_iter((self.pipelines.iter()).map(|it| it.rounds(layout.chunk_bytes)));
        let longest = rounds.iter().copied().max().unwrap_or(1);
        let slices = longest.saturating_mul(1 + self.extents.len() as u64);
        budget.hold(slices.max(rounds.len() as u64), "slices")?;
        let mut covered = Vec::new();
        for &(extent, pipeline) in &self.extents {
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
        let is_new = (self.seen).insert((layout.columns(), rounds, Vec::from_iter(pieces)));
        Ok(is_new.then_some(layout))
    }
}
