//! The exported functions.

pub(crate) mod absent;
pub(crate) mod calls;
pub(crate) mod create;
pub(crate) mod end;
pub(crate) mod features;
pub(crate) mod groups;
pub(crate) mod memory;
pub(crate) mod operators;
pub(crate) mod profiling;
pub(crate) mod queries;
