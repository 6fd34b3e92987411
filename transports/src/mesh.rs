//! All links among the ranks of one process.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::cuda::{self, DeviceMemory, PinnedMemory};
use crate::host::HostMemory;
use crate::link::{BlockState, LinkLayout, Route};
use crate::{Error, Health, p2p};

/// What a link is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// GPU memory, on the same GPU or through peer access.
    P2p,
    /// CPU memory.
    Host,
}

impl LinkKind {
    /// Its name in headers and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::P2p => "p2p",
            Self::Host => "host",
        }
    }
}

/// A link for each ordered pair of ranks. It must outlive every kernel that uses one.
pub struct Mesh {
    kind: LinkKind,
    layout: LinkLayout,
    /// For each rank, where the links that it reads begin, in order of writer.
    inboxes: Vec<u64>,
    health: u64,
    _memory: Box<dyn Send + Sync>,
}

impl Mesh {
    /// Links in GPU memory, for one rank in each of `contexts`, which must not be empty.
    pub fn p2p(contexts: &[Arc<CudaContext>], layout: LinkLayout) -> Result<Self, Error> {
        p2p::enable_peer_access(contexts)?;
        let bytes = contexts.len() * layout.bytes as usize;
        let inboxes = (contexts.iter())
            .map(|context| DeviceMemory::zeroed(context, bytes))
            .collect::<Result<Vec<_>, _>>()?;
        let health = PinnedMemory::zeroed(&contexts[0], Health::bytes(contexts.len()))?;
        Ok(Self {
            kind: LinkKind::P2p,
            layout,
            inboxes: inboxes.iter().map(DeviceMemory::address).collect(),
            health: health.address,
            _memory: Box::new((inboxes, health)),
        })
    }

    /// Links in CPU memory.
    pub fn host(ranks: usize, layout: LinkLayout) -> Result<Self, Error> {
        let inboxes = (0..ranks)
            .map(|_| HostMemory::zeroed(ranks * layout.bytes as usize))
            .collect::<Result<Vec<_>, _>>()?;
        let health = HostMemory::zeroed(Health::bytes(ranks))?;
        Ok(Self {
            kind: LinkKind::Host,
            layout,
            inboxes: inboxes.iter().map(|memory| memory.address).collect(),
            health: health.address,
            _memory: Box::new((inboxes, health)),
        })
    }

    /// What its links are made of.
    pub fn kind(&self) -> LinkKind {
        self.kind
    }

    /// How many ranks it joins.
    pub fn ranks(&self) -> usize {
        self.inboxes.len()
    }

    /// The layout of each link.
    pub fn layout(&self) -> &LinkLayout {
        &self.layout
    }

    /// The links between `rank` and `peer`, as `rank` sees them.
    pub fn route(&self, rank: usize, peer: usize) -> Route {
        Route {
            inbox: self.inboxes[rank] + peer as u64 * self.layout.bytes,
            outbox: self.inboxes[peer] + rank as u64 * self.layout.bytes,
        }
    }

    /// For tests of wrap-around: moves an idle rank's counters on as if `by` more slices had passed.
    /// Links in GPU memory need the rank's `context`.
    pub fn advance_counters(
        &self,
        rank: usize,
        context: Option<&CudaContext>,
        by: u64,
    ) -> Result<(), Error> {
        let mut states = vec![BlockState::default(); self.layout.block_count as usize];
        let (home, bytes) = (
            self.route(rank, rank).inbox + self.layout.states,
            size_of_val(&states[..]),
        );
        // SAFETY: both ranges are `bytes` long, and only the rank's own calls touch its states.
        let copy = |to: u64, from: u64| unsafe {
            match context {
                Some(context) => return cuda::copy(context, to, from, bytes),
                None => (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes),
            }
            Ok(())
        };
        copy(states.as_mut_ptr() as u64, home)?;
        for state in &mut states {
            state.ticks += by;
            state.ll_slices += by;
        }
        copy(home, states.as_ptr() as u64)
    }

    /// The abort flag and the ranks' reports.
    pub fn health(&self) -> Health<'_> {
        // SAFETY: both constructors allocate this much, and `self` owns it.
        unsafe { Health::at(self.health, self.ranks()) }
    }
}
