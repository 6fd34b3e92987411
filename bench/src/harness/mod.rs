//! Runs, times and checks calls.
//!
//! A [`Sweep`] turns the flags into [`Case`]s. The [`Harness`] runs each on a machine, which holds the
//! buffers and streams, through an [`Implementation`], and gives a [`Measurement`].

mod batch;
mod case;
mod check;
mod implementation;
pub mod machine;
mod measurement;
mod runner;
pub mod schedule;
mod sweep;

pub use self::case::Case;
pub use self::check::number;
pub use self::implementation::nccl;
pub use self::implementation::oxccl::{Oxccl, oxccl_call};
pub use self::implementation::traits::Implementation;
#[cfg(test)]
pub use self::implementation::traits::{Arguments, Driver};
#[cfg(test)]
pub use self::measurement::Sample;
pub use self::measurement::{Measurement, slowest};
pub use self::runner::Harness;
pub use self::sweep::{Sweep, join_team};
