//! Launches an all-reduce with its epilogue: as one kernel if it can, and otherwise as two.

use oxccl_transports::cuda::DeviceMemory;

use super::runner::Grid;
use super::{Kernel, KernelKey, Runner, Stream};
use crate::launch::norm::{Norm, initial_workspace};
use crate::launch::short::ShortLaunch;
use crate::launch::{MAX_THREADS, WARP};
use crate::plan::cache_bytes;
use crate::plan::epilogue::{Feed, PACK_BYTES};
use crate::{Buffers, Epilogue, Error, Plan, Prepared, Rows};

/// The most blocks of the epilogue's own kernel. Those of a longer call take several rows each.
const BEHIND_BLOCKS: u64 = 1 << 20;

/// The argument of a fused kernel.
#[repr(C)]
struct WithNorm<L>(L, Norm);

impl Runner {
    /// Readies a rank's launch of a plan to normalise `rows`, and turns its `key` into that of the fused
    /// kernel. The first time, it allocates what that kernel's blocks share.
    pub fn fuse(
        &mut self,
        of: (&Plan, usize),
        prepared: &mut Prepared,
        rows: Rows,
        key: KernelKey,
    ) -> Result<KernelKey, Error> {
        let cache = cache_bytes(self.multiprocessors);
        prepared.feed = Feed::new(of, prepared, rows, (cache, key.has_direct_round()));
        if self.norm_memory.is_none() {
            self.norm_memory = Some(DeviceMemory::holding(&self.context, &initial_workspace())?);
        }
        Ok(key.with_norm(rows, prepared.feed.stage_rows > 0))
    }

    /// Enqueues an all-reduce and its `epilogue`, which runs on the kernel `behind` unless it is fused.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], with the epilogue's buffers too. A fused kernel must have the key that
    /// [`Self::fuse`] gave for its rows, which [can be fused](Rows::fusion).
    pub unsafe fn run_with_norm(
        &self,
        [kernel, behind]: [Kernel; 2],
        prepared: &Prepared,
        (buffers, epilogue): (&Buffers, &Epilogue),
        stream: Stream,
    ) -> Result<(), Error> {
        let norm = epilogue.arguments(buffers, cache_bytes(self.multiprocessors));
        let fuses = kernel.has_norm && norm.is_aligned != 0;
        // SAFETY: the caller's promises, and the last kernel takes a `Norm`.
        unsafe {
            if kernel.has_norm {
                let norm = match self.norm_memory.as_ref().filter(|_| fuses) {
                    Some(memory) => norm.fused(prepared, memory.address()),
                    None => Norm::absent(),
                };
                self.run_fused(kernel, prepared, (buffers, norm), stream)?;
            } else {
                self.run(kernel, prepared, buffers, stream)?;
            }
            if fuses {
                return Ok(());
            }
            // Had it started early, it could keep a peer that shares the GPU from its SMs.
            let grid = Grid {
                blocks: (norm.bytes / u64::from(norm.row_bytes)).min(BEHIND_BLOCKS) as u32,
                threads: epilogue.rows.team_warps() * WARP,
                shared_bytes: 0,
                starts_early: false,
            };
            self.launch(behind, &grid, &norm, stream)
        }
    }

    unsafe fn run_fused(
        &self,
        kernel: Kernel,
        prepared: &Prepared,
        (buffers, norm): (&Buffers, Norm),
        stream: Stream,
    ) -> Result<(), Error> {
        let (launch, mut grid) = self.arrange(prepared, buffers, stream);
        grid.threads = MAX_THREADS;
        if let Some(functions) = kernel.shorts
            && prepared.feed.can_keep_sums
            && norm.tiles.rows > 0
            && let Some(short) = ShortLaunch::of(&launch, prepared.rounds)
        {
            let packs = norm.tiles.bytes.div_ceil(MAX_THREADS * PACK_BYTES);
            let function = functions[packs.next_power_of_two().ilog2() as usize];
            grid.shared_bytes = norm.tiles.bytes;
            let (kernel, both) = (Kernel { function, ..kernel }, WithNorm(short, norm));
            // SAFETY: as below.
            return unsafe { self.launch(kernel, &grid, &both, stream) };
        }
        // SAFETY: the kernel takes both structs, and the caller vouches for what they point to.
        unsafe { self.launch(kernel, &grid, &WithNorm(launch, norm), stream) }
    }
}
