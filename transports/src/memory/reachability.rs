//! Whether, and at which addresses, the other ranks' kernels can touch one rank's buffers.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use smallvec::SmallVec;

use super::registration::{Export, GraphBuffers, Registry};

/// How peers reach one rank's buffers.
pub enum Reachability {
    /// All ranks are in this process, and these are their other GPUs.
    InProcess(Vec<sys::CUdevice>),
    /// Peers are in other processes, and reach what they have mapped.
    Shared(Registry),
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
    pub fn registry(&self) -> Option<&Registry> {
        match self {
            Self::InProcess(_) => None,
            Self::Shared(registry) => Some(registry),
        }
    }
}

/// One launch's look-ups of its buffers. Keep it until the launch is made, and the rank's context current.
pub struct Access {
    /// The graph that the launch is captured into.
    graph: Option<Arc<GraphBuffers>>,
    held: SmallVec<[Arc<Export>; 8]>,
    stale_word: u64,
}

impl Access {
    /// For a plain launch, or for one that is captured into `graph`.
    pub fn new(graph: Option<Arc<GraphBuffers>>) -> Self {
        Self {
            graph,
            held: SmallVec::new(),
            stale_word: 0,
        }
    }

    fn mapped(&mut self, registry: &Registry, buffer: Range<u64>) -> Option<&Export> {
        let export = registry.mapped(buffer, self.graph.is_some())?;
        if let Some(graph) = &self.graph {
            graph.hold(export.region, export.hold_for_graph());
            self.stale_word = registry.stale_word();
        }
        self.held.push(export);
        self.held.last().map(|export| &**export)
    }

    /// If every peer can touch `buffer`: where kernels find what each rank adds to its addresses, or 0
    /// if all use them as they are.
    pub fn views(&mut self, reach: &Reachability, buffer: Range<u64>) -> Option<u64> {
        match reach {
            _ if buffer.is_empty() => Some(0),
            Reachability::InProcess(devices) => is_open_to(buffer.start, devices).then_some(0),
            Reachability::Shared(registry) => Some(self.mapped(registry, buffer)?.views),
        }
    }

    /// Where another rank, `peer`, sees the start of `buffer`, if it can touch it.
    pub fn seen_by(
        &mut self,
        reach: &Reachability,
        peer: usize,
        buffer: Range<u64>,
    ) -> Option<u64> {
        let start = buffer.start;
        match reach {
            Reachability::InProcess(devices) => is_open_to(start, devices).then_some(start),
            Reachability::Shared(registry) => {
                let place = registry.place_of(peer)?;
                self.mapped(registry, buffer)?.seen_by(place, start)
            }
        }
    }

    /// The address of a word that makes the launch veto unless it is 0, or 0 if none is needed. The
    /// graph must run its [check](Registry::watch) ahead of such a launch.
    pub fn stale_word(&self) -> u64 {
        self.stale_word
    }

    /// The graph, if the launch uses mapped buffers in one.
    pub fn holding_graph(&self) -> Option<&Arc<GraphBuffers>> {
        self.graph.as_ref().filter(|_| self.stale_word != 0)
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
