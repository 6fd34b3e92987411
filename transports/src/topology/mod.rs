//! How a host's GPUs and network devices are joined.

mod level;
mod pci;

pub use level::Level;
pub use pci::PciPlace;
