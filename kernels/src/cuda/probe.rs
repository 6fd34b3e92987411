//! Finds out whether other libraries have kernels on a GPU, from a thread that the program does not
//! know of. The driver could say, but asking it would end the program's graph captures.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaContext, DriverError, result, sys};
use oxccl_transports::cuda::{Attempt, SetUp, SideStream};
use oxccl_transports::idle;

use super::Kernel;
use crate::Error;
use crate::timeouts::{IDLE_POLL, PROBE_LIMIT};

/// Divides the threads of every architecture's SM.
const THREADS: u32 = 512;
/// One probe can fall between two of a stream's short kernels.
const REPEATS: usize = 3;

const ALONE: u32 = 0;
const NOT_ALONE: u32 = 1;
const PENDING: u32 = 2;

struct IdleKernel {
    kernel: Kernel,
    blocks: u32,
    /// The address of a pinned word, which goes with the context.
    verdict: usize,
}

/// The probe of `context`, which has loaded `kernel`.
pub(super) fn with(context: &CudaContext, kernel: Kernel) -> Result<idle::IdleTest, Error> {
    const ACTION: &str = "prepare to probe the GPU";
    let _set_up = SetUp::enter(context)?;
    let multiprocessors =
        (context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)).to(ACTION)?;
    // SAFETY: the kernel is loaded, and the word is written at once.
    let (each, verdict) = unsafe {
        let each = result::occupancy::max_active_block_per_multiprocessor(
            kernel.function,
            THREADS as _,
            0,
        );
        let verdict = result::malloc_host(4, sys::CU_MEMHOSTALLOC_DEVICEMAP).to(ACTION)?;
        verdict.cast::<u32>().write(ALONE);
        (each.to(ACTION)?, verdict as usize)
    };
    let probe = IdleKernel {
        kernel,
        blocks: (each * multiprocessors) as u32,
        verdict,
    };
    // A context that has failed runs no kernel.
    Ok(Arc::new(move || {
        (0..REPEATS).all(|_| probe.is_alone().unwrap_or(true))
    }))
}

impl IdleKernel {
    /// The probe's context must be current.
    fn is_alone(&self) -> Result<bool, DriverError> {
        let stream = SideStream::new()?;
        // SAFETY: the word lives as long as the context, and the stream is ours.
        unsafe {
            let verdict = AtomicU32::from_ptr(self.verdict as *mut u32);
            let launched = match verdict.swap(PENDING, Ordering::SeqCst) {
                PENDING => Ok(false),
                _ => (self.launch(stream.handle()).map(|()| true))
                    .inspect_err(|_| verdict.store(ALONE, Ordering::SeqCst)),
            };
            let start = Instant::now();
            while launched? && start.elapsed() < PROBE_LIMIT {
                std::thread::sleep(IDLE_POLL);
                match verdict.load(Ordering::SeqCst) {
                    PENDING => {}
                    outcome => return Ok(outcome == ALONE),
                }
            }
        }
        Ok(false)
    }

    unsafe fn launch(&self, stream: sys::CUstream) -> Result<(), DriverError> {
        let mut arguments = [
            (&raw const self.verdict).cast_mut().cast(),
            std::ptr::from_ref(&ALONE).cast_mut().cast(),
            std::ptr::from_ref(&NOT_ALONE).cast_mut().cast(),
        ];
        let (kernel, blocks, arguments) =
            (self.kernel.function, self.blocks, arguments.as_mut_ptr());
        // SAFETY: the kernel takes these arguments, and the driver copies them now.
        unsafe {
            sys::cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut(),
            )
        }
        .result()
    }
}
