//! One rank's handle on a group of ranks.

mod enqueue;
mod hooks;
pub(crate) mod memory;
mod split;
pub(crate) mod stats;
pub(crate) mod teardown;
pub(crate) mod trace;
mod transfers;
pub(crate) mod typed;
mod wishes;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::CudaContext;
use oxccl_kernels::Queues;
use oxccl_transports::Mesh;
use oxccl_transports::bootstrap::{Interrupt, ReconnectListener};
use oxccl_transports::topology::Topology;

use crate::backend::Backend;
use crate::backend::cpu::HostRank;
use crate::backend::gpu::GpuRank;
use crate::fabric::Fabric;
use crate::leave::Loan;
use crate::memo::Memo;
use crate::register::Register;
use crate::selection::Wishes;
use crate::tally::Tally;
use crate::world::{self, World};
use crate::{Error, Settings, lock, release};

/// One rank of a group that runs collectives together.
///
/// All ranks make the same collectives in the same order. A call only enqueues its work and
/// returns, so one thread can drive all ranks, or each can have its own. Ranks that share a GPU
/// need a non-blocking stream each.
///
/// A rank's calls and graphs run in the order they were launched, even on different streams.
///
/// A call that fails blocks its stream, so that nothing runs on its output. It is released by
/// [`Self::synchronize`], which gives the error, and by an abort, a shrink or a drop.
///
/// Nothing is freed until all ranks in this process have been dropped. That waits for their calls,
/// and their graphs must not be launched after it. While another communicator's call is running,
/// freeing is put off. Kernels stay loaded for as long as their context.
/// A process that ends without dropping its rank counts as killed, which aborts the calls that other
/// processes still run.
pub struct Communicator {
    rank: usize,
    /// Present until the rank is dropped.
    pub(crate) backend: Option<Backend>,
    memo: Memo,
    /// What the calls in `memo` ask for, and the calls that asked for something else.
    wishes: Wishes,
    other_memos: Vec<(Wishes, Memo)>,
    pub(crate) register: Register,
    queues: Queues,
    shares_buffers: bool,
    tally: Tally,
    /// Ends the split or shrink that the rank is in.
    pub(crate) interrupt: Arc<Mutex<Interrupt>>,
    pub(crate) world: Arc<World>,
    /// Where ranks in other processes call. After the world, which is in their tree until it ends.
    pub(crate) standby: Option<ReconnectListener>,
}

/// Ends a communicator's waits from any thread.
#[derive(Clone)]
pub struct AbortHandle(Loan, Arc<Mutex<Interrupt>>);

impl AbortHandle {
    /// Makes every call of every rank give up, now and later. Their outputs are undefined.
    /// It also ends a split or shrink that this handle's rank is in.
    pub fn abort(&self) {
        self.0.with(|inquiry| world::abort(&inquiry.mesh));
        lock(&self.1).raise();
    }
}

impl Communicator {
    /// Makes one rank for each context. Ranks share a GPU by repeating its context.
    pub fn on_gpus(contexts: &[Arc<CudaContext>], settings: &Settings) -> Result<Vec<Self>, Error> {
        Self::on_share_of_gpus(contexts, u32::MAX, settings)
    }

    pub(crate) fn on_share_of_gpus(
        contexts: &[Arc<CudaContext>],
        most_multiprocessors: u32,
        settings: &Settings,
    ) -> Result<Vec<Self>, Error> {
        World::check_size(contexts.len())?;
        let (world, ranks) = GpuRank::start_all(contexts, most_multiprocessors, settings)?;
        let ranks = ranks.into_iter().map(Backend::Gpu).enumerate();
        Ok(ranks
            .map(|(rank, backend)| Self::new(&world, rank, backend))
            .collect())
    }

    /// Makes ranks that work on CPU memory, each on a thread of its own.
    ///
    /// They run the same plans over the same kind of links as GPUs do, for machines without one.
    pub fn on_host(ranks: usize, settings: &Settings) -> Result<Vec<Self>, Error> {
        World::check_size(ranks)?;
        let world = World::new(
            &Topology::of_nodes(&vec![(); ranks]),
            Fabric::Host { network: false },
            settings,
            None,
            |layout| Mesh::on_cpus(ranks, layout),
        )?;
        let start = |rank| {
            Ok(Self::new(
                &world,
                rank,
                Backend::Host(HostRank::start(&world, rank)?),
            ))
        };
        (0..ranks).map(start).collect()
    }

    pub(crate) fn new(world: &Arc<World>, rank: usize, backend: Backend) -> Self {
        Self {
            rank,
            backend: Some(backend),
            memo: Memo::default(),
            wishes: Wishes::default(),
            other_memos: Vec::new(),
            register: Register::new(rank, world.mesh.ranks()),
            queues: Queues::default(),
            shares_buffers: true,
            tally: Tally::new(
                rank,
                world.mesh.ranks(),
                world.selector.settings.name.as_deref(),
            ),
            interrupt: Arc::default(),
            standby: None,
            world: world.clone(),
        }
    }

    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.world.mesh.ranks()
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.world.selector.settings
    }

    /// The kinds of link between the ranks, such as `p2p`.
    pub fn link_kinds(&self) -> Vec<&'static str> {
        self.world.mesh.kinds()
    }

    /// The devices, or the interface, of this rank's network links.
    #[doc(hidden)]
    pub fn network_devices(&self) -> &[String] {
        self.world.mesh.network_devices(self.rank)
    }

    /// Why some GPUs have no `p2p` links although the settings allow them, and why hosts have no
    /// better network, if there is anything to say.
    #[doc(hidden)]
    pub fn link_notice(&self) -> Option<&str> {
        self.world.mesh.fallback_reason()
    }

    pub(crate) fn gpu(&self) -> Option<&GpuRank> {
        match &self.backend {
            Some(Backend::Gpu(gpu)) => Some(gpu),
            _ => None,
        }
    }

    /// Waits for this rank's calls, also in graphs that have been launched, and gives [`Self::status`].
    ///
    /// After a failure it releases the calls of all ranks in this process, and waits for them. Only
    /// then are the buffers safe to free.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        release::during(&self.world.mesh, self.rank, || match &self.backend {
            Some(Backend::Gpu(gpu)) => gpu.synchronize(),
            Some(Backend::Host(host)) => host.synchronize(),
            None => Ok(()),
        })?;
        self.status().inspect_err(|_| {
            release::if_failed(&self.world.mesh);
            // A peer that has not yet seen the failure could still be writing to this rank's buffers.
            self.gpu().map(|gpu| gpu.settles_within(Duration::MAX));
        })
    }

    /// Lets failed calls end at once from now on, for a caller that asks for the status after every wait.
    #[doc(hidden)]
    pub fn release_failed_calls(&self) {
        release::for_good(&self.world.mesh);
    }

    /// Lets the caller destroy the streams of all calls so far, which it may do at any time.
    pub fn release_streams(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Whether a call of any rank has failed. It makes no CUDA call. Just after a failure it can
    /// take a second to find the rank at fault.
    ///
    /// A failed call does not end by itself, so ask this while waiting for a stream.
    pub fn status(&self) -> Result<(), Error> {
        self.world.status(self.rank)
    }

    /// A handle that can abort all ranks from another thread.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.world.lender.0.clone(), self.interrupt.clone())
    }

    /// How many direct calls so far ran staged, because some rank's buffers were out of its peers'
    /// reach, or were in place for a schedule that cannot be direct in place.
    pub fn staged_calls(&self) -> u64 {
        self.world
            .mesh
            .health()
            .vetoes(self.rank)
            .load(Ordering::Relaxed)
    }

    /// How many collectives so far ran on the general kernel, which is slower than their own. A
    /// captured call counts once.
    pub fn general_calls(&self) -> u64 {
        self.gpu().map_or(0, |gpu| gpu.general_calls)
    }

    /// The memory that this rank holds for links and tables. It does not grow with message size.
    #[doc(hidden)]
    pub fn memory_bytes(&self) -> usize {
        self.world.mesh.bytes() as usize + self.gpu().map_or(0, GpuRank::bytes)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        for line in (self.tally).summary(self.staged_calls(), self.general_calls()) {
            log::info!(target: "oxccl::init", "{line}");
        }
        release::if_failed(&self.world.mesh);
        if let Some(Backend::Gpu(gpu)) = self.backend.take() {
            self.world.keep(Box::new(gpu));
        }
    }
}
