//! The blocks that a call runs on.
//!
//! A block must run the same logical blocks of the same calls on all ranks, but only a rank knows how
//! it has grouped them. So each proposes an assignment as it records a call, and the call log gives all
//! ranks that of the first to do so. An assignment changes neither the schedule nor the protocol.

use oxccl_kernels::WAITING_BLOCKS;

use crate::selection::CallOptions;

/// The first block in the low bits. Above them is 0, or one more than the logarithm of the most
/// blocks. The default is the assignment of a call outside a group.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Assignment(pub(super) u8);

const LIMIT_SHIFT: u32 = WAITING_BLOCKS.ilog2();
/// A call keeps a block for each stretch of this length, which takes about as long as a block's latency.
const BYTES_PER_BLOCK: u64 = 64 << 10;

impl Assignment {
    /// `most_blocks` is a power of two, and neither number is beyond [`WAITING_BLOCKS`].
    fn new(first_block: u32, most_blocks: Option<u32>) -> Self {
        let limit = most_blocks.map_or(0, |blocks| blocks.ilog2() + 1);
        Self((limit << LIMIT_SHIFT | first_block) as u8)
    }

    pub(super) fn first_block(self) -> u32 {
        u32::from(self.0) % WAITING_BLOCKS
    }

    /// `options` with this assignment's limit, if it has one.
    pub(super) fn limit(self, mut options: CallOptions) -> CallOptions {
        if let Some(logarithm) = (self.0 >> LIMIT_SHIFT).checked_sub(1) {
            options.max_blocks = Some(1 << logarithm);
        }
        options
    }
}

/// Places a batch's calls side by side, on the blocks that may wait, and starts over when those are taken.
pub(super) struct Spread {
    calls: u32,
    blocks: u32,
    next_block: u32,
}

impl Spread {
    pub(super) fn new(calls: u32, link_blocks: u32) -> Self {
        Self {
            calls,
            blocks: link_blocks.min(WAITING_BLOCKS),
            next_block: 0,
        }
    }

    /// Places the next call, which would take `usual_blocks` alone. If it `may_narrow`, it gets no
    /// more than an equal share of the blocks, or than its `bytes` are worth.
    pub(super) fn place(&mut self, bytes: u64, usual_blocks: u32, may_narrow: bool) -> Assignment {
        let share = (bytes / BYTES_PER_BLOCK).max((self.blocks / self.calls).max(1).into());
        let narrows = may_narrow && share < usual_blocks.min(self.blocks).into();
        let most = narrows.then(|| 1 << share.ilog2());
        let blocks = most.unwrap_or(usual_blocks);
        if self.next_block + blocks > self.blocks {
            self.next_block = 0;
        }
        self.next_block += blocks;
        Assignment::new(self.next_block - blocks, most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first block and the limit of each call, on links of 64 blocks.
    fn placed(calls: &[(u64, u32)], may_narrow: bool) -> Vec<(u32, Option<u32>)> {
        let mut spread = Spread::new(calls.len() as u32, 64);
        let place = |&(bytes, blocks)| {
            let assignment = spread.place(bytes, blocks, may_narrow);
            let options = assignment.limit(CallOptions::default());
            (assignment.first_block(), options.max_blocks)
        };
        calls.iter().map(place).collect()
    }

    #[test]
    fn short_calls_share_the_blocks_that_may_wait_and_long_ones_keep_theirs() {
        let (short, medium, long) = ((8 << 10, 16), (768 << 10, 16), (1 << 30, 64));
        let in_rotation: Vec<_> = (0..64).map(|call| (call % 32, Some(1))).collect();
        assert_eq!(placed(&[short; 64], true), in_rotation);
        assert_eq!(
            placed(&[short; 3], false),
            [(0, None), (16, None), (0, None)]
        );
        assert_eq!(
            placed(&[short, medium, (4, 1), long, short], true),
            [
                (0, Some(4)),
                (4, Some(8)),
                (12, None),
                (0, None),
                (0, Some(4))
            ]
        );
    }
}
