//! Owning types over the CUDA driver.

mod capture;
mod driver;
pub mod idle;
mod memory;

pub use capture::{capture_of, depend_on, frontier_of, move_behind};
pub use driver::{Attempt, Current, Event, SetUp, SideStream, driver_version, uuid};
pub use memory::DeviceMemory;
pub(crate) use memory::{PinnedMemory, PinnedRange, begin_upload, clear, copy, free_when_idle};
