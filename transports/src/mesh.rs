//! All links among the ranks of one process.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::cuda::{self, DeviceMemory, PinnedMemory};
use crate::host::HostMemory;
use crate::link::{BlockState, Lane, LinkLayout, Route};
use crate::{DeviceStruct, Error, Health, p2p};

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
        let layout = &self.layout;
        let states = self.route(rank, rank).inbox + layout.states;
        // SAFETY: the layout has this many states there, and only the rank's own calls touch them.
        unsafe {
            edit(
                context,
                states,
                layout.block_count,
                |state: &mut BlockState| {
                    state.ticks += by;
                    state.ll_slices += by;
                    state.meetings += by;
                },
            )
        }?;
        (0..self.ranks()).try_for_each(|peer| {
            let lanes = self.route(rank, peer).inbox + layout.lanes;
            // SAFETY: the layout has this many lanes there, and all ranks are idle.
            unsafe {
                edit(context, lanes, layout.lane_count, |lane: &mut Lane| {
                    let Lane {
                        sent,
                        offers_taken,
                        received,
                        offers_made,
                        emptied,
                        filled,
                        ..
                    } = lane;
                    for counter in [sent, offers_taken, received, offers_made, emptied, filled] {
                        *counter += by;
                    }
                })
            }
        })
    }

    /// The abort flag and the ranks' reports.
    pub fn health(&self) -> Health<'_> {
        // SAFETY: both constructors allocate this much, and `self` owns it.
        unsafe { Health::at(self.health, self.ranks()) }
    }
}

/// Changes `count` values in a link, which is in GPU memory if there is a `context`.
///
/// # Safety
///
/// The values must be at `address`, and nothing else may touch them meanwhile.
unsafe fn edit<T: DeviceStruct + Default>(
    context: Option<&CudaContext>,
    address: u64,
    count: u32,
    change: impl FnMut(&mut T),
) -> Result<(), Error> {
    let mut values = vec![T::default(); count as usize];
    let bytes = size_of_val(&values[..]);
    // SAFETY: both ranges are `bytes` long.
    let copy = |to: u64, from: u64| unsafe {
        match context {
            Some(context) => return cuda::copy(context, to, from, bytes),
            None => (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes),
        }
        Ok(())
    };
    copy(values.as_mut_ptr() as u64, address)?;
    values.iter_mut().for_each(change);
    copy(address, values.as_ptr() as u64)
}
