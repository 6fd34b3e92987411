//! Links between the ranks of an oxccl communicator.
//!
//! A *link* is memory that one rank writes and one rank reads. It lies with the reader, so every
//! wait polls local memory. A [`Mesh`] joins each ordered pair of ranks, and each rank with itself,
//! by one link. Ranks in different processes first find each other through the [`bootstrap`]. This
//! crate knows no collective.

pub mod bootstrap;
mod health;
pub mod link;
mod memory;
mod mesh;
mod net;
pub mod topology;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use health::SharedHealth;
pub use health::{CallDescriptor, CallLog, Conflict, Entry, Sequence};
pub use health::{Failure, Health, HealthPublisher, Presence, Report, Wait};
pub use link::{DeviceField, DeviceStruct, access};
pub use memory::ipc::this_process;
pub use memory::{Allocation, Reachability, Registered, Registry, cuda, idle};
pub use mesh::{LinkKind, Mesh, Paths};
pub use net::{
    Gid, GidKind, MailboxView, NetworkSettings, PortList, RdmaPort, VerbsSettings, rdma_ports,
};
pub use topology::site::Site;

/// Why links could not be made or used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `libcuda.so.1` cannot be loaded.
    #[error("no NVIDIA driver: libcuda.so.1 is not on the loader's path")]
    NoDriver,
    /// The driver predates the calls we make.
    #[error("the NVIDIA driver offers CUDA {}.{}, and oxccl needs 12.0 or later", .0 / 1000, .0 % 1000 / 10)]
    OldDriver(i32),
    /// The driver refused a call.
    #[error("could not {action}: {reason}")]
    Cuda {
        /// What we tried.
        action: &'static str,
        /// The driver's words.
        reason: String,
    },
    /// Two ranks have no kind of link in common.
    #[error("{0}, and ranks of one process have no network links")]
    NeedsNetwork(String),
    /// The operating system refused a call.
    #[error("could not {action}: {reason}")]
    System {
        /// What we tried.
        action: String,
        /// The system's words.
        reason: String,
    },
    /// The ranks could not meet, or one of them gave up.
    #[error("{0}")]
    Bootstrap(String),
    /// A rank's connection ended without a farewell.
    #[error("rank {0} is gone: its process ended without dropping its communicator")]
    Lost(usize),
}

/// Puts what was being tried into a system error. `action` completes "could not ...".
fn refused<E: Into<std::io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
    |error| {
        let error = error.into();
        let advice = match error.raw_os_error() {
            Some(nix::libc::EMFILE) => "; raise `ulimit -n`",
            Some(nix::libc::ENFILE) => "; raise the sysctl fs.file-max",
            Some(nix::libc::ENOMEM) => "; raise `ulimit -v` or the memory limit",
            Some(nix::libc::EFBIG) => "; raise `ulimit -f`",
            _ => "",
        };
        Error::System {
            action: action.into(),
            reason: format!("{error}{advice}"),
        }
    }
}

/// Starts a thread that debuggers show as "oxccl `name`".
#[doc(hidden)]
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let thread = std::thread::Builder::new().name(format!("oxccl {name}"));
    thread.spawn(work).map_err(|error| Error::System {
        action: format!("start the {name} thread"),
        reason: format!("{error}; raise `ulimit -u`, `ulimit -v` or the cgroup's pids.max"),
    })
}

/// What our locks guard is whole at every step, so another thread's panic spoils nothing.
#[doc(hidden)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
