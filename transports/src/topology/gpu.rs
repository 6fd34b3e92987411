//! What sysfs and NVML say about one GPU.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cudarc::driver::{result, sys};
use serde::{Deserialize, Serialize};

use super::nvml::{FabricManager, NvLinkEnd, Nvml};
use super::{Level, PciPlace, pci};
use crate::memory::p2p::has_native_atomics;

/// Where a GPU sits, as far as that is known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    /// The GPU's PCI address.
    pub address: String,
    /// The GPU's place in the PCI tree.
    pub place: Option<PciPlace>,
    /// The GPU's NVLinks to NVSwitches.
    pub switch_links: u8,
    /// The GPU's NVLinks to each other PCI address.
    pub direct_links: BTreeMap<String, u8>,
    /// If NVML is silent, the addresses of the GPUs to which the driver reports native atomics, which
    /// only NVLink has.
    pub atomic_peers: Vec<String>,
    /// The GPU's architecture, such as 90.
    pub sm: u32,
    /// Whether the node's CPU is AMD's.
    pub has_amd_cpu: bool,
    /// What could not be found out, and why.
    pub unknown: Vec<String>,
}

/// The sources of knowledge about a node.
pub struct Probe {
    pub(super) sysfs: PathBuf,
    pub(super) nvml: Result<Nvml, String>,
}

impl Probe {
    /// The probe of this node. The first use starts NVML, which can take a second.
    pub fn system() -> &'static Self {
        static SYSTEM: LazyLock<Probe> =
            LazyLock::new(|| Probe::new(Path::new("/sys"), "libnvidia-ml.so.1".as_ref()));
        &SYSTEM
    }

    /// A probe with sysfs mounted at `sysfs`, and the library `nvml`.
    pub fn new(sysfs: &Path, nvml: &OsStr) -> Self {
        Self {
            sysfs: sysfs.into(),
            nvml: Nvml::load(nvml),
        }
    }

    /// What NVML says of Fabric Manager. It needs no CUDA, which may fail to start without Fabric Manager.
    pub fn fabric_manager(&self) -> FabricManager {
        (self.nvml.as_ref()).map_or(FabricManager::Unreported, Nvml::fabric_manager)
    }

    /// The GPU of a CUDA device.
    pub fn cuda_gpu(&self, device: sys::CUdevice) -> Gpu {
        use sys::CUdevice_attribute as Attribute;
        let mut gpu = self.gpu(&pci::gpu_address(device).unwrap_or_default());
        // SAFETY: the driver checks the device.
        let get = |name| unsafe { result::device::get_attribute(device, name) }.unwrap_or(0) as u32;
        gpu.sm = 10 * get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        let cpus = std::fs::read_to_string("/proc/cpuinfo");
        gpu.has_amd_cpu = cpus.is_ok_and(|text| text.contains("AuthenticAMD"));
        if self.nvml.is_err() {
            let all = (0..result::device::get_count().unwrap_or(0)).flat_map(result::device::get);
            let peers = all.filter(|&peer| peer != device && has_native_atomics(device, peer));
            gpu.atomic_peers = peers.filter_map(pci::gpu_address).collect();
        }
        gpu
    }

    /// The GPU at a PCI `address` like `0000:3b:00.0`.
    pub fn gpu(&self, address: &str) -> Gpu {
        let mut gpu = Gpu {
            address: address.into(),
            place: PciPlace::of_address(&self.sysfs, address),
            ..Gpu::default()
        };
        if gpu.place.is_none() {
            (gpu.unknown).push(format!(
                "PCIe paths are unknown: sysfs does not show {address}"
            ));
        }
        let nvml = self.nvml.as_ref().map_err(String::clone);
        let links = nvml.and_then(|nvml| nvml.links(address));
        for end in links.unwrap_or_else(|why| {
            (gpu.unknown).push(format!("NVLinks are unknown without NVML: {why}"));
            Vec::new()
        }) {
            match end {
                NvLinkEnd::Switch => gpu.switch_links += 1,
                NvLinkEnd::Device(address) => *gpu.direct_links.entry(address).or_default() += 1,
            }
        }
        gpu
    }
}

impl Gpu {
    /// The NVLinks that its data can take to another GPU of its node, directly or through switches.
    pub fn nvlinks_to(&self, other: &Self) -> u8 {
        let direct = |from: &Self, to: &Self| from.direct_links.get(&to.address).copied();
        let switched = self.switch_links.min(other.switch_links);
        // One end is enough, if only one rank has NVML.
        switched.max(direct(self, other).max(direct(other, self)).unwrap_or(0))
    }

    /// The best path to another GPU of its node, if it is known.
    pub fn distance(&self, other: &Self) -> Option<Level> {
        let is_atomic = |from: &Self, to: &Self| from.atomic_peers.contains(&to.address);
        match self.nvlinks_to(other) > 0 || is_atomic(self, other) || is_atomic(other, self) {
            true => Some(Level::Nvl),
            false => Some(self.place.as_ref()?.distance(other.place.as_ref()?)),
        }
    }
}
