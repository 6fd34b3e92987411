//! The GPU that the caller means, in the context that the CUDA runtime uses for it.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use oxccl::cudarc::driver::{CudaContext, sys};
use oxccl_transports::cuda::{Attempt, Current};
use oxccl_transports::lock;

use crate::abi::error::{ApiError, CUDA_ERROR, Outcome};
use crate::state::comm::Comm;

fn refused(error: impl std::fmt::Display) -> ApiError {
    ApiError::new(CUDA_ERROR, error)
}

/// The primary context of the calling thread's GPU, or of the first GPU if it has chosen none.
pub(crate) fn current() -> Outcome<Arc<CudaContext>> {
    oxccl::gpu_count().map_err(refused)?;
    let mut device = 0;
    // SAFETY: the driver is there, and the pointer is to a local. A failure leaves it 0.
    unsafe { sys::cuCtxGetDevice(&mut device) };
    primary(device as usize)
}

/// The primary context of a GPU. The thread's current context does not change.
pub(crate) fn primary(gpu: usize) -> Outcome<Arc<CudaContext>> {
    // The contexts are never dropped, since that would make them current, and might destroy them.
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());

    let gpus = oxccl::gpu_count().map_err(refused)?;
    if gpu >= gpus {
        return Err(ApiError::argument(format!(
            "GPU {gpu} is not one of {gpus}"
        )));
    }
    let mut contexts = lock(&CONTEXTS);
    if let Some(context) = contexts.get(&gpu) {
        return Ok(context.clone());
    }
    let mut before = null_mut();
    // SAFETY: the pointer is to a local.
    let asked = unsafe { sys::cuCtxGetCurrent(&mut before) };
    asked.to("read the current context").map_err(refused)?;
    let context = CudaContext::new(gpu);
    // SAFETY: this is what was current.
    unsafe { sys::cuCtxSetCurrent(before) };
    let context = context.to("open a GPU").map_err(refused)?;
    Ok(contexts.entry(gpu).or_insert(context).clone())
}

/// Records a caller's `event` on a `stream` of the GPU of `comm`.
///
/// # Safety
///
/// The event and the stream must be alive.
pub(crate) unsafe fn record(comm: Comm, event: sys::CUevent, stream: sys::CUstream) -> Outcome {
    let context = primary(comm.with_metadata(|it| it.device)? as usize)?;
    let _current = Current::enter(&context).map_err(refused)?;
    // SAFETY: the caller's promise.
    let recorded = unsafe { sys::cuEventRecord(event, stream) };
    (recorded.to("record the config's launchCompletionEvent")).map_err(refused)
}
