//! Rewrites of a schedule: repairs, and the changes that other runtimes need.

mod dialect;
mod limits;
mod quirks;
mod repair;

pub use dialect::{Dialect, Exported, export};
pub(crate) use repair::run_copies_first;
pub use repair::{Repaired, repair};
