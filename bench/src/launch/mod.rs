//! The processes and threads of one run.

mod invocation;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod team;
pub mod threads;

pub use self::invocation::Invocation;
pub use self::launcher::Launched;
pub use self::team::{Team, is_leader};
