//! Schedules in files: reading, writing, and converting for other runtimes.

pub(crate) mod convert;
pub(crate) mod load;
mod mscclpp;
mod prologue;
pub mod xml;
