//! Sets up links between ranks that have a process each.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::capabilities::{Capabilities, P2P_DISABLED};
use super::inboxes::Inboxes;
use super::lazy::{Backing, LazyLinks};
use super::site::Site;
use super::{Mesh, Transport, p2p};
use crate::bootstrap::Bootstrap;
use crate::health::{CallLog, Health};
use crate::link::{LinkKind, LinkLayout, Paths};
use crate::memory::cuda::PinnedRange;
use crate::memory::host::{HostMemory, PAGE};
use crate::memory::releasable::Releasable;
use crate::net::Proxy;
use crate::topology::Rails;
use crate::{Error, this_process};

/// The shared memory that the ranks of one node map. It holds the abort flag and the reports, a place
/// for every link between the ranks, and the call log. A place costs nothing unless its link is a `host` link.
#[derive(Clone)]
struct NodeMemory {
    memory: Arc<HostMemory>,
    /// The ranks on this node, in order.
    ranks: Vec<usize>,
    health: Health,
    health_bytes: u64,
    layout: LinkLayout,
}

impl NodeMemory {
    /// Maps the memory. From now on the loss of a rank aborts all.
    fn open(bootstrap: &Bootstrap, site: &Site, layout: LinkLayout) -> Result<Self, Error> {
        let (rank, all) = (bootstrap.rank(), bootstrap.ranks());
        let ranks: Vec<_> = site.on_node_of(rank).collect();
        let health_bytes = (Health::bytes(all) as u64).next_multiple_of(PAGE);
        let link_bytes = layout.bytes.next_multiple_of(PAGE);
        let log_offset = health_bytes + ranks.len().pow(2) as u64 * link_bytes;
        let bytes = (log_offset + CallLog::bytes(ranks.len(), all)) as usize;
        let memory = Arc::new(HostMemory::shared(bootstrap, ranks[0], bytes)?);
        // SAFETY: the memory is laid out so.
        let health = unsafe {
            let call_log = CallLog::within(memory.clone(), log_offset, ranks[..].into(), all);
            Health::within(&memory, call_log, all)
        };
        health.follow(bootstrap, ranks.clone());
        Ok(Self {
            memory,
            ranks,
            health,
            health_bytes,
            layout,
        })
    }

    /// A rank's place among those on this node.
    fn index(&self, rank: usize) -> usize {
        self.ranks.partition_point(|&other| other < rank)
    }

    fn link(&self, writer: usize, reader: usize) -> Range<u64> {
        let place = self.index(reader) * self.ranks.len() + self.index(writer);
        let link_bytes = self.layout.bytes.next_multiple_of(PAGE);
        let start = self.health_bytes + place as u64 * link_bytes;
        start..start + link_bytes
    }

    /// Agrees on a network if some pair needs one, and leaves the costly links to be opened lazily.
    /// `link` gives the address of any other link from a writer to a reader.
    fn connect(
        &self,
        bootstrap: &Bootstrap,
        site: &Site,
        context: Option<&Arc<CudaContext>>,
        mut capabilities: Capabilities,
        has_p2p: impl Fn(usize, usize) -> bool + Send + Sync + 'static,
        link: impl Fn(usize, usize) -> u64,
    ) -> Result<Transport, Error> {
        let (rank, ranks, layout) = (bootstrap.rank(), bootstrap.ranks(), self.layout);
        let topology = &site.topology;
        let (settings, pairs, site) = (&site.network, site.telling_pairs(), site.clone());
        let planned = move |a, b| site.kind(a, b, has_p2p(a, b));
        let health = self.health.clone();
        let start = || {
            let rails = Rails::of(&topology.nodes());
            let remote = move |peer| match rails.are_crossed_by(rank, peer) {
                true => layout.of_network().across_rails(),
                false => layout.of_network(),
            };
            Proxy::start(bootstrap, settings, context, remote, health).map(Arc::new)
        };
        let needs_network = pairs.iter().any(|&(a, b)| planned(a, b).is_network());
        let proxy = needs_network.then(start).transpose()?;
        let network = proxy.as_ref().map_or(LinkKind::Tcp, |it| it.kind());
        let kind = move |a, b| match planned(a, b) {
            planned if planned.is_network() => network,
            planned => planned,
        };
        if let Some(proxy) = &proxy {
            capabilities.kinds = pairs.iter().map(|&(a, b)| kind(a, b)).collect();
            let notices = capabilities.fallback_reason.take().into_iter();
            let notices: Vec<_> = notices.chain(proxy.notice.clone()).collect();
            capabilities.fallback_reason = Some(notices.join("; ")).filter(|all| !all.is_empty());
        }

        let source = |peer| match kind(rank, peer) {
            LinkKind::P2p => None,
            LinkKind::Host => context.map(|_| {
                let links = [self.link(peer, rank), self.link(rank, peer)];
                Backing::Shared(self.memory.clone(), links)
            }),
            _ => proxy.clone().map(Backing::Network),
        };
        let peers = (0..ranks).filter(|&peer| peer != rank);
        let lazy = LazyLinks::new(
            context,
            peers.filter_map(|peer| Some((peer, source(peer)?))),
        );
        let link = |writer, reader| match lazy.has(writer) || lazy.has(reader) {
            true => link(rank, rank),
            false => link(writer, reader),
        };
        let health = self.health.clone();
        let mut mesh = Mesh::new(layout, rank..rank + 1, ranks, capabilities, kind, link);
        mesh.lazy = lazy;
        mesh._memory = Box::new(self.memory.clone());
        Ok(Transport {
            proxy,
            mesh,
            health,
        })
    }
}

impl Transport {
    /// The links of one CPU rank to the others of `bootstrap`. All must ask for the same.
    pub fn join_cpu(bootstrap: &Bootstrap, site: &Site, layout: LinkLayout) -> Result<Self, Error> {
        let node = &NodeMemory::open(bootstrap, site, layout)?;
        let link = |writer, reader| node.memory.address + node.link(writer, reader).start;
        // CPU ranks map no buffers, so only threads of one process reach each other's.
        let processes = bootstrap.gather("to name its process", &this_process())?;
        let share_process = |(a, b): (usize, usize)| processes[a] == processes[b];
        let capabilities =
            Capabilities::of_cpus(site.needs_network() && site.local_pairs().all(share_process));
        node.connect(bootstrap, site, None, capabilities, |_, _| false, link)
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
        let node = &NodeMemory::open(bootstrap, site, layout)?;
        let slots = if p2p { node.ranks.len() } else { 1 };
        let inbox_bytes = slots * layout.bytes as usize;
        let local_pairs = site.local_pairs();
        let gpu = match p2p {
            true => p2p::connect(bootstrap, site, context, inbox_bytes)?,
            false => p2p::Connected {
                inboxes: Inboxes::new(
                    vec![Releasable::zeroed(context, inbox_bytes, Vec::new())?],
                    BTreeMap::new(),
                ),
                obstacles: local_pairs
                    .map(|pair| (pair, P2P_DISABLED.into()))
                    .collect(),
                lines_are_atomic: true,
            },
        };
        // Pairs that may not have a `host` link get a network link below.
        let mut capabilities =
            Capabilities::of_gpus(ranks, &gpu.obstacles, Paths { p2p, host: true })?;
        capabilities.lines_are_atomic &= gpu.lines_are_atomic && site.topology.suits_ll128();
        capabilities.allows_direct &= site.local_pairs().next().is_some() || ranks == 1;
        let obstacles: BTreeSet<_> = gpu.obstacles.keys().copied().collect();
        let has_p2p = move |a: usize, b: usize| !obstacles.contains(&(a.min(b), a.max(b)));
        let link = |writer, reader| {
            let theirs = gpu.inboxes.theirs.get(&reader).map(|inbox| inbox.address);
            let slot = node.index(writer) % slots;
            theirs.unwrap_or(gpu.inboxes.own[0].address()) + slot as u64 * layout.bytes
        };
        let health = PinnedRange::new(context, &node.memory, 0..node.health_bytes)?;
        let mut joined =
            node.connect(bootstrap, site, Some(context), capabilities, has_p2p, link)?;
        joined.health.map_for_gpu(health);
        joined.mesh.inboxes = gpu.inboxes.into();
        Ok(joined)
    }
}
