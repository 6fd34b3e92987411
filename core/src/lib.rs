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
//! [`Communicator::enqueue`] takes raw addresses instead, and also serves the host backend.
//! [`Settings`] loads MSCCL XML schedules, and [`Communicator::explain`] says what serves a call.

mod backend;
mod call;
mod communicator;
mod error;
mod health;
mod init;
mod selection;
mod settings;
#[doc(hidden)]
pub mod tools;

use backend::launch_cache as memo;
use communicator::{memory, stats as tally, teardown as leave, trace, typed as slices};
use health::{blame, descriptor as terms, diagnosis as inquiry, recorder as register};
use health::{release, status, watchdog};
use init::{agreement, barrier as together, join, resources as world};
use oxccl_transports::lock;
use selection::{hardware as fabric, simulation, topology as map};
use settings::{catalog, logging};

pub use backend::gpu::gpu_count;
pub use call::Call;
pub use catalog::CatalogError;
pub use communicator::{AbortHandle, Communicator};
pub use cudarc;
pub use error::Error;
pub use join::UniqueId;
pub use memory::{Allocation, Registration};
pub use oxccl_algorithms as algorithms;
pub use oxccl_algorithms::Collective;
pub use oxccl_kernels::{DataType, Direction, Protocol, ReduceOp, Scalar, Transfer};
pub use selection::{Choice, PassedOver};
pub use settings::{Allowed, Family, Kernels, ScheduleSource, Settings, SettingsError};
pub use slices::{Data, Element, Exchange};
pub use status::StatusHandle;
