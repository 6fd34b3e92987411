//! Which of a plugin's devices a rank uses, and whether they reach its GPU's memory.

use std::cmp::Reverse;
use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use serde::{Deserialize, Serialize};

use super::abi::{DMA_BUF, GPU_MEMORY};
use super::functions::Device;
use crate::memory::cuda::DeviceMemory;
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::net::settings::VerbsSettings;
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

/// A rank's devices, as all other ranks know them.
#[derive(Serialize, Deserialize)]
pub(super) struct RankDevices {
    /// The indices of the [`nearest`].
    pub nearest: Vec<c_int>,
    /// How many the plugin has, if a device reaches only those with its own index.
    pub rails: Option<c_int>,
}

impl RankDevices {
    pub fn is_valid(&self) -> bool {
        let exists = |index| (0..self.rails.unwrap_or(c_int::MAX)).contains(index);
        !self.nearest.is_empty() && self.nearest.iter().all(exists)
    }

    /// Our device for each rail of a link. Both ends take their nearest in order, and the one with
    /// fewer starts again. To keep to rails, both take those that are nearest to both, or else the
    /// first rank's. Indices say nothing about rails if the ranks have different numbers of devices.
    pub fn towards(&self, peer: &Self, are_we_first: bool) -> Vec<c_int> {
        let own = self.nearest.iter().copied();
        if self.rails.is_none() || self.rails != peer.rails {
            let count = self.nearest.len().max(peer.nearest.len());
            return own.cycle().take(count).collect();
        }
        let common: Vec<_> = own.filter(|index| peer.nearest.contains(index)).collect();
        match (common.is_empty(), are_we_first) {
            (false, _) => common,
            (true, true) => self.nearest.clone(),
            (true, false) => peer.nearest.clone(),
        }
    }
}

/// How devices with these kinds of `memories` register memory of a GPU, if they can: as a [`DMA_BUF`]
/// if the GPU `exports` one, or else as [`GPU_MEMORY`].
pub(super) fn gpu_access(
    memories: c_int,
    settings: &VerbsSettings,
    exports: impl FnOnce() -> bool,
) -> Option<c_int> {
    match memories & DMA_BUF != 0 && settings.dma_buf && exports() {
        true => Some(DMA_BUF),
        false => (memories & GPU_MEMORY != 0).then_some(GPU_MEMORY),
    }
}

pub(super) fn exports_dma_buf(context: &Arc<CudaContext>) -> bool {
    DeviceMemory::uninitialised(context, EXPORTED_BLOCK).is_ok_and(|memory| {
        let start = memory.address();
        export_dma_buf(context, &(start..start + EXPORTED_BLOCK as u64)).is_ok()
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dma_buf_needs_the_plugin_the_gpu_and_the_setting() {
        for (memories, dma_buf, exports, expected) in [
            (DMA_BUF | GPU_MEMORY, true, true, Some(DMA_BUF)),
            (DMA_BUF | GPU_MEMORY, false, true, Some(GPU_MEMORY)),
            (DMA_BUF | GPU_MEMORY, true, false, Some(GPU_MEMORY)),
            (GPU_MEMORY, true, true, Some(GPU_MEMORY)),
            (DMA_BUF, false, true, None),
        ] {
            let settings = VerbsSettings {
                dma_buf,
                ..Default::default()
            };
            assert_eq!(gpu_access(memories, &settings, || exports), expected);
        }
    }

    #[test]
    fn both_ends_take_the_same_devices_only_to_keep_to_rails() {
        for (nearest, rails, expected) in [
            ([&[0, 1][..], &[3]], [None; 2], [&[0, 1][..], &[3, 3]]),
            (
                [&[0, 1], &[3]],
                [Some(4); 2],
                [&[0, 1]; 2].map(|it| &it[..]),
            ),
            ([&[0, 1], &[1, 2]], [Some(4); 2], [&[1], &[1]]),
            ([&[2], &[0]], [Some(4), Some(1)], [&[2], &[0]]),
        ] {
            let [a, b] = [0, 1].map(|end| RankDevices {
                nearest: nearest[end].into(),
                rails: rails[end],
            });
            assert_eq!([a.towards(&b, true), b.towards(&a, false)], expected);
        }
    }
}
