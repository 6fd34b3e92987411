//! The CUDA back end: source, cubin, module, launch.

mod all_to_all_v;
mod background;
mod context;
mod drain;
mod emit;
pub(crate) mod error;
mod general;
mod key;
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
pub use emit::{general_source, norm_source, service_source, specialised_source, transfers_source};
pub use general::General;
pub use key::{KernelKey, KernelVariant};
pub use listing::listing;
pub use module::Kernel;
pub use nvrtc::{Compiler, Target};
pub use runner::{Runner, Stream, Tables};
pub use specialised::Specialised;
