//! A rank on a GPU: loads what a call needs, and launches it in order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};
use oxccl_kernels::cuda::{
    Compiler, General, Kernel, KernelKey, KernelVariant, Modules, Runner, Specialised, Stream,
};
use oxccl_kernels::{CallList, Operator, Prepared, PreparedAllToAllV, Queues, Rows, Series, Track};
use oxccl_transports::cuda::{Current, capture_of};
use oxccl_transports::{Access, Reachability, Transport, idle};

use super::call_watch::CallWatch;
use super::gpu_info::GpuInfo;
use super::launch_cache::{CachedLaunch, ReadyCall};
use super::local_ranks::LocalRanks;
use super::peer_access::PeerAccess;
use super::shared_gpu::SharedGpu;
use super::stream_order::{StreamOrder, stream_key};
use crate::selection::Selection;
use crate::timeouts::{ABORTED_KERNEL_WAIT, GPU_POLL};
use crate::{DataType, Error, Kernels, Settings};

/// The most variants in a list's kernel, which takes as long to compile as all of theirs.
const LIST_VARIANTS: usize = 8;

/// A stream, and the capture that it is in.
type Target = (sys::CUstream, Option<u64>);

pub(crate) struct GpuRank {
    local: Arc<LocalRanks>,
    rank: usize,
    context: Arc<CudaContext>,
    /// The oldest architecture of any rank.
    oldest_sm: u32,
    /// How many ranks use this one's GPU.
    gpu_sharers: u32,
    modules: Arc<Modules>,
    general: General,
    compiler: Compiler,
    allows_long_lists: bool,
    timeout: Duration,
    pub(crate) kernels: Kernels,
    /// How many collectives the general kernel has served.
    pub(crate) general_calls: u64,
    series: Series,
    order: StreamOrder,
    shared_gpu: SharedGpu,
    /// Present if the rank has a proxy.
    watch: Option<CallWatch>,
    runner: Runner,
    pub(crate) peers: PeerAccess,
}

impl GpuRank {
    /// Starts the mesh's local ranks, one in each of `contexts`. `gpus` describes all ranks' GPUs.
    pub(crate) fn start(
        transport: &Arc<Transport>,
        contexts: &[Arc<CudaContext>],
        gpus: &[GpuInfo],
        sm_budget: u32,
        settings: &Settings,
    ) -> Result<Vec<Self>, Error> {
        let local = Arc::new(LocalRanks::new(contexts, transport)?);
        let preloads_copy_kernel =
            transport.mesh.has_network() && settings.kernels != Kernels::General;
        let start = |(rank, context): (usize, &Arc<CudaContext>)| {
            let sm = gpus[rank].sm;
            let modules = Modules::of(context, sm)?;
            Ok(Self {
                local: local.clone(),
                rank,
                context: context.clone(),
                oldest_sm: gpus.iter().map(|gpu| gpu.sm).fold(sm, u32::min),
                gpu_sharers: gpus.iter().filter(|it| it.uuid == gpus[rank].uuid).count() as u32,
                general: modules.general(context, &settings.compiler(), preloads_copy_kernel)?,
                compiler: settings.compiler(),
                allows_long_lists: settings.compiler().allows_long_arguments(sm),
                timeout: settings.timeout,
                modules,
                // Only a specialised kernel can trace.
                kernels: match settings.traces {
                    true => Kernels::Specialised,
                    false => settings.kernels,
                },
                general_calls: 0,
                series: Series::default(),
                order: StreamOrder::new(context)?,
                shared_gpu: SharedGpu::new(&transport.mesh, gpus, rank),
                watch: CallWatch::start(&local, rank)?,
                runner: Runner::new(context, &transport.mesh, rank, sm, sm_budget)?,
                peers: PeerAccess::new(Reachability::in_process(context, contexts)),
            })
        };
        transport
            .mesh
            .local_ranks()
            .zip(contexts)
            .map(start)
            .collect()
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

    /// Refuses an FP8 output unless all ranks' GPUs can make one.
    pub(crate) fn supports_fp8(&self) -> Result<(), Error> {
        match (self.oldest_sm, DataType::F8E4M3.oldest_architecture()) {
            (sm, needed) if sm < needed => Err(Error::Unsupported(format!(
                "an FP8 output needs sm_{needed}, and a rank's GPU is sm_{sm}"
            ))),
            _ => Ok(()),
        }
    }

    /// Points `prepared` at the tables of `selection`, requests its specialised kernel, and connects
    /// its peers. The kernel also normalises the `fused` rows.
    pub(crate) fn load(
        &mut self,
        selection: &Selection,
        (operator, fused): (Operator, Option<Rows>),
        prepared: &mut Prepared,
    ) -> Result<Option<Arc<Specialised>>, Error> {
        let (candidate, mesh) = (&selection.candidate, &self.local.transport.mesh);
        self.local.tables(candidate, self.rank)?.attach(prepared);
        let network = mesh.has_network();
        let mut key = KernelKey::new(candidate.plan(), selection.cut.protocol, operator, network);
        if let Some(rows) = fused {
            key = (self.runner).fuse((candidate.plan(), self.rank), prepared, rows, key)?;
        }
        let specialised = (self.kernels != Kernels::General)
            .then(|| (self.modules).specialised(&self.context, &self.compiler, key));
        mesh.open(candidate.plan().peers(self.rank))?;
        self.runner.update_routes(mesh, self.rank)?;
        prepared.stagger((candidate.plan(), self.rank), mesh, self.gpu_sharers);
        Ok(specialised)
    }

    /// Launches collectives behind the rank's earlier calls. As many as can be are one launch. Until
    /// their list's kernel is loaded, each has its own.
    ///
    /// # Safety
    ///
    /// As for [`Runner::run_list`], and the stream must be alive.
    pub(crate) unsafe fn launch(
        &mut self,
        calls: &mut [ReadyCall],
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        // SAFETY: the caller's promises. Each kernel is chosen for its launch.
        unsafe {
            let target = (stream, capture_of(stream)?);
            let mut access = self.peers.begin_look_ups(target.1);
            (calls.iter_mut()).for_each(|it| self.peers.open_buffers(&mut access, &mut it.buffers));
            self.end_look_ups(&access, target)?;
            let mut calls = &*calls;
            while !calls.is_empty() {
                let listed = self.list_of(calls);
                let (now, later) = calls.split_at(listed.as_ref().map_or(1, |it| it.0.calls()));
                match listed.and_then(|(list, kernel)| Some((list, self.loaded(&kernel, target)?)))
                {
                    Some((list, kernel)) => self.in_order(target, |runner, stream| {
                        runner.run_list(kernel, list, stream)
                    })?,
                    None => (now.iter()).try_for_each(|call| self.launch_alone(call, target))?,
                }
                calls = later;
            }
            if target.1.is_some() {
                self.shared_gpu.await_peers(&self.local.transport.health);
            }
        }
        Ok(())
    }

    /// Ends a launch's look-ups of where the peers see its buffers. A graph may have to check those ahead of the launch.
    unsafe fn end_look_ups(&mut self, access: &Access, target: Target) -> Result<(), Error> {
        let kernel = self.general.graph_check;
        // SAFETY: the caller vouches for the target, and the registry outlives the graph's launches.
        unsafe {
            let Some(check) = self.peers.end_look_ups(access, target)? else {
                return Ok(());
            };
            self.in_order(target, |runner, stream| {
                runner.run_check(kernel, &check, stream)
            })
        }
    }

    /// Launches a call on its specialised kernel if that is loaded, and on the general kernel if not.
    unsafe fn launch_alone(&mut self, call: &ReadyCall, target: Target) -> Result<(), Error> {
        let ReadyCall { launch, buffers } = call;
        // SAFETY: the caller's promises. Both kernels take any launch of the plan and protocol.
        unsafe {
            let specialised = (launch.specialised.as_ref()).and_then(|it| self.loaded(it, target));
            self.general_calls += u64::from(specialised.is_none());
            let kernel = specialised.unwrap_or(self.general.schedule(launch.prepared.protocol()));
            let (kernels, prepared) = ([kernel, self.general.norm], &launch.prepared);
            self.in_order(target, |runner, stream| match &buffers.epilogue {
                Some(it) => runner.run_with_norm(kernels, prepared, (buffers, it), stream),
                None => runner.run(kernel, prepared, buffers, stream),
            })?;
        }
        let key = (stream_key(target.0), target.1);
        if let Some(series) = self.series.note(&launch.prepared, key) {
            self.local.transport.health.set_series(self.rank, series);
        }
        Ok(())
    }

    /// A list of the first of `calls` and its kernel, if at least two can share a launch.
    fn list_of(&self, calls: &[ReadyCall]) -> Option<(CallList, Arc<Specialised>)> {
        if calls.len() < 2 {
            return None;
        }
        // Calls have the same variant if they have the same kernel of their own.
        let kernel_of = |call: &ReadyCall| {
            let kernel = call.launch.specialised.as_ref().map(Arc::as_ptr);
            kernel.filter(|_| call.launch.prepared.is_listable())
        };
        let mut variants = Vec::new();
        for call @ ReadyCall { launch, buffers } in calls {
            match kernel_of(call) {
                Some(kernel) if variants.iter().any(|&(known, _)| known == kernel) => {}
                Some(kernel) if variants.len() < LIST_VARIANTS => {
                    let (plan, protocol) = (launch.candidate.plan(), launch.prepared.protocol());
                    let operator = Operator::new(buffers.data_type, buffers.op);
                    variants.push((kernel, KernelVariant::new(plan, protocol, operator)));
                }
                _ => break,
            }
        }
        variants.sort_by_cached_key(|(_, variant)| variant.order());
        let listed = calls.iter().map_while(|call| {
            let variant = (variants.iter()).position(|it| Some(it.0) == kernel_of(call))?;
            Some((&call.launch.prepared, &call.buffers, variant as u32))
        });
        let list =
            Some(CallList::of(listed, self.allows_long_lists)).filter(|it| it.calls() > 1)?;
        let variants = variants.into_iter().map(|(_, variant)| variant).collect();
        let key = KernelKey::of_list(&list, variants, self.local.transport.mesh.has_network());
        let kernel = (self.modules).specialised(&self.context, &self.compiler, key);
        Some((list, kernel))
    }

    /// A specialised kernel, if the settings ask for it and it is loaded or can be now.
    fn loaded(&mut self, kernel: &Arc<Specialised>, target: Target) -> Option<Kernel> {
        match (self.kernels, target) {
            (Kernels::General, _) => None,
            (Kernels::Auto, (_, None)) => {
                let proxy = self.local.transport.proxy.as_ref();
                kernel.poll(proxy.is_some_and(|it| !it.has_spare_core))
            }
            (Kernels::Auto, _) => {
                self.shared_gpu.capture(kernel);
                kernel.wait_for_idle_gpu()
            }
            (Kernels::Specialised, _) => kernel.wait(),
        }
    }

    /// Has `launch` enqueue its kernels behind the rank's earlier calls. The context must be current.
    unsafe fn in_order(
        &mut self,
        target @ (handle, capture): Target,
        launch: impl FnOnce(&mut Runner, Stream) -> Result<(), oxccl_kernels::Error>,
    ) -> Result<(), Error> {
        let stream = Stream {
            handle,
            is_captured: capture.is_some(),
        };
        let (latest, _launching) = (self.local.latest_call(self.rank), idle::launching());
        let launch = || Ok(launch(&mut self.runner, stream)?);
        // SAFETY: the caller vouches for the target, and the event is the rank's.
        let in_order = || unsafe { self.order.in_order(latest.event(), target, launch) };
        match &mut self.watch {
            Some(watch) => watch.launch(capture.is_some(), in_order),
            None => in_order(),
        }
    }

    /// Launches a group on `stream`, behind what is on the `others` and ahead of what follows there.
    ///
    /// # Safety
    ///
    /// As for [`Runner::run_transfers`], and the streams must be alive.
    pub(crate) unsafe fn launch_transfers(
        &mut self,
        queues: &mut Queues,
        (stream, others): (sys::CUstream, &[sys::CUstream]),
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        let (transport, rank, timeout) = (self.local.transport.clone(), self.rank, self.timeout);
        let kernels = self.general.transfers(transport.mesh.has_network());
        // SAFETY: the caller's promises.
        unsafe {
            let target = (stream, capture_of(stream)?);
            let mut access = self.peers.begin_look_ups(target.1);
            self.peers.open_receives(&mut access, queues, rank);
            self.end_look_ups(&access, target)?;
            self.series.number(queues);
            self.in_order(target, |runner, stream| {
                runner.run_transfers(kernels, queues, (&transport, rank, timeout), stream)
            })?;
            let key = (stream_key(stream), target.1);
            if let Some(series) = self.series.note_group(queues, key) {
                transport.health.set_group_series(rank, series);
            }
            (others.iter()).try_for_each(|&other| self.order.join(stream, other))
        }
    }

    /// Launches an all-to-all-v on open links. It offers its input if `is_direct` and the peers can reach it.
    ///
    /// # Safety
    ///
    /// The buffers must be valid until the call ends, and the stream must be alive.
    pub(crate) unsafe fn launch_all_to_all_v(
        &mut self,
        mut prepared: PreparedAllToAllV,
        is_direct: bool,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        let (_current, kernel) = (Current::enter(&self.context)?, self.general.all_to_all_v);
        self.runner
            .update_routes(&self.local.transport.mesh, self.rank)?;
        // SAFETY: the caller's promises.
        unsafe {
            let target = (stream, capture_of(stream)?);
            let mut access = self.peers.begin_look_ups(target.1);
            if is_direct && let Some(views) = access.views(&self.peers.reach, prepared.input()) {
                prepared.offer(views, access.stale_word());
            }
            self.end_look_ups(&access, target)?;
            self.in_order(target, |runner, stream| {
                runner.run_all_to_all_v(kernel, &prepared, stream)
            })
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
        let is_aborted = || self.local.transport.health.is_aborted();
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
