//! What a rank's table says of each peer.
//!
//! A network link carries plain bytes and a counter, whatever the protocol within nodes. Its cells are
//! numbered by the depth at which they are filled, and each tick of the sender takes the next frame. So all
//! that a tick fills for one peer is adjacent, and is one write. A tick that fills nothing is not announced.

use std::ops::Range;

use oxccl_transports::device_struct;

device_struct! {
    /// When a rank waits for one peer. A range of depths is empty if it ends at 0.
    #[repr(align(16))]
    pub(crate) struct Neighbour {
        /// The depths of the tasks that use the peer's results.
        awaits_from: u32,
        awaits_to: u32,
        /// The fewest ticks from one of those results to its use.
        lag: u32,
        /// The depths of the tasks that fill the peer's cells.
        fills_from: u32,
        fills_to: u32,
        /// The most ticks for which one of those cells stays full.
        hold: u32,
        /// The peer waits for this rank's progress.
        needs_progress: u32,
        /// The peer touches this rank's buffers, so the call lasts until it has finished.
        accesses_us: u32,
    }

    /// A [`Remote`] as the kernel reads it.
    #[repr(align(16))]
    pub(crate) struct RemoteEntry {
        neighbour: Neighbour,
        peer: u32,
        /// The lengths of `fills` and `reads`, and where the first starts in the table. The second follows.
        fills: u32,
        reads: u32,
        depths_at: u32,
    }
}

impl Neighbour {
    /// The ticks that the peer must have finished before `tick` can read its results.
    pub(crate) fn needed_for_data(&self, tick: u32, slices: u32) -> u32 {
        let awaits =
            self.awaits_to > 0 && (self.awaits_from..self.awaits_to + slices - 1).contains(&tick);
        if awaits { tick + 1 - self.lag } else { 0 }
    }

    /// The ticks that the peer must have finished before `tick` can fill its cells again.
    pub(crate) fn needed_for_room(&self, tick: u32, slices: u32, frames: u32) -> u32 {
        let refills = self.fills_to > 0
            && slices > frames
            && (self.fills_from + frames..self.fills_to + slices - 1).contains(&tick);
        if refills {
            tick + 1 + self.hold - frames
        } else {
            0
        }
    }
}

/// A peer on a network link.
#[derive(Clone, Debug, Default)]
pub(crate) struct Remote {
    pub(crate) peer: usize,
    pub(crate) neighbour: Neighbour,
    /// The depth at which the rank fills each of the peer's cells, and at which the peer fills each of its own.
    pub(crate) fills: Vec<u32>,
    pub(crate) reads: Vec<u32>,
}

/// How many cells are first filled before `tick`.
fn cells_before(depths: &[u32], tick: u32) -> usize {
    depths.partition_point(|&depth| depth < tick)
}

impl Remote {
    /// The cells that the tick before `next_tick` fills, for a block with so many `slices`.
    pub(crate) fn filled(&self, next_tick: u32, slices: u32) -> Range<usize> {
        let first = cells_before(&self.fills, next_tick.saturating_sub(slices));
        first..cells_before(&self.fills, next_tick)
    }

    /// As [`Neighbour::needed_for_data`], but only up to the peer's latest tick that fills a cell.
    pub(crate) fn needed_for_data(&self, tick: u32, slices: u32) -> u32 {
        let needed = self.neighbour.needed_for_data(tick, slices);
        let latest = self.reads[..cells_before(&self.reads, needed)].last();
        latest.map_or(0, |depth| needed.min(depth + slices))
    }
}
