//! A node's devices and the wires between them, as far as a topology file or the node itself tells.
//!
//! Nothing here is assumed: what is not known is `None`, and a prediction fills it in.

mod described;
mod detected;

/// A node's CPUs, and the PCI tree below each.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// A device comes after its parent.
    pub devices: Vec<Device>,
    /// What has been passed over, or could not be found out.
    pub remarks: Vec<String>,
}

/// A CPU, or something in the PCI tree.
#[derive(Clone, Debug, Default)]
pub struct Device {
    /// Its PCI address. It is empty for a CPU, and for a network device outside the tree.
    pub address: String,
    /// The index of what it is plugged into. A CPU has none.
    pub parent: Option<usize>,
    /// What it is.
    pub role: Role,
    /// The GT/s of each lane to its parent.
    pub lane_speed: Option<f64>,
    /// The lanes to its parent.
    pub lanes: Option<u32>,
}

/// What a device is.
#[derive(Clone, Debug, Default)]
pub enum Role {
    /// A NUMA node.
    Cpu(Cpu),
    /// A PCIe switch, or a device that is of no use to a collective.
    #[default]
    Switch,
    /// A GPU.
    Gpu(GpuDetails),
    /// A network card.
    Nic(Nic),
}

/// A NUMA node, and the model of its CPU.
#[derive(Clone, Debug, Default)]
pub struct Cpu {
    /// Its number, if the node tells them apart.
    pub numa_node: Option<u32>,
    /// As NCCL names it: `x86_64`, `arm64` or `ppc64`.
    pub architecture: String,
    /// Such as `GenuineIntel`.
    pub vendor: String,
    /// The vendor's number for the model.
    pub model: Option<u32>,
}

/// What is known of a GPU besides its place.
#[derive(Clone, Debug, Default)]
pub struct GpuDetails {
    /// Its rank, or else its number among the node's GPUs.
    pub number: Option<u32>,
    /// An NVIDIA GPU's architecture, such as 90.
    pub sm: Option<u32>,
    /// An AMD GPU's, such as `gfx90a`.
    pub gcn: String,
    /// Its NVLinks, or AMD's xGMI links, and how many lead to each end.
    pub links: Vec<(LinkEnd, u32)>,
    /// The MB/s of its chip-to-chip links to its CPU.
    pub chip_to_chip: Option<f64>,
}

/// Where NVLinks lead.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkEnd {
    /// To the node's NVSwitches, which act as one.
    Switches,
    /// To the GPU's own CPU.
    Cpu,
    /// To the GPU at this address.
    Gpu(String),
}

/// A network card.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    /// Whether it is known to have RDMA.
    pub has_rdma: bool,
    /// The Mb/s of each port that is listed.
    pub ports: Vec<Option<u32>>,
}

impl Inventory {
    /// How many GPUs it has.
    pub fn gpus(&self) -> u32 {
        let is_gpu = |device: &&Device| matches!(device.role, Role::Gpu(_));
        self.devices.iter().filter(is_gpu).count() as u32
    }

    /// The index of the device at a PCI `address`.
    pub fn find(&self, address: &str) -> Option<usize> {
        let mut devices = self.devices.iter();
        devices.position(|device| !address.is_empty() && device.address == address)
    }

    /// The index of the CPU of a NUMA node.
    fn cpu(&self, numa_node: Option<u32>) -> Option<usize> {
        let is_it = |it: &Device| matches!(&it.role, Role::Cpu(cpu) if cpu.numa_node == numa_node);
        self.devices.iter().position(is_it)
    }

    fn add(&mut self, device: Device) -> usize {
        self.devices.push(device);
        self.devices.len() - 1
    }

    fn remark(&mut self, text: impl Into<String>) {
        let text = text.into();
        if !self.remarks.contains(&text) {
            self.remarks.push(text);
        }
    }
}

/// The GT/s in a text like `16.0 GT/s PCIe`. Linux writes `Unknown` where it has none.
fn lane_speed(text: &str) -> Option<f64> {
    let number = text.split(['G', 'g']).next()?.trim();
    (number.parse().ok()).filter(|speed| (1.0..=1024.0).contains(speed))
}
