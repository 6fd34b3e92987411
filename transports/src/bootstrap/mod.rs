//! How ranks in different processes find each other, and exchange messages outside their links.
//!
//! Each rank connects to the *rendezvous* that an [`Id`] names, and learns where its parent listens.
//! The ranks then form a binary tree of TCP connections, and forward every message to all their
//! other neighbours. So a rank carries each message at most three times, and knows whose is missing.

mod congestion;
mod cores;
mod data_port;
mod descriptors;
mod fuzzing;
mod interrupt;
mod join;
mod memfd;
mod ranks;
mod reconnect;
mod rendezvous;
mod socket;
#[cfg(test)]
mod tests;
mod tree;

pub(crate) use self::congestion::CongestionControl;
pub(crate) use self::cores::own_cores;
pub(crate) use self::data_port::{DataPort, PortUse};
pub(crate) use self::descriptors::{Answer, Descriptors};
pub use self::fuzzing::read_as_from_a_peer;
pub use self::interrupt::Interrupt;
pub use self::ranks::{RankInfo, tree_neighbours};
pub use self::reconnect::ReconnectListener;
pub use self::rendezvous::Id;
pub use self::socket::Secret;
pub(crate) use self::socket::Uninherited;
pub(crate) use self::tree::RankEvent;
pub use self::tree::{Bootstrap, Probes};
