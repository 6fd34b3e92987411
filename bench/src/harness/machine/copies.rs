//! The driver's own copies, as baselines for a GPU's memory and for its PCIe link.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::cudarc::driver::{CudaStream, result, sys};

use super::gpu::GpuMachine;
use crate::harness::case::FILLER;

/// The length of a pinned copy: enough for PCIe to reach its rate.
const PINNED_BYTES: usize = 64 << 20;

/// Microseconds for `bytes` to go each of these ways at once: the best of three batches.
///
/// # Safety
///
/// Each way's destination and source must be idle, and that long.
unsafe fn time(ways: &[(&Arc<CudaStream>, u64, u64)], bytes: usize) -> Result<f64> {
    const COPIES: usize = 10;
    let mut best = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        for &(stream, to, from) in ways.iter().cycle().take(COPIES * ways.len()) {
            // SAFETY: the caller's promise.
            unsafe { sys::cuMemcpyAsync(to, from, bytes, stream.cu_stream()) }.result()?;
        }
        ways.iter().try_for_each(|way| way.0.synchronize())?;
        best = best.min(start.elapsed());
    }
    Ok(best.as_secs_f64() * 1e6 / COPIES as f64)
}

impl GpuMachine {
    /// Microseconds for a device-to-device copy of `bytes`.
    pub fn time_copy(&self, bytes: usize) -> Result<f64> {
        let (stream, [from, to]) = (self.memory.stream(0), self.memory.allocations[0]);
        stream.context().bind_to_thread()?;
        // SAFETY: both allocations are at least as long as any row, and idle.
        unsafe { time(&[(stream, to, from)], bytes) }
    }

    /// GB/s each way, for copies to and from pinned host memory at once.
    pub fn pinned_copy_rate(&self) -> Result<f64> {
        // Two streams may share a queue in hardware, as under MPS, and then take turns.
        const STREAMS_TRIED: usize = 3;
        let context = self.memory.stream(0).context();
        let streams = (0..STREAMS_TRIED).map(|_| context.new_stream());
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let rate = |best: f64, up| Ok(best.max(self.pinned_copy_rate_with(up)?));
        streams.iter().try_fold(0.0, rate)
    }

    fn pinned_copy_rate_with(&self, up: &Arc<CudaStream>) -> Result<f64> {
        let (down, [from, to]) = (self.memory.stream(0), self.memory.allocations[0]);
        let bytes = self.memory.bytes.min(PINNED_BYTES);
        // SAFETY: the pinned memory has a half for each way, and the allocations are idle.
        let microseconds = unsafe {
            let pinned = result::malloc_host(2 * bytes, 0)?;
            pinned.cast::<u8>().write_bytes(FILLER, 2 * bytes);
            let (first, second) = (pinned as u64, pinned as u64 + bytes as u64);
            let microseconds = time(&[(down, first, from), (up, to, second)], bytes)?;
            result::free_host(pinned)?;
            microseconds
        };
        Ok(bytes as f64 / microseconds / 1e3)
    }
}
