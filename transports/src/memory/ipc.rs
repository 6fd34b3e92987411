//! Links in GPU memory between processes, through CUDA IPC.
//!
//! Each rank first writes a [`stamp`] behind each peer's inboxes, and checks the stamps that it got.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use cudarc::driver::{CudaContext, result, sys};
use serde::{Deserialize, Serialize};

use crate::bootstrap::Bootstrap;
use crate::memory::cuda::{self, Attempt, DeviceMemory, SetUp};
use crate::memory::p2p;
use crate::memory::stamp::{self, STAMP_BYTES, stamp_of};
use crate::{Error, Site};

/// The driver exports whole blocks of this size to processes and devices, so ours must hold nothing else.
pub(crate) const EXPORTED_BLOCK: usize = 2 << 20;

/// The links that ranks read, in order of writer, as one rank sees them.
pub(crate) struct Inboxes {
    /// Of each peer that it has a `p2p` link with.
    pub(crate) theirs: BTreeMap<usize, Import>,
    pub(crate) own: DeviceMemory,
    /// Why each pair of ranks on one host that has no `p2p` link has none, the lower rank first.
    pub(crate) obstacles: BTreeMap<(usize, usize), String>,
    pub(crate) lines_are_atomic: bool,
}

#[derive(Serialize, Deserialize)]
struct Export {
    gpu: [u8; 16],
    handle: Result<Handle, String>,
}

/// What one rank found.
#[derive(Serialize, Deserialize)]
struct Findings {
    /// The peers that it could not write, or whose stamp it did not get.
    unreachable: Vec<usize>,
    /// What was wrong with the first.
    reason: String,
    lines_are_atomic: bool,
}

/// What lets another rank map an allocation: the owner's process, its address there, and the
/// driver's handle.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Handle(pub(crate) [u64; Handle::WORDS]);

/// Tells this process from all others. A pid alone can repeat from one container to the next, and
/// a random number after a fork.
#[doc(hidden)]
pub fn this_process() -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SEED.hash_one(std::process::id())
}

impl Handle {
    pub(crate) const WORDS: usize = 10;

    /// `address` is the start of an allocation.
    pub(crate) fn export(context: &CudaContext, address: u64) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let mut words = [0; Self::WORDS];
        [words[0], words[1]] = [this_process(), address];
        // SAFETY: the other words are as long as a handle, and the driver checks the address.
        unsafe { sys::cuIpcGetMemHandle(words[2..].as_mut_ptr().cast(), address) }
            .to("export GPU memory")?;
        Ok(Self(words))
    }
}

/// Another rank's GPU memory.
pub(crate) struct Import {
    /// Where it is mapped, unless it is this process's own.
    context: Option<Arc<CudaContext>>,
    pub(crate) address: u64,
}

impl Import {
    pub(crate) fn open(context: &Arc<CudaContext>, handle: Handle) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let [process, mut address, handle @ ..] = handle.0;
        if process == this_process() {
            p2p::open_owner_of(context, address)?;
            let context = None;
            return Ok(Self { context, address });
        }
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: any 64 bytes are a handle, which the driver checks. The pointer is to a local.
        unsafe {
            let handle = std::mem::transmute::<[u64; 8], sys::CUipcMemHandle>(handle);
            sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags)
        }
        .to("map the peer's GPU memory")?;
        let context = Some(context.clone());
        Ok(Self { context, address })
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let address = self.address;
        if let Some(context) = &self.context {
            // SAFETY: the mapping is ours, and by then no call is left to use it.
            cuda::free_when_idle(context, move || {
                _ = unsafe { sys::cuIpcCloseMemHandle(address) }
            });
        }
    }
}

/// Whether lines are atomic from our GPU to `gpu`. Nothing is known of a GPU that we cannot see.
fn has_atomic_lines(context: &CudaContext, gpu: [u8; 16]) -> bool {
    let devices = (0..result::device::get_count().unwrap_or(0)).flat_map(result::device::get);
    let own = context.cu_device();
    devices
        .filter(|&device| cuda::uuid(device).is_ok_and(|uuid| uuid == gpu))
        .any(|device| device == own || p2p::has_native_atomics(own, device))
}

/// Allocates `bytes` of inboxes on each rank, and maps them wherever writes get through both ways.
pub(crate) fn connect(
    bootstrap: &Bootstrap,
    site: &Site,
    context: &Arc<CudaContext>,
    bytes: usize,
) -> Result<Inboxes, Error> {
    let _set_up = SetUp::enter(context)?;
    let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
    let with_stamps = (bytes + ranks * STAMP_BYTES).next_multiple_of(EXPORTED_BLOCK);
    let own = DeviceMemory::zeroed(context, with_stamps)?;
    let (own_stamp, stamp) = ((bytes + rank * STAMP_BYTES) as u64, stamp_of(rank));
    let source = own.address() + own_stamp;
    // SAFETY: both ranges hold one stamp.
    unsafe { cuda::copy(context, source, &raw const stamp as u64, STAMP_BYTES) }?;
    let exports = bootstrap.gather(
        "to export its GPU memory",
        &Export {
            gpu: cuda::uuid(context.cu_device())?,
            handle: Handle::export(context, own.address()).map_err(|error| error.to_string()),
        },
    )?;

    let reach = |peer: usize| -> Result<Import, String> {
        site.topology.p2p_obstacle(rank, peer).map_or(Ok(()), Err)?;
        let import =
            Import::open(context, exports[peer].handle.clone()?).map_err(|e| e.to_string())?;
        // SAFETY: all ranks allocate alike, and the import is never closed under a stuck copy.
        match unsafe { stamp::send(import.address + own_stamp, source) } {
            Ok(()) => Ok(import),
            Err(reason) => {
                std::mem::forget(import);
                Err(reason)
            }
        }
    };
    let (mut theirs, mut failures) = (BTreeMap::new(), BTreeMap::new());
    for peer in site.near(rank).filter(|&peer| peer != rank) {
        match reach(peer) {
            Ok(import) => drop(theirs.insert(peer, import)),
            Err(reason) => drop(failures.insert(peer, reason)),
        }
    }
    let mut obstacles = BTreeMap::new();
    let mut lines_are_atomic = true;
    let whole = exports
        .iter()
        .all(|peer| has_atomic_lines(context, peer.gpu));
    let mut compare_notes = |failures: BTreeMap<usize, String>| -> Result<(), Error> {
        let findings = Findings {
            unreachable: failures.keys().copied().collect(),
            reason: failures.into_values().next().unwrap_or_default(),
            lines_are_atomic: whole,
        };
        let all = bootstrap.gather("to try its p2p links", &findings)?;
        for (finder, findings) in all.iter().enumerate() {
            lines_are_atomic &= findings.lines_are_atomic;
            for &peer in
                (findings.unreachable.iter()).filter(|&&peer| peer < ranks && peer != finder)
            {
                let pair = (finder.min(peer), finder.max(peer));
                obstacles.entry(pair).or_insert(findings.reason.clone());
            }
        }
        Ok(())
    };
    compare_notes(failures)?;

    let mut stamps = vec![0u64; ranks];
    let (to, from) = (stamps.as_mut_ptr() as u64, own.address() + bytes as u64);
    // SAFETY: both ranges hold a stamp for each rank.
    unsafe { cuda::copy(context, to, from, ranks * STAMP_BYTES) }?;
    let absent = site
        .near(rank)
        .filter(|&peer| stamps[peer] != stamp_of(peer));
    let absent = absent.map(|peer| (peer, stamp::ABSENT.into()));
    compare_notes(absent.collect())?;

    theirs.retain(|&peer, _| !obstacles.contains_key(&(rank.min(peer), rank.max(peer))));
    Ok(Inboxes {
        theirs,
        own,
        obstacles,
        lines_are_atomic,
    })
}
