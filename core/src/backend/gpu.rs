//! A rank on a GPU: loads what a call needs, and launches it in order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};
use oxccl_kernels::cuda::{Compiler, General, KernelKey, Modules, Runner, Specialised, Stream};
use oxccl_kernels::{Buffers, Operator, Prepared, Queues, Track};
use oxccl_transports::cuda::Current;
use oxccl_transports::{Mesh, Reachability, idle};

use super::capture::capture_of;
use super::gpu_info::GpuInfo;
use super::launch_cache::CachedLaunch;
use super::local_ranks::LocalRanks;
use super::stream_order::StreamOrder;
use crate::selection::Selection;
use crate::timeouts::{ABORTED_KERNEL_WAIT, GPU_POLL};
use crate::{Error, Kernels, Settings};

pub(crate) struct GpuRank {
    local: Arc<LocalRanks>,
    rank: usize,
    context: Arc<CudaContext>,
    /// The oldest architecture of any rank.
    oldest_sm: u32,
    modules: Arc<Modules>,
    general: General,
    compiler: Compiler,
    timeout: Duration,
    pub(crate) kernels: Kernels,
    /// How many collectives the general kernel has served.
    pub(crate) general_calls: u64,
    order: StreamOrder,
    runner: Runner,
    pub(crate) reach: Reachability,
}

impl GpuRank {
    /// Starts the mesh's local ranks, one in each of `contexts`. `gpus` describes all ranks' GPUs.
    pub(crate) fn start(
        mesh: &Arc<Mesh>,
        contexts: &[Arc<CudaContext>],
        gpus: &[GpuInfo],
        sm_budget: u32,
        settings: &Settings,
    ) -> Result<Vec<Self>, Error> {
        let local = Arc::new(LocalRanks::new(contexts, mesh)?);
        let start = |(rank, context): (usize, &Arc<CudaContext>)| {
            let sm = gpus[rank].sm;
            let modules = Modules::of(context, sm)?;
            Ok(Self {
                local: local.clone(),
                rank,
                context: context.clone(),
                oldest_sm: gpus.iter().map(|gpu| gpu.sm).fold(sm, u32::min),
                general: modules.general(context, &settings.compiler())?,
                compiler: settings.compiler(),
                timeout: settings.timeout,
                modules,
                // Only a specialised kernel can trace.
                kernels: match settings.traces {
                    true => Kernels::Specialised,
                    false => settings.kernels,
                },
                general_calls: 0,
                order: StreamOrder::new(context)?,
                runner: Runner::new(context, mesh, rank, sm, sm_budget)?,
                reach: Reachability::in_process(context, contexts),
            })
        };
        mesh.local_ranks().zip(contexts).map(start).collect()
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Refuses `selection` unless all ranks' GPUs can run it.
    pub(crate) fn supports(&self, selection: &Selection, operator: Operator) -> Result<(), Error> {
        let needed = selection.candidate.plan().oldest_architecture(operator);
        match self.oldest_sm {
            sm if sm < needed => Err(Error::Unsupported(format!(
                "reducing 8-bit floats needs sm_{needed}, and a rank's GPU is sm_{sm}"
            ))),
            _ => Ok(()),
        }
    }

    /// Points `prepared` at the tables of `selection`, requests its specialised kernel, and connects
    /// its peers.
    pub(crate) fn load(
        &mut self,
        selection: &Selection,
        operator: Operator,
        prepared: &mut Prepared,
    ) -> Result<Option<Arc<Specialised>>, Error> {
        let (candidate, mesh) = (&selection.candidate, &self.local.mesh);
        self.local.tables(candidate, self.rank)?.attach(prepared);
        let network = mesh.has_network();
        let key = KernelKey::new(candidate.plan(), selection.cut.protocol, operator, network);
        let specialised = (self.kernels != Kernels::General)
            .then(|| (self.modules).specialised(&self.context, &self.compiler, key));
        mesh.open(candidate.plan().peers(self.rank))?;
        self.runner.follow(mesh, self.rank)?;
        Ok(specialised)
    }

    /// Launches a collective behind the rank's earlier calls, on its specialised kernel if that is
    /// loaded and on the general kernel if not.
    ///
    /// # Safety
    ///
    /// As for [`Runner::run`], and the stream must be alive.
    pub(crate) unsafe fn launch(
        &mut self,
        launch: &CachedLaunch,
        buffers: &Buffers,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        // SAFETY: the caller's promises. Both kernels take any launch of the plan and protocol.
        unsafe {
            let capture = capture_of(stream)?;
            let is_captured = capture.is_some();
            let specialised = (launch.specialised.as_ref()).and_then(|kernel| match self.kernels {
                Kernels::General => None,
                Kernels::Auto if !is_captured => kernel.poll(|| self.order.drains(stream)),
                _ => kernel.wait(),
            });
            self.general_calls += u64::from(specialised.is_none());
            let kernel = specialised.unwrap_or(self.general.schedule(launch.prepared.protocol()));
            let target = Stream {
                handle: stream,
                is_captured,
            };
            let (latest, _launching) = (self.local.latest_call(self.rank), idle::launching());
            self.order.in_order(latest.event(), (stream, capture), || {
                Ok(self.runner.run(kernel, &launch.prepared, buffers, target)?)
            })
        }
    }

    /// Launches a group on `stream`, behind what is on the `others` and ahead of what follows there.
    ///
    /// # Safety
    ///
    /// As for [`Runner::run_transfers`], and the streams must be alive.
    pub(crate) unsafe fn launch_transfers(
        &mut self,
        queues: &Queues,
        (stream, others): (sys::CUstream, &[sys::CUstream]),
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        let kernels = self.general.transfers(self.local.mesh.has_network());
        // SAFETY: the caller's promises.
        unsafe {
            let capture = capture_of(stream)?;
            let target = Stream {
                handle: stream,
                is_captured: capture.is_some(),
            };
            let (latest, _launching) = (self.local.latest_call(self.rank), idle::launching());
            self.order.in_order(latest.event(), (stream, capture), || {
                let place = (&*self.local.mesh, self.rank, self.timeout);
                Ok(self.runner.run_transfers(kernels, queues, place, target)?)
            })?;
            (others.iter()).try_for_each(|&other| self.order.join(stream, other))
        }
    }

    /// Makes `stream` wait for what is on the `others`.
    ///
    /// # Safety
    ///
    /// The streams must be alive.
    pub(crate) unsafe fn await_streams(
        &self,
        (stream, others): (sys::CUstream, &[sys::CUstream]),
    ) -> Result<(), Error> {
        others.iter().try_for_each(|&other| {
            let _current = Current::enter(&self.context)?;
            // SAFETY: the caller's promise.
            unsafe { self.order.join(other, stream) }
        })
    }

    /// The trace of the latest call that used the tables of `launch`.
    pub(crate) fn tracks(&self, launch: &CachedLaunch) -> Result<Vec<Track>, Error> {
        let tables = self.local.tables(&launch.candidate, self.rank)?;
        Ok(tables.tracks(&launch.prepared)?)
    }

    /// Waits for the calls of a local `rank`, also for those of graphs that have been launched.
    pub(crate) fn synchronize(&self, rank: usize) -> Result<(), Error> {
        Ok(self.local.latest_call(rank).wait()?)
    }

    /// Whether the rank's calls end within `limit`.
    pub(crate) fn is_idle_within(&self, limit: Duration) -> bool {
        let start = Instant::now();
        while self.local.latest_call(self.rank).is_pending() {
            if start.elapsed() >= limit {
                return false;
            }
            std::thread::sleep(GPU_POLL);
        }
        true
    }

    /// Tracks the graphs that are captured from now on. The driver then takes some microseconds
    /// longer to launch each.
    pub(crate) fn track_graphs(&mut self) {
        self.order.graphs.get_or_insert_default();
    }

    /// Whether a tracked graph with a call of the rank still exists.
    pub(crate) fn has_graphs(&self) -> bool {
        self.order.graphs.iter().any(|graphs| graphs.exist())
    }

    /// Waits for the rank's calls, and frees it. An abort may come from another thread than the one
    /// that launches graphs, so after one the rank lasts as long as tracked ones do.
    pub(crate) fn end(mut self) {
        let is_aborted = || self.local.mesh.health().is_aborted();
        while !is_aborted() && !self.is_idle_within(GPU_POLL) {}
        if is_aborted() {
            self.is_idle_within(ABORTED_KERNEL_WAIT);
            if let Some(graphs) = self.order.graphs.take() {
                graphs.drop_after(Box::new(self));
            }
        }
    }

    /// The GPU memory that the rank holds besides its links.
    pub(crate) fn bytes(&self) -> usize {
        self.runner.bytes() + self.local.table_bytes(self.rank)
    }
}
