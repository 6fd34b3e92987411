//! The data of one checked call, as a machine fills and compares it.

use std::ops::Range;

use oxccl::DataType;

use super::number;
use crate::harness::case::Position;

/// The longest table. It is prime, so that a misplaced chunk or slice of a usual size differs.
pub const PERIOD: usize = 16381;

/// Elements behind a call's buffer that it must leave alone.
pub const GUARD: usize = 64;

/// An endless sequence: part of [`Trial::tables`], repeated.
#[derive(Clone, Copy, Debug)]
pub struct Repetition {
    pub start: usize,
    pub period: usize,
    /// Where in the period the sequence begins.
    pub phase: usize,
    /// Bits to invert in each element.
    pub flip: u64,
}

impl Repetition {
    pub fn skip(self, elements: usize) -> Self {
        let phase = (self.phase + elements) % self.period;
        Self { phase, ..self }
    }
}

/// Consecutive elements, never none, and their contents.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub start: Position,
    pub len: usize,
    pub tiling: Repetition,
}

/// A region as a call must leave it.
#[derive(Clone, Copy, Debug)]
pub struct Expectation {
    pub region: Stretch,
    /// How far an element's bits, as a number, may be off.
    pub tolerance: u64,
    pub buffer: &'static str,
    /// The index of the region's first element in that buffer.
    pub index: usize,
}

/// How memory differs from an [`Expectation`].
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    /// An index into [`Trial::expectations`].
    pub expectation: usize,
    pub wrong: u64,
    /// The first wrong element of the region, and its bits.
    pub first: usize,
    pub actual: u64,
}

/// What the buffers hold before one call, and must hold after it.
pub struct Trial {
    pub data_type: DataType,
    pub tables: Vec<u64>,
    /// The regions to write before the call, in order.
    pub fills: Vec<Stretch>,
    pub expectations: Vec<Expectation>,
    /// The rank that the regions call 0.
    pub first_rank: usize,
}

/// Part of an output, and what belongs there.
pub struct Part {
    pub index: usize,
    pub len: usize,
    pub tiling: Repetition,
}

impl Trial {
    /// The part of the trial that concerns `ranks`, which it numbers from 0.
    pub fn of_ranks(mut self, ranks: Range<usize>) -> Self {
        let keep = |region: &mut Stretch| {
            let is_kept = ranks.contains(&region.start.rank);
            region.start.rank = region.start.rank.saturating_sub(ranks.start);
            is_kept
        };
        self.fills.retain_mut(keep);
        self.expectations
            .retain_mut(|expected| keep(&mut expected.region));
        self.first_rank = ranks.start;
        self
    }

    /// Element `index` of a tiling.
    pub fn element(&self, tiling: Repetition, index: usize) -> u64 {
        self.tables[tiling.start + tiling.skip(index).phase] ^ tiling.flip
    }

    /// Rank, index, expected and actual value, in words.
    pub fn describe(&self, difference: &Difference) -> String {
        let Expectation {
            region,
            buffer,
            index,
            ..
        } = self.expectations[difference.expectation];
        let expected = self.element(region.tiling, difference.first);
        format!(
            "rank {}, {buffer} index {}: expected {}, actual {}; {} of {} elements from index {index} are wrong",
            self.first_rank + region.start.rank,
            index + difference.first,
            number::show(self.data_type, expected),
            number::show(self.data_type, difference.actual),
            difference.wrong,
            region.len,
        )
    }

    pub fn add(&mut self, table: impl IntoIterator<Item = u64>) -> Repetition {
        let start = self.tables.len();
        self.tables.extend(table);
        Repetition {
            start,
            period: self.tables.len() - start,
            phase: 0,
            flip: 0,
        }
    }
}
