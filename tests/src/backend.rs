//! The two places where ranks run, and memory in each.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oxccl::cudarc::driver::{CudaContext, CudaStream, result, sys};
use oxccl::{Allocation, Communicator, Error, Protocol, Settings, UniqueId, tools};

use crate::job::next_id;
use crate::{Case, Links, PROCESSES, Setup, Trial, base_settings, own_rank, parallel_map};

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

struct Gpu {
    context: Arc<CudaContext>,
    streams: Vec<Arc<CudaStream>>,
    sm: u32,
}

static GPU: LazyLock<Gpu> = LazyLock::new(|| {
    // MPS has too few connections to give this many to each of several processes.
    if !crate::processes::is_a_rank() {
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

/// Deadlines that have passed in tests which expected none.
static HANGS: AtomicUsize = AtomicUsize::new(0);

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
        (!crate::processes::is_a_rank()).then(|| self.take_turn())?
    }

    /// Runs `test` in a process of its own, which has no log yet and has loaded no kernel.
    pub fn in_new_process(self, test: impl FnOnce()) {
        let _turn = self.reserve_for_processes();
        assert_eq!(crate::in_processes(1, 0, |_| test()), []);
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

    pub(crate) fn connect(self, setup: &Setup) -> Result<Vec<Communicator>, Error> {
        let mut settings = setup.settings();
        settings.timeout = setup.timeout.unwrap_or(self.timeout());
        let Some((links, rank)) = setup.links.zip(own_rank()) else {
            return match self {
                Self::Host => Communicator::on_host(setup.ranks, &settings),
                Self::Gpu => {
                    Communicator::on_gpus(&vec![GPU.context.clone(); setup.ranks], &settings)
                }
            };
        };
        links.apply(rank, &mut settings);
        let own = self.join(&next_id(), rank, setup.ranks, &settings)?;
        assert_eq!(own.link_kinds(), links.kinds(self));
        Ok(vec![own])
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

    /// Once the run has failed anyway, a fault that hangs many cases must not make it endless.
    fn timeout(self) -> Duration {
        let seconds = match self {
            Self::Host => 30,
            Self::Gpu => 10,
        };
        let hangs = HANGS.load(Ordering::Relaxed).min(3) as u32;
        Duration::from_secs(seconds) / 3u32.pow(hangs)
    }

    pub(crate) fn note_hang() {
        HANGS.fetch_add(1, Ordering::Relaxed);
    }

    /// Fills the kernel cache for these calls on all cores, where first uses would take turns.
    pub fn compile_ahead(self, rows: &[(Setup, Vec<Case>)]) {
        static COMPILED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
        if self == Self::Host {
            return;
        }
        let (sm, settings) = (GPU.sm, base_settings());
        let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
        let sources = parallel_map(rows, |_, (setup, cases)| kernel_sources(setup, cases));
        let mut sources: Vec<String> = (sources.into_iter().flatten())
            .filter(|source| compiled.insert(code_of(source)))
            .collect();
        sources.sort_by_cached_key(|source| code_of(source));
        // The processes of a job share the work, and the cache.
        let own = |index| own_rank().is_none_or(|rank| index % PROCESSES == rank);
        // The call that needs a kernel reports any failure, along with its own parameters.
        parallel_map(&sources, |index, source| {
            own(index).then(|| tools::compile(source, sm, &settings))
        });
    }
}

fn kernel_sources(setup: &Setup, cases: &[Case]) -> Vec<String> {
    let kernel = |case: &Case| {
        let reduces = case.collective.has_operator();
        let arithmetic = reduces.then_some((case.data_type, case.op));
        (case.collective, arithmetic)
    };
    let distinct: HashMap<_, _> = cases.iter().map(|case| (kernel(case), case)).collect();
    let network = matches!(setup.links, Some(Links::Tcp | Links::Mixed));
    let protocols = match setup.protocol {
        None if !setup.literal && !network => Protocol::ALL.map(Some).to_vec(),
        one => vec![one],
    };
    let mut sources = Vec::new();
    for case in distinct.into_values() {
        let variant = |protocol| tools::Variant {
            protocol,
            data_type: case.data_type,
            op: case.call(0).op,
            literal: setup.literal,
            network,
            traces: false,
        };
        for schedule in setup.schedules_for(case) {
            sources.extend((protocols.iter()).map(|&each| tools::emit(&schedule, variant(each))));
        }
    }
    sources
}

/// A kernel's source without its comment lines, which list the tables of one schedule.
pub fn code_of(source: &str) -> String {
    let code = source.lines().filter(|line| !line.starts_with("//"));
    code.collect()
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

    /// At least `bytes` of memory for the trials of `setup`.
    pub(crate) fn of_setup(backend: Backend, setup: &Setup, bytes: usize) -> Self {
        if setup.links != Some(Links::Shared) {
            return Self::new(backend, bytes);
        }
        let allocation = Allocation::new(&GPU.context, bytes).unwrap();
        Self {
            backend,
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
