//! Sets up `p2p` links between the processes of a node, through CUDA IPC.
//!
//! Each rank makes a test write behind each peer's inboxes, and checks those that it has received.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result};
use serde::{Deserialize, Serialize};

use super::site::Site;
use crate::Error;
use crate::bootstrap::Bootstrap;
use crate::memory::cuda::{self, DeviceMemory, SetUp};
use crate::memory::ipc::{EXPORTED_BLOCK, Handle, Import};
use crate::memory::p2p;
use crate::memory::stamp::{self, STAMP_BYTES, stamp_of};

/// The links that ranks read, in order of writer, as one rank sees them.
pub(super) struct Inboxes {
    /// Of each peer that it has a `p2p` link with.
    pub(super) theirs: BTreeMap<usize, Import>,
    pub(super) own: DeviceMemory,
    /// Why each pair of ranks on one host that has no `p2p` link has none, the lower rank first.
    pub(super) obstacles: BTreeMap<(usize, usize), String>,
    pub(super) lines_are_atomic: bool,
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

/// Whether lines are atomic from our GPU to `gpu`. Nothing is known of a GPU that we cannot see.
fn has_atomic_lines(context: &CudaContext, gpu: [u8; 16]) -> bool {
    let devices = (0..result::device::get_count().unwrap_or(0)).flat_map(result::device::get);
    let own = context.cu_device();
    devices
        .filter(|&device| cuda::uuid(device).is_ok_and(|uuid| uuid == gpu))
        .any(|device| device == own || p2p::has_native_atomics(own, device))
}

/// Allocates `bytes` of inboxes on each rank, and maps them wherever writes get through both ways.
pub(super) fn connect(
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
    for peer in site.on_node_of(rank).filter(|&peer| peer != rank) {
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
        .on_node_of(rank)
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
