//! Peer access between the GPUs of one process.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::cuda::{Attempt, SetUp};
use super::test_write::try_path;
use crate::Error;

/// Lets kernels in `from` touch the memory of the context `to`.
///
/// # Safety
///
/// `to` must be alive.
unsafe fn enable(from: &CudaContext, to: sys::CUcontext) -> Result<(), Error> {
    if from.cu_ctx() == to {
        return Ok(());
    }
    let _set_up = SetUp::enter(from)?;
    // SAFETY: the caller's promise.
    match unsafe { sys::cuCtxEnablePeerAccess(to, 0) } {
        sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
        outcome => outcome.to("enable peer access"),
    }
}

/// Lets kernels in each context touch the other's memory, or says why they cannot.
pub(crate) fn enable_peer_access(a: &Arc<CudaContext>, b: &Arc<CudaContext>) -> Result<(), String> {
    if a.cu_ctx() == b.cu_ctx() {
        return Ok(());
    }
    // SAFETY: both contexts are borrowed.
    unsafe { enable(a, b.cu_ctx()).and_then(|()| enable(b, a.cu_ctx())) }
        .map_err(|error| error.to_string())
        .and_then(|()| try_path(a, b))
        .and_then(|()| try_path(b, a))
        .map_err(|error| format!("GPUs {} and {}: {error}", a.ordinal(), b.ordinal()))
}

/// Lets kernels in `from` touch an allocation of this process.
pub(crate) fn open_owner_of(from: &CudaContext, address: u64) -> Result<(), Error> {
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
    let mut owner: sys::CUcontext = null_mut();
    // SAFETY: the output has room for a context, which lives as long as its allocation.
    unsafe {
        sys::cuPointerGetAttribute((&raw mut owner).cast(), attribute, address)
            .to("find the context of a peer's memory")?;
        enable(from, owner)
    }
}

/// Whether a warp's 128-byte store reaches every peer in one piece.
///
/// That holds within a GPU and over NVLink, which is the path with native atomics. PCIe may
/// split the store.
pub(crate) fn lines_are_atomic(contexts: &[Arc<CudaContext>]) -> bool {
    let is_atomic = |from: &CudaContext, to: &CudaContext| {
        from.cu_ctx() == to.cu_ctx() || has_native_atomics(from.cu_device(), to.cu_device())
    };
    (contexts.iter()).all(|from| contexts.iter().all(|to| is_atomic(from, to)))
}

pub(crate) fn has_native_atomics(from: sys::CUdevice, to: sys::CUdevice) -> bool {
    let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let mut value = 0;
    // SAFETY: the pointer is to a local. A failure leaves it 0.
    unsafe { sys::cuDeviceGetP2PAttribute(&mut value, native, from, to) };
    value != 0
}
