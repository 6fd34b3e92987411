//! GPU collectives from verified, compiled schedules.

pub use cudarc;
pub use oxccl_algorithms as algorithms;
pub use oxccl_algorithms::Collective;
pub use oxccl_kernels::{DataType, Protocol, ReduceOp, Scalar};
