//! Links between the ranks of an oxccl communicator.
//!
//! A *link* is memory that one rank writes and one rank reads. It lies with the reader, so every
//! wait polls local memory. A [`Mesh`] joins each ordered pair of ranks, and each rank with itself,
//! by one link. Ranks in different processes first find each other through the [`bootstrap`]. This
//! crate knows no collective.
//!
//! Each folder imports only those before it: `link` (the layout), `bootstrap`, `memory`, `topology`,
//! `health`, `net` (links between nodes) and `mesh` (which sets all of them up).

pub mod bootstrap;
mod error;
mod health;
pub mod link;
mod memory;
mod mesh;
mod net;
mod spinner;
mod thread;
pub mod timeouts;
pub mod topology;

pub use error::Error;
use error::refused;
pub use health::{CallDescriptor, Conflict, Entry, Sequence};
pub use health::{FIRST_BLOCKS, Failure, Health, HealthPublisher, Presence, RankReport, Wait};
pub use link::{DeviceField, DeviceStruct, LinkKind, Paths, access};
pub use memory::cuda::idle;
pub use memory::ipc::this_process;
pub use memory::{
    Access, Allocation, AutomaticMapping, GraphBuffers, GraphCheck, Reachability, Registered,
    Registry, cuda,
};
pub use mesh::{Capabilities, Mesh, Site, Transport, advance_counters};
pub use net::{
    Demand, Gid, GidKind, MailboxView, NetworkSettings, PortList, Proxy, RdmaPort, TunedCollective,
    Tuner, TunerAdvice, VerbsSettings, rdma_ports,
};
pub use thread::{Joined, lock, spawn};
