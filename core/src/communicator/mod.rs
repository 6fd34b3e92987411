//! One rank's handle on a group of ranks.

mod transfers;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use oxccl_kernels::{Buffers, Operator, Prepared, Queues};
use oxccl_transports::bootstrap::{Interrupt, Standby};
use oxccl_transports::topology::Topology;
use oxccl_transports::{Mesh, Shares};

use crate::backend::gpu::GpuRank;
use crate::backend::host::HostRank;
use crate::backend::{Backend, Retired};
use crate::fabric::Fabric;
use crate::leave::Loan;
use crate::memo::{Found, Key, Memo, Ready};
use crate::register::Register;
use crate::selection::Selection;
use crate::tally::Tally;
use crate::trace::Trace;
use crate::world::{self, World};
use crate::{Call, Choice, Error, PassedOver, Protocol, Settings, lock};

/// One rank of a group that runs collectives together.
///
/// All ranks make the same collectives in the same order. A call only enqueues its work and
/// returns, so one thread can drive all ranks, or each can have its own. Ranks that share a GPU
/// need a non-blocking stream each.
///
/// A rank's calls run in the order they were made, even on different streams. The exception is
/// graphs: launch one on the stream of the calls around it, or order it yourself.
///
/// Nothing is freed until all ranks in this process have been dropped. That waits for their calls,
/// and their graphs must not be launched after it. If another communicator's call is running on the
/// GPU, freeing is put off until the next one ends. Kernels stay loaded for as long as their context.
/// A process that ends without dropping its rank counts as killed, which aborts the calls that other
/// processes still run.
pub struct Communicator {
    rank: usize,
    /// Present until the rank is dropped.
    pub(crate) backend: Option<Backend>,
    memo: Memo,
    pub(crate) register: Register,
    queues: Queues,
    shares_buffers: bool,
    tally: Tally,
    /// Ends the split or shrink that the rank is in.
    pub(crate) interrupt: Arc<Mutex<Interrupt>>,
    /// The safe layer's latest streams, which the next call may have to wait for.
    pub(crate) streams: Vec<Arc<CudaStream>>,
    pub(crate) world: Arc<World>,
    /// Where ranks in other processes call. After the world, which is in their tree until it ends.
    pub(crate) standby: Option<Standby>,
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
            &Topology::of_hosts(&vec![(); ranks]),
            Fabric::Host { network: false },
            settings,
            None,
            |layout| Mesh::host(ranks, layout),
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
            streams: Vec::new(),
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
        self.world.mesh.detour()
    }

    pub(crate) fn gpu(&self) -> Option<&GpuRank> {
        match &self.backend {
            Some(Backend::Gpu(gpu)) => Some(gpu),
            _ => None,
        }
    }

    /// Enqueues a collective on `stream`, which the host backend ignores.
    ///
    /// If it is not the call that the other ranks make, all fail with [`Error::Mismatch`]. One that
    /// is refused as invalid, unserved or unsupported does not count, and can be made anew.
    ///
    /// # Safety
    ///
    /// - The buffers must be as long as `call` says and belong to the backend: this rank's GPU, or
    ///   the CPU. Until the call has run they must stay alive, and nothing else may write the input
    ///   or touch the output.
    /// - `stream` must belong to this rank's context, and stay alive until [`Self::synchronize`],
    ///   until [`Self::release_streams`] or until the rank is dropped.
    pub unsafe fn enqueue(&mut self, call: &Call, stream: CUstream) -> Result<(), Error> {
        self.status()?;
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            self.register.enter_call(&self.world.mesh, &call);
            return self.status();
        }
        let buffers = call.buffers(self.rank, self.ranks())?;
        let may_be_direct = (self.shares())
            .is_none_or(|it| it.begin_call(self.register.calls(), [call.input, call.output]));
        let found = self.find(&call, may_be_direct)?;
        // Before any load, which would wait for a peer's kernel that waits for another call.
        let entry = self.register.enter_call(&self.world.mesh, &call);
        self.status()?;
        let launched = self
            .ready(&call, may_be_direct, found)
            .and_then(|mut ready| {
                ready.prepared.label(&entry);
                self.tally.count(ready.row, call.bytes(self.ranks()));
                // SAFETY: the caller's promises.
                unsafe { self.launch(ready, buffers, stream) }
            });
        launched.inspect_err(|error| self.world.give_up(self.rank, error))
    }

    /// A cheaper way for all ranks to make a `call` of count 0. It touches no shared memory, and a
    /// rank that differs in it fails at the next call.
    #[doc(hidden)]
    pub fn pass_over(&mut self, call: &Call) -> Result<(), Error> {
        self.status()?;
        let call = call.checked(self.rank, self.ranks())?;
        self.register.remember(&call);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    unsafe fn launch(
        &mut self,
        ready: Ready,
        mut buffers: Buffers,
        stream: CUstream,
    ) -> Result<(), Error> {
        let Ready {
            candidate,
            prepared,
            kernel,
            ..
        } = ready;
        self.world.mesh.rouse();
        if prepared.protocol() == Protocol::Direct {
            buffers.views = self.views(&buffers);
        }
        match (&mut self.backend, kernel) {
            (Some(Backend::Gpu(gpu)), Some(kernel)) => {
                // SAFETY: `ready` matched kernel and tables to the launch. The rest is the caller's promise.
                unsafe { gpu.run(kernel, &prepared, &buffers, stream) }?
            }
            (Some(Backend::Host(host)), _) => host.enqueue(move |executor| {
                // SAFETY: as above.
                unsafe { executor.run(&candidate.plan, &prepared, &buffers) }
            })?,
            _ => return Err(Error::Aborted),
        }
        self.world.count_call(self.rank);
        Ok(())
    }

    /// Compiles and loads what `call` needs, which its first use would otherwise do.
    ///
    /// The driver loads a kernel only once the GPU is idle. So prepare while no rank waits for
    /// this one. A thread that drives several ranks must either prepare its calls, or make each
    /// call on all ranks before the next. If compiling or loading fails, all ranks do.
    pub fn prepare(&mut self, call: &Call) -> Result<(), Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count > 0 {
            let may_be_direct = self.expects_direct(&call);
            self.ready(&call, may_be_direct, self.find(&call, may_be_direct)?)
                .inspect_err(|error| self.world.give_up(self.rank, error))?;
        }
        Ok(())
    }

    /// What serves `call`, and why each loaded schedule that does not was passed over.
    pub fn explain(&self, call: &Call) -> Result<Choice, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Choice::plain("none", Protocol::Simple, 0));
        }
        let (selection, passed_over) = self.select(&call, self.expects_direct(&call))?;
        let plan = &selection.candidate.plan;
        // A call may be explained before it has buffers.
        let buffers = call.buffers(self.rank, self.ranks()).ok();
        let vetoes = |buffers: Buffers| {
            let views = self.views(&buffers);
            Buffers { views, ..buffers }.veto(plan.is_direct_in_place())
        };
        let cut = if buffers.is_some_and(vetoes) {
            selection.fallback
        } else {
            selection.cut
        };
        Ok(Choice {
            passed_over,
            ..Choice::plain(&selection.candidate.name, cut.protocol, cut.blocks)
        })
    }

    /// How long the cost model expects `call` to take.
    #[doc(hidden)]
    pub fn estimate(&self, call: &Call) -> Result<Duration, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Duration::ZERO);
        }
        let seconds = self.world.selector.select(&call)?.0.microseconds / 1e6;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// Waits for this rank's calls, but not for graphs, and then gives [`Self::status`].
    ///
    /// After a failure it waits for all ranks' GPUs. Only then are the buffers safe to free.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        match &mut self.backend {
            Some(Backend::Gpu(gpu)) => gpu.synchronize()?,
            Some(Backend::Host(host)) => host.synchronize()?,
            None => {}
        }
        self.streams.clear();
        // A peer that has not yet seen the failure could still be writing to this rank's buffers.
        (self.status()).inspect_err(|_| self.gpu().into_iter().for_each(GpuRank::await_all_gpus))
    }

    /// Whether a call of any rank has failed. It makes no CUDA call. Just after a failure it can
    /// take a second to find the rank at fault.
    ///
    /// A kernel that gives up ends normally, so ask this before trusting a result.
    pub fn status(&self) -> Result<(), Error> {
        self.world.status(self.rank)
    }

    /// A handle that can abort all ranks from another thread.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.world.lender.0.clone(), self.interrupt.clone())
    }

    /// Allows or forbids peers to touch this rank's buffers. It is allowed at first.
    #[doc(hidden)]
    pub fn allow_direct_access(&mut self, allowed: bool) {
        self.shares_buffers = allowed;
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

    /// The memory that this rank holds for links and tables. It does not grow with message size.
    #[doc(hidden)]
    pub fn memory_bytes(&self) -> usize {
        self.world.mesh.bytes() as usize + self.gpu().map_or(0, GpuRank::bytes)
    }

    /// What the rank's latest collective did, which was `call` and has ended. See [`Settings::traces`].
    #[doc(hidden)]
    pub fn last_trace(&mut self, call: &Call) -> Result<Trace, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        let ready = self.memo.get(&(Key::of(&call), self.expects_direct(&call)));
        let ready = ready.ok_or(Error::InvalidArgument("no such call has been made".into()))?;
        Ok(Trace {
            tracks: match &self.backend {
                Some(Backend::Gpu(gpu)) => gpu.tracks(ready)?,
                Some(Backend::Host(host)) => host.tracks()?,
                None => Vec::new(),
            },
            candidate: ready.candidate.clone(),
            launched: ready.prepared.protocol(),
            rank: self.rank,
        })
    }

    /// For tests: moves the counters on as if `by` more slices had passed. All ranks must be idle.
    #[doc(hidden)]
    pub fn advance_counters(&mut self, by: u64) -> Result<(), Error> {
        self.synchronize()?;
        let context = self.gpu().map(|gpu| gpu.context().as_ref());
        Ok(self.world.mesh.advance_counters(self.rank, context, by)?)
    }

    /// For tests: has waits reported once they have lasted `long`, and not after a minute.
    #[doc(hidden)]
    pub fn warn_of_waits_after(&self, long: std::time::Duration) {
        self.world.watchdog.warn_after(long);
    }

    /// For tests: makes the host backend step its blocks in random order.
    #[doc(hidden)]
    pub fn shuffle_blocks(&mut self, seed: u64) {
        if let Some(Backend::Host(host)) = &self.backend {
            let _ = host.enqueue(move |executor| executor.shuffle(seed));
        }
    }

    fn shares(&self) -> Option<&Arc<Shares>> {
        self.gpu()?.reach.shares()
    }

    fn expects_direct(&self, call: &Call) -> bool {
        (self.shares()).is_none_or(|shares| shares.expects_direct([call.input, call.output]))
    }

    fn select(
        &self,
        call: &Call,
        may_be_direct: bool,
    ) -> Result<(Selection, Vec<PassedOver>), Error> {
        let selector = &self.world.selector;
        let (selection, passed_over) = selector.select(call)?;
        Ok(match may_be_direct {
            true => (selection, passed_over),
            false => (selector.staged(selection, call), passed_over),
        })
    }

    /// See [`Buffers::views`].
    fn views(&self, buffers: &Buffers) -> Option<[u64; 2]> {
        let of = |address| self.gpu().map_or(Some(0), |gpu| gpu.reach.views(address));
        Some([of(buffers.input)?, of(buffers.output)?]).filter(|_| self.shares_buffers)
    }

    /// What serves `call`. If this refuses it, it does so on every rank.
    fn find(&self, call: &Call, may_be_direct: bool) -> Result<Found, Error> {
        if let Some(ready) = self.memo.get(&(Key::of(call), may_be_direct)) {
            return Ok(Found::Ready(ready.clone()));
        }
        let (selection, passed_over) = self.select(call, may_be_direct)?;
        if let Some(gpu) = self.gpu() {
            gpu.supports(&selection, Operator::new(call.data_type, call.op))?;
        }
        let (candidate, cut) = (&selection.candidate, selection.cut);
        if self.rank == 0 {
            let (collective, bytes) = (call.collective, call.bytes(self.ranks()));
            log::info!(target: "oxccl::tuning", "{collective} of {bytes} bytes: {}, {}, {} blocks", candidate.name, cut.protocol, cut.blocks);
            for passed in passed_over {
                log::info!(target: "oxccl::tuning", "{} is passed over: {}", passed.schedule, passed.reason);
            }
        }
        Ok(Found::New(selection))
    }

    fn ready(&mut self, call: &Call, may_be_direct: bool, found: Found) -> Result<Ready, Error> {
        let selection = match found {
            Found::Ready(ready) => return Ok(ready),
            Found::New(selection) => selection,
        };
        let (world, rank, key) = (&self.world, self.rank, Key::of(call));
        let candidate = selection.candidate.clone();
        let cuts = (&selection.cut, &selection.fallback);
        let mut prepared = Prepared::new(
            &candidate.plan,
            &selection.extent,
            cuts,
            &world.mesh,
            rank,
            world.timeout,
        );
        let operator = Operator::new(call.data_type, call.op);
        let kernel = self
            .gpu()
            .map(|gpu| gpu.load(world, &selection, operator, &mut prepared))
            .transpose()?;
        world.mesh.open(candidate.plan.peers(rank))?;
        if let Some(Backend::Gpu(gpu)) = &mut self.backend {
            gpu.follow(&world.mesh)?;
        }
        let (collective, bytes) = (call.collective.name(), call.bytes(self.ranks()));
        let row = (self.tally).row(collective, &candidate.name, selection.cut.protocol, bytes);
        let ready = Ready {
            candidate,
            prepared,
            row,
            kernel,
        };
        self.memo.insert((key, may_be_direct), ready.clone());
        Ok(ready)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        for line in self.tally.summary(self.staged_calls()) {
            log::info!(target: "oxccl::init", "{line}");
        }
        if let Some(Backend::Gpu(gpu)) = self.backend.take() {
            self.world.keep(Box::new(Retired::new(gpu)));
        }
    }
}
