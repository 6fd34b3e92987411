//! Makes one rank of a communicator whose other ranks join from their own processes or threads.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
use oxccl_transports::bootstrap::{Bootstrap, ReconnectListener};
use oxccl_transports::cuda::driver_version;
use oxccl_transports::{Reachability, Registry, Site, Transport, this_process};

use super::agreement;
use super::barrier::{BarrierId, InitRequest, init_barrier};
use super::components::{Common, Components};
use crate::backend::{Backend, GpuInfo, GpuRank};
use crate::selection::HardwareModel;
use crate::{Error, Settings};

/// Makes the rank of `bootstrap`. `gpu` is its context and its SM budget, or `None` for the CPU.
/// An error fails the other ranks too.
pub(crate) fn join(
    bootstrap: Bootstrap,
    gpu: Option<(&Arc<CudaContext>, u32)>,
    settings: &Settings,
) -> Result<Components, Error> {
    let bootstrap = Arc::new(bootstrap);
    let start = || {
        let backend = gpu.map_or("host", |_| "cuda");
        let settings = &agreement::on_settings(&bootstrap, backend, settings)?;
        let mut components = match gpu {
            Some((context, sm_budget)) => {
                if let Some(id) = one_process(&bootstrap, settings)? {
                    let request = InitRequest::new(bootstrap.rank(), (Some(0), 0), gpu, settings);
                    let all: Vec<_> = (0..bootstrap.ranks()).collect();
                    let is_aborted = || bootstrap.is_interrupted();
                    return init_barrier(&id, &all, request, &is_aborted)?.ok_or(Error::Aborted);
                }
                on_gpu(&bootstrap, context, sm_budget, settings)?
            }
            None => on_cpu(&bootstrap, settings)?,
        };
        components.listener = Some(ReconnectListener::open(&bootstrap)?);
        Ok(components)
    };
    start().inspect_err(|error: &Error| bootstrap.fail(&error.to_string()))
}

fn on_gpu(
    bootstrap: &Arc<Bootstrap>,
    context: &Arc<CudaContext>,
    sm_budget: u32,
    settings: &Settings,
) -> Result<Components, Error> {
    driver_version()?;
    let own = GpuInfo::of(context)?;
    let all = bootstrap.gather("to describe its GPU", &(own, sm_budget))?;
    let gpus: Vec<_> = all.iter().map(|each| each.0).collect();
    let sm_budget = all.iter().map(|each| each.1).fold(u32::MAX, u32::min);
    let site = site(bootstrap, true, settings)?;
    let site = site.with_gpus(bootstrap, context, settings.p2p_level)?;
    let mut hardware = GpuInfo::model(&gpus, sm_budget, site.needs_network())?;
    hardware.sharing_processes = match (gpus.len() as u32).div_ceil(hardware.gpus) {
        1 => 0,
        processes => processes,
    };
    let (topology, peers) = (&site.topology, Some(bootstrap));
    let make = |layout| Transport::join_gpu(bootstrap, &site, context, layout);
    let shared = Common::connect(topology, hardware, settings, peers, make)?;
    let mut sharers = (0..gpus.len()).filter(|&rank| gpus[rank].uuid == own.uuid);
    if sharers.nth(1) == Some(bootstrap.rank())
        && context.attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) == Ok(0)
    {
        log::warn!(target: "oxccl::init", "processes share a GPU without MPS: they take turns on it, and each call takes milliseconds");
    }
    let (transport, contexts) = (&shared.resources.transport, std::slice::from_ref(context));
    let mut gpu =
        GpuRank::start(transport, contexts, &gpus, hardware.sm_budget, settings)?.remove(0);
    if transport.mesh.capabilities().allows_direct && gpus.len() > 1 {
        let node = site.on_node_of(bootstrap.rank()).collect();
        let registry = Registry::open(bootstrap, node, context, settings.automatic_mapping())?;
        gpu.peers.reach = Reachability::Shared(registry);
    }
    Ok(shared.components(bootstrap.rank(), Backend::Gpu(Box::new(gpu))))
}

fn on_cpu(bootstrap: &Arc<Bootstrap>, settings: &Settings) -> Result<Components, Error> {
    let site = site(bootstrap, false, settings)?;
    let (topology, network) = (&site.topology, site.needs_network());
    let mut hardware = HardwareModel::cpu(network);
    hardware.sm_budget = settings.cpu_blocks.unwrap_or(hardware.sm_budget);
    let make = |layout| Transport::join_cpu(bootstrap, &site, layout);
    Common::connect(topology, hardware, settings, Some(bootstrap), make)?
        .start_cpu_rank(bootstrap.rank())
}

/// Finds out which ranks share a node. Ranks without GPUs have no `p2p` links.
fn site(bootstrap: &Bootstrap, has_gpus: bool, settings: &Settings) -> Result<Site, Error> {
    let own = settings.host_id.clone().unwrap_or_else(|| {
        let name = nix::unistd::gethostname().unwrap_or_default();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        format!("{} {}", name.display(), boot.trim())
    });
    settings.use_topology_file();
    let mut paths = settings.paths();
    paths.p2p &= has_gpus;
    Ok(Site::gather(bootstrap, own, paths, settings.network())?)
}

/// An id for the ranks' init barrier, if they are all in this process and name the same node.
fn one_process(bootstrap: &Bootstrap, settings: &Settings) -> Result<Option<BarrierId>, Error> {
    let own = (this_process(), settings.host_id.clone());
    let random = RandomState::new().hash_one(());
    let all = bootstrap.gather("to name its process", &(own.clone(), random))?;
    let is_one = all.iter().all(|(process, _)| *process == own);
    Ok(is_one.then_some(BarrierId::Join(all[0].1)))
}
