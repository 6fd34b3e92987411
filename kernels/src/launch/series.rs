//! Which calls need not wait for the network to take their data.
//!
//! A *series* is consecutive calls outside graphs that have the same tables and blocks, and so post to the
//! same mailboxes. Its last call's wait covers them all. That saves the others a round trip to the proxy.

use std::ops::Range;

use super::schedule::{Launch, Prepared};

/// A rank's latest series.
#[derive(Default)]
pub struct Series {
    tables: u64,
    blocks: Range<u32>,
    /// The low bits of the numbers of its first and last call.
    first: u32,
    last: u32,
}

impl Series {
    /// Notes a call that has been launched outside a graph. If it has network links, this gives the
    /// new [`RankReport::series`](oxccl_transports::RankReport::series).
    pub fn note(&mut self, prepared: &Prepared) -> Option<u64> {
        (prepared.launch.network.peers > 0).then(|| self.add(&prepared.launch))
    }

    fn add(&mut self, launch: &Launch) -> u64 {
        let (number, tables) = (launch.wait.call[0] as u32, launch.fallback.table);
        let is_alike = tables == self.tables && launch.block_range() == self.blocks;
        if !is_alike || number != self.last.wrapping_add(1) {
            (self.tables, self.blocks, self.first) = (tables, launch.block_range(), number);
        }
        self.last = number;
        u64::from(self.first) << 32 | u64::from(self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_ends_at_other_tables_other_blocks_or_a_gap() {
        let mut series = Series::default();
        for (number, tables, blocks, first) in [
            (1, 64, 4, 1),
            (2, 64, 4, 1),
            (3, 128, 4, 3),
            (4, 128, 2, 4),
            (5, 128, 2, 4),
            (7, 128, 2, 7),
        ] {
            let mut launch = Launch::default();
            (launch.wait.call[0], launch.fallback.table) = (number, tables);
            launch.blocks = blocks;
            assert_eq!(series.add(&launch), first << 32 | number);
        }
    }
}
