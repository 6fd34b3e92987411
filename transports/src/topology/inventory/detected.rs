//! The inventory of the node that this process runs on.

use std::fs;
use std::path::Path;

use super::{Cpu, Device, GpuDetails, Inventory, LinkEnd, Nic, Role, lane_speed};
use crate::topology::nvml::Nvml;
use crate::topology::{Gpu, PciPlace, Probe, TopologyFile};

impl Probe {
    /// What the topology file in use describes, completed from sysfs and NVML.
    ///
    /// `gpus` are those that CUDA shows, in its order. If there is none, the file's GPUs stay.
    /// `ports` are the paths in sysfs of the active RDMA ports, with their Mb/s.
    pub fn inventory(
        &self,
        gpus: &[Gpu],
        ports: &[(&Path, Option<u32>)],
    ) -> Result<Inventory, String> {
        let described = TopologyFile::in_use().map(Inventory::of_file);
        let mut inventory = described.transpose()?.unwrap_or_default();
        if gpus.is_empty() {
            inventory.remark("the GPUs are those of the topology file, since CUDA shows none");
        }
        for device in &mut inventory.devices {
            let is_hidden = !gpus.is_empty() && gpus.iter().all(|it| it.address != device.address);
            if is_hidden && matches!(device.role, Role::Gpu(_)) {
                device.role = Role::Switch;
            }
        }
        for (number, gpu) in (0..).zip(gpus) {
            let unplaced = PciPlace {
                numa_node: None,
                chain: vec![gpu.address.clone()],
            };
            let index = self.place(&mut inventory, gpu.place.as_ref().unwrap_or(&unplaced));
            let role = &mut inventory.devices[index].role;
            let known = match std::mem::take(role) {
                Role::Gpu(details) => details,
                _ => GpuDetails::default(),
            };
            *role = Role::Gpu(GpuDetails {
                number: Some(number),
                sm: Some(gpu.sm).filter(|&sm| sm > 0).or(known.sm),
                ..known
            });
            gpu.unknown.iter().for_each(|what| inventory.remark(what));
        }
        self.add_nvlinks(&mut inventory);
        self.add_ports(&mut inventory, ports);
        Ok(inventory)
    }

    /// Replaces the NVLinks of each GPU that NVML knows.
    fn add_nvlinks(&self, inventory: &mut Inventory) {
        for device in &mut inventory.devices {
            let knows = |nvml: &Nvml| nvml.links(&device.address).is_ok();
            if let (Role::Gpu(details), true) =
                (&mut device.role, self.nvml.as_ref().is_ok_and(knows))
            {
                let gpu = self.gpu(&device.address);
                let direct = gpu.direct_links.into_iter();
                let ends = direct.map(|(address, count)| (LinkEnd::Gpu(address), count));
                let ends = ends.chain([(LinkEnd::Switches, gpu.switch_links)]);
                details.links = ends.map(|(end, count)| (end, count.into())).collect();
            }
        }
    }

    /// Replaces the ports of each card that has some of these.
    fn add_ports(&self, inventory: &mut Inventory, ports: &[(&Path, Option<u32>)]) {
        let mut seen = Vec::new();
        for &(path, megabits) in ports {
            let Some(place) = PciPlace::at(path).filter(|place| !place.chain.is_empty()) else {
                inventory.remark(format!(
                    "{} is not on PCIe, and is left out",
                    path.display()
                ));
                continue;
            };
            let index = self.place(inventory, &place);
            match &mut inventory.devices[index].role {
                Role::Nic(nic) if seen.contains(&index) => nic.ports.push(megabits),
                role => {
                    *role = Role::Nic(Nic {
                        has_rdma: true,
                        ports: vec![megabits],
                    });
                    seen.push(index);
                }
            }
        }
    }

    /// The index of the device at `place`. It is added, with what leads to it, if it is new.
    fn place(&self, inventory: &mut Inventory, place: &PciPlace) -> usize {
        let chain = &place.chain;
        if let Some(known) = chain.last().and_then(|address| inventory.find(address)) {
            return known;
        }
        let mut parent = inventory.cpu(place.numa_node).unwrap_or_else(|| {
            inventory.add(Device {
                role: Role::Cpu(own_cpu(place.numa_node)),
                ..Device::default()
            })
        });
        // Each switch, like the device, follows the port that leads to it.
        for index in (0..chain.len()).filter(|index| index % 2 == 1 || index + 1 == chain.len()) {
            let ends = &chain[index.saturating_sub(1)..=index];
            let read = |name| {
                let devices = self.sysfs.join("bus/pci/devices");
                let path = move |address: &String| devices.join(address).join(name);
                ends.iter().map(path).flat_map(fs::read_to_string)
            };
            // An idle link slows down, so its current speed would mislead.
            let speeds = read("max_link_speed").filter_map(|text| lane_speed(&text));
            let widths = read("max_link_width").flat_map(|text| text.trim().parse::<u32>());
            let device = Device {
                address: chain[index].clone(),
                parent: Some(parent),
                role: Role::Switch,
                lane_speed: speeds.reduce(f64::min),
                lanes: widths.filter(|lanes| (1..=32).contains(lanes)).min(),
            };
            parent = (inventory.find(&chain[index])).unwrap_or_else(|| inventory.add(device));
        }
        parent
    }
}

fn own_cpu(numa_node: Option<u32>) -> Cpu {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let value = |name| {
        let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
        let found = pairs.find(|(key, _)| key.trim() == name);
        found.map_or("", |(_, value)| value.trim())
    };
    let architecture = match std::env::consts::ARCH {
        "aarch64" => "arm64",
        "powerpc64" => "ppc64",
        other => other,
    };
    Cpu {
        numa_node,
        architecture: architecture.into(),
        vendor: value("vendor_id").into(),
        model: value("model").parse().ok(),
    }
}
