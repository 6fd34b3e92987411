//! The GPUs that a process uses, and its ranks' memory on them.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use oxccl::Allocation;
use oxccl::cudarc::driver::sys::CUdevice_attribute as Attribute;
use oxccl::cudarc::driver::{CudaContext, CudaStream, result};

use crate::cli::{Backend, Options, lenient};
use crate::harness::case::Position;
use crate::launch::Team;

/// Bytes left free on each GPU for the libraries' own buffers.
const RESERVE: usize = 2 << 30;

/// The driver's release, if its kernel module says, and the CUDA version that it serves.
pub fn driver_release() -> Result<String> {
    let cuda = oxccl::tools::driver_version()?;
    let release = std::fs::read_to_string("/sys/module/nvidia/version");
    let release = release.map_or(String::new(), |text| format!("{} ", text.trim()));
    Ok(format!(
        "{release}for CUDA {}.{}",
        cuda / 1000,
        cuda % 1000 / 10
    ))
}

pub struct OpenGpu {
    pub context: Arc<CudaContext>,
    pub name: String,
    pub bus_id: String,
    pub sm: u32,
    pub multiprocessors: usize,
}

impl OpenGpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal)?;
        let (major, minor) = context.compute_capability()?;
        let attribute = |attribute| context.attribute(attribute);
        Ok(Self {
            name: context.name()?,
            bus_id: format!(
                "{:04x}:{:02x}:{:02x}",
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ),
            sm: (10 * major + minor) as u32,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            context,
        })
    }
}

/// The GPU of each process's first rank, if `NCCL_TESTS_DEVICE` names one.
fn first_gpu(count: usize) -> Result<Option<usize>> {
    const NAME: &str = "NCCL_TESTS_DEVICE";
    let read = |text: &str| lenient::integer(text, 10);
    let Some(number) = lenient::variable(NAME, read).filter(|&number| number != -1) else {
        return Ok(None);
    };
    let ordinal = usize::try_from(number).ok().filter(|&it| it < count);
    let missing = || format!("{NAME}={number} is no GPU: the driver sees {count}");
    ordinal.with_context(missing).map(Some)
}

/// The GPUs that this process uses. Its rank i has the ith, modulo their number.
pub struct Gpus {
    pub all: Vec<OpenGpu>,
    pub first_rank: usize,
    pub ranks: usize,
    /// How many ranks each GPU has, over all processes.
    loads: Vec<usize>,
}

impl Gpus {
    pub fn count() -> Result<usize> {
        let count = oxccl::gpu_count()?;
        ensure!(count > 0, "the CUDA driver sees no GPU");
        Ok(count)
    }

    /// Opens the GPUs for `ranks` unless `backend` resolves to the CPU.
    pub fn of_backend(backend: Backend, team: &Team, ranks: Range<usize>) -> Result<Option<Self>> {
        let sees_gpu = backend == Backend::Auto && Self::count().is_ok();
        // A process that has lost its GPU must not go on alone with another backend.
        let any_gpu = team.gather("to look for a GPU", sees_gpu)?.contains(&true);
        let wants_gpus = backend == Backend::Cuda || (backend == Backend::Auto && any_gpu);
        let gpus = wants_gpus.then(|| Self::open(team, ranks)).transpose();
        gpus.context("the cuda backend needs a GPU (--backend host does not)")
    }

    /// Opens the GPUs for `ranks`, which are this process's.
    pub fn open(team: &Team, ranks: Range<usize>) -> Result<Self> {
        let count = Self::count()?;
        let open =
            |ordinal| OpenGpu::open(ordinal).with_context(|| format!("cannot open GPU {ordinal}"));
        let place = team.launched.as_ref().map_or(0, |it| it.local_rank);
        let places = first_gpu(count)?.unwrap_or(place * ranks.len())..;
        let ordinals = places.take(ranks.len().min(count)).map(|rank| rank % count);
        let mut gpus = Self {
            all: ordinals.map(open).collect::<Result<_>>()?,
            first_rank: ranks.start,
            ranks: ranks.len(),
            loads: Vec::new(),
        };
        let uuid = |context: Arc<CudaContext>| Ok(context.uuid()?.bytes);
        let own = gpus
            .contexts()
            .into_iter()
            .map(uuid)
            .collect::<Result<Vec<_>>>()?;
        let mut uuids = team.gather("to open its GPU", own)?.concat();
        uuids.sort_unstable();
        gpus.loads = uuids.chunk_by(PartialEq::eq).map(<[_]>::len).collect();
        Ok(gpus)
    }

    /// How many GPUs all processes use.
    pub fn in_use(&self) -> usize {
        self.loads.len()
    }

    pub fn of_rank(&self, rank: usize) -> &OpenGpu {
        &self.all[rank % self.all.len()]
    }

    pub fn contexts(&self) -> Vec<Arc<CudaContext>> {
        (0..self.ranks)
            .map(|rank| self.of_rank(rank).context.clone())
            .collect()
    }

    /// The most ranks that one GPU has.
    pub fn sharing(&self) -> usize {
        self.loads.iter().copied().fold(1, usize::max)
    }

    pub fn room_for_each_rank(&self) -> Result<usize> {
        let mut free = usize::MAX;
        for gpu in &self.all {
            free = free.min(gpu.context.mem_get_info()?.0);
        }
        Ok((free - RESERVE.min(free / 4)) / self.sharing())
    }
}

/// Allocates bytes in the current context, for the life of the process.
pub type Allocator<'a> = &'a dyn Fn(&Arc<CudaContext>, usize) -> Result<u64>;

/// The usual [`Allocator`]: oxccl's with `-R`, or else the driver's. Peer access covers both
/// kinds of memory, unlike a pool's.
pub fn allocate(options: &Options, context: &Arc<CudaContext>, bytes: usize) -> Result<u64> {
    if options.register > 0 {
        return Ok(ManuallyDrop::new(Allocation::new(context, bytes)?).address());
    }
    // SAFETY: nothing on the host reads the memory through this address.
    Ok(unsafe { result::malloc_sync(bytes) }?)
}

/// Each rank's stream and allocations.
pub struct RankBuffers {
    pub streams: Vec<Arc<CudaStream>>,
    /// Addresses, indexed by rank and then by side.
    pub allocations: Vec<[u64; 2]>,
    /// The length of each allocation.
    pub bytes: usize,
}

impl RankBuffers {
    pub fn stream(&self, rank: usize) -> &Arc<CudaStream> {
        &self.streams[rank]
    }

    pub fn address(&self, at: Position, width: usize) -> u64 {
        self.allocations[at.rank][at.side as usize] + (at.element * width) as u64
    }
}
