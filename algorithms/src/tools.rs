//! What the compiler and the `oxccl` command need beyond the library's interface.

pub use crate::convert::{Dialect, Exported, Repaired, export, repair};
pub use crate::load::verify_file;
pub use crate::refusal::Culprit;
pub use crate::verify::{Handled, Trace, TracedMove, fifo_slots, handled, trace};
