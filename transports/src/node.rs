//! Links between ranks that have a process each, on one host.
//!
//! All ranks map one stretch of shared memory. It holds the [`Health`], a count of the ranks that
//! have GPU memory of their peers mapped, and a place for every link. A place costs nothing unless
//! its link is a `host` link.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;

use crate::bootstrap::Bootstrap;
use crate::cuda::{DeviceMemory, Registration};
use crate::host::HostMemory;
use crate::link::LinkLayout;
use crate::mesh::{self, P2P_DISABLED, Traits};
use crate::{Error, Health, Mesh, Paths, ipc, lock};

/// Memory is pinned in whole pages, and no system that has a GPU uses larger ones than this.
const PAGE: u64 = 64 << 10;

#[derive(Clone)]
struct Commons {
    memory: Arc<HostMemory>,
    ranks: usize,
    health_bytes: u64,
    link_bytes: u64,
}

impl Commons {
    /// Maps the memory. From now on the loss of a rank aborts all.
    fn open(bootstrap: &Bootstrap, layout: &LinkLayout) -> Result<Self, Error> {
        let ranks = bootstrap.ranks();
        let health_bytes =
            ((Health::bytes(ranks) + size_of::<u64>()) as u64).next_multiple_of(PAGE);
        let link_bytes = layout.bytes.next_multiple_of(PAGE);
        let bytes = health_bytes + (ranks * ranks) as u64 * link_bytes;
        let commons = Self {
            memory: Arc::new(HostMemory::shared(bootstrap, bytes as usize)?),
            ranks,
            health_bytes,
            link_bytes,
        };
        let watched = commons.clone();
        bootstrap.on_loss(move |rank| watched.health().lose(rank));
        Ok(commons)
    }

    fn health(&self) -> Health<'_> {
        // SAFETY: the memory starts with the health.
        unsafe { Health::at(self.memory.address, self.memory.address, self.ranks) }
    }

    fn importers(&self) -> &AtomicU64 {
        let address = self.memory.address + Health::bytes(self.ranks) as u64;
        // SAFETY: the word behind the health is set aside for this, and only used atomically.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }
    }

    fn link(&self, writer: usize, reader: usize) -> Range<u64> {
        let start = self.health_bytes + (reader * self.ranks + writer) as u64 * self.link_bytes;
        start..start + self.link_bytes
    }
}

/// One rank's inboxes and its mappings of its peers'.
///
/// GPU memory must not be freed while a peer has it mapped, and a rank that ends must not wait for
/// its peers. So all but the last leave theirs behind, until their next communicator ends.
struct Lease {
    commons: Commons,
    inboxes: Option<ipc::Inboxes>,
}

impl Lease {
    fn new(commons: &Commons, inboxes: ipc::Inboxes) -> Self {
        let imports = u64::from(!inboxes.theirs.is_empty());
        commons.importers().fetch_add(imports, Ordering::AcqRel);
        Self {
            commons: commons.clone(),
            inboxes: Some(inboxes),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        static LEFT_BEHIND: Mutex<Vec<(Commons, DeviceMemory)>> = Mutex::new(Vec::new());
        let Some(ipc::Inboxes { theirs, own, .. }) = self.inboxes.take() else {
            return;
        };
        let has_peers = !theirs.is_empty();
        drop(theirs);
        // A killed rank never counts itself out, but the abort has long ended the others' kernels.
        // Freeing waits for the GPU, so it is left to a rank of the same one.
        let is_due = |(commons, memory): &mut (Commons, DeviceMemory)| {
            let is_unused = commons.importers().load(Ordering::Acquire) == 0;
            memory.context.cu_ctx() == own.context.cu_ctx()
                && (is_unused || commons.health().is_aborted())
        };
        let due: Vec<_> = lock(&LEFT_BEHIND).extract_if(.., is_due).collect();
        drop(due);
        if has_peers && self.commons.importers().fetch_sub(1, Ordering::AcqRel) > 1 {
            lock(&LEFT_BEHIND).push((self.commons.clone(), own));
        }
    }
}

impl Mesh {
    /// The links of one CPU rank to the others of `bootstrap`. All must ask for the same.
    pub fn join_host(
        bootstrap: &Bootstrap,
        layout: LinkLayout,
        paths: Paths,
    ) -> Result<Self, Error> {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        if ranks > 1 {
            paths.allow_host("the ranks have no GPUs")?;
        }
        let commons = Commons::open(bootstrap, &layout)?;
        let start = commons.memory.address;
        let link = |writer, reader| start + commons.link(writer, reader).start;
        Ok(Self {
            layout,
            ranks,
            local_ranks: rank..rank + 1,
            routes: mesh::routes(rank..rank + 1, ranks, link),
            traits: Traits::of_cpus(false),
            health: (start, start),
            _memory: Box::new(commons.memory),
        })
    }

    /// The links of one GPU rank to the others of `bootstrap`. All must ask for the same.
    ///
    /// Two ranks get a `p2p` link if each has been seen to write the other's GPU memory.
    pub fn join_gpu(
        bootstrap: &Bootstrap,
        context: &Arc<CudaContext>,
        layout: LinkLayout,
        paths: Paths,
    ) -> Result<Self, Error> {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let commons = Commons::open(bootstrap, &layout)?;
        let slots = if paths.p2p { ranks } else { 1 };
        let inbox_bytes = slots * layout.bytes as usize;
        let gpu = match paths.p2p {
            true => ipc::connect(bootstrap, context, inbox_bytes)?,
            false => ipc::Inboxes {
                theirs: BTreeMap::new(),
                own: DeviceMemory::zeroed(context, inbox_bytes)?,
                obstacles: (mesh::pairs(ranks).map(|pair| (pair, P2P_DISABLED.into()))).collect(),
                lines_are_atomic: true,
            },
        };
        let mut traits = Traits::of_gpus(ranks, &gpu.obstacles, paths)?;
        traits.lines_are_atomic &= gpu.lines_are_atomic;
        traits.allows_direct = false;

        let pin = |range| Registration::new(context, &commons.memory, range);
        let health = pin(0..commons.health_bytes)?;
        let mut pinned = BTreeMap::new();
        for peer in (0..ranks).filter(|peer| *peer != rank && !gpu.theirs.contains_key(peer)) {
            for (writer, reader) in [(rank, peer), (peer, rank)] {
                pinned.insert((writer, reader), pin(commons.link(writer, reader))?);
            }
        }
        let link = |writer, reader| match pinned.get(&(writer, reader)) {
            Some(link) => link.address,
            None => {
                let theirs = gpu.theirs.get(&reader).map(|inbox| inbox.address);
                theirs.unwrap_or(gpu.own.address()) + (writer % slots) as u64 * layout.bytes
            }
        };
        Ok(Self {
            layout,
            ranks,
            local_ranks: rank..rank + 1,
            routes: mesh::routes(rank..rank + 1, ranks, link),
            traits,
            health: (commons.memory.address, health.address),
            _memory: Box::new((Lease::new(&commons, gpu), pinned, health)),
        })
    }
}
