//! The two places where ranks run, and memory in each.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use oxccl::cudarc::driver::{CudaContext, CudaStream, result, sys};
use oxccl::{Allocation, Communicator, Error, Settings, UniqueId};

use crate::Trial;

/// The variable that gives a process its rank in a test.
pub(crate) const PLACE: &str = "OXCCL_TEST_PLACE";
/// The most that CUDA keeps apart in hardware.
const STREAMS: usize = 32;

/// Where ranks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// On CPU threads.
    Host,
    /// All on the first GPU.
    Gpu,
}

pub(crate) struct Gpu {
    pub context: Arc<CudaContext>,
    streams: Vec<Arc<CudaStream>>,
    pub sm: u32,
}

pub(crate) static GPU: LazyLock<Gpu> = LazyLock::new(|| {
    // MPS has too few connections to give this many to each of several processes.
    if !is_a_rank() {
        // SAFETY: every test that calls into C waits for this first, so nothing is in `getenv`.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", STREAMS.to_string()) };
    }
    oxccl::gpu_count().expect("this test needs a GPU");
    let context = CudaContext::new(0).expect("this test needs a GPU");
    let (major, minor) = context.compute_capability().unwrap();
    Gpu {
        streams: (0..STREAMS)
            .map(|_| context.new_stream().unwrap())
            .collect(),
        sm: (10 * major + minor) as u32,
        context,
    }
});

/// Whether this process is one rank of a test.
fn is_a_rank() -> bool {
    std::env::var_os(PLACE).is_some()
}

impl Backend {
    /// Waits until no other test uses the GPU: ranks of two teams could keep each other off it.
    pub(crate) fn take_turn(self) -> Option<MutexGuard<'static, ()>> {
        static TURN: Mutex<()> = Mutex::new(());
        (self == Self::Gpu).then(|| {
            let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
            GPU.context.bind_to_thread().unwrap();
            turn
        })
    }

    /// Keeps this process's other tests off the GPU while the processes that it starts use it.
    pub fn reserve_for_processes(self) -> Option<MutexGuard<'static, ()>> {
        (!is_a_rank()).then(|| self.take_turn())?
    }

    /// Non-blocking streams, of which the host has none.
    pub fn streams(self) -> &'static [Arc<CudaStream>] {
        match self {
            Self::Host => &[],
            Self::Gpu => &GPU.streams,
        }
    }

    /// The handle of stream number `index`, which is null on the host.
    pub fn stream(self, index: usize) -> sys::CUstream {
        let stream = self.streams().get(index);
        stream.map_or(std::ptr::null_mut(), |stream| stream.cu_stream())
    }

    /// Makes this process's rank.
    pub fn join(
        self,
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        settings: &Settings,
    ) -> Result<Communicator, Error> {
        match self {
            Self::Host => Communicator::join_host(id, rank, ranks, settings),
            Self::Gpu => Communicator::join_gpu(id, rank, ranks, &GPU.context, settings),
        }
    }
}

/// Memory of a backend. Its methods wait until they are done, and no call may be using it then.
pub struct Arena {
    backend: Backend,
    address: u64,
    bytes: usize,
    /// Owns the memory on the host.
    _words: Vec<u128>,
    /// Owns the memory, if it is from oxccl's allocator.
    allocation: Option<Allocation>,
}

impl Arena {
    /// At least `bytes` of aligned memory.
    pub fn new(backend: Backend, bytes: usize) -> Self {
        let mut words = Vec::new();
        let address = match backend {
            Backend::Host => {
                words = vec![0u128; bytes.div_ceil(16)];
                words.as_mut_ptr() as u64
            }
            // SAFETY: the memory is ours until it is dropped.
            Backend::Gpu => unsafe { result::malloc_sync(bytes) }.unwrap(),
        };
        Self {
            backend,
            address,
            bytes,
            _words: words,
            allocation: None,
        }
    }

    /// The memory of `trial` before its calls.
    pub fn holding(backend: Backend, trial: &Trial) -> Self {
        let mut arena = Self::new(backend, trial.before.len());
        arena.write(0, &trial.before);
        arena
    }

    /// Says how it differs from the memory of `trial` after its calls.
    pub fn check(&self, trial: &Trial) -> Result<(), String> {
        trial.check(&self.read(0, trial.after.len()))
    }

    /// At least `bytes` of memory from oxccl's allocator.
    pub(crate) fn shared(bytes: usize) -> Self {
        let allocation = Allocation::new(&GPU.context, bytes).unwrap();
        Self {
            backend: Backend::Gpu,
            address: allocation.address(),
            bytes,
            _words: Vec::new(),
            allocation: Some(allocation),
        }
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of `bytes` bytes at `offset`.
    pub fn address(&self, offset: usize, bytes: usize) -> u64 {
        assert!(offset + bytes <= self.bytes);
        self.address + offset as u64
    }

    /// Puts `data` at `offset`.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        // SAFETY: both ranges are in bounds, and apart.
        unsafe {
            self.copy(
                self.address(offset, data.len()),
                data.as_ptr() as u64,
                data.len(),
            )
        };
    }

    /// The `bytes` bytes at `offset`.
    pub fn read(&self, offset: usize, bytes: usize) -> Vec<u8> {
        let mut data = vec![0; bytes];
        // SAFETY: both ranges are in bounds, and apart.
        unsafe { self.copy(data.as_mut_ptr() as u64, self.address(offset, bytes), bytes) };
        data
    }

    /// Fills `bytes` bytes at `offset` with repeats of `tile`, which is no longer.
    pub fn tile(&mut self, offset: usize, bytes: usize, tile: &[u8]) {
        let start = self.address(offset, bytes);
        self.write(offset, tile);
        let mut filled = tile.len();
        while filled < bytes {
            let more = filled.min(bytes - filled);
            // SAFETY: both ranges are in bounds, and apart.
            unsafe { self.copy(start + filled as u64, start, more) };
            filled += more;
        }
    }

    /// # Safety
    ///
    /// The two ranges must be valid, in the backend's memory or the CPU's, and must not overlap.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) {
        match self.backend.streams().first() {
            // SAFETY: the caller's promise.
            None => unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) },
            Some(stream) => {
                // SAFETY: the caller's promise, which holds until the stream has been waited for.
                let started = unsafe { sys::cuMemcpyAsync(to, from, bytes, stream.cu_stream()) };
                started.result().and(stream.synchronize()).unwrap();
            }
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.backend == Backend::Gpu && self.allocation.is_none() {
            // SAFETY: the memory is ours, and the driver waits for kernels that still use it.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}
