//! The arguments of an all-reduce's epilogue.

use oxccl_transports::device_struct;

use super::schedule::{Buffers, Prepared};
use crate::plan::epilogue::{Epilogue, FUSED_BLOCKS, Feed, PACK_BYTES, Rows};
use crate::plan::{Extent, Plan};
use crate::types::{Protocol, Scaling};

/// A word of the relay or a notice that has yet to be written. As data it would be NaNs.
pub(crate) const VACANT: u64 = u64::MAX;
/// The longest call whose sums go through the relay.
pub(crate) const RELAY_BYTES: u64 = 1 << 20;
/// The notices, which follow the relay: one from each block to each.
pub(crate) const NOTICE_BYTES: u64 = (FUSED_BLOCKS * FUSED_BLOCKS) as u64 * 8;
/// The bits of a stage's signal that hold its bytes.
pub(crate) const STAGE_SHIFT: u32 = Extent::LONG_BYTES.ilog2();
/// A call streams through four buffers, so this is the part of the cache that its sums can count on.
const CACHE_PARTS: u64 = 4;

device_struct! {
    /// An [`Epilogue`] for the kernels. An absent buffer has the address 0, and floats are bits.
    pub(crate) struct Norm {
        /// It holds the sums, and then the result.
        output: u64,
        bytes: u64,
        weight: u64,
        residual: u64,
        residual_out: u64,
        quantized: u64,
        scales: u64,
        relay: u64,
        notices: u64,
        row_bytes: u32,
        /// The logarithm of the warps that share a row.
        team_shift: u32,
        epsilon: u32,
        weight_bias: u32,
        has_dynamic_scales: u32,
        data_type: u32,
        /// Not 0 if all rows of all buffers are in whole, aligned packs.
        is_aligned: u32,
        /// The packs of a row that each thread takes.
        packs: u32,
        /// How many blocks of a fused kernel may have rows, and in how many turns.
        blocks_with_rows: u32,
        turns: u32,
        /// Not 0 if the cache should keep only sums that have yet to be read.
        evicts_early: u32,
        /// The rows of each slice in a stage, and how far the round must go beyond their length.
        stage_rows: u32,
        lead_bytes: u32,
        /// Where the slices lie, in a call with stages.
        classes: u32,
        run_bytes: u32,
        slice_bytes: u32,
    }
}

impl Feed {
    /// For a launch whose tables are attached. Only a kernel that `has_direct_round` can have stages.
    pub(crate) fn new(
        (plan, rank): (&Plan, usize),
        prepared: &Prepared,
        rows: Rows,
        (cache_bytes, has_direct_round): (u64, bool),
    ) -> Self {
        let (launch, classes) = (&prepared.launch, plan.summary.classes.count);
        let overflows = launch.share_bytes > cache_bytes / CACHE_PARTS;
        let has_one_slice_of_each_class = prepared.protocol == Protocol::Direct
            && prepared.direct_round.operands != 0
            && launch.tiling.slices == 1
            && launch.period_bytes >= launch.share_bytes;
        let row_of_each = u64::from(classes * launch.blocks) * u64::from(rows.bytes);
        Self {
            can_relay: launch.share_bytes <= RELAY_BYTES && plan.can_relay(rank),
            overflows,
            stage_rows: match overflows && has_direct_round && has_one_slice_of_each_class {
                true => (cache_bytes / CACHE_PARTS / row_of_each).max(1) as u32,
                false => 0,
            },
            classes,
        }
    }
}

impl Norm {
    /// What makes a fused kernel run only its all-reduce, in one stage.
    pub(crate) fn absent() -> Self {
        Self {
            lead_bytes: u32::MAX,
            ..Self::default()
        }
    }

    /// Deals the rows to the blocks of a fused kernel.
    pub(crate) fn dealt(mut self, Prepared { launch, feed, .. }: &Prepared) -> Self {
        let rows = self.bytes as u32 / self.row_bytes;
        (self.blocks_with_rows, self.turns) =
            (rows.min(launch.blocks), rows.div_ceil(launch.blocks));
        self.evicts_early = feed.overflows.into();
        if feed.stage_rows == 0 {
            return self;
        }
        let (run_bytes, slice_bytes) = (launch.run_bytes as u32, launch.tiling.slice_bytes);
        let has_whole_rows = [run_bytes, slice_bytes]
            .iter()
            .all(|it| it.is_multiple_of(self.row_bytes));
        Self {
            blocks_with_rows: launch.blocks,
            turns: feed.classes * slice_bytes.div_ceil(self.row_bytes),
            stage_rows: feed.stage_rows,
            lead_bytes: if has_whole_rows { 0 } else { self.row_bytes },
            classes: feed.classes,
            run_bytes,
            slice_bytes,
            ..self
        }
    }
}

impl Epilogue {
    /// Whether a fused kernel can take the buffers of a call with this `output`.
    pub fn is_aligned(&self, output: u64) -> bool {
        let norm = &self.norm;
        let optional = [
            norm.residual,
            norm.residual_out,
            norm.fp8.map(|it| it.output),
        ];
        let all = optional.into_iter().flatten();
        (all.chain([output, norm.weight, self.rows.bytes.into()]))
            .all(|it| it.is_multiple_of(PACK_BYTES.into()))
    }

    pub(crate) fn arguments(&self, buffers: &Buffers) -> Norm {
        let Self { norm, rows } = self;
        Norm {
            output: buffers.output,
            bytes: buffers.bytes[1],
            weight: norm.weight,
            residual: norm.residual.unwrap_or(0),
            residual_out: norm.residual_out.unwrap_or(0),
            quantized: norm.fp8.map_or(0, |it| it.output),
            scales: norm.fp8.map_or(0, |it| it.scales),
            row_bytes: rows.bytes,
            team_shift: rows.team_warps().ilog2(),
            packs: rows.packs(),
            epsilon: norm.epsilon.to_bits(),
            weight_bias: norm.weight_bias.to_bits(),
            has_dynamic_scales: (norm.fp8.is_some_and(|it| it.scaling == Scaling::Dynamic)).into(),
            data_type: rows.data_type as u32,
            is_aligned: self.is_aligned(buffers.output).into(),
            ..Norm::default()
        }
    }
}
