//! What the `oxccl` command needs beyond the library's interface.

pub use crate::convert::{Dialect, Exported, Repaired, export, repair};
pub use crate::load::verify_file;
pub use crate::refusal::Culprit;
pub use crate::verify::{Trace, TracedMove, fifo_slots, trace};
