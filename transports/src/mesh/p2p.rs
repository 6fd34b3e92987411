//! Sets up `p2p` links between the processes of a node, which map each other's inboxes.
//!
//! Each rank makes a test write behind each peer's inboxes, and checks those that it has received.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result};
use serde::{Deserialize, Serialize};

use super::inboxes::{self, Inboxes};
use super::site::Site;
use crate::Error;
use crate::bootstrap::{Bootstrap, Secret};
use crate::memory::cuda::{self, SetUp};
use crate::memory::p2p;
use crate::memory::pieces::Pieces;
use crate::memory::releasable::Releasable;
use crate::memory::test_write::{self, PATTERN_BYTES, pattern_of};

/// What one rank has set up.
pub(super) struct Connected {
    /// Each rank's lie in order of writer.
    pub(super) inboxes: Inboxes,
    /// Why each pair of ranks on one node that has no `p2p` link has none, the lower rank first.
    pub(super) obstacles: BTreeMap<(usize, usize), String>,
    pub(super) lines_are_atomic: bool,
}

#[derive(Serialize, Deserialize)]
struct InboxExport {
    gpu: [u8; 16],
    secret: Result<Secret, String>,
}

/// The results of one rank's test writes.
#[derive(Serialize, Deserialize)]
struct Findings {
    /// The peers that it could not write, or whose pattern it did not get.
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
) -> Result<Connected, Error> {
    let _set_up = SetUp::enter(context)?;
    let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
    let own = Releasable::zeroed(context, bytes + ranks * PATTERN_BYTES, Vec::new())?;
    let (own_pattern, pattern) = ((bytes + rank * PATTERN_BYTES) as u64, pattern_of(rank));
    let source = own.address() + own_pattern;
    // SAFETY: both ranges hold one pattern.
    unsafe { cuda::copy(context, source, &raw const pattern as u64, PATTERN_BYTES) }?;
    let offer = own.export().and_then(|file| bootstrap.offer(file));
    let exports = bootstrap.gather(
        "to export its GPU memory",
        &InboxExport {
            gpu: cuda::uuid(context.cu_device())?,
            secret: offer.as_ref().map(|it| it.secret).map_err(Error::to_string),
        },
    )?;

    let try_peer = |peer: usize| -> Result<Pieces, String> {
        site.topology.p2p_obstacle(rank, peer).map_or(Ok(()), Err)?;
        let (offered, words) = ((peer, exports[peer].secret.clone()?), |it: Error| {
            it.to_string()
        });
        let mut import = Pieces::reserve(context, own.bytes()).map_err(words)?;
        inboxes::import(bootstrap, offered, &mut import).map_err(words)?;
        // SAFETY: all ranks allocate alike, and the import is never closed under a stuck copy.
        match unsafe { test_write::send(import.address + own_pattern, source) } {
            Ok(()) => Ok(import),
            Err(reason) => {
                std::mem::forget(import);
                Err(reason)
            }
        }
    };
    let (mut theirs, mut failures) = (BTreeMap::new(), BTreeMap::new());
    for peer in site.on_node_of(rank).filter(|&peer| peer != rank) {
        match try_peer(peer) {
            Ok(import) => drop(theirs.insert(peer, import)),
            Err(reason) => drop(failures.insert(peer, reason)),
        }
    }
    let mut obstacles = BTreeMap::new();
    let mut lines_are_atomic = true;
    let whole = (site.on_node_of(rank)).all(|peer| has_atomic_lines(context, exports[peer].gpu));
    let mut exchange = |failures: BTreeMap<usize, String>| -> Result<(), Error> {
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
    exchange(failures)?;

    let mut patterns = vec![0u64; ranks];
    let (to, from) = (patterns.as_mut_ptr() as u64, own.address() + bytes as u64);
    // SAFETY: both ranges hold a pattern for each rank.
    unsafe { cuda::copy(context, to, from, ranks * PATTERN_BYTES) }?;
    let absent = site
        .on_node_of(rank)
        .filter(|&peer| patterns[peer] != pattern_of(peer));
    let absent = absent.map(|peer| (peer, test_write::ABSENT.into()));
    exchange(absent.collect())?;

    theirs.retain(|&peer, _| !obstacles.contains_key(&(rank.min(peer), rank.max(peer))));
    Ok(Connected {
        inboxes: Inboxes::new(vec![own], theirs),
        obstacles,
        lines_are_atomic,
    })
}
