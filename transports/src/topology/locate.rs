//! Finds a device's place: in the topology file, or else in sysfs.

use std::path::Path;

use cudarc::driver::sys;

use super::{PciPlace, TopologyFile, pci};

impl PciPlace {
    /// The place of the PCI device at or above a path in sysfs, such as
    /// `/sys/class/infiniband/mlx5_0`. A virtual device has none, unless the file names it.
    pub fn at(path: &Path) -> Option<Self> {
        let detected = Self::in_sysfs(path);
        let described = TopologyFile::in_use().and_then(|file| file.place(path, detected.as_ref()));
        described.or(detected)
    }

    /// The place of a CUDA device, if it is known.
    pub(crate) fn of_gpu(device: sys::CUdevice) -> Option<Self> {
        Self::of_address(Path::new("/sys"), &pci::gpu_address(device)?)
    }

    /// The place of the device at an `address` like `0000:3b:00.0`.
    pub(super) fn of_address(sysfs: &Path, address: &str) -> Option<Self> {
        Self::at(&sysfs.join("bus/pci/devices").join(address))
    }
}
