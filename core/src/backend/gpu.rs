//! A rank on a GPU.

use std::collections::HashSet;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};
use oxccl_kernels::cuda::{
    Kernel, Runner, SCHEDULE_KERNEL, TRANSFER_KERNELS, schedule_source, transfers_source,
};
use oxccl_kernels::{Buffers, Operator, Prepared, Queues, Track};
use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::cuda::{Attempt, Current, driver_version, uuid};
use oxccl_transports::topology::Topology;
use oxccl_transports::{Mesh, Reach, Shares, this_process};

use super::card::Card;
use super::device::Device;
use super::library::Library;
use super::stream_order::capture_of;
use crate::memo::Ready;
use crate::selection::Selection;
use crate::world::World;
use crate::{Error, Settings, join, lock};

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
    pub(super) library: Arc<Library>,
    rank: usize,
    /// The oldest architecture of any rank.
    oldest_sm: u32,
    runner: Runner,
    pub(crate) reach: Reach,
    transfer_kernels: [Kernel; 2],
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
        let process = this_process();
        let own = (card(context)?, process, most_multiprocessors);
        let all = bootstrap.gather("to describe its GPU", &own)?;
        let places: HashSet<_> = all
            .iter()
            .map(|(card, process, _)| (card.uuid, process))
            .collect();
        if places.len() < all.len() {
            return Err(Error::Unsupported(
                "ranks may share both a process and a GPU only if all ranks are in that process: \
                 loading one's kernel would wait for the other's"
                    .into(),
            ));
        }
        let cards: Vec<_> = all.iter().map(|each| each.0).collect();
        let most = all.iter().map(|each| each.2).fold(u32::MAX, u32::min);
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
            rank.reach = Reach::Shared(Shares::open(bootstrap, context)?);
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
        let device =
            |(rank, context): (usize, _)| Device::new(context, cards[rank].sm, contexts.len() > 1);
        let devices = ranks.clone().zip(contexts).map(device);
        let devices = devices.collect::<Result<_, _>>()?;
        let library = Arc::new(Library::new(devices, world));
        let transfers = transfers_source(world.mesh.has_network());
        let start = |rank| {
            let Device { context, sm, .. } = &**library.device(rank);
            Ok(Self {
                library: library.clone(),
                rank,
                oldest_sm: cards.iter().map(|card| card.sm).fold(*sm, u32::min),
                runner: Runner::new(context, &world.mesh, rank, *sm, multiprocessors)?,
                reach: Reach::in_process(context, contexts),
                // Only two ranks take part in a transfer, so no later moment is safe for all.
                transfer_kernels: library.kernels(&transfers, TRANSFER_KERNELS, world, rank)?,
            })
        };
        ranks.map(start).collect()
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        self.library.device(self.rank)
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.device().context
    }

    /// Whether all ranks' GPUs can run `selection`.
    pub(crate) fn supports(&self, selection: &Selection, operator: Operator) -> Result<(), Error> {
        let needed = selection.candidate.plan.oldest_architecture(operator);
        match self.oldest_sm {
            sm if sm < needed => Err(Error::Unsupported(format!(
                "reducing 8-bit floats needs sm_{needed}, and a rank's GPU is sm_{sm}"
            ))),
            _ => Ok(()),
        }
    }

    /// Gets the kernel and tables of `selection` onto all ranks' GPUs, and points `prepared` at them.
    pub(crate) fn load(
        &self,
        world: &World,
        selection: &Selection,
        operator: Operator,
        prepared: &mut Prepared,
    ) -> Result<Kernel, Error> {
        let plan = &selection.candidate.plan;
        self.library
            .tables(&selection.candidate, self.rank)?
            .attach(prepared);
        let network = world.mesh.has_network();
        let source = schedule_source(plan, selection.cut.protocol, operator, network);
        let [kernel] = self
            .library
            .kernels(&source, SCHEDULE_KERNEL, world, self.rank)?;
        Ok(kernel)
    }

    /// # Safety
    ///
    /// As for [`Runner::run`], and the stream must live until it is released.
    pub(crate) unsafe fn run(
        &mut self,
        kernel: Kernel,
        prepared: &Prepared,
        buffers: &Buffers,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe {
            let _turn = self.library.device(self.rank).take_turn(stream)?;
            Ok(self.runner.run(kernel, prepared, buffers, stream)?)
        }
    }

    /// # Safety
    ///
    /// As for [`Runner::run_transfers`], and the stream must live until it is released.
    pub(crate) unsafe fn run_transfers(
        &mut self,
        world: &World,
        queues: &Queues,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe {
            let _turn = self.library.device(self.rank).take_turn(stream)?;
            Ok((self.runner).run_transfers(
                self.transfer_kernels,
                queues,
                (&world.mesh, self.rank, world.timeout),
                stream,
            )?)
        }
    }

    /// Tells later kernels of the links that have been opened.
    pub(crate) fn follow(&mut self, mesh: &Mesh) -> Result<(), Error> {
        Ok(self.runner.follow(mesh, self.rank)?)
    }

    /// What the latest call with these tables has logged.
    pub(crate) fn tracks(&self, ready: &Ready) -> Result<Vec<Track>, Error> {
        let tables = self.library.tables(&ready.candidate, self.rank)?;
        Ok(tables.tracks(&ready.prepared)?)
    }

    pub(crate) fn synchronize(&mut self) -> Result<(), Error> {
        let device = self.library.device(self.rank);
        Ok(lock(&device.order).finish(&device.context)?)
    }

    /// Makes each of `streams` wait for the one before, and the first for the rank's latest call.
    ///
    /// # Safety
    ///
    /// The streams must live until they are released.
    pub(crate) unsafe fn chain(&self, streams: &[sys::CUstream]) -> Result<(), Error> {
        let Device { order, context, .. } = &**self.device();
        let (mut order, _current) = (lock(order), Current::enter(context)?);
        // SAFETY: the caller's promise.
        unsafe {
            for pair in streams.windows(2) {
                if capture_of(pair[0])? != capture_of(pair[1])? {
                    return Err(Error::InvalidArgument(
                        "a group's streams must all be in one graph capture, or all in none".into(),
                    ));
                }
            }
            Ok((streams.iter()).try_for_each(|&stream| order.follow(context, stream))?)
        }
    }

    /// Lets the caller destroy its streams.
    pub(crate) fn release_streams(&self) -> Result<(), Error> {
        let device = self.device();
        Ok(lock(&device.order).release(&device.context)?)
    }

    /// Waits for the kernels of all ranks in this process, which may have come from graphs.
    pub(crate) fn await_all_gpus(&self) {
        for device in &self.library.devices {
            while device.is_busy() {
                std::thread::yield_now();
            }
            let has_graphs = lock(&device.order).has_graphs;
            if has_graphs {
                device.await_context();
            }
        }
    }

    /// The GPU memory that it holds besides its links.
    pub(crate) fn bytes(&self) -> usize {
        self.runner.bytes() + self.library.table_bytes(self.rank)
    }
}
