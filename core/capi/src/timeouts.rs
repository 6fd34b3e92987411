//! Every fixed duration of this crate.

use std::time::Duration;

/// How long an abort waits for another thread's call on the same rank to return.
pub(crate) const BUSY_RANK_WAIT: Duration = Duration::from_secs(1);
/// The pause between two checks of another thread's progress.
pub(crate) const POLL: Duration = Duration::from_millis(1);
