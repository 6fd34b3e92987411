//! All links of the ranks in this process.

mod lazy;
mod processes;
mod skip;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::link::{LinkLayout, Route};
use crate::memory::cuda::{DeviceMemory, PinnedMemory};
use crate::memory::host::HostMemory;
use crate::memory::p2p;
use crate::mesh::lazy::Late;
use crate::net::Proxy;
use crate::topology::Topology;
use crate::{CallLog, Error, Health};

/// What a link is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    /// GPU memory, on the same GPU or through peer access.
    P2p,
    /// CPU memory.
    Host,
    /// CPU memory at both ends, with a TCP connection between.
    Tcp,
    /// Memory at both ends, with RoCE or InfiniBand between.
    Verbs,
    /// Memory at both ends, with the network of an NCCL plugin between.
    Plugin,
}

impl LinkKind {
    /// Its name in headers and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::P2p => "p2p",
            Self::Host => "host",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Plugin => "plugin",
        }
    }

    /// Whether a proxy carries its writes.
    pub(crate) fn is_network(self) -> bool {
        !matches!(self, Self::P2p | Self::Host)
    }
}

/// The kinds of link that the user allows.
#[derive(Clone, Copy, Debug)]
pub struct Paths {
    /// GPU memory, unless `NCCL_P2P_DISABLE` is set.
    pub p2p: bool,
    /// Host memory, unless `NCCL_SHM_DISABLE` is set.
    pub host: bool,
}

/// Why there is no `p2p` link if [`Paths::p2p`] is off.
pub(crate) const P2P_DISABLED: &str = "NCCL_P2P_DISABLE is set, or NCCL_P2P_LEVEL is LOC";

/// A link for each ordered pair of ranks, as the ranks of this process see them. Each pair may have
/// another kind. It must outlive every kernel that uses one.
pub struct Mesh {
    pub(crate) layout: LinkLayout,
    pub(crate) ranks: usize,
    pub(crate) local_ranks: Range<usize>,
    /// By local rank, then by peer. A rank's links with itself stand in for those in `late`.
    pub(crate) routes: Vec<Route>,
    /// Of the links between any two different ranks.
    pub(crate) kind: Box<dyn Fn(usize, usize) -> LinkKind + Send + Sync>,
    pub(crate) proxy: Option<Arc<Proxy>>,
    pub(crate) late: Late,
    pub(crate) traits: Traits,
    /// Where the host sees the [`Health`], and where kernels do.
    pub(crate) health: (u64, u64),
    pub(crate) ledger: CallLog,
    pub(crate) _memory: Box<dyn Send + Sync>,
}

/// What holds for a mesh as a whole. All its ranks find the same.
pub(crate) struct Traits {
    pub(crate) kinds: BTreeSet<LinkKind>,
    /// Why some ranks have a slower kind of link than the user may expect.
    pub(crate) detour: Option<String>,
    pub(crate) lines_are_atomic: bool,
    pub(crate) allows_direct: bool,
}

impl Traits {
    /// For CPU ranks, whose executor orders a line's words itself.
    pub(crate) fn of_cpus(allows_direct: bool) -> Self {
        Self {
            kinds: [LinkKind::Host].into(),
            detour: None,
            lines_are_atomic: true,
            allows_direct,
        }
    }

    /// For GPU ranks, of which the pairs in `on_host` have no `p2p` link, each for its reason.
    pub(crate) fn of_gpus(
        ranks: usize,
        on_host: &BTreeMap<(usize, usize), String>,
        paths: Paths,
    ) -> Result<Self, Error> {
        let pairs = ranks * (ranks - 1) / 2;
        let mut traits = Self {
            kinds: BTreeSet::new(),
            detour: None,
            lines_are_atomic: on_host.is_empty(),
            allows_direct: on_host.is_empty(),
        };
        if on_host.len() < pairs.max(1) {
            traits.kinds.insert(LinkKind::P2p);
        }
        if let Some(((a, b), why)) = on_host.first_key_value() {
            let why = format!("ranks {a} and {b}: {why}");
            if !paths.host {
                return Err(Error::NeedsNetwork(format!(
                    "there is no p2p link ({why}), NCCL_SHM_DISABLE forbids a host link"
                )));
            }
            traits.kinds.insert(LinkKind::Host);
            let count = on_host.len();
            traits.detour = (paths.p2p).then(|| {
                format!("{count} of {pairs} pairs of ranks have no p2p link, such as {why}")
            });
        }
        Ok(traits)
    }
}

/// Each pair of different ranks, the lower first.
pub(crate) fn pairs(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks).flat_map(move |a| (a + 1..ranks).map(move |b| (a, b)))
}

/// The routes of `local` ranks, given the address of the link from a writer to a reader.
pub(crate) fn routes(
    local: Range<usize>,
    ranks: usize,
    link: impl Fn(usize, usize) -> u64,
) -> Vec<Route> {
    let ends = local.flat_map(|rank| (0..ranks).map(move |peer| (rank, peer)));
    ends.map(|(rank, peer)| Route {
        inbox: link(peer, rank),
        outbox: link(rank, peer),
    })
    .collect()
}

impl Mesh {
    /// Links for one rank in each of `contexts`, which must not be empty. They are in GPU memory
    /// where peer access allows it, and else in pinned host memory.
    pub fn on_gpus(
        contexts: &[Arc<CudaContext>],
        layout: LinkLayout,
        paths: Paths,
        topology: &Topology,
    ) -> Result<Self, Error> {
        let (ranks, bytes) = (contexts.len(), layout.bytes as usize);
        // Without host links, a path beyond the default level is the only one.
        let heeds_level = paths.host || topology.p2p_level.is_some();
        let obstacle = |(a, b): (usize, usize)| match paths.p2p {
            true => (topology.p2p_obstacle(a, b).filter(|_| heeds_level))
                .or_else(|| p2p::enable_peer_access(&contexts[a], &contexts[b]).err()),
            false => Some(P2P_DISABLED.into()),
        };
        let on_host = pairs(ranks).filter_map(|pair| Some((pair, obstacle(pair)?)));
        let on_host = on_host.collect();
        let mut traits = Traits::of_gpus(ranks, &on_host, paths)?;
        traits.lines_are_atomic &= p2p::lines_are_atomic(contexts) && topology.suits_ll128();

        let slots = if paths.p2p { ranks } else { 1 };
        let inboxes = (contexts.iter())
            .map(|context| DeviceMemory::zeroed(context, slots * bytes))
            .collect::<Result<Vec<_>, _>>()?;
        let mut pinned = BTreeMap::new();
        for (writer, reader) in on_host.keys().flat_map(|&(a, b)| [(a, b), (b, a)]) {
            let link = PinnedMemory::zeroed(&contexts[reader], bytes)?;
            pinned.insert((writer, reader), link);
        }
        let health = PinnedMemory::zeroed(&contexts[0], Health::bytes(ranks))?;
        let link = |writer, reader| match pinned.get(&(writer, reader)) {
            Some(link) => link.address,
            None => inboxes[reader].address() + (writer % slots * bytes) as u64,
        };
        Ok(Self {
            layout,
            ranks,
            local_ranks: 0..ranks,
            routes: routes(0..ranks, ranks, link),
            kind: Box::new(
                move |a, b| match on_host.contains_key(&(a.min(b), a.max(b))) {
                    true => LinkKind::Host,
                    false => LinkKind::P2p,
                },
            ),
            proxy: None,
            late: Late::default(),
            traits,
            health: (health.address, health.address),
            ledger: CallLog::private(ranks)?,
            _memory: Box::new((inboxes, pinned, health)),
        })
    }

    /// Links in CPU memory.
    pub fn on_cpus(ranks: usize, layout: LinkLayout) -> Result<Self, Error> {
        let inboxes = (0..ranks)
            .map(|_| HostMemory::zeroed(ranks * layout.bytes as usize))
            .collect::<Result<Vec<_>, _>>()?;
        let health = HostMemory::zeroed(Health::bytes(ranks))?;
        let link = |writer, reader: usize| inboxes[reader].address + writer as u64 * layout.bytes;
        Ok(Self {
            layout,
            ranks,
            local_ranks: 0..ranks,
            routes: routes(0..ranks, ranks, link),
            kind: Box::new(|_, _| LinkKind::Host),
            proxy: None,
            late: Late::default(),
            traits: Traits::of_cpus(true),
            health: (health.address, health.address),
            ledger: CallLog::private(ranks)?,
            _memory: Box::new((inboxes, health)),
        })
    }

    /// The names of the kinds of link between its ranks.
    pub fn kinds(&self) -> Vec<&'static str> {
        self.traits.kinds.iter().map(|kind| kind.name()).collect()
    }

    /// Whether any two of its ranks have a network link.
    pub fn has_network(&self) -> bool {
        self.traits.kinds.iter().any(|kind| kind.is_network())
    }

    /// The kind of the links between any two different ranks. All ranks get the same answer.
    pub fn kind(&self, a: usize, b: usize) -> LinkKind {
        (self.kind)(a, b)
    }

    /// Whether the local ranks' links with `peer` are network links.
    pub fn is_remote(&self, peer: usize) -> bool {
        self.late.has(peer) && self.kind(self.local_ranks.start, peer).is_network()
    }

    /// The devices, or the interface, of any rank's network links.
    pub fn network_devices(&self, rank: usize) -> &[String] {
        (self.proxy.as_ref()).map_or(&[], |proxy| &proxy.devices[rank])
    }

    /// Makes the local ranks' links with `peers` usable.
    ///
    /// It waits neither for a peer nor for a kernel, and may be called while a graph is captured.
    pub fn open(&self, peers: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        peers.into_iter().try_for_each(|peer| self.late.open(peer))
    }

    /// Says that a call is coming, so that a sleeping proxy does not delay it.
    pub fn wake_proxy(&self) {
        self.proxy.iter().for_each(|proxy| proxy.wake());
    }

    /// Ends the network links in about a second at most, with no CUDA call, for a process that exits.
    pub fn close_network(&self) {
        self.proxy.iter().for_each(|proxy| proxy.leave(true));
    }

    /// The memory of a local rank's links, as far as they are open.
    pub fn bytes(&self) -> u64 {
        (self.ranks - self.late.peers()) as u64 * self.layout.bytes + self.late.bytes()
    }

    /// Why GPUs have no `p2p` link although the settings allow one, and why hosts have no better
    /// network, if there is anything to say.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.traits.detour.as_deref()
    }

    /// Whether a warp's 128-byte store crosses every link in one piece.
    pub fn lines_are_atomic(&self) -> bool {
        self.traits.lines_are_atomic
    }

    /// Whether ranks may touch each other's buffers: they are threads of one process, or all their
    /// links are `p2p`.
    pub fn allows_direct(&self) -> bool {
        self.traits.allows_direct
    }

    /// How many ranks it joins.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The ranks that it has routes for.
    pub fn local_ranks(&self) -> Range<usize> {
        self.local_ranks.clone()
    }

    /// The layout of each link.
    pub fn layout(&self) -> &LinkLayout {
        &self.layout
    }

    /// The links between the local `rank` and `peer`, as `rank` sees them. Until they are
    /// [open](Self::open), those with itself stand in.
    pub fn route(&self, rank: usize, peer: usize) -> Route {
        match self.late.opened(peer) {
            Some(opened) => opened.route,
            None => self.routes[(rank - self.local_ranks.start) * self.ranks + peer],
        }
    }

    /// What the offsets of their Simple FIFOs count from. A network link's can lie apart from the
    /// rest, in GPU memory.
    pub fn fifo_route(&self, rank: usize, peer: usize) -> Route {
        (self.late.opened(peer)).map_or_else(|| self.route(rank, peer), |opened| opened.fifos)
    }

    /// Where this host's ranks compare their calls.
    pub fn ledger(&self) -> &CallLog {
        &self.ledger
    }

    /// The abort flag and the ranks' reports.
    pub fn health(&self) -> Health<'_> {
        // SAFETY: every constructor allocates this much, and `self` owns it.
        unsafe { Health::at(self.health.0, self.health.1, self.ranks) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traits(ranks: usize, on_host: &[(usize, usize)], paths: Paths) -> Result<Traits, Error> {
        let on_host = on_host.iter().map(|&pair| (pair, "no bridge".to_owned()));
        Traits::of_gpus(ranks, &on_host.collect(), paths)
    }

    #[test]
    fn one_host_link_rules_out_whole_lines_and_direct_access() {
        let (p2p, host) = (true, true);
        for ranks in [1, 3] {
            let whole = traits(ranks, &[], Paths { p2p, host }).unwrap();
            assert_eq!(whole.kinds, [LinkKind::P2p].into());
            assert!(whole.lines_are_atomic && whole.allows_direct && whole.detour.is_none());
        }
        let mixed = traits(3, &[(0, 2)], Paths { p2p, host }).unwrap();
        assert_eq!(mixed.kinds, [LinkKind::P2p, LinkKind::Host].into());
        assert!(!mixed.lines_are_atomic && !mixed.allows_direct);
        let detour = mixed.detour.unwrap();
        assert!(detour.contains("ranks 0 and 2: no bridge"), "{detour}");
    }

    #[test]
    fn host_links_that_were_asked_for_are_no_detour_and_forbidden_ones_an_error() {
        let paths = |host| Paths { p2p: false, host };
        let asked = traits(2, &[(0, 1)], paths(true)).unwrap();
        assert_eq!((asked.kinds, asked.detour), ([LinkKind::Host].into(), None));
        let refused = traits(2, &[(0, 1)], paths(false)).err().unwrap();
        assert!(refused.to_string().contains("NCCL_SHM_DISABLE"));
    }
}
