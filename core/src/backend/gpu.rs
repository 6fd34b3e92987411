//! A rank on a GPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};
use oxccl_kernels::cuda::{Compiler, General, KernelKey, Modules, Runner, Specialised, Stream};
use oxccl_kernels::{Buffers, Operator, Prepared, Queues, Track};
use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::cuda::{Attempt, Current, driver_version, uuid};
use oxccl_transports::topology::Topology;
use oxccl_transports::{Mesh, Reachability, Registry, idle};

use super::capture::capture_of;
use super::gpu_info::Card;
use super::local_ranks::LocalRanks;
use super::stream_order::StreamOrder;
use crate::memo::Ready;
use crate::selection::Selection;
use crate::world::World;
use crate::{Error, Kernels, Settings, join};

pub(crate) fn compiler(settings: &Settings) -> Compiler {
    Compiler {
        library: settings.nvrtc.clone(),
        toolkits: settings.toolkits.clone(),
        cache: settings.cache_dir.clone(),
    }
}

/// How many GPUs the driver shows.
pub fn gpu_count() -> Result<usize, Error> {
    driver_version()?;
    Ok(result::device::get_count().to("count the GPUs")? as usize)
}

fn attribute(context: &CudaContext, attribute: Attribute) -> Result<u32, Error> {
    Ok(context.attribute(attribute).to("ask about a GPU")? as u32)
}

fn card(context: &CudaContext) -> Result<Card, Error> {
    let major = attribute(
        context,
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    )?;
    let minor = attribute(
        context,
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )?;
    let sm = 10 * major + minor;
    if sm < 70 {
        let gpu = context.ordinal();
        return Err(Error::Unsupported(format!(
            "GPU {gpu} is sm_{sm}, and oxccl needs sm_70 or later"
        )));
    }
    Ok(Card {
        uuid: uuid(context.cu_device())?,
        sm,
        multiprocessors: attribute(context, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        cache_bytes: attribute(context, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
    })
}

fn check_contexts(contexts: &[Arc<CudaContext>]) -> Result<(), Error> {
    for context in contexts {
        let gpu = context.ordinal();
        let mut sharers = contexts.iter().filter(|other| other.ordinal() == gpu);
        if sharers.any(|other| other.cu_ctx() != context.cu_ctx()) {
            return Err(Error::Unsupported(format!(
                "ranks on GPU {gpu} must share one context, or they would take turns"
            )));
        }
    }
    Ok(())
}

pub(crate) struct GpuRank {
    local: Arc<LocalRanks>,
    rank: usize,
    context: Arc<CudaContext>,
    /// The oldest architecture of any rank.
    oldest_sm: u32,
    modules: Arc<Modules>,
    general: General,
    pub(crate) kernels: Kernels,
    /// The collectives that the general kernel has served.
    pub(crate) general_calls: u64,
    order: StreamOrder,
    runner: Runner,
    pub(crate) reach: Reachability,
}

impl GpuRank {
    /// A world with one rank in each of `contexts`, which are not empty. No rank gets more than
    /// `most_multiprocessors` SMs.
    pub(crate) fn start_all(
        contexts: &[Arc<CudaContext>],
        most_multiprocessors: u32,
        settings: &Settings,
    ) -> Result<(Arc<World>, Vec<Self>), Error> {
        driver_version()?;
        check_contexts(contexts)?;
        let cards = contexts.iter().map(|context| card(context));
        let cards = cards.collect::<Result<Vec<_>, _>>()?;
        let fabric = Card::fabric(&cards, most_multiprocessors)?;
        let topology = Topology::of_contexts(contexts, settings.p2p_level)?;
        let world = World::new(&topology, fabric, settings, None, |layout| {
            Mesh::on_gpus(contexts, layout, settings.paths(), &topology)
        })?;
        let ranks = Self::start(&world, contexts, &cards)?;
        Ok((world, ranks))
    }

    /// This process's rank of `bootstrap`. No rank gets more than `most_multiprocessors` SMs.
    pub(crate) fn join(
        bootstrap: &Arc<Bootstrap>,
        context: &Arc<CudaContext>,
        most_multiprocessors: u32,
        settings: &Settings,
    ) -> Result<(Arc<World>, Self), Error> {
        driver_version()?;
        let own = (card(context)?, most_multiprocessors);
        let all = bootstrap.gather("to describe its GPU", &own)?;
        let cards: Vec<_> = all.iter().map(|each| each.0).collect();
        let most = all.iter().map(|each| each.1).fold(u32::MAX, u32::min);
        let site = join::site(bootstrap, true, settings)?;
        let site = site.with_gpus(bootstrap, context, settings.p2p_level)?;
        let fabric = Card::fabric(&cards, most)?.with_network(site.needs_network());
        let world = World::new(
            &site.topology,
            fabric,
            settings,
            Some(bootstrap),
            |layout| Mesh::join_gpu(bootstrap, &site, context, layout),
        )?;
        let mut sharers = (0..cards.len()).filter(|&rank| cards[rank].uuid == own.0.uuid);
        if sharers.nth(1) == Some(bootstrap.rank())
            && context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED) == Ok(0)
        {
            log::warn!(target: "oxccl::init", "processes share a GPU without MPS: they take turns on it, and each call takes milliseconds");
        }
        let mut rank = Self::start(&world, std::slice::from_ref(context), &cards)?.remove(0);
        if world.mesh.allows_direct() && cards.len() > 1 {
            rank.reach = Reachability::Shared(Registry::open(bootstrap, context)?);
        }
        Ok((world, rank))
    }

    /// The world's local ranks, one in each of `contexts`. `cards` has all ranks' GPUs.
    fn start(
        world: &World,
        contexts: &[Arc<CudaContext>],
        cards: &[Card],
    ) -> Result<Vec<Self>, Error> {
        let (ranks, multiprocessors) = (
            world.mesh.local_ranks(),
            world.selector.fabric.multiprocessors(),
        );
        let settings = &world.selector.settings;
        let local = Arc::new(LocalRanks::new(contexts, &world.mesh)?);
        let start = |(rank, context): (usize, &Arc<CudaContext>)| {
            let sm = cards[rank].sm;
            let modules = Modules::of(context, sm)?;
            Ok(Self {
                local: local.clone(),
                rank,
                context: context.clone(),
                oldest_sm: cards.iter().map(|card| card.sm).fold(sm, u32::min),
                general: modules.general(context, &compiler(settings))?,
                modules,
                // Only a specialised kernel can trace.
                kernels: match settings.traces {
                    true => Kernels::Specialised,
                    false => settings.kernels,
                },
                general_calls: 0,
                order: StreamOrder::new(context)?,
                runner: Runner::new(context, &world.mesh, rank, sm, multiprocessors)?,
                reach: Reachability::in_process(context, contexts),
            })
        };
        ranks.zip(contexts).map(start).collect()
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Whether all ranks' GPUs can run `selection`.
    pub(crate) fn supports(&self, selection: &Selection, operator: Operator) -> Result<(), Error> {
        let needed = selection.candidate.plan().oldest_architecture(operator);
        match self.oldest_sm {
            sm if sm < needed => Err(Error::Unsupported(format!(
                "reducing 8-bit floats needs sm_{needed}, and a rank's GPU is sm_{sm}"
            ))),
            _ => Ok(()),
        }
    }

    /// Points `prepared` at the tables of `selection`, and asks for its specialised kernel.
    pub(crate) fn load(
        &self,
        world: &World,
        selection: &Selection,
        operator: Operator,
        prepared: &mut Prepared,
    ) -> Result<Option<Arc<Specialised>>, Error> {
        let (candidate, settings) = (&selection.candidate, &world.selector.settings);
        self.local.tables(candidate, self.rank)?.attach(prepared);
        let network = world.mesh.has_network();
        let key = KernelKey::new(candidate.plan(), selection.cut.protocol, operator, network);
        let is_wanted = self.kernels != Kernels::General;
        Ok(is_wanted.then(|| (self.modules).specialised(&self.context, &compiler(settings), key)))
    }

    /// # Safety
    ///
    /// As for [`Runner::run`], and the stream must be alive.
    pub(crate) unsafe fn run(
        &mut self,
        ready: &Ready,
        buffers: &Buffers,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        // SAFETY: the caller's promises. Both kernels take any launch of the plan and protocol.
        unsafe {
            let capture = capture_of(stream)?;
            let is_captured = capture.is_some();
            let specialised = (ready.specialised.as_ref()).and_then(|kernel| match self.kernels {
                Kernels::General => None,
                Kernels::Auto if !is_captured => kernel.poll(|| self.order.drains(stream)),
                _ => kernel.wait(),
            });
            self.general_calls += u64::from(specialised.is_none());
            let kernel = specialised.unwrap_or(self.general.schedule(ready.prepared.protocol()));
            let target = Stream {
                handle: stream,
                is_captured,
            };
            let (latest, _launching) = (self.local.latest_call(self.rank), idle::launching());
            self.order.in_turn(latest.event(), (stream, capture), || {
                Ok(self.runner.run(kernel, &ready.prepared, buffers, target)?)
            })
        }
    }

    /// Runs a group on `stream`, behind what is on the `others` and ahead of what follows there.
    ///
    /// # Safety
    ///
    /// As for [`Runner::run_transfers`], and the streams must be alive.
    pub(crate) unsafe fn run_transfers(
        &mut self,
        world: &World,
        queues: &Queues,
        (stream, others): (sys::CUstream, &[sys::CUstream]),
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        let kernels = self.general.transfers(world.mesh.has_network());
        // SAFETY: the caller's promises.
        unsafe {
            let capture = capture_of(stream)?;
            let target = Stream {
                handle: stream,
                is_captured: capture.is_some(),
            };
            let (latest, _launching) = (self.local.latest_call(self.rank), idle::launching());
            self.order.in_turn(latest.event(), (stream, capture), || {
                let place = (&*world.mesh, self.rank, world.timeout);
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

    /// Tells later kernels of the links that have been opened.
    pub(crate) fn follow(&mut self, mesh: &Mesh) -> Result<(), Error> {
        Ok(self.runner.follow(mesh, self.rank)?)
    }

    /// What the latest call with these tables has logged.
    pub(crate) fn tracks(&self, ready: &Ready) -> Result<Vec<Track>, Error> {
        let tables = self.local.tables(&ready.candidate, self.rank)?;
        Ok(tables.tracks(&ready.prepared)?)
    }

    /// Waits for the rank's calls, also for those of graphs that have been launched.
    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        Ok(self.local.latest_call(self.rank).wait()?)
    }

    /// Whether the calls of all the communicator's ranks in this process end within `patience`.
    pub(crate) fn settles_within(&self, patience: Duration) -> bool {
        let start = Instant::now();
        self.local.settle_before(|| start.elapsed() >= patience)
    }

    /// The GPU memory that it holds besides its links.
    pub(crate) fn bytes(&self) -> usize {
        self.runner.bytes() + self.local.table_bytes(self.rank)
    }
}
