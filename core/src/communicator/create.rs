//! The constructors. `init` makes the components, and they are put together here.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::bootstrap::{Bootstrap, Interrupt};

use super::{CallStats, Communicator};
use crate::health::CallRecorder;
use crate::init::{self, Components, local};
use crate::{Error, Settings, UniqueId};

impl Communicator {
    /// Makes one rank for each context. Ranks share a GPU by repeating its context.
    pub fn on_gpus(contexts: &[Arc<CudaContext>], settings: &Settings) -> Result<Vec<Self>, Error> {
        let ranks = local::on_gpus(contexts, u32::MAX, settings)?;
        Ok(ranks.into_iter().map(Self::new).collect())
    }

    /// Makes ranks that work on CPU memory, each on a thread of its own.
    ///
    /// They run the same plans over the same kind of links as GPUs do, for machines without one.
    pub fn on_host(ranks: usize, settings: &Settings) -> Result<Vec<Self>, Error> {
        let ranks = local::on_cpu(ranks, settings)?;
        Ok(ranks.into_iter().map(Self::new).collect())
    }

    /// Makes one rank, on the GPU of `context`, and waits for all others.
    ///
    /// All ranks fail if any fails to start, or if they differ in version, in schedules or in a
    /// setting for which no value suits all. If all are threads of one process, the result is
    /// that of [`Self::on_gpus`].
    pub fn join_gpu(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        context: &Arc<CudaContext>,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let gpu = Some((context, u32::MAX));
        Self::join_unless(id, rank, ranks, gpu, settings, Interrupt::default())
    }

    /// As [`Self::join_gpu`] with a context and an SM budget, or [`Self::join_host`] with no `gpu`.
    /// Raising `interrupt` ends its waits.
    #[doc(hidden)]
    pub fn join_unless(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        gpu: Option<(&Arc<CudaContext>, u32)>,
        settings: &Settings,
        interrupt: Interrupt,
    ) -> Result<Self, Error> {
        let bootstrap = id.rendezvous(rank, ranks, settings, interrupt)?;
        init::join(bootstrap, gpu, settings).map(Self::new)
    }

    /// As [`Self::join_gpu`], for a rank that works on CPU memory.
    pub fn join_host(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        settings: &Settings,
    ) -> Result<Self, Error> {
        Self::join_unless(id, rank, ranks, None, settings, Interrupt::default())
    }

    /// For benchmarks: as [`Self::join_host`], for a rank that is past the rendezvous.
    #[doc(hidden)]
    pub fn on_bootstrap(bootstrap: Bootstrap, settings: &Settings) -> Result<Self, Error> {
        init::join(bootstrap, None, settings).map(Self::new)
    }

    pub(super) fn new(components: Components) -> Self {
        let (rank, shared) = (components.rank, components.shared);
        let ranks = shared.resources.transport.mesh.ranks();
        Self {
            rank,
            backend: ManuallyDrop::new(components.backend),
            launches: Default::default(),
            recorder: CallRecorder::new(rank, ranks),
            queues: Default::default(),
            allows_direct_access: true,
            stats: CallStats::new(rank, ranks, shared.selector.settings.name.as_deref()),
            released_ranks: shared.resources.transport.mesh.local_ranks(),
            interrupt: Arc::default(),
            selector: shared.selector,
            monitor: shared.resources.monitor.clone(),
            resources: shared.resources,
            listener: components.listener,
        }
    }
}
