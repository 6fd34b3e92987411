//! The oxccl compiler: verified schedules to CUDA kernels and host code.

mod element;
mod protocol;

pub use element::{DataType, ReduceOp, Scalar};
pub use protocol::Protocol;
