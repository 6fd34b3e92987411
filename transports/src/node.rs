//! Links between ranks that have a process each.
//!
//! The ranks of one host map one stretch of shared memory. It holds the [`Health`], a count of the
//! ranks that have GPU memory of their peers mapped, and a place for every link between them. A
//! place costs nothing unless its link is a `host` link.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;

use crate::bootstrap::{Bootstrap, Port};
use crate::cuda::{DeviceMemory, Registration};
use crate::host::{HostMemory, PAGE};
use crate::link::{LinkLayout, Route};
use crate::mesh::{self, P2P_DISABLED, Traits};
use crate::network::{Images, Proxy, Tcp};
use crate::{Error, Health, LinkKind, Mesh, Paths, Site, ipc, lock};

#[derive(Clone)]
struct Commons {
    memory: Arc<HostMemory>,
    ranks: usize,
    /// The ranks on this host, in order.
    near: Vec<usize>,
    health_bytes: u64,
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
        let bytes = health_bytes + near.len().pow(2) as u64 * link_bytes;
        let commons = Self {
            memory: Arc::new(HostMemory::shared(
                bootstrap,
                site.leader(rank),
                bytes as usize,
            )?),
            ranks,
            near,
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
        let index = |rank| self.near.partition_point(|&other| other < rank);
        let place = index(reader) * self.near.len() + index(writer);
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

/// One rank's network links.
#[derive(Default)]
struct Remotes {
    routes: BTreeMap<usize, Route>,
    _proxy: Option<Proxy>,
    _pinned: Vec<Registration>,
}

impl Remotes {
    /// Connects the pairs whose `kind` is `tcp`, and notes all pairs' kinds in `traits`.
    fn connect(
        (bootstrap, site, commons): (&Bootstrap, &Site, &Commons),
        context: Option<&Arc<CudaContext>>,
        layout: LinkLayout,
        kind: impl Fn(usize, usize) -> LinkKind,
        traits: &mut Traits,
    ) -> Result<Self, Error> {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let kinds: Vec<_> = mesh::pairs(ranks).map(|(a, b)| kind(a, b)).collect();
        let count = kinds.iter().filter(|&&kind| kind == LinkKind::Tcp).count();
        if count == 0 {
            return Ok(Self::default());
        }
        let port = Port::open(bootstrap, site.network.interfaces.as_deref())?;
        let notice = format!(
            "{count} of {} pairs of ranks use tcp links, rank {rank} over {}, so every call uses Simple",
            kinds.len(),
            port.interface()
        );
        let notices: Vec<_> = traits.detour.take().into_iter().chain([notice]).collect();
        (traits.kinds, traits.detour) = (kinds.into_iter().collect(), Some(notices.join("; ")));

        let is_remote = |&peer: &usize| peer != rank && kind(rank, peer) == LinkKind::Tcp;
        let peers: BTreeSet<_> = (0..ranks).filter(is_remote).collect();
        let (mut all, mut routes, mut pinned) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for &peer in &peers {
            let images = Images::new(layout, None)?;
            let mut start = images.memory.address;
            if let Some(context) = context {
                let pin = Registration::new(context, &images.memory, 0..images.host().end - start)?;
                start = pin.address;
                pinned.push(pin);
            }
            routes.insert(peer, images.open(start));
            all.insert(peer, images);
        }
        let tcp = Tcp::new(port.connect(peers)?, &all)?;
        let proxy = Proxy::start(tcp, all, commons.memory.clone(), bootstrap.seat())?;
        Ok(Self {
            routes,
            _proxy: Some(proxy),
            _pinned: pinned,
        })
    }

    /// All routes of `rank`, given the address of any other `link` from a writer to a reader.
    fn routes(&self, rank: usize, ranks: usize, link: impl Fn(usize, usize) -> u64) -> Vec<Route> {
        mesh::routes(rank..rank + 1, ranks, |writer, reader| {
            match (self.routes.get(&writer), self.routes.get(&reader)) {
                (Some(route), _) => route.inbox,
                (_, Some(route)) => route.outbox,
                _ => link(writer, reader),
            }
        })
    }
}

impl Mesh {
    /// The links of one CPU rank to the others of `bootstrap`. All must ask for the same.
    pub fn join_host(
        bootstrap: &Bootstrap,
        site: &Site,
        layout: LinkLayout,
    ) -> Result<Self, Error> {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let commons = Commons::open(bootstrap, site, &layout)?;
        let (mut traits, kind) = (Traits::of_cpus(false), |a, b| site.kind(a, b, false));
        let remotes =
            Remotes::connect((bootstrap, site, &commons), None, layout, kind, &mut traits)?;
        let start = commons.memory.address;
        let link = |writer, reader| start + commons.link(writer, reader).start;
        Ok(Self {
            layout,
            ranks,
            local_ranks: rank..rank + 1,
            routes: remotes.routes(rank, ranks, link),
            remote_peers: remotes.routes.keys().copied().collect(),
            traits,
            health: (start, start),
            _memory: Box::new((remotes, commons.memory)),
        })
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
        let (rank, ranks, p2p) = (bootstrap.rank(), bootstrap.ranks(), site.paths.p2p);
        let commons = Commons::open(bootstrap, site, &layout)?;
        let slots = if p2p { ranks } else { 1 };
        let inbox_bytes = slots * layout.bytes as usize;
        let gpu = match p2p {
            true => ipc::connect(bootstrap, site, context, inbox_bytes)?,
            false => ipc::Inboxes {
                theirs: BTreeMap::new(),
                own: DeviceMemory::zeroed(context, inbox_bytes)?,
                obstacles: (mesh::pairs(ranks).map(|pair| (pair, P2P_DISABLED.into()))).collect(),
                lines_are_atomic: true,
            },
        };
        // Pairs that may not have a `host` link get a `tcp` link below.
        let mut traits = Traits::of_gpus(ranks, &gpu.obstacles, Paths { p2p, host: true })?;
        traits.lines_are_atomic &= gpu.lines_are_atomic;
        traits.allows_direct &= site.near(rank).count() == ranks;
        let kind = |a: usize, b: usize| {
            site.kind(a, b, !gpu.obstacles.contains_key(&(a.min(b), a.max(b))))
        };
        let place = (bootstrap, site, &commons);
        let remotes = Remotes::connect(place, Some(context), layout, kind, &mut traits)?;

        let pin = |range| Registration::new(context, &commons.memory, range);
        let health = pin(0..commons.health_bytes)?;
        let mut pinned = BTreeMap::new();
        for peer in (0..ranks).filter(|&peer| peer != rank && kind(rank, peer) == LinkKind::Host) {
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
            routes: remotes.routes(rank, ranks, link),
            remote_peers: remotes.routes.keys().copied().collect(),
            traits,
            health: (commons.memory.address, health.address),
            _memory: Box::new((remotes, Lease::new(&commons, gpu), pinned, health)),
        })
    }
}
