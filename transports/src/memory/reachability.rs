//! Whether, and at which addresses, the other ranks' kernels can touch one rank's buffers.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::registration::Registry;

/// How peers reach one rank's buffers.
pub enum Reachability {
    /// All ranks are in this process, and these are their other GPUs.
    InProcess(Vec<sys::CUdevice>),
    /// Peers are in other processes, and reach what the rank has registered.
    Shared(Arc<Registry>),
}

impl Reachability {
    /// The reachability of the rank in `own`, among ranks in `contexts`.
    pub fn in_process(own: &CudaContext, contexts: &[Arc<CudaContext>]) -> Self {
        let others = (contexts.iter()).filter(|other| other.cu_ctx() != own.cu_ctx());
        let mut devices: Vec<_> = others.map(|other| other.cu_device()).collect();
        devices.sort_unstable();
        devices.dedup();
        Self::InProcess(devices)
    }

    /// The rank's registry, if its peers are in other processes.
    pub fn registry(&self) -> Option<&Arc<Registry>> {
        match self {
            Self::InProcess(_) => None,
            Self::Shared(registry) => Some(registry),
        }
    }

    /// If every peer can touch the buffer at `address`: where kernels find what each rank adds to
    /// that address, or 0 if all use it as it is.
    pub fn views(&self, address: u64) -> Option<u64> {
        match self {
            _ if address == 0 => Some(0),
            Self::InProcess(devices) => is_open_to(address, devices).then_some(0),
            Self::Shared(registry) => registry.views(address),
        }
    }

    /// Where `peer` sees the buffer at `address`, if it can touch it.
    pub fn seen_by(&self, peer: usize, address: u64) -> Option<u64> {
        match self {
            Self::InProcess(devices) => is_open_to(address, devices).then_some(address),
            Self::Shared(registry) => registry.seen_by(peer, address),
        }
    }
}

fn is_open_to(address: u64, devices: &[sys::CUdevice]) -> bool {
    if devices.is_empty() {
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
    devices.iter().all(|&device| pool_is_open_to(pool, device))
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
