//! oxccl behind NCCL's C interface. `include/nccl.h` describes each function.
//!
//! # Safety
//!
//! "The crate's contract" holds for all exported functions. A pointer is null or valid for what the
//! header says of it, and buffers and streams are as [`oxccl::Communicator::enqueue`] needs them
//! until the call, or its group, has returned.

// Each folder imports only those before it: abi, state, group and exports.
mod abi;
mod exports;
mod group;
mod state;
#[cfg(test)]
mod tests;
mod timeouts;
