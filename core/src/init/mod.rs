//! Makes the [`Components`] of new ranks.
//!
//! `local` makes all ranks of a communicator in this process, and `join` makes one rank whose peers
//! it finds through a bootstrap. Where threads of one process each ask for a rank, `barrier`
//! collects their requests for `local`.

mod agreement;
pub(crate) mod barrier;
mod components;
mod join;
pub(crate) mod local;
mod resources;
mod unique_id;

pub(crate) use components::{Components, check_size};
pub(crate) use join::join;
pub(crate) use resources::Resources;
pub use unique_id::UniqueId;
