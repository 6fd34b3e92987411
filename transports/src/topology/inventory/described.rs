//! The inventory in NCCL's topology XML, or RCCL's.

use std::str::FromStr;

use super::{Cpu, Device, GpuDetails, Inventory, LinkEnd, Nic, Role, lane_speed};
use crate::topology::TopologyFile;
use crate::topology::file::{Element, address, numa_node};

/// Far more than a node has.
const MOST_DEVICES: usize = 2048;

impl Inventory {
    /// What `file` describes. A run passes over these attributes, so only this refuses a bad one.
    pub fn of_file(file: &TopologyFile) -> Result<Self, String> {
        let mut inventory = Self::default();
        // The device that each element describes, or is part of.
        let mut owners: Vec<Option<usize>> = Vec::new();
        let mut host = None;
        for element in &file.elements {
            let outer = element.parent.map(|index| &*file.elements[index].name);
            let owner = match (element.parent.and_then(|index| owners[index]), outer) {
                _ if inventory.devices.len() > MOST_DEVICES => {
                    Err(format!("it has more than {MOST_DEVICES} devices"))
                }
                (Some(device), _) => inventory.add_within(device, element),
                (None, Some("system")) if element.name == "cpu" => {
                    let own = element.get("host_hash");
                    match own.is_empty() || *host.get_or_insert(own) == own {
                        true => inventory.add_cpu(element).map(Some),
                        false => Err("it describes several nodes: keep one host_hash".into()),
                    }
                }
                (None, _) => Ok(None),
            };
            owners.push(owner.map_err(|fault| format!("line {}: {fault}", element.line))?);
        }
        Ok(inventory)
    }

    fn add_cpu(&mut self, element: &Element) -> Result<usize, String> {
        let cpu = Cpu {
            numa_node: numa_node(element.get("numaid"))?,
            architecture: element.get("arch").to_lowercase(),
            vendor: element.get("vendor").into(),
            model: number(element, "modelid")?,
        };
        Ok(self.cpu(cpu.numa_node).unwrap_or_else(|| {
            self.add(Device {
                role: Role::Cpu(cpu),
                ..Device::default()
            })
        }))
    }

    /// Takes in an element within the device `outer`. Gives the device that it is about.
    fn add_within(&mut self, outer: usize, element: &Element) -> Result<Option<usize>, String> {
        match (&*element.name, &mut self.devices[outer].role) {
            ("pci", _) => return self.add_pci(outer, element).map(Some),
            ("nic", Role::Cpu(_)) => {
                return Ok(Some(self.add(Device {
                    parent: Some(outer),
                    role: Role::Nic(Nic::default()),
                    ..Device::default()
                })));
            }
            ("nic", role @ Role::Switch) => *role = Role::Nic(Nic::default()),
            ("nic", _) => {}
            ("net", Role::Nic(nic)) => {
                let speed = number::<i64>(element, "speed")?.filter(|&speed| speed > 0);
                nic.ports.push(speed.and_then(|it| it.try_into().ok()));
                let name = element.get("name");
                nic.has_rdma |= element.get("gdr") == "1" || name.starts_with("mlx");
            }
            ("gpu", role @ (Role::Switch | Role::Gpu(_))) => {
                *role = Role::Gpu(GpuDetails {
                    number: number(element, "rank")?.or(number(element, "dev")?),
                    sm: number(element, "sm")?,
                    gcn: element.get("gcn").to_lowercase(),
                    ..GpuDetails::default()
                });
            }
            ("nvlink" | "xgmi", Role::Gpu(gpu)) => {
                gpu.links.push((link_end(element)?, count(element)?));
            }
            ("c2c", Role::Gpu(gpu)) => {
                let count = f64::from(count(element)?);
                gpu.chip_to_chip = number::<u32>(element, "bw")?.map(|it| f64::from(it) * count);
            }
            ("pcilink", _) => {
                self.remark("links between PCIe switches, <pcilink>, are left out");
                return Ok(None);
            }
            _ => return Ok(None),
        }
        Ok(Some(outer))
    }

    fn add_pci(&mut self, parent: usize, element: &Element) -> Result<usize, String> {
        let address = address(element.get("busid")).unwrap_or_default();
        if self.find(&address).is_some() {
            return Err(format!("busid {address} comes twice"));
        }
        let class = element.get("class").to_lowercase();
        let role = match class.get(..4) {
            Some("0x03") => Role::Gpu(GpuDetails::default()),
            Some("0x02") => Role::Nic(Nic {
                // The class of InfiniBand.
                has_rdma: class.starts_with("0x0207"),
                ports: Vec::new(),
            }),
            _ => Role::Switch,
        };
        Ok(self.add(Device {
            address,
            parent: Some(parent),
            role,
            lane_speed: lane_speed(element.get("link_speed")),
            // Linux gives 0 or 255 for a virtual device.
            lanes: number(element, "link_width")?.filter(|lanes| (1..=32).contains(lanes)),
        }))
    }
}

fn link_end(element: &Element) -> Result<LinkEnd, String> {
    let target = element.get("target");
    Ok(match element.get("tclass") {
        "0x068000" => LinkEnd::Switches,
        "0x068001" => LinkEnd::Cpu,
        // A virtual machine is not shown the switches, whose address is then all ones.
        _ if target.to_lowercase().starts_with("fffffff") => LinkEnd::Switches,
        _ => LinkEnd::Gpu(
            address(target)
                .ok_or_else(|| format!("target=\"{target}\" is not like 0000:3b:00.0"))?,
        ),
    })
}

fn count(element: &Element) -> Result<u32, String> {
    let count = number::<u8>(element, "count")?.map(u32::from);
    count.ok_or_else(|| format!("<{}> has no count", element.name))
}

/// The attribute `name`, unless it is absent or empty.
fn number<T: FromStr>(element: &Element, name: &str) -> Result<Option<T>, String> {
    let text = Some(element.get(name)).filter(|text| !text.is_empty());
    let fault = |text| format!("{name}=\"{text}\" is not a whole number in its range");
    (text.map(|text| text.parse().map_err(|_| fault(text)))).transpose()
}
