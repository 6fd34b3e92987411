//! Makes ranks.

pub(crate) mod agreement;
pub(crate) mod barrier;
pub(crate) mod join;
pub(crate) mod resources;
