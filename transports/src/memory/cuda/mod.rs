//! Owning types over the CUDA driver.

mod driver;
pub mod idle;
mod memory;

pub use driver::{Attempt, Current, Event, SetUp, driver_version, uuid};
pub use memory::DeviceMemory;
pub(crate) use memory::{PinnedMemory, PinnedRange, copy, free_when_idle};
