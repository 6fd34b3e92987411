//! The libraries that are measured.

pub mod nccl;
pub mod oxccl;
pub mod transfers;
