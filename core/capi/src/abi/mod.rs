//! NCCL's result codes and structs, as C lays them out.

pub(crate) mod call_config;
pub(crate) mod config;
pub(crate) mod error;
pub(crate) mod versioned;
