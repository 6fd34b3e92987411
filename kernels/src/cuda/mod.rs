//! The CUDA back end: source, cubin, module, launch.

mod cache;
mod emit;
mod listing;
mod module;
mod nvrtc;
mod runner;
mod search;

pub use emit::{SCHEDULE_KERNEL, TRANSFER_KERNELS, schedule_source, transfers_source};
pub use listing::listing;
pub use module::{Kernel, Modules};
pub use nvrtc::{Compiler, Target};
pub use runner::{Runner, Tables};
