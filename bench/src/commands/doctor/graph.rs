//! `doctor --graph`: this machine's links as a topology file.

use anyhow::{Result, anyhow, ensure};
use oxccl::Settings;
use oxccl::tools::{self, Cluster, Probe};

use crate::harness::machine::devices::{Gpus, OpenGpu};

/// Prints the graph of so many `nodes` like this one.
pub fn print(nodes: u32) -> Result<()> {
    let settings = Settings::from_env()?;
    settings.use_topology_file();
    for warning in settings.warnings() {
        warn!("warning: {warning}");
    }
    let count = tools::driver_version()
        .ok()
        .and_then(|_| Gpus::count().ok());
    let open = (0..count.unwrap_or(0)).map(OpenGpu::open);
    let (probe, open) = (Probe::system(), open.collect::<Result<Vec<_>>>()?);
    let look = |gpu: &OpenGpu| probe.cuda_gpu(gpu.context.cu_device());
    let ports = tools::rdma_ports().unwrap_or_default();
    let active = ports.iter().filter(|port| port.is_active());
    let ports = Vec::from_iter(active.map(|port| (port.path.as_path(), port.megabits)));
    let inventory = probe.inventory(&Vec::from_iter(open.iter().map(look)), &ports);
    let inventory = inventory.map_err(|fault| anyhow!("NCCL_TOPO_FILE: {fault}"))?;
    ensure!(
        inventory.gpus() > 0,
        "CUDA shows no GPU, and NCCL_TOPO_FILE names no file with one"
    );
    let cluster = Cluster::of_inventory("of this machine", inventory)?;
    let fabric = cluster.fabric(cluster.own_ranks()?.saturating_mul(nodes))?;
    say!("{}", fabric.to_toml().trim_end())?;
    Ok(())
}
