//! The argument of the short kernel, which runs an LL call of one slice for each block.

use oxccl_transports::device_struct;

use super::rounds::{RoundRemotes, Rounds};
use super::schedule::{Launch, NetworkTiling};
use super::{MAX_THREADS, WARP, WaitContext};
use crate::plan::rounds::{SHORT_SLICE_BYTES, is_short};

/// The data that each thread takes.
const WORD_BYTES: u32 = 8;
const _: () = assert!(SHORT_SLICE_BYTES == MAX_THREADS * WORD_BYTES);

device_struct! {
    /// Most fields are those of a [`Launch`].
    pub(crate) struct ShortLaunch {
        input: u64,
        output: u64,
        scalar: u64,
        signature: u64,
        share_bytes: u64,
        run_bytes: u64,
        period_bytes: u64,
        routes: u64,
        fifos: u64,
        fifo_bytes: u64,
        rounds: Rounds,
        ranks: u32,
        first_block: u32,
        admits_next: u32,
        pieces: u32,
        slice_bytes: u32,
        cell_bytes: u32,
        ticks: u32,
        /// The threads that have a word of a slice or place a slot, in whole warps.
        busy_threads: u32,
        wait: WaitContext,
        network: NetworkTiling,
        remotes: RoundRemotes,
    }
}

impl ShortLaunch {
    /// An LL `launch` for the short kernel, if it is short and aligned.
    pub(crate) fn of(launch: &Launch, (rounds, remotes): (Rounds, RoundRemotes)) -> Option<Self> {
        let tiling = &launch.tiling;
        let is_aligned =
            (launch.input | launch.output | launch.share_bytes).is_multiple_of(WORD_BYTES.into());
        let is_short = is_short(tiling.slices, tiling.slice_bytes);
        (rounds.slots > 0 && is_aligned && is_short).then_some(Self {
            input: launch.input,
            output: launch.output,
            scalar: launch.scalar,
            signature: launch.signature,
            share_bytes: launch.share_bytes,
            run_bytes: launch.run_bytes,
            period_bytes: launch.period_bytes,
            routes: launch.routes,
            fifos: launch.fifos,
            fifo_bytes: launch.fifo_bytes,
            rounds,
            ranks: launch.ranks,
            first_block: launch.first_block,
            admits_next: launch.admits_next,
            pieces: tiling.pieces,
            slice_bytes: tiling.slice_bytes,
            cell_bytes: tiling.cell_bytes,
            ticks: tiling.ticks,
            busy_threads: (tiling.slice_bytes.div_ceil(WORD_BYTES).max(rounds.slots))
                .next_multiple_of(WARP),
            wait: launch.wait,
            network: launch.network,
            remotes,
        })
    }

    /// The busy threads, and a spare warp if there is room.
    pub(crate) fn threads(&self) -> u32 {
        (self.busy_threads + WARP).min(MAX_THREADS)
    }
}
