//! Makes all ranks of a communicator at once, in this process.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::Transport;
use oxccl_transports::cuda::driver_version;
use oxccl_transports::topology::Topology;

use super::components::{Common, Components, check_size};
use crate::backend::{Backend, GpuInfo, GpuRank};
use crate::selection::HardwareModel;
use crate::{Error, Settings};

/// Makes one rank in each of `contexts`. No rank gets more than `sm_budget` SMs.
pub(crate) fn on_gpus(
    contexts: &[Arc<CudaContext>],
    sm_budget: u32,
    settings: &Settings,
) -> Result<Vec<Components>, Error> {
    check_size(contexts.len())?;
    driver_version()?;
    check_contexts(contexts)?;
    let gpus = contexts.iter().map(|context| GpuInfo::of(context));
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    let hardware = GpuInfo::model(&gpus, sm_budget, false)?;
    settings.use_topology_file();
    let topology = Topology::of_contexts(contexts, settings.p2p_level)?;
    let make = |layout| Transport::on_gpus(contexts, layout, settings.paths(), &topology);
    let shared = Common::connect(&topology, hardware, settings, None, make)?;
    let transport = &shared.resources.transport;
    let ranks = GpuRank::start(transport, contexts, &gpus, hardware.sm_budget, settings)?;
    let components = |(rank, gpu)| shared.components(rank, Backend::Gpu(Box::new(gpu)));
    Ok(ranks.into_iter().enumerate().map(components).collect())
}

pub(crate) fn on_cpu(ranks: usize, settings: &Settings) -> Result<Vec<Components>, Error> {
    check_size(ranks)?;
    let topology = Topology::of_nodes(&vec![(); ranks]);
    let hardware = HardwareModel::cpu(false);
    let make = |layout| Transport::on_cpus(ranks, layout);
    let shared = Common::connect(&topology, hardware, settings, None, make)?;
    (0..ranks).map(|rank| shared.start_cpu_rank(rank)).collect()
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
