//! Peer access between the GPUs of one process.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use crate::cuda::{Attempt, SetUp};

/// Each ordered pair of ranks in different contexts.
fn pairs(contexts: &[Arc<CudaContext>]) -> impl Iterator<Item = (&CudaContext, &CudaContext)> {
    let all = contexts.iter().map(Arc::as_ref);
    let pairs = all.flat_map(|from| contexts.iter().map(move |to| (from, to.as_ref())));
    pairs.filter(|(from, to)| from.cu_ctx() != to.cu_ctx())
}

/// Lets kernels in each context touch the other's memory, or says why they cannot.
pub(crate) fn enable_peer_access(a: &CudaContext, b: &CudaContext) -> Result<(), String> {
    let enable = |from: &CudaContext, to: &CudaContext| {
        let _set_up = SetUp::enter(from)?;
        // SAFETY: both contexts are alive.
        match unsafe { sys::cuCtxEnablePeerAccess(to.cu_ctx(), 0) } {
            sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            outcome => outcome.to("enable peer access"),
        }
    };
    if a.cu_ctx() == b.cu_ctx() {
        return Ok(());
    }
    (enable(a, b).and_then(|()| enable(b, a)))
        .map_err(|error| format!("GPUs {} and {}: {error}", a.ordinal(), b.ordinal()))
}

/// Whether a warp's 128-byte store reaches every peer in one piece.
///
/// That holds within a GPU and over NVLink, which is the path with native atomics. PCIe may
/// split the store.
pub(crate) fn lines_are_atomic(contexts: &[Arc<CudaContext>]) -> bool {
    pairs(contexts).all(|(from, to)| has_native_atomics(from.cu_device(), to.cu_device()))
}

pub(crate) fn has_native_atomics(from: sys::CUdevice, to: sys::CUdevice) -> bool {
    let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let mut value = 0;
    // SAFETY: the pointer is to a local. A failure leaves it 0.
    unsafe { sys::cuDeviceGetP2PAttribute(&mut value, native, from, to) };
    value != 0
}

/// Tells whether the other ranks' kernels can touch one rank's buffers.
pub struct Reach {
    other_devices: Vec<sys::CUdevice>,
}

impl Reach {
    /// For the rank in `own`, among ranks in `contexts`.
    pub fn new(own: &CudaContext, contexts: &[Arc<CudaContext>]) -> Self {
        let others = contexts
            .iter()
            .filter(|other| other.cu_ctx() != own.cu_ctx());
        let mut other_devices: Vec<_> = others.map(|other| other.cu_device()).collect();
        other_devices.sort_unstable();
        other_devices.dedup();
        Self { other_devices }
    }

    /// Whether every peer can read and write the allocation at `address`.
    pub fn covers(&self, address: u64) -> bool {
        if self.other_devices.is_empty() || address == 0 {
            return true;
        }
        use sys::CUpointer_attribute as Attribute;
        let (mut plain, mut pool): (u32, sys::CUmemoryPool) = (0, null_mut());
        let mut names = [
            Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let mut values: [*mut c_void; 2] = [(&raw mut plain).cast(), (&raw mut pool).cast()];
        // SAFETY: each value has room for its attribute. A failure leaves both 0.
        unsafe { sys::cuPointerGetAttributes(2, names.as_mut_ptr(), values.as_mut_ptr(), address) };
        if pool.is_null() {
            // Peer access covers `cuMemAlloc` memory, which is the kind that IPC can export.
            return plain != 0;
        }
        (self.other_devices.iter()).all(|&device| pool_is_open_to(pool, device))
    }
}

fn pool_is_open_to(pool: sys::CUmemoryPool, device: sys::CUdevice) -> bool {
    let mut location = sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device,
    };
    let mut access = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
    // SAFETY: the pool is the driver's own answer, and the other pointers are to locals.
    unsafe { sys::cuMemPoolGetAccess(&mut access, pool, &mut location) };
    access == sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE
}
