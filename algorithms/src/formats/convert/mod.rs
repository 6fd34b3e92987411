//! Rewrites of a schedule: repairs, and the changes that other runtimes need.

mod dialect;
mod limits;
mod quirks;
mod repair;

pub use dialect::{Exported, export};
pub use repair::{Repaired, repair};
