//! Where a device sits in its node's PCI tree, from sysfs.

use std::fs;
use std::path::Path;

use cudarc::driver::sys;
use serde::{Deserialize, Serialize};

use super::Level;

/// The way from a CPU to one PCI device. Places compare in the order of a walk around the tree.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PciPlace {
    pub(super) numa_node: Option<u32>,
    /// The addresses of the root port, two ports for each switch, and the device.
    pub(super) chain: Vec<String>,
}

impl PciPlace {
    /// The place that sysfs shows for the PCI device at or above `path`.
    pub(super) fn in_sysfs(path: &Path) -> Option<Self> {
        let path = fs::canonicalize(path).ok()?;
        let device = path.ancestors().find(|path| address_of(path).is_some())?;
        let mut chain: Vec<_> = device.ancestors().map_while(address_of).collect();
        chain.reverse();
        // The file holds -1 on a machine with one NUMA node, and in many guests.
        let numa_node = fs::read_to_string(device.join("numa_node")).ok();
        let numa_node = numa_node.and_then(|text| text.trim().parse().ok());
        Some(Self { numa_node, chain })
    }

    /// The place of a `device` on a `switch` of its own root port, by any names.
    pub fn on_switch(switch: &str, device: &str) -> Self {
        Self {
            numa_node: None,
            chain: [switch, switch, device, device].map(String::from).into(),
        }
    }

    /// Its NUMA node, if the node tells them apart.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The address of the CPU's port that it hangs from, or its own if it hangs from none.
    pub fn root_port(&self) -> &str {
        self.chain.first().map_or("", String::as_str)
    }

    /// The PCIe path to another device of the same node.
    pub fn distance(&self, other: &Self) -> Level {
        let pairs = self.chain.iter().zip(&other.chain);
        let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
        let below = self.chain.len().max(other.chain.len()) - shared;
        match (shared, below) {
            (_, 0) => Level::Loc,
            (0, _) if self.numa_node != other.numa_node => Level::Sys,
            (0, _) => Level::Phb,
            // A downstream port and the device, or another function of the same card.
            (_, 1 | 2) => Level::Pix,
            _ => Level::Pxb,
        }
    }
}

/// A CUDA device's address, as sysfs spells it.
pub(super) fn gpu_address(device: sys::CUdevice) -> Option<String> {
    use sys::CUdevice_attribute as Attribute;
    // SAFETY: the driver checks the device.
    let get = |name| unsafe { cudarc::driver::result::device::get_attribute(device, name) }.ok();
    let domain = get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
    let bus = get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
    let slot = get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
    Some(address(domain as u32, bus as u32, slot as u32))
}

pub(super) fn address(domain: u32, bus: u32, slot: u32) -> String {
    format!("{domain:04x}:{bus:02x}:{slot:02x}.0")
}

/// The last part of `path`, if it is a PCI address.
fn address_of(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let fields: Vec<_> = name.split([':', '.']).collect();
    let is_number = |field: &&str| u32::from_str_radix(field, 16).is_ok();
    (fields.len() == 4 && fields.iter().all(is_number)).then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_follow_the_tree() {
        let sysfs = tempfile::tempdir().unwrap();
        let place = |buses: &[u8], numa_node: &str| {
            let mut path = sysfs.path().join("devices/pci0000:00");
            path.extend(buses.iter().map(|bus| format!("0000:{bus:02x}:00.0")));
            fs::create_dir_all(path.join("infiniband/mlx5_0")).unwrap();
            fs::write(path.join("numa_node"), numa_node).unwrap();
            PciPlace::at(&path.join("infiniband/mlx5_0")).unwrap()
        };
        let gpu = place(&[1, 2, 3, 4], "0\n");
        for (other, level) in [
            (place(&[1, 2, 3, 4], "0\n"), Level::Loc),
            (place(&[1, 2, 5, 6], "0\n"), Level::Pix),
            (place(&[1, 2, 7, 8, 9, 10], "0\n"), Level::Pxb),
            (place(&[11, 12], "0\n"), Level::Phb),
            (place(&[13, 14], "1\n"), Level::Sys),
        ] {
            assert_eq!([gpu.distance(&other), other.distance(&gpu)], [level; 2]);
        }
        let without_numa = [place(&[15], "-1\n"), place(&[16], "-1\n")];
        assert_eq!(without_numa[0].distance(&without_numa[1]), Level::Phb);
        assert_eq!(PciPlace::at(&sysfs.path().join("devices/pci0000:00")), None);
        assert_eq!(PciPlace::at(&sysfs.path().join("absent")), None);
    }
}
