//! Memory that links and buffers lie in: how it is allocated, mapped into other ranks and freed.

pub mod cuda;
pub(crate) mod host;
pub(crate) mod ipc;
pub(crate) mod p2p;
pub(crate) mod pieces;
mod reachability;
mod region;
mod registration;
pub(crate) mod releasable;
pub(crate) mod test_write;

pub use reachability::{Access, Reachability};
pub use registration::{
    Allocation, AutomaticMapping, GraphBuffers, GraphCheck, Registered, Registry,
};
