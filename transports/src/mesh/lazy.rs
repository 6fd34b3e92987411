//! Links that the first call to use their peer opens, and that cost nothing before: network links,
//! and a GPU's `host` links to other processes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaContext;

use crate::Error;
use crate::link::{RemoteState, Route};
use crate::memory::cuda::{DeviceMemory, PinnedRange};
use crate::memory::host::HostMemory;
use crate::net::Proxy;

/// What a rank's two links with one peer will be made of.
pub(super) enum Backing {
    /// These parts of shared memory: the inbox, and the outbox.
    Shared(Arc<HostMemory>, [Range<u64>; 2]),
    Network(Arc<Proxy>),
}

/// A rank's two links with one peer, as its kernels see them.
pub(super) struct Opened {
    pub(super) route: Route,
    /// The base addresses of the FIFOs.
    pub(super) fifos: Route,
    /// The address of each block's [`RemoteState`], or 0 unless it is a network link.
    pub(super) states: u64,
    /// How much of the links' memory counts as this rank's.
    bytes: u64,
    _pins: Vec<PinnedRange>,
    /// Owns the states.
    _memory: Box<dyn Send + Sync>,
}

/// The lazy links of one rank.
#[derive(Default)]
pub(super) struct LazyLinks {
    context: Option<Arc<CudaContext>>,
    links: BTreeMap<usize, (Backing, OnceLock<Opened>)>,
}

impl LazyLinks {
    /// The links of a rank on the GPU of `context`, or on a CPU.
    pub(super) fn new(
        context: Option<&Arc<CudaContext>>,
        sources: impl Iterator<Item = (usize, Backing)>,
    ) -> Self {
        let unopened = |(peer, source)| (peer, (source, OnceLock::new()));
        Self {
            context: context.cloned(),
            links: sources.map(unopened).collect(),
        }
    }

    /// How many peers have lazy links, open or not.
    pub(super) fn peers(&self) -> usize {
        self.links.len()
    }

    pub(super) fn has(&self, peer: usize) -> bool {
        self.links.contains_key(&peer)
    }

    pub(super) fn opened(&self, peer: usize) -> Option<&Opened> {
        self.links.get(&peer)?.1.get()
    }

    /// The memory of the open links.
    pub(super) fn bytes(&self) -> u64 {
        let opened = self.links.values().filter_map(|(_, opened)| opened.get());
        opened.map(|opened| opened.bytes).sum()
    }

    /// Opens the links with `peer`, and waits neither for the peer nor for a kernel.
    pub(super) fn open(&self, peer: usize) -> Result<(), Error> {
        let Some((source, place)) = self.links.get(&peer).filter(|link| link.1.get().is_none())
        else {
            return Ok(());
        };
        let mut pins = Vec::new();
        let mut map = |memory: &Arc<HostMemory>, range: Range<u64>| {
            let Some(context) = &self.context else {
                return Ok::<_, Error>(memory.address + range.start);
            };
            let pin = PinnedRange::new(context, memory, range)?;
            let address = pin.address;
            pins.push(pin);
            Ok(address)
        };
        let length = |range: &Range<u64>| range.end - range.start;
        let (route, fifos, bytes, (states, _memory)) = match source {
            Backing::Shared(memory, [inbox, outbox]) => {
                let route = Route {
                    inbox: map(memory, inbox.clone())?,
                    outbox: map(memory, outbox.clone())?,
                };
                (route, route, length(inbox), (0, Box::new(()) as _))
            }
            Backing::Network(proxy) => {
                let buffers = proxy.open(peer)?;
                let host_bytes = length(&buffers.host());
                let (route, states) = buffers.open(map(&buffers.memory, 0..host_bytes)?);
                let gpu_bytes = buffers.gpu().as_ref().map_or(0, length);
                let state_bytes = size_of_val(&states[..]) as u64;
                (
                    route,
                    buffers.gpu_route().unwrap_or(route),
                    host_bytes + gpu_bytes + state_bytes,
                    self.store_states(states)?,
                )
            }
        };
        place.get_or_init(|| Opened {
            route,
            fifos,
            states,
            bytes,
            _pins: pins,
            _memory,
        });
        Ok(())
    }

    /// Puts `states` into the rank's own memory, and gives their address and their owner.
    fn store_states(
        &self,
        mut states: Vec<RemoteState>,
    ) -> Result<(u64, Box<dyn Send + Sync>), Error> {
        let Some(context) = &self.context else {
            return Ok((states.as_mut_ptr() as u64, Box::new(states)));
        };
        let memory = DeviceMemory::holding(context, bytemuck::cast_slice(&states))?;
        Ok((memory.address(), Box::new(memory)))
    }
}
