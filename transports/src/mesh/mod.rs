//! The routes between ranks, and what their links can do. `threads` and `processes` set them up.

mod capabilities;
mod inboxes;
mod lazy;
mod p2p;
mod processes;
mod site;
mod skip;
mod suspend;
mod threads;
mod transport;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

pub use capabilities::Capabilities;
use inboxes::Inboxes;
use lazy::LazyLinks;
pub use site::Site;
pub use skip::advance_counters;
pub use transport::Transport;

use crate::Error;

use crate::link::{LinkKind, LinkLayout, Route};

/// A link for each ordered pair of ranks, as the ranks of this process see them. Each pair may have
/// another kind. It must outlive every kernel that uses one.
pub struct Mesh {
    layout: LinkLayout,
    ranks: usize,
    local_ranks: Range<usize>,
    /// By local rank, then by peer. A rank's links with itself stand in for lazy ones.
    routes: Vec<Route>,
    /// Gives the kind of the links between two different ranks.
    kind: Box<dyn Fn(usize, usize) -> LinkKind + Send + Sync>,
    lazy: LazyLinks,
    capabilities: Capabilities,
    /// By local rank. They change only under the lock of `inboxes`.
    suspended: Vec<AtomicBool>,
    /// Owns the GPU memory of `routes`.
    inboxes: Mutex<Inboxes>,
    /// Owns their host memory.
    _memory: Box<dyn Send + Sync>,
}

impl Mesh {
    /// A mesh with no lazy links. `link` gives the address of the link from a writer to a reader,
    /// which lies in memory that the caller adds.
    fn new(
        layout: LinkLayout,
        local_ranks: Range<usize>,
        ranks: usize,
        capabilities: Capabilities,
        kind: impl Fn(usize, usize) -> LinkKind + Send + Sync + 'static,
        link: impl Fn(usize, usize) -> u64,
    ) -> Self {
        let ends = (local_ranks.clone()).flat_map(|rank| (0..ranks).map(move |peer| (rank, peer)));
        let routes = ends.map(|(rank, peer)| Route {
            inbox: link(peer, rank),
            outbox: link(rank, peer),
        });
        Self {
            layout,
            ranks,
            suspended: local_ranks.clone().map(|_| false.into()).collect(),
            inboxes: Mutex::default(),
            local_ranks,
            routes: routes.collect(),
            kind: Box::new(kind),
            lazy: LazyLinks::default(),
            capabilities,
            _memory: Box::new(()),
        }
    }

    /// The names of the kinds of link between its ranks.
    pub fn kinds(&self) -> Vec<&'static str> {
        let kinds = self.capabilities.kinds.iter();
        kinds.map(|kind| kind.name()).collect()
    }

    /// Whether any two of its ranks have a link of this kind.
    pub fn has(&self, kind: LinkKind) -> bool {
        self.capabilities.kinds.contains(&kind)
    }

    /// Whether any two of its ranks have a network link.
    pub fn has_network(&self) -> bool {
        self.capabilities.kinds.iter().any(|kind| kind.is_network())
    }

    /// The kind of the links between any two different ranks. All ranks get the same answer.
    pub fn kind(&self, a: usize, b: usize) -> LinkKind {
        (self.kind)(a, b)
    }

    /// Whether the local ranks' links with `peer` are network links.
    pub fn is_remote(&self, peer: usize) -> bool {
        self.lazy.has(peer) && self.kind(self.local_ranks.start, peer).is_network()
    }

    /// Makes the local ranks' links with `peers` usable.
    ///
    /// Opening waits neither for a peer nor for a kernel, and may be called while a graph is captured.
    pub fn open(&self, peers: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        peers.into_iter().try_for_each(|peer| self.lazy.open(peer))
    }

    /// The memory of a local rank's links, as far as they are open.
    pub fn bytes(&self) -> u64 {
        (self.ranks - self.lazy.peers()) as u64 * self.layout.bytes + self.lazy.bytes()
    }

    /// What holds for all its links together.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// How many ranks the mesh joins.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The ranks of this process, which the mesh has routes for.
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
        match self.lazy.opened(peer) {
            Some(opened) => opened.route,
            None => self.routes[(rank - self.local_ranks.start) * self.ranks + peer],
        }
    }

    /// The base addresses of those links' FIFOs. A network link can keep its FIFOs apart
    /// from the rest, in GPU memory.
    pub fn fifo_route(&self, rank: usize, peer: usize) -> Route {
        (self.lazy.opened(peer)).map_or_else(|| self.route(rank, peer), |opened| opened.fifos)
    }

    /// The address of the blocks' [`RemoteState`](crate::link::RemoteState)s for `peer`, or 0 unless it has an
    /// open network link.
    pub fn remote_states(&self, peer: usize) -> u64 {
        self.lazy.opened(peer).map_or(0, |opened| opened.states)
    }
}
