//! Decides whether an all-reduce's kernel also normalises its rows.
//!
//! The epilogue begins once the rank's output is whole, so it suits any plan and protocol, and the links
//! see no difference. Each rank can therefore fuse it or not, as its buffers and kernels allow.

use oxccl_transports::device_struct;

use super::table::place;
use super::{Cut, Extent, Plan, PlanSummary, cache_bytes};
use crate::types::{DataType, RmsNorm};

/// The bytes that a thread loads at once.
pub(crate) const PACK_BYTES: u32 = 16;
/// The most warps that share a row, which are those of a block.
const TEAM_WARPS: u32 = 16;
/// The packs that each thread has of a row before its team grows, and the most that fit its registers.
const PACKS: [u32; 2] = [4, 5];
/// A warp has a lane for each block of a fused call.
pub(crate) const FUSED_BLOCKS: u32 = 32;

/// Why an epilogue is a kernel of its own, right behind the all-reduce's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unfused {
    #[error("a row is not a multiple of 16 bytes")]
    RaggedRows,
    #[error("a row is over 40 KiB, which is all that a block's registers hold")]
    LongRows,
    #[error("from 64 MiB the rows need more SMs than the all-reduce holds")]
    LongCall,
    #[error("the schedule runs on over {FUSED_BLOCKS} blocks")]
    ManyBlocks,
    #[error("a buffer of this rank is not aligned to 16 bytes")]
    Unaligned,
    #[error("the settings ask for the general kernel, or for traces")]
    Settings,
}

/// The type and the length of the rows that a call normalises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub(crate) data_type: DataType,
    pub(crate) bytes: u32,
}

impl Rows {
    /// The most elements in a row.
    pub const MAX_LENGTH: usize = (1 << 20) - 1;

    /// Rows of `length` elements, if the epilogue takes that many of the type.
    pub fn new(data_type: DataType, length: usize) -> Option<Self> {
        let is_taken = matches!(data_type, DataType::F16 | DataType::Bf16 | DataType::F32);
        (is_taken && (1..=Self::MAX_LENGTH).contains(&length)).then(|| Self {
            data_type,
            bytes: (length * data_type.size()) as u32,
        })
    }

    /// Elements in a row.
    pub fn length(self) -> usize {
        self.bytes as usize / self.data_type.size()
    }

    /// The warps that share a row.
    pub(crate) fn team_warps(self) -> u32 {
        let warps = self.bytes.div_ceil(PACKS[0] * 32 * PACK_BYTES);
        warps.next_power_of_two().min(TEAM_WARPS)
    }

    /// The packs of a row that each thread takes. A warp's are adjacent.
    pub(crate) fn packs(self) -> u32 {
        (self.bytes.div_ceil(self.team_warps() * 32 * PACK_BYTES)).max(PACKS[0])
    }

    /// Whether a fused kernel can hold a row.
    pub fn fit_registers(self) -> Result<(), Unfused> {
        match self.bytes.is_multiple_of(PACK_BYTES) {
            false => Err(Unfused::RaggedRows),
            _ if self.packs() > PACKS[1] => Err(Unfused::LongRows),
            _ => Ok(()),
        }
    }

    /// The blocks that a fused call should have at least, if a rank has so many SMs. Once its four buffers
    /// overflow the cache, further SMs gain more than an early start does.
    pub fn fewest_blocks(extent: &Extent, multiprocessors: u32) -> u32 {
        match 4 * extent.buffer > cache_bytes(multiprocessors) {
            true => FUSED_BLOCKS,
            false => 1,
        }
    }

    /// Whether a call with this `cut` can be fused.
    pub fn fusion(self, extent: &Extent, cut: &Cut) -> Result<(), Unfused> {
        match extent.is_long() {
            true => Err(Unfused::LongCall),
            _ if cut.blocks > FUSED_BLOCKS => Err(Unfused::ManyBlocks),
            _ => self.fit_registers(),
        }
    }
}

/// A checked [`RmsNorm`], with its rows.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    /// What the call has asked for.
    pub norm: RmsNorm,
    /// The rows of the call's type and of the norm's length.
    pub rows: Rows,
}

/// How one rank's fused kernel gets its rows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Feed {
    /// Whether the short kernel may keep the sums for the epilogue.
    pub(crate) can_keep_sums: bool,
    /// How many blocks may have rows, and in how many waves.
    pub(crate) blocks_with_rows: u32,
    pub(crate) waves: u32,
    /// The rows of each slice in a stage, or 0 if there are no stages.
    pub(crate) stage_rows: u32,
    /// How far a stage's round must go beyond the length of its rows.
    pub(crate) lead_bytes: u32,
    /// Whether a block takes the rows that begin in its own slices.
    pub(crate) follows_slices: bool,
    pub(crate) classes: u32,
    pub(crate) tiles: Tiles,
}

device_struct! {
    /// The tiles that the blocks normalise, or zeros if they take none.
    pub(crate) struct Tiles {
        /// The most rows that one touches, and its length.
        rows: u32,
        bytes: u32,
        segment_shift: u32,
        /// The partials of a row, in whole packs, and the bytes of those of all rows.
        row_partials: u32,
        partial_bytes: u32,
        /// 2^31 over the packs of a slice, and over those of a row.
        slice_reciprocal: u32,
        row_reciprocal: u32,
    }
}

impl Plan {
    /// Whether `rank` stages so that its sums can go to the epilogue in place of its output: it stores
    /// each class there once, and reads none back.
    pub(crate) fn can_keep_sums(&self, rank: usize) -> bool {
        let (table, PlanSummary { classes, .. }) =
            (&self.staged.tables[self.member(rank)], &self.summary);
        let mut stores = vec![0; classes.count as usize];
        for task in &table.tasks {
            let sinks = table.sinks(task).iter();
            stores[task.class_index as usize] +=
                sinks.filter(|it| it.place() == place::OUTPUT).count();
        }
        let mut sources = table.tasks.iter().flat_map(|task| table.sources(task));
        stores.iter().all(|&it| it == 1) && sources.all(|it| it.place() != place::OUTPUT)
    }
}
