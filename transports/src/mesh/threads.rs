//! Sets up links between ranks that share a process.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::capabilities::{Capabilities, P2P_DISABLED};
use super::inboxes::Inboxes;
use super::{Mesh, Transport};
use crate::Error;
use crate::health::Health;
use crate::link::{LinkKind, LinkLayout, Paths};
use crate::memory::cuda::PinnedMemory;
use crate::memory::host::HostMemory;
use crate::memory::p2p;
use crate::memory::releasable::Releasable;
use crate::topology::{Topology, pairs};

impl Transport {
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
        let on_host: BTreeMap<_, _> = on_host.collect();
        let mut capabilities = Capabilities::of_gpus(ranks, &on_host, paths)?;
        capabilities.lines_are_atomic &= p2p::lines_are_atomic(contexts) && topology.suits_ll128();

        let slots = if paths.p2p { ranks } else { 1 };
        let allocate = |(reader, context): (usize, _)| {
            let has_p2p = |&it: &usize| !on_host.contains_key(&(it.min(reader), it.max(reader)));
            let writers = (0..ranks)
                .filter(has_p2p)
                .map(|it| contexts[it].cu_device());
            Releasable::zeroed(context, slots * bytes, writers.collect())
        };
        let inboxes = contexts.iter().enumerate().map(allocate);
        let inboxes = inboxes.collect::<Result<Vec<_>, _>>()?;
        let mut pinned = BTreeMap::new();
        for (writer, reader) in on_host.keys().flat_map(|&(a, b)| [(a, b), (b, a)]) {
            let link = PinnedMemory::zeroed(&contexts[reader], bytes)?;
            pinned.insert((writer, reader), link);
        }
        let health = Health::on_gpus(&contexts[0], ranks)?;
        let link = |writer, reader| match pinned.get(&(writer, reader)) {
            Some(link) => link.address,
            None => inboxes[reader].address() + (writer % slots * bytes) as u64,
        };
        let kind = move |a: usize, b: usize| match on_host.contains_key(&(a.min(b), a.max(b))) {
            true => LinkKind::Host,
            false => LinkKind::P2p,
        };
        let mut mesh = Mesh::new(layout, 0..ranks, ranks, capabilities, kind, link);
        mesh.inboxes = Inboxes::new(inboxes, BTreeMap::new()).into();
        mesh._memory = Box::new(pinned);
        Ok(Self {
            proxy: None,
            mesh,
            health,
        })
    }

    /// Links for CPU ranks, in host memory.
    pub fn on_cpus(ranks: usize, layout: LinkLayout) -> Result<Self, Error> {
        let inboxes = (0..ranks)
            .map(|_| HostMemory::zeroed(ranks * layout.bytes as usize))
            .collect::<Result<Vec<_>, _>>()?;
        let link = |writer, reader: usize| inboxes[reader].address + writer as u64 * layout.bytes;
        let (health, kind) = (Health::on_cpus(ranks)?, |_, _| LinkKind::Host);
        let capabilities = Capabilities::of_cpus(true);
        let mut mesh = Mesh::new(layout, 0..ranks, ranks, capabilities, kind, link);
        mesh._memory = Box::new(inboxes);
        Ok(Self {
            proxy: None,
            mesh,
            health,
        })
    }
}
