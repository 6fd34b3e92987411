//! The CUDA back end: source, cubin, module, launch.

mod cache;
mod emit;
mod listing;
mod nvrtc;
mod runner;

pub use emit::{schedule_source, transfers_source};
pub use listing::listing;
pub use nvrtc::Compiler;
pub use runner::{Kernel, Module, Runner, Tables};
