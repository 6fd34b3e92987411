//! The CUDA back end: source, cubin, module, launch.

mod all_to_all_v;
mod background;
mod context;
mod drain;
mod emit;
pub(crate) mod error;
mod general;
mod listing;
mod module;
mod norm;
mod nvrtc;
mod probe;
mod reductions;
mod runner;
mod specialised;

pub use all_to_all_v::all_to_all_v_source;
pub use context::Modules;
pub use emit::norm_source;
pub use emit::{
    KernelKey, KernelVariant, general_source, service_source, specialised_source, transfers_source,
};
pub use general::General;
pub use listing::listing;
pub use module::Kernel;
pub use nvrtc::{Compiler, Target};
pub use runner::{Runner, Stream, Tables};
pub use specialised::Specialised;
