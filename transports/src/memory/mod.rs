//! Memory that links and buffers lie in: how it is allocated, mapped into other ranks and freed.

pub mod cuda;
pub(crate) mod host;
pub mod idle;
pub(crate) mod ipc;
pub(crate) mod p2p;
mod reach;
mod registration;
pub(crate) mod stamp;

pub use reach::Reachability;
pub use registration::{Allocation, Registered, Registry};
