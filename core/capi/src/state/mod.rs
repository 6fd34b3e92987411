//! What the library keeps between calls.

pub(crate) mod background;
pub(crate) mod comm;
pub(crate) mod creation;
pub(crate) mod device;
pub(crate) mod teardown;
