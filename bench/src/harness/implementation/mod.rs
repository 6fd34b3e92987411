//! The libraries that are measured: oxccl and stock NCCL.

pub mod nccl;
pub mod oxccl;
pub mod traits;
mod transfers;
