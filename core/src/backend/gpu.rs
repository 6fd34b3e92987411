//! A rank on a GPU.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};
use oxccl_kernels::cuda::{
    Kernel, Runner, SCHEDULE_KERNEL, TRANSFER_KERNELS, schedule_source, transfers_source,
};
use oxccl_kernels::{Buffers, Operator, Prepared, Queues};
use oxccl_transports::cuda::{Attempt, Current, driver_version};
use oxccl_transports::{Mesh, Reach, lines_are_atomic};

use super::library::{Device, Library};
use super::stream_order::StreamOrder;
use crate::fabric::Fabric;
use crate::selection::Selection;
use crate::world::World;
use crate::{Error, Settings};

/// How many GPUs the driver shows.
pub fn gpu_count() -> Result<usize, Error> {
    driver_version()?;
    Ok(result::device::get_count().to("count the GPUs")? as usize)
}

fn attribute(context: &CudaContext, attribute: Attribute) -> Result<u32, Error> {
    Ok(context.attribute(attribute).to("ask about a GPU")? as u32)
}

fn device(context: &Arc<CudaContext>) -> Result<Device, Error> {
    let sm =
        10 * attribute(
            context,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        )? + attribute(
            context,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )?;
    if sm < 70 {
        let gpu = context.ordinal();
        return Err(Error::Unsupported(format!(
            "GPU {gpu} is sm_{sm}, and oxccl needs sm_70 or later"
        )));
    }
    let context = context.clone();
    Ok(Device { context, sm })
}

/// The fewest SMs that any rank has to itself.
fn multiprocessors(contexts: &[Arc<CudaContext>]) -> Result<u32, Error> {
    let mut fewest = u32::MAX;
    for context in contexts {
        let (gpu, all) = (
            context.ordinal(),
            attribute(context, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        );
        let sharers = || contexts.iter().filter(|other| other.ordinal() == gpu);
        let ranks = sharers().count() as u32;
        if sharers().any(|other| other.cu_ctx() != context.cu_ctx()) {
            return Err(Error::Unsupported(format!(
                "ranks on GPU {gpu} must share one context, or they would take turns"
            )));
        }
        if ranks > all {
            return Err(Error::Unsupported(format!(
                "{ranks} ranks cannot run at once on the {all} SMs of GPU {gpu}"
            )));
        }
        fewest = fewest.min(all / ranks);
    }
    Ok(fewest)
}

pub(crate) struct GpuRank {
    library: Arc<Library>,
    rank: usize,
    runner: Runner,
    pub(crate) reach: Reach,
    order: StreamOrder,
    transfer_kernels: [Kernel; 2],
}

impl GpuRank {
    /// A world with one rank in each of `contexts`, which are not empty.
    pub(crate) fn start_all(
        contexts: &[Arc<CudaContext>],
        settings: &Settings,
    ) -> Result<(Arc<World>, Vec<Self>), Error> {
        driver_version()?;
        let devices = contexts.iter().map(device).collect::<Result<_, _>>()?;
        let multiprocessors = multiprocessors(contexts)?;
        let gpus: std::collections::HashSet<usize> =
            contexts.iter().map(|context| context.ordinal()).collect();
        let fabric = Fabric::Gpus {
            devices: gpus.len() as u32,
            multiprocessors,
            cache_bytes: attribute(&contexts[0], Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            lines_are_atomic: lines_are_atomic(contexts),
        };
        let world = World::new(contexts.len(), fabric, settings, |layout| {
            Mesh::p2p(contexts, layout)
        })?;
        let library = Arc::new(Library::new(devices, settings));
        let transfers = transfers_source();
        let start = |(rank, Device { context, sm }): (usize, &Device)| {
            Ok(Self {
                library: library.clone(),
                rank,
                runner: Runner::new(context, &world.mesh, rank, *sm, multiprocessors)?,
                reach: Reach::new(context, contexts),
                order: StreamOrder::default(),
                // Only two ranks take part in a transfer, so no later moment is safe for all.
                transfer_kernels: library.kernels(&transfers, TRANSFER_KERNELS, rank, || Ok(()))?,
            })
        };
        let ranks = library
            .devices
            .iter()
            .enumerate()
            .map(start)
            .collect::<Result<_, Error>>()?;
        Ok((world, ranks))
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.library.devices[self.rank].context
    }

    /// Gets the kernel and tables of `selection` onto all ranks' GPUs, and points `prepared` at them.
    pub(crate) fn load(
        &self,
        selection: &Selection,
        operator: Operator,
        prepared: &mut Prepared,
    ) -> Result<Kernel, Error> {
        let plan = &selection.candidate.plan;
        let needed = plan.oldest_architecture(operator);
        if let Some(Device { sm, .. }) = self
            .library
            .devices
            .iter()
            .find(|device| device.sm < needed)
        {
            return Err(Error::Unsupported(format!(
                "reducing 8-bit floats needs sm_{needed}, and a rank's GPU is sm_{sm}"
            )));
        }
        self.library
            .tables(&selection.candidate, self.rank)?
            .attach(prepared);
        let source = schedule_source(plan, selection.cut.protocol, operator);
        let drain = || Ok(self.order.drain(self.context(), self.rank)?);
        let [kernel] = self
            .library
            .kernels(&source, SCHEDULE_KERNEL, self.rank, drain)?;
        Ok(kernel)
    }

    /// # Safety
    ///
    /// As for [`Runner::run`], and the stream must outlive its part in [`StreamOrder`].
    pub(crate) unsafe fn run(
        &mut self,
        kernel: Kernel,
        prepared: &Prepared,
        buffers: &Buffers,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe {
            self.order
                .follow(&self.library.devices[self.rank].context, stream)?;
            Ok(self.runner.run(kernel, prepared, buffers, stream)?)
        }
    }

    /// # Safety
    ///
    /// As for [`Runner::run_transfers`], and the stream must outlive its part in [`StreamOrder`].
    pub(crate) unsafe fn run_transfers(
        &mut self,
        world: &World,
        queues: &Queues,
        stream: sys::CUstream,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe {
            self.order
                .follow(&self.library.devices[self.rank].context, stream)?;
            Ok((self.runner).run_transfers(
                self.transfer_kernels,
                queues,
                (&world.mesh, self.rank, world.timeout),
                stream,
            )?)
        }
    }

    pub(crate) fn synchronize(&mut self) -> Result<(), Error> {
        Ok(self
            .order
            .finish(&self.library.devices[self.rank].context)?)
    }

    /// Waits for all ranks' kernels, which may have come from graphs on any stream.
    pub(crate) fn await_all_gpus(&self) {
        for device in &self.library.devices {
            if let Ok(_current) = Current::enter(&device.context) {
                let _ = result::ctx::synchronize();
            }
        }
    }

    /// The GPU memory that it holds besides its links.
    pub(crate) fn bytes(&self) -> usize {
        self.runner.bytes() + self.library.table_bytes(self.rank)
    }
}

impl Drop for GpuRank {
    fn drop(&mut self) {
        self.await_all_gpus();
    }
}
