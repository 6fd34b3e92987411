//! Links between ranks that have a process each.
//!
//! The ranks of one host map one stretch of shared memory. It holds the [`Health`], a count of the
//! ranks that have GPU memory of their peers mapped, a place for every link between them, and the
//! [`CallLog`]. A place costs nothing unless its link is a `host` link.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;

use crate::bootstrap::Bootstrap;
use crate::link::LinkLayout;
use crate::memory::cuda::{DeviceMemory, PinnedRange};
use crate::memory::host::{HostMemory, PAGE};
use crate::memory::ipc;
use crate::mesh::lazy::{Late, Source};
use crate::mesh::{self, P2P_DISABLED, Traits};
use crate::net::Proxy;
use crate::{CallLog, Error, Health, LinkKind, Mesh, Paths, SharedHealth, Site, idle, lock};

#[derive(Clone)]
struct Commons {
    memory: Arc<HostMemory>,
    ranks: usize,
    /// The ranks on this host, in order.
    near: Vec<usize>,
    health_bytes: u64,
    shared: SharedHealth,
    link_bytes: u64,
}

impl Commons {
    /// Maps the memory. From now on the loss of a rank aborts all.
    fn open(bootstrap: &Bootstrap, site: &Site, layout: &LinkLayout) -> Result<Self, Error> {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let near: Vec<_> = site.near(rank).collect();
        let health_bytes =
            ((Health::bytes(ranks) + size_of::<u64>()) as u64).next_multiple_of(PAGE);
        let link_bytes = layout.bytes.next_multiple_of(PAGE);
        let ledger_offset = health_bytes + near.len().pow(2) as u64 * link_bytes;
        let bytes = (ledger_offset + CallLog::bytes(ranks)) as usize;
        let memory = Arc::new(HostMemory::shared(bootstrap, site.leader(rank), bytes)?);
        // SAFETY: the memory is laid out so.
        let shared =
            unsafe { SharedHealth::open(bootstrap, (&memory, ledger_offset), near.clone()) };
        Ok(Self {
            memory,
            ranks,
            near,
            health_bytes,
            shared,
            link_bytes,
        })
    }

    fn health(&self) -> Health<'_> {
        self.shared.health()
    }

    fn importers(&self) -> &AtomicU64 {
        let address = self.memory.address + Health::bytes(self.ranks) as u64;
        // SAFETY: the word behind the health is set aside for this, and only used atomically.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }
    }

    /// A rank's place among those on this host.
    fn index(&self, rank: usize) -> usize {
        self.near.partition_point(|&other| other < rank)
    }

    fn link(&self, writer: usize, reader: usize) -> Range<u64> {
        let place = self.index(reader) * self.near.len() + self.index(writer);
        let start = self.health_bytes + place as u64 * self.link_bytes;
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
        let commons = self.commons.clone();
        if let Some(inboxes) = self.inboxes.take() {
            idle::when_idle(move || unmap_and_free(commons, inboxes));
        }
    }
}

fn unmap_and_free(commons: Commons, ipc::Inboxes { theirs, own, .. }: ipc::Inboxes) {
    static LEFT_BEHIND: Mutex<Vec<(Commons, DeviceMemory)>> = Mutex::new(Vec::new());
    let has_peers = !theirs.is_empty();
    drop(theirs);
    // A killed rank never counts itself out, but the abort has long stopped the others' kernels.
    lock(&LEFT_BEHIND).retain(|(commons, _)| {
        commons.importers().load(Ordering::Acquire) > 0 && !commons.health().is_aborted()
    });
    if has_peers && commons.importers().fetch_sub(1, Ordering::AcqRel) > 1 {
        lock(&LEFT_BEHIND).push((commons, own));
    }
}

/// What a rank has once it knows which pairs have `p2p` links.
struct Joined<'a> {
    bootstrap: &'a Bootstrap,
    site: &'a Site,
    commons: &'a Commons,
    context: Option<&'a Arc<CudaContext>>,
    layout: LinkLayout,
    traits: Traits,
}

impl Joined<'_> {
    /// Agrees on a network if some pair needs one, and leaves for later the links that cost
    /// something. `link` gives the address of any other from a writer to a reader.
    fn into_mesh(
        mut self,
        has_p2p: impl Fn(usize, usize) -> bool + Send + Sync + 'static,
        link: impl Fn(usize, usize) -> u64,
    ) -> Result<Mesh, Error> {
        let Self {
            bootstrap,
            commons,
            context,
            layout,
            ..
        } = self;
        let (rank, ranks, site) = (bootstrap.rank(), bootstrap.ranks(), self.site.clone());
        let way = move |a, b| site.kind(a, b, has_p2p(a, b));
        let start = || {
            let shared = commons.shared.clone();
            Proxy::start(bootstrap, &self.site.network, context, layout, shared).map(Arc::new)
        };
        let needs_network = mesh::pairs(ranks).any(|(a, b)| way(a, b).is_network());
        let proxy = needs_network.then(start).transpose()?;
        let network = proxy.as_ref().map_or(LinkKind::Tcp, |it| it.kind());
        let kind = move |a, b| match way(a, b) {
            way if way.is_network() => network,
            way => way,
        };
        if let Some(proxy) = &proxy {
            self.traits.kinds = BTreeSet::new();
            self.traits
                .kinds
                .extend(mesh::pairs(ranks).map(|(a, b)| kind(a, b)));
            let notices = self.traits.detour.take().into_iter();
            let notices: Vec<_> = notices.chain(proxy.notice.clone()).collect();
            self.traits.detour = Some(notices.join("; ")).filter(|all| !all.is_empty());
        }

        let source = |peer| match kind(rank, peer) {
            LinkKind::P2p => None,
            LinkKind::Host => context.map(|_| {
                let links = [commons.link(peer, rank), commons.link(rank, peer)];
                Source::Shared(commons.memory.clone(), links)
            }),
            _ => proxy.clone().map(Source::Network),
        };
        let peers = (0..ranks).filter(|&peer| peer != rank);
        let late = Late::new(
            context,
            peers.filter_map(|peer| Some((peer, source(peer)?))),
        );
        let routes = mesh::routes(rank..rank + 1, ranks, |writer, reader| {
            match late.has(writer) || late.has(reader) {
                true => link(rank, rank),
                false => link(writer, reader),
            }
        });
        Ok(Mesh {
            layout,
            ranks,
            local_ranks: rank..rank + 1,
            routes,
            kind: Box::new(kind),
            proxy,
            late,
            traits: self.traits,
            health: (commons.memory.address, commons.memory.address),
            ledger: commons.shared.ledger.clone(),
            _memory: Box::new(commons.memory.clone()),
        })
    }
}

impl Mesh {
    /// The links of one CPU rank to the others of `bootstrap`. All must ask for the same.
    pub fn join_cpu(bootstrap: &Bootstrap, site: &Site, layout: LinkLayout) -> Result<Self, Error> {
        let commons = &Commons::open(bootstrap, site, &layout)?;
        let (context, traits) = (None, Traits::of_cpus(false));
        let link = |writer, reader| commons.memory.address + commons.link(writer, reader).start;
        Joined {
            bootstrap,
            site,
            commons,
            context,
            layout,
            traits,
        }
        .into_mesh(|_, _| false, link)
    }

    /// The links of one GPU rank to the others of `bootstrap`. All must ask for the same.
    ///
    /// Two ranks get a `p2p` link if each has been seen to write the other's GPU memory.
    pub fn join_gpu(
        bootstrap: &Bootstrap,
        site: &Site,
        context: &Arc<CudaContext>,
        layout: LinkLayout,
    ) -> Result<Self, Error> {
        let (ranks, p2p) = (bootstrap.ranks(), site.paths.p2p);
        let commons = &Commons::open(bootstrap, site, &layout)?;
        let slots = if p2p { commons.near.len() } else { 1 };
        let inbox_bytes = slots * layout.bytes as usize;
        let near_pairs = mesh::pairs(ranks).filter(|&(a, b)| site.are_near(a, b));
        let gpu = match p2p {
            true => ipc::connect(bootstrap, site, context, inbox_bytes)?,
            false => ipc::Inboxes {
                theirs: BTreeMap::new(),
                own: DeviceMemory::zeroed(context, inbox_bytes)?,
                obstacles: near_pairs.map(|pair| (pair, P2P_DISABLED.into())).collect(),
                lines_are_atomic: true,
            },
        };
        // Pairs that may not have a `host` link get a network link below.
        let mut traits = Traits::of_gpus(ranks, &gpu.obstacles, Paths { p2p, host: true })?;
        traits.lines_are_atomic &= gpu.lines_are_atomic && site.topology.suits_ll128();
        traits.allows_direct &= commons.near.len() == ranks;
        let obstacles: BTreeSet<_> = gpu.obstacles.keys().copied().collect();
        let has_p2p = move |a: usize, b: usize| !obstacles.contains(&(a.min(b), a.max(b)));
        let link = |writer, reader| {
            let theirs = gpu.theirs.get(&reader).map(|inbox| inbox.address);
            let slot = commons.index(writer) % slots;
            theirs.unwrap_or(gpu.own.address()) + slot as u64 * layout.bytes
        };
        let health = PinnedRange::new(context, &commons.memory, 0..commons.health_bytes)?;
        let context = Some(context);
        let mut mesh = Joined {
            bootstrap,
            site,
            commons,
            context,
            layout,
            traits,
        }
        .into_mesh(has_p2p, link)?;
        mesh.health.1 = health.address;
        mesh._memory = Box::new((Lease::new(commons, gpu), health));
        Ok(mesh)
    }
}
