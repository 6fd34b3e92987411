//! Authenticated connections, and the messages on them.

mod accept_thread;
mod acceptor;
mod forks;
mod greeting;
pub(super) mod interface;
pub(super) mod outgoing;
pub(super) mod wire;

pub(super) use accept_thread::AcceptThread;
pub(super) use acceptor::{Accepted, Acceptor, lacks_descriptors, listen, readable, same_user};
pub(crate) use forks::Uninherited;
pub use greeting::Secret;
pub(super) use greeting::{Greeting, JobHashes, VERSION, dial};
