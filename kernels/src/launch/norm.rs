//! The arguments of an all-reduce's epilogue.

use oxccl_transports::device_struct;

use super::schedule::{Buffers, Launch, Prepared};
use crate::plan::epilogue::{Epilogue, FUSED_BLOCKS, Feed, PACK_BYTES, Rows, Tiles};
use crate::plan::{Extent, Plan};
use crate::types::{Protocol, Scaling};

/// A notice, or two partials, that have yet to be written.
pub(crate) const VACANT: u64 = u64::MAX;
/// The longest tile, which is four packs for each thread, and the most rows that it may touch.
pub(crate) const TILE_BYTES: u32 = 32 << 10;
pub(crate) const TILE_ROWS: u32 = 128;
/// The longest segment. With it, one load of a warp has all partials of a row of 16 KiB.
pub(crate) const SEGMENT_BYTES: u32 = 128;
/// Each of the two buffers for partials. Dynamic scales take the second half.
pub(crate) const PARTIALS_BYTES: u32 = 2 * FUSED_BLOCKS * TILE_BYTES / PACK_BYTES * 4;
/// What the blocks share: those buffers, a notice from each block to each, and each block's buffer state.
const NOTICES_AT: u32 = 2 * PARTIALS_BYTES;
const BUFFER_STATES_AT: u32 = NOTICES_AT + FUSED_BLOCKS * FUSED_BLOCKS * 8;
/// The bits of a stage's signal that hold its bytes.
pub(crate) const STAGE_SHIFT: u32 = Extent::LONG_BYTES.ilog2();
/// A call counts on half of the cache. Each half of an H100's may hold a copy of a line, but that is unmeasured.
const CACHE_DIVISOR: u64 = 2;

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
        partials: u64,
        notices: u64,
        buffer_states: u64,
        row_bytes: u32,
        /// The logarithm of the warps that share a row.
        team_shift: u32,
        inverse_length: u32,
        epsilon: u32,
        weight_bias: u32,
        has_dynamic_scales: u32,
        data_type: u32,
        /// Not 0 if all rows of all buffers are in whole, aligned packs.
        is_aligned: u32,
        /// The rest are as in a [`Feed`], or in the launch.
        blocks_with_rows: u32,
        waves: u32,
        /// Not 0 if the cache should keep only sums that have yet to be read.
        evicts_early: u32,
        stage_rows: u32,
        lead_bytes: u32,
        follows_slices: u32,
        classes: u32,
        run_bytes: u32,
        slice_bytes: u32,
        pieces: u32,
        tiles: Tiles,
        unused: u32,
    }
}

/// The global memory in which the blocks of a rank's fused kernels exchange partials, as it is at first.
pub(crate) fn initial_workspace() -> Vec<u8> {
    let mut bytes = vec![VACANT as u8; BUFFER_STATES_AT as usize];
    bytes.resize((BUFFER_STATES_AT + FUSED_BLOCKS * 4) as usize, 0);
    bytes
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
        let overflows = launch.share_bytes > cache_bytes / CACHE_DIVISOR;
        // A direct round whose pieces all lie in one repeat.
        let is_one_repeat = has_direct_round
            && prepared.protocol == Protocol::Direct
            && prepared.direct_round.operands != 0
            && launch.tiling.slices == 1
            && launch.period_bytes >= launch.share_bytes;
        let row_of_each = u64::from(classes * launch.blocks) * u64::from(rows.bytes);
        let stage_rows = match overflows && is_one_repeat {
            true => (cache_bytes / CACHE_DIVISOR / row_of_each).max(1) as u32,
            false => 0,
        };
        let slice_bytes = launch.tiling.slice_bytes;
        let is_whole = |bytes: u32| bytes.is_multiple_of(rows.bytes);
        let has_whole_rows = is_whole(launch.run_bytes as u32) && is_whole(slice_bytes);
        let follows_slices = stage_rows > 0 || (is_one_repeat && has_whole_rows);
        let count = launch.share_bytes as u32 / rows.bytes;
        let (blocks_with_rows, waves) = match follows_slices {
            true => (launch.blocks, classes * slice_bytes.div_ceil(rows.bytes)),
            false => (count.min(launch.blocks), count.div_ceil(launch.blocks)),
        };
        let tiles = match launch.tiling.slices == 1 && !follows_slices {
            true => Tiles::new(launch, classes, rows.bytes),
            false => None,
        };
        Self {
            can_keep_sums: plan.can_keep_sums(rank),
            blocks_with_rows,
            waves,
            stage_rows,
            lead_bytes: if has_whole_rows { 0 } else { rows.bytes },
            follows_slices,
            classes,
            tiles: tiles.unwrap_or_default(),
        }
    }
}

impl Tiles {
    /// For a launch with one slice for each block, if its tiles fit.
    fn new(launch: &Launch, classes: u32, row_bytes: u32) -> Option<Self> {
        let (run_bytes, slice_bytes) = (launch.run_bytes as u32, launch.tiling.slice_bytes);
        let segment_shift = (run_bytes | slice_bytes | row_bytes | SEGMENT_BYTES).trailing_zeros();
        let row_partials = (row_bytes >> segment_shift).next_multiple_of(PACK_BYTES / 4);
        let partial_bytes = launch.share_bytes as u32 / row_bytes * row_partials * 4;
        let rows_of_slice = (slice_bytes - PACK_BYTES).div_ceil(row_bytes) + 1;
        let is_within_a_row =
            row_bytes.is_multiple_of(slice_bytes) && run_bytes.is_multiple_of(slice_bytes);
        let rows = classes.checked_mul(if is_within_a_row { 1 } else { rows_of_slice })?;
        let reciprocal = |bytes: u32| (1u32 << 31).div_ceil(bytes / PACK_BYTES);
        let bytes = classes.checked_mul(slice_bytes)?;
        let fits = bytes <= TILE_BYTES && rows <= TILE_ROWS && partial_bytes <= PARTIALS_BYTES / 2;
        fits.then(|| Self {
            rows,
            bytes,
            segment_shift,
            row_partials,
            partial_bytes,
            slice_reciprocal: reciprocal(slice_bytes),
            row_reciprocal: reciprocal(row_bytes),
        })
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

    /// Adds what a fused kernel needs, which has its [workspace](initial_workspace) at `workspace`.
    pub(crate) fn fused(self, Prepared { launch, feed, .. }: &Prepared, workspace: u64) -> Self {
        Self {
            partials: workspace,
            notices: workspace + u64::from(NOTICES_AT),
            buffer_states: workspace + u64::from(BUFFER_STATES_AT),
            blocks_with_rows: feed.blocks_with_rows,
            waves: feed.waves,
            stage_rows: feed.stage_rows,
            lead_bytes: feed.lead_bytes,
            follows_slices: feed.follows_slices.into(),
            classes: feed.classes,
            run_bytes: launch.run_bytes as u32,
            slice_bytes: launch.tiling.slice_bytes,
            pieces: launch.tiling.pieces,
            tiles: feed.tiles,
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

    pub(crate) fn arguments(&self, buffers: &Buffers, cache_bytes: u64) -> Norm {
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
            inverse_length: (rows.length() as f32).recip().to_bits(),
            epsilon: norm.epsilon.to_bits(),
            weight_bias: norm.weight_bias.to_bits(),
            has_dynamic_scales: (norm.fp8.is_some_and(|it| it.scaling == Scaling::Dynamic)).into(),
            data_type: rows.data_type as u32,
            evicts_early: (buffers.footprint() > cache_bytes / CACHE_DIVISOR).into(),
            is_aligned: self.is_aligned(buffers.output).into(),
            ..Norm::default()
        }
    }
}
