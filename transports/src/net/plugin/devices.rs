//! Which of a plugin's devices a rank uses, and whether they reach its GPU's memory.

use std::cmp::Reverse;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::abi::{DMA_BUF, GPU_MEMORY};
use super::functions::Device;
use crate::memory::cuda::DeviceMemory;
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::net::verbs::{export_dma_buf, rdma_ports};
use crate::topology::{Level, PciPlace};

/// The fastest of the devices that are closest to the `gpu`, and how far they are.
pub(super) fn nearest(mut devices: Vec<Device>, gpu: Option<&PciPlace>) -> (Vec<Device>, Level) {
    let score = |device: &Device| {
        let places = gpu.zip(PciPlace::at(&device.pci_path));
        let distance = places.map_or(Level::Sys, |(gpu, card)| gpu.distance(&card));
        (Reverse(distance), device.megabits)
    };
    let best = devices.iter().map(score).max();
    devices.retain(|device| Some(score(device)) == best);
    (devices, best.map_or(Level::Sys, |(Reverse(it), _)| it))
}

/// How devices with these kinds of `memories` register memory of the GPU, if they can: as a
/// [`DMA_BUF`], or else as [`GPU_MEMORY`].
pub(super) fn gpu_access(memories: i32, context: &Arc<CudaContext>) -> Option<i32> {
    let exports = || {
        let memory = DeviceMemory::uninitialised(context, EXPORTED_BLOCK)?;
        let start = memory.address();
        export_dma_buf(context, &(start..start + EXPORTED_BLOCK as u64))
    };
    let works = |&kind: &i32| memories & kind != 0 && (kind != DMA_BUF || exports().is_ok());
    [DMA_BUF, GPU_MEMORY].into_iter().find(works)
}

/// Whether all `devices` are RoCE or InfiniBand ports, which `verbs` links could use. EFA's ports
/// are neither.
pub(super) fn are_rdma_ports(devices: &[Device]) -> bool {
    let mut ports = rdma_ports().unwrap_or_default();
    ports.retain(|port| port.is_active() && (port.is_ethernet || port.lid != 0));
    devices.iter().all(|device| {
        // Names such as `mlx5_0:1` and `mlx5_0+mlx5_1` begin with their first port's.
        let name = device.name.split([':', '+']).next();
        ports.iter().any(|port| name == Some(&port.device))
    })
}
