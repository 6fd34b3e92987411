//! Every fixed duration of this crate.

use std::time::Duration;

/// How long a rank waits for a peer if `OXCCL_TIMEOUT` is unset. The C interface has no default.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// How long an abandoned rank's calls get to end by themselves.
pub(crate) const ABANDON_WAIT: Duration = Duration::from_millis(500);
/// Aborted kernels end well within this time, unless something else holds up their stream.
pub(crate) const ABORTED_KERNEL_WAIT: Duration = Duration::from_secs(1);
/// How long an ended rank's last data, and its word that it has left, may take to arrive. A longer
/// wait for it will never end.
pub(crate) const DEPARTED_PEER_WAIT: Duration = Duration::from_secs(2);
/// How long a capture waits for the other processes on its GPU to load a kernel.
pub(crate) const SHARED_CAPTURE_WAIT: Duration = Duration::from_secs(2);

/// The pause between two queries of a stream or an event.
pub(crate) const GPU_POLL: Duration = Duration::from_micros(100);
/// The pause between two queries of whether the calls that need a proxy have ended. On a full machine
/// each query preempts a thread that launches or forwards calls.
pub(crate) const CALL_WATCH_POLL: Duration = Duration::from_millis(10);
/// The pause between two looks at the ranks' reports after an abort.
pub(crate) const DIAGNOSIS_POLL: Duration = Duration::from_millis(2);
/// The watchdog's pause between two checks.
pub(crate) const WATCHDOG_POLL: Duration = Duration::from_millis(200);
