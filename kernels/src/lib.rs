//! The oxccl compiler: verified schedules to CUDA kernels, and an executor for the CPU.
//!
//! A [`Plan`] is made once for a schedule. For each size it is [`Cut`] into slices, and each rank's
//! launch is [`Prepared`]. The [`cuda`] back end and the [`cpu`] executor run the same launches.
//!
//! Each of `types`, `plan` and `launch` imports only those before it. The two back ends import all
//! three, and never each other. The CUDA source that `cuda` assembles is in `device/`.

pub mod cpu;
pub mod cuda;
mod launch;
mod plan;
mod timeouts;
mod types;

pub use cuda::error::Error;
pub use launch::WAITING_BLOCKS;
pub use launch::all_to_all_v::{AllToAllV, PreparedAllToAllV};
pub use launch::call_list::CallList;
pub use launch::group::{Direction, Queues, Transfer};
pub use launch::schedule::{Buffers, Prepared};
pub use launch::series::Series;
pub use launch::trace::{Event, Track};
pub use plan::{Agreement, Numerics, OutputChunk, numerics};
pub use plan::{Cut, Extent, IsRemote, MAX_MEMBERS, Plan, PlanSummary, SourceStep};
pub use plan::{Epilogue, Rows, Unfused};
pub use types::{DataType, Operator, Protocol, ReduceOp, Scalar};
pub use types::{Fp8, RmsNorm, Scaling};
