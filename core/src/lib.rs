//! GPU collectives from verified, compiled schedules.
//!
//! Make one [`Communicator`] for each rank, and give each rank a stream of its own:
//!
//! ```no_run
//! use oxccl::cudarc::driver::CudaContext;
//! use oxccl::{Communicator, Data, ReduceOp, Settings};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let contexts = (0..oxccl::gpu_count()?).map(CudaContext::new).collect::<Result<Vec<_>, _>>()?;
//! let mut ranks = Vec::new();
//! for (communicator, context) in Communicator::on_gpus(&contexts, &Settings::from_env()?)?.into_iter().zip(&contexts) {
//!     let stream = context.new_stream()?;
//!     let gradients = stream.clone_htod(&[1.0f32; 1024])?;
//!     ranks.push((communicator, stream, gradients));
//! }
//! for (communicator, stream, gradients) in &mut ranks {
//!     communicator.all_reduce(Data::InPlace(gradients.as_view_mut()), ReduceOp::Sum, stream)?;
//! }
//! for (communicator, stream, gradients) in &mut ranks {
//!     communicator.synchronize()?;
//!     assert_eq!(stream.clone_dtoh(gradients)?, [contexts.len() as f32; 1024]);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! With one process for each rank, share a [`UniqueId`] and call [`Communicator::join_gpu`].
//! [`Communicator::enqueue`] takes raw addresses instead, and also serves the CPU backend.
//! [`Settings`] loads MSCCL XML and MSCCL++ plans, and [`Communicator::explain`] says what serves a call.

// Each folder imports only those before it: settings, selection, health, backend, init and
// communicator. To follow a call, start at `communicator/enqueue.rs`.
mod backend;
mod call;
mod communicator;
mod error;
mod health;
mod init;
mod norm;
mod selection;
mod settings;
mod timeouts;
#[doc(hidden)]
pub mod tools;

use oxccl_transports::lock;

pub use backend::gpu_count;
pub use call::Call;
pub use communicator::{Allocation, Communicator, Data, Element, Exchange, Received, Registration};
pub use communicator::{Norm, Quantized};
pub use cudarc;
pub use error::Error;
pub use health::{AbortHandle, StatusHandle};
pub use init::UniqueId;
pub use oxccl_algorithms as algorithms;
pub use oxccl_algorithms::Collective;
pub use oxccl_kernels::{Agreement, Numerics, OutputChunk, numerics};
pub use oxccl_kernels::{AllToAllV, DataType, Direction, Protocol, ReduceOp, Scalar, Transfer};
pub use oxccl_kernels::{Fp8, RmsNorm, Scaling, Unfused};
pub use selection::{Choice, Fusion, PassedOver};
pub use settings::{
    Allowed, CatalogError, Family, Kernels, ScheduleSource, Settings, SettingsError,
};
