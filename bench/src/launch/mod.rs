//! The processes and threads of one run.

pub mod launcher;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod team;
pub mod threads;
