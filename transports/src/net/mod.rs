//! Links between nodes.
//!
//! ```text
//! kernel ─ outbox ─ proxy ─ network ─ proxy ─ inbox ─ kernel
//!    └── mailbox ────┘
//! ```
//!
//! A network link is two copies of an ordinary link: the writer's outbox and the reader's inbox.
//! A kernel fills the outbox and posts what it wrote to a mailbox, so the CPU need not see a call
//! and graphs replay. The rank's proxy thread has a `NetLink` repeat those writes in the peer's inbox,
//! in order. The link's own credits keep an outbox unchanged until it has been read, so nothing else
//! is buffered or acknowledged.
//!
//! | Module | Holds | Imports |
//! |---|---|---|
//! | `buffers`, `settings`, `splice` | A link's memory and writes; the user's choices; sending without a copy | nothing |
//! | `tcp` | A TCP connection | the above |
//! | `traits` | `Network` and `NetLink` | the above |
//! | `socket`, `verbs`, `plugin` | One `Network` and its `NetLink`s each | the above |
//! | `proxy` | The choice of a network, the progress and set-up threads, control connections | the above |
//!
//! The crate's README lists what a new kind of network needs.

mod buffers;
mod loads;
mod plugin;
mod proxy;
mod settings;
mod socket;
mod splice;
mod tcp;
mod traits;
mod verbs;

pub use buffers::MailboxView;
pub use plugin::{TunedCollective, Tuner, TunerAdvice};
pub use proxy::{Demand, Proxy};
pub use settings::{NetworkSettings, PortList, VerbsSettings};
pub use verbs::{Gid, GidKind, RdmaPort, rdma_ports};
